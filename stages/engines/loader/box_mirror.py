"""Host copies of the boxes that one rank's loader reads, for both kinds of engine that have a loader."""

import contextlib
import mmap
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import prod
from pathlib import Path

import psutil
import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Schema, listed
from refit.stages.engines.loader.copies import Box, Kind

Pieces = Mapping[Box, torch.Tensor]
_WEIGHT_SCALE = re.compile(r"(?!.*(input|output|activation|_act$))(?!(act|[qkv]|kv|prob)_scale).*scale.*")
_COPIED_BYTES = 4 << 20


class BoxMirror:
    """If `compact`, each box has memory of its own. Otherwise it lies in a full tensor, and is loaded with no copy."""

    def __init__(self, compact: bool) -> None:
        self.pieces: dict[str, Pieces] = {}
        self.blank: set[str] = set()  # names that began as zeros, not as what the engine held
        self._compact = compact
        self._layouts: dict[str, tuple[Kind, Sequence[Box]]] = {}
        self._full: dict[str, torch.Tensor] = {}

    def keep(
        self,
        wanted: Mapping[str, tuple[Kind, Sequence[Box]]],
        initial: Mapping[str, torch.Tensor],
        ranks: int,
        reason: str | None,
    ) -> Collection[str]:
        """Hold exactly `wanted`, of which what is new starts from `initial`. Gives the names that are new."""
        new = {name: layout for name, layout in wanted.items() if self._layouts.get(name) != layout}
        parts = [Kind(kind.dtype, box.size) for kind, boxes in new.values() for box in boxes]
        _check_room(sum(dtype.itemsize * prod(size) for dtype, size in parts), ranks, reason)
        if self._compact:
            blanks = iter(_untouched_zeros(parts))
            made = {name: {box: next(blanks) for box in boxes} for name, (_, boxes) in new.items()}
        else:
            self._full |= zip(new, _untouched_zeros([kind for kind, _ in new.values()]), strict=True)
            made = {name: {box: box.of(self._full[name]) for box in boxes} for name, (_, boxes) in new.items()}
        for name in made.keys() & initial.keys():
            for box, piece in made[name].items():
                piece.copy_(box.of(initial[name].detach()))
        self.pieces = {name: made[name] if name in made else self.pieces[name] for name in wanted}
        self.blank = (self.blank & wanted.keys() - made.keys()) | (made.keys() - initial.keys())
        self._layouts = dict(wanted)
        return made.keys()

    def full(self, name: str) -> torch.Tensor:
        """For a loader, from a mirror that is not compact."""
        return _lent(self._full[name])


def assembled(kind: Kind, pieces: Pieces) -> torch.Tensor:
    """A tensor to give a loader: the pieces in their places, and zeros around them."""
    if (piece := pieces.get(Box.around(kind.shape))) is not None and piece.is_contiguous():
        return _lent(piece).to(kind.dtype)
    (tensor,) = _untouched_zeros([kind])
    for box, piece in pieces.items():
        box.of(tensor).copy_(piece)
    return tensor


def _lent(tensor: torch.Tensor) -> torch.Tensor:
    """Some loaders write to the norms and biases that they get, so small tensors are copied."""
    return tensor.clone() if tensor.nbytes <= _COPIED_BYTES else tensor.detach()


def _untouched_zeros(kinds: Sequence[Kind]) -> list[torch.Tensor]:
    """A tensor for each dtype and shape, in one anonymous map whose pages take memory only once they are written."""
    sizes = [-(-dtype.itemsize * prod(shape) // 64) * 64 for dtype, shape in kinds]
    pages = mmap.mmap(-1, sum(sizes) + 64, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return [
        torch.frombuffer(pages, dtype=dtype, count=prod(shape), offset=end - size).view(shape)
        if size
        else torch.empty(shape, dtype=dtype, device="cpu")
        for (dtype, shape), size, end in zip(kinds, sizes, accumulate(sizes), strict=True)
    ]


def check_scales(schema: Schema, wanted: Collection[str]) -> None:
    """A loader keeps its old value for what it is not given, so an FP8 weight without its own scale is refused."""
    scaled = {name.rpartition(".")[0] for name in schema.names if _WEIGHT_SCALE.fullmatch(name.rpartition(".")[2])}
    bare = [
        name
        for name in sorted(wanted)
        if schema.dtypes[schema.index[name]].startswith(("F8_E4", "F8_E5"))
        and len(schema.shapes[schema.index[name]]) > 1
        and name.rpartition(".")[0] not in scaled
    ]
    if bare:
        raise WeightsError(
            f"FP8 weights were published without their scales: {listed(map(repr, bare))}. Nothing was written. "
            "Publish each weight's scale beside it, as capture=fp8 does."
        )


def free_bytes() -> int:
    """The host memory that this process can still take, within its container's limit."""
    found = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, IndexError, ValueError):  # the limit may be "max"
        group = Path("/sys/fs/cgroup")
        used = int(re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)[0])
        found.append(int((group / "memory.max").read_text()) - used)
    return min(found)


def _check_room(size: int, ranks: int, reason: str | None) -> None:
    """Running out of memory would end the engine, so refuse first."""
    if size and size * ranks > (free := free_bytes()):
        raise WeightsError(
            f"This rank needs a mirror of {size / 1e9:.3g} GB in host memory, because {reason}. With {ranks} rank(s) "
            f"on this machine that is more than the {free / 1e9:.3g} GB that are free. Nothing was written. Give the "
            "engine more memory, or choose a back end of it that keeps these weights as they are loaded."
        )
