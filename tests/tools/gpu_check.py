"""Everything that needs a GPU, within one time limit: the gpu tests, the GPU benchmark, and the count of calls."""

import argparse
import os
import signal
import subprocess
import sys
import time

import torch


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--limit-s", type=float, default=570, help="for all parts together")
    flags, for_bench = parser.parse_known_args()
    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA or ROCm device here, so nothing was tested or measured.")
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    # Each part may use this share of the time that is left, so that a hang in one does not cost the others.
    parts = [
        ("gpu tests", 0.6, "0", ["pytest", "-q", "-m", "gpu", "--ignore", "tests/peers", "--tb=short"]),
        ("benchmark", 0.8, "0", ["tests.tools.bench", "gpu", "--keep-docs", *for_bench]),
        ("count of calls", 1, "1", ["tests.pipeline.memory.counting"]),
    ]
    deadline, outcomes = time.monotonic() + flags.limit_s, {}
    for name, share, interpret, command in parts:
        print(f"\n# {name}", flush=True)
        seconds = share * (deadline - time.monotonic())
        outcomes[name] = run([sys.executable, "-m", *command], seconds, {"TRITON_INTERPRET": interpret})
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"done"})


def run(command: list[str], seconds: float, environment: dict[str, str]) -> str:
    """At the deadline, the command's children are ended with it."""
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True) as process:
        try:
            return f"FAILED with status {status}" if (status := process.wait(seconds)) else "done"
        except subprocess.TimeoutExpired:
            return f"STOPPED after {seconds:.0f} s; raise --limit-s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
