"""Quantising boxes of matrices. Blocks are counted from the whole matrix's corner, whoever holds what."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, isfinite, lcm
from typing import Any, NamedTuple

import numpy as np
import torch

from refit.pipeline.geometry.tensors import Dims, Shard
from refit.pipeline.memory.bits import runs
from refit.pipeline.runtime.threads import ThreadPools

WORD = 32  # this many values of any width fill whole words
_BAND_ELEMENTS = 1 << 20  # bounds the temporary copies
_BUCKET_BYTES = 128 << 20

Range = tuple[torch.Tensor, torch.Tensor]  # the least and the greatest value of each block
Kernel = Callable[[Sequence["Blocks"], Callable[[int], torch.Tensor]], list[Shard]]  # is given a way to allocate bytes


class Format:
    """How one matrix is quantised. Its tensors are named by the weight's name and a suffix."""

    suffixes: Sequence[str]
    word = (1, 1)  # this many rows and columns fill a whole number of packed words
    tensor_wide = False  # whether one scale spans the matrix
    hides_nonfinite = False  # whether a NaN or an infinity may leave no trace in the result
    slow_on_host = False  # whether to spend memory on avoiding it there; its blocks must then lie within a `WORD`

    def block(self, shape: Dims) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        raise NotImplementedError

    def __call__(self, band: torch.Tensor, ranges: Range, bound: float | None, shape: Dims) -> dict[str, torch.Tensor]:
        """Quantise whole blocks and words of a matrix of `shape`. A tensor-wide scale is made for magnitude `bound`."""
        raise NotImplementedError

    def kernel(self, backend: str, workers: ThreadPools, sample: "Blocks") -> Kernel | None:
        """What gives the same bits in one pass over many whole shards with the device and dtypes of `sample`."""
        return None


class Edge(NamedTuple):
    """What other shards need of a shard that ends inside a block or a word."""

    start: Dims  # of the shard
    ranges: np.ndarray  # of its blocks: the least values, then the greatest
    fringe: np.ndarray  # its columns in a word that begins in another shard


