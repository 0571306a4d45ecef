"""Make an engine fail on request, in one rank, after its weights were written."""

import functools
from pathlib import Path

FLAG = "fail-once"  # in the server's working folder


def failing(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        try:
            Path(FLAG).unlink()
        except FileNotFoundError:
            return method(*args, **kwargs)
        raise RuntimeError("the engine ran out of memory")

    return wrapper
