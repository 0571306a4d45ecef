"""Engines with a layout of their own: fused, sliced, packed or transposed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.stages.backends.weights.boxes import shards_of
from refit.stages.backends.weights.mosaic import Mosaic
from refit.stages.backends.weights.pretrained import linked, links_into
from refit.stages.backends.weights.sources import Patterns
from refit.stages.engines.module import TensorEngine

Layout: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any] | Iterable[tuple[str, Any]]]


class MappedEngine(TensorEngine):
    """Patches go straight into `target`, a module or a mapping of tensors, wherever `layout` says that they belong.

    `layout` is given the checkpoint's tensors by name, and returns or yields this rank's, made of them:

        def layout(w):
            yield "qkv.weight", torch.cat([w[f"{x}.weight"].chunk(ranks)[rank] for x in "qkv"])
            yield "out.weight", w["o.weight"].chunk(ranks, dim=1)[rank]

    It runs once, on stand-ins with no memory, so it may only move elements: cat, stack, chunk, split, slices,
    transposes, reshape and pad (padding is never written). A tensor that it leaves out is a copy of the published one
    of the same name. `ignore` has patterns of published names that no rank needs; any other such name is an error.
    """

    def __init__(
        self, target: nn.Module | Mapping[str, torch.Tensor], layout: Layout, ignore: str | Iterable[str] = ()
    ) -> None:
        super().__init__(target)
        if not isinstance(target, nn.Module | Mapping):
            raise ConfigError(f"Cannot map into a {type(target).__name__}. Give a module or a mapping of tensors.")
        self.layout = layout
        self.ignore = Patterns("ignore", ignore)

    def ignores(self, name: str) -> bool:
        return self.ignore[name]

    def _shards_in(self, tensors: Mapping[str, Any], model: nn.Module | None, schema: Schema) -> list[Shard]:
        made = self._run(schema)
        if unknown := [name for name in made if name not in tensors]:
            raise WeightsError(f"The layout makes tensors that the engine does not have: {listed(map(repr, unknown))}.")
        # A tied name needs no rule of its own.
        filled = {id(tensors[name]) for name in made}
        found: list[Shard] = []
        for name, value in tensors.items():
            if name in made:
                found += linked(name, value, links_into(name, tuple(value.shape), made[name], schema))
            elif id(value) not in filled:
                found += shards_of(name, value)
        return found

    def _run(self, schema: Schema) -> dict[str, Mosaic]:
        made: dict[str, Mosaic] = {}
        try:
            result = self.layout(_Published(schema))
            for name, mosaic in result.items() if isinstance(result, Mapping) else result:
                if name in made:
                    raise WeightsError(f"The layout makes {name!r} twice. Join its parts with torch.cat.")
                if not isinstance(mosaic, Mosaic):
                    raise WeightsError(
                        f"The layout gives a {type(mosaic).__name__} for {name!r}, not published tensors."
                    )
                made[name] = mosaic
        except KeyError as error:
            raise WeightsError(f"The layout needs {error}, which the version does not have.") from error
        except (AttributeError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
            where = f" after making {next(reversed(made))!r}" if made else ""
            raise WeightsError(
                f"The layout failed{where}: {error}. It may only move elements; for an engine that computes new "
                "values from the weights, use a MirrorEngine."
            ) from error
        return made


class _Published(Mapping[str, Mosaic]):
    """Tied names can be looked up, but are not listed: a checkpoint would not have them."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def __getitem__(self, name: str) -> Mosaic:
        return Mosaic.of(name, self._schema.shapes[self._schema.index[name]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema.names)

    def __len__(self) -> int:
        return len(self._schema)
