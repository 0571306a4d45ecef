"""The code that one steady sparse step runs, from `publish` to live memory, stays small enough to read in one sitting.

`python -m tests.test_step_size` lists it. Compiled kernels are not seen, but their callers are.
"""

import inspect
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import refit

LIMITS = {"files": 45, "functions": 325, "depth": 26}
ONCE = ("start_thread", "_serve")  # a pool starts its threads in whichever step first finds none idle
ROOT = f"{Path(refit.__file__).parent}/"


class Tracer:
    """Notes each of our functions that is called on any thread, and the deepest stack of our frames."""

    def __init__(self):
        self.functions, self.deepest = set(), []

    def __call__(self, frame, event, _):
        if event != "call" or not frame.f_code.co_filename.startswith(ROOT):
            return
        self.functions.add(frame.f_code)
        stack = []
        while frame:
            if frame.f_code.co_filename.startswith(ROOT):
                stack.append(frame.f_code.co_qualname)
            frame = frame.f_back
        self.deepest = max(self.deepest, stack, key=len)


def trace_step():
    """Trace the fourth `publish` and `sync` of a small module through a folder."""
    import torch

    tracer = Tracer()
    trainer, generator = (torch.nn.Linear(512, 512).bfloat16() for _ in range(2))
    threading.setprofile(tracer)
    with (
        tempfile.TemporaryDirectory() as folder,
        refit.publisher(f"uri={folder}") as publisher,
        refit.subscriber(generator, f"uri={folder}") as subscriber,
    ):
        for step in range(4):
            trainer.weight.data[step] += 1
            tracer.__init__()
            sys.setprofile(tracer if step == 3 else None)
            publisher.publish(trainer)
            subscriber.sync()
            time.sleep(0.3)  # so that background work counts for the step that began it
        sys.setprofile(None)
        called, deepest = {code for code in tracer.functions if code.co_name not in ONCE}, tracer.deepest
    # Lambdas and comprehensions are parts of the function that holds them.
    named = [code for code in called if not code.co_name.startswith("<") and code.co_flags & inspect.CO_NEWLOCALS]
    by_file = Counter(code.co_filename.removeprefix(ROOT) for code in named)
    return {
        "files": len({code.co_filename for code in called}),
        "functions": len(named),
        "depth": len(deepest),
        "deepest stack": " > ".join(reversed(deepest)),
        "functions by file": dict(sorted(by_file.items())),
    }


def test_a_step_stays_within_its_limits():
    # In a process of its own, where no other test's threads are running.
    printed = subprocess.check_output([sys.executable, "-m", __name__], cwd=Path(__file__).parents[1], timeout=240)
    size = json.loads(printed)
    assert all(0 < size[figure] <= limit for figure, limit in LIMITS.items()), printed.decode()


if __name__ == "__main__":
    print(json.dumps(trace_step(), indent=2))
