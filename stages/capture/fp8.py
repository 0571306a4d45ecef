"""FP8 rollouts: linear weights are quantised block-wise before the diff, so a generator patches what it serves."""

import copy
import json
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, WeightsError, one_of
from refit.pipeline.geometry.tensors import Captured, Shard
from refit.pipeline.history.history import History
from refit.pipeline.runtime.group import ALONE
from refit.stages.backends.weights.documents import parse_json, with_config
from refit.stages.backends.weights.fp8 import Blocks, float_scales, power_of_two_scales
from refit.stages.backends.weights.sources import Patterns
from refit.stages.capture.default import Capture

if TYPE_CHECKING:
    from refit.pipeline.stage import Context

_LINEAR = ("*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight")
_SCALES = {"power_of_two": power_of_two_scales, "float": float_scales}
_ALONE_CONFIG = "quantization_config.json"  # describes weights that come without a config.json


@dataclass
class _Note:
    """What a rank tells the others."""

    # For each shard that shares blocks with another: its first block, and its own maxima.
    edges: dict[str, list[tuple[tuple[int, ...], np.ndarray]]] = field(default_factory=dict)
    plain: set[str] = field(default_factory=set)  # matrices that stay as they are
    matched: bool = False
    passed: bool = False  # whether any weight came quantised already


