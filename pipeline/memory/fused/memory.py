"""The Triton back end on a generator: its drift check, and its dense and sparse writes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from weakref import WeakValueDictionary

import numpy as np
import torch

from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.tensors import COL_OFFSETS, ROW_OFFSETS, TILE, Schema, Shard
from refit.pipeline.memory.bits import address_of
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.device import DeviceMemory
from refit.pipeline.memory.fused import trial, walks
from refit.pipeline.memory.fused.formats import form_of
from refit.pipeline.memory.fused.patches import HEAD_BYTES, Picked, Slab, packed, pick
from refit.pipeline.memory.fused.table import Arena, Batch, batches
from refit.pipeline.memory.host import DIGEST, HostMemory
from refit.pipeline.memory.memory import Memory, Resolved, Write
from refit.pipeline.memory.streams import LANES, Lane, within_memory
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools

_LEAST_ARENA_BYTES = 1 << 20
_NONE = np.empty(0, np.int64), np.empty(0, np.uint64)  # no tiles, and no changes to their digests


@dataclass(frozen=True, eq=False)
class _Unresolved(Resolved):
    picked: dict[torch.device, Picked]  # `finish` resolves those of all chunks together


@dataclass(frozen=True, eq=False)
class _Holding:
    """A write that keeps the lanes' arenas alive, so that neither it nor its undo has to find device memory."""

    write: Write
    arenas: Sequence[Arena]

    def apply(self) -> None:
        self.write.apply()

    def undo(self) -> None:
        self.write.undo()


def memory_for(schema: Schema, shards: Sequence[Shard], backend: str = "auto") -> Memory:
    """The back end that `install.backend` asks for. Triton serves a device if it passes its trial for each width."""
    elsewhere = next((shard for shard in shards if not shard.tensor.is_cpu), None)
    if elsewhere and backend == "numba":
        raise ConfigError(
            f"install.backend=numba reaches only host memory; {elsewhere.name!r} is on {elsewhere.tensor.device}."
        )
    if not elsewhere and backend in ("auto", "numba"):
        return HostMemory(schema, shards)
    forms: dict[torch.device, set[int]] = defaultdict(set)
    for shard in shards:
        forms[shard.tensor.device].add(form_of(shard.tensor.dtype, shard.tensor.dtype))
    if len(forms) > 1:
        forms.pop(torch.device("cpu"), None)
    devices = [
        device
        for device, held in forms.items()
        if trial.wants_triton("install.backend", backend, device)
        and all(trial.trusted(trial.installing, device, form) for form in held)
    ]
    return TritonMemory(schema, shards, devices) if devices else DeviceMemory(schema, shards)


