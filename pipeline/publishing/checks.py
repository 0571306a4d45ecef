"""What a publisher checks at every step: that weights are finite, replicas agree, and a user's stages lose nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from refit.pipeline.errors import IntegrityError, WeightsError, log
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, TENSOR, WIDTHS, Captured, Schema, Shard, listed
from refit.pipeline.memory.bits import integers, to_host, to_torch
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Record, Scanned
from refit.pipeline.memory.chunker import in_place
from refit.pipeline.runtime.jit import kernel
from refit.pipeline.stage import Decoder

# An element is not finite if `bits & mask == pattern`. For other types the pair is one that nothing matches.
_MASK_AND_PATTERN = {
    "BF16": (0x7F80, 0x7F80),
    "F16": (0x7C00, 0x7C00),
    "F32": (0xFF << 23, 0xFF << 23),
    "F64": (0x7FF << 52, 0x7FF << 52),
    "F8_E5M2": (0x7C, 0x7C),
    "F8_E4M3": (0x7F, 0x7F),
    "F8_E8M0": (0xFF, 0xFF),
    "F8_E4M3FNUZ": (0xFF, 0x80),
    "F8_E5M2FNUZ": (0xFF, 0x80),
}
_HAVE_INFINITY = ("BF16", "F16", "F32", "F64", "F8_E5M2")
_EVERY = np.empty(0, np.uint32)  # in place of the positions of a dense delta

Finding = tuple[int, int, int]  # a tensor, how many of its elements are not finite, and how many may be a mask

_BY_RANK = ("running_mean", "running_var")  # statistics that data-parallel ranks keep apart; any rank's will do
_LANES = 509  # a prime, so that rows or experts which swap places do not fall into the same lanes


class NonFiniteCheck:
    """Looks at one rank's chunks, step after step.

    A full version has no base to compare with, so there a tensor's count is compared with its count in the full
    version before. In the first one, minus infinity is taken for a mask that the model was built with, and a tensor
    that is plus infinity throughout for a bound that is switched off.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._tests = np.array([_MASK_AND_PATTERN.get(dtype, (0, 1)) for dtype in schema.dtypes], np.uint64)
        self._floats = _MASK_AND_PATTERN.keys() & set(schema.dtypes)
        self._known: Counter[int] | None = None  # by tensor, the count in the last full version

    def _any_suspect(self, bits: np.ndarray) -> bool:
        """Whether an element would not be finite in any of the model's types. That needs no positions."""
        tests = (_MASK_AND_PATTERN[dtype] for dtype in self._floats if WIDTHS[dtype] == bits.itemsize)
        return any(_any_matches(bits, *test) for test in tests)

    def look(self, chunk: Chunk, base: Chunk | None, delta: Delta, found: list[Finding]) -> None:
        """Add to `found`. Of a delta, only the changed elements are read. Called on worker threads."""
        changes = chunk.content.changes if isinstance(chunk.content, Scanned) else None
        if not delta.count or (changes and not self._any_suspect(changes.new)):
            return
        old, new = _old_and_new(chunk, base, delta)
        positions = _EVERY if delta.positions is None else delta.positions
        for tensor, start, stop in _suspects(new, positions, chunk.pieces, self._tests).tolist():
            at, (mask, pattern) = slice(start, stop), self._tests[tensor].astype(new.dtype)
            bad, masks = new[at] & mask == pattern, 0
            if old is not None:
                bad &= old[at] & mask != pattern
            elif self._schema.dtypes[tensor] in _HAVE_INFINITY:
                masks = int(np.count_nonzero(new[at] == int(pattern) | 1 << 8 * new.itemsize - 1))
                masks = stop - start if (new[at] == pattern).all() else masks
            found.append((tensor, int(np.count_nonzero(bad)), masks))

    def judge(self, findings: list[Finding], version: str, full: bool, policy: str) -> None:
        """Once every chunk has been looked at: warn of what was found, or with the policy "refuse" raise."""
        counts, masks = Counter[int](), Counter[int]()
        for tensor, count, in_mask in findings:
            counts[tensor] += count
            masks[tensor] += in_mask
        expected = masks if self._known is None else self._known
        if new := (counts - expected if full else +counts):  # either keeps only the counts above 0
            names = listed(repr(self._schema.names[tensor]) for tensor in sorted(new))
            found = f"{new.total():,} elements of {names} have become NaN or infinite in {version}"
            if policy == "refuse":
                advice = "To publish such weights anyway, set capture.nonfinite=warn."
                raise WeightsError(f"publish: {found}. No version was made. {advice}")
            log.warning("%s (capture.nonfinite=warn).", found)
        if full:
            self._known = counts