class Fp8Capture(Capture):
    """Sends `X.weight` as float8_e4m3fn with a float32 `X.weight_scale_inv`, one scale a block, as FP8 checkpoints do.

    The result does not depend on the sharding: where a block lies on several ranks they exchange its maximum.

    Args:
        block: the rows and columns of a block.
        quantize: patterns of the matrices to quantise. `keep` exempts from this as well as from `dtype`.
        scales: `power_of_two` or `float`. By default a new history takes the first, and an existing one keeps its own.
    """

    def __init__(
        self,
        dtype: str | torch.dtype | None = None,
        keep: str | Iterable[str] = (),
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        files: str | os.PathLike[str] | None = None,
        block: Sequence[int] = (128, 128),
        quantize: str | Iterable[str] = _LINEAR,
        nonfinite: str = "warn",
        scales: str | None = None,
    ) -> None:
        super().__init__(dtype, keep, include, exclude, files, nonfinite=nonfinite)
        if not isinstance(block, Sequence) or len(block) != 2 or not all(type(x) is int and x > 0 for x in block):
            raise ConfigError(f"capture.block is {block!r}; give the rows and columns of a block, such as [128,128].")
        self.block = (block[0], block[1])
        self.quantize = Patterns("capture.quantize", quantize)
        self.scales = None if scales is None else one_of("capture.scales", scales, tuple(_SCALES))
        self._history: History | None = None  # until it has been asked for its scales
        self._group = ALONE
        self._reading: Generator[list[Shard], None, None] | None = None

    def bind(self, context: "Context") -> Self:
        bound = copy.copy(self)
        bound._group, bound._reading = context.group.channel("fp8"), None
        bound._history = History(context.catalog, context.workers)
        return bound

    def __call__(self, weights: object) -> Captured:
        ties: dict[str, str] = {}
        files: dict[str, bytes] = {}
        self.close()
        buckets = self._buckets(weights, ties, files)
        self._reading = buckets if self._group.size > 1 else None
        return Captured(buckets, ties, files, self.nonfinite)

    def close(self) -> None:
        if self._reading is not None:  # one that was left unfinished still owes the other ranks its answer
            self._reading.close()

    def _buckets(
        self, weights: object, ties: dict[str, str], files: dict[str, bytes]
    ) -> Generator[list[Shard], None, None]:
        note, waiting = _Note(), list[Shard]()
        try:
            self._settle_scales()
            source = super().__call__(weights)
            for shard in (shard for bucket in source.buckets for shard in bucket):
                shares_blocks = self._survey(shard, note)
                if isinstance(source.buckets, list):
                    waiting.append(shard)
                elif shares_blocks:
                    waiting.append(shard._replace(tensor=shard.tensor.clone()))
                else:
                    yield self._converted(shard, [])
        except BaseException as error:
            self._group.abstain(WeightsError(f"capture failed on rank {self._group.rank}: {error!r}"))
            raise
        note.plain |= {alias for alias, name in source.ties.items() if name in note.plain}
        notes = self._group.gather("capture=fp8", note)
        if not any(other.matched for other in notes):
            raise WeightsError(f"capture=fp8 found nothing to quantise: no name matches {self.quantize}.")
        for shard in waiting:
            yield self._converted(shard, notes)
        ties.update(source.ties)
        ties.update({f"{a}_scale_inv": f"{b}_scale_inv" for a, b in source.ties.items() if self._matches(b)})
        files.update(self._described(source.files, notes))

    def _settle_scales(self) -> None:
        found = None if self._history is None else _scales_in(self._history)
        if self._history and found and self.scales not in (None, found):
            raise ConfigError(
                f"capture.scales is {self.scales}, but the history in {self._history.uri} began with {found}. "
                "Leave the setting out, or use another uri."
            )
        self.scales, self._history = self.scales or found or "power_of_two", None

    def _matches(self, name: str) -> bool:
        return self.quantize[name] and not self.keep[name]

    def _survey(self, shard: Shard, note: _Note) -> bool:
        """Add the shard to the note, and return whether it needs the other shards' maxima."""
        note.matched |= self._matches(shard.name)
        note.passed |= self._matches(shard.name) and shard.tensor.element_size() == 1
        if not _is_matrix(shard.tensor):
            return False
        if not self._matches(shard.name):
            note.plain.add(shard.name)
            return False
        blocks = Blocks(shard, self.block)
        if not blocks.whole:
            note.edges.setdefault(shard.name, []).append((blocks.first, blocks.maxima().cpu().numpy()))
        return not blocks.whole

    def _converted(self, shard: Shard, notes: Sequence[_Note]) -> list[Shard]:
        if not (self._matches(shard.name) and _is_matrix(shard.tensor)):
            return [shard]
        blocks = Blocks(shard, self.block)
        edges = (edge for note in notes for edge in note.edges.get(shard.name, ()))
        return blocks.quantised(_SCALES[str(self.scales)](blocks.maxima() if blocks.whole else blocks.combined(edges)))

    def _described(self, files: Mapping[str, bytes], notes: Sequence[_Note]) -> Mapping[str, bytes]:
        plain = {name for note in notes for name in note.plain}
        modules = sorted(name.removesuffix(".weight") for name in plain if name.endswith(".weight"))
        method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        details: dict[str, object] = {"weight_block_size": list(self.block), "modules_to_not_convert": modules}
        if any(note.passed for note in notes):
            details |= {key: value for key, value in _quantization_config(files).items() if key == "scale_fmt"}
        elif self.scales == "power_of_two":
            details["scale_fmt"] = "ue8m0"
        if "config.json" in files or "scale_fmt" not in details:
            return with_config(files, quantization_config=method | details)
        return {**files, _ALONE_CONFIG: json.dumps(method | details, indent=2).encode()}


def _quantization_config(files: Mapping[str, bytes]) -> dict[str, Any]:
    if "config.json" in files:
        return parse_json(files["config.json"], "config.json").get("quantization_config") or {}
    return parse_json(files.get(_ALONE_CONFIG, b"{}"), _ALONE_CONFIG)


def _scales_in(history: History) -> str | None:
    """The kind of scales in the newest version that can be read, if there is one."""
    with suppress(IntegrityError):
        for entry in history.entries():
            with suppress(MissingError, IntegrityError):
                stored = history.manifest(entry).files
                files = {name: history.read(stored[name]) for name in ("config.json", _ALONE_CONFIG) if name in stored}
                return "power_of_two" if _quantization_config(files).get("scale_fmt") == "ue8m0" else "float"
    return None


def _is_matrix(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
