"""A Megatron-Core GPT model as views under checkpoint names, whatever its tensor, pipeline and expert parallelism."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from refit.pipeline.errors import WeightsError, whole_number
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.stage import Context
from refit.stages.backends.weights.boxes import plain
from refit.stages.backends.weights.documents import config_in
from refit.stages.backends.weights.modules import HEAD, Walk
from refit.stages.backends.weights.sources import Wanted, Weights
from refit.stages.capture.default import Capture
from refit.stages.capture.quantized import Fp8Capture, QuantizedCapture

EMBEDDING = "model.embed_tokens.weight"

# Whole on every rank of a tensor-parallel group. Transformer Engine keeps a norm inside the layer that follows it.
_WHOLE = {
    "input_layernorm.": "input_layernorm.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "post_self_attn_layernorm.": "post_self_attn_layernorm.",
    "post_mlp_layernorm.": "post_mlp_layernorm.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.router.": "mlp.gate.",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
# Multi-latent attention. Its norms are whole; its projections are cut by rows, or are whole on every rank.
_LATENT_NORMS = {
    "self_attention.q_layernorm.": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attn.q_a_layernorm.",
    "self_attention.kv_layernorm.": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attn.kv_a_layernorm.",
}
_LATENT_PROJECTIONS: dict[str, tuple[str, Callable[[Any], int]]] = {  # the checkpoint's name, and the rows in all
    "linear_q_proj": ("q_proj", lambda c: c.num_attention_heads * (c.qk_head_dim + c.qk_pos_emb_head_dim)),
    "linear_q_down_proj": ("q_a_proj", lambda c: c.q_lora_rank),
    "linear_q_up_proj": ("q_b_proj", lambda c: c.num_attention_heads * (c.qk_head_dim + c.qk_pos_emb_head_dim)),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa", lambda c: c.kv_lora_rank + c.qk_pos_emb_head_dim),
    "linear_kv_up_proj": ("kv_b_proj", lambda c: c.num_attention_heads * (c.qk_head_dim + c.v_head_dim)),
}
# By model_type: the architectures that rotate neighbouring pairs and join gate and up, and those whose norms add 1.
_GLM = ("glm", "glm4")
_ZERO_CENTRED = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_RENAMED = {
    "mixtral": {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."},
    "qwen3_5": {"model.": "model.language_model."},
    "qwen3_5_moe": {"model.": "model.language_model."},
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_MLP = re.compile(
    r"mlp\.(?P<kind>experts\.|shared_experts\.)?(local_experts\.(?P<listed>\d+)\.)?"
    r"linear_fc(?P<fc>[12])\.(?P<leaf>weight|bias)(?P<grouped>\d+)?"
)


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
            _finish_gathers(chunk, context and context.group.size)
            shards += _chunk_shards(chunk, config.get("model_type"), vocab_size, self.exclude.__getitem__)
        return Weights([shard for shard in shards if wanted(shard.name)] if wanted else shards)


class MegatronFp8Capture(Fp8Capture, MegatronCapture):
    """Maps a Megatron-Core model to checkpoint names, then quantises it. It takes the settings of both captures."""


class MegatronQuantizedCapture(QuantizedCapture, MegatronCapture):
    """The same, for the formats of `QuantizedCapture`."""


def _chunk_shards(
    chunk: torch.nn.Module, kind: str | None, vocab_size: int | None, skip: Callable[[str], bool]
) -> list[Shard]:
    """This rank's shards of one pipeline chunk, for the `model_type` `kind`.

    `skip` is asked about each Megatron name that cannot be mapped.
    """
    walk = Walk(chunk)
    model: Any = walk.root
    if not all(hasattr(model, part) for part in ("decoder", "pg_collection", "share_embeddings_and_output_weights")):
        raise WeightsError(f"capture=megatron needs a megatron.core GPTModel, but got a {type(model).__name__}.")
    if walk.adapted:
        raise WeightsError(
            f"capture=megatron cannot merge PEFT adapters, and {next(iter(walk.adapted)).rstrip('.')!r} has some. "
            "Merge them before publishing, or publish refit.Shard views."
        )
    _check_architecture(model.config, kind)
    shards: list[Shard] = []
    for name, value in walk.tensors.items():
        try:
            if (found := _mapped(model, name, plain(name, value), vocab_size or model.vocab_size)) is None:
                raise WeightsError(
                    f"capture=megatron knows no checkpoint name for {name!r}. If generators do not need it, add it to "
                    "capture.exclude; otherwise publish refit.Shard views."
                )
            shards += found
        except WeightsError:
            if not skip(name):
                raise
    if model.share_embeddings_and_output_weights:  # the last pipeline stage only has a copy of the first one's
        shards = [shard for shard in shards if shard.name != HEAD]
        shards += [shard._replace(name=HEAD) for shard in shards if shard.name == EMBEDDING]
    return [_as_loaded(shard, kind, model.config) for shard in shards]


def _check_architecture(config: Any, kind: str | None) -> None:
    """Settings that change what the same tensors mean must agree with the architecture that loads them."""
    if config.layernorm_zero_centered_gamma and kind not in _ZERO_CENTRED:
        setting, kinds = "layernorm_zero_centered_gamma=True", ", ".join(_ZERO_CENTRED)
    elif config.rotary_interleaved != (kind in _GLM):
        setting, kinds = f"rotary_interleaved={config.rotary_interleaved}", ", ".join(_GLM)
    else:
        return
    raise WeightsError(
        f"This Megatron model has {setting}, which does not fit the model_type {kind} in capture.files. That setting "
        f"is true for {kinds}. Give the model's own config, or publish refit.Shard views."
    )


def _as_loaded(shard: Shard, kind: str | None, config: Any) -> Shard:
    """From Llama's names and conventions to those of `kind`."""
    name = shard.name
    if kind in _ZERO_CENTRED and name.endswith("norm.weight") and not config.layernorm_zero_centered_gamma:
        shard = shard._replace(tensor=shard.tensor - 1)
    if kind in _GLM and (part := re.search(r"\.(gate|up)_proj\.", name)) and shard.shape and shard.offset:
        (rows, *rest), (first, *others) = shard.shape, shard.offset
        shard = shard._replace(shape=(2 * rows, *rest), offset=(first + rows * (part[1] == "up"), *others))
        name = name.replace(part[0], ".gate_up_proj.")
    for usual, other in _RENAMED.get(kind or "", {}).items():
        name = name.replace(usual, other)
    return shard._replace(name=name)


