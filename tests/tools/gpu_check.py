"""Everything that needs a GPU, within one time limit: the gpu tests, the GPU benchmark, and the count of calls.

On a host with no network, torch and Triton are enough. The other packages then come from the folder wheels/, which
`make gpu-wheels` fills on any machine with a network. So this file itself needs only the standard library.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"
# Packages that are too large to carry. The gpu tests in these places run only if the host has them.
OPTIONAL = {
    "tests/stages/nixl/": "nixl",
    "tests/stages/capture/": "peft",
    "tests/stages/capture/test_cuda.py": "compressed_tensors",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--limit-s", type=float, default=570, help="for all parts together")
    parser.add_argument("--gather-wheels", action="store_true", help="fill wheels/; other arguments go to pip download")
    flags, others = parser.parse_known_args()
    if flags.gather_wheels:
        return gather_wheels(others)
    with tempfile.TemporaryDirectory(prefix="refit-gpu-check-") as packages:
        for wheel in WHEELS.glob("*.whl"):  # the host may have no pip
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        path = os.pathsep.join([str(ROOT), str(ROOT / ".pkg"), packages, *filter(None, [os.getenv("PYTHONPATH")])])
        return check(flags.limit_s, others, {"PYTHONPATH": path})


def gather_wheels(for_pip: list[str]) -> int:
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # The host has torch, NIXL is optional here, and no part of the check uses S3.
    wanted = [each for each in required if not re.match(r"(torch|nixl|boto3)\b", each)]
    wanted += ["pytest", "pytest-timeout", "pytest-xdist"]
    pip, pinned = [sys.executable, "-m", "pip", "--quiet"], ["-c", ROOT / "constraints.txt"]
    for stale in WHEELS.glob("*.whl"):
        stale.unlink()
    with tempfile.TemporaryDirectory() as built:  # Hydra's parser is published only as source
        commands = (
            [*pip, "wheel", *pinned, "--no-deps", "-w", built, "antlr4-python3-runtime"],
            [*pip, "download", *pinned, "--only-binary=:all:", "--find-links", built, "-d", WHEELS, *for_pip, *wanted],
        )
        for command in commands:
            if status := subprocess.run(command, timeout=1800).returncode:
                return status
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS} has {len(sizes)} wheels, of {sum(sizes) / 1e6:.0f} MB. Take it to the GPU with this checkout.")
    return 0


def gpu_test_files() -> list[str]:
    """Only these are given to pytest, because other test files import packages that the host may lack."""
    files, lacking = [], {place: package for place, package in OPTIONAL.items() if not find_spec(package)}
    for place, package in lacking.items():
        print(f"{place} is left out, because {package} is not installed.", flush=True)
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        name = path.relative_to(ROOT).as_posix()
        if re.search(r"pytest\.mark\.gpu\b", path.read_text()) and not name.startswith(("tests/peers/", *lacking)):
            files.append(name)
    return files


_ASK = """import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA or ROCm device here, so nothing was tested or measured.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")"""


def check(limit_s: float, for_bench: list[str], environment: dict[str, str]) -> int:
    """Missing packages are looked for first, so that they show on a machine without a GPU too."""
    tests = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", *gpu_test_files()]
    imports = "import triton, tests.tools.bench.__main__, tests.pipeline.memory.counting"
    deadline, outcomes = time.monotonic() + limit_s, {}
    for name, command in (
        ("Loading the tests", [*tests, "-q", "--collect-only"]),
        ("Loading Triton and the benchmark", ["-c", imports]),
        ("Asking for the GPU", ["-c", _ASK]),
    ):
        outcome = run([sys.executable, *command], deadline - time.monotonic(), environment)
        print(f"{name}: {outcome}", flush=True)
        if outcome != "done":
            return 2
    # Each part may use this share of the time that is left, so that a hang in one does not cost the others.
    for name, share, interpret, command in (
        ("gpu tests", 0.4, "0", [*tests, "-n", "auto", "--maxprocesses", "8"]),
        ("benchmark", 0.9, "0", ["-m", "tests.tools.bench", "gpu", "--keep-docs", *for_bench]),
        ("count of calls", 1, "1", ["-m", "tests.pipeline.memory.counting"]),
    ):
        print(f"\n# {name}", flush=True)
        seconds = share * (deadline - time.monotonic())
        outcomes[name] = run([sys.executable, *command], seconds, environment | {"TRITON_INTERPRET": interpret})
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"done"})


def run(command: list[str], seconds: float, environment: dict[str, str]) -> str:
    """At the deadline, the command's children are ended with it."""
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True) as process:
        try:
            return f"FAILED with status {status}" if (status := process.wait(seconds)) else "done"
        except subprocess.TimeoutExpired:
            return f"STOPPED after {seconds:.0f} s; raise --limit-s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
