"""A real model, from a trainer into each engine. It runs with --matrix, because it needs five cold starts."""

import pytest

from refit.stages.backends.weights.checkpoints import locate
from tests.peers.engines.rig import following, naming
from tests.peers.engines.servers import SERVERS, Vllm, until
from tests.peers.trainers.outcomes import held_the_trainers_weights, run
from tests.stages.trainers.guides import blocks, serve_flags

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def smollm():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")


def all_in_place(server):
    return all(
        rank.paths["in_place_bytes"] and not rank.paths["loader_bytes"] for rank in server.driver().ask("status").ranks
    )


@pytest.mark.parametrize("engine", SERVERS)
def test_the_guides_loop_goes_in_place_and_equals_a_cold_start(engine, smollm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SERVERS[engine](tmp_path) as server:
        before = server.start(smollm).state()
        with following(tmp_path, "uri=runs/loop", *naming(server)):
            exec(blocks("own-loop.md", "python", smollm)[0], names := {})
            until(lambda: server.version() == "v3", "the last version")
        assert all_in_place(server)
        after = server.state()
        server.kill()
        names["model"].bfloat16().save_pretrained(tmp_path / "last")
        assert server.start(tmp_path / "last").state() == after
    assert before[0] != after[0] and before[1] != after[1]


def test_the_guides_grpo_trainer_samples_on_policy_from_vllm_in_place(smollm, tmp_path):
    with Vllm(tmp_path) as server:
        server.start(smollm, *serve_flags("trl.md"))
        result = run(tmp_path, smollm, server.url, ["guide"])["guide"]
        assert result.error is None and all_in_place(server), result.error
        assert held_the_trainers_weights(server, result) == [True] * 3
    assert [log["refit/lag"] for log in result.logs] == [0] * 3
