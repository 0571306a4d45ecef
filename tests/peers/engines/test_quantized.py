"""transformers loads, and vLLM follows, a bfloat16 trainer in each quantised format. `--matrix` runs more models."""

import json
import os
import subprocess
from functools import partial

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming
from transformers.integrations.finegrained_fp8 import FP8Experts

import refit
from refit.stages.engines.folder import FolderEngine
from tests.peers.engines import zoo
from tests.peers.engines.servers import ENVIRONMENT, PROMPT, Vllm
from tests.stages.capture.test_quantized import by_the_library, folder_with

pytestmark = pytest.mark.timeout(1800)
SCHEMES = ["W4A16", "NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"]
DENSE, MOE = ([f"{kind}-{scheme}" for scheme in SCHEMES] for kind in ("qwen3", "qwen3_moe"))
SIZES = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256}
GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
RAGGED = "gemma3-fp8"  # its query, key and value projections end inside blocks, as SmolLM2's do
IN_CI = [*MOE, "qwen3_vl_moe-fp8", "gpt_oss-released"]
MORE = [*DENSE, "qwen3_moe-fp8", "qwen3_vl_moe-W4A16", "gpt_oss-W4A16", "gpt_oss-fp8"]


def pytest_generate_tests(metafunc):
    if "followed" in metafunc.fixturenames:
        names = IN_CI + MORE * metafunc.config.getoption("--matrix", default=False)
        if Vllm.releases == "oldest":  # the stand-ins for 4-bit experts replace functions that differ in that release
            names = [name for name in names if "FP8" in name.upper()]
        metafunc.parametrize("served", [RAGGED] if "refuses" in metafunc.function.__name__ else names)


def history(folder, name, count, *settings, **changes):
    """Publishes `count` quantised versions, and pulls each into a folder. Gives the trainer at each."""
    kind, scheme = name.split("-")
    sizes = (
        SIZES
        | changes
        | ({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 96} if name == RAGGED else {})
    )
    model = zoo.trainer(kind, **sizes | (zoo.rope(12, 10, 10) if "_vl" in kind else {}))
    capture = ["capture=fp8"] if scheme == "fp8" else ["capture=quantized", f"capture.scheme={scheme}"]
    if scheme == "released":
        folder.mkdir(exist_ok=True)
        capture[1] = f"capture.like={folder_with(folder / 'like', {'quantization_config': GPT_OSS})}"
    with refit.publisher(uri := f"uri={folder / 'run'}", *capture, *settings) as publisher:
        for number in range(1, count + 1):
            zoo.step(model)
            version = publisher.publish(as_released(model, folder / "saved") if "_vl" in kind else model).version
            with refit.subscriber(FolderEngine(folder / f"step{number}"), uri) as subscriber:
                subscriber.sync(version)
            yield model


def as_released(model, path):
    """Qwen3-VL's checkpoints have the experts transposed from how transformers keeps them."""
    model.save_pretrained(path)
    zoo.edit(path, lambda old: {name: tensor.mT.contiguous() for name, tensor in old.items() if ".experts." in name})
    return path


def rounding(name):
    """The relative error that a format leaves in weights."""
    return 0.04 if "FP8" in name.upper() else 0.15


def load(folder, trainer, name):
    """Raises AssertionError unless transformers gets the trainer's weights, to within the format's rounding."""
    model, found = type(trainer).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    assert model(torch.tensor([PROMPT])).logits.isfinite().all()  # which decompresses it
    for key, weight in trainer.named_parameters():
        error = (model.get_parameter(key).float() - weight).norm() / weight.float().norm()
        assert error < rounding(name) if key.endswith(("_proj", "_proj.weight")) else error == 0, key
    assert any(not torch.equal(model.get_parameter(key), weight) for key, weight in trainer.named_parameters())


