"""Seeds as people have them: whatever `from_pretrained` made the trainer from."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration

import refit
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import bits, step, tiny

NORM = "model.norm.weight"
SAVED_AS = {
    "spare tensors": lambda tensors: tensors | {"mtp.fc.weight": torch.ones(4, 4), "value_head.bias": torch.ones(1)},
    "other dtypes": lambda tensors: tensors | {NORM: tensors[NORM].float() + 2**-12},
    "the body's names": lambda tensors: {name.removeprefix("model."): value for name, value in tensors.items()},
}


def saved(folder, change=dict, **changes):
    tiny(dtype=torch.bfloat16, **changes).save_pretrained(folder)
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def synced(target, *settings):
    with refit.subscriber(target, *settings) as subscriber:
        subscriber.sync()
    return target


@pytest.mark.parametrize(
    ("change", "loader", "dtype"),
    [
        *((change, AutoModelForCausalLM, "auto") for change in SAVED_AS.values()),
        (dict, AutoModelForCausalLM, torch.float32),
        (dict, AutoModel, "auto"),
    ],
    ids=[*SAVED_AS, "loaded wider", "loaded without its head"],
)
def test_the_checkpoint_that_a_model_was_loaded_from_is_its_seed(tmp_path, change, loader, dtype):
    base = saved(tmp_path / "base", change, tie_word_embeddings=True)
    trainer, loaded, blank = (loader.from_pretrained(base, dtype=dtype) for _ in range(3))
    step(blank, seed=5, share=1)
    trainer.get_input_embeddings().weight.data[3, 2] += 1
    uri = f"uri={tmp_path / 'run'}"
    with refit.publisher(uri, f"seed={base}") as publisher:
        report = publisher.publish(trainer)
    assert (report.base, report.changed_bytes) == ("v0", trainer.dtype.itemsize)
    assert bits(synced(loaded, uri)) == bits(synced(blank, uri, f"seed={base}")) == bits(trainer)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: {name: value for name, value in tensors.items() if name != NORM}, "norm.weight' is missing"),
        (lambda tensors: tensors | {NORM: torch.ones(3)}, r"norm.weight' is BF16 \(3,\), not BF16 \(16,\)"),
        (lambda tensors: tensors | {NORM: torch.ones(16).long()}, "norm.weight' is I64"),
        (lambda tensors: {"other": torch.ones(3)}, "is missing"),
    ],
)
def test_another_models_checkpoint_is_refused(tmp_path, change, said):
    settings = f"uri={tmp_path / 'run'}", f"seed={saved(tmp_path / 'base', change)}"
    with refit.publisher(*settings) as publisher, pytest.raises(refit.WeightsError, match=f"not this model.*{said}"):
        publisher.publish(tiny(dtype=torch.bfloat16))


def publish_trainable(settings, form, restarts):
    """Two steps in which the embedding and the first layer are frozen. Gives the trainer's bits."""
    trainer = tiny(dtype=torch.bfloat16, tie_word_embeddings=True)
    trainable = {name: value for name, value in trainer.named_parameters() if "embed" not in name and ".0." not in name}
    for run in range(restarts):
        with refit.publisher(*settings) as publisher:
            for seed in range(2):
                step(trainable, seed + 2 * run)
                assert publisher.publish(form(trainable.items())).base is not None
    return bits(trainer)


@pytest.mark.parametrize(("ranks", "form"), [(1, dict), (1, iter), (2, iter)])
def test_where_only_trainable_tensors_are_sent_the_rest_is_the_seeds(tmp_path, caplog, ranks, form):
    settings = f"uri={tmp_path / 'run'}", f"seed={saved(tmp_path / 'base', tie_word_embeddings=True)}"
    if ranks == 1:
        trained = publish_trainable(settings, form, restarts=2)
        assert "every version has the seed's: model.embed_tokens.weight" in caplog.text
    else:
        trained = on_ranks(ranks, publish_trainable, settings, form, 1)[0]
    assert bits(synced(tiny(seed=1, dtype=torch.bfloat16, tie_word_embeddings=True), *settings)) == trained


@pytest.mark.parametrize("frozen", ["nothing", "vision_tower"])
def test_a_seed_may_have_older_names_than_the_parameters_that_are_streamed(frozen, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = {"model_type": "llama", "vocab_size": 64}, {"model_type": "clip_vision_model", "image_size": 28}
    config = LlavaConfig(text_config=text | sizes, vision_config=vision | sizes, image_token_id=63)
    LlavaForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")
    trainer, generator = (LlavaForConditionalGeneration.from_pretrained(base) for _ in range(2))
    assert not load_file(base / "model.safetensors").keys() & trainer.state_dict().keys()
    trainer.lm_head.weight.data[0] += 1
    settings = f"uri={tmp_path / 'run'}", f"seed={base}"
    with refit.publisher(*settings) as publisher:
        report = publisher.publish(pair for pair in trainer.named_parameters() if frozen not in pair[0])
    assert (report.base, report.changed_bytes) == ("v0", 16 * 4)
    assert bits(synced(generator, *settings)) == bits(trainer)