def _finish_gathers(chunk: Any, ranks: int | None) -> None:
    """With overlap_param_gather, each rank has only its own part of a step's result until the next forward pass.

    The gather is a collective, so it can be made here only if the publisher's `ranks` are all that there are.
    """
    settings = getattr(chunk, "ddp_config", None)
    if not (hasattr(chunk, "bucket_groups") and settings and settings.overlap_param_gather):
        return
    for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
        dispatched = group.param_gather_dispatched
        if group.param_gather_handle is None and (dispatched or group.intra_distributed_optimizer_instance_size == 1):
            continue
        if not dispatched and ranks not in (None, torch.distributed.get_world_size()):
            raise WeightsError(
                "With overlap_param_gather, Megatron gathers a step's weights only in the next forward pass. Call "
                "model.start_param_sync(force_sync=True) on every rank before only some of them publish."
            )
        group.start_param_sync(force_sync=True)
        group.param_gather_dispatched = dispatched  # if an optimizer step is still to come, Megatron must gather again


def _mapped(model: Any, name: str, tensor: torch.Tensor, vocab_size: int) -> list[Shard] | None:
    tp = model.pg_collection.tp
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        if vocab_size > len(tensor) * tp.size():
            raise WeightsError(
                f"The vocabulary is {vocab_size}, but {name!r} has {len(tensor) * tp.size()} rows in all."
            )
        whole = HEAD if name == "output_layer.weight" else EMBEDDING
        return list(_rows(tensor, tp.rank() * len(tensor), [(whole, vocab_size, 0, vocab_size)]))
    if name.startswith("decoder.final_layernorm."):
        return [Shard(name.replace("decoder.final_layernorm", "model.norm"), tensor)]
    match = _LAYER.fullmatch(name)
    if match is None:
        return None
    layer, rest = model.decoder.layers[int(match[1])], match[2]
    prefix = f"model.layers.{layer.layer_number - 1}."  # counted over all pipeline stages
    latent = model.config.multi_latent_attention
    for ours, theirs in (_WHOLE | _LATENT_NORMS if latent else _WHOLE).items():
        if rest.startswith(ours):
            return [Shard(prefix + theirs + rest.removeprefix(ours), tensor)]
    module, _, leaf = rest.rpartition(".")
    if module == "self_attention.linear_qkv":
        return _qkv(f"{prefix}self_attn.", leaf, tensor, model.config, tp)
    if latent and (projection := _LATENT_PROJECTIONS.get(module.removeprefix("self_attention."))):
        rows = projection[1](model.config)
        start = 0 if len(tensor) == rows else tp.rank() * len(tensor)
        return list(_rows(tensor, start, [(f"{prefix}self_attn.{projection[0]}.{leaf}", rows, 0, rows)]))
    if module == "self_attention.linear_proj":
        return [_columns(f"{prefix}self_attn.o_proj.{leaf}", tensor, tp)]
    mlp = _MLP.fullmatch(rest)
    return _mlp(f"{prefix}mlp.", mlp, tensor, layer, model) if mlp else None


