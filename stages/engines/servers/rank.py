"""What runs in each rank of an inference server: a subscriber that stages on a thread and installs when told."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import torch
from torch import nn

import refit
from refit.pipeline.errors import ConfigError, ConflictError, RefitError, WeightsError, log
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.report import CheckReport, InstallReport
from refit.pipeline.runtime.threads import Task
from refit.pipeline.stage import Change, Engine
from refit.stages.engines.loader.evidence import Evidence
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.served import LiveReader, ServedModel
from refit.stages.engines.module import config_of
from refit.stages.engines.servers.protocol import PROTOCOL, Failure, Paths, RankStatus, importing, release
from refit.stages.engines.servers.updater import check_plain

MOST_NAMES = 64  # in a status, which is asked for every few seconds
AGREE_S = 300.0


class ServedEngine(Engine):
    """The rank's model and its draft models, which change in one transaction. The caller pauses the server."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.whole = True  # false from the first write of an install until it is finished or undone
        self.paused = False  # whether the server is known to be paused for an install
        self.mirrored: str | None = None  # why some tensors go through a mirror and the loader, if any do
        self.untraced: str | None = None  # why all do, as whole tensors
        self.paths: Paths = {"in_place_bytes": 0, "loader_bytes": 0, "loader_names": [], "notes": []}
        evidence = [Evidence(host), *(Evidence(draft, host) for draft in host.drafts())]
        self._models = [ServedModel(each, self._note) for each in evidence]
        self._reader = LiveReader(evidence)
        self._schema: Schema | None = None
        self._shards: Sequence[Shard] = ()
        self._parts: list[Sequence[Shard]] = []  # each model's shards, as they were joined
        self._skipped: set[str] = set()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        known, self._schema = self._schema, None
        for model in self._models:
            if (schema is not known and schema != known) or model.paths.outdated():
                model.prepare(schema)
            model.check_memory(self.paused)  # an install asks for the shards again, before it writes
        self._schema = schema
        if list(map(id, self._parts)) != [id(model.shards) for model in self._models]:
            self._parts = [model.shards for model in self._models]
            self._shards = [shard for part in self._parts for shard in part]
            self._describe()
        return self._shards

    def ignores(self, name: str) -> bool:
        """The engine may skip what it skipped in its own checkpoint, such as MTP layers when it has no draft model."""
        if known := name in self._models[0].evidence.saved_trace.kinds:
            self._skipped.add(name)
        return known

    def model_config(self) -> Mapping[str, Any]:
        return config_of(self.host.model)

    def drifted_outside_shards(self) -> Sequence[str]:
        return [name for model in self._models for name in model.drifted()]

    def engine_to_check(self) -> Engine:
        return self._reader

    def pause(self) -> None:
        self.whole = False
        if self._skipped:
            skipped, self._skipped = listed(map(repr, sorted(self._skipped))), set()
            self._note(f"The engine's loader skips {skipped}, so changes to them do not reach it.")

    def refresh(self, change: Change) -> None:
        for model in self._models:  # the target is first, as a draft may derive from it
            model.refresh(change)

    def resume(self) -> None:
        for model in self._models:
            model.settle()
        self.whole = True

    def rehearse(self) -> None:
        """After a stage, make each call into the engine that an install will make, in a way that changes nothing."""
        self.host.rehearse_reload(_EmptyModel())
        for model in self._models:
            model.rehearse()

    def mirror_whole_tensors(self, reason: str | None) -> None:
        """From the next stage on, use no trace; or with None, use it again."""
        self._models[0].evidence.untraced, self._schema = reason, None

    def _note(self, note: str) -> None:
        if note not in self.paths["notes"]:
            log.warning("%s", note)
            self.paths["notes"] = [*self.paths["notes"], note]

    def _describe(self) -> None:
        chosen = [model.paths for model in self._models]
        names = sorted({name for paths in chosen for name in paths.not_in_place & paths.trace.published})
        mirrors = [pieces for model in self._models for pieces in model.mirror.values()]
        reason = next((reload.reason for paths in chosen for reload in paths.mirrored), None)
        if reason and reason != self.mirrored:
            log.warning("Refit installs %s through a host mirror and the loader, because %s.", listed(names, 3), reason)
        self.mirrored, self.untraced = reason, chosen[0].trace.failure
        self.paths = self.paths | {
            "in_place_bytes": sum(
                {s.tensor.data_ptr(): s.tensor.nbytes for paths in chosen for s in paths.shards}.values()
            ),
            "loader_bytes": sum(piece.nbytes for pieces in mirrors for piece in pieces.values()),
            "loader_names": names[:MOST_NAMES],
        }
        for model in self._models[1:]:
            if failure := model.evidence.saved_trace.failure:
                self._note(f"The draft model's own weights are not updated, because {failure}.")


