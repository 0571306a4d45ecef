"""Measure beside the alternatives on SeaweedFS, print each target as met or missed, and draw the charts."""

import argparse
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from refit.pipeline.cli.bench import results, summary
from refit.pipeline.cli.bench.runner import BenchRunner
from refit.pipeline.cli.main import main as refit
from refit.pipeline.launch.local import LocalLauncher
from tests.servers import ENVIRONMENT, seaweedfs
from tests.tools.bench.parts import Parts
from tests.tools.bench.targets import verdicts

ON_SEAWEEDFS = ("headline", "checkpoints", "dense", "large", "small", "link")
SUITES = {"ranks": ["size=1e9", "steps=5"], "planning": [], "watchers": [], "nixl": []}  # of `refit bench`
PARTS = (*ON_SEAWEEDFS, *SUITES, "charts")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("words", nargs="*", help=f"parts, by default all of {', '.join(PARTS)}; and overrides")
    parser.add_argument("--out", type=Path, default=Path("results/peers"), help="a part replaces its own results")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="where charts writes")
    parser.add_argument("--steps", type=int, help="in place of each part's own number")
    parser.add_argument("--size", type=float, default=Parts.size, help="of the synthetic model in large and small")
    flags = parser.parse_intermixed_args()
    overrides = [word for word in flags.words if "=" in word]
    chosen = [word for word in flags.words if "=" not in word] or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; the parts are {', '.join(PARTS)}")
    os.environ.update(ENVIRONMENT, HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
    for name in (name for name in PARTS[:-1] if name in chosen):
        shutil.rmtree(flags.out / name, ignore_errors=True)
        print(f"\n# {name}", flush=True)
        if name in ON_SEAWEEDFS:
            _measure(name, flags, overrides)
        elif status := refit(["bench", f"suite={name}", f"out={flags.out}", *SUITES[name], *overrides]):
            raise SystemExit(status)
    found = {name: _read(flags.out / name) for name in PARTS if (flags.out / name).is_dir()}
    print(f"\n# Targets, from the latest run of each part in {flags.out}\n{verdicts(found)}")
    if "charts" in chosen:
        from tests.tools.bench.charts import draw

        written = [*draw(found, flags.docs / "images"), _rewrite(flags.docs / "benchmarks.md", verdicts(found))]
        print("\nWrote", ", ".join(map(str, written)))


def _rewrite(page: Path, table: str) -> Path:
    """Replace the first block of text in the page, which is the table of targets."""
    page.write_text(re.sub(r"(?s)(?<=```text\n).*?(?=```)", lambda _: f"{table}\n", page.read_text(), count=1))
    return page


def _measure(name: str, flags: argparse.Namespace, overrides: list[str]) -> None:
    """On a new server and new processes, so that no part meets what another left behind."""
    with ExitStack() as stack:
        endpoint = stack.enter_context(seaweedfs())
        arena = stack.enter_context(BenchRunner(stack.enter_context(LocalLauncher())))
        rows = getattr(Parts(arena, endpoint, size=flags.size, steps=flags.steps, overrides=overrides), name)()
    results.save(rows, results.reserve(str(flags.out), name))
    for case in dict.fromkeys(row["case"] for row in rows):
        print(f"\n{case}: {summary.of_steps([row for row in rows if row['case'] == case])}", flush=True)


def _read(folder: Path) -> list[dict]:
    return pq.read_table(folder).to_pylist(maps_as_pydicts="strict")


if __name__ == "__main__":
    main()
