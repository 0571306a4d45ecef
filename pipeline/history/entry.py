"""An entry of the numbered log. Writing it is what commits a version."""

from collections.abc import Mapping
from typing import Any

import msgspec

from refit.pipeline.errors import ConfigError

FORMAT = 1  # of log entries and manifests
DIGESTS = "digests"  # the encoding of a version that has digests and no weights, as graph=audit publishes
MAX_METADATA_BYTES = 4096


class Ref(msgspec.Struct, frozen=True):
    """An object in the catalog, with what is needed to check it."""

    key: str
    size: int
    hash: str  # xxh3-128, in hex


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One version. A delta's base is the entry numbered one lower."""

    format: int = msgspec.field(default_factory=lambda: FORMAT)  # a factory, so that it is never omitted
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
    metadata: dict[str, Any] = {}  # the trainer's own notes; not stored if empty

    def __hash__(self) -> int:
        return hash((self.number, self.manifest))


def no_weights(version: str, uri: str) -> ConfigError:
    """The error for an attempt to read the weights of a version whose encoding is `DIGESTS`."""
    return ConfigError(
        f"{version} in {uri} was published with graph=audit, so it has digests and no weights. Compare weights with it "
        "by `refit check` or subscriber.check(); to send weights, publish with another graph."
    )


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """What readers will get back: a scalar of numpy or torch becomes a number, and NaN or infinity becomes None."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise ConfigError(f"publish: metadata must map strings to JSON values; found {metadata!r:.200}.")
    try:
        text = msgspec.json.encode(metadata, enc_hook=_as_json)
        if len(text) > MAX_METADATA_BYTES:
            raise ConfigError(
                f"publish: metadata has {len(text):,} bytes as JSON; the limit is {MAX_METADATA_BYTES:,}."
            )
        return msgspec.json.decode(text)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise ConfigError(f"publish: metadata cannot be stored as JSON: {error}.") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(value, "shape", None) == ():
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")