class Blocks:
    """The blocks that a shard of a matrix touches. Among packed experts, `expert` is its number and their count."""

    def __init__(self, shard: Shard, format: Format, expert: tuple[int, int] | None = None) -> None:
        self.name, self.tensor, self.format, self._expert = shard.name, shard.tensor, format, expert
        self.dtype, self._device = shard.dtype or shard.tensor.dtype, shard.tensor.device
        self._shape, self._start = shard.shape or tuple(shard.tensor.shape), shard.offset or (0, 0)
        self.key = shard.name if expert is None else f"{shard.name}[{expert[0]}]"
        self._stop = self._start[0] + shard.tensor.shape[0], self._start[1] + shard.tensor.shape[1]
        self._block = format.block(self._shape)
        self._unit = tuple(map(lcm, self._block, format.word))
        self.edges: Sequence[Edge] = ()  # of all the matrix's shards, which it needs unless it is `whole`
        self.bound: float | None = None  # which it needs if its format has a tensor-wide scale
        self.finite = True  # False once `quantised` has met a value that is not, if the format hides that
        # Whether no other shard has a part of these blocks and words.
        self.whole = all(
            start % size == 0 and (stop % size == 0 or stop == total)
            for start, stop, total, size in zip(self._start, self._stop, self._shape, self._unit, strict=True)
        )

    @property
    def independent(self) -> bool:
        """Whether it can be quantised before any other shard is seen."""
        return self.whole and not self.format.tensor_wide

    @property
    def place(self) -> tuple[object, ...]:
        """The same at each step, for the same part of the same matrix."""
        return self.key, self._shape, self._start, self._stop, self.dtype

    def parked(self) -> "Blocks":
        """Move to a copy on the host, which outlives an iterator's bucket and takes no device memory."""
        self.tensor = self.tensor.to("cpu", self.dtype, copy=True)
        return self

    def peak(self) -> float:
        """The largest finite magnitude."""
        least, greatest = torch.stack(self.tensor.aminmax()).to(self.dtype).tolist()
        if isfinite(greatest - least):
            return max(-least, greatest)
        return float(self.tensor.to(self.dtype).nan_to_num(0, 0, 0).abs().max())

    def edge(self) -> Edge:
        ranges = torch.cat([torch.stack(self._ranges(band)) for _, band in self._bands()], dim=1)
        fringe = self.tensor[:, : -self._start[1] % self.format.word[1]].to(self.dtype)
        return Edge(self._start, ranges.float().cpu().numpy(), fringe.float().cpu().numpy().copy())

    def quantised(self) -> list[Shard]:
        """This shard's part of each tensor. An element belongs to the shard that holds the first weight behind it."""
        shared = self._shared_ranges() if self.edges else None
        parts: dict[str, list[torch.Tensor]] = {}
        for corner, band in self._bands():
            places = zip(corner, band.shape, self._block, strict=True)
            down, across = (slice(start // size, (start + length) // size) for start, length, size in places)
            ranges = self._ranges(band) if shared is None else (shared[0, down, across], shared[1, down, across])
            if self.format.hides_nonfinite:
                self.finite &= bool(torch.stack(ranges).isfinite().all())
            for suffix, values in (results := self.format(band, ranges, self.bound, self._shape)).items():
                if values.ndim > 1:
                    first, start, stop = (_count(at, band, values) for at in (corner, self._start, self._stop))
                    rows = slice(max(start[0] - first[0], 0), stop[0] - first[0])
                    parts.setdefault(suffix, []).append(values[rows, start[1] - first[1] : stop[1] - first[1]])
        shards = []
        for suffix, values in results.items():
            if values.ndim > 1:
                box = _count(self._shape, band, values), _count(self._start, band, values)
                shards.append(self._shard(suffix, torch.cat(parts[suffix]), *box))
            elif not any(self._start):
                shards.append(Shard(self.name + suffix, values))
        return [shard for shard in shards if shard.tensor.numel()]

    def shards_of(self, values: torch.Tensor, scales: torch.Tensor) -> list[Shard]:
        """A whole shard's values, and its blocks' scales, as shards of the format's two tensors."""
        (height, width), (first, second) = self._block, self.format.suffixes
        grid = -(-self._shape[0] // height), -(-self._shape[1] // width)
        corner = self._start[0] // height, self._start[1] // width
        return [self._shard(first, values, self._shape, self._start), self._shard(second, scales, grid, corner)]

    def _shard(self, suffix: str, tensor: torch.Tensor, shape: Dims, offset: Dims) -> Shard:
        if tensor.ndim == 3:  # each element of the matrix is a group of bytes
            shape, offset = (*shape, tensor.shape[2]), (*offset, 0)
        if self._expert is None:
            return Shard(self.name + suffix, tensor, shape, offset)
        return Shard(self.name + suffix, tensor[None], (self._expert[1], *shape), (self._expert[0], *offset))

    def _ranges(self, band: torch.Tensor) -> Range:
        wide = band.float() if band.is_cpu else band  # a CPU compares 16-bit floats several times more slowly
        blocks = wide.unflatten(1, (-1, self._block[1])).unflatten(0, (-1, self._block[0]))
        return blocks.amin(dim=(1, 3)).to(band.dtype), blocks.amax(dim=(1, 3)).to(band.dtype)

    def _shared_ranges(self) -> torch.Tensor:
        """The ranges of the whole matrix's blocks, as far as the edges tell them."""
        (height, width), (down, across) = self._block, self._unit
        grid = np.zeros((2, (self._shape[0] + down) // height, (self._shape[1] + across) // width), np.float32)
        for (top, left), ranges, _ in self.edges:
            part = grid[:, top // down * down // height :, left // across * across // width :]
            part = part[:, : ranges.shape[1], : ranges.shape[2]]
            part[:] = np.minimum(part[0], ranges[0]), np.maximum(part[1], ranges[1])
        return torch.from_numpy(grid).to(self._device, self.dtype)

    def _bands(self) -> Iterator[tuple[Dims, torch.Tensor]]:
        """Some rows at a time, padded to whole blocks and words with the fringes or else zeros, and their corner."""
        down, across = self._unit
        left, bottom = self._start[1] // across * across, -(-self._stop[0] // down) * down
        width = -(-self._stop[1] // across) * across - left
        step = down * max(1, _BAND_ELEMENTS // (down * width))
        fringes = [(edge.start, torch.from_numpy(edge.fringe)) for edge in self.edges if edge.fringe.size]
        for top in range(self._start[0] // down * down, bottom, step):
            band = torch.zeros((min(step, bottom - top), width), dtype=self.dtype, device=self._device)
            for start, values in (*fringes, (self._start, self.tensor)):
                _paste(values, start[0] - top, start[1] - left, band)
            yield (top, left), band


_Last = tuple[float | None, np.ndarray, list[Shard]]  # a shard's bound, its weights and its results, at the last step


class Quantiser:
    """Takes each matrix the quickest way to its bits. `host_bytes` and `device_bytes` bound the memory that is held."""

    def __init__(self, backend: str, workers: ThreadPools, host_bytes: int, device_bytes: int) -> None:
        self._backend, self._workers = backend, workers
        self._host_bytes, self._device_bytes = host_bytes, device_bytes
        self.release()

    def release(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._last: dict[object, _Last] = {}

    def holds(self, matrices: Sequence[Blocks]) -> bool:
        """Whether the results for all of these, in any format, may be held at once."""
        room = self._host_bytes if all(matrix.tensor.is_cpu for matrix in matrices) else self._device_bytes
        return sum(matrix.tensor.numel() for matrix in matrices) <= room

    def __call__(self, matrices: Sequence[Blocks], reuse: bool) -> Iterator[list[Shard]]:
        """With `reuse`, results on the host overwrite those of the last such call.

        New pages cost more than a kernel's pass, and a slow format need not be asked again about what has not changed.
        """
        kinds: dict[tuple[Any, ...], list[Blocks]] = {}
        for matrix in matrices:
            tensor = matrix.tensor
            plain = matrix.whole and tensor.stride(1) == 1
            kinds.setdefault((plain, matrix.format, tensor.device, tensor.dtype, matrix.dtype), []).append(matrix)
        last, self._last = self._last, {}  # so an interrupt leaves no half-updated result
        remembers = reuse and sum(m.tensor.numel() * (m.dtype.itemsize + 1) for m in matrices) <= self._host_bytes
        for (plain, format, device, *_), alike in kinds.items():
            if plain and (kernel := format.kernel(self._backend, self._workers, alike[0])):
                allocate = partial(self._allocate, device, reuse and device.type == "cpu")
                room = inf if self.holds(matrices) else min(_BUCKET_BYTES, self._device_bytes)
                for bucket in runs(np.array([matrix.tensor.numel() for matrix in alike]), room):
                    yield kernel(alike[bucket], allocate)
                reuse = False
            elif remembers and format.slow_on_host and device.type == "cpu":
                yield from (self._requantised(matrix, last) for matrix in alike)
            else:
                yield from map(Blocks.quantised, alike)

    def _requantised(self, matrix: Blocks, last: dict[object, _Last]) -> list[Shard]:
        """Quantise only the words whose weights differ from the last step's, as the rows of one narrow matrix."""
        if not matrix.whole or matrix.tensor.shape[1] % WORD:
            return matrix.quantised()
        words = matrix.tensor.to(matrix.dtype).contiguous().view(-1, WORD)
        new, known = _bytes(words, len(words)), last.pop(matrix.place, None)
        old, shards = known[1:] if known and known[0] == matrix.bound else (new.copy(), matrix.quantised())
        changed = np.flatnonzero((new.view(np.uint32) != old.view(np.uint32)).view(np.uint64).any(axis=1))
        if len(changed):
            narrow = Blocks(Shard(matrix.name, words[torch.from_numpy(changed)]), matrix.format)
            narrow.bound, old[changed] = matrix.bound, new[changed]
            fresh = {shard.name: shard.tensor for shard in narrow.quantised()}
            if not narrow.finite:  # the bits that torch makes of a NaN depend on the shape of the matrix
                return matrix.quantised()
            for shard in shards:
                if shard.tensor.ndim > 1:
                    _bytes(shard.tensor, len(words))[changed] = _bytes(fresh[shard.name], len(changed))
        if matrix.finite:
            self._last[matrix.place] = matrix.bound, old, shards
        return shards

    @torch.inference_mode(False)
    def _allocate(self, device: torch.device, reuse: bool, nbytes: int) -> torch.Tensor:
        if not reuse:
            return torch.empty(nbytes, dtype=torch.uint8, device=device)
        if self._buffer is None or len(self._buffer) != nbytes:
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return self._buffer


def _bytes(tensor: torch.Tensor, rows: int) -> np.ndarray:
    return tensor.view(rows, -1).view(torch.uint8).numpy()


def _count(corner: Dims, band: torch.Tensor, values: torch.Tensor) -> Dims:
    """How many elements of the tensor that `band` gave `values` of begin before `corner`, down and across."""
    return tuple(-(-at * made // given) for at, made, given in zip(corner, values.shape, band.shape, strict=False))


def _paste(values: torch.Tensor, top: int, left: int, band: torch.Tensor) -> None:
    """Copy what falls inside `band`."""
    source, target = values[max(-top, 0) :, max(-left, 0) :], band[max(top, 0) :, max(left, 0) :]
    rows, columns = map(min, source.shape, target.shape)
    target[:rows, :columns] = source[:rows, :columns]
