"""Reports as a timeline for https://ui.perfetto.dev, in Chrome's trace format."""

import fcntl
import json
import logging
import os
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from refit.pipeline.errors import ConfigError
from refit.pipeline.runtime.report import Report

_START, _END = b'[{"ph":"M","name":"refit"}', b"\n]\n"
_LOCK_S = 10.0


class Timeline:
    """A file that any number of processes add to. It is valid JSON after each report, so a killed run leaves one."""

    def __init__(self, path: str | os.PathLike[str], who: str) -> None:
        """`who` labels this side's tracks."""
        self._path, self._who = os.path.abspath(os.path.expanduser(path)), who
        self._process = zlib.crc32(f"{socket.gethostname()} {os.getpid()} {who}".encode()) >> 1
        try:
            self._append([{"ph": "M", "name": "process_name", "pid": self._process, "args": {"name": who}}])
        except OSError as error:
            raise ConfigError(f"config: cannot add to trace={path}: {error.strerror}. Give another file.") from None

    def add(self, report: Report) -> None:
        """Never raises: the version has been published or installed, whatever becomes of its trace."""
        try:
            self._append(list(self._events(report)))
        except OSError as error:
            logging.getLogger("refit").warning("%s is not in %s: %s.", report.version, self._path, error.strerror)

    def _events(self, report: Report) -> Iterator[dict[str, Any]]:
        """The whole version on the first track, and each thread's calls on one of its own."""
        calls = report.events.to_pylist()
        if not calls:
            return
        start = min(call["start_ns"] for call in calls)
        seconds = max((call["start_ns"] - start) / 1e9 + call["seconds"] for call in calls)
        figures = {key: value for key, value in vars(report).items() if not key.startswith("_")}
        yield self._slice(report.version, 0, start, seconds, figures)
        for call in calls:
            figures = {"version": report.version, "bytes": call["bytes"]}
            yield self._slice(call["stage"], 1 + call["thread"], call["start_ns"], call["seconds"], figures)

    def _slice(self, name: str, track: int, start_ns: int, seconds: float, figures: dict[str, Any]) -> dict[str, Any]:
        start = start_ns // 1000  # both ends round down, so calls that follow one another never overlap
        times = {"ts": start, "dur": (start_ns + round(seconds * 1e9)) // 1000 - start}
        return {"ph": "X", "name": name, "pid": self._process, "tid": track + 1, **times, "args": figures}

    def _append(self, events: list[dict[str, Any]]) -> None:
        lines = "".join(f",\n{json.dumps(event, separators=(',', ':'))}" for event in events).encode()
        with self._locked() as file:
            head = file.read(len(_START))
            if head and head != _START:
                raise OSError(0, "it exists and is not a trace")
            file.seek(-len(_END), os.SEEK_END) if head else file.write(_START)
            file.write(lines + _END)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        deadline = time.monotonic() + _LOCK_S
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.002)
            yield file
