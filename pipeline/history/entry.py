"""An entry of the numbered log. Writing it is what commits a version."""

import msgspec

FORMAT = 1  # of log entries, manifests and layouts


class Ref(msgspec.Struct, frozen=True):
    """An object in the catalog, with what is needed to check it."""

    key: str
    size: int
    hash: str  # xxh3-128, in hex


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One version. A delta's base is the entry numbered one lower."""

    format: int = FORMAT
    number: int  # the place in the log: 0 for a seed, then 1, 2, ...; newest means highest
    version: str
    parent: str | None  # the base's name; None for a whole version
    counter: int  # the next version that is not named will be v{counter + 1}
    manifest: Ref
    fingerprint: str  # of all tensors' digests: equal weights have equal fingerprints
    total_bytes: int
    changed_bytes: int
    wire_bytes: int
    time_s: float  # since the epoch
