"""Tiny random models of current architectures: a bfloat16 trainer for each, and the checkpoints of its steps."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import refit
from refit.stages.engines.folder import FolderEngine

BASE = {
    "vocab_size": 500,  # the engines pad it
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LINEAR = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
BLOCKS = {"hidden_size": 256, "head_dim": 64, "num_key_value_heads": 4}  # each of two ranks has whole blocks of FP8
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
VISION = {
    "vision_config": TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
    "image_token_id": 490,
    "video_token_id": 491,
    "vision_start_token_id": 492,
    "vision_end_token_id": 493,
}


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


CONFIGS = {
    "qwen3": lambda: hf.Qwen3Config(**BASE, tie_word_embeddings=True),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**BASE, **EXPERTS, num_experts=4),
    "deepseek_v3": lambda: hf.DeepseekV3Config(
        **BASE | SHARED | LATENT | {"num_key_value_heads": 4, "head_dim": 64},
        first_k_dense_replace=1,
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 256,
        },
    ),
    "glm4_moe": lambda: hf.Glm4MoeConfig(**BASE, **SHARED, first_k_dense_replace=1),
    "qwen3_next": lambda: hf.Qwen3NextConfig(
        **BASE | LINEAR | EXPERTS, num_experts=4, shared_expert_intermediate_size=64
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        **BASE | LINEAR | rope(3, 3, 2, partial_rotary_factor=0.25, mrope_interleaved=True)
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **BASE | WINDOW | {"max_position_embeddings": 131072}, num_local_experts=4, num_experts_per_tok=2
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(**BASE, **WINDOW, query_pre_attn_scalar=32),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(text_config=BASE | rope(6, 5, 5), **VISION),
    "qwen3_vl_moe": lambda: hf.Qwen3VLMoeConfig(
        text_config=BASE | EXPERTS | rope(6, 5, 5) | {"num_experts": 4, "norm_topk_prob": True}, **VISION
    ),
    "fp8": lambda: hf.Qwen3Config(**BASE | BLOCKS),
    "fp8_moe": lambda: hf.Qwen3MoeConfig(**BASE | EXPERTS | BLOCKS | {"moe_intermediate_size": 256}, num_experts=4),
    "mtp": lambda: hf.Glm4MoeConfig(**BASE | {"num_hidden_layers": 3}, **SHARED, first_k_dense_replace=1),
}


def trainer(kind, **changes):
    torch.manual_seed(0)
    config, auto = CONFIGS[kind](), hf.AutoModelForImageTextToText if "_vl" in kind else hf.AutoModelForCausalLM
    config.get_text_config().update(changes)
    if "_vl" in kind:
        config.vision_config.out_hidden_size = config.text_config.hidden_size
    model = auto.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    step(model, share=1)  # no tensor stays constant, where a rearrangement would not show
    return model


def step(model, share=0.02):
    """Change every tensor."""
    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        chosen = torch.rand(tensor.shape) < (share if tensor.numel() > 1024 else 1)
        tensor += (chosen * torch.randn(tensor.shape) * 0.05).to(tensor.dtype)
        tensor.view(-1)[0] += 0.25


def history(kind, folder, count, *overrides, **changes):
    """Publish `count` steps into folder/run. Gives the overrides for that, and each step as a checkpoint."""
    model, uri = trainer(kind, **changes), f"uri={folder / 'run'}"
    paths = [folder / f"step{n + 1}" for n in range(count)]
    with refit.publisher(uri, *(["capture=fp8"] if "fp8" in kind else []), *overrides) as publisher:
        for number, path in enumerate(paths):
            step(model)
            for name, weight in model.named_parameters() if "fp8" in kind else ():
                if "_proj" in name:  # so that a scale changes on each rank, even if it is a power of two
                    weight.view(-1)[[0, -1]] = 2**number
            model.save_pretrained(path)
            if kind == "mtp":
                _make_last_layer_a_draft(path)
            publisher.publish(path if kind == "mtp" else model)
            if kind in (
                "qwen3_next",
                "qwen3_5",
            ):  # as released, with A_log in float32, and a key that only SGLang needs
                edit(path, _wide_decays, full_attention_interval=2)
            if kind == "qwen3_vl_moe":  # as released, with the experts transposed from how transformers keeps them
                edit(path, lambda old: {name: t.mT.contiguous() for name, t in old.items() if ".experts." in name})
    if "fp8" in kind:
        paths = [path.with_suffix(".fp8") for path in paths]
        for number, path in enumerate(paths, 1):
            with refit.subscriber(FolderEngine(path), uri) as subscriber:
                subscriber.sync(f"v{number}")
    return [uri], paths


def _wide_decays(tensors):
    return {name: tensor.float() for name, tensor in tensors.items() if "A_log" in name}


def edit(path, changes, **config):
    tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
    save_file(tensors | changes(tensors), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | config))


def _make_last_layer_a_draft(path):
    """transformers has no MTP layers, so add what they have beyond a decoder layer, as released checkpoints do."""

    def extra(tensors):
        made = {name: torch.rand(128) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
        made |= {"eh_proj": torch.randn(128, 256) * 0.1, "shared_head.head": tensors["lm_head.weight"].clone()}
        made |= {"embed_tokens": tensors["model.embed_tokens.weight"].clone()}
        return {f"model.layers.2.{name}.weight": tensor.bfloat16() for name, tensor in made.items()}

    edit(path, extra, num_hidden_layers=2, num_nextn_predict_layers=1)
