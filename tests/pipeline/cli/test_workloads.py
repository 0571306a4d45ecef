import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.cli.workloads import changed_share, copied, sigma_for, stepped, synthetic
from tests.weights import assert_same_bits

WEIGHTS = synthetic(2e6, 10)


@pytest.mark.parametrize("density", [0.002, 0.01, 0.25, 0.99])
def test_a_step_changes_the_share_that_was_asked_for(density):
    after = next(stepped(WEIGHTS, sigma_for(WEIGHTS, density)))
    assert changed_share(WEIGHTS, after) == pytest.approx(density, rel=0.15)


def test_every_element_can_be_made_to_change():
    after = copied(WEIGHTS)
    workloads.step(after, sigma_for(WEIGHTS, 1), np.random.default_rng(0), every=True)
    assert changed_share(WEIGHTS, after) == 1


def test_changes_fall_on_small_weights_and_go_both_ways():
    after = next(stepped(WEIGHTS, sigma_for(WEIGHTS, 0.01)))
    old, new = (torch.cat([tensor.view(-1) for tensor in own.values()]).float().abs() for own in (WEIGHTS, after))
    changed = old != new
    assert old[changed].median() < old.median() / 10
    assert (new > old)[changed].float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
def test_no_noise_changes_nothing(dtype):
    weights = {"w": torch.cat([torch.randn(50_000), torch.zeros(500), torch.ones(500)]).to(dtype)}
    assert torch.equal(next(stepped(weights, 0.0))["w"].float(), weights["w"].float())


def test_steps_are_seeded_new_tensors_that_keep_ties_and_integers():
    tied = torch.randn(64, 64).bfloat16()
    weights = {"embed": tied, "head": tied.detach(), "count": torch.arange(5), "scale": torch.tensor(0.5)}
    before, steps = copied(weights), stepped(weights, 1e-3, seed=3)
    first, second = next(steps), next(steps)
    assert_same_bits(weights, before)
    assert_same_bits(first, next(stepped(weights, 1e-3, seed=3)))
    assert changed_share(first, second) > 0 and changed_share(first, next(stepped(weights, 1e-3, seed=4))) > 0
    assert second["embed"].data_ptr() == second["head"].data_ptr()
    assert torch.equal(second["count"], weights["count"])


def test_a_synthetic_model_has_the_size_and_the_tensors_asked_for():
    weights = synthetic(1e6, 500)
    assert len(weights) == 500
    assert sum(tensor.nbytes for tensor in weights.values()) == pytest.approx(1e6, rel=0.02)
    with pytest.raises(refit.ConfigError, match="two positive numbers"):
        synthetic(10, 500)


def test_two_checkpoints_come_in_turn_and_must_be_of_one_model(tmp_path):
    after, paths = next(stepped(WEIGHTS, 1e-4)), [str(tmp_path / f"{name}.safetensors") for name in "abc"]
    for weights, path in zip((WEIGHTS, after, synthetic(1e6, 10)), paths, strict=True):
        save_file(weights, path)
    for found, expected in zip(workloads.alternating(*paths[:2]), (WEIGHTS, after, WEIGHTS), strict=False):
        assert_same_bits(found, expected)
    with pytest.raises(refit.ConfigError, match=r"linear0\.weight is .* Give two of one model"):
        next(workloads.alternating(paths[0], paths[2]))


def test_optimizer_steps_change_more_at_a_higher_learning_rate(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    shares = []
    for rate in (1e-7, 1e-5):
        steps = workloads.optimized(str(tmp_path), rate)
        first = next(steps)
        assert_same_bits(first, workloads.checkpoint(str(tmp_path)))
        shares.append(changed_share(first, next(steps)))
    assert 0 < shares[0] < 0.02 < shares[1] < 0.6
