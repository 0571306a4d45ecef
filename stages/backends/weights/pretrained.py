"""How a transformers model's tensors relate to its checkpoint's.

The two can differ by more than names: transformers packs experts, and splits or permutes projections. Its own
conversion code is run on stand-ins, which shows the box of a parameter that each box of the checkpoint is.
"""

import copy
import importlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.stages.backends.weights.boxes import Index, boxes, shards_of
from refit.stages.backends.weights.mosaic import Mosaic, Tile


class Conversion(NamedTuple):
    """A part of the checkpoint tensor `name` that a parameter holds: `tile` of it, or all of it as it is."""

    name: str
    shape: Index = ()
    tile: Tile | None = None


_saved: WeakKeyDictionary[Any, tuple[object, dict[str, list[Conversion]]]] = WeakKeyDictionary()
_configs: WeakKeyDictionary[Any, tuple[object, dict[str, bytes]]] = WeakKeyDictionary()


def linked(parameter: str, value: object, links: Iterable[Conversion]) -> list[Shard]:
    """What this rank holds of `parameter`, as shards of checkpoint tensors."""
    shards: list[Shard] = []
    held = None
    for name, shape, tile in links:
        if tile is None:
            shards += shards_of(name, value)
            continue
        held = boxes(parameter, value).held if held is None else held
        for start, box in held:
            if found := tile.view(start, box):
                shards.append(Shard(name, found[1], shape, found[0]))
    return shards


def saved_links(model: Any, tensors: Mapping[str, Any]) -> dict[str, list[Conversion]]:
    """For each of the model's tensors, what `save_pretrained` would make of it."""
    structure = (list(tensors), [value.shape for value in tensors.values()])
    known, links = _saved.get(model, (None, {}))
    if known == structure:
        return links
    links = {name: [] for name in tensors}
    left_out = set(model._keys_to_ignore_on_save or ())
    stand_ins = {name: Mosaic.of(name, value.shape) for name, value in tensors.items() if name not in left_out}
    mosaics = dict(stand_ins)
    if loading := _loading():
        mosaics = _traced(model, "its checkpoint", lambda: loading.revert_weight_conversion(_as_dense(model), mosaics))
    for name, mosaic in mosaics.items():
        for tile in mosaic.tiles:
            whole = stand_ins[tile.source]
            same = mosaic.shape == whole.shape and mosaic.tiles == whole.tiles
            links[tile.source].append(Conversion(name) if same else Conversion(name, tuple(mosaic.shape), tile))
    if lost := [
        name for name, found in links.items() if not found and name not in left_out and all(tensors[name].shape)
    ]:
        raise WeightsError(
            f"transformers saves nothing of {listed(map(repr, lost), 3)}, so the version would lack them. "
            "Pass model.state_dict(), or upgrade transformers."
        )
    _saved[model] = structure, links
    return links


def loaded_links(
    model: Any, tensors: Mapping[str, Any], schema: Schema
) -> tuple[dict[str, list[Conversion]], set[str]]:
    """For each of the model's tensors, what `from_pretrained` would read into it; and the names it would ignore."""
    rename = _renamer(model, tensors)
    unexpected, missing = _ignored(model)
    links: dict[str, list[Conversion]] = {name: [] for name in tensors}
    ignored: set[str] = set()
    groups: dict[str, Any] = {}
    for name in sorted(schema.index, key=_natural):
        target, converter, pattern = rename(name)
        if target not in tensors:
            if any(re.search(rule, spelling) for rule in unexpected for spelling in (name, target)):
                ignored.add(name)
        elif converter is None:
            links[target].append(Conversion(name))
        else:
            if target not in groups:
                groups[target] = copy.deepcopy(converter)
            groups[target].add_tensor(target, name, pattern, Mosaic.of(name, schema.shapes[schema.index[name]]))
    for first, group in groups.items():
        for target, mosaic in _converted(model, first, group).items():
            if target in tensors:
                links[target] += links_into(target, tuple(tensors[target].shape), mosaic, schema)
    for name, found in links.items():
        if not found and not any(re.search(rule, name) for rule in missing):
            found.append(Conversion(name))  # tied to a tensor that was found, or else reported as missing
    return links, ignored


def declared_ties(model: Any) -> Mapping[str, str]:
    """The parameters that the config ties to another, which checkpoints leave out."""
    return getattr(model, "all_tied_weights_keys", None) or {}


def kept_in_float32(model: Any, links: Mapping[str, list[Conversion]], dtype: torch.dtype) -> set[str]:
    """The checkpoint names that `from_pretrained(dtype=dtype)` would not narrow, such as a router's bias."""
    patterns = [
        *(getattr(model, "_keep_in_fp32_modules_strict", None) or () if dtype.itemsize == 2 else ()),
        *(getattr(model, "_keep_in_fp32_modules", None) or () if dtype == torch.float16 else ()),
    ]
    search = re.compile("|".join(patterns).replace("*", ".*")).search
    return {link.name for name in filter(search, links) for link in links[name]} if patterns else set()


