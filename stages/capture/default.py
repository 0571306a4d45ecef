"""The capture stage's default: weights as they are, with an optional selection and cast."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from heapq import merge
from operator import itemgetter

import torch

from refit.pipeline.errors import ConfigError, WeightsError, one_of
from refit.pipeline.geometry.tensors import Captured, Shard
from refit.pipeline.stage import Stage
from refit.stages.backends.weights.checkpoints import locate
from refit.stages.backends.weights.documents import CONFIG, read_documents, with_config
from refit.stages.backends.weights.modules import find_ties
from refit.stages.backends.weights.sources import Patterns, Wanted, Weights, read

_FLOATS = {
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.float64: ("float64", "fp64", "f64", "double"),
}
# A cast would spoil the scales of quantised weights, and the bias that chooses among experts.
_EXACT = ("weight_scale", "_scale_inv", "input_scale", "_global_scale", "e_score_correction_bias", "expert_bias")


class Capture(Stage):
    """Finds this rank's tensors and their checkpoint names, without copying them.

    Args:
        dtype: cast floating-point tensors of 16 bits or more to this before the diff.
        keep: patterns of names that `dtype` leaves exact.
        include: patterns of the names to publish; all, if there is none.
        exclude: patterns of names to leave out.
        files: a folder or hub id whose config and tokenizer travel, where the weights bring none or other ones.
        nonfinite: `warn`, `refuse` or `allow`, for elements that have become NaN or infinite.
    """

    def __init__(
        self,
        dtype: str | torch.dtype | None = None,
        keep: str | Iterable[str] = (),
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        files: str | os.PathLike[str] | None = None,
        nonfinite: str = "refuse",
    ) -> None:
        self.dtype = None if dtype is None else _float(dtype)
        self.keep = Patterns("capture.keep", keep)
        self.include = Patterns("capture.include", include)
        self.exclude = Patterns("capture.exclude", exclude)
        self.files = files
        self.nonfinite = one_of("capture.nonfinite", nonfinite, ("warn", "refuse", "allow"))
        self._documents: tuple[object, Mapping[str, bytes]] = (None, {})

    def __call__(self, weights: object) -> Captured:
        left_out: list[str] = []
        source = self._read(weights, partial(self._wanted, left_out) if self.include or self.exclude else None)
        cast = partial(self._cast, source.exact(self.dtype) if self.dtype else ())
        shards = cast(source.shards)
        if left_out and not shards and source.later is None and not _distributed():
            raise WeightsError(
                f"capture.include={self.include} and capture.exclude={self.exclude} leave no tensor. A pattern must "
                f"match a whole name, such as {left_out[0]!r}; `*` stands for any part."
            )
        ties = {} if source.aliases is None else find_ties(shards, source.aliases)
        if ties:
            shards = [shard for shard in shards if shard[0] not in ties]
        files = self._files(source.files)
        if source.later is None:
            return Captured([shards], ties, files, self.nonfinite)
        # `later` makes its tensors as it is read, so all go out as an iterator. The core copies each bucket of an
        # iterator whole, so the tensors that already exist get a bucket each.
        buckets: Iterable[list[Shard]] = filter(None, map(cast, source.later))
        if shards:  # chunks are packed in the order of names, so in that order few are being filled at once
            buckets = merge(([shard] for shard in sorted(shards, key=itemgetter(0))), buckets, key=lambda b: b[0].name)
        return Captured(buckets, ties, files, self.nonfinite)

    def _read(self, weights: object, wanted: Wanted) -> Weights:
        return read(weights, wanted)

    def _wanted(self, left_out: list[str], name: str) -> bool:
        if self.exclude[name] or (self.include and not self.include[name]):
            left_out.append(name)
            return False
        return True

    def _cast(self, exact: Collection[str], shards: list[Shard]) -> list[Shard]:
        """Only marks the shards. The core casts them a chunk at a time."""
        keep, dtype = self.keep, self.dtype
        if dtype is None:
            return shards
        others = _FLOATS.keys() - {dtype}
        return [
            Shard(name, tensor, shape, offset, dtype)
            if asked is None and tensor.dtype in others and not (keep[name] or name in exact or name.endswith(_EXACT))
            else shard
            for shard in shards
            for name, tensor, shape, offset, asked, _ in (shard,)
        ]

    def _files(self, brought: Mapping[str, bytes]) -> Mapping[str, bytes]:
        known, files = self._documents
        if known == brought:
            return files
        # The weights' own config describes them best; the tokenizer is the user's to choose.
        files = {**brought, **self._given, **{name: brought[name] for name in (CONFIG,) if name in brought}}
        files = with_config(files, dtype=_FLOATS[self.dtype][0]) if self.dtype else files
        self._documents = brought, files
        return files

    @cached_property
    def _given(self) -> Mapping[str, bytes]:
        if self.files is None:
            return {}
        folder = locate(self.files, weights=False)
        if folder.is_dir() and (files := read_documents(folder)):
            return files
        raise ConfigError(f"capture.files is {str(folder)!r}, which is not a folder with a config.json or a tokenizer.")


def _float(given: object) -> torch.dtype:
    spelled = str(given).lower().removeprefix("torch.")
    for dtype, names in _FLOATS.items():
        if spelled in names:
            return dtype
    legal = ", ".join(names[0] for names in _FLOATS.values())
    raise ConfigError(f"capture.dtype is {given!r}; it can be {legal} or null. For FP8 with scales use capture=fp8.")


def _distributed() -> bool:
    """Among several ranks, one may well hold none of the tensors selected."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()
