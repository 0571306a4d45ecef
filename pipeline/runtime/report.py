"""What a publish or an install tells its caller. Byte counts are for all ranks together; times are this rank's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from refit.pipeline.runtime.markup import report_html
from refit.pipeline.runtime.metrics import Metrics

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Report:
    version: str
    total_bytes: int  # of the model
    changed_bytes: int  # of the elements that differ; all of them where nothing was compared
    wire_bytes: int  # written or read, manifests included
    seconds: float  # in our calls, from the first to the last
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)  # what the trainer published with it
    _metrics: Metrics = field(default_factory=Metrics, repr=False, compare=False)

    @property
    def metrics(self) -> "pa.Table":
        """A row for each stage: `stage`, `calls`, `seconds` (added over threads), `bytes`."""
        return self._metrics.totals()

    @property
    def events(self) -> "pa.Table":
        """A row for each call of a stage: `stage`, `thread`, `start_ns` (since the epoch), `seconds`, `bytes`."""
        return self._metrics.events()

    def _repr_html_(self) -> str:
        return report_html(vars(self), self.metrics.to_pylist())


@dataclass(frozen=True, kw_only=True)
class PublishReport(Report):
    base: str | None  # None for a whole version
    stage_seconds: float  # how long the trainer was blocked


@dataclass(frozen=True, kw_only=True)
class InstallReport(Report):
    pause_seconds: float
    wire_seconds: float  # spent fetching
    repaired: tuple[str, ...] = ()  # tensors that had drifted from the version held before


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """How live weights compare with a version. It is the same on all ranks."""

    version: str
    matches: bool  # no checked tensor differs, and at least one was checked
    differing: tuple[str, ...]
    stale: dict[str, str]  # for a differing tensor that holds an earlier version's bits, that version
    unchecked: tuple[str, ...]  # transformed or left out by the engine, or not in the version
    checked: int  # how many tensors were compared
