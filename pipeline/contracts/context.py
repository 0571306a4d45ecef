"""What the stages of one publisher or subscriber share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.bands import BandSettings
from refit.pipeline.history.readback import RecordChecksum
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.streams import DEVICE_BYTES
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.pools import ThreadPools
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.store import Store

Progress = Callable[[str, int, int], None]  # an activity, its bytes done, its bytes in all; called from any thread


class Decoder(Protocol):
    """The part of an `Encoder` that readers need."""

    needs_base: bool

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta: ...


class NamedChecksum(RecordChecksum, Protocol):
    """The part of a `Checksummer` that readers need."""

    name: str


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a stage is given in `bind`: the stores, the ranks, the threads and the settings of its side."""

    role: Literal["publisher", "subscriber"]
    store: Store  # payloads
    catalog: Store  # the log, manifests and layouts; the same store, unless that cannot commit
    open_store: Callable[[str], Store]  # another, by its uri, with the same settings; the caller closes it
    control: Any = None  # the control plane's client, if there is an address
    run: str
    name: str  # of this generator or trainer
    seed: str | None = None
    timeout_s: float
    group: Group
    workers: ThreadPools
    chunk_bytes: int
    memory_bytes: int
    device_bytes: int = DEVICE_BYTES
    spill_dir: str | None = None
    band_settings: BandSettings = field(default_factory=BandSettings)  # the `layout` node
    # Stored data names its encoding and its checksum; only these can answer to those names.
    decoders: Mapping[str, Decoder] = field(default_factory=dict)
    checksums: Mapping[str, NamedChecksum] = field(default_factory=dict)
    progress: Progress = lambda activity, done, total: None

    def spool(self) -> Spool:
        """Room for one version in flight."""
        return Spool(self.memory_bytes, self.spill_dir)

    def deadline_s(self, timeout_s: object) -> float:
        """The seconds that a caller's `timeout_s` stands for."""
        if timeout_s is None:
            return self.timeout_s
        if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not abs(timeout_s) < math.inf:
            raise ConfigError(f"wait: timeout_s is {timeout_s!r}; it must be a finite number of seconds, or None.")
        return min(max(timeout_s, 0), 1e9)
