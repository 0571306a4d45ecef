"""Everything that `publish` takes, read into shards under checkpoint names."""

import os
import re
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import translate
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import nn

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.history.keys import TEMPLATES
from refit.pipeline.memory.streams import offloaded
from refit.stages.backends.weights import pretrained
from refit.stages.backends.weights.adapters import merged
from refit.stages.backends.weights.boxes import Partition, boxes, resolved, shards_of
from refit.stages.backends.weights.checkpoints import already_here, open_checkpoint
from refit.stages.backends.weights.documents import read_documents
from refit.stages.backends.weights.modules import EXTRA_STATE, Quantised, Walk, bare_name, bare_names, is_pretrained

Wanted: TypeAlias = Callable[[str], bool] | None  # which checkpoint names to read; None for all

_ACCEPTED = "a module, a mapping of tensors, an iterable of (name, tensor) or of lists of those, or a checkpoint's path"
# A saved tokenizer may hold these elsewhere, and a checkpoint's older file would then be read instead.
_SUPERSEDED = ("chat_template", TEMPLATES, "special_tokens_map", "added_tokens")
_tokenizers: WeakKeyDictionary[nn.Module, dict[str, bytes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Weights:
    """One rank's weights, before any is cast or found to be tied."""

    shards: list[Shard] = field(default_factory=list)  # in memory that stays as it is
    later: Iterator[list[Shard]] | None = None  # buckets that are each good only until the next is asked for
    files: Mapping[str, bytes] = field(default_factory=dict)
    aliases: Collection[str] | None = ()  # names to drop first from a tie; None where shared memory is no tie
    exact: Callable[[torch.dtype], Collection[str]] = lambda dtype: ()  # names that a cast to `dtype` must leave


def read(weights: object, wanted: Wanted = None) -> Weights:
    """A tensor that is not `wanted` is never looked at, so it may be of a kind that cannot be published."""
    if isinstance(weights, nn.Module):
        return _from_module(weights, wanted)
    if isinstance(weights, Mapping):
        return Weights(named_shards(list(weights), list(weights.values()), wanted))
    if isinstance(weights, str | os.PathLike):
        tensors, files = open_checkpoint(weights)
        return Weights(named_shards(list(tensors), list(tensors.values()), wanted), files=files)
    if isinstance(weights, torch.Tensor | Shard | bytes) or not isinstance(weights, Iterable):
        raise WeightsError(f"Cannot publish a {type(weights).__name__}. Give {_ACCEPTED}.")
    if not isinstance(weights, list | tuple | ItemsView):
        buckets = _from_iterator(weights, wanted)
        return Weights(later=offloaded(buckets) if torch.cuda.is_initialized() else buckets)
    items = [item for entry in weights for item in _items(entry)]
    if not any(isinstance(item, Shard) for item in items):
        return Weights(named_shards([item[0] for item in items], [item[1] for item in items], wanted))
    return Weights([shard for item in items for shard in _shards(item, wanted)], aliases=None)


def named_shards(names: Sequence[Any], values: Sequence[Any], wanted: Wanted = None) -> list[Shard]:
    """The shards of a state dict."""
    if not set(map(type, names)) <= {str}:
        names = [checked_name(name) for name in names]
    names = bare_names(names)
    if wanted:
        chosen = list(map(wanted, names))
        names, values = list(compress(names, chosen)), list(compress(values, chosen))
    plain = None if EXTRA_STATE in "".join(names) else _plain_shards(names, values)
    return plain or list(chain.from_iterable(map(_entry_shards, names, values)))


def _entry_shards(name: str, value: object) -> list[Shard]:
    """The shards of one entry of a state dict."""
    if name.endswith(EXTRA_STATE):
        return []
    shards = shards_of(name, value)
    if name.rpartition(".")[2] == "weight" and getattr(value, "shape", None) == (0,):
        raise WeightsError(
            f"{name!r} is an empty placeholder, as in the state_dict() of a model that ZeRO-3 has partitioned. "
            "Pass the model or its DeepSpeed engine itself."
        )
    return shards


def _plain_shards(names: Sequence[str], values: Sequence[Any]) -> list[Shard] | None:
    """A shard for each value, if all are ordinary tensors with memory. No Python code runs for each."""
    kinds, none = set(map(type, values)), repeat(None)
    with suppress(RuntimeError):  # a sparse tensor has no address
        if kinds <= {torch.Tensor, nn.Parameter} and all(map(torch.Tensor.data_ptr, values)):
            tracked = nn.Parameter in kinds or any(map(attrgetter("requires_grad"), values))
            tensors = map(torch.Tensor.detach, values) if tracked else values
            return list(map(tuple.__new__, repeat(Shard), zip(names, tensors, none, none, none, none, strict=False)))
    return None


def checked_name(name: object) -> str:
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


def _shards(item: Any, wanted: Wanted, prefix: str = "") -> list[Shard]:
    name = checked_name(item[0]) if isinstance(item, Shard) else bare_name(checked_name(item[0])).removeprefix(prefix)
    if wanted and not wanted(name):
        return []
    return resolved(item) if isinstance(item, Shard) else _entry_shards(name, item[1])


def _from_iterator(entries: Iterable[object], wanted: Wanted) -> Iterator[list[Shard]]:
    prefix = None
    for entry in entries:
        items = _items(entry)
        if prefix is None and items:  # the names to come are unknown, so the first decides whether this is DDP's
            prefix = "module." if bare_name(checked_name(items[0][0])).startswith("module.") else ""
        yield [shard for item in items for shard in _shards(item, wanted, prefix or "")]


def _from_module(module: nn.Module, wanted: Wanted) -> Weights:
    """Most tensors are read in place. Those with adapters, and quantised ones, are computed a layer at a time."""
    walk = Walk(module)
    model, tensors, dtype = walk.root, walk.tensors, _float_dtype(walk.tensors.values())
    links = pretrained.saved_links(model, tensors) if is_pretrained(model) else None
    if wanted and links is not None:
        links = {name: [link for link in found if wanted(link.name)] for name, found in links.items()}
        tensors = {name: value for name, value in tensors.items() if links[name]}
    elif wanted:
        tensors = {name: value for name, value in tensors.items() if wanted(name)}

    def shards(values: Mapping[str, object]) -> list[Shard]:
        if links is None:
            return [shard for name, value in values.items() if name in tensors for shard in shards_of(name, value)]
        found, held = list(map(links.__getitem__, values)), list(values.values())
        renamed = [each[0].name for each in found if len(each) == 1 and each[0].copy is None]
        plain = _plain_shards(renamed, held) if len(renamed) == len(held) else None
        return plain or list(chain.from_iterable(map(pretrained.linked, values, held, found)))

    prefixes = tuple(walk.adapted)
    adapted = [p for p in prefixes if not wanted or any(p + n in tensors for n in Walk(walk.adapted[p], walk).tensors)]
    steady = {name: value for name, value in tensors.items() if not name.startswith(prefixes)}
    packed = {name: steady.pop(name) for name in [n for n, value in steady.items() if type(value) is Quantised]}
    computed = chain(
        (merged(walk, prefix, dtype) for prefix in sorted(adapted)),
        ({name: value.dequantised(name, dtype)} for name, value in packed.items()),
    )
    later = map(shards, computed) if adapted or packed else None
    if links is None:
        return Weights(shards(steady), later)
    ties = getattr(model, "all_tied_weights_keys", None) or {}  # by the config, so checkpoints leave them out
    declared = {a: b for a, b in ties.items() if a in tensors and b in tensors}
    untied = any(a not in steady or b not in steady or not _same(a, steady[a], steady[b]) for a, b in declared.items())
    dense = later is not None and Quantised in map(type, tensors.values())
    files = _tokenizer(model) | pretrained.config_files(model, str(dtype).removeprefix("torch."), untied, dense)
    aliases = {link.name for alias in declared for link in links[alias]}
    return Weights(shards(steady), later, files, aliases, partial(pretrained.kept_in_float32, model, links))


def _float_dtype(values: Iterable[object]) -> torch.dtype:
    """A model's dtype is that of its first floating-point tensor, as in transformers."""
    dtypes = (value.dtype for value in values if isinstance(value, torch.Tensor | Partition))
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


def _same(name: str, first: object, second: object) -> bool:
    if first is second:
        return True
    one, other = ([view.data_ptr() for _, view in boxes(name, value).held] for value in (first, second))
    return one == other


def _tokenizer(model: Any) -> dict[str, bytes]:
    """The files beside the checkpoint that the model was loaded from, read once, unless `use_tokenizer` gave others."""
    if model not in _tokenizers:
        folder = already_here(str(model.config.name_or_path), getattr(model.config, "_commit_hash", None))
        _tokenizers[model] = read_documents(folder) if folder else {}
    return _tokenizers[model]


def use_tokenizer(module: nn.Module, tokenizer: Any) -> None:
    """Publish this model with a trainer's tokenizer or processor, which may have changed since it was loaded."""
    model = Walk(module).root
    if not (is_pretrained(model) and hasattr(tokenizer, "save_pretrained")):
        return
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = read_documents(Path(folder))
    others = {name: data for name, data in _tokenizer(model).items() if not name.startswith(_SUPERSEDED)}
    _tokenizers[model] = others | saved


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