def _old_and_new(chunk: Chunk, base: Chunk | None, delta: Delta) -> tuple[np.ndarray | None, np.ndarray]:
    """The bits of the elements that the delta covers, before and after it, on the host."""
    if base is None:
        return None, delta.values
    if delta.positions is None:
        return to_host(base.bits), chunk.host_bits
    found = chunk.content.changes if isinstance(chunk.content, Scanned) else None
    if found and found.delta is delta:
        return found.new - delta.values, found.new
    if isinstance(base.bits, np.ndarray):
        old = base.bits[delta.positions]
    else:
        old = to_host(base.bits[to_torch(delta.positions).to(base.bits.device).long()])
    new = old.copy()
    Delta(len(new), delta.values, None, delta.op).apply(new)
    return old, new


@kernel
def _any_matches(bits: np.ndarray, mask: int, pattern: int) -> bool:
    kind, hit = bits.dtype.type, False
    for at in range(len(bits)):
        hit |= kind(bits[at] & kind(mask)) == kind(pattern)
    return hit


@kernel
def _suspects(bits: np.ndarray, positions: np.ndarray, pieces: np.ndarray, tests: np.ndarray) -> np.ndarray:
    """For each piece with an element that is not finite: its tensor, and where it starts and stops in `bits`."""
    found, count, stop = np.empty((len(pieces), 3), np.int64), 0, 0
    for piece in pieces:
        start, stop = stop, piece[OFFSET] + piece[ROWS] * piece[COLS]
        stop = np.searchsorted(positions, stop) if len(positions) else stop
        found[count, 0], found[count, 1], found[count, 2] = piece[TENSOR], start, stop
        count += _any_matches(bits[start:stop], tests[piece[TENSOR], 0], tests[piece[TENSOR], 1])
    return found[:count]


def replicated_names(schema: Schema, claimed: Placement) -> frozenset[str]:
    """The tensors of which some box is held by several ranks."""
    copied = [any(len(ranks) > 1 for ranks in copies.values()) for copies in claimed.holders]
    tables = zip(schema.names, claimed.table_of.tolist(), strict=True)
    return frozenset(name for name, table in tables if copied[table] and not name.endswith(_BY_RANK))


