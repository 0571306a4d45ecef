"""List the source files that one steady sparse step runs, from `publish` to live memory, on a directory store.

A file counts if a function in it is called, on any thread, during the fourth `publish` and `sync` of a small module.
Compiled kernels are not seen, but their callers are.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import refit


def main():
    root, called = f"{Path(refit.__file__).parent}/", set()

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(root):
            called.add(frame.f_code.co_filename.removeprefix(root))

    threading.setprofile(record)
    sys.setprofile(record)
    trainer, generator = (torch.nn.Linear(512, 512).bfloat16() for _ in range(2))
    with (
        tempfile.TemporaryDirectory() as folder,
        refit.publisher(f"uri={folder}") as publisher,
        refit.subscriber(generator, f"uri={folder}") as subscriber,
    ):
        files = {}
        for step in range(4):
            trainer.weight.data[step] += 1
            for side, call in (("publish", lambda: publisher.publish(trainer)), ("install", subscriber.sync)):
                called.clear()
                call()
                time.sleep(0.3)  # so that background work counts for the side that began it
                files[side] = set(called)
    sys.setprofile(None)
    for side, paths in files.items():
        print(f"{side}: {len(paths)} files\n  {' '.join(sorted(paths))}")
    print(f"both: {len(set().union(*files.values()))} files")


if __name__ == "__main__":
    main()
