"""What a model is made of, apart from its values and from who holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from refit.pipeline.geometry.dtypes import DTYPES


@dataclass(frozen=True)
class Schema:
    """Every tensor's name, safetensors dtype and global shape, sorted by name. Tables refer to tensors by position."""

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    ties: Mapping[str, str] = field(default_factory=dict)  # a name that is not stored -> the name with its bits

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def index(self) -> dict[str, int]:
        """The position of each name, tied names included."""
        stored = {name: position for position, name in enumerate(self.names)}
        return {alias: stored[name] for alias, name in self.ties.items()} | stored

    @cached_property
    def widths(self) -> np.ndarray:
        """Bytes in one element of each tensor."""
        return np.array([DTYPES[dtype].itemsize for dtype in self.dtypes], np.int64)

    @cached_property
    def nbytes(self) -> np.ndarray:
        return np.array([prod(shape) for shape in self.shapes], np.int64) * self.widths

    @cached_property
    def total_bytes(self) -> int:
        return int(self.nbytes.sum())

    def describe(self, position: int) -> str:
        return f"{self.dtypes[position]} {self.shapes[position]}"

    def differences(self, expected: "Schema") -> list[str]:
        """A phrase for each tensor that is not as in `expected`."""
        mine, theirs = ({name: s.describe(i) for i, name in enumerate(s.names)} for s in (self, expected))
        return [
            *(f"{name!r} is unknown" for name in mine if name not in theirs),
            *(f"{name!r} is missing" for name in theirs if name not in mine),
            *(f"{n!r} is {kind}, not {theirs[n]}" for n, kind in mine.items() if theirs.get(n, kind) != kind),
        ]


def listed(phrases: Iterable[str], most: int = 8) -> str:
    """Join the first few phrases for a message, and count the rest. Control characters in them are escaped."""
    every = list(phrases)
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in "; ".join(every[:most]))
    return shown + (f"; and {len(every) - most} more" if len(every) > most else "")
