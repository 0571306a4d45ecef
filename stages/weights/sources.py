"""Everything that `publish` takes, read into shards under checkpoint names."""

import os
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.shard import Shard
from refit.stages.weights import pretrained
from refit.stages.weights.adapters import merged
from refit.stages.weights.boxes import boxes, resolved, shards_of
from refit.stages.weights.checkpoints import open_checkpoint
from refit.stages.weights.documents import read_documents
from refit.stages.weights.locations import already_here
from refit.stages.weights.modules import EXTRA_STATE, Walk, bare_name, bare_names

_ACCEPTED = "a module, a mapping of tensors, an iterable of (name, tensor) or of lists of those, or a checkpoint's path"
_tokenizers: WeakKeyDictionary[nn.Module, dict[str, bytes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Weights:
    """One rank's weights, before any is selected, cast or found to be tied."""

    shards: list[Shard] = field(default_factory=list)  # in memory that stays as it is
    later: Iterator[list[Shard]] | None = None  # buckets that are each good only until the next is asked for
    files: Mapping[str, bytes] = field(default_factory=dict)
    aliases: Collection[str] | None = ()  # names to drop first from a tie; None where shared memory is no tie
    exact: Callable[[torch.dtype], Collection[str]] = lambda dtype: ()  # names that a cast to `dtype` must leave


def read(weights: object) -> Weights:
    if isinstance(weights, nn.Module):
        return _from_module(weights)
    if isinstance(weights, Mapping):
        return Weights(named_shards(list(weights), list(weights.values())))
    if isinstance(weights, str | os.PathLike):
        tensors, files = open_checkpoint(weights)
        return Weights(named_shards(list(tensors), list(tensors.values())), files=files)
    if isinstance(weights, torch.Tensor | Shard | bytes) or not isinstance(weights, Iterable):
        raise WeightsError(f"Cannot publish a {type(weights).__name__}. Give {_ACCEPTED}.")
    if not isinstance(weights, list | tuple | ItemsView):
        return Weights(later=_from_iterator(weights))
    items = [item for entry in weights for item in _items(entry)]
    if not any(isinstance(item, Shard) for item in items):
        return Weights(named_shards([item[0] for item in items], [item[1] for item in items]))
    return Weights([shard for item in items for shard in _shards(item)], aliases=None)


def named_shards(names: Sequence[Any], values: Sequence[Any]) -> list[Shard]:
    """The shards of a state dict."""
    if not set(map(type, names)) <= {str}:
        names = [_checked(name) for name in names]
    names = bare_names(names)
    if _all_plain(values) and EXTRA_STATE not in "".join(names):
        none = repeat(None)
        return list(map(tuple.__new__, repeat(Shard), zip(names, values, none, none, none, strict=False)))
    pairs = zip(names, values, strict=True)
    return [shard for name, value in pairs if not name.endswith(EXTRA_STATE) for shard in shards_of(name, value)]


def _all_plain(values: Sequence[Any]) -> bool:
    """Whether all are ordinary tensors with memory; it runs every step, so no Python code runs for each."""
    if set(map(type, values)) != {torch.Tensor} or any(map(attrgetter("requires_grad"), values)):
        return False
    try:
        return all(map(torch.Tensor.data_ptr, values))
    except RuntimeError:
        return False


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise WeightsError(f"A tensor's name must be a string, but one is the {type(name).__name__} {name!r:.60}.")
    return str(name)


def _is_item(entry: object) -> bool:
    return isinstance(entry, Shard) or (
        isinstance(entry, tuple | list) and len(entry) == 2 and not isinstance(entry[0], tuple | list)
    )


def _items(entry: Any) -> Sequence[Any]:
    """The pairs or shards in one entry of an iterable, which is one of them or a bucket of them."""
    if _is_item(entry):
        return [entry]
    bucket = list(entry.items()) if isinstance(entry, Mapping) else entry
    if isinstance(bucket, tuple | list) and all(map(_is_item, bucket)):
        return bucket
    hint = " Use named_parameters(), which has the names." if isinstance(entry, torch.Tensor) else ""
    raise WeightsError(f"An entry of the weights is a {type(entry).__name__}. Give {_ACCEPTED}.{hint}")


def _shards(item: Any, prefix: str = "") -> list[Shard]:
    name = _checked(item[0])
    if isinstance(item, Shard):
        return resolved(item)
    return [] if name.endswith(EXTRA_STATE) else shards_of(bare_name(name).removeprefix(prefix), item[1])


def _from_iterator(entries: Iterable[object]) -> Iterator[list[Shard]]:
    prefix = None
    for entry in entries:
        items = _items(entry)
        if prefix is None and items:  # the names to come are unknown, so the first decides whether this is DDP's
            prefix = "module." if bare_name(_checked(items[0][0])).startswith("module.") else ""
        yield [shard for item in items for shard in _shards(item, prefix or "")]


def _from_module(module: nn.Module) -> Weights:
    walk = Walk(module)
    model, tensors = walk.root, walk.tensors
    links = pretrained.saved_links(model, tensors) if pretrained.is_pretrained(model) else None

    def shards(name: str, value: object) -> list[Shard]:
        return shards_of(name, value) if links is None else pretrained.linked(name, value, links[name])

    adapted = tuple(walk.adapted)
    steady = {name: value for name, value in tensors.items() if not name.startswith(adapted)}
    later = (
        [shard for name, value in merged(layer, prefix).items() for shard in shards(name, value)]
        for prefix, layer in walk.adapted.items()
    )
    held = list(chain.from_iterable(map(shards, steady, steady.values())))
    if links is None:
        return Weights(held, later if adapted else None)
    declared = {a: b for a, b in pretrained.declared_ties(model).items() if a in tensors and b in tensors}
    untied = any(a not in steady or b not in steady or not _same(a, steady[a], steady[b]) for a, b in declared.items())
    floats = (
        value.dtype for value in tensors.values() if isinstance(value, torch.Tensor) and value.is_floating_point()
    )
    dtype = next(floats, None) or (held[0].tensor.dtype if held else torch.float32)
    files = _tokenizer(model) | pretrained.config_files(model, str(dtype).removeprefix("torch."), untied)
    aliases = {link.name for alias in declared for link in links[alias]}
    return Weights(held, later if adapted else None, files, aliases, partial(pretrained.kept_in_float32, model, links))


def _same(name: str, first: object, second: object) -> bool:
    if first is second:
        return True
    one, other = ([view.data_ptr() for _, view in boxes(name, value).held] for value in (first, second))
    return one == other


def _tokenizer(model: Any) -> dict[str, bytes]:
    """The files beside the checkpoint that the model was loaded from, read once."""
    if model not in _tokenizers:
        folder = already_here(str(model.config.name_or_path), getattr(model.config, "_commit_hash", None))
        _tokenizers[model] = read_documents(folder) if folder else {}
    return _tokenizers[model]
