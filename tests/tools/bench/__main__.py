"""Measure beside the alternatives, and write each part's figures and chart into the docs as soon as it ends."""

import argparse
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from refit.pipeline.cli.bench import results
from tests.servers import ENVIRONMENT
from tests.tools.bench import figures
from tests.tools.bench.parts import ONLY_WHEN_NAMED, PARTS, Bench, read
from tests.tools.bench.targets import verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parts = f"{', '.join(PARTS)} (by default all but {' and '.join(ONLY_WHEN_NAMED)})"
    parser.add_argument("words", nargs="*", help=f"parts, of {parts}; overrides")
    parser.add_argument("--out", type=Path, default=Path("results/peers"), help="a part replaces its own results")
    parser.add_argument("--root", type=Path, default=Path(), help="the folder that has README.md and docs/")
    parser.add_argument("--saved", action="store_true", help="measure nothing, and use the results in --out")
    parser.add_argument("--keep-docs", action="store_true", help="write no figures; overrides and --size imply it")
    parser.add_argument("--steps", type=int, help="in place of each part's own number")
    parser.add_argument("--size", type=float, help="of the synthetic model in large, small and gpu")
    parser.add_argument("--device", default="cuda", help="for the part gpu")
    flags = parser.parse_intermixed_args()
    overrides = [word for word in flags.words if "=" in word]
    chosen = [word for word in flags.words if "=" not in word] or [n for n in PARTS if n not in ONLY_WHEN_NAMED]
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; the parts are {', '.join(PARTS)}")
    os.environ.update(ENVIRONMENT, HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
    found = {}
    for name in chosen:
        if not flags.saved:
            _measure(name, flags, overrides)
        if (flags.out / name).is_dir():
            found[name] = read(flags.out / name)
            if found[name][0]["as_documented"] and not flags.keep_docs:
                print("Wrote", ", ".join(map(str, figures.write(name, found[name], flags.root))), flush=True)
    print(f"\n# Beside the project's targets\n{verdicts(found)}")


def _measure(name: str, flags: argparse.Namespace, overrides: list[str]) -> None:
    """On a new server and new processes, so that no part meets what another left behind."""
    print(f"\n# {name}", flush=True)
    start, device = time.monotonic(), flags.device if name == "gpu" else "cpu"
    with ExitStack() as stack:
        rows = PARTS[name](Bench(stack, size=flags.size, steps=flags.steps, device=device, overrides=overrides))
    changed = overrides or flags.size or (name == "gpu" and device == "cpu")
    facts = {"machine": figures.machine(device), "as_documented": not changed}
    shutil.rmtree(flags.out / name, ignore_errors=True)
    results.save([row | facts for row in rows], results.reserve(str(flags.out), name))
    print(f"\n{name} took {time.monotonic() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
