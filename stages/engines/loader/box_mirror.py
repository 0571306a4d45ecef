"""Host copies of just the boxes that one rank's loader reads."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from math import prod
from pathlib import Path

import psutil
import torch

from refit.pipeline.errors import WeightsError
from refit.stages.engines.loader.copies import Box, Kind
from refit.stages.engines.mirror import lent, untouched_zeros

Pieces = Mapping[Box, torch.Tensor]


class BoxMirror:
    def __init__(self) -> None:
        self.pieces: dict[str, Pieces] = {}
        self.blank: set[str] = set()  # names that began as zeros, not as what the engine held
        self._layouts: dict[str, tuple[Kind, Sequence[Box]]] = {}

    def keep(
        self,
        wanted: Mapping[str, tuple[Kind, Sequence[Box]]],
        initial: Mapping[str, torch.Tensor],
        ranks: int,
        reason: str | None,
    ) -> Collection[str]:
        """Hold exactly `wanted`, of which what is new starts from `initial`. Gives the names that are new."""
        new = {name: layout for name, layout in wanted.items() if self._layouts.get(name) != layout}
        parts = [(kind.dtype, box.size) for kind, boxes in new.values() for box in boxes]
        _check_room(sum(dtype.itemsize * prod(size) for dtype, size in parts), ranks, reason)
        blanks = iter(untouched_zeros(parts))
        made = {name: {box: next(blanks) for box in boxes} for name, (_, boxes) in new.items()}
        for name in made.keys() & initial.keys():
            for box, piece in made[name].items():
                piece.copy_(box.of(initial[name]))
        self.pieces = {name: made[name] if name in made else self.pieces[name] for name in wanted}
        self.blank = (self.blank & wanted.keys() - made.keys()) | (made.keys() - initial.keys())
        self._layouts = dict(wanted)
        return made.keys()


def whole(kind: Kind, pieces: Pieces) -> torch.Tensor:
    """A tensor to give a loader, which may write to it: the pieces in their places, and zeros around them."""
    if (piece := pieces.get(Box.around(kind.shape))) is not None and piece.is_contiguous():
        return lent(piece).to(kind.dtype)
    (tensor,) = untouched_zeros([kind])
    for box, piece in pieces.items():
        box.of(tensor).copy_(piece)
    return tensor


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