def config_files(model: Any, dtype: str, untied: bool, dequantised: bool) -> dict[str, bytes]:
    """The config files that `save_pretrained` would write for the published weights. The model's are not changed."""
    generation = getattr(model, "generation_config", None) if model.can_generate() else None
    state = (dtype, untied, dequantised, vars(model.config), generation and vars(generation))
    known, files = _configs.get(model, (None, {}))
    if known == state:
        return files
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    values = json.loads(config.to_json_string(use_diff=True)) | {"dtype": dtype}
    if dequantised:
        values.pop("quantization_config", None)
    if untied:  # or a loader would drop one of the two
        values["tie_word_embeddings"] = False
        if "tie_word_embeddings" in values.get("text_config", ()):
            values["text_config"]["tie_word_embeddings"] = False
    files = {"config.json": (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()}
    if generation is not None:
        files["generation_config.json"] = generation.to_json_string(use_diff=True).encode()
    _configs[model] = copy.deepcopy(state), files
    return files


def _as_dense(model: Any) -> Any:
    """The model without the conversions that read a quantised checkpoint, since its weights are published dense."""
    if not (conversions := getattr(model, "_weight_conversions", None)):
        return model
    twin = object.__new__(type(model))
    steps = [" ".join(type(step).__name__ for step in getattr(each, "operations", ())) for each in conversions]
    dense = [each for each, names in zip(conversions, steps, strict=True) if "Bnb" not in names]
    # One that dequantises may also rearrange. With None, transformers takes the architecture's usual conversions.
    vars(twin).update(vars(model), _weight_conversions=None if "Dequantize" in "".join(steps) else dense)
    return twin


def _loading() -> Any:
    """transformers' conversion code; before version 5 there is none, and checkpoints are state dicts."""
    with suppress(ImportError):
        return importlib.import_module("transformers.core_model_loading")
    return None


def _renamer(model: Any, tensors: Mapping[str, Any]) -> Callable[[str], tuple[str, Any, str | None]]:
    """A function from a checkpoint name to the model's, with the converter that applies and its matching pattern."""
    loading, prefix = _loading(), model.base_model_prefix

    def as_it_is(name: str) -> str:
        return next((n for n in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if n in tensors), name)

    if loading is None:
        return lambda name: (as_it_is(name), None, None)
    transforms = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
        model, hf_quantizer=getattr(model, "hf_quantizer", None)
    )
    renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def rename(name: str) -> tuple[str, Any, str | None]:
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, tensors)
        if target not in tensors and as_it_is(name) in tensors:
            return as_it_is(name), None, None
        return target, by_pattern.get(pattern), pattern

    return rename


def _ignored(model: Any) -> tuple[list[str], list[str]]:
    """Patterns of the names that `from_pretrained` lets a checkpoint have in excess, and lack."""
    unexpected = list(model._keys_to_ignore_on_load_unexpected or ())
    buffers = [name for name, _ in model.named_buffers()]
    for ending, pattern in (("rotary_emb.inv_freq", r"rotary_emb\.inv_freq"), ("position_ids", r"(^|\.)position_ids$")):
        if any(name.endswith(ending) for name in buffers):  # older checkpoints hold these
            unexpected.append(pattern)
    unsaved = (f"^{re.escape(name)}$" for name in model._keys_to_ignore_on_save or ())
    return unexpected, [*(model._keys_to_ignore_on_load_missing or ()), *unsaved]


def _converted(model: Any, first: str, group: Any) -> dict[str, Mosaic]:
    results = _traced(model, repr(first), lambda: group.convert(first, model=model, config=model.config))
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def links_into(target: str, shape: Index, mosaic: Mosaic, schema: Schema) -> list[Conversion]:
    if mosaic.shape != shape:
        sources = sorted({tile.source for tile in mosaic.tiles}, key=_natural)
        raise WeightsError(
            f"{target!r} is {shape} here, but the published tensors that make it up ({listed(sources, 3)}) give "
            f"{tuple(mosaic.shape)}. Check that trainer and generator load the same model."
        )
    return [Conversion(t.source, schema.shapes[schema.index[t.source]], t.inverse(target)) for t in mosaic.tiles]


def _traced(model: Any, what: str, convert: Callable[[], Any]) -> Any:
    try:
        return convert()
    except (AttributeError, TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise WeightsError(
            f"{type(model).__name__} cannot be matched to {what} by moving elements alone ({error}). If trainer and "
            "generator load the same model, pass model.state_dict() on both sides."
        ) from error


def _natural(name: str) -> list[tuple[int, str]]:
    """Sorts expert 10 after expert 9, which is the order in which they are stacked."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]
