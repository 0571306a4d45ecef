"""transformers loads, and vLLM follows, a bfloat16 trainer in each quantised format. `--matrix` runs more models."""

import json
import os
import subprocess

import pytest
import torch
import transformers as hf

import refit
from refit.stages.engines.folder import FolderEngine
from tests.peers.engines import zoo
from tests.peers.engines.servers import ENVIRONMENT, PROMPT, Vllm

pytestmark = pytest.mark.timeout(1800)
SCHEMES = ["W4A16", "NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"]
DENSE, MOE = ([f"{kind}-{scheme}" for scheme in SCHEMES] for kind in ("qwen3", "qwen3_moe"))
SIZES = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256}
IN_CI = [*MOE, "qwen3_vl_moe-fp8"]
MORE = [*DENSE, "qwen3_moe-fp8", "qwen3_vl_moe-W4A16", "gpt_oss-W4A16", "gpt_oss-fp8"]


def pytest_generate_tests(metafunc):
    if "followed" in metafunc.fixturenames:
        metafunc.parametrize("served", IN_CI + MORE * metafunc.config.getoption("--matrix", default=False))


def history(folder, name, count):
    """Publishes `count` quantised versions, and pulls each into a folder. Gives the trainer at each."""
    kind, scheme = name.split("-")
    model = zoo.trainer(kind, **SIZES | (zoo.rope(12, 10, 10) if "_vl" in kind else {}))
    capture = ["capture=fp8"] if scheme == "fp8" else ["capture=quantized", f"capture.scheme={scheme}"]
    with refit.publisher(uri := f"uri={folder / 'run'}", *capture) as publisher:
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


# transformers 5.27 cannot read experts in MXFP8, and drops the global scale of those in NVFP4, whoever wrote them.
@pytest.mark.parametrize("name", [*DENSE, "qwen3_moe-W4A16", "qwen3_moe-MXFP4A16", "qwen3_moe-FP8_DYNAMIC"])
def test_transformers_loads_a_pulled_version_to_within_its_rounding(name, tmp_path):
    (trainer,) = history(tmp_path, name, 1)
    model, found = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "step1", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    assert model(torch.tensor([PROMPT])).logits.isfinite().all()  # which decompresses it
    for key, weight in trainer.named_parameters():
        error = (model.get_parameter(key).float() - weight).norm() / weight.float().norm()
        assert 0 < error < rounding(name) if "_proj" in key else error == 0, key


@pytest.fixture(scope="module")
def followed(request, tmp_path_factory):
    """vLLM's outcome for each chosen case."""
    root = tmp_path_factory.mktemp("quantized")
    chosen = (item.callspec.params for item in request.session.items if item.module is request.module)
    names = [parameters["served"] for parameters in chosen if "served" in parameters]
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
