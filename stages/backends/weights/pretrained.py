"""How a transformers model's tensors relate to its checkpoint's.

The two can differ by more than names: transformers packs experts, and splits or permutes projections. Its own
conversion code is run on stand-ins, which shows the box of a parameter that each box of the checkpoint is.
"""

import copy
import importlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Dims, Schema, Shard, listed
from refit.stages.backends.weights.boxes import boxes, shards_of
from refit.stages.backends.weights.copies import Box, Copy, Kind, NotBoxesError, Tracer, cut, row_major


class Conversion(NamedTuple):
    """A part of the checkpoint tensor `name` that a parameter holds: a `copy` into it, or all of it as it is."""

    name: str
    shape: Dims = ()
    copy: Copy | None = None


_saved: WeakKeyDictionary[Any, tuple[object, dict[str, list[Conversion]]]] = WeakKeyDictionary()
_configs: WeakKeyDictionary[Any, tuple[object, dict[str, bytes]]] = WeakKeyDictionary()


def linked(parameter: str, value: object, links: Iterable[Conversion]) -> list[Shard]:
    """What this rank holds of `parameter`, as shards of checkpoint tensors."""
    shards: list[Shard] = []
    held = None
    for name, shape, link in links:
        if link is None:
            shards += shards_of(name, value)
            continue
        held = boxes(parameter, value).held if held is None else held
        for offset, memory in held:
            for box, start, strides in _saved_boxes(shape, link, Box(offset, memory.shape), memory.stride()):
                view = memory.as_strided(box.size, strides, memory.storage_offset() + start)
                shards.append(Shard(name, view, shape, box.offset))
    return shards


@lru_cache(maxsize=4096)
def _saved_boxes(shape: Dims, link: Copy, held: Box, strides: Dims) -> list[tuple[Box, int, Dims]]:
    """The boxes of a checkpoint tensor that `link` makes of the box `held` of a parameter, and their places in that."""
    there, here = held.part_in(link.box), link.box.part_in(held)
    if there is None or here is None:
        return []
    axes = zip(here.size, link.stride, strides, strict=True)
    return list(cut(shape, link.start + there.distance(link.stride), here.distance(strides), axes))


@torch.inference_mode(False)
def saved_links(model: Any, tensors: Mapping[str, Any]) -> dict[str, list[Conversion]]:
    """For each of the model's tensors, what `save_pretrained` would make of it."""
    structure = (list(tensors), [value.shape for value in tensors.values()])
    known, links = _saved.get(model, (None, {}))
    if known == structure:
        return links
    links, tracer = {name: [] for name in tensors}, Tracer()
    kinds = {name: Kind(getattr(value, "dtype", torch.float32), tuple(value.shape)) for name, value in tensors.items()}
    kinds = {name: kind for name, kind in kinds.items() if name not in (model._keys_to_ignore_on_save or ())}
    saved = {name: tracer.stand_in(name, kind) for name, kind in kinds.items()}
    names = {tensor: name for name, tensor in saved.items()}
    with _matching(model, "its checkpoint"):
        if loading := _loading():
            with tracer:
                saved = loading.revert_weight_conversion(_as_dense(model), saved)
        for name, made in saved.items():
            if made in names:  # it was only renamed
                links[names[made]].append(Conversion(name))
                continue
            for link in tracer.copies(made, "", 0, row_major(made.shape)):
                links[link.name].append(Conversion(name, tuple(made.shape), link._replace(name="")))
    if lost := [name for name, kind in kinds.items() if not links[name] and all(kind.shape)]:
        raise WeightsError(
            f"transformers saves nothing of {listed(map(repr, lost), 3)}, so the version would lack them. "
            "Pass model.state_dict(), or upgrade transformers."
        )
    _saved[model] = structure, links
    return links


@torch.inference_mode(False)
def loaded_shards(model: Any, tensors: Mapping[str, Any], schema: Schema) -> tuple[list[Shard], set[str]]:
    """The model's tensors as what `from_pretrained` would read into them; and the names that it would ignore."""
    rename, tracer = _renamer(model, tensors), Tracer()
    unexpected, missing = _ignored(model)
    found: dict[str, list[Shard]] = {}
    ignored: set[str] = set()
    groups: dict[str, Any] = {}
    for name in sorted(schema.index, key=_natural):
        target, converter, pattern = rename(name)
        if target not in tensors:
            if any(re.search(rule, spelling) for rule in unexpected for spelling in (name, target)):
                ignored.add(name)
        elif converter is None:
            found.setdefault(target, []).extend(shards_of(name, tensors[target]))
        else:
            if target not in groups:
                groups[target] = copy.deepcopy(converter)
            groups[target].add_tensor(target, name, pattern, tracer.stand_in(name, Kind.of(name, schema)))
    for first, group in groups.items():
        with _matching(model, repr(first)), tracer:
            results = group.convert(first, model=model, config=model.config)
        for target in results.keys() & tensors.keys():
            made = results[target][0] if isinstance(results[target], list) else results[target]
            found.setdefault(target, []).extend(made_of(target, tensors[target], made, tracer))
    for name in tensors.keys() - found.keys():  # tied to a tensor that was found, or else reported as missing
        found[name] = [] if any(re.search(rule, name) for rule in missing) else shards_of(name, tensors[name])
    return [shard for name in tensors for shard in found[name]], ignored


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


def made_of(target: str, value: Any, made: torch.Tensor, tracer: Tracer) -> list[Shard]:
    """What this rank holds of the tensor `value`, which `made` stands for, as shards of the tracer's tensors."""
    try:
        if made.shape == value.shape:
            return list(tracer.shards(made, boxes(target, value).held))
        sources = sorted({link.name for link in tracer.copies(made, "", 0, made.stride())}, key=_natural)
    except NotBoxesError as error:
        raise WeightsError(f"{target!r} is not made by moving published elements: {error}.") from None
    raise WeightsError(
        f"{target!r} is {tuple(value.shape)} here, but the published tensors that make it up ({listed(sources, 3)}) "
        f"give {tuple(made.shape)}. Check that trainer and generator load the same model."
    )


@contextmanager
def _matching(model: Any, what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise WeightsError(
            f"{type(model).__name__} cannot be matched to {what} by moving elements alone ({error}). If trainer and "
            "generator load the same model, pass model.state_dict() on both sides."
        ) from error


def _natural(name: str) -> list[tuple[int, str]]:
    """Sorts expert 10 after expert 9, which is the order in which they are stacked."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]
