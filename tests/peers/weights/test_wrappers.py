"""Wrappers, adapters and moments crossed, on the real FSDP, DeepSpeed, bitsandbytes and torchao."""

import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import refit
from refit.stages.engines.folder import FolderEngine
from tests.peers.weights import trainings
from tests.stages.weights import ranks
from tests.stages.weights.samples import bits, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore")
on_ranks = partial(ranks.on_ranks, packages=Path(sys.prefix, "trainer-packages"))

CASES = [
    *((wrapper, method) for wrapper in trainings.WRAPPERS for method in ("whole", "lora")),
    *((wrapper, "dora") for wrapper in ("fsdp1, original parameters", "fsdp2", "zero3")),
    *(("bare", method) for method in trainings.QUANTISED),
    *((wrapper, "qlora") for wrapper in ("fsdp1", "fsdp2", "zero3")),
    *((wrapper, "float8") for wrapper in ("bare", "fsdp2")),
]
# These trainers round their activations too, which a generator does not. A step moves the logits by over 1.
TOLERANCES = {"float8": 0.2, "qlora, 8 bits": 0.15, "qlora": 0.1, "qlora, nested": 0.1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny(**trainings.SIZES).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for a kernel on the hub
        yield


@pytest.fixture(scope="module")
def results(checkpoint, tmp_path_factory):
    return on_ranks(2, trainings.run_all, CASES, checkpoint, tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize(("wrapper", "method"), CASES)
def test_at_every_moment_the_trainer_is_untouched_and_the_generator_computes_what_it_does(results, wrapper, method):
    for moments in (rank[wrapper, method] for rank in results):
        assert isinstance(moments, dict), moments
        assert (moments["step"]["trained"] - moments["start"]["trained"]).abs().max() > 1
        for moment, facts in moments.items():
            assert not facts["wrote"], moment
            assert (facts["served"] - facts["trained"]).abs().max() < TOLERANCES.get(method, 1e-4), moment


@pytest.mark.parametrize("wrapper", trainings.WRAPPERS)
def test_a_model_without_adapters_is_published_with_no_collective(results, wrapper):
    assert [facts["calls"] for facts in results[0][wrapper, "whole"].values()] == [0] * 5
    if wrapper in ("fsdp1", "fsdp2", "zero3"):  # the count is live: adapters are gathered
        assert results[0][wrapper, "lora"]["start"]["calls"] > 0


def test_zero3_placeholders_are_refused_and_a_gathered_model_is_whole(checkpoint, tmp_path):
    for refusals in on_ranks(2, trainings.zero3_by_other_routes, checkpoint, tmp_path):
        assert len(refusals) == 3 and all("DeepSpeed engine itself" in refusal for refusal in refusals)
    assert not list((tmp_path / "refused").rglob("*.json"))
    generator = tiny(seed=1, **trainings.SIZES)
    with refit.subscriber(generator, f"uri={tmp_path / 'gathered'}") as subscriber:
        subscriber.sync()
    assert bits(generator) == bits(tiny(**trainings.SIZES))


def test_an_excluded_counter_need_not_be_publishable(tmp_path):
    on_ranks(2, trainings.with_a_partial_counter, tmp_path)
    with refit.subscriber(generator := tiny(seed=1), f"uri={tmp_path}") as subscriber:
        subscriber.sync()
    assert bits(generator) == bits(tiny())


def pulled(uri, folder):
    with refit.subscriber(FolderEngine(folder), f"uri={uri}") as subscriber:
        subscriber.sync()
    return folder


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2", "zero3"])
def test_a_sharded_adapter_published_alone_loads_in_peft(checkpoint, tmp_path, wrapper):
    on_ranks(2, trainings.sharded_adapter, wrapper, checkpoint, tmp_path / "run")
    loaded = peft.PeftModel.from_pretrained(tiny(**trainings.SIZES), pulled(tmp_path / "run", tmp_path / "pulled"))
    assert torch.equal(logits(loaded), logits(trainings.build("lora", checkpoint)))


def test_a_base_that_was_saved_quantised_is_pulled_as_a_dense_checkpoint(checkpoint, tmp_path):
    ((outputs, refusal),) = on_ranks(1, trainings.quantised_checkpoint, checkpoint, tmp_path)
    dense = AutoModelForCausalLM.from_pretrained(pulled(tmp_path / "run", tmp_path / "pulled"))
    torch.testing.assert_close(logits(dense), outputs, atol=1e-4, rtol=0)
    assert "bitsandbytes has quantised" in refusal
