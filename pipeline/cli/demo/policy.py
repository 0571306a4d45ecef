"""The demo's language model, ours or one from transformers, and the task that it learns."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from refit.pipeline.cli.demo import tiny
from refit.pipeline.errors import ConfigError

MOST_TOKENS = 200


def reward(text: str) -> float:
    """The share of the characters that are digits."""
    return sum(character.isdigit() for character in text) / max(len(text), 1)


@dataclass(frozen=True)
class Rollouts:
    tokens: list[list[int]]  # the prompt, then what was sampled
    rewards: list[float]
    weights: str  # the `sha256` of the weights that sampled them


class Policy(Protocol):
    module: nn.Module
    prompt: list[int]
    heads: int  # of keys and values: tensor-parallel ranks must share them evenly

    def logits(self, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


def load(model: str | None, dtype: torch.dtype, seed: int) -> Policy:
    torch.manual_seed(seed)
    return _Tiny(dtype) if model is None else _Pretrained(model, dtype)


class _Tiny:
    def __init__(self, dtype: torch.dtype) -> None:
        self.module: nn.Module = tiny.TinyDecoder().to(dtype)
        self.prompt = [tiny.ALPHABET.index(":")]
        self.heads = tiny.HEADS

    def logits(self, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        return self.module(tokens, cache)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(tiny.ALPHABET[token] for token in tokens)


class _Pretrained:
    def __init__(self, model: str, dtype: torch.dtype) -> None:
        try:
            import transformers
        except ImportError:
            raise ConfigError(
                f'model={model} needs transformers. In a clone of rl-refit: pip install ".[hf]"'
            ) from None
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            self.module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"model={model} cannot be loaded: {cause} Give the hub id or folder of a causal language model."
            ) from None
        config = self.module.config
        self.prompt = self._tokenizer("Things that I have counted today:").input_ids
        self.heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)

    def logits(self, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        output = self.module(input_ids=tokens, past_key_values=cache, use_cache=not torch.is_grad_enabled())
        return output.logits, output.past_key_values

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


def sha256(parameters: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None = None) -> str:
    """A hash of all names and bits that owes nothing to Refit's own digest. Collective if the tensors are sharded."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(parameters, key=lambda named: named[0]):
        tensor = tensor.detach()
        whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to(dtype or tensor.dtype)
        hashed.update(f"{name} {whole.dtype} {tuple(whole.shape)}".encode())
        hashed.update(whole.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
