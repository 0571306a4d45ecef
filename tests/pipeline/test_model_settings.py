"""A version whose config changes what the model computes."""

import json

import pytest
import torch
import transformers

import refit

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


def llama(theta=1e4, **settings):
    settings = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}} | settings
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings))


def publish(folder, weights):
    with refit.publisher(f"uri={folder}") as publisher:
        publisher.publish(weights)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"theta": 1e6}, "rope_theta from 10000.0 to 1000000.0"),
        ({"rope_parameters": YARN}, "rope_type from 'default' to 'yarn'"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps from 1e-06 to 0.001"),
    ],
)
def test_a_changed_setting_is_refused_by_name_until_the_generator_starts_with_it(tmp_path, change, named):
    publish(tmp_path, first := llama())
    with refit.subscriber(generator := llama(), f"uri={tmp_path}") as subscriber:
        subscriber.sync()
        publish(tmp_path, llama(**change))
        with pytest.raises(refit.WeightsError, match=named):
            subscriber.sync()
        assert subscriber.version == "v1" and torch.equal(generator.lm_head.weight, first.lm_head.weight)
    with refit.subscriber(llama(), f"uri={tmp_path}") as restarted, pytest.raises(refit.WeightsError, match=named):
        restarted.sync()
    with refit.subscriber(llama(**change), f"uri={tmp_path}") as subscriber:
        assert subscriber.sync().version == "v2"
        with pytest.raises(refit.WeightsError, match="cannot take up"):
            subscriber.sync("v1")


def test_harmless_keys_and_a_setting_that_the_operator_overrode_are_not_refused(tmp_path):
    publish(tmp_path, llama())
    with refit.subscriber(llama(theta=5e5, rms_norm_eps=1e-3), f"uri={tmp_path}") as subscriber:
        subscriber.sync()
        publish(tmp_path, llama(theta=1e6, use_cache=False, attention_dropout=0.1, pad_token_id=3, added_later=1))
        assert subscriber.sync().version == "v2"


def test_the_same_rotary_settings_in_an_older_spelling_are_no_change(tmp_path):
    llama().save_pretrained(saved := tmp_path / "saved")
    config = json.loads((saved / "config.json").read_text())
    del config["rope_parameters"]
    (saved / "config.json").write_text(json.dumps(config | {"rope_theta": 10000, "rope_scaling": None}))
    publish(tmp_path / "run", llama())
    publish(tmp_path / "run", saved)
    with refit.subscriber(llama(), f"uri={tmp_path / 'run'}") as subscriber:
        assert subscriber.sync().version == "v2"
