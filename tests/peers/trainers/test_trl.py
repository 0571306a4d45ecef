"""TRL's real trainers and the real vLLM, on a tiny Llama. vLLM's own loader and checksums say what it should hold."""

from types import SimpleNamespace

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

import refit
from refit.pipeline.cli.main import main
from refit.stages.trainers.callback import RefitCallback
from refit.stages.trainers.trl import with_refit
from tests.peers.engines.rig import following, router
from tests.peers.engines.servers import Vllm, until
from tests.peers.trainers.outcomes import held_the_trainers_weights, run
from tests.stages.trainers.guides import blocks, commands, serve_flags
from tests.stages.trainers.models import Follower, save_tiny_llama

AUDIT = "audit_of_a_sync_that_sends_nothing"  # it comes first, while the server holds the checkpoint
SYNCHRONOUS, ASYNCHRONOUS = ["guide", "grpo_lora", "rloo"], ["async_lora", "async_weight_transfer"]
COLOCATED = ["colocate", "colocate_lora_asleep", "colocate_audit"]
SKIPPING = "colocate_audit_of_a_sync_that_skips_a_tensor"
METRICS = {f"refit/{name}" for name in ("wire_bytes", "changed_bytes", "changed_share", "seconds")}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"), hidden_size=64, chat_template=qwen3_chat_template)


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with Vllm(tmp_path_factory.mktemp("server")) as server:
        # This server has no tokenizer, and TRL 1.16's asynchronous trainer does not ask for ids in place of text.
        ids = ["--return-tokens-as-token-ids"] if Vllm.releases == "oldest" else []
        # With --enable-lora, TRL left to itself would send a PEFT model's adapter alone.
        yield server.start(checkpoint, *serve_flags("trl.md"), "--enable-lora", "--max-lora-rank", "8", *ids)


@pytest.fixture(scope="module")
def served(checkpoint, server, tmp_path_factory):
    return run(tmp_path_factory.mktemp("served"), checkpoint, server.url, [AUDIT, *SYNCHRONOUS, *ASYNCHRONOUS])


@pytest.fixture(scope="module")
def colocated(checkpoint, tmp_path_factory):
    return run(tmp_path_factory.mktemp("colocated"), checkpoint, "", [*COLOCATED, SKIPPING, "offline_guide"])


@pytest.mark.parametrize("case", SYNCHRONOUS)
def test_the_server_holds_the_trainers_weights_whenever_it_samples(server, served, case):
    assert held_the_trainers_weights(server, served[case]) == [True] * 3
    logs = served[case].logs
    assert [log["refit/lag"] for log in logs] == [0] * 3 and all(log.keys() >= METRICS for log in logs)
    assert all(0 < log["refit/changed_share"] < 1 and log["refit/pause_seconds"] > 0 for log in logs[1:])


@pytest.mark.parametrize("case", ASYNCHRONOUS)
def test_the_asynchronous_trainer_feeds_the_server_exactly(server, served, case):
    assert held_the_trainers_weights(server, served[case]) == [True] * 3
    assert all(log.keys() >= METRICS for log in served[case].logs)


def test_every_server_behind_a_router_holds_the_trainers_weights_and_the_router_is_refused_as_a_server(
    checkpoint, server, tmp_path, capsys
):
    with Vllm(tmp_path) as second, router([server, second.start(checkpoint, *serve_flags("trl.md"))]) as front:
        assert main(["follow", f"uri={tmp_path / 'run'}", f"engine.url={front.url}"]) == 2
        assert "load balancer" in capsys.readouterr().err
        (result,) = run(tmp_path, checkpoint, f"{front.url},{server.url},{second.url}", ["behind_a_router"]).values()
        for at, each in enumerate([server, second]):
            noted = SimpleNamespace(error=result.error, moments=result.moments[at::2])
            assert held_the_trainers_weights(each, noted) == [True] * 3


def test_the_asynchronous_trainer_counts_a_version_only_once_it_is_served(served):
    assert [moment["counted"] for moment in served["async_lora"].moments] == [0, 1, 2]


def test_an_audit_names_a_server_that_stayed_behind(server, served):
    assert held_the_trainers_weights(server, served[AUDIT]) == [True, False, False]
    assert [log["refit/differing_tensors"] > 0 for log in served[AUDIT].logs] == [False, True, True]
    assert [warning[:26] for warning in served[AUDIT].warnings] == [f"After TRL's sync at step {n}" for n in (1, 2)]


@pytest.mark.parametrize("case", COLOCATED)
def test_a_colocated_vllm_holds_the_trainers_weights_whenever_it_samples(colocated, case):
    result = colocated[case]
    assert result.error is None, result.error
    assert result.moments == [{"exact": True}] * 3 and len(result.logs) == 3
    key = "refit/differing_tensors" if "audit" in case else "refit/lag"
    assert [log[key] for log in result.logs] == [0] * 3


def test_an_audit_stops_training_before_it_samples_with_a_stale_tensor(colocated):
    result = colocated[SKIPPING]
    assert "IntegrityError" in result.error and "'model.norm.weight' is still v1's." in result.error
    assert len(result.moments) == 1


def test_the_loop_of_ones_own_reaches_an_offline_llm(colocated):
    assert (colocated["offline_guide"].error, colocated["offline_guide"].moments) == (None, [{"exact": True}])


def test_the_loop_of_ones_own_reaches_a_server_through_a_follower(checkpoint, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    server.call("/update_weight_version", {"new_version": "none"})
    with following(tmp_path, *commands("own-loop.md", "follow", checkpoint, server.url)[0]):
        exec(blocks("own-loop.md", "python", checkpoint)[0], names)
        until(lambda: server.version() == "v3", "the last version")
    followed = server.checksums()
    names["model"].bfloat16().save_pretrained(tmp_path / "trained")
    server.reload(tmp_path / "trained")
    assert followed == server.checksums() and names["report"].changed_bytes > 0


def without_vllm(trainer_class, checkpoint, folder, **options):
    settings = {"max_steps": 3, "learning_rate": 1e-2, "use_cpu": True, "bf16": False, "report_to": []}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": 4, "num_generations": 4}
    return trainer_class(
        checkpoint,
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        GRPOConfig(str(folder / "out"), max_completion_length=4, **settings),
        train_dataset=Dataset.from_dict({"prompt": ["a b", "c d", "e f", "g h"]}),
        **options,
    )


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=4, target_modules="all-linear")], ids=["whole", "lora"])
def test_the_callback_feeds_a_generator_exactly_from_grpo(checkpoint, tmp_path, adapter):
    uri = tmp_path / "history"
    with Follower(checkpoint, uri) as generator:
        callback = RefitCallback(f"uri={uri}", "capture.dtype=bfloat16", on_published=generator.follow)
        generator.trainer = without_vllm(GRPOTrainer, checkpoint, tmp_path, peft_config=adapter, callbacks=[callback])
        generator.trainer.train()
    assert generator.exact == [True] * 4 and all(report.changed_bytes for report in generator.reports)


def test_a_trainer_that_does_not_use_vllm_is_refused(checkpoint, tmp_path):
    with pytest.raises(refit.ConfigError, match="use_vllm=True"):
        without_vllm(with_refit(GRPOTrainer, f"uri={tmp_path}"), checkpoint, tmp_path)
