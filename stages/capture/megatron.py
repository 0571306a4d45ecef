"""A Megatron-Core model under checkpoint names, whatever its tensor, pipeline and expert parallelism."""

from typing import Any, Self

import torch

from refit.pipeline.errors import whole_number
from refit.pipeline.stage import Context
from refit.stages.backends.weights.documents import config_in
from refit.stages.backends.weights.megatron import finish_gathers, megatron_shards
from refit.stages.backends.weights.sources import Wanted, Weights
from refit.stages.capture.default import Capture
from refit.stages.capture.quantized import Fp8Capture, QuantizedCapture


class MegatronCapture(Capture):
    """Takes a `GPTModel`, or the list of this rank's pipeline chunks. Anything else, such as a seed, is read as usual.

    Args:
        vocab_size: the vocabulary without Megatron's padding. By default it comes from the config in `files`.
    """

    def __init__(self, *usual: Any, vocab_size: int | None = None, **named: Any) -> None:
        super().__init__(*usual, **named)
        self.vocab_size = None if vocab_size is None else whole_number("capture.vocab_size", vocab_size)

    def bind(self, context: Context) -> Self:
        return self.with_context(context)

    def _read(self, weights: object, wanted: Wanted) -> Weights:
        chunks: Any = weights if isinstance(weights, list | tuple) else [weights]
        if not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
            return super()._read(weights, wanted)
        config, context, shards = config_in(self._given), vars(self).get("context"), []
        vocab_size = self.vocab_size or config.get("text_config", config).get("vocab_size")
        for chunk in chunks:
            finish_gathers(chunk, context and context.group.size)
            shards += megatron_shards(chunk, config.get("model_type"), vocab_size, self.exclude.__getitem__)
        return Weights([shard for shard in shards if wanted(shard.name)] if wanted else shards)


class MegatronFp8Capture(Fp8Capture, MegatronCapture):
    """Maps a Megatron-Core model to checkpoint names, then quantises it. It takes the settings of both captures."""


class MegatronQuantizedCapture(QuantizedCapture, MegatronCapture):
    """The same, for the formats of `QuantizedCapture`."""
