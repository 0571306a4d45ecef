"""A real model, from a trainer into each engine. It runs with --matrix, because it needs five cold starts."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from refit.pipeline.cli.main import main
from refit.stages.backends.weights.checkpoints import locate
from tests.peers.engines.rig import following, from_the_readme, naming
from tests.peers.engines.servers import ENVIRONMENT, SERVERS, Vllm, until
from tests.peers.trainers.outcomes import held_the_trainers_weights, run
from tests.stages.trainers.guides import serve_flags

pytestmark = pytest.mark.timeout(1800)

# What the README leaves to its reader. Each step first saves the weights that were published for it.
YOUR_CODE = """
import copy, sys, torch, tests.peers.engines.vision, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
batches = [["Once upon a time"]] * 3

def train_step(model, rollouts):
    copy.deepcopy(model).bfloat16().save_pretrained("published")
    tokens = tokenizer(batches[0][0] + rollouts.choices[0].text, return_tensors="pt").input_ids
    model(tokens, labels=tokens).loss.backward()
    optimizer.step(), optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def smollm():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")


def all_in_place(server):
    return all(
        rank.paths["in_place_bytes"] and not rank.paths["loader_bytes"] for rank in server.driver().ask("status").ranks
    )


@pytest.mark.parametrize("engine", SERVERS)
def test_the_readmes_loop_goes_in_place_and_equals_a_cold_start(engine, smollm, tmp_path):
    """vLLM starts by the README's command. SGLang starts from a pull and has a follower, as docs/engines.md says."""
    history = tmp_path / "run"
    with ExitStack() as stack:
        server = stack.enter_context(SERVERS[engine](tmp_path, tokenizer=True))
        arguments, loop = from_the_readme(history, server.port)
        command = [server.python(), "-c", YOUR_CODE + loop, smollm]
        trainer = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT))
        stack.callback(trainer.kill)
        if engine == "vllm":
            server.start(*arguments, VLLM_CACHE_ROOT=str(tmp_path / "cache"))
        else:
            assert main(["pull", f"uri={history}", "version=v1", f"out={tmp_path / 'model'}"]) == 0
            server.start(tmp_path / "model", "--served-model-name", history)
            stack.enter_context(following(tmp_path, f"uri={history}", *naming(server)))
        assert trainer.wait(900) == 0
        until(lambda: server.version() == "v3", "the last version")
        assert all_in_place(server)
        followed = server.state()
    with SERVERS[engine](tmp_path) as cold:
        assert cold.start(tmp_path / "published").state() == followed
        cold.reload(smollm)
        assert all(first != last for first, last in zip(cold.state(), followed, strict=True))


def test_the_guides_grpo_trainer_samples_on_policy_from_vllm_in_place(smollm, tmp_path):
    with Vllm(tmp_path) as server:
        server.start(smollm, *serve_flags("trl.md"))
        result = run(tmp_path, smollm, server.url, ["guide"])["guide"]
        assert result.error is None and all_in_place(server), result.error
        assert held_the_trainers_weights(server, result) == [True] * 3
    assert [log["refit/lag"] for log in result.logs] == [0] * 3