class ReplicaCheck:
    """One step's hashes of this rank's replicated shards. Every element is read, on the device where it lies.

    Replicas share the work, so if they differed a version would be a mix that no rank holds. That is what plain local
    tensors of a tensor-parallel model would give, and so would a router's bias that each rank updates by itself.
    """

    def __init__(self, schema: Schema, names: frozenset[str]) -> None:
        self._schema, self._names = schema, names
        self._folded: list[tuple[tuple[int, int], torch.Tensor]] = []  # each with its tensor's number, and its place

    def watching(self, captured: Captured) -> Captured:
        """The same weights. If they come from an iterator, each bucket is read as it passes."""
        if in_place(captured):
            return captured

        def buckets() -> Iterator[Sequence[Shard]]:
            for bucket in captured.buckets:
                yield bucket
                self._add(bucket)

        return replace(captured, buckets=buckets())

    def _add(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name in self._names and shard.tensor.numel():
                offset = [int(at) for at in shard.offset or [0] * shard.tensor.dim()]
                place = xxh3_64_intdigest(repr((offset, tuple(shard.tensor.shape))).encode())
                published = shard.tensor.detach().to(shard.dtype or shard.tensor.dtype)
                self._folded.append(((self._schema.index[shard.name], place), _folded(published)))

    def hashes(self, shards: Sequence[Shard]) -> np.ndarray:
        """A row for each shard that has passed, or is among `shards`: its tensor, its place, and a hash of its bits."""
        self._add(shards)
        rows = []
        for device in {folded.device for _, folded in self._folded}:  # one copy to the host for each
            here = [(box, folded) for box, folded in self._folded if folded.device == device]
            parts = torch.cat([folded for _, folded in here]).cpu().split([len(folded) for _, folded in here])
            rows += [(*box, xxh3_64_intdigest(part.numpy().data)) for (box, _), part in zip(here, parts, strict=True)]
        self._folded = []
        return np.array(rows, np.uint64).reshape(-1, 3)

    def compare(self, ranks: Sequence[np.ndarray]) -> None:
        """On the leader: raise if the ranks' `hashes` differ for any box."""
        rows, rank_of = np.concatenate(ranks), np.repeat(np.arange(len(ranks)), [len(rows) for rows in ranks])
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        rows, rank_of = rows[order], rank_of[order]
        differing: dict[str, str] = {}
        for at in np.flatnonzero((rows[1:, :2] == rows[:-1, :2]).all(1) & (rows[1:, 2] != rows[:-1, 2])):
            name = self._schema.names[rows[at, 0]]
            differing.setdefault(name, f"{name!r} differs between ranks {rank_of[at]} and {rank_of[at + 1]}")
        if differing:
            raise WeightsError(
                f"publish: {listed(differing.values())}, though they claim the same box. No version was made. Say "
                "which part each rank holds, with DTensors or refit.Shard; make the copies equal; or leave the tensor "
                "out with capture.exclude."
            )


def _folded(tensor: torch.Tensor) -> torch.Tensor:
    """A few kB that depend on every bit: the tensor's 64-bit words added up in lanes, and the bytes left over."""
    data = integers(tensor).contiguous().view(-1).view(torch.uint8)
    in_lanes = len(data) - len(data) % (8 * _LANES)
    if not in_lanes:
        return data.clone()
    words = (data[:in_lanes].clone() if data.storage_offset() % 8 else data[:in_lanes]).view(torch.int64)
    return torch.cat([words.view(-1, _LANES).sum(0).view(torch.uint8), data[in_lanes:]])


def known_lossless(stage: Any) -> bool:
    """Whether the stage's class says so itself. A subclass may lose information, so it does not inherit the claim."""
    return bool(vars(type(stage)).get("lossless"))


class RoundTrip:
    """A node that does with each chunk what the base and the generators will do, and compares the result.

    A diff or an encoder that loses information would otherwise commit a version that no generator can install.
    """

    def __init__(self, diff: Any, encoder: Decoder) -> None:
        self._diff, self._encoder = diff, encoder

    def __call__(self, chunk: Chunk, base: Chunk | None, delta: Delta, record: Record) -> None:
        if not isinstance(delta, Delta) or not isinstance(record, Record):  # the runner says so
            return
        new, old = chunk.host_bits, to_host(base.bits) if base else None

        def decoded() -> Delta | None:
            if not record.nbytes:
                return None
            data = np.frombuffer(record.data, np.uint8).copy()
            return self._encoder.decode(data, chunk.size, new.itemsize, None if old is None else old.copy)

        for slot, stage, change in (("diff", self._diff, lambda: delta), ("encode", self._encoder, decoded)):
            try:
                wrong = np.flatnonzero(_applied(change(), old) != new)
            except (IntegrityError, ValueError, IndexError) as error:
                found = f"its output for {listed(map(repr, chunk.names))} cannot be applied: {error}"
            else:
                if not len(wrong):
                    continue
                pieces = np.unique(np.searchsorted(np.cumsum(chunk.sizes), wrong, "right"))
                names = listed(repr(name) for name in np.array(chunk.names, object)[pieces])
                found = f"{len(wrong):,} elements of {names} would not arrive as the trainer has them"
            raise IntegrityError(
                f"publish: the {slot} stage {type(stage).__name__} loses information: {found}. No version was made. "
                "A lossy method belongs in the capture stage, as in capture=topk."
            )


def _applied(delta: Delta | None, old: np.ndarray | None) -> np.ndarray:
    if old is None:
        if delta is None or delta.op is not Op.SET or delta.positions is not None:
            raise ValueError("a full version must give the value of every element")
        return delta.values
    bits = old.copy()
    if delta is not None:
        delta.apply(bits)
    return bits