class _EmptyModel(nn.Module):
    def load_weights(self, weights: Any) -> set[str]:
        return set()


class ServerRank:
    """Every rank gets the same requests in the same order, on the thread that serves.

    What a request does never depends on how far this rank's own thread has got, so ranks cannot part ways. Only an
    install, which comes in a pause, waits for other ranks on the serving thread: at any other time, one of them may
    be inside a forward pass that waits for this one.

    `dummy` says that the engine started from random weights.
    """

    def __init__(self, host: Host, device: torch.device, group: Group | None = None, dummy: bool = False) -> None:
        self.engine = ServedEngine(host)
        self._device, self._group, self._ranks = device, group, Group.of(group, "served", AGREE_S)
        self._answers = self._ranks.channel("answers")
        self._thread = ThreadPoolExecutor(1, "refit-stage")
        # The commands "stage" and "check" each have their own of these, so `refit check` does not disturb a follower.
        self._subscribers: dict[str, Any] = {}
        self._overrides: dict[str, Sequence[str]] = {}  # those that opened each subscriber
        self._jobs: dict[str, tuple[str, Future[Any]]] = {}  # the latest job, and the ticket that names it
        self._rehearsed: tuple[str | None] | None = None  # how the engine was written at the last rehearsal
        self._state = RankStatus(instance=uuid.uuid4().hex, release=release(host.name))  # what every answer repeats
        self._lost = dummy  # the weights may be garbage, and no version has been verified since

    def answer(self, request: Mapping[str, Any], **from_engine: Any) -> dict[str, Any]:
        """Carry out a command, and give a `RankStatus` as plain data. `from_engine` has the fields that it knows.

        An error is part of the answer, since raising it could end the server.
        """
        self._state = msgspec.structs.replace(self._state, **from_engine)
        try:
            outcome = self._carry_out(request)
        except Exception as error:
            outcome = {"error": Failure.of(error)}
        subscriber = self._subscribers.get("stage")
        entry = subscriber.entry if subscriber else None
        self._lost &= entry is None
        status = msgspec.structs.replace(
            self._state,
            version=entry.unique_name if entry else None,
            version_label=entry.label if entry else None,
            in_service=self._in_service,
            paths=self.engine.paths,
            mirrored=self.engine.mirrored,
            rehearsed=self._rehearsed == (self.engine.mirrored,),
            **outcome,
        )
        return status.plain()

    @property
    def _in_service(self) -> bool:
        """Lost weights stop only a server that is followed. Whoever drives another may restore them by other means."""
        return self.engine.whole and not (self._lost and self._state.followed)

    def gather(self, answer: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's answer to an install, for an engine that passes on only one."""
        return self._answers.gather("install", answer)

    def sync(self, overrides: Sequence[str], version: str | None) -> None:
        """Stage and install in one go, for a caller that has paused the server."""
        request = {"protocol": PROTOCOL, "ticket": "sync", "driver": None, "overrides": overrides, "version": version}
        for command in ("stage", "rehearse", "install"):
            self._carry_out(request | {"command": command})

    def hold(self) -> None:
        """The engine has started paused, on dummy weights. Whoever first brings a version resumes it."""
        self._state.followed = self._state.paused_by_refit = True

    def sleep(self) -> None:
        """Call before the engine gives up the memory of its weights. Returns once nothing of ours reads them."""
        self._abandon_update()
        if subscriber := self._subscribers.get("stage"):
            subscriber.mark_weights_lost()
        self._state.asleep = self._lost = True

    def wake(self) -> None:
        """The memory is back, but no version is claimed until staging has checked what it holds."""
        self._state.asleep = False

    def close(self) -> None:
        self._abandon_update()
        while self._subscribers:
            self._subscribers.popitem()[1].close()

    def _carry_out(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the fields of the answer that are about this request."""
        if request.get("protocol") != PROTOCOL:
            raise ConfigError(
                f"The request is of protocol {request.get('protocol')}, and this server's Refit speaks "
                f"{PROTOCOL}. Install the same release of rl-refit on both sides."
            )
        match request["command"]:
            case "stage":
                self._start(request, self._stage)
                self._state.driver = request["driver"]
            case "check":
                self._start(request, lambda subscriber, version: subscriber.check(version))
            case "rehearse":
                self._rehearse(request["ticket"])
            case "install":
                return {"installed": self._install(request["ticket"])}
            case "pausing":  # noted here, so that a new driver can tell a dead one's pause from an operator's
                self._state.paused_by_refit |= not self._state.paused
            case "resumed":
                self._state.paused_by_refit = False
            case "follow":
                self._state.followed = request["followed"]
            case "waking":  # the engine stays paused if this rank is out of service, and the follower resumes it
                self._state.paused_by_refit |= not self._in_service
        return self._progress(request["ticket"]) if "ticket" in request else {}

    def _start(self, request: Mapping[str, Any], work: Callable[[Any, str | None], Any]) -> None:
        purpose, overrides = request["command"], request["overrides"]
        check_plain(overrides)
        self._check_awake()
        self._submit(purpose, request["ticket"], lambda: work(self._open(purpose, overrides), request["version"]))

    def _check_awake(self) -> None:
        if self._state.asleep:
            raise ConflictError("The engine is asleep, so its weights can be neither read nor written. Wake it first.")

    def _submit(self, purpose: str, ticket: str, work: Callable[[], Any]) -> None:
        def job() -> Any:
            if self._device.type != "cpu":
                torch.get_device_module(self._device).set_device(self._device)
            try:
                return work()
            except Exception as error:
                if not isinstance(error, RefitError):
                    log.exception("Refit's work in the background failed.")
                raise

        self._jobs[purpose] = ticket, self._thread.submit(job)  # this frees an update that the last job had staged

    def _job(self, ticket: str) -> Future[Any]:
        """Its result is a staged update, None if there is nothing to install, or a check's report.

        Waiting for it is bounded by the subscriber's own deadlines.
        """
        if (job := dict(self._jobs.values()).get(ticket)) is None:
            self._check_awake()
            raise ConflictError(
                "The engine has restarted or slept meanwhile, has begun another update or check, or has already "
                "installed this update. Try again, and run only one `refit follow` for each server."
            )
        return job

    def _progress(self, ticket: str) -> dict[str, Any]:
        if not (job := self._job(ticket)).done():
            return {"busy": True}
        if error := job.exception():
            return {"job_error": Failure.of(error)}
        result = job.result()
        return {"checked": result} if isinstance(result, CheckReport) else {"staged": result is not None}

    def _wait_until_idle(self) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting, and has already waited for the thread
            self._thread.submit(lambda: None).result()

    def _abandon_update(self) -> None:
        self._state.driver = None
        self._jobs.pop("stage", None)
        self._wait_until_idle()

    def _open(self, purpose: str, overrides: Sequence[str]) -> Any:
        """A subscriber stays open for as long as requests bring the same overrides."""
        if purpose in self._subscribers and overrides != self._overrides[purpose]:
            self._subscribers.pop(purpose).close()
        if purpose not in self._subscribers:
            self._overrides[purpose] = overrides
            self._subscribers[purpose] = refit.subscriber(self.engine, *overrides, group=self._group)
        return self._subscribers[purpose]

    def _stage(self, subscriber: Any, version: str | None) -> Any:
        """Falls back to mirrors of entire tensors on every rank if one rank's loader cannot be traced.

        That rank's entire tensors would overlap the other ranks' slices, and their digests could not be added up.
        """
        try:
            return subscriber.stage(version)
        except WeightsError:  # on every rank
            reasons = self._ranks.gather("stage", self.engine.untraced)
            if len(reasons) == 1 or not any(reasons):
                raise
        self.engine.mirror_whole_tensors(next(filter(None, reasons)))
        try:
            return subscriber.stage(version)
        except WeightsError:
            self.engine.mirror_whole_tensors(None)
            raise

    def _rehearse(self, ticket: str) -> None:
        """Make each call into the engine that an install and its undo will make, in a way that changes nothing.

        The calls are made here, between forward passes. The ranks then compare outcomes in the background.
        """
        update = self._job(ticket).result()
        rehearsal = Task(importing(self.engine.host.name)(self.engine.rehearse))
        rehearsal.run(Exception)

        def compare() -> Any:
            try:
                self._ranks.each("rehearse", partial(rehearsal.result, 0))
            except Exception:
                if update:  # else the error's traceback would keep its patch until Python next collects cycles
                    update.discard()
                raise
            self._rehearsed = (self.engine.mirrored,)
            return update

        self._submit("stage", ticket, compare)

    def _install(self, ticket: str) -> InstallReport | None:
        update = self._job(ticket).result()
        del self._jobs["stage"]
        if update is None:
            return None
        self._wait_until_idle()  # a check may still be reading the weights
        try:
            self.engine.paused = True
            report = update.install()
        finally:
            self.engine.paused = False
        self._state.claimed = True
        return report
