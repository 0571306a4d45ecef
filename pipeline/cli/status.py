"""Show each generator's version, lag, last pause and last error.

    refit status uri=s3://bucket/run1 control.address=HOST:PORT [json=true]

Generators report only with announce=grpc. If they were given run=NAME, give that too. A lag is in versions behind the
newest; "stale" means that a generator's heartbeats have stopped.
"""

import json
import logging
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain, table
from refit.pipeline.config.build import OpenLog
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import ConfigError, StoreError
from refit.stages.backends.control import Control, Status


def run(config: DictConfig) -> None:
    if config.uri is None and config.control.address is None:
        raise ConfigError("status: give control.address=HOST:PORT, and the uri= or run= that the generators have.")
    report = _report(config)
    if config.json:
        print(json.dumps(report, indent=2))
        return
    print(
        f"{plain(report['run'])}: "
        + (f"the newest version is {plain(report['newest'])}" if report["newest"] else "no version yet")
    )
    if report["held"]:
        print(plain(f"A rollback holds followers at {report['held']}, until `refit rollback uri=URI release=true`."))
    if report["pinned"]:
        print(plain(f"Pinned: {', '.join(report['pinned'])}."))
    if report["generators"]:
        print(
            table(
                ("generator", "state", "version", "lag", "last pause", "last error"),
                map(_row, report["generators"]),
                left=6,
            )
        )
    elif config.control.address is None:
        print("Only the control plane knows what generators serve: give control.address=HOST:PORT.")
    else:
        print("No generator has reported. Each needs announce=grpc, and this uri= or run=.")


def _report(config: DictConfig) -> dict[str, Any]:
    with ExitStack() as stack:
        opened = None if config.uri is None else stack.enter_context(OpenLog(config))
        run = opened.context.run if opened else "default" if config.run is None else str(config.run)
        status = Status(None, None, ())
        if config.control.address is not None:
            control: Control = stack.enter_context(instantiate(config.control))
            status = control.status(run)
        newest, number, held, pins = status.newest, status.number, None, list[str]()
        if opened:  # the store is the truth, and an announcement can be lost
            try:
                history = opened.followed
                entry, held = history.heads()
                newest, number = (entry.version, entry.number) if entry else (newest, number)
                pins = list(dict.fromkeys(pin.entry.version for pin in history.marks.pins()))
            except StoreError as error:
                if config.control.address is None:
                    raise
                logging.getLogger("refit").warning("The newest version is as last announced. %s", error)
    generators = [
        asdict(each) | {"lag": None if each.number is None or number is None else max(0, number - each.number)}
        for each in status.generators
    ]
    marks = {"held": held and held.version, "pinned": pins}
    return {"run": run, "newest": newest, "number": number, **marks, "generators": generators}


def _row(generator: dict[str, Any]) -> list[object]:
    pause, error = generator["pause_seconds"], generator["last_error"]
    cells = [generator[key] for key in ("name", "state", "version", "lag")]
    cells += [
        None if pause is None else f"{pause * 1000:.1f} ms",
        error and (error if generator["error"] else f"(past) {error}"),
    ]
    return ["-" if cell is None else cell for cell in cells]
