"""Tiny models, and plain reference code to put shards together and compare bits."""

from copy import deepcopy

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from refit.pipeline.geometry.tensors import NAMES, Schema

logging.disable_progress_bar()

GRAPHS = ["sparse_delta", "xor_delta", "full"]
TOKENS = torch.tensor([[1, 5, 9, 2, 30, 7]])
_SMALL = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_DENSE = {"num_key_value_heads": 2, "intermediate_size": 24, "head_dim": 4}
_KINDS = {
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "mixtral": _DENSE | {"num_local_experts": 4},
    "qwen3_moe": _DENSE | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "qwen2_moe": _DENSE
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "deepseek_v3": {"intermediate_size": 24, "num_key_value_heads": 4},
    "glm": _DENSE | {"rms_norm_eps": 1e-6, "partial_rotary_factor": 1.0},
    "qwen3_next": _DENSE | {"partial_rotary_factor": 1.0},
    "gpt_oss": _DENSE | {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4},
    "gpt2": {"n_positions": 16},
    "gpt_neox": {"intermediate_size": 24},
}

ATTENTION = ["q_proj", "v_proj"]
METHODS = {
    "lora": ("llama", peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")),
    "dora": ("llama", peft.LoraConfig(r=2, use_dora=True, target_modules=ATTENTION)),
    "embedding": ("llama", peft.LoraConfig(r=2, target_modules=["embed_tokens"], modules_to_save=["norm"])),
    "tokens": ("llama", peft.LoraConfig(r=2, target_modules=ATTENTION, trainable_token_indices=[1, 5])),
    "bias": ("qwen2", peft.LoraConfig(r=2, target_modules=ATTENTION, lora_bias=True)),
    "transposed": ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)),
    "experts": ("qwen3_moe", peft.LoraConfig(r=2, target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    "ia3": ("llama", peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])),
}


def tiny(kind="llama", seed=0, dtype=torch.float32, **changes):
    """A two-layer causal model in which no tensor is constant."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_SMALL | _KINDS[kind] | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def adapted(kind, config, dtype=torch.float32, **changes):
    model = peft.get_peft_model(tiny(kind, dtype=dtype, **changes), deepcopy(config))  # PEFT changes the config
    step({name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}, share=0.5)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def step(tensors, seed=0, share=0.1):
    """Change some elements of each tensor of a module or mapping, the same ones for the same seed."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.parameters() if isinstance(tensors, torch.nn.Module) else tensors.values():
        tensor.detach().add_((torch.rand(tensor.shape, generator=generator) < share).to(tensor) * 0.25)


def bits(tensors):
    """Something that `==` compares exactly: names, dtypes, shapes and bytes."""
    return {
        name: (t.dtype, tuple(t.shape), t.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes())
        for name, t in (tensors.state_dict() if isinstance(tensors, torch.nn.Module) else tensors).items()
    }


def where(shard):
    offset = shard.offset or (0,) * shard.tensor.ndim
    return tuple(slice(start, start + size) for start, size in zip(offset, shard.tensor.shape, strict=True))


def drain(captured):
    """Copies of a capture's shards, cast as they ask."""
    return [
        shard._replace(tensor=shard.tensor.to(shard.dtype or shard.tensor.dtype, copy=True))
        for bucket in captured.buckets
        for shard in bucket
    ]


def assemble(shards, replicated=False):
    """The whole tensors. Each element must be there exactly once, or at least once if `replicated`."""
    tensors, counts = {}, {}
    for shard in shards:
        shape = shard.shape or shard.tensor.shape
        tensors.setdefault(shard.name, torch.zeros(shape, dtype=shard.tensor.dtype))[where(shard)] = shard.tensor
        counts.setdefault(shard.name, torch.zeros(shape))[where(shard)] += 1
    assert not [name for name, count in counts.items() if not (count >= 1 if replicated else count == 1).all()]
    return tensors


def schema_of(tensors, ties=None):
    names = tuple(sorted(tensors))
    dtypes, shapes = (NAMES[tensors[n].dtype] for n in names), (tuple(tensors[n].shape) for n in names)
    return Schema(names, tuple(dtypes), tuple(shapes), ties or {})


def write(engine, tensors, ties=None):
    """Copy `tensors` into an engine's shards, and return the names that it has no shard for."""
    schema = schema_of(tensors, ties)
    shards = [shard for shard in engine.shards(schema) if shard.name in schema.index]
    for shard in shards:
        shard.tensor.copy_(tensors[schema.names[schema.index[shard.name]]][where(shard)])
    return set(tensors) - {shard.name for shard in shards}
