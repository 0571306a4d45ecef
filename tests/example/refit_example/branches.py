"""A branch on each side. Both add a line to a journal."""

import refit


class _Journal(refit.Stage):
    def __init__(self, path: str) -> None:
        self.path = path

    def _write(self, line: str) -> None:
        with open(self.path, "a") as journal:
            print(line, file=journal)


class Published(_Journal):
    """It takes the entry, so it runs on the publisher's leader, after the commit."""

    def __call__(self, entry: refit.Entry) -> None:
        self._write(f"published {entry.version}")


class Installed(_Journal):
    """It takes the report, so it runs on each rank of a generator, once that serves the new version."""

    def __call__(self, patch: refit.Patch, report: refit.InstallReport) -> None:
        self._write(f"installed {report.version}: {patch.changed_bytes} bytes")
