"""Real servers follow a LoRA adapter under one name, as docs/guides/lora.md describes."""

import re

import peft
import pytest
import torch
import transformers

import refit
from refit.pipeline.cli.main import main
from tests.peers.engines.models import checkpoints
from tests.peers.engines.rig import following, naming
from tests.peers.engines.servers import PROMPT, ROOT, SERVERS, until

pytestmark = pytest.mark.timeout(900)
MODULES = ["q_proj", "v_proj", "down_proj"]
FLAGS = {"vllm": [], "sglang": ["--lora-target-modules", *MODULES, "--lora-backend", "torch_native"]}


def from_the_guide(folder, language):
    page = (ROOT / "docs/guides/lora.md").read_text().replace("/data", str(folder))
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.parametrize("engine", SERVERS)
def test_a_server_follows_an_adapter_under_a_stable_name_and_peft_loads_the_same(engine, tmp_path):
    (base,), saved = checkpoints("llama", tmp_path, 1), []
    load = lambda: transformers.AutoModelForCausalLM.from_pretrained(base)  # noqa: E731
    model = peft.get_peft_model(load(), peft.LoraConfig(r=8, lora_alpha=16, target_modules=MODULES))

    def train_one_step(model):
        for weight in model.parameters():
            weight.data += torch.randn_like(weight) * 0.05 * weight.requires_grad
        saved.append(tmp_path / f"saved{len(saved)}")
        model.save_pretrained(saved[-1])

    publishing, loading = from_the_guide(tmp_path, "python")
    typed = next(line for line in "".join(from_the_guide(tmp_path, "sh")).splitlines() if "follow" in line).split()
    overrides = [each for each in typed[2:] if not each.startswith("engine")]
    exec(publishing, {"model": model, "train_one_step": train_one_step})

    with SERVERS[engine](tmp_path) as server:
        flags = ["--enable-lora", "--max-lora-rank", "8", *FLAGS[engine]]
        plain = server.start(base, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1").logprobs()
        seen, mode = [], ["engine.mode=abort"] if engine == "sglang" else []
        with following(tmp_path, *overrides, *naming(server), *mode) as probe:
            with refit.publisher(overrides[0], "capture=adapter") as publisher:
                for version in ("v3", "v4", "v5"):
                    until(lambda: probe() == 200 and server.version() == version, version)  # noqa: B023
                    seen.append(server.logprobs(adapter="policy"))
                    if version != "v5":
                        train_one_step(model), publisher.publish(model)
            server.unload("policy")
            until(lambda: server.driver().adapter_folder("policy") and probe() == 200, "the adapter's return")
            assert server.logprobs(adapter="policy") == seen[-1]
        for number, logprobs in enumerate(seen, 2):
            server.driver().load_adapter(f"own{number}", str(saved[number]))
            assert server.logprobs(adapter=f"own{number}") == logprobs
        assert server.logprobs() == plain != seen[0] != seen[1] != seen[2]
    assert len(list((tmp_path / "adapters").glob("*/loaded/*"))) <= 2

    assert main(["pull", overrides[0], f"out={tmp_path}/adapter"]) == 0
    exec(loading, names := {"base": load()})
    prompt = torch.tensor([PROMPT])
    assert torch.equal(names["policy"](prompt).logits, model(prompt).logits)
