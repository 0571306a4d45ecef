"""A real model, from a trainer into each engine. It runs with --matrix, because it needs four cold starts."""

import pytest
import torch
import transformers

import refit
from refit.stages.backends.weights.checkpoints import locate
from refit.stages.engines.servers import ServerUpdater
from tests.peers.engines.servers import PROMPT, SERVERS

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two AdamW steps on fp32 master weights. Gives the seed, the overrides, and a bf16 checkpoint of the last step."""
    folder, seed = tmp_path_factory.mktemp("smollm"), locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(seed, dtype=torch.float32)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-6), torch.tensor([PROMPT[:8]])
    overrides = [f"uri={folder / 'run'}", f"seed={seed}"]
    with refit.publisher(*overrides, "capture.dtype=bfloat16") as publisher:
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step(), optimizer.zero_grad()
            publisher.publish(model)
    model.bfloat16().save_pretrained(folder / "last")
    return seed, overrides, folder / "last"


@pytest.mark.parametrize("engine", SERVERS)
def test_two_steps_go_in_place_and_equal_a_cold_load(engine, trained, tmp_path):
    seed, overrides, last = trained
    with SERVERS[engine](tmp_path) as server:
        before = server.start(seed).state()
        updater = ServerUpdater(server.driver(), overrides)
        for version in ("v1", "v2"):
            print(report := updater.update(version))
            assert report.in_place == 1 and 0 < report.wire_bytes < report.total_bytes / 20
        after = server.state()
        server.kill()
        assert server.start(last).state() == after
    assert before[0] != after[0] and before[1] != after[1]
