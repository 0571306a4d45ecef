"""Real servers follow a LoRA adapter under one name, as docs/guides/lora.md describes.

The reference is PEFT's log-probabilities.
"""

import copy
import re
from contextlib import closing

import peft
import pytest
import torch
import transformers

import refit
from refit.pipeline.cli.main import main
from refit.stages.backends.control.server import Server as ControlPlane
from refit.stages.engines.servers.adapter import AdapterUpdater
from tests.peers.engines.models import checkpoints
from tests.peers.engines.rig import following, naming
from tests.peers.engines.servers import PROMPT, ROOT, SERVERS, until

pytestmark = pytest.mark.timeout(900)
MODULES = ["q_proj", "v_proj", "down_proj"]
FLAGS = {"vllm": [], "sglang": ["--lora-target-modules", *MODULES, "--lora-backend", "torch_native"]}
VARIANTS = [  # PEFT's options, and the engines that cannot serve them
    ({"use_rslora": True}, ()),
    ({"alpha_pattern": {"v_proj": 64}}, ("sglang",)),
    ({"rank_pattern": {"down_proj": 2}}, ("sglang",)),
    ({"modules_to_save": ["norm"]}, ("sglang", "vllm")),
    ({"trainable_token_indices": [3, 10]}, ("sglang", "vllm")),
]


def nudge(model):
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.05 * weight.requires_grad
    return model


def serves_what_peft_computes_or_refuses(server, base, options, refused_by, folder):
    torch.manual_seed(0)
    config, uri = peft.LoraConfig(r=8, lora_alpha=16, target_modules=MODULES, **options), f"uri={folder / 'run'}"
    model, label = nudge(peft.get_peft_model(base.float(), config)), server.version()
    with refit.publisher(uri, "capture=adapter") as publisher:
        publisher.publish(model, version=folder.name)
    with closing(AdapterUpdater(server.driver(mode="abort"), [uri], name="variant", folder=folder)) as updater:
        if server.name in refused_by:
            with pytest.raises(refit.ConfigError, match=rf"would ignore .*: ({next(iter(options))}|'.*norm.weight')"):
                updater.update(folder.name)
            assert server.version() == label and updater.serving().version is None
            return
        updater.update(folder.name)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    top = server.logprobs(adapter="variant")[0]
    pairs = [(key.split(":")[1], top[key]) for key in top] if server.name == "vllm" else [row[1::-1] for row in top]
    assert max(abs(logprob - expected[int(token)]) for token, logprob in pairs) < 0.15  # ignored, they are 1 to 2 off


def a_refused_version_is_not_reported(server, model, folder):
    """The server itself refuses an adapter whose rank is too high."""
    folder.mkdir()
    with ControlPlane() as control:
        shared = [f"uri={folder / 'run'}", "announce=grpc", f"control.address={control.address}"]
        adapter = ["adapter=reported", f"adapter_dir={folder / 'adapters'}", "engine.mode=abort"]
        with (
            following(folder, *shared, *adapter, *naming(server), "max_stale_s=0") as probe,
            refit.publisher(*shared, "capture=adapter") as publisher,
        ):
            publisher.wait(publisher.publish(model := copy.deepcopy(model)).version, quorum=1)
            assert server.version() == "v1"
            model.peft_config["default"].r = 32
            version = publisher.publish(nudge(model)).version
            until(lambda: "must be able to read" in probe(text=True), "the follower's error")
            with pytest.raises(refit.DeadlineError):
                publisher.wait(version, quorum=1, timeout_s=1)
            assert publisher.generators()[0].version == server.version() == "v1"


def from_the_guide(folder, language):
    page = (ROOT / "docs/guides/lora.md").read_text().replace("/data", str(folder))
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.parametrize("engine", SERVERS)
def test_a_server_follows_an_adapter_under_a_stable_name_and_peft_loads_the_same(engine, tmp_path):
    (base,), saved = checkpoints("llama", tmp_path, 1), []
    load = lambda: transformers.AutoModelForCausalLM.from_pretrained(base)  # noqa: E731
    model = peft.get_peft_model(load(), peft.LoraConfig(r=8, lora_alpha=16, target_modules=MODULES))

    def train_one_step(model):
        nudge(model)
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
        for number, (options, refused_by) in enumerate(VARIANTS):
            serves_what_peft_computes_or_refuses(server, load(), options, refused_by, tmp_path / f"variant{number}")
        assert not server.driver().applies_tower_adapters()
        a_refused_version_is_not_reported(server, model, tmp_path / "refused")
    assert len(list((tmp_path / "adapters").glob("*/loaded/*"))) <= 2

    assert main(["pull", overrides[0], f"out={tmp_path}/adapter"]) == 0
    exec(loading, names := {"base": load()})
    prompt = torch.tensor([PROMPT])
    assert torch.equal(names["policy"](prompt).logits, model(prompt).logits)
