"""A stage's ports, read from the annotations of its `__call__`."""

import inspect
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Port:
    name: str
    kinds: tuple[type, ...]  # any of these; none means anything
    many: bool  # a list: of all this rank's chunks, or of all ranks
    optional: bool  # may stay unwired
    nullable: bool  # takes None

    def accepts(self, kinds: Sequence[type]) -> bool:
        return not self.kinds or all(issubclass(kind, self.kinds) for kind in kinds)


def inputs(stage: Any) -> list[Port]:
    hints = _hints(stage)
    ports = []
    for name, parameter in inspect.signature(stage).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            hint = hints.get(name)
            many = typing.get_origin(hint) in (list, Sequence)
            kinds = _classes(typing.get_args(hint)[0] if many else hint)
            nullable = type(None) in typing.get_args(hint)
            ports.append(Port(name, kinds, many, parameter.default is not parameter.empty, nullable))
    return ports


def output(stage: Any) -> tuple[type, ...]:
    """The classes that the stage may return; none if it does not say."""
    hint = _hints(stage).get("return")
    return (type(None),) if hint is type(None) else _classes(hint)


def spelled(kinds: Sequence[type]) -> str:
    return " | ".join(kind.__name__ for kind in kinds) or "anything"


def _hints(stage: Any) -> dict[str, Any]:
    function = stage if inspect.isroutine(stage) else type(stage).__call__
    hints: dict[str, Any] = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = types.SimpleNamespace(__annotations__={name: hint})
        try:
            hints |= typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))
        except (NameError, AttributeError):  # a name that only a type checker can see: the port takes anything
            continue
    return hints


def _classes(hint: Any) -> tuple[type, ...]:
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    found = [typing.get_origin(option) or option for option in options if option is not type(None)]
    return tuple(found) if all(isinstance(kind, type) and kind is not Any for kind in found) else ()
