"""Quantised rollouts: linear weights are quantised before the diff, so a generator patches what it serves.

A `Recipe` chooses the matrices and their formats. This file applies one to shards, with the same bits however the
matrices are cut: ranks that share a scale exchange their ranges, and ranks that share a packed word its elements.
"""

import json
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, cast

from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, WeightsError, one_of
from refit.pipeline.geometry.tensors import Captured, Shard, listed
from refit.pipeline.history.format import DIGESTS
from refit.pipeline.history.history import History
from refit.pipeline.memory.fused.trial import BACKENDS
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Context
from refit.stages.backends.weights.blocks import Blocks, Edge, Recipe
from refit.stages.backends.weights.documents import parse_json, with_config
from refit.stages.backends.weights.fp8 import SCALES, Fp8Kernels, Fp8Recipe, scales_in
from refit.stages.backends.weights.modules import HEAD
from refit.stages.backends.weights.schemes import like_checkpoint, of_preset
from refit.stages.backends.weights.sources import Patterns
from refit.stages.capture.default import Capture

log = logging.getLogger("refit")

_LINEAR = ("*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight", "*.experts.*_proj")
_NEVER = ".weights_proj.weight"  # of a sparse attention's indexer, which engines keep in 16 bits
_CONFIG, _BOUNDS = "config.json", "refit_bounds.json"
_BARE_CONFIG = "quantization_config.json"  # describes weights that come without a config.json
_PACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj")
_MIXTURE = re.compile(r"(.*)\.experts\.|(.*moe)\.")
# Engines join these into one matrix, which has one tensor-wide scale.
_JOINED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1", "kv_a_proj_with_mqa": "q_a_proj"}
_JOINED |= {"in_proj_z": "in_proj_qkv", "in_proj_a": "in_proj_b"}
_UNBOUND = ThreadPools(0, 1), 1 << 32, 1 << 27  # workers, host bytes and device bytes, outside a publisher
_SLACK = 64  # a bound that is this many times its weights' largest magnitude wastes their precision


@dataclass
class _Note:
    """What a rank tells the others."""

    edges: dict[str, list[Edge]] = field(default_factory=dict)  # of the shards that share blocks with others
    peaks: dict[str, float] = field(default_factory=dict)  # the largest magnitude under each tensor-wide scale
    plain: set[str] = field(default_factory=set)  # matrices that stay as they are
    unfit: set[str] = field(default_factory=set)  # those of them that were chosen, but do not fit the format
    brought: set[str] = field(default_factory=set)  # the calibrated tensors that the weights have themselves
    quantised: set[str] = field(default_factory=set)  # the matrices to quantise; a layer's experts count as one
    passed: bool = False  # whether any weight came quantised already


