"""The demo's language model: one from transformers, or a small character-level decoder that needs no download."""

import hashlib
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from refit.pipeline.cli.workloads import pretrained

ALPHABET = string.ascii_lowercase + string.digits + " :"
HEADS = 12  # so that 1, 2, 3, 4, 6 or 12 ranks can share them
_HEAD_WIDTH = 24
_WIDTH = HEADS * _HEAD_WIDTH
_INNER = 768
_LAYERS = 2
_POSITIONS = 256

Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]

MOST_TOKENS = 200


class Block(nn.Module):
    """The projections have Llama's names, so that one tensor-parallel plan fits this and real models."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(_WIDTH, 1e-6), nn.RMSNorm(_WIDTH, 1e-6)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(4))
        self.gate_proj, self.up_proj = (nn.Linear(_WIDTH, _INNER, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(_INNER, _WIDTH, bias=False)

    def forward(self, x: torch.Tensor, cache: Cache, layer: int) -> torch.Tensor:
        """With this layer in `cache`, `x` is one further position."""
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2).float()
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if earlier := cache.get(layer):
            k, v = torch.cat([earlier[0], k], 2), torch.cat([earlier[1], v], 2)
        cache[layer] = k, v
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=earlier is None)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2).to(x.dtype))
        normed = self.mlp_norm(x)
        return x + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))


class TinyDecoder(nn.Module):
    """2.1 million parameters, drawn from torch's global generator."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(len(ALPHABET), _WIDTH)
        self.embed_positions = nn.Embedding(_POSITIONS, _WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(_LAYERS))
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)
        self.lm_head = nn.Linear(_WIDTH, len(ALPHABET), bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.15 if weight is self.lm_head.weight else 0.05)

    def forward(self, tokens: torch.Tensor, cache: Cache | None = None) -> tuple[torch.Tensor, Cache]:
        cache = cache or {}
        start = cache[0][0].shape[2] if cache else 0
        x = self.embed_tokens(tokens) + self.embed_positions(torch.arange(start, start + tokens.shape[1]))
        for layer, block in enumerate(self.layers):
            x = block(x, cache, layer)
        return self.lm_head(self.norm(x)), {} if self.training else cache


def reward(text: str) -> float:
    """The share of the characters that are digits."""
    return sum(character.isdigit() for character in text) / max(len(text), 1)


@dataclass(frozen=True)
class Rollouts:
    tokens: list[list[int]]  # the prompt, then what was sampled
    rewards: list[float]
    weights: str  # the `sha256` of the weights that sampled them


@dataclass(frozen=True)
class Policy:
    module: nn.Module
    prompt: list[int]
    heads: int  # of keys and values: tensor-parallel ranks must share them evenly
    logits: Callable[..., tuple[torch.Tensor, Any]]  # from tokens and a cache, their logits and the next cache
    decode: Callable[[Sequence[int]], str]


def load(model: str | None, dtype: torch.dtype, seed: int) -> Policy:
    torch.manual_seed(seed)
    if model is None:
        tiny = TinyDecoder().to(dtype)
        return Policy(tiny, [ALPHABET.index(":")], HEADS, tiny, lambda tokens: "".join(ALPHABET[t] for t in tokens))

    def logits(tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        output = module(input_ids=tokens, past_key_values=cache, use_cache=not torch.is_grad_enabled())
        return output.logits, output.past_key_values

    tokenizer, module = pretrained("AutoTokenizer", model), pretrained("AutoModelForCausalLM", model, dtype=dtype)
    heads = getattr(module.config, "num_key_value_heads", None) or getattr(module.config, "num_attention_heads", 1)
    return Policy(module, tokenizer("Things that I have counted today:").input_ids, heads, logits, tokenizer.decode)


def sha256(parameters: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None = None) -> str:
    """A hash of all names and bits that owes nothing to Refit's own digest. Collective if the tensors are sharded."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(parameters, key=lambda named: named[0]):
        tensor = tensor.detach()
        whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to(dtype or tensor.dtype)
        hashed.update(f"{name} {whole.dtype} {tuple(whole.shape)}".encode())
        hashed.update(whole.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
