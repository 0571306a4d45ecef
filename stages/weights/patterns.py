"""Sets of tensor names, given as shell patterns."""

import re
from collections.abc import Iterable
from fnmatch import translate

from refit.pipeline.errors import ConfigError


class Patterns(dict[str, bool]):
    """`patterns[name]` says whether any pattern matches the whole name. Names recur every step, so answers are kept."""

    def __init__(self, setting: str, patterns: str | Iterable[str] | None) -> None:
        given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        self.patterns: tuple[str, ...] = () if patterns is None else tuple(given)  # type: ignore[arg-type]
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise ConfigError(f"{setting} is {patterns!r}. Give a list of patterns of names, such as ['*.bias'].")
        self._match = re.compile("|".join(map(translate, self.patterns)) or "(?!)").match

    def __missing__(self, name: str) -> bool:
        self[name] = self._match(name) is not None
        return self[name]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __repr__(self) -> str:
        return repr(list(self.patterns))