def _qkv(prefix: str, leaf: str, tensor: torch.Tensor, config: Any, tp: Any) -> list[Shard]:
    """Rows go by query group: its query heads, any gates of theirs, its key head, its value head.

    Ranks cut that sequence evenly. In a checkpoint, each query head is followed by its gate.
    """
    groups, head = config.num_query_groups, config.kv_channels
    heads, gated = config.num_attention_heads // groups, getattr(config, "attention_output_gate", False)
    sizes = {"q": heads * head * (1 + gated), "k": head, "v": head}
    if len(tensor) * tp.size() != groups * sum(sizes.values()):
        raise WeightsError(
            f"{prefix}*.{leaf} has {len(tensor) * tp.size()} fused rows in all, but the model's config gives "
            f"{groups * sum(sizes.values())}."
        )
    pieces = {part: [(0, size)] for part, size in sizes.items()}  # first row and count, within a group
    if gated:
        pieces["q"] = [((2 * number + is_gate) * head, head) for is_gate in (0, 1) for number in range(heads)]
    runs = [
        (f"{prefix}{part}_proj.{leaf}", groups * size, group * size + first, count)
        for group in range(groups)
        for part, size in sizes.items()
        for first, count in pieces[part]
    ]
    return list(_rows(tensor, tp.rank() * len(tensor), runs))


def _mlp(prefix: str, match: re.Match[str], tensor: torch.Tensor, layer: Any, model: Any) -> list[Shard]:
    tp, leaf = model.pg_collection.tp, match["leaf"]
    if match["kind"] == "experts.":
        tp = model.pg_collection.expt_tp
        prefix += f"experts.{layer.mlp.local_expert_indices[int(match['listed'] or match['grouped'])]}."
    elif match["kind"]:  # Qwen's shared expert has a gate; DeepSeek's have none
        gated = getattr(layer.mlp.shared_experts, "gate_weight", None) is not None
        prefix += "shared_expert." if gated else "shared_experts."
    if match["fc"] == "2":
        return [_columns(f"{prefix}down_proj.{leaf}", tensor, tp)]
    # Each rank has its own rows of the gate, then its own rows of the up projection.
    parts = ("gate", "up") if model.config.gated_linear_unit else ("up",)
    size = len(tensor) // len(parts)
    return list(
        _rows(tensor, 0, [(f"{prefix}{x}_proj.{leaf}", size * tp.size(), size * tp.rank(), size) for x in parts])
    )


def _rows(tensor: torch.Tensor, start: int, runs: Sequence[tuple[str, int, int, int]]) -> Iterator[Shard]:
    """`tensor` is the rows from `start` on of `runs` joined. A run is (name, its rows in all, first row, count)."""
    rest = tuple(tensor.shape[1:])
    for name, total, first, count in runs:
        low, high = max(start, 0), min(start + len(tensor), count)
        if low < high:
            yield Shard(name, tensor[low - start : high - start], (total, *rest), (first + low,) + (0,) * len(rest))
        start -= count


def _columns(name: str, tensor: torch.Tensor, tp: Any) -> Shard:
    if tensor.ndim == 1:  # the bias is added after the ranks' sum, so each has all of it
        return Shard(name, tensor)
    rows, columns = tensor.shape
    return Shard(name, tensor, (rows, columns * tp.size()), (0, columns * tp.rank()))
