"""The versions that ModelExpress or slime wrote in a store that has no log of ours."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import torch
import xxhash

from refit.pipeline.errors import MissingError, StoreError
from refit.pipeline.feeds import LocalFeed, LocalVersion
from refit.pipeline.geometry.layout import lay_out
from refit.pipeline.geometry.placement import Claim, combine
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import Shard, box_of
from refit.pipeline.history.format import FOREIGN, MAX_DOCUMENT_BYTES, Entry, Manifest, Part, Ref, Version
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.stage import Context
from refit.stages.backends.foreign.listing import Listing, ServerRecord, Stored
from refit.stages.backends.foreign.local_copy import LocalCopy
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.documents import PATTERNS
from refit.stages.backends.weights.modules import HEAD


class _CopyingFeed(LocalFeed):
    """Hands out copies, as the local copy may move on before a staged update is installed."""

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        whole = super().delta(window, base)
        return replace(whole, values=whole.values.copy())


class ForeignHistory:
    """A foreign version's digests are taken from the local copy, once the writer's checksums have passed there."""

    def __init__(self, context: Context, seed_version: str | None = None) -> None:
        self._context, self._uri = context, context.store.uri
        seed_id = None if seed_version is None else str(seed_version)
        self._listing = Listing(context.store, context.workers, self._look_up, seed_id)
        self._copy = LocalCopy(self._listing, context.workers, self._seed_tensors, context.spill_dir)
        self._files: tuple[Stored | None, dict[str, bytes]] = None, {}

    def newest(self) -> Entry | None:
        self._listing.refresh()
        return _entry(self._listing.newest())

    def entries(self, above: int) -> Iterator[Entry]:
        listed = [each for each in reversed(self._listing.versions) if each.number > above]
        return filter(None, (_entry(each, self._listing.sizes[each.folder]) for each in listed))

    def find(self, version: str) -> Entry | None:
        return _entry(self._listing.find(version))

    def version(self, entry: Entry) -> Version:
        if self._context.group.rank:  # the leader has just listed
            self._listing.refresh()
        stored = self._listing.find(entry.version)
        if stored is None or _ref(stored) != entry.manifest:
            raise MissingError(
                f"{entry.version} was removed from {self._uri}, or written anew, while it was being read."
            )
        tensors = self._copy.load(stored)
        ties = self._ties(tensors)
        shards = [Shard(name, tensor) for name, tensor in tensors.items() if name not in ties]
        schema, held = combine([Claim.of(list(map(box_of, shards)), ties)])
        feed = _CopyingFeed(lay_out(schema, held, self._context.chunk_bytes, False), shards)
        self._read_files()
        manifest = Manifest(
            version=entry.version,
            base=entry.parent,
            encoding=stored.encoding or "raw",
            checksum=stored.checksum or "",
            layout=entry.manifest,
            digests=feed.digests(self._context.workers).astype("<u8").tobytes(),
            parts=(Part(),),
        )
        return LocalVersion(entry, manifest, feed.layout, feed, self._copy.wire_bytes, self._copy.wire_seconds)

    def files(self) -> dict[str, bytes]:
        return dict(self._files[1])

    @cached_property
    def _seed(self) -> tuple[dict[str, torch.Tensor], dict[str, bytes]]:
        return open_checkpoint(self._context.seed) if self._context.seed else ({}, {})

    def _seed_tensors(self) -> Mapping[str, torch.Tensor]:
        if not self._context.seed:
            raise MissingError(
                f"The history in {self._uri} starts from a checkpoint that is not stored there. Give seed=DIR, the "
                "checkpoint that its trainer started from."
            )
        return self._seed[0]

    def _ties(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """A tied head that the seed spells out follows its embedding, unless the history writes to it too."""
        seed = self._seed[0]
        if HEAD not in seed or (HEAD in tensors and not self._copy.is_seeds(HEAD)):
            return {}
        return next(({HEAD: name} for name, tensor in seed.items() if name != HEAD and tensor is seed[HEAD]), {})

    def _read_files(self) -> None:
        """Config and tokenizer: those beside the full version, if it has any, over the seed's."""
        full, store = self._copy.full, self._context.store
        if full is None or full == self._files[0]:
            return
        files = dict(self._seed[1])
        for item in store.list(f"{full.folder}/") if full.folder else ():
            name = item.key.removeprefix(f"{full.folder}/")
            if "/" not in name and any(fnmatchcase(name, pattern) for pattern in PATTERNS):
                files[name] = store.get(item.key, MAX_DOCUMENT_BYTES)
        self._files = full, files

    def _look_up(self, name: str) -> ServerRecord | None:
        if (control := self._context.control) is None:
            return None
        from refit.protos import modelexpress_pb2 as pb
        from refit.stages.backends.control.connection import MODELEXPRESS  # a store alone needs no gRPC

        try:
            reply = control.call("GetWeightVersion", pb.GetWeightVersionRequest(uid=name), 2.0, MODELEXPRESS)
        except StoreError:  # it has no such record, or is away; the folders alone usually tell
            return None
        ready = reply.version.state != pb.WEIGHT_VERSION_STATE_STAGING
        seed = reply.version.payload_format == pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR
        return ServerRecord(reply.version.object_storage.uri, ready, seed)


def _ref(stored: Stored) -> Ref:
    return Ref(FOREIGN + (stored.folder or ""), 0, xxhash.xxh3_128_hexdigest(repr(stored.identity).encode()))


def _entry(stored: Stored | None, wire_bytes: int = 0) -> Entry | None:
    """What only reading the weights could tell is left blank."""
    if stored is None:
        return None
    return Entry(
        number=stored.number,
        version=stored.name,
        parent=stored.base,
        counter=stored.number,
        manifest=_ref(stored),
        fingerprint="",
        total_bytes=0,
        changed_bytes=0,
        wire_bytes=wire_bytes,
        time_s=max((listed.modified_s for listed in stored.stamp), default=0.0),
    )
