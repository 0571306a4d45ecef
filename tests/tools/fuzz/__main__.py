"""Fuzz a decoder with atheris (`pip install atheris`). What it finds is written to the current folder.

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.tools.fuzz record -max_total_time=60
    python -m tests.tools.fuzz document -max_total_time=60

Kernels are native code, so coverage guides only the Python around them; the first line has them check every index.
"""

import logging
import random
import sys
import tempfile
from pathlib import Path

import atheris

# Modules with kernels load first, and so are not instrumented: numba compiles their bytecode.
_KERNELS = {
    "pipeline": ("geometry.plan", "memory.chunk", "memory.chunker", "memory.digest", "memory.host", "memory.resolve"),
    "stages": ("diff", "encode.compact", "encode.planes", "install"),
}

for _package, _modules in _KERNELS.items():
    for _module in _modules:
        __import__(f"refit.{_package}.{_module}")
__import__("refit.pipeline.publishing.checks")
with atheris.instrument_imports(include=["refit"]):
    from tests.tools.fuzz import mutations, targets


def _mutate(data, most, seed):
    return mutations.of_json(data, random.Random(seed))[:most] if seed % 4 else atheris.Mutate(data, most)


def main(name, *flags):
    logging.disable(logging.WARNING)
    target, sound = targets.TARGETS[name]
    with tempfile.TemporaryDirectory() as corpus:
        for number, data in enumerate(sound()):
            target(data)  # compiles before the clock starts
            Path(corpus, str(number)).write_bytes(data)
        mutator = {"custom_mutator": _mutate} if name == "document" else {}
        atheris.Setup([sys.argv[0], corpus, "-max_len=4096", "-rss_limit_mb=3000", *flags], target, **mutator)
        atheris.Fuzz()


main(*sys.argv[1:])
