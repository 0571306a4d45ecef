"""Learn how an engine's post-processing rearranges a module, by running it on a spare one filled with known values.

The elements in the first row and the first column of a spare are numbered, and a few passes spell out those numbers, a
digit at a time. Noise then shows whether all other rows and columns move alike. What is learned is still only a claim.
It is used once the live weights, read through it, equal what the engine was given.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import prod

import numpy as np
import torch
from torch import nn

from refit.pipeline.errors import log
from refit.pipeline.geometry.tensors import Dims, Scatter
from refit.pipeline.memory.bits import extent, integers, to_host, to_torch
from refit.stages.backends.weights.copies import Box, Copy
from refit.stages.engines.loader.host import Host, free_device_bytes, twin_of
from refit.stages.engines.loader.trace import NoAddresses, widens
from refit.stages.engines.loader.watch import Digests, digests, storage_of

BASE = 16  # of the digits
_SPARE_EXPERTS = 2  # enough to show the step from one expert to the next
_MOST_ELEMENTS = 1 << 28  # in a spare module
_COPIES, _FP8_COPIES = 4, 12  # that post-processing may hold: of a spare, and of one matrix as it requantises that
_FEW = 4  # a parameter with no more values for each expert has the scales of entire matrices
_NOISE = np.random.default_rng(0).integers(BASE, size=4099, dtype=np.uint8)  # a prime, so that no two rows are alike
_ROWS = 64  # compared at a time
_DROPPED = -(1 << 40)  # in place of the term of a row or column that post-processing drops
_LOWEST_EXPONENT = 119  # of the digits of wide floats, as float32 stores it


class NotLearnedError(Exception):
    """Post-processing does more to a module than Refit can repeat."""


@dataclass(eq=False)
class Moved:
    """Element (e, r, c) of the loaded parameter ends up at `e * step + rows[r] + cols[c]`, unless that is negative."""

    dtype: torch.dtype
    step: int
    rows: np.ndarray
    cols: np.ndarray
    _places: dict[tuple[int, Dims, Dims], tuple[int, Dims, Scatter | None]] = field(default_factory=dict)
    _padding: dict[frozenset[Copy], torch.Tensor] = field(default_factory=dict)

    def relocate(self, copy: Copy) -> Copy:
        """Where a copy of the loader's lies after post-processing. All experts share one calculation."""
        expert, start = divmod(copy.start, len(self.rows) * len(self.cols))
        if (key := (start, copy.box.size, copy.stride)) not in self._places:
            self._places[key] = self._place(*key)
        start, stride, scatter = self._places[key]
        return copy._replace(start=start + expert * self.step, stride=stride, scatter=scatter, dtype=self.dtype)

    def _place(self, start: int, size: Dims, stride: Dims) -> tuple[int, Dims, Scatter | None]:
        lines, axes = [], []
        for length, step in [(1, 0), *zip(size, stride, strict=True)]:
            row, col = np.divmod(start + np.arange(length) * step, len(self.cols))
            expert, row = np.divmod(row, len(self.rows))
            axes += [axis for axis, index in enumerate((expert, row, col)) if np.ptp(index)]
            lines.append(expert * self.step + self.rows[row] + self.cols[col])
        if len(axes) != len(set(axes)) or min(line.min() for line in lines) < 0:
            raise NotLearnedError("its loader writes across the rows that it moves, or to some that it drops")
        first = int(lines[0][0])
        lowest = first + sum(int(line.min()) - first for line in lines)
        lines = [line - line.min() for line in lines]
        strides = [int(line[1]) if len(line) > 1 else 0 for line in lines]
        even = [np.array_equal(line, np.arange(len(line)) * step) for line, step in zip(lines, strides, strict=True)]
        if all(even):
            return lowest, tuple(strides[1:]), None
        if not all(even[:-2]):
            raise NotLearnedError("it reorders the matrices of one tensor")
        return lowest, (*strides[:-2], 0, 0)[1:], Scatter(*lines[-2:])

    def padding(self, copies: Sequence[Copy], live: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """If there is any: `live` with a row for each expert, and the columns that no relocated copy reaches."""
        flat = integers(live).view(-1).view(self.dtype)
        width, firsts = self.step or len(flat), set()
        if sum(prod(copy.box.size) for copy in copies) >= len(flat) or len(flat) % width:
            return []
        for copy in copies:
            size = tuple(1 if step >= width else n for n, step in zip(copy.box.size, copy.stride, strict=True))
            firsts.add(Copy("", Box.around(size), "", copy.start % width, copy.stride, copy.scatter))
        if (key := frozenset(firsts)) not in self._padding:
            reached = torch.zeros(width, dtype=torch.uint8, device="cpu")
            for copy in firsts:
                copy.write(reached, reached.new_ones(()).expand(copy.box.size))
            self._padding[key] = (reached == 0).nonzero()[:, 0].to(live.device)
        return [(flat.view(-1, width), self._padding[key])]


@dataclass(frozen=True, eq=False)
class Exponents:
    """The engine keeps only the exponents of these float32 scales, as bytes, each of them perhaps many times."""

    shape: Dims  # of the scales as they are loaded
    count: int  # of the scales of one expert, or of all if the module has no experts
    sources: torch.Tensor  # for each live byte of one expert: the number of its scale, or `count` for padding

    def pack(self, scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8).view(-1, self.count)
        return nn.functional.pad(exponents, (0, 1)).index_select(1, self.sources).view(like.dtype).view(like.shape)

    def agree(self, scales: torch.Tensor, live: torch.Tensor) -> bool:
        return torch.equal(integers(self.pack(scales, live)), integers(live))

    def unpack(self, live: torch.Tensor) -> torch.Tensor:
        packed = _flat(live).view(torch.uint8).view(-1, len(self.sources))
        exponents = packed.new_zeros(len(packed), self.count + 1)
        exponents[:, self.sources] = packed
        return (exponents[:, :-1].int() << 23).view(torch.float32).reshape(self.shape)


Tensors = dict[str, torch.Tensor]
Layout = Moved | Exponents | None  # None for a parameter that stays as it is loaded


class Probe:
    """Runs the engine's post-processing on spares of one module. `loaded` has its parameters before that."""

    def __init__(self, host: Host, module: nn.Module, loaded: Tensors) -> None:
        self._host, self._module, self._loaded = host, module, loaded
        self._device = getattr(module, next(iter(loaded))).device
        self._experts = max((len(tensor) for tensor in loaded.values() if tensor.ndim == 3), default=0)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in loaded.items()}
        self._shapes |= {name: (_SPARE_EXPERTS, *t.shape[1:]) for name, t in loaded.items() if self._has_experts(t)}
        self.forms = {name: form_of(getattr(module, name)) for name in loaded}  # in the module that serves
        self.layouts: dict[str, Layout] = {}  # by parameter; none, unless they explain all that depends on those
        self.scalars: Collection[str] = ()  # the parameters that `layouts` leaves out, as new values come from them
        self.changed: list[str] | None = None  # the parameters that post-processing changes, once that has been seen
        self.failure: str | None = None  # why their layouts cannot be used
        self._is_fp8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in loaded.values())
        # Whether post-processing changes FP8 weights whose scales are not powers of two, or may do so.
        self.rounds_scales = self._is_fp8
        with suppress(Exception):
            self.rounds_scales = self._is_fp8 and self._weights_after(1) != self._weights_after(0.3)

    def run(self) -> None:
        """Explain all parameters, or else all but the tiny ones, such as a global scale that the engine inverts."""
        tiny = [name for name, tensor in self._loaded.items() if tensor.numel() <= _FEW * max(self._experts, 1)]
        for scalars in ([], tiny) if 0 < len(tiny) < len(self._loaded) else ([],):
            try:
                self.layouts, self.scalars, self.failure = self._learn(scalars), scalars, None
                return
            except NotLearnedError as error:
                self.failure = str(error)
            except NotImplementedError:
                return
            except Exception as error:  # the engine's code, on a module that is smaller than it expects
                log.debug("Post-processing a spare %s failed.", type(self._module).__name__, exc_info=True)
                self.failure = f"its post-processing of a spare module raised {type(error).__name__}: {error!s:.200}"

    def _learn(self, scalars: Collection[str]) -> dict[str, Layout]:
        fixed = {name: self._filled(name, _NOISE, 0.3) for name in scalars}  # unequal, and no powers of two
        noise = {name: self._filled(name, _NOISE) for name in self._loaded if name not in fixed}
        results, others = self._run(noise, fixed)
        self.changed = [name for name in noise if not _is_unchanged(noise[name], results[name])]
        numbered = {name: self._to_number(name, results[name]) for name in self.changed}
        seen: dict[str, list[np.ndarray]] = {name: [] for name in numbered}
        for place in range(len(np.base_repr(max(map(len, numbered.values()), default=0), BASE))):
            spelled, others_now = self._run({n: self._spelling(n, numbered.get(n), place) for n in noise}, fixed)
            if derived := [name for name in others | others_now if others.get(name) != others_now.get(name)]:
                raise NotLearnedError(f"it derives {derived[0]!r} from the weights")
            for name in seen:
                positions, digits = _digits(spelled.pop(name), noise[name].dtype, len(numbered[name]))
                seen[name].append(np.stack([positions, digits * BASE**place]))
        layouts = {name: self._layout(name, seen[name], noise[name], results[name]) for name in seen}
        return dict.fromkeys(noise) | layouts

    def _matrices(self, name: str) -> Dims:
        """The shape of a spare's parameter, as experts, rows and columns."""
        loaded = self._loaded[name]
        spares = _SPARE_EXPERTS if self._has_experts(loaded) else 1
        cols = loaded.shape[-1] if loaded.ndim > (spares > 1) else 1
        return spares, prod(self._shapes[name]) // spares // cols, cols

    def _to_number(self, name: str, result: torch.Tensor) -> np.ndarray:
        """The first column and row, and the last expert's first element. Of packed scales, all the first expert's."""
        spares, rows, cols = self._matrices(name)
        if _is_exponents(result, self._loaded[name].dtype):
            return np.arange(rows * cols)
        return np.concatenate([np.arange(rows) * cols, np.arange(1, cols), np.arange(1, spares) * rows * cols])

    def _spelling(self, name: str, numbered: np.ndarray | None, place: int) -> torch.Tensor:
        """Holds one digit of the numbers from 1 on, and elsewhere the digit 0. With nothing numbered, new noise."""
        if numbered is None:
            return self._filled(name, _NOISE[1:])
        digits = np.zeros(prod(self._shapes[name]), np.uint8)
        digits[numbered] = np.arange(1, len(numbered) + 1) // BASE**place % BASE
        return self._filled(name, digits)

    def _weights_after(self, factor: float) -> Digests:
        given = {name: self._filled(name, np.zeros(1, np.uint8), factor) for name in self._loaded}
        results, _ = self._run(given, {})
        return digests({name: [result] for name, result in results.items() if given[name].itemsize == 1})

    def _has_experts(self, tensor: torch.Tensor) -> bool:
        return self._experts >= _SPARE_EXPERTS and tensor.shape[:1] == (self._experts,)

    def _filled(self, name: str, digits: np.ndarray, factor: float = 1) -> torch.Tensor:
        """A parameter for a spare, on the host, which holds `digits` over and over. `factor` scales float32."""
        dtype, shape = self._loaded[name].dtype, self._shapes[name]
        if sum(map(prod, self._shapes.values())) > _MOST_ELEMENTS:
            raise NotLearnedError(f"{name!r} is too large to try")
        alphabet = _alphabet(dtype) * factor if dtype == torch.float32 else _alphabet(dtype)
        values = np.tile(to_host(integers(alphabet))[digits], -(-prod(shape) // len(digits)))
        return to_torch(values[: prod(shape)].reshape(shape)).view(dtype)

    def _run(self, given: Tensors, fixed: Tensors) -> tuple[Tensors, dict[str, object]]:
        """What post-processing makes of each parameter in `given`, and all the other values that it leaves."""
        needed = _COPIES * sum(tensor.nbytes for tensor in given.values())
        needed += _FP8_COPIES * self._is_fp8 * max(prod(tensor.shape[-2:]) for tensor in given.values())
        if needed > free_device_bytes(self._device):
            raise NotLearnedError(f"learning how takes {needed / 1e9:.2g} GB of device memory, which must be left free")
        spare = twin_of(self._module, self._host.unprocessed)
        made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a parameter with two names stays one
        for held in (spare._parameters, spare._buffers):
            for name, stand_in in held.items():
                if stand_in is not None:
                    value = (given | fixed).get(name, getattr(self._module, name, None))
                    value = torch.zeros_like(stand_in, device="cpu") if value is None else value
                    if id(stand_in) not in made:
                        made[id(stand_in)] = stand_in, dressed(value.detach().to(self._device, copy=True), stand_in)
                    held[name] = made[id(stand_in)][1]  # type: ignore[assignment]
        shared = {id(value) for _, value in _values(self._module, set())}  # with the module that serves
        for holder in (spare, *(value for _, value in _values(spare, set(shared), depth=0))):
            for name, value in getattr(holder, "__dict__", {}).items():
                if "experts" in name and type(value) is int and value == self._experts >= _SPARE_EXPERTS:
                    vars(holder)[name] = _SPARE_EXPERTS
        with torch.no_grad(), NoAddresses():
            self._host.post_process(spare)
        results = {name: getattr(spare, name).detach().as_subclass(torch.Tensor) for name in given}
        storages, others = set(map(storage_of, results.values())), dict[str, object]()
        for path, value in _values(spare, shared):
            if isinstance(value, float):
                others[path] = value.hex()
            elif isinstance(value, torch.Tensor) and storage_of(value) not in storages:
                others[path] = digests({path: [value]})[path]
        vars(spare).clear()  # its loaders refer back to it, so its memory would otherwise wait for a garbage collection
        return {name: extent(t).cpu().as_strided(t.shape, t.stride()) for name, t in results.items()}, others

    def _layout(self, name: str, seen: list[np.ndarray], noise: torch.Tensor, result: torch.Tensor) -> Layout:
        """Each of `seen` has positions, and what one pass adds to their numbers. `noise` has become `result`."""
        loaded, live, (spares, rows, cols) = self._loaded[name], getattr(self._module, name), self._matrices(name)
        experts, count = self._experts if spares > 1 else 1, len(self._to_number(name, result))
        every, amounts = np.concatenate(seen, axis=1)
        positions, inverse = np.unique(every, return_inverse=True)
        numbers = np.bincount(inverse, amounts).astype(np.int64) - 1
        alike = live.dtype == result.dtype and live.numel() * spares == result.numel() * experts
        if not alike or not 0 <= numbers.max(initial=-1) < count:
            raise NotLearnedError(f"it computes new values for {name!r}")
        if _is_exponents(result, loaded.dtype):
            sources = np.full(result.nbytes, count, np.int32)
            sources[positions] = numbers
            return Exponents(tuple(loaded.shape), count, torch.tensor(sources.reshape(spares, -1)[0]).to(self._device))
        view, places = result.view(loaded.dtype), np.full(count, _DROPPED)
        places[numbers] = np.dot(view.stride(), np.unravel_index(positions, view.shape))
        step, across = int(places[-1] - places[0]) * (spares > 1), np.append(places[0], places[rows : rows + cols - 1])
        moved = Moved(loaded.dtype, step, places[:rows], across - places[0])
        repeats = len(np.unique(numbers)) < len(numbers)
        if not repeats and not _moves_alike(moved, noise.view(spares, rows, cols), view):
            raise NotLearnedError("it does not move all rows, and all columns, alike")
        kept = spares * np.count_nonzero(moved.rows >= 0) * np.count_nonzero(across >= 0)
        reach = (experts - 1) * step + moved.rows.max() + moved.cols.max() + 1
        if repeats or kept != integers(view).count_nonzero() or reach > len(extent(live.view(loaded.dtype))):
            raise NotLearnedError(f"it keeps elements of {name!r} in several places")
        return moved


def _moves_alike(moved: Moved, given: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether `result` holds each element of the matrices `given` where `moved` says."""
    memory = to_host(extent(integers(result)))
    for expert, matrix in enumerate(to_host(integers(given))):
        for at in range(0, len(matrix), _ROWS):
            places = expert * moved.step + moved.rows[at : at + _ROWS, None] + moved.cols
            found = memory.take(places, mode="clip")
            if min(moved.step, moved.rows[0]) < 0 or ((found != matrix[at : at + _ROWS]) & (places >= 0)).any():
                return False
    return True


@cache
def _alphabet(dtype: torch.dtype) -> torch.Tensor:
    """The value of each digit. FP8 that is requantised stays the same, if it has these weights and these scales."""
    digits = torch.arange(BASE, device="cpu")
    if dtype == torch.float8_e4m3fn:  # the eight largest of each sign
        return (0x77 + digits % 8 + 0x80 * (digits // 8)).to(torch.uint8).view(dtype)
    if dtype.itemsize == 1:
        return (_LOWEST_EXPONENT + digits).to(torch.uint8).view(dtype)
    if not dtype.is_floating_point:  # every nibble differs from its neighbours, so moving nibbles gives no digit
        nibbles = (digits[:, None] + torch.arange(2 * dtype.itemsize, device="cpu")) % 16
        return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).view(dtype)[:, 0]
    return (2.0 ** (digits + _LOWEST_EXPONENT - 127)).to(dtype)


def _digits(result: torch.Tensor, dtype: torch.dtype, numbered: int) -> tuple[np.ndarray, np.ndarray]:
    """Where `result`, which was loaded as `dtype`, holds neither padding nor the digit 0, and the digits there."""
    dtype, most = (torch.uint8, result.nbytes) if _is_exponents(result, dtype) else (dtype, BASE * numbered)
    bits, alphabet = to_host(integers(_flat(result).view(dtype))), to_host(integers(_alphabet(dtype)))
    marked = (bits != alphabet[0]) & (bits != 0)
    if np.count_nonzero(marked) > most or not np.isin(bits[marked], alphabet).all():
        raise NotLearnedError("it computes new values")
    return np.flatnonzero(marked), (bits[marked, None] == alphabet).argmax(1)


def _is_exponents(result: torch.Tensor, loaded: torch.dtype) -> bool:
    return loaded == torch.float32 and (not result.is_floating_point() or result.itemsize == 1)


def _values(holder: object, seen: set[int], path: str = "", depth: int = 4) -> Iterator[tuple[str, object]]:
    """What `holder` refers to, a few levels deep, with the way to each. It skips, and adds to, the ids `seen`."""
    for name, value in list((holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).items()):
        if id(value) not in seen:
            seen.add(id(value))
            yield f"{path}{name}", value
            if depth and not isinstance(value, type | torch.Tensor):
                yield from _values(value, seen, f"{path}{name}.", depth - 1)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return integers(tensor).contiguous().as_strided((tensor.numel(),), (1,))


def dressed(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`values`, with the class and the attributes of a parameter of the engine's."""
    values = values.as_subclass(torch.Tensor)
    values.__class__ = type(like)
    vars(values).update(vars(like))
    return values


def form_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def keeps_layout(loaded: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether each element of `now` lies where the loader has put it in `loaded`."""
    return (
        now.shape == loaded.shape
        and all(n < 2 or a == b for n, a, b in zip(now.shape, now.stride(), loaded.stride(), strict=True))
        and (now.dtype == loaded.dtype or widens(loaded.dtype, now.dtype))
    )


def _is_unchanged(loaded: torch.Tensor, now: torch.Tensor) -> bool:
    return keeps_layout(loaded, now) and torch.equal(integers(loaded.to(now.dtype)), integers(now))