class TritonMemory(DeviceMemory):
    """Kernels serve the tensors on `devices`. Any others, such as an engine keeps on the host, are left to torch."""

    merged_share = 1.0  # a copy would have to be read back from the device

    def __init__(self, schema: Schema, shards: Sequence[Shard], devices: Collection[torch.device]) -> None:
        super().__init__(schema, shards)
        self._fused, self.pinned = devices, False
        self._forms = np.log2(self.widths).astype(np.int64)  # by tile; the first forms are the widths, with no cast
        self._reserved: WeakValueDictionary[Lane, Arena] = WeakValueDictionary()
        self._tables: dict[torch.device, tuple[object, list[Batch]]] = {}  # the last, as each drift check's are alike
        offsets = torch.from_numpy(self.offsets)
        self._offsets = {device: offsets.to(device, copy=True) for device in devices if len(offsets)}

    def _for_kernels(self, spans: np.ndarray, device: torch.device) -> np.ndarray:
        """The same spans, with the scattered ones pointing to the device's copy of `offsets`."""
        if self._offsets:
            spans = spans.copy()
            spans[:, [ROW_OFFSETS, COL_OFFSETS]] += self._offsets[device].data_ptr() - address_of(self.offsets)
        return spans

    @cached_property
    def _read_groups(self) -> list[np.ndarray]:
        """One launch covers tiles of any number and size. It is queued by the caller's thread, behind its own work."""
        return [self.whole_spans()]

    def _visit(self, lane: Lane, spans: np.ndarray, mode: int, flat: np.ndarray, nbytes: int) -> np.ndarray:
        if lane.device not in self._fused:
            return super()._visit(lane, spans, mode, flat, nbytes)
        arena = self._reserved.get(lane)
        room = min(arena.nbytes, nbytes) if arena else nbytes
        key, parts = self._tables.get(lane.device, (None, []))
        if key != (wanted := (spans.tobytes(), room, mode == DIGEST)):
            parts = batches(self._for_kernels(spans, lane.device), self._forms[spans[:, TILE]], room, mode != DIGEST)
            self._tables[lane.device] = wanted, parts
        return walks.visit(lane, parts, mode, flat, arena)

    def resolve(self, spans: np.ndarray, delta: Delta, spool: Spool) -> Resolved:
        picked, left = {}, np.ones(len(spans), bool)
        for device, there in self.by_device(spans):
            if device in self._fused:
                picked[device] = pick(self._for_kernels(spans[there], device), delta).held(spool)
                left &= ~there
        rest = super().resolve(spans[left], delta, spool) if left.any() else Resolved(None, *_NONE, 0)
        changed_bytes = rest.changed_bytes + sum(part.changed_bytes for part in picked.values())
        return _Unresolved(rest.write, rest.tiles, rest.changes, changed_bytes, picked)

    def finish(self, parts: Sequence[Resolved], spool: Spool, workers: ThreadPools) -> tuple[list[Write], np.ndarray]:
        writes, changes = super().finish(parts, spool, workers)
        picked = [part.picked for part in parts if isinstance(part, _Unresolved)]
        dense, staged, arenas = len(picked) < len(parts), list[Write](), list[Arena]()
        for device in self._fused:
            there = [by_device[device] for by_device in picked if device in by_device]
            stage = partial(self._stage, device, there, dense, spool, workers)
            reserved, found = within_memory(stage, self.device_bytes, device)
            for slab, sums in found:
                np.add.at(changes, slab.tiles, sums)
                staged.append(slab)
            arenas += reserved
        self._reserved.update({arena.lane: arena for arena in arenas})
        return [_Holding(write, arenas) for write in staged + writes], changes

    def _stage(
        self, device: torch.device, parts: list[Picked], dense: bool, spool: Spool, workers: ThreadPools, budget: int
    ) -> tuple[list[Arena], list[tuple[Slab, np.ndarray]]]:
        """Gives the arenas that the pause will stream through, and each slab with its changes to the digests."""
        lanes, lane_bytes = self.lanes[device].all, budget // (2 * LANES)
        groups, arenas = packed(parts, lane_bytes, spool), []
        ends = np.cumsum([sum(part.cost for part in group) + HEAD_BYTES for group in groups])
        resident = int(np.searchsorted(ends, budget - lane_bytes, "right"))  # the rest is for a drift check's arena
        if dense or resident < len(groups):  # the lanes' arenas share that rest, unless it is very small
            arena_bytes = max(lane_bytes // LANES, min(lane_bytes, _LEAST_ARENA_BYTES))
            resident = int(np.searchsorted(ends, budget - LANES * arena_bytes, "right"))
            groups[resident:] = packed(chain.from_iterable(groups[resident:]), arena_bytes, spool)
            arenas = [lane.run(Arena, lane, arena_bytes) for lane in lanes]
        found = [Slab(group) for group in groups]

        def stage(number: int) -> np.ndarray:
            slab, lane = found[number], lanes[number % LANES]
            if number < resident:
                return lane.run(lambda: slab.stage(Arena(lane, slab.nbytes), None))
            return lane.run(slab.stage, arenas[number % LANES], spool)

        return arenas, list(zip(found, workers.map(stage, range(len(found))), strict=True))
