"""Weights as trainers really hold them, from `publish` to a generator, through each graph."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import AutoModelForCausalLM

import refit
from tests.stages.weights import test_checkpoints as checkpoints
from tests.stages.weights.samples import GRAPHS, bits, logits, step, tiny


@pytest.fixture(params=GRAPHS)
def where(request, tmp_path):
    return f"uri={tmp_path / 'store'}", f"graph={request.param}"


def send(where, *versions, overrides=()):
    with refit.publisher(*where, *overrides) as publisher:
        return [publisher.publish(weights) for weights in versions][-1]


def receive(where, target):
    with refit.subscriber(target, where[0]) as subscriber:
        subscriber.sync()
    return target


def test_one_copy_of_tied_weights_travels_and_the_tie_survives(where):
    trainer, generator = (tiny(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    with refit.publisher(*where) as publisher, refit.subscriber(generator, where[0]) as subscriber:
        for seed in range(3):
            step(trainer, seed)
            assert publisher.publish(trainer).total_bytes == sum(p.nbytes for p in trainer.parameters())
            subscriber.sync()
            assert torch.equal(logits(generator), logits(trainer))
    assert generator.lm_head.weight is generator.model.embed_tokens.weight
    assert bits(receive(where, tiny(seed=2))) == bits(trainer)  # an untied generator gets both


def test_a_tied_generator_takes_both_names_from_an_iterator(where):
    first, trainer = (tiny(tie_word_embeddings=True) for _ in range(2))
    step(trainer)
    send(where, *(iter(model.state_dict().items()) for model in (first, trainer)))
    assert bits(receive(where, tiny(seed=1, tie_word_embeddings=True))) == bits(trainer)


def test_a_part_of_a_model_goes_into_a_mapping_of_that_part(where):
    trainer, generator = tiny(), tiny(seed=1)
    send(where, trainer, overrides=["capture.include=[*.mlp.*]", "capture.exclude=*.0.*"])
    with pytest.raises(refit.RefitError, match=r"embed_tokens\.weight. is not in it"):
        receive(where, generator)
    receive(where, {name: tensor for name, tensor in generator.state_dict().items() if ".1.mlp." in name})
    assert bits(generator.model.layers[1].mlp) == bits(trainer.model.layers[1].mlp)


def test_a_head_that_differs_under_a_tied_config_is_never_dropped(where):
    trainer, tied = (tiny(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    trainer.lm_head.weight = nn.Parameter(trainer.lm_head.weight + 1)
    send(where, trainer)
    assert bits(receive(where, tiny(seed=1))) == bits(trainer)
    before = bits(tied)
    with pytest.raises(refit.RefitError, match=r"lm_head\.weight"):
        receive(where, tied)
    assert bits(tied) == before


def test_masters_are_cast_before_the_diff_and_a_named_exception_stays_exact(where):
    masters = {"w": torch.ones(64, 64), "router.bias": torch.tensor([1 + 2**-20])}
    with refit.publisher(*where, "capture.dtype=bfloat16", "capture.keep=[router.*]") as publisher:
        publisher.publish(masters)
        masters["w"] += 2**-12  # too little for bf16
        masters["w"][3, 5] = 2
        assert publisher.publish(masters).changed_bytes == 2 or where[1] == "graph=full"
    expected = {"w": masters["w"].bfloat16(), "router.bias": masters["router.bias"]}
    assert bits(receive(where, {name: torch.zeros_like(t) for name, t in expected.items()})) == bits(expected)
    with pytest.raises(refit.RefitError, match=r"router\.bias"):
        receive(where, {name: torch.zeros_like(t, dtype=torch.bfloat16) for name, t in expected.items()})


def test_a_wrapped_trainer_continues_the_bare_models_history(where):
    trainer = tiny()
    with refit.publisher(*where) as publisher:
        publisher.publish(trainer)
        step(trainer)
        expected = bits(trainer)
        apply_activation_checkpointing(trainer, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
        publisher.publish(torch.compile(trainer, backend="eager"))
    generator = tiny(seed=1)
    receive(where, torch.compile(generator, backend="eager"))
    assert bits(generator) == expected


def merging_then_unmerging(tensors):
    for name, tensor in tensors.items():
        yield name, tensor.add_(8)
        tensor.sub_(8)


def reusing_a_buffer(tensors):
    buffer = torch.empty(300)
    for name, tensor in tensors.items():
        yield [(name, buffer.copy_(tensor + 8))]


@pytest.mark.parametrize("iterate", [merging_then_unmerging, reusing_a_buffer])
def test_the_generator_gets_what_an_iterator_yielded(where, iterate):
    tensors = {f"t{i}": torch.arange(300.0) * i for i in range(40)}
    send(where, tensors, iterate(tensors))
    target = receive(where, {name: torch.zeros(300) for name in tensors})
    assert bits(target) == bits({name: tensor + 8 for name, tensor in tensors.items()})


def test_a_peft_model_publishes_merged_weights_and_keeps_its_base(where, tmp_path):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base, generator = (AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2))
    trainer = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    before = bits(trainer)
    assert send(where, trainer, overrides=[f"seed={tmp_path / 'base'}"]).version == "v1"
    assert bits(trainer) == before
    assert bits(receive(where, generator)) == bits(trainer.merge_and_unload())


@pytest.mark.parametrize("layout", ["one file", "shards", "indexed shards", "bin"])
def test_a_checkpoint_is_published_as_it_was_saved(where, layout, tmp_path):
    send(where, f"{checkpoints.save(tmp_path / 'lr=1, café', layout)}/")
    target = {name: torch.zeros_like(tensor) for name, tensor in checkpoints.TENSORS.items()}
    assert bits(receive(where, target)) == bits(checkpoints.TENSORS)


def test_a_bin_with_both_tied_names_is_a_seed_for_its_model(where, tmp_path):
    trainer = tiny(tie_word_embeddings=True)
    torch.save(trainer.state_dict(), tmp_path / "pytorch_model.bin")
    generator = tiny(tie_word_embeddings=True)
    step(trainer)
    send(where, trainer, overrides=[f"seed={tmp_path}"])
    assert bits(receive(where, generator)) == bits(trainer)


def test_packed_experts_travel_under_their_checkpoint_names(where, tmp_path):
    first, trainer = tiny("mixtral"), tiny("mixtral")
    step(trainer)
    send(where, first, trainer)
    trainer.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert bits(receive(where, {name: torch.zeros_like(tensor) for name, tensor in saved.items()})) == bits(saved)
    assert bits(receive(where, tiny("mixtral", seed=1))) == bits(trainer)


def test_a_model_refuses_a_tensor_that_from_pretrained_would_report(where):
    send(
        where,
        tiny().state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2), "v_head": torch.ones(2)},
    )
    with pytest.raises(refit.RefitError, match="v_head") as caught:
        receive(where, tiny(seed=1))
    assert "inv_freq" not in str(caught.value)


def full_version(tmp_path, weights, *overrides):
    send([f"uri={tmp_path}", "graph=full"], weights, overrides=overrides)
    return tmp_path / "v1"


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("qwen3_moe", False), ("gpt2", True)])
def test_a_full_version_loads_with_from_pretrained(kind, tied, tmp_path):
    trainer = tiny(kind, tie_word_embeddings=tied)
    loaded = AutoModelForCausalLM.from_pretrained(full_version(tmp_path, trainer, "capture.dtype=bfloat16"))
    assert bits(loaded) == bits(trainer.bfloat16())


def test_a_full_fp8_version_loads_with_from_pretrained(tmp_path):
    trainer = tiny()
    loaded = AutoModelForCausalLM.from_pretrained(full_version(tmp_path, trainer, "capture=fp8", "capture.block=[4,4]"))
    assert bits(loaded) != bits(trainer)
    torch.testing.assert_close(loaded.float().state_dict(), trainer.state_dict(), rtol=2**-4 + 2**-7, atol=1e-5)


@pytest.mark.gpu
def test_packed_experts_go_from_one_gpu_model_to_another(where):
    first, trainer = tiny("mixtral").cuda(), tiny("mixtral").cuda()
    step(trainer)
    send(where, first, trainer, overrides=["capture.dtype=bfloat16"])
    assert bits(receive(where, tiny("mixtral", seed=1).cuda().bfloat16())) == bits(trainer.bfloat16())


@pytest.mark.parametrize(("dtype", "warnings"), [("null", 1), ("bfloat16", 0)])
def test_dense_deltas_of_master_weights_are_explained_once(tmp_path, caplog, dtype, warnings):
    weights = {"w": torch.ones(256)}
    with refit.publisher(f"uri={tmp_path}", f"capture.dtype={dtype}") as publisher:
        for _ in range(3):
            weights["w"] *= 2  # dense in bf16 too, where no cast would help
            publisher.publish(weights)
    assert caplog.text.count("capture.dtype=bfloat16") == warnings
