"""What the control plane's client takes and returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Advert:
    """What one rank offers for direct reads. A worker has one for each slot."""

    slot: str = ""
    kind: str = ""
    number: int = 0
    version: str = ""
    replica: str = ""
    rank: int = 0
    tensor_count: int = 0
    structure: str = ""  # a digest of the table's layout, by which readers reuse their plans
    note: bytes = field(default=b"", repr=False)  # opaque, and always listed
    table: bytes | None = field(default=b"", repr=False)  # opaque, listed on request; None keeps the slot's last


@dataclass(frozen=True)
class Advertised:
    """An advertisement as the server holds it."""

    worker: str
    incarnation: str  # differs once the worker has restarted
    serial: int  # differs once it has advertised anew
    ready: bool  # the worker is alive and has not withdrawn it
    readers: int
    advert: Advert


@dataclass(frozen=True)
class GeneratorStatus:
    name: str
    state: str  # ready, stale (its heartbeats stopped) or closed
    version: str | None
    number: int | None
    fingerprint: str | None
    pause_seconds: float | None  # of its last install
    error: str | None  # of its last attempt
    last_error: str | None  # kept after later installs succeed
    silent_seconds: float


@dataclass(frozen=True)
class Status:
    newest: str | None  # the newest version announced
    number: int | None
    generators: tuple[GeneratorStatus, ...]