class Quantising(Capture):
    """What the quantising captures share, beside the usual settings of `Capture`. A subclass gives the recipe.

    Args:
        quantize: patterns of the matrices to quantise. `keep` exempts from this as well as from `dtype`.
        backend: what computes block-wise FP8: `auto`, `numba`, `torch` or `triton`. All give the same bits.
    """

    context: Context | None = None  # type: ignore[assignment]

    def __init__(self, *usual: Any, quantize: Iterable[str] = _LINEAR, backend: str = "auto", **named: Any) -> None:
        super().__init__(*usual, **named)
        self.quantize = Patterns("capture.quantize", quantize)
        self.backend = one_of("capture.backend", backend, BACKENDS)
        self._forget()

    def _new_recipe(self, earlier: Mapping[str, Any] | None) -> Recipe:
        """`earlier` is the history's `quantization_config`, or None if it has no version yet."""
        raise NotImplementedError

    def bind(self, context: Context) -> Self:
        bound = self.with_context(context)
        bound._forget()
        bound._group = context.group.channel("quantised")
        return bound

    def _forget(self) -> None:
        context, self._group = self.context, ALONE
        limits = (context.workers, context.memory_bytes, context.device_bytes // 2) if context else _UNBOUND
        self._kernels = Fp8Kernels(self.backend, *limits)
        self._recipe: Recipe | None = None
        self._bounds: dict[str, float] = {}  # the magnitude that each tensor-wide scale is made for
        self._warned = False
        self._reading: Generator[list[Shard] | None, None, None] | None = None

    def __call__(self, weights: object) -> Captured:
        ties: dict[str, str] = {}
        files: dict[str, bytes] = {}
        self._abandon()
        self._reading = buckets = self._buckets(weights, ties, files)
        if next(buckets) is None:
            return Captured(filter(None, buckets), ties, files, self.nonfinite)
        return Captured([list(chain.from_iterable(filter(None, buckets)))], ties, files, self.nonfinite)

    def close(self) -> None:
        self._abandon()
        self._kernels.release()

    def _abandon(self) -> None:
        if self._reading is not None:  # one that was left unfinished still owes the other ranks its answer
            self._reading.close()

    def _buckets(
        self, weights: object, ties: dict[str, str], files: dict[str, bytes]
    ) -> Generator[list[Shard] | None, None, None]:
        """First gives a list if all the buckets can be held at once, or else None."""
        note, plain, waiting = _Note(), list[Shard](), list[Blocks]()
        try:
            recipe = self._recipe = self._recipe or self._continue_history()
            source = super().__call__(weights)
            config, steady = _config_in(source.files), isinstance(source.buckets, list)
            tied = dict.fromkeys(source.ties.values(), cast(Sequence[str], [""]))  # with their tensors' suffixes
            if not steady:
                yield None
            for bucket in source.buckets:
                matrices = self._survey(bucket, recipe, config, note, plain)
                tied |= {matrix.name: matrix.format.suffixes for matrix in matrices if matrix.name in tied}
                if steady:
                    waiting += matrices
                    continue
                waiting += [matrix.parked() for matrix in matrices if not matrix.independent]
                yield plain
                yield from self._converted([matrix for matrix in matrices if matrix.independent], [], {})
                plain = []
            if steady:
                yield [] if self._kernels.holds(waiting) else None
        except BaseException as error:
            self._group.abstain(WeightsError(f"capture failed on rank {self._group.rank}: {error!r}"))
            raise
        notes = self._group.gather("capture", note)
        described = self._described(recipe, source, notes)
        is_step = self.context is None or weights is not self.context.seed  # all get the same bits from a seed
        bounds = _held_bounds(notes, self._bounds if is_step else {})
        yield plain
        yield from self._converted(waiting, notes, bounds, reuse=steady and is_step and bool(self.context))
        if self._group.rank == 0:
            lacking = recipe.calibrated.keys() - {name for other in notes for name in other.brought}
            yield [Shard(name, recipe.calibrated[name]) for name in sorted(lacking) if self._wanted([], name)]
        ties.update({alias + end: name + end for alias, name in source.ties.items() for end in tied[name]})
        files.update(described)
        if bounds:
            files[_BOUNDS] = json.dumps({"format": 1, "bounds": bounds}, sort_keys=True).encode()

    def _continue_history(self) -> Recipe:
        files = _newest_files(History(self.context.catalog, self.context.workers)) if self.context else None
        if files and _BOUNDS in files:
            stored = parse_json(files[_BOUNDS], _BOUNDS)
            if stored.get("format") != 1:
                raise FormatError(f"The history's {_BOUNDS} has format {stored.get('format')}, not 1. Upgrade Refit.")
            self._bounds = stored["bounds"]
        return self._new_recipe(None if files is None else _quantization_in(files))

    def _survey(
        self, bucket: Iterable[Shard], recipe: Recipe, config: Mapping[str, Any], note: _Note, plain: list[Shard]
    ) -> list[Blocks]:
        """The matrices to quantise. The other shards are added to `plain`, and what the ranks need to `note`."""
        matrices = []
        for shard in bucket:
            name, tensor = shard[:2]
            chosen = recipe.chooses(name, self.quantize[name]) and not self.keep[name] and not name.endswith(_NEVER)
            dense = tensor.ndim in (2, 3) and tensor.is_floating_point() and tensor.itemsize > 1
            dense &= 0 not in (shard.shape or tensor.shape)
            found = _matrices(shard, recipe, config) if chosen and dense else None
            if found is not None:
                matrices += found
                continue
            plain.append(shard)
            note.passed |= name.endswith(".weight_packed") or (chosen and tensor.itemsize == 1)
            if name in recipe.calibrated:
                note.brought.add(name)
            if dense:
                note.plain.add(name)
                if chosen:
                    note.unfit.add(name)
        for matrix in matrices:
            note.quantised.add("".join(matrix.name.partition(".experts")[:2]))
            if not matrix.whole:
                note.edges.setdefault(matrix.key, []).append(matrix.edge())
            if matrix.format.tensor_wide:
                joined = _joined(matrix.name)
                note.peaks[joined] = max(note.peaks.get(joined, 0), matrix.peak())
        return matrices

    def _converted(
        self, matrices: Sequence[Blocks], notes: Sequence[_Note], bounds: Mapping[str, float], reuse: bool = False
    ) -> Iterator[list[Shard]]:
        rest = yield from self._kernels.quantised(matrices, reuse)
        for matrix in rest:
            edges = [] if matrix.whole else [edge for note in notes for edge in note.edges.get(matrix.key, ())]
            yield matrix.quantised(edges, bounds[_joined(matrix.name)] if matrix.format.tensor_wide else None)
        if self.nonfinite != "allow" and (hidden := sorted({matrix.name for matrix in rest if not matrix.finite})):
            found = f"capture: these weights hold NaN or infinity, which their format hides: {listed(hidden, 3)}."
            if self.nonfinite == "refuse":
                raise WeightsError(f"{found} No version was made.")
            log.warning(found)

    def _described(self, recipe: Recipe, source: Captured, notes: Sequence[_Note]) -> Mapping[str, bytes]:
        """The files, with a config that says what is quantised, and how."""
        plain = {name for note in notes for name in note.plain}
        plain |= {alias for alias, name in source.ties.items() if name in plain}
        quantised, passed = {name for note in notes for name in note.quantised}, any(note.passed for note in notes)
        if _CONFIG in source.files and _config_in(source.files).get("tie_word_embeddings", True):
            plain |= {HEAD} - quantised - source.ties.keys()  # a checkpoint or an iterator leaves a tied head out
        modules = sorted(name.removesuffix(".weight") for name in plain if name.endswith(".weight"))
        packed = (name for name in plain if "_linear.weight" in name or not name.endswith(".weight"))
        mixtures = {f"{match[1] or match[2]}.experts" for name in packed if (match := _MIXTURE.match(name))}
        described, unfit = recipe.described(modules, sorted(mixtures)), {name for note in notes for name in note.unfit}
        if mixed := mixtures & quantised:
            raise WeightsError(
                f"capture would quantise only some of the matrices in {min(mixed)!r}, which no config can describe. "
                f"{recipe.needs} Or leave all those experts out with capture.keep."
            )
        if not (quantised or passed):
            cause = f"{min(unfit)!r} does not fit. {recipe.needs}" if unfit else f"no name matches {self.quantize}."
            raise WeightsError(f"capture found nothing to quantise: {cause}")
        if unfit and self._group.rank == 0 and not self._warned:
            self._warned = True
            log.warning("These weights are published unquantised: %s. %s", listed(sorted(unfit), 3), recipe.needs)
        if passed:
            _check_same_format(found := _quantization_in(source.files), described)
            if found and not quantised:
                return source.files
            if found and _weight_formats(found) != _weight_formats(described):
                raise WeightsError(
                    "capture: some of these weights are quantised already, with other bits or groups than the rest "
                    "would get. Publish them with capture=default, or give their checkpoint as capture.like."
                )
            if "scale_fmt" not in found:
                described.pop("scale_fmt", None)
        if _CONFIG in source.files:
            return with_config(source.files, quantization_config=described)
        return {**source.files, _BARE_CONFIG: json.dumps(described, indent=2).encode()}


class Fp8Capture(Quantising):
    """Sends `X.weight` as float8_e4m3fn with a float32 `X.weight_scale_inv`, one scale a block, as FP8 checkpoints do.

    Args:
        block: the rows and columns of a block.
        scales: `power_of_two` or `float`. By default a new history takes the first, and an existing one keeps its own.
    """

    def __init__(self, *usual: Any, block: Sequence[int] = (128, 128), scales: str | None = None, **named: Any) -> None:
        super().__init__(*usual, **named)
        if not isinstance(block, Sequence) or len(block) != 2 or not all(type(x) is int and x > 0 for x in block):
            raise ConfigError(f"capture.block is {block!r}; give the rows and columns of a block, such as [128,128].")
        self.block = (block[0], block[1])
        self.scales = None if scales is None else one_of("capture.scales", scales, SCALES)

    def _new_recipe(self, earlier: Mapping[str, Any] | None) -> Recipe:
        found = None if earlier is None else scales_in(earlier)
        if found and self.scales not in (None, found):
            raise ConfigError(
                f"capture.scales is {self.scales}, but this history began with {found}. "
                "Leave the setting out, or use another uri."
            )
        return Fp8Recipe.of(self.block, self.scales or found or "power_of_two")


class QuantizedCapture(Quantising):
    """Sends linear weights in a format of the compressed-tensors library, with the bits that the library gives.

    Args:
        scheme: one of the library's presets, such as `W4A16`.
        like: in place of `scheme`, a quantised checkpoint whose formats, choice of matrices and calibration to follow.
        group_size: with `scheme`, how many columns share a scale, if not as many as in the preset.
    """

    def __init__(
        self,
        *usual: Any,
        scheme: str | None = None,
        like: str | os.PathLike[str] | None = None,
        group_size: int | None = None,
        **named: Any,
    ) -> None:
        super().__init__(*usual, **named)
        if (scheme is None) == (like is None) or (like is not None and group_size is not None):
            raise ConfigError(
                "capture=quantized takes either capture.scheme, a preset such as W4A16 (with capture.group_size, if "
                "need be), or capture.like, a quantised checkpoint."
            )
        self.scheme, self.like, self.group_size = scheme, like, group_size
        self._preset = None if scheme is None else of_preset(scheme, group_size)

    def _new_recipe(self, earlier: Mapping[str, Any] | None) -> Recipe:
        return self._preset or like_checkpoint(self.like or "")


def _matrices(shard: Shard, recipe: Recipe, config: Mapping[str, Any]) -> list[Blocks] | None:
    """The matrices of which `shard` holds a part, or None if the recipe has no format for them."""
    name, tensor = shard[:2]
    shape, offset = shard.shape or tuple(tensor.shape), shard.offset or (0,) * tensor.ndim
    if tensor.ndim == 2:
        if (format := recipe.format_of(name, shape)) is None:
            return None
        return [Blocks(shard._replace(shape=shape, offset=offset), format)] if tensor.numel() else []
    # Engines load the experts of gpt-oss only in 16 bits, or in that model's own layout.
    if not (packed := _PACKED_EXPERTS.fullmatch(name)) or config.get("model_type") == "gpt_oss":
        return None
    experts = [
        (number, Shard(name, matrix, shape[1:], offset[1:], shard.dtype))
        for number, matrix in enumerate(tensor if tensor.numel() else (), offset[0])
    ]
    if recipe.keeps_experts_packed:
        format = recipe.format_of(name, shape[1:])
        return [Blocks(expert, format, (number, shape[0])) for number, expert in experts] if format else None
    parts, transposed = packed[2].split("_"), _is_transposed(name, shape, config)
    height, width = shape[:0:-1] if transposed else shape[1:]
    height //= len(parts)
    if (format := recipe.format_of(f"{packed[1]}.0.{parts[0]}_proj.weight", (height, width))) is None:
        return None
    matrices = []
    for number, expert in experts:
        matrix, (top, left) = (expert.tensor.t(), offset[:0:-1]) if transposed else (expert.tensor, offset[1:])
        for index, part in enumerate(parts):
            first = top - index * height
            if len(rows := matrix[max(-first, 0) : max(height - first, 0)]):
                box = (height, width), (max(first, 0), left), shard.dtype
                matrices.append(Blocks(Shard(f"{packed[1]}.{number}.{part}_proj.weight", rows, *box), format))
    return matrices


def _is_transposed(name: str, shape: Sequence[int], config: Mapping[str, Any]) -> bool:
    """Whether packed experts are stored as inputs by outputs, unlike a linear layer."""
    hidden = config.get("text_config", config).get("hidden_size")
    if hidden not in shape[1:]:
        raise WeightsError(
            f"{name!r} holds packed experts, and only a config's hidden_size tells their inputs from their outputs. "
            "Give the model's config with capture.files."
        )
    if shape[1] == shape[2]:
        return str(config.get("model_type")).startswith(("qwen3_vl_moe", "llama4"))
    return (shape[2] if name.endswith("down_proj") else shape[1]) == hidden


def _joined(name: str) -> str:
    """The module that stands for all that share a tensor-wide scale with the weight `name`."""
    parent, dot, module = name.removesuffix(".weight").rpartition(".")
    return parent + dot + _JOINED.get(module, module)


def _held_bounds(notes: Sequence[_Note], held: dict[str, float]) -> dict[str, float]:
    """Update `held`. A bound stays while the weights fit, and is doubled until they do, which changes no mantissa."""
    peaks: dict[str, float] = {}
    for joined, peak in (item for note in notes for item in note.peaks.items()):
        peaks[joined] = max(peaks.get(joined, 0), peak)
    for joined, peak in peaks.items():
        if not 0 < held.get(joined, 0) < peak * _SLACK:
            held[joined] = peak
        while held[joined] < peak:
            held[joined] *= 2
    return held


def _check_same_format(found: Mapping[str, Any], described: Mapping[str, Any]) -> None:
    """Weights that come quantised are passed on, so their config, if they have one, must agree with the recipe's."""
    for key in ("quant_method", "format", "weight_block_size") if found else ():
        if found.get(key) != described.get(key):
            raise WeightsError(
                f"capture: these weights are quantised already, with {key}={found.get(key)} and not "
                f"{described.get(key)}. Publish them with capture=default, or give unquantised ones."
            )


def _weight_formats(config: Mapping[str, Any]) -> set[tuple[Any, ...]]:
    formats = filter(None, (group.get("weights") for group in config.get("config_groups", {}).values()))
    return {tuple(map(each.get, ("num_bits", "strategy", "group_size", "symmetric"))) for each in formats}


def _newest_files(history: History) -> dict[str, bytes] | None:
    """What the newest version that can be read says of its quantisation; None if there is no such version."""
    with suppress(IntegrityError):
        for entry in history.entries():
            with suppress(MissingError, IntegrityError):
                if (manifest := history.manifest(entry)).encoding == DIGESTS:  # an audit stores no files
                    return None
                stored = manifest.files
                return {name: history.read(stored[name]) for name in (_CONFIG, _BARE_CONFIG, _BOUNDS) if name in stored}
    return None


def _config_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return parse_json(files.get(_CONFIG, b"{}"), _CONFIG)


def _quantization_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return _config_in(files).get("quantization_config") or parse_json(files.get(_BARE_CONFIG, b"{}"), _BARE_CONFIG)
