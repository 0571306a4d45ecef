"""Tiny models, saved after each of a few sparse steps."""

import torch
import transformers

SIZES = {
    "vocab_size": 250,  # the engines pad it
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, num_key_value_heads=2, tie_word_embeddings=True),
    # Both ranks hold the one KV head.
    "moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_key_value_heads=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
}


def checkpoints(kind, folder, count):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16).requires_grad_(False)
    paths = [folder / f"step{step}" for step in range(count)]
    for path in paths:
        model.save_pretrained(path)
        for weight in model.parameters():
            weight += (torch.rand(weight.shape) < 0.03) * torch.randn(weight.shape) * 0.05
    return paths
