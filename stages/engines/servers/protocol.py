"""What the driver of a server and the plug-ins in its ranks must agree on, and the engine releases that are supported.

Another release is refused only if it lacks something that Refit uses. Differences are therefore found by looking at
the interface, never at the release's number.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from refit.pipeline import errors
from refit.pipeline.errors import ConfigError, RefitError
from refit.pipeline.runtime.report import CheckReport, InstallReport

PROTOCOL = 4  # the version of the requests that the driver sends to the ranks, and of their answers
ACTION = "refit:"  # marks a request to SGLang's weight checker as ours
WAKING = json.dumps({"protocol": PROTOCOL, "command": "waking"})  # an engine's own request, before its memory is back

TESTED = {"vLLM": ("0.33.0", "0.36.0"), "SGLang": ("0.5.23", "1.0.1")}
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, RefitError)}


class Failure(msgspec.Struct, frozen=True):
    """An error as a rank sends it."""

    kind: str  # the name of a class in `refit.pipeline.errors`
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = next((kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values()), None)
        return cls(kind, str(error)) if kind else cls("RefitError", f"{type(error).__name__}: {error}")


class Paths(TypedDict):
    """How one rank's tensors are written."""

    in_place_bytes: int
    loader_bytes: int
    loader_names: list[str]
    notes: list[str]  # warnings for the user


class RankStatus(msgspec.Struct, kw_only=True):
    """One rank's answer to any request."""

    instance: str = ""  # differs between ranks, and after a restart
    release: str = ""  # of the engine
    replica: int = 0
    sleeping: bool = False  # the engine has given up some of its memory
    paused: bool = False  # by anyone
    label: str = ""  # the engine's weight version
    unflushed_cache: str | None = None  # a source of KV or of image embeddings that the engine's flush does not empty

    error: Failure | None = None  # of this request
    installed: InstallReport | None = None  # if this request was an install

    # The progress of the job, if this request began or named one: a stage, a rehearsal or a check.
    busy: bool = False
    job_error: Failure | None = None
    staged: bool = False  # there is something to install
    checked: CheckReport | None = None

    version: str | None = None  # the unique name of the entry that the weights are verified to be
    version_label: str | None = None  # that entry's label
    claimed: bool = False  # some version was verified earlier, so the server may have a label
    in_service: bool = True  # the weights may answer requests: they are neither half written nor lost
    asleep: bool = False  # the weights are not in memory
    followed: bool = False  # a follower has promised to restore weights that are lost
    paused_by_refit: bool = False
    paths: Paths | None = None
    mirrored: str | None = None  # why some tensors go through the engine's loader
    rehearsed: bool = False
    driver: str | None = None  # the name of the `ServerUpdater` that staged last

    def plain(self) -> dict[str, Any]:
        """As data that any engine can pass on. A report's tables of metrics stay behind."""
        return msgspec.to_builtins(self, enc_hook=lambda metrics: None)


def failed(error: BaseException, replica: int = 0) -> dict[str, Any]:
    """The answer of a rank that could not even be set up."""
    return RankStatus(error=Failure.of(error), replica=replica).plain()


class ServerStatus:
    """The answers of all of a server's ranks, in every data-parallel replica. It claims nothing that one denies."""

    def __init__(self, answers: Sequence[Mapping[str, Any]]) -> None:
        self.ranks = ranks = msgspec.convert(answers, list[RankStatus], dec_hook=lambda metrics, _: metrics())
        self.instance = min(ranks, key=lambda rank: rank.replica).instance
        self.replicas = sorted({rank.replica for rank in ranks})
        self.version = _agreed([rank.version for rank in ranks])
        self.version_label = _agreed([rank.version_label for rank in ranks])
        self.driver = _agreed([rank.driver for rank in ranks])
        self.in_service = all(rank.in_service for rank in ranks)
        self.paused = any(rank.paused for rank in ranks)
        self.sleeping = any(rank.sleeping for rank in ranks)

    def raise_first(self, failures: Sequence[Failure | None]) -> None:
        """Given a failure or None for each rank, raise the first, naming the replicas that had it."""
        if (first := next(filter(None, failures), None)) is None:
            return
        replicas = sorted({rank.replica for rank, found in zip(self.ranks, failures, strict=True) if found == first})
        where = f"{'Replicas' if len(replicas) > 1 else 'Replica'} {', '.join(map(str, replicas))}: "
        raise _ERRORS.get(first.kind, RefitError)((where if len(self.replicas) > 1 else "") + first.message)


def _agreed(values: Sequence[str | None]) -> str | None:
    return values[0] if all(value == values[0] for value in values) else None


def release(engine: str) -> str:
    """The release of the engine that this process runs in."""
    return str(getattr(sys.modules.get(engine.lower()), "__version__", "of an unknown release"))


def tested(engine: str) -> str:
    return f"{engine} {' and '.join(TESTED[engine])}"


def waits_for_refit(load_format: object, model: object) -> bool:
    """Whether an engine starts with dummy weights from a folder that `refit pull` made, and so must start paused.

    Other engines with dummy weights are left alone: they may be a benchmark's, or get their weights by other means.
    """
    return load_format == "dummy" and Path(str(model), ".refit", "state.json").exists()


@contextmanager
def importing(engine: str) -> Iterator[None]:
    """Turn the error from an interface that has changed into one that names the release."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, NotImplementedError) as error:
        message = f"Refit cannot work with {engine} {release(engine)}: {error}. It is tested with {tested(engine)}."
        raise ConfigError(message) from error
