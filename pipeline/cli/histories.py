"""What the commands that read a history share: opening it, and replaying it into scratch memory.

Unlike a subscriber, a replay does not go round damage.
"""

import logging
import zlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
from omegaconf import DictConfig

from refit.pipeline.errors import IntegrityError, MissingError
from refit.pipeline.geometry.tensors import DTYPES, Schema, Shard
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.patching import PatchBuilder, resolve, verify
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.stage import Engine, Leg, Request, Route
from refit.pipeline.subscribing.transaction import LiveWeights
from refit.stages.backends.weights.checkpoints import HeaderEntry, stored_header

log = logging.getLogger("refit")


def followed(session: Session) -> History:
    """The history that a subscriber would follow, which may be another tool's."""
    return session.stages["transfer"].history(session.history)


def chosen(history: History, config: DictConfig) -> Entry:
    """The entry that `version` names, or the newest. Nothing is waited for."""
    newest = history.newest()
    if newest is None:
        raise MissingError(f"Nothing is published in {history.uri}. Check the uri.")
    if config.get("version") is None:
        return newest
    name = keys.version_name(str(config.version), history.uri)
    if found := history.find(name, newest):
        return found
    raise MissingError(f"{history.uri} has no version {name!r}; its newest is {newest.version}. See `refit inspect`.")


class _Scratch(Engine):
    def __init__(self, spool: Spool) -> None:
        self._spool, self._shards = spool, list[Shard]()
        self._schema: Schema | None = None
        self.bytes: dict[str, np.ndarray] = {}

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema != self._schema:
            sizes = dict(zip(schema.names, schema.nbytes.tolist(), strict=True))
            self._schema, self.bytes = schema, {name: self._spool.allocate(size) for name, size in sizes.items()}
            self._shards = [
                Shard(name, _viewed(self.bytes[name], DTYPES[dtype], shape))
                for name, dtype, shape in zip(schema.names, schema.dtypes, schema.shapes, strict=True)
            ]
        return self._shards


def _viewed(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).reshape(shape) if data.size else torch.empty(shape, dtype=dtype)


class Replay:
    def __init__(self, session: Session, history: History) -> None:
        self._session, self._context, self._history = session, session.context, history
        self._scratch = _Scratch(self._context.spool())
        self._live = LiveWeights(self._scratch, session, history)
        self._builder = PatchBuilder(session, history)
        self._held: Version | None = None  # what the scratch memory is verified to be
        self._sound_files: set[object] = set()

    def lose(self) -> None:
        """A version was not applied, so the deltas after it have no base."""
        self._held = None

    def step(self, entry: Entry, newest: bool) -> bool:
        """Apply `entry`, or raise. False for a delta with no base, whose records could only be checked on their own."""
        version, memory = self._live.fit(partial(self._history.version, entry))
        held, self._held = self._held, None
        based = entry.parent is None or (held is not None and held.entry.number == entry.number - 1)
        decoder = self._context.decoders.get(version.manifest.encoding)
        if based or not (decoder and decoder.needs_base):
            self._apply(self._builder.request(memory, version, held, Metrics()))
        if based:
            verify(memory, version, [memory.share(memory.memory.measure(self._context.workers))], self._history.uri)
        self._check_companions(version, based, newest)
        self._held = version if based else None
        return based

    def _apply(self, request: Request) -> None:
        """Apply the target's own records, and no others."""
        transfer, install = self._session.stages["transfer"], self._session.stages["install"]
        route = Route([Leg([transfer.feed(request, request.target)], request.wanted)])
        with closing(resolve(route, install, request)) as patch:
            install.write_patch(patch, request)

    def _check_companions(self, version: Version, rebuilt: bool, newest: bool) -> None:
        """What no record covers: config and tokenizer, and the indexes and headers that other tools read."""
        store = self._context.store
        if not self._sound_files.issuperset(version.manifest.files.values()):
            self._history.files(version)
            self._sound_files = set(version.manifest.files.values())
        for key, source in version.manifest.copies.items():
            expected = self._history.read(source)
            try:
                if store.get(key, len(expected)) != expected:
                    raise IntegrityError(f"{store.uri}/{key} is damaged: it differs from what was published.")
            except MissingError:
                if not newest:
                    raise
                log.warning("%s is not there yet, and other tools need it. The next publish writes it.", key)
        for key in (key for part in version.manifest.parts for key in part.objects if key.endswith(".safetensors")):
            try:
                self._check_header(version, key, rebuilt)
            except (ValueError, LookupError) as error:
                raise IntegrityError(f"{store.uri}/{key} has a damaged header: {error}.") from None

    def _check_header(self, version: Version, key: str, rebuilt: bool) -> None:
        store, schema = self._context.store, version.layout.schema
        size, end = store.size(key), 0
        entries, sums, start = stored_header(store, key, size)
        for name, found in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
            stop, tensor = found.end, schema.index[name]
            whole = version.entry.parent is None
            kind = (schema.dtypes[tensor], schema.shapes[tensor]) if whole else ("U8", (stop - end,))
            if found != HeaderEntry(*kind, end, stop):
                raise ValueError(f"its entry for {name!r} is wrong")
            summed = rebuilt and version.manifest.checksum == "adler32"
            if summed and sums[name] != f"{zlib.adler32(self._scratch.bytes[name].data):08x}":
                raise ValueError(f"its checksum of {name!r} is wrong")
            end = stop
        if start + end != size:
            raise ValueError(f"it accounts for {start + end:,} of {size:,} bytes")
