import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import refit
from refit.pipeline.errors import ConfigError, DeadlineError
from refit.stages.backends.control.server import Server
from refit.stages.engines.folder import FolderEngine
from refit.stages.trainers.callback import RefitCallback
from tests.stages.trainers.models import Follower, save_tiny_llama


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def trainer(checkpoint, folder, callback, **arguments):
    tokens = torch.randint(3, 16, (8, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    usual = {"max_steps": 5, "learning_rate": 1e-3, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    settings = TrainingArguments(folder / "out", disable_tqdm=True, **usual | arguments)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    return Trainer(model, settings, train_dataset=rows, eval_dataset=rows, callbacks=[callback])


def test_the_start_every_second_step_and_the_end_reach_a_generator_exactly(checkpoint, tmp_path):
    uri = tmp_path / "history"
    with Follower(checkpoint, uri) as generator:
        options = {"every": 2, "version": "step-{step}", "on_published": generator.follow}
        generator.trainer = trainer(
            checkpoint, tmp_path, RefitCallback(f"uri={uri}", "capture.dtype=bfloat16", **options)
        )
        generator.trainer.train()
    assert [report.version for report in generator.reports] == ["step-0", "step-2", "step-4", "step-5"]
    assert all(generator.exact) and all(report.changed_bytes for report in generator.reports)


def test_the_best_model_is_published_when_the_trainer_goes_back_to_it(checkpoint, tmp_path):
    uri = tmp_path / "history"
    # With the highest loss counted as best, the trainer ends on its first step's weights.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    often = {"max_steps": 2, "eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    with Follower(checkpoint, uri) as generator:
        callback = RefitCallback(f"uri={uri}", "capture.dtype=bfloat16", on_published=generator.follow)
        generator.trainer = trainer(checkpoint, tmp_path, callback, **best, **often)
        generator.trainer.train()
    assert generator.exact == [True] * 4 and generator.reports[-1].changed_bytes


def test_with_wait_training_does_not_run_ahead_of_a_generator(checkpoint, tmp_path):
    with Server() as server:
        shared = [f"uri={tmp_path / 'history'}", "announce=grpc", f"control.address={server.address}"]
        callback = RefitCallback(*shared, "timeout_s=2", wait=True)
        held = trainer(checkpoint, tmp_path, callback)
        idle = AutoModelForCausalLM.from_pretrained(checkpoint)
        with refit.subscriber(idle, *shared, "name=idle"), pytest.raises(DeadlineError, match="idle"):
            held.train()
        callback.close()
    assert held.state.global_step == 0


def test_a_quorum_lets_training_pass_an_idle_generator_and_its_lag_reaches_the_loggers(checkpoint, tmp_path):
    class Logger(TrainerCallback):
        """It stands before the RefitCallback, as W&B's and TensorBoard's do."""

        def on_log(self, *_, logs, **__):
            seen.append(dict(logs))

    seen, (busy, idle) = [], (AutoModelForCausalLM.from_pretrained(checkpoint) for _ in range(2))
    with Server() as server:
        shared = [f"uri={tmp_path / 'history'}", "announce=grpc", f"control.address={server.address}"]
        with refit.subscriber(busy, *shared, "name=busy") as first, refit.subscriber(idle, *shared) as second:

            def follow(report):
                reports.append(report)
                for subscriber in (first, second) if report.version == "v1" else (first,):
                    subscriber.sync(report.version)

            reports, run = [], trainer(checkpoint, tmp_path, Logger(), max_steps=3, logging_steps=1)
            run.add_callback(RefitCallback(*shared, quorum=1, on_published=follow))
            run.train()
    assert [logs["refit/lag"] for logs in seen[1:3]] == [2, 3] and seen[2]["refit/pause_seconds"] > 0
    assert seen[2]["refit/wire_bytes"] == reports[3].wire_bytes and seen[2]["refit/seconds"] == reports[3].seconds
    assert seen[2]["refit/changed_share"] == reports[3].changed_bytes / reports[3].total_bytes


@pytest.mark.parametrize(("options", "warns"), [({}, True), ({"on_published": id}, False)])
def test_feeding_trls_server_without_waiting_for_it_is_called_off_policy(checkpoint, tmp_path, caplog, options, warns):
    run = trainer(checkpoint, tmp_path, RefitCallback(f"uri={tmp_path / 'history'}", **options), max_steps=1)
    run.args.use_vllm, run.args.vllm_mode = True, "server"
    run.train()
    assert ("training is off-policy" in caplog.text) == warns


@pytest.mark.parametrize(
    ("options", "named"), [({"every": 0}, "every"), ({"quorum": 0}, "quorum"), ({"version": "latest"}, "{step}")]
)
def test_bad_options_are_refused_before_training(options, named):
    with pytest.raises(ConfigError, match=named):
        RefitCallback("uri=unused", **options)


def test_the_tokenizer_is_published_as_the_trainer_has_changed_it(tmp_path):
    base, uri = save_tiny_llama(tmp_path / "base", chat_template="OLD"), f"uri={tmp_path / 'run'}"
    training = trainer(base, tmp_path, RefitCallback(uri), max_steps=1)
    training.callback_handler.processing_class = tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = "NEW"
    training.train()
    with refit.subscriber(FolderEngine(tmp_path / "pulled"), uri) as subscriber:
        subscriber.sync()
    pulled = AutoTokenizer.from_pretrained(tmp_path / "pulled")
    assert (pulled.encode("<think>"), pulled.chat_template) == ([16], "NEW")
