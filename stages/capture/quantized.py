"""Quantised rollouts: linear weights are quantised before the diff, so a generator patches what it serves.

A `Recipe` chooses the matrices and their formats. This file applies one to shards, with the same bits however the
matrices are cut: ranks that share a scale exchange their ranges, and ranks that share a packed word its elements.
"""

import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, cast

from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, WeightsError, log, one_of
from refit.pipeline.geometry.tensors import Captured, Shard, listed
from refit.pipeline.history.format import DIGESTS
from refit.pipeline.history.history import History
from refit.pipeline.memory.fused.trial import BACKENDS
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Context
from refit.stages.backends.weights.blocks import Blocks, Edge, Quantiser
from refit.stages.backends.weights.documents import CONFIG, config_in, parse_json, with_config
from refit.stages.backends.weights.fp8 import SCALES
from refit.stages.backends.weights.modules import HEAD
from refit.stages.backends.weights.recipes import Recipe, as_one, like_checkpoint, of_blocks, of_preset, scales_in
from refit.stages.backends.weights.sources import Patterns
from refit.stages.capture.default import Capture

_LINEAR = ("*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight", "*.experts.*_proj")
_NEVER = ".weights_proj.weight"  # of a sparse attention's indexer, which engines keep in 16 bits
_BOUNDS = "refit_bounds.json"
_BARE_CONFIG = "quantization_config.json"  # describes weights that come without a config.json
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

    def add(self, other: "_Note") -> None:
        for key, edges in other.edges.items():
            self.edges.setdefault(key, []).extend(edges)
        for joined, peak in other.peaks.items():
            self.peaks[joined] = max(self.peaks.get(joined, 0), peak)
        for union in ("plain", "unfit", "brought", "quantised", "passed"):
            vars(self)[union] |= vars(other)[union]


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
        """`earlier` is the history's `quantization_config`, or None unless its newest version is in block-wise FP8."""
        raise NotImplementedError

    def bind(self, context: Context) -> Self:
        bound = self.with_context(context)
        bound._forget()
        bound._group = context.group.channel("quantised")
        return bound

    def _forget(self) -> None:
        context, self._group = self.context, ALONE
        limits = (context.workers, context.memory_bytes, context.device_bytes // 2) if context else _UNBOUND
        self._quantiser = Quantiser(self.backend, *limits)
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
        self._quantiser.release()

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
            config, steady = config_in(source.files), isinstance(source.buckets, list)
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
                yield from self._converted([matrix for matrix in matrices if matrix.independent], reuse=False)
                plain = []
            if steady:
                yield [] if self._quantiser.holds(waiting) else None
        except BaseException as error:
            self._group.abstain(WeightsError(f"capture failed on rank {self._group.rank}: {error!r}"))
            raise
        told = _Note()
        for other in self._group.gather("capture", note):
            told.add(other)
        described = self._described(recipe, source, told)
        is_step = self.context is None or weights is not self.context.seed  # all get the same bits from a seed
        bounds = _held_bounds(told.peaks, self._bounds if is_step else {})
        for matrix in waiting:
            matrix.edges = () if matrix.whole else told.edges[matrix.key]
            matrix.bound = bounds[_joined(matrix.name)] if matrix.format.tensor_wide else None
        yield plain
        yield from self._converted(waiting, reuse=steady and is_step and bool(self.context))
        if self._group.rank == 0:
            lacking = recipe.calibrated.keys() - told.brought
            yield [Shard(name, recipe.calibrated[name]) for name in sorted(lacking) if self._wanted([], name)]
        ties.update({alias + end: name + end for alias, name in source.ties.items() for end in tied[name]})
        files.update(described)
        if bounds:
            files[_BOUNDS] = json.dumps({"format": 1, "bounds": bounds}, sort_keys=True).encode()

    def _continue_history(self) -> Recipe:
        files, is_fp8 = _newest(History(self.context.catalog, self.context.workers)) if self.context else ({}, False)
        if _BOUNDS in files:
            stored = parse_json(files[_BOUNDS], _BOUNDS)
            if stored.get("format") != 1:
                raise FormatError(f"The history's {_BOUNDS} has format {stored.get('format')}, not 1. Upgrade Refit.")
            self._bounds = stored["bounds"]
        return self._new_recipe(_quantization_in(files) if is_fp8 else None)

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
            found = recipe.matrices(shard, config) if chosen and dense else None
            if found is not None:
                matrices += found
                continue
            plain.append(shard)
            note.passed |= name.endswith((".weight_packed", "_proj_blocks")) or (chosen and tensor.itemsize == 1)
            if name in recipe.calibrated:
                note.brought.add(name)
            if dense and not name.endswith("_bias"):  # the biases of packed experts form a matrix too
                note.plain.add(name)
                if chosen:
                    note.unfit.add(name)
        for matrix in matrices:
            note.quantised.add(as_one(matrix.name))
            if not matrix.whole:
                note.edges.setdefault(matrix.key, []).append(matrix.edge())
            if matrix.format.tensor_wide:
                joined = _joined(matrix.name)
                note.peaks[joined] = max(note.peaks.get(joined, 0), matrix.peak())
        return matrices

    def _converted(self, matrices: Sequence[Blocks], reuse: bool) -> Iterator[list[Shard]]:
        yield from self._quantiser(matrices, reuse)
        if self.nonfinite != "allow" and (hidden := sorted({matrix.name for matrix in matrices if not matrix.finite})):
            found = f"capture: these weights hold NaN or infinity, which their format hides: {listed(hidden, 3)}."
            if self.nonfinite == "refuse":
                raise WeightsError(f"{found} No version was made.")
            log.warning(found)

    def _described(self, recipe: Recipe, source: Captured, told: _Note) -> Mapping[str, bytes]:
        """The files, with a config that says what is quantised, and how."""
        plain = told.plain | {alias for alias, name in source.ties.items() if name in told.plain}
        quantised, unfit = told.quantised, told.unfit
        if CONFIG in source.files and config_in(source.files).get("tie_word_embeddings", True):
            plain |= {HEAD} - quantised - source.ties.keys()  # a checkpoint or an iterator leaves a tied head out
        modules = sorted(name.removesuffix(".weight") for name in plain if name.endswith(".weight"))
        packed = (name for name in plain if "_linear.weight" in name or not name.endswith(".weight"))
        mixtures = {f"{match[1] or match[2]}.experts" for name in packed if (match := _MIXTURE.match(name))}
        described = recipe.described(modules, sorted(mixtures))
        if mixed := mixtures & quantised:
            raise WeightsError(
                f"capture would quantise only some of the matrices in {min(mixed)!r}, which no config can describe. "
                f"{recipe.needs} Or leave all those experts out with capture.keep."
            )
        if not (quantised or told.passed):
            cause = f"{min(unfit)!r} does not fit. {recipe.needs}" if unfit else f"no name matches {self.quantize}."
            raise WeightsError(f"capture found nothing to quantise: {cause}")
        if unfit and self._group.rank == 0 and not self._warned:
            self._warned = True
            log.warning("These weights are published unquantised: %s. %s", listed(sorted(unfit), 3), recipe.needs)
        if told.passed:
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
        if CONFIG in source.files:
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
        return of_blocks(self.block, self.scales or found or "power_of_two")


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


def _joined(name: str) -> str:
    """The module that stands for all that share a tensor-wide scale with the weight `name`."""
    parent, dot, module = name.removesuffix(".weight").rpartition(".")
    return parent + dot + _JOINED.get(module, module)


def _held_bounds(peaks: Mapping[str, float], held: dict[str, float]) -> dict[str, float]:
    """Update `held`. A bound stays while the weights fit, and is doubled until they do, which changes no mantissa."""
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


def _newest(history: History) -> tuple[dict[str, bytes], bool]:
    """What the newest version that can be read says of its quantisation, and whether it has block-wise FP8 scales."""
    with suppress(IntegrityError):
        for entry in history.entries():
            with suppress(MissingError, IntegrityError):
                version = history.version(entry)
                if version.manifest.encoding == DIGESTS:  # an audit stores no files
                    break
                stored = version.manifest.files
                files = {name: history.read(stored[name]) for name in (CONFIG, _BARE_CONFIG, _BOUNDS) if name in stored}
                return files, any(name.endswith("_scale_inv") for name in version.layout.schema.names)
    return {}, False


def _quantization_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return config_in(files).get("quantization_config") or parse_json(files.get(_BARE_CONFIG, b"{}"), _BARE_CONFIG)
