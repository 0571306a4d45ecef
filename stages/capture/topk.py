"""A lossy experiment: send only the largest changes, and carry the rest over to later steps.

Everything after the capture is exact, and generators prove that they hold what was captured. So a method that loses
information belongs here, where it decides what "the trainer's weights" are. Copy this file to try another.
"""

import math
from dataclasses import replace
from typing import Any, Self

import torch

from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.tensors import Captured, Shard
from refit.pipeline.stage import Context, Stage

_SELECTABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class TopKCapture(Stage):
    """Top-k with error feedback, around the capture stage `inner`. It keeps one more copy of this rank's weights.

    The first step is exact. After it, the `share` of each shard's elements that are furthest from what was last sent
    are brought up to date. The others keep their error, which grows until they are among the furthest.
    """

    def __init__(self, inner: Any, share: float = 0.01) -> None:
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise ConfigError(f"capture.share is {share!r}; it must be above 0, and at most 1.")
        self.inner, self.share = inner, share
        self._sent: dict[tuple[object, ...], torch.Tensor] = {}

    def bind(self, context: Context) -> Self:
        bound = self.with_context(context)
        bound.inner, bound._sent = self.inner.bind(context), {}
        return bound

    def __call__(self, weights: Any) -> Captured:
        captured = self.inner(weights)
        return replace(captured, buckets=[[self._thinned(shard) for bucket in captured.buckets for shard in bucket]])

    @torch.inference_mode(False)  # a later step writes to the copy, whatever mode its caller is in
    def _thinned(self, shard: Shard) -> Shard:
        new = shard.tensor.detach().to(shard.dtype or shard.tensor.dtype)
        key = shard.name, tuple(shard.offset or ()), new.shape, new.dtype
        if key in self._sent and new.dtype in _SELECTABLE:
            sent, flat = self._sent[key].view(-1), new.reshape(-1)
            furthest = (flat.float() - sent.float()).abs().topk(math.ceil(self.share * len(flat)), sorted=False).indices
            sent[furthest] = flat[furthest]
        else:
            self._sent[key] = new.clone(memory_format=torch.contiguous_format)
        return shard._replace(tensor=self._sent[key], dtype=None)

    def close(self) -> None:
        self._sent = {}
        self.inner.close()
