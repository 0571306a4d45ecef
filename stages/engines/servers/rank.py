"""What runs in each rank of an inference server: a subscriber that stages on a thread and installs when told."""

import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

import refit
from refit.pipeline import errors
from refit.pipeline.errors import ConfigError, ConflictError, RefitError, WeightsError
from refit.pipeline.runtime.group import Group
from refit.stages.engines.servers.protocol import PROTOCOL
from refit.stages.engines.servers.releases import importing
from refit.stages.engines.servers.served import Host, ServedEngine

log = logging.getLogger(__name__)
AGREE_S = 300.0
_PLAIN = re.compile(r"(?!hydra)[a-z][\w.]*=.*", re.DOTALL)


class _EmptyModel(torch.nn.Module):
    def load_weights(self, weights: Any) -> set[str]:
        return set()


class ServerRank:
    """Every rank gets the same requests in the same order, on the thread that serves.

    What a request does never depends on how far this rank's thread has got, so ranks cannot part ways.
    """

    def __init__(self, host: Host, device: torch.device, group: Group | None = None) -> None:
        self.engine = ServedEngine(host)
        self._device, self._group, self._ranks = device, group, Group.of(group, "served", AGREE_S)
        self._thread = ThreadPoolExecutor(1, "refit-stage")
        self._subscriber: Any = None
        self._overrides: Sequence[str] | None = None
        self._ticket: str | None = None
        self._job: Future[Any] | None = None
        self._update: Any = None
        self._host: Any = host
        self._rehearsed = False

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Carry out "status", "stage" or "install". An error is part of the answer: raising could end the server."""
        report, failure = None, None
        try:
            if request.get("protocol") != PROTOCOL:
                raise ConfigError(
                    f"The request is of protocol {request.get('protocol')}, and this server's Refit speaks "
                    f"{PROTOCOL}. Install the same release of rl-refit on both sides."
                )
            if request["command"] == "stage":
                self._start(request["ticket"], request["overrides"], request["version"])
            elif request["command"] == "install":
                report = self._install(request["ticket"])
            elif request["command"] == "rehearse":
                self._rehearse()
        except Exception as error:
            failure = _describe(error)
        job = self._job
        staging = job is not None and not job.done()
        stopped = job.exception() if job and not staging else None
        return {
            "error": failure,
            "report": report,
            "version": self._subscriber.version if self._subscriber else None,
            "whole": self.engine.whole,
            "mirrored": self.engine.mirrored,
            "rehearsed": self._rehearsed,
            "ticket": self._ticket,
            "staging": staging,
            "staged": job is not None and not staging and not stopped and job.result() is not None,
            "stage_error": _describe(stopped) if stopped else None,
        }

    def sync(self, overrides: Sequence[str], version: str | None) -> None:
        """Stage and install in one go, for a caller that has paused the server."""
        self._start("sync", overrides, version)
        self._install("sync")

    def close(self) -> None:
        self._ticket, self._job = None, None
        self._thread.submit(self._close).result()

    def _start(self, ticket: str, overrides: Sequence[str], version: str | None) -> None:
        # These come over the network, and Hydra would import whatever a `_target_` names.
        if odd := [each for each in overrides if not _PLAIN.fullmatch(each) or _builds_objects(each)]:
            raise ConfigError(
                f"A server takes only plain key=value overrides, with no _target_, ${{...}} or braces, but one sets "
                f"{odd[0].partition('=')[0]!r}."
            )
        self._ticket, self._job = ticket, self._thread.submit(self._stage, list(overrides), version)

    def _stage(self, overrides: list[str], version: str | None) -> Any:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_device(self._device)
        try:
            self._drop()
            if overrides != self._overrides:
                self._close()
                self._subscriber, self._overrides = (
                    refit.subscriber(self.engine, *overrides, group=self._group),
                    overrides,
                )
            self._update = self._fit(version)
        except Exception as error:
            if not isinstance(error, RefitError):
                log.exception("Refit could not stage an update.")
            raise
        return self._update

    def _fit(self, version: str | None) -> Any:
        """One rank's mirror may overlap another's boxes, which the proof cannot count. Whole tensors always agree."""
        try:
            return self._subscriber.stage(version)
        except WeightsError:  # on every rank
            reasons = self._ranks.gather("stage", self.engine.mirrored)
            if len(reasons) == 1 or not any(reasons):
                raise
        self.engine.mirror_whole_tensors(next(filter(None, reasons)))
        try:
            return self._subscriber.stage(version)
        except WeightsError:
            self.engine.mirror_whole_tensors(None)
            raise

    def _rehearse(self) -> None:
        """Make each call into the engine that an install and its undo will make, in a way that changes nothing.

        A reload is given an empty model. What the engine derives from its weights is recomputed from the same weights,
        but only if staging has shown that the engine keeps them as they came: a second repacking would damage them.
        """
        if self._rehearsed:
            return
        with importing(self._host.name):
            self._host.rehearse_reload(_EmptyModel())
            if not self.engine.mirrored:
                self._host.rederive()
        self._rehearsed = True

    def _install(self, ticket: str) -> dict[str, Any] | None:
        if self._job is None or ticket != self._ticket:
            raise ConflictError("Another update was staged meanwhile. Run only one `refit follow` for each server.")
        job, self._job = self._job, None
        update = job.result()  # bounded by the subscriber's own deadlines
        if update is None:
            return None
        try:
            report = update.install()
        finally:
            self._drop()
        names = ("version", "total_bytes", "changed_bytes", "wire_bytes", "seconds", "pause_seconds")
        return {name: getattr(report, name) for name in names}

    def _drop(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update.discard()

    def _close(self) -> None:
        self._drop()
        subscriber, self._subscriber, self._overrides = self._subscriber, None, None
        if subscriber is not None:
            subscriber.close()


def _builds_objects(override: str) -> bool:
    return "_target_" in override or "{" in override


def _describe(error: BaseException) -> dict[str, str]:
    kind = next((cls.__name__ for cls in type(error).__mro__ if getattr(errors, cls.__name__, None) is cls), None)
    return {"kind": kind or "RefitError", "message": str(error) if kind else f"{type(error).__name__}: {error}"}