UNREAD_BY_TRANSFORMERS = {
    "qwen3_moe-MXFP8A16": (RuntimeError, "automatic conversion"),  # it takes FP8 experts to have one scale for a row
    "qwen3_moe-NVFP4A16": (AssertionError, "experts"),  # it drops their global scale
    "qwen3_vl_moe-W4A16": (AssertionError, "missing_keys"),  # it does not expect this model's experts one by one
}
READ_BY_TRANSFORMERS = [*DENSE, *MOE, "qwen3-fp8", "qwen3_moe-fp8", "gpt_oss-fp8", "gpt_oss-W4A16"]


@pytest.mark.parametrize("name", [name for name in READ_BY_TRANSFORMERS if name not in UNREAD_BY_TRANSFORMERS])
def test_transformers_loads_a_pulled_version_to_within_its_rounding(name, tmp_path):
    (trainer,) = history(tmp_path, name, 1)
    load(tmp_path / "step1", trainer, name)


def written_by_the_library(trainer, scheme, folder):
    """Experts are linear layers to the library, so it gets them one by one."""
    trainer.save_pretrained(folder)
    dense, tensors = load_file(folder / "model.safetensors"), {}
    for name in [name for name in dense if name.endswith("_proj")]:
        parts = name.rpartition(".")[2].split("_")[:-1]
        for number, expert in enumerate(dense.pop(name)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                dense[f"{name.rpartition('.')[0]}.{number}.{part}_proj.weight"] = weight.clone()
    ignore = [name.removesuffix(".weight") for name in dense if dense[name].ndim == 2 and "_proj." not in name]
    for name, weight in dense.items():
        tensors |= by_the_library(name, weight, scheme) if name.endswith("_proj.weight") else {name: weight}
    save_file(tensors, folder / "model.safetensors")
    group = preset_name_to_scheme(scheme, ["Linear"])
    group.format = infer_module_format(torch.nn.Linear, group).value
    settings = {"format": group.format, "quantization_status": "compressed", "ignore": ignore}
    ModelCompressor(QuantizationConfig(config_groups={"group_0": group}, **settings)).update_config(folder)
    return folder


@pytest.mark.parametrize("name", UNREAD_BY_TRANSFORMERS)
def test_transformers_fails_alike_on_the_librarys_own_experts(name, tmp_path):
    """Once transformers is mended, this fails, and the FP8 guide no longer needs the ways round."""
    (trainer,), (error, cause) = history(tmp_path, name, 1), UNREAD_BY_TRANSFORMERS[name]
    for folder in (tmp_path / "step1", written_by_the_library(trainer, name.split("-")[1], tmp_path / "theirs")):
        with pytest.raises(error, match=cause):
            load(folder, trainer, name)


@pytest.mark.parametrize("name", ["qwen3_moe-MXFP8A16", "qwen3_moe-NVFP4A16"])
def test_transformers_loads_those_experts_after_the_librarys_dequantizer(name, tmp_path):
    (trainer,), pulled = history(tmp_path, name, 1), tmp_path / "step1"
    dequantizer = CompressedTensorsDequantizer(pulled, ignore=["re:.*embed_tokens", "re:.*norm"])
    convert_checkpoint(pulled, tmp_path / "dense", dequantizer)
    load(tmp_path / "dense", trainer, name)


def test_transformers_dequantises_block_fp8_only_if_the_blocks_divide_the_matrices(tmp_path):
    """It takes a matrix's blocks to be of equal size, whatever the config says."""
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 160}
    (trainer,) = history(tmp_path, name := "qwen3-fp8", 1, **sizes)
    with pytest.raises(RuntimeError, match="automatic conversion"):
        type(trainer).from_pretrained(tmp_path / "step1", quantization_config=FineGrainedFP8Config(dequantize=True))
    (trainer,) = history(tmp_path / "divided", name, 1, "capture.block=[64,64]", **sizes)
    load(tmp_path / "divided" / "step1", trainer, name)


@pytest.fixture
def convert_qwen3_vl_as(monkeypatch):
    """transformers' registry of conversions, for the length of one test."""
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    monkeypatch.setattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", set())
    return partial(conversion_mapping.register_checkpoint_conversion_mapping, "qwen3_vl_moe", overwrite=True)


