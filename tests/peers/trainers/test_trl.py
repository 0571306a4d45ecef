"""TRL's real trainers, on a tiny Llama."""

import queue

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AttentionInterface
from trl import GRPOConfig, GRPOTrainer
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.experimental.async_grpo.async_rollout_worker import RolloutSample
from trl.experimental.async_grpo.packing import TREE_ATTENTION

from refit.stages.trainers.callback import RefitCallback
from refit.stages.trainers.trl import RefitWeightTransfer
from tests.stages.trainers.models import Follower, save_tiny_llama

STEPS = 3
SETTINGS = {"max_steps": STEPS, "learning_rate": 1e-2, "use_cpu": True, "bf16": False, "report_to": []}
SETTINGS |= {"save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": 4, "num_generations": 4}
PROMPTS = Dataset.from_dict({"prompt": ["a b", "c d", "e f", "g h"]})
adapters = pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def peft_config(lora):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM") if lora else None


def assert_followed_exactly(generator):
    assert generator.exact == [True] * (STEPS + 1)
    assert all(report.changed_bytes for report in generator.reports)


@adapters
def test_grpo_feeds_a_generator_exactly(checkpoint, tmp_path, lora):
    def late_letters(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    uri = tmp_path / "history"
    with Follower(checkpoint, uri) as generator:
        generator.trainer = GRPOTrainer(
            checkpoint,
            late_letters,
            GRPOConfig(str(tmp_path / "out"), max_completion_length=4, **SETTINGS),
            train_dataset=PROMPTS,
            peft_config=peft_config(lora),
            callbacks=[RefitCallback(f"uri={uri}", "capture.dtype=bfloat16", on_published=generator.follow)],
        )
        generator.trainer.train()
    assert_followed_exactly(generator)


class Rollouts:
    """TRL's rollout worker needs vLLM. This one samples from the generator each time that TRL says it is current."""

    def __init__(self, generator):
        self.generator = generator
        self.rollout_buffer, self.metrics_queue = queue.Queue(), queue.Queue()
        self.served = []

    @torch.no_grad()
    def update_model_version(self, model_version):
        self.served.append((model_version, self.generator.subscriber.version))
        model = self.generator.model
        tokens = model.generate(torch.full((16, 2), 3), do_sample=True, min_new_tokens=4, max_new_tokens=4)
        chosen = model(tokens).logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        mask = np.array([0, 0, 1, 1, 1, 1])
        for number, (ids, log_probs) in enumerate(zip(tokens.numpy(), chosen.numpy(), strict=True)):
            advantage = float(ids.sum() - tokens.sum(1).float().mean())
            group = model_version * 100 + number
            sample = RolloutSample([], [], ids, mask, np.pad(log_probs, (1, 0)), advantage, model_version, group, {})
            self.rollout_buffer.put(sample)

    def start(self): ...

    def stop(self): ...

    def check_health(self, stale_after_s):
        raise AssertionError("the trainer ran out of rollouts")


def tree_attention(module, query, key, value, attention_mask, *, scaling=None, **tree):
    """TRL's own is a CUDA kernel."""
    starts, key_starts = tree["tree_cu_seqlens_q"].tolist(), tree["tree_cu_seqlens_k"].tolist()
    visible = torch.zeros(query.shape[2], key.shape[2], dtype=torch.bool)
    for begin, end, first, last in zip(starts, starts[1:], key_starts, key_starts[1:], strict=False):
        for row in range(begin, end):
            visible[row, tree["tree_kv_index"][first : last - (end - 1 - row)].long()] = True
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, scale=scaling)
    return attended.transpose(1, 2), None


@adapters
def test_async_grpo_feeds_a_generator_exactly_before_it_counts_a_version(checkpoint, tmp_path, monkeypatch, lora):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "none")  # TRL asks, for a metric, even on a CPU
    uri = tmp_path / "history"
    with Follower(checkpoint, uri) as generator:
        rollouts = Rollouts(generator)
        generator.trainer = AsyncGRPOTrainer(
            checkpoint,
            args=AsyncGRPOConfig(str(tmp_path / "out"), token_budget=0, weight_sync_steps=1, **SETTINGS),
            train_dataset=PROMPTS,
            peft_config=peft_config(lora),
            rollout_worker=rollouts,
            weight_transfer=RefitWeightTransfer(f"uri={uri}", "capture.dtype=bfloat16", on_published=generator.follow),
        )
        AttentionInterface.register(TREE_ATTENTION, tree_attention)
        generator.trainer.train()
    assert_followed_exactly(generator)
    assert rollouts.served == [(number, f"v{number}") for number in range(1, STEPS + 2)]
