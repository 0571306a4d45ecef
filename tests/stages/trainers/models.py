"""A tiny Llama with a tokenizer, and a generator that notes whether each version is exactly the trainer's."""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import refit

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghijklm"]


def save_tiny_llama(folder: Path, hidden_size: int = 32, chat_template: str | None = None) -> str:
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden_size, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, pad_token_id=0, eos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template, **special).save_pretrained(folder)
    return str(folder)


def as_served(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What a bf16 generator should hold, by PEFT's own merge if there are adapters."""
    if hasattr(model, "merge_and_unload"):
        model = copy.deepcopy(model).merge_and_unload()
    return {name: tensor.to(torch.bfloat16) for name, tensor in model.state_dict().items()}


def same_bits(left: dict[str, torch.Tensor], right: dict[str, torch.Tensor]) -> bool:
    return left.keys() == right.keys() and all(
        torch.equal(left[name].view(torch.int16), right[name].view(torch.int16)) for name in left
    )


class Follower:
    """Its `follow` is an `on_published` hook."""

    def __init__(self, checkpoint: str, uri: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
        self.subscriber = refit.subscriber(self.model, f"uri={uri}", group=refit.ALONE)
        self.trainer = None
        self.reports = []
        self.exact = []

    def follow(self, report) -> None:
        self.subscriber.sync(report.version)
        self.reports.append(report)
        self.exact.append(same_bits(self.model.state_dict(), as_served(self.trainer.model)))

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self.subscriber.close()
