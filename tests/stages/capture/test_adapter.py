import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import refit
from refit.pipeline.errors import ConfigError, WeightsError
from refit.stages.capture import AdapterCapture
from refit.stages.engines.folder import FolderEngine
from tests.stages.weights.samples import METHODS, adapted, assemble, bits, drain, logits, step, tiny


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_is_published_as_peft_saves_it(method, tmp_path):
    model = adapted(*METHODS[method])
    result = AdapterCapture()(model)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    saved = bits(load_file(tmp_path / "adapter_model.safetensors"))
    assert bits(assemble(drain(result))) == saved == bits(assemble(drain(AdapterCapture()(tmp_path))))
    assert list(result.files) == ["adapter_config.json"]
    assert json.loads(result.files["adapter_config.json"])["peft_type"] == model.active_peft_config.peft_type


def test_a_pulled_adapter_loads_in_peft_at_each_version(tmp_path):
    model, uri = adapted(*METHODS["embedding"]), f"uri={tmp_path / 'run'}"
    model.add_adapter("ref", peft.LoraConfig(r=4, target_modules=["q_proj"]))
    with (
        refit.publisher(uri, "capture=adapter") as publisher,
        refit.subscriber(FolderEngine(tmp_path / "pulled"), uri) as subscriber,
    ):
        for seed in range(2):
            step({name: value for name, value in model.named_parameters() if value.requires_grad}, seed)
            publisher.publish(model)
            subscriber.sync()
            assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny(), tmp_path / "pulled")), logits(model))


def test_what_is_no_adapter_or_needs_another_base_is_refused(tmp_path):
    with pytest.raises(WeightsError, match="LlamaForCausalLM has none"):
        AdapterCapture()(tiny())
    with pytest.raises(WeightsError, match="got a dict"):
        AdapterCapture()({})
    with pytest.raises(ConfigError, match=r"needs a folder with adapter_config\.json"):
        AdapterCapture()(tmp_path)
    pissa = adapted("llama", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"))
    pissa.save_pretrained(tmp_path)
    for source in (pissa, tmp_path):
        with pytest.raises(WeightsError, match="'pissa' has changed the base"):
            AdapterCapture()(source)


def test_embeddings_that_were_grown_go_with_the_adapter_as_peft_saves_them(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(41, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "adapter_model.safetensors")
    assert len(saved["base_model.model.lm_head.weight"]) == 41
    assert bits(assemble(drain(AdapterCapture()(model)))) == bits(saved)
