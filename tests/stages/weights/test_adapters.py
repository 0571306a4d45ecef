import json

import peft
import pytest
import torch

import refit
from refit.pipeline.errors import WeightsError
from refit.stages.backends.weights import adapters
from refit.stages.backends.weights.boxes import Partition, flat_boxes
from refit.stages.backends.weights.modules import Walk
from refit.stages.capture import Capture
from refit.stages.engines.module import as_engine
from tests.stages.weights.samples import (
    ATTENTION,
    METHODS,
    adapted,
    assemble,
    bits,
    drain,
    logits,
    schema_of,
    tiny,
    write,
)

_WIDE = {"hidden_size": 72, "intermediate_size": 50}  # so that the kernel multiplies some of the factors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", METHODS)
def test_adapters_are_merged_as_peft_merges_them_and_the_base_is_untouched(method, dtype):
    model = adapted(*METHODS[method], dtype)
    before, outputs = bits(model), logits(model)
    published = bits(assemble(drain(Capture()(model))))
    assert bits(model) == before
    assert torch.equal(logits(model), outputs)
    assert published == bits(assemble(drain(Capture()(model.merge_and_unload()))))
    assert published != bits(assemble(drain(Capture()(tiny(METHODS[method][0], dtype=dtype)))))


@pytest.mark.parametrize("adapter", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16, torch.float16])
def test_plain_lora_has_pefts_bits_in_any_dtypes_without_a_stand_in(base, adapter, monkeypatch):
    model = adapted("qwen2", peft.LoraConfig(r=16, lora_alpha=7, target_modules="all-linear"), base, **_WIDE)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data = (parameter * torch.randn_like(parameter)).to(adapter)
    monkeypatch.delattr("refit.stages.backends.weights.adapters._StandIns")
    assert bits(assemble(drain(Capture()(model)))) == bits(model.merge_and_unload())


@pytest.mark.parametrize("rank", [1, 7, 16, 32, 33])
@pytest.mark.parametrize("trained", [False, True])
def test_plain_lora_has_pefts_bits_at_any_rank_and_shape(rank, trained):
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in [(1, 1), (333, 1), (1, 70), (521, 193)]))
    config = peft.LoraConfig(r=rank, lora_alpha=7, target_modules=list("0123"), init_lora_weights=not trained)
    model = peft.get_peft_model(layers.bfloat16(), config)
    for layer in layers:
        layer.lora_A.default.weight.data[:, 0] = -1  # times a new `lora_B`, each term is -0.0
        layer.base_layer.weight.data[0] = -0.0
    assert bits(assemble(drain(Capture()(model)))) == bits(model.merge_and_unload())


@pytest.mark.parametrize(("start", "stop"), [(5 * 72, 50 * 72), (7 * 72, 9 * 72), (100, 3000), (0, 0)])
def test_a_rank_with_a_run_of_the_weight_gets_pefts_bits_for_that_run(start, stop):
    config = peft.LoraConfig(r=16, lora_alpha=7, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(72, 50, bias=False)).bfloat16(), config)
    walk, run = Walk(model), slice(start, stop)
    base = walk.adapted["0."].base_layer
    held = flat_boxes(base.weight.detach().view(-1)[run], start, (50, 72))
    walk._placed[base] = {"weight": Partition((50, 72), held, torch.bfloat16, base.weight.device, None)}  # as by FSDP
    found = adapters.merged(walk, "0.", torch.bfloat16)["0.weight"].held
    expected = model.merge_and_unload()[0].weight.view(-1)[run]
    assert [offset for offset, _ in found] == [offset for offset, _ in held]
    assert [value for _, box in found for value in box.flatten().tolist()] == expected.tolist()


def test_torch_multiplies_the_factors_where_its_blas_sums_in_another_order(monkeypatch):
    model = adapted("qwen2", peft.LoraConfig(r=16, target_modules="all-linear"), **_WIDE)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.normal_()  # so that the sums are rounded
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda up, down: torch.mm(up.flip(1), down.flip(0)))
    monkeypatch.setattr(adapters, "_kernel_suits", adapters._kernel_suits.__wrapped__)
    assert bits(assemble(drain(Capture()(model)))) == bits(model.merge_and_unload())


def test_a_trainer_can_free_the_storage_of_weights_that_were_merged(tmp_path):
    model = adapted(*METHODS["lora"], torch.bfloat16)
    with refit.publisher(f"uri={tmp_path}") as publisher:
        for _ in range(2):
            publisher.publish(model)
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())


def test_merged_layers_come_in_the_order_of_their_chunks_so_that_few_are_open():
    model = adapted("llama", peft.LoraConfig(r=2, target_modules="all-linear"), num_hidden_layers=11)
    names = [shard.name for bucket in Capture()(model).buckets for shard in bucket]
    assert len(names) > 11 * 7 and names == sorted(names)


def test_the_merged_weight_is_w_plus_s_b_a():
    model = adapted(*METHODS["lora"])
    layer = model.base_model.model.model.layers[1].mlp.up_proj
    expected = layer.base_layer.weight + 3 * (layer.lora_B["default"].weight @ layer.lora_A["default"].weight)
    assert torch.equal(assemble(drain(Capture()(model)))["model.layers.1.mlp.up_proj.weight"], expected)


def test_adapters_that_are_merged_already_or_disabled_are_not_added():
    model = adapted(*METHODS["lora"])
    expected = bits(assemble(drain(Capture()(model))))
    with model.disable_adapter():
        assert bits(assemble(drain(Capture()(model)))) == bits(tiny())
    model.merge_adapter()
    assert bits(assemble(drain(Capture()(model)))) == expected


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_a_tied_head_unties_it():
    model = adapted("llama", peft.LoraConfig(r=2, target_modules=["lm_head"]), tie_word_embeddings=True)
    result, target = Capture()(model), tiny(seed=1)
    write(as_engine(target), assemble(drain(result)))
    torch.testing.assert_close(logits(target), logits(model))
    assert json.loads(result.files["config.json"])["tie_word_embeddings"] is False


def test_a_learned_prompt_is_refused():
    model = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(WeightsError, match="learns a prompt"):
        Capture()(model)


def test_a_generator_with_active_adapters_is_refused():
    with pytest.raises(WeightsError, match="active PEFT adapters"):
        as_engine(adapted(*METHODS["lora"])).shards(schema_of(tiny().state_dict()))


def test_a_tied_base_is_the_seed_of_a_model_whose_adapter_parts_the_tie(tmp_path):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=ATTENTION, modules_to_save=["lm_head"])
    model, generator = adapted("llama", config, tie_word_embeddings=True), tiny(seed=1, tie_word_embeddings=False)
    settings = [f"uri={tmp_path / 'run'}", f"seed={tmp_path / 'base'}"]
    with refit.publisher(*settings) as publisher, refit.subscriber(generator, *settings) as subscriber:
        assert publisher.publish(model).base == "v0"
        subscriber.sync()
    assert torch.equal(logits(generator), logits(model.merge_and_unload()))


def test_adapters_that_are_turned_on_later_are_refused_too():
    model, schema = adapted(*METHODS["lora"]), schema_of(tiny().state_dict())
    engine = as_engine(model)
    with model.disable_adapter():
        assert engine.shards(schema)
    with pytest.raises(WeightsError, match="active PEFT adapters"):
        engine.shards(schema)
