"""A Megatron-Core GPT model's parameters, as views under the names of a Hugging Face checkpoint."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.boxes import plain
from refit.stages.backends.weights.modules import HEAD, Walk

EMBEDDING = "model.embed_tokens.weight"

# Whole on every rank of a tensor-parallel group. Transformer Engine keeps a norm inside the layer that follows it.
_WHOLE = {
    "input_layernorm.": "input_layernorm.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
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
_UNMAPPED = ("attention_output_gate", "layernorm_zero_centered_gamma", "rotary_interleaved")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_MLP = re.compile(
    r"mlp\.(?P<kind>experts\.|shared_experts\.)?(local_experts\.(?P<listed>\d+)\.)?"
    r"linear_fc(?P<fc>[12])\.(?P<leaf>weight|bias)(?P<grouped>\d+)?"
)


def megatron_shards(chunk: torch.nn.Module, vocab_size: int | None, skip: Callable[[str], bool]) -> list[Shard]:
    """This rank's shards of one pipeline chunk. `skip` is asked about each Megatron name that cannot be mapped."""
    walk = Walk(chunk)
    model: Any = walk.root
    if not all(hasattr(model, part) for part in ("decoder", "pg_collection", "share_embeddings_and_output_weights")):
        raise WeightsError(f"capture=megatron needs a megatron.core GPTModel, but got a {type(model).__name__}.")
    if walk.adapted:
        raise WeightsError(
            f"capture=megatron cannot merge PEFT adapters, and {next(iter(walk.adapted)).rstrip('.')!r} has some. "
            "Merge them before publishing, or publish refit.Shard views."
        )
    if unmapped := [setting for setting in _UNMAPPED if getattr(model.config, setting, False)]:
        raise WeightsError(
            f"capture=megatron has no mapping for a model with {unmapped[0]}. Publish refit.Shard views."
        )
    shards: list[Shard] = []
    for name, value in walk.tensors.items():
        try:
            found = _mapped(model, name, plain(name, value), vocab_size or model.vocab_size)
        except WeightsError:
            if not skip(name):
                raise
            continue
        if found is None and not skip(name):
            raise WeightsError(
                f"capture=megatron knows no checkpoint name for {name!r}. If generators do not need it, add it to "
                "capture.exclude; otherwise publish refit.Shard views."
            )
        shards += found or ()
    if model.share_embeddings_and_output_weights:  # the last pipeline stage only has a copy of the first one's
        shards = [shard for shard in shards if shard.name != HEAD]
        shards += [shard._replace(name=HEAD) for shard in shards if shard.name == EMBEDDING]
    return shards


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
    """Rows go by query group: its query heads, its key head, its value head. Ranks cut that sequence evenly."""
    groups, head = config.num_query_groups, config.kv_channels
    sizes = {"q": config.num_attention_heads // groups * head, "k": head, "v": head}
    if len(tensor) * tp.size() != groups * sum(sizes.values()):
        raise WeightsError(
            f"{prefix}*.{leaf} has {len(tensor) * tp.size()} fused rows in all, but the model's config gives "
            f"{groups * sum(sizes.values())}."
        )
    runs = [
        (f"{prefix}{part}_proj.{leaf}", groups * size, group * size, size)
        for group in range(groups)
        for part, size in sizes.items()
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
