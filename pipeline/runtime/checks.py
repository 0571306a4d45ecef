"""Checks of settings and arguments, so that every mistake of one kind is reported in the same words.

Each takes the name by which the user knows the value, and returns the value.
"""

import math
from collections.abc import Collection
from typing import Any

from refit.pipeline.errors import ConfigError


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """A count or a size. A float with no fraction, such as 1e8, counts as one."""
    if not (_is_finite(value) and value == int(value) and least <= value and (most is None or value <= most)):
        limits = f"from {least:,} up" if most is None else f"from {least:,} to {most:,}"
        raise ConfigError(f"{name} is {value!r}; it must be a whole number {limits}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    """A period or a deadline. It is capped at thirty years, because locks overflow soon after."""
    if not (_is_finite(value) and value > 0):
        raise ConfigError(f"{name} is {value!r}; it must be a finite number of seconds above 0.")
    return min(value, 1e9)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")
    return value


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf
