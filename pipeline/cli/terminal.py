"""What commands print. Names come from stored data, so nothing in them may act on the terminal."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from refit.pipeline.errors import printable


def say(text: object) -> None:
    print(printable(text), flush=True)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.2%}" if whole else "-"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Columns that are never wrapped or cut. The first `left` are aligned left, and the rest right."""
    lines = [list(headers), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    )


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A callable of (activity, bytes done, bytes in all), for any thread. It draws only if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda activity, done, total: None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    # rich would send stdout's lines to stderr, which is right only if both are the terminal.
    bars = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    )
    tasks: dict[str, progress.TaskID] = {}
    lock = threading.Lock()

    def advance(activity: str, done: int, total: int) -> None:
        with lock:
            if activity not in tasks:
                tasks[activity] = bars.add_task(printable(activity), total=total)
            bars.update(tasks[activity], completed=done, total=total)
            if done >= total:
                bars.remove_task(tasks.pop(activity))

    with bars:
        yield advance


@contextmanager
def on_signals(handler: Callable[..., object], *numbers: int) -> Iterator[None]:
    """Only the main thread gets signals, so on any other this does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