def test_transformers_loads_qwen3_vls_separate_experts_with_the_conversions_of_qwen3(convert_qwen3_vl_as, tmp_path):
    (trainer,) = history(tmp_path, name := "qwen3_vl_moe-W4A16", 1)
    convert_qwen3_vl_as(conversion_mapping.get_checkpoint_conversion_mapping("qwen3_moe"))
    load(tmp_path / "step1", trainer, name)


def test_on_a_cpu_transformers_reads_the_scales_of_packed_experts_only_if_told_to(convert_qwen3_vl_as, tmp_path):
    """They have the names of the parameters of its own FP8 experts, which it uses only on a GPU."""
    (trainer,) = history(tmp_path, name := "qwen3_vl_moe-fp8", 1, moe_intermediate_size=384)  # so none is square
    with torch.device("meta"):
        own = FP8Experts(trainer.config.text_config, block_size=(128, 128)).state_dict().keys()
    published = load_file(tmp_path / "step1" / "model.safetensors")
    assert {key.partition(".experts.")[2] for key in published if ".experts." in key} == own
    if not torch.cuda.is_available():
        with pytest.raises(AssertionError, match="_proj_scale_inv"):
            load(tmp_path / "step1", trainer, name)
        steps = [WeightRenaming("_proj_scale_inv", "_proj.weight_scale_inv"), WeightRenaming("_proj$", "_proj.weight")]
        for key in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
            steps.append(WeightConverter(f"{key}.weight", key, [Transpose(1, 2, check_dims=True)]))
        convert_qwen3_vl_as(steps)
    load(tmp_path / "step1", trainer, name)


@pytest.fixture(scope="module")
def followed(request, tmp_path_factory):
    """vLLM's outcome for each chosen case."""
    root = tmp_path_factory.mktemp("quantized")
    chosen = (item for item in request.session.items if item.module is request.module)
    names = [item.callspec.params["served"] for item in chosen if "served" in item.fixturenames]
    for name in names:
        for number, model in enumerate(history(root / name, name, 3), 1):
            if number == 2 and "moe" in name:
                torch.save(model.get_decoder().layers[-1].mlp.experts.gate_up_proj.float(), root / name / "experts.pt")
        with refit.publisher(f"uri={root / name / 'plain'}") as publisher:
            publisher.publish(model)
        case = {"steps": [root / name / f"step{number}" for number in (1, 2, 3)]}
        case["options"] = {"language_model_only": True} if "_vl" in name else {}
        (root / name / "case.json").write_text(json.dumps(case, default=str))
    command = [Vllm.python(), "-m", "tests.peers.engines.quantized_llm", *(root / name for name in names)]
    environment = os.environ | ENVIRONMENT | Vllm(root).command("", ())[1] | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with (root / "vllm.log").open("w") as log:
        status = subprocess.call(command, cwd=root, env=environment, stdout=log, stderr=log, timeout=1500)
    assert status == 0, (root / "vllm.log").read_text()[-6000:]
    return {name: json.loads((root / name / "outcome.json").read_text()) for name in names}


def test_vllm_follows_three_versions_and_a_rollback_and_equals_a_cold_start(served, followed):
    outcome = followed[served]
    assert outcome["error"] is None, outcome["error"]
    assert outcome["in_place"] >= (1 if "FP8" in served.upper() else 0.99) or "W4A16" in served, outcome
    assert ("capture=fp8" if served.endswith("fp8") else "capture=quantized capture.like=") in outcome["refusal"]
    if "moe" in served:
        assert outcome["experts_error"] < rounding(served)


def test_vllm_refuses_block_fp8_whose_joined_layers_would_share_scales(served, followed):
    error = followed[served]["error"]
    assert "qkv_proj' joins matrices of [192, 192, 192] rows" in error and "capture.keep" in error, error
