import json

import torch
from safetensors.torch import load_file

import refit
from tests.pipeline.cli.commands import ok
from tests.stages.trainers.guides import blocks, commands
from tests.stages.trainers.models import as_served, same_bits, save_tiny_llama


def test_the_fp8_guide_gives_a_quantised_checkpoint_and_then_a_delta_on_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, names = save_tiny_llama(tmp_path / "model"), {}
    for command in ("publish", "pull"):
        ok(command, *commands("fp8.md", command, model)[0])
    served = load_file("qwen3-fp8/model.safetensors")
    assert served["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert json.loads((tmp_path / "qwen3-fp8/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    exec(blocks("fp8.md", "python", model)[0], names)
    with refit.subscriber(served, "uri=runs/fp8") as subscriber:
        assert subscriber.check("v1").matches and names["report"].base == "v1"
        assert 0 < subscriber.sync().changed_bytes < names["report"].total_bytes / 4


def test_the_sender_for_other_frameworks_feeds_a_generator(tmp_path):
    names = {}
    exec(blocks("other-frameworks.md", "python")[0], names)
    sender, trained = names["WeightSender"](f"uri={tmp_path}"), torch.nn.Linear(4, 4)
    with (
        sender.publisher,
        refit.subscriber(served := torch.nn.Linear(4, 4).bfloat16(), f"uri={tmp_path}") as subscriber,
    ):
        assert sender.send(trained, step=7)["refit/wire_bytes"] > 0
        assert subscriber.sync().metadata == {"step": 7}
    assert same_bits(served.state_dict(), as_served(trained))
