import json
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.core_model_loading import Chunk, PermuteForRope, WeightConverter
from transformers.quantizers import HfQuantizer

import refit
from refit.pipeline.errors import WeightsError
from refit.stages.capture import Capture, Fp8Capture
from refit.stages.engines.module import as_engine
from tests.stages.weights.samples import assemble, bits, drain, logits, tiny, write

QUANTISED = "quantization_config"
KINDS = ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"]


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_what_save_pretrained_writes_as_views_of_its_parameters(kind, tmp_path):
    model = tiny(kind)
    result = Capture()(model)
    assert bits(assemble(drain(result))) == bits(saved(model, tmp_path))
    assert json.loads(result.files["config.json"]) == json.loads((tmp_path / "config.json").read_text())
    memory = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert {shard.tensor.untyped_storage().data_ptr() for shard in result.buckets[0]} == memory


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["checkpoint", "state dict"])
def test_a_model_takes_its_checkpoint_or_its_state_dict(kind, form, tmp_path):
    source, target = tiny(kind), tiny(kind, seed=1)
    assert write(as_engine(target), saved(source, tmp_path) if form == "checkpoint" else source.state_dict()) == set()
    assert bits(target) == bits(source)


@torch.inference_mode()
def test_a_fused_projection_that_loading_splits_and_then_permutes_is_published_and_taken(tmp_path, monkeypatch):
    def conversions(*_, **__):  # as several vision towers have
        steps = [Chunk(dim=0), PermuteForRope(permute_layer_names=["q_proj", "k_proj"])]
        return [WeightConverter("in_proj.weight", [f"{x}_proj.weight" for x in "qkv"], operations=steps)]

    monkeypatch.setattr(import_module("transformers.conversion_mapping"), "get_model_conversion_mapping", conversions)
    source, target = (tiny(seed=seed, num_key_value_heads=4) for seed in (0, 1))
    published = assemble(drain(Capture()(source)))
    assert "model.layers.0.self_attn.in_proj.weight" in published and bits(published) == bits(saved(source, tmp_path))
    assert write(as_engine(target), published) == set()
    assert bits(target) == bits(source)


def test_a_model_takes_an_old_checkpoint_and_ignores_only_what_from_pretrained_does(tmp_path):
    old = {name.removeprefix("transformer."): t for name, t in saved(tiny("gpt2"), tmp_path).items()}
    old |= {"h.0.attn.bias": torch.ones(1, 1, 16, 16), "v_head.weight": torch.ones(3)}
    save_file(old, tmp_path / "model.safetensors")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    target = tiny("gpt2", seed=1)
    engine = as_engine(target)
    unheld = write(engine, old)
    assert {name for name in unheld if not engine.ignores(name)} == set(report["unexpected_keys"]) == {"v_head.weight"}
    assert torch.equal(logits(target), logits(loaded))


def test_a_missing_expert_is_named_before_anything_is_written(tmp_path):
    tensors = {name: t for name, t in saved(tiny("qwen3_moe"), tmp_path).items() if "1.mlp.experts.3." not in name}
    with pytest.raises(WeightsError, match=r"layers\.1\.mlp\.experts\.\w+' is \(12, .* give \(11, "):
        write(as_engine(tiny("qwen3_moe")), tensors)


def test_the_tokenizer_beside_a_loaded_model_travels(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0"}')
    files = Capture(dtype="bfloat16")(AutoModelForCausalLM.from_pretrained(tmp_path)).files
    assert set(files) == {"config.json", "generation_config.json", "tokenizer.json"}
    assert json.loads(files["config.json"])["dtype"] == "bfloat16"


def test_a_cast_leaves_what_from_pretrained_keeps_in_float32(tmp_path):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    sizes = {"moe_intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 1}
    model = tiny("deepseek_v3", **experts, **sizes)
    model.model.layers[1].mlp.gate.e_score_correction_bias += 4.001
    model.save_pretrained(tmp_path / "seed")
    generator = AutoModelForCausalLM.from_pretrained(tmp_path / "seed", dtype=torch.bfloat16)
    expected, settings = bits(generator), [f"uri={tmp_path / 'run'}", f"seed={tmp_path / 'seed'}"]
    with refit.publisher(*settings, "capture.dtype=bfloat16") as publisher:
        assert publisher.publish(model).changed_bytes == 0
    with refit.subscriber(generator, *settings) as subscriber:
        assert subscriber.sync().changed_bytes == 0
    assert bits(generator) == expected


def from_mxfp4(folder):
    """gpt-oss, from a checkpoint whose experts are laid out as released."""
    tensors = saved(tiny("gpt_oss", dtype=torch.bfloat16), folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    return tensors, {"quant_method": "mxfp4"}, Mxfp4Config(dequantize=True)


def from_fp8(folder):
    result = Fp8Capture(block=(4, 4))(model := tiny("qwen3_moe", dtype=torch.bfloat16))
    model.save_pretrained(folder)
    config = json.loads(result.files["config.json"])["quantization_config"]
    return assemble(drain(result)), config, FineGrainedFP8Config(dequantize=True, weight_block_size=(4, 4))


@pytest.mark.parametrize("released", [from_mxfp4, from_fp8])
def test_a_model_that_was_dequantised_at_loading_is_published_dense(released, tmp_path, monkeypatch):
    # Some releases of transformers leave the conversions that dequantised on the model.
    monkeypatch.setattr(HfQuantizer, "remove_quantization_config", lambda _, model: vars(model.config).pop(QUANTISED))
    tensors, config, settings = released(tmp_path)
    dense = set(load_file(tmp_path / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {QUANTISED: config}))
    trainer = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, dtype=torch.bfloat16)
    published = assemble(drain(result := Capture()(trainer)))
    assert set(published) == dense and QUANTISED not in json.loads(result.files["config.json"])
    generator = tiny(trainer.config.model_type, seed=1, dtype=torch.bfloat16)
    write(as_engine(generator), published)
    assert bits(generator) == bits(trainer)


def test_a_parameter_that_transformers_would_not_save_is_an_error(monkeypatch):
    def forgetful(model, tensors):
        return {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}

    monkeypatch.setattr("transformers.core_model_loading.revert_weight_conversion", forgetful)
    with pytest.raises(WeightsError, match=r"saves nothing of 'model\.norm\.weight'"):
        Capture()(tiny())
