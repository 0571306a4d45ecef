"""Raising an exception at a chosen line of Refit's own code, as Ctrl-C or a failed allocation would."""

import dis
import faulthandler
import linecache
import random
import re
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import refit

SOURCE = str(Path(refit.__file__).parent) + "/"

THREADING = r"/(threading|queue|concurrent/futures/.*|runtime/threads)\.py$"


@dataclass
class Trace:
    lines: list[str] = field(default_factory=list)  # each line that this thread has run, as `path:number`
    raised: BaseException | None = None


@contextmanager
def tracing(error=None, at=None):
    """Records the lines that this thread runs in Refit, and raises `error()` just before the one numbered `at`.

    `at` may also be a `path:number`, for the first time that this line runs.
    Finalizers are left out, because Python drops whatever they raise. With `workers=0` all work is on this thread.
    """
    trace, before = Trace(), sys.gettrace()

    def on_line(frame, event, _):
        if event == "line" and not _cannot_raise(frame):
            trace.lines.append(f"{frame.f_code.co_filename.removeprefix(SOURCE)}:{frame.f_lineno}")
            if at in (len(trace.lines) - 1, trace.lines[-1]):
                trace.raised = error()
                raise trace.raised
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(SOURCE) and not _in_finalizer(frame) else None

    sys.settrace(on_call)
    try:
        yield trace
    finally:
        sys.settrace(before)
        # The garbage collector cannot see that a suspended generator's frame refers to `on_line`. Through it, the
        # error and all that its traceback holds would stay for good.
        trace = None


@contextmanager
def signalling(error=None, at=None):
    """Like `tracing`, but wherever Python runs a signal's handler: as a function begins, and after a call into C.

    It covers the code that deals with threads: the standard library's as well as Refit's.
    """
    trace = Trace()

    def on_event(frame, event, _):
        path, finalizer = frame.f_code.co_filename, frame.f_code.co_name == "_end"
        if event in ("call", "c_return") and re.search(THREADING, path) and not finalizer:
            trace.lines.append(f"{path}:{frame.f_lineno}:{frame.f_lasti}")
            if at in (len(trace.lines) - 1, trace.lines[-1]):
                trace.raised = error()
                raise trace.raised

    sys.setprofile(on_event)
    try:
        yield trace
    finally:
        sys.setprofile(None)


def send_signals(count, prepare, call, check, seed=0):
    """Has `count` real signals land at random moments of `call()`, each between a `prepare()` and a `check()`.

    Gives how many of them landed in a finalizer, where Python drops the `KeyboardInterrupt`. The caller saw the rest.
    """
    prepare()
    start, chance, inside, raised, dropped = time.perf_counter(), random.Random(seed), False, [], []
    call()
    seconds = time.perf_counter() - start
    check()

    def interrupt(*_):
        if inside:  # a signal that the kernel gave to another thread can be handled long after its timer was stopped
            raised.append(None)
            raise KeyboardInterrupt

    seen, before = 0, (signal.signal(signal.SIGALRM, interrupt), sys.unraisablehook)
    sys.unraisablehook = lambda event: dropped.append(event.exc_type) or before[1](event)
    try:
        while len(raised) < count:
            faulthandler.dump_traceback_later(90, exit=True)  # a hang ends the run, and shows where each thread is
            prepare()
            try:
                inside = True
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, seconds))
                call()
            except KeyboardInterrupt:
                seen += 1
            finally:
                inside = False
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert seen + dropped.count(KeyboardInterrupt) == len(raised), "an interrupt was swallowed, or repeated"
            check()
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGALRM, before[0])
        sys.unraisablehook = before[1]
    return count - seen


def _cannot_raise(frame):
    """A bare `try:`, or a return to a `with` line to call `__exit__`: Python runs no signal handler at either.

    Both lie outside the enclosing `with`, so an exception forced there would leave its lock held.
    """
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    on_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
    return operation == "NOP" or (on_with and operation in ("LOAD_CONST", "SWAP", "PUSH_EXC_INFO"))


def _in_finalizer(frame, depth=4):
    """A generator that is resumed at its `yield` while being collected cannot be told from here."""
    if not (frame and depth):
        return False
    called = frame.f_code.co_qualname == "finalize.__call__" and frame.f_locals["_"] is not None  # by the collector
    return called or frame.f_code.co_name == "__del__" or _in_finalizer(frame.f_back, depth - 1)


def first_visits(lines, within=""):
    """The numbers, for `at`, of the first time that each line ran, in the files whose path begins with `within`."""
    return sorted({line: at for at, line in reversed(list(enumerate(lines))) if line.startswith(within)}.values())
