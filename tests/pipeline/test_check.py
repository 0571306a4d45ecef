"""`subscriber.check`, `refit check`, and versions that cover a part of the model."""

import json

import pytest
import torch

import refit
from tests.pipeline.cli import commands
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, model, step


def publish(folder, *overrides, steps=3):
    """The weights of each version."""
    versions, weights = {}, model()
    with refit.publisher(f"uri={folder}", *overrides) as publisher:
        for seed in range(steps):
            report = publisher.publish(step(weights, 0.5, seed))
            versions[report.version] = cloned(weights)
    return versions


@pytest.mark.parametrize("graph", [*GRAPHS, "audit"])
def test_a_check_names_a_stale_tensor_a_flipped_bit_and_swapped_experts_and_writes_nothing(tmp_path, graph):
    versions = publish(tmp_path, f"graph={graph}")
    live = cloned(versions["v3"])
    with refit.subscriber(live, f"uri={tmp_path}") as subscriber:
        assert subscriber.check() == refit.CheckReport(
            version="v3", matches=True, differing=(), stale={}, unchecked=(), checked=6
        )
        assert not subscriber.check("v2").matches
        live["left"].copy_(versions["v1"]["left"])
        live["embed"].view(torch.int16)[17, 3] ^= 1
        live["experts"].copy_(live["experts"][[1, 0, 2]])
        before, report = cloned(live), subscriber.check()
        assert (report.matches, report.differing, report.stale) == (False, ("embed", "experts", "left"), {"left": "v1"})
        assert subscriber.version is None
    assert_same_bits(live, before)


def test_a_check_that_finds_drift_withdraws_the_version_and_the_next_sync_repairs_it(tmp_path):
    versions = publish(tmp_path, steps=1)
    with refit.subscriber(live := blank(model()), f"uri={tmp_path}") as subscriber:
        subscriber.sync()
        assert subscriber.check().matches and subscriber.version == "v1"
        live["norm"][0] += 1
        assert subscriber.check().differing == ("norm",) and subscriber.version is None
        assert subscriber.sync().repaired == ("norm",)
    assert_same_bits(live, versions["v1"])


class Live(refit.Engine):
    def __init__(self, shards):
        self._shards = shards

    def shards(self, schema):
        return self._shards


class Behind(Live):
    """Installs go to its shards, and it computes with the reader's."""

    def __init__(self, shards, reader):
        super().__init__(shards)
        self._reader = reader

    def engine_to_check(self):
        return self._reader


def test_what_an_engine_holds_in_part_is_unchecked_and_a_match_needs_most_of_the_model(tmp_path):
    weights = publish(tmp_path, steps=1)["v1"]
    every = [refit.Shard(name, tensor) for name, tensor in weights.items()]
    half = refit.Shard("norm", weights["norm"][:8], tuple(weights["norm"].shape), (0,))
    most = [half, *(shard for shard in every if shard.name != "norm")]
    little = [refit.Shard("norm", weights["norm"])]
    for shards, matches, unchecked in ((most, True, {"norm"}), (little, False, weights.keys() - {"norm"})):
        with refit.subscriber(Behind(every, Live(shards)), f"uri={tmp_path}") as subscriber:
            report = subscriber.check()
        assert (report.matches, report.differing, set(report.unchecked)) == (matches, (), unchecked)


def test_a_version_with_little_of_the_model_matches_only_if_it_is_meant_to_be_partial(tmp_path):
    uri, folder = f"uri={tmp_path / 'run'}", commands.save(tmp_path / "saved", 0)
    commands.ok("publish", uri, f"checkpoint={folder}", "capture.exclude=[large]")
    ran = commands.run("check", uri, f"checkpoint={folder}")
    assert ran.status == 1 and "unchecked: large\n" in ran.out and "most of the model could not be compared" in ran.err
    commands.ok("check", uri, f"checkpoint={folder}", "install.partial=true")


def test_a_check_refuses_another_model_and_an_empty_history(tmp_path):
    with refit.subscriber({"embed": torch.zeros(300, 64)}, f"uri={tmp_path}") as subscriber:
        with pytest.raises(refit.MissingError, match="nothing is published"):
            subscriber.check()
        publish(tmp_path, steps=1)
        with pytest.raises(refit.WeightsError, match=r"'embed' is F32 .* here and BF16 .*'left' has no place"):
            subscriber.check()


def test_the_command_checks_a_checkpoint_and_exits_1_if_it_differs(tmp_path):
    uri, folders = f"uri={tmp_path / 'run'}", [commands.save(tmp_path / str(n), n) for n in range(2)]
    for folder in folders:
        commands.ok("publish", uri, f"checkpoint={folder}")
    assert commands.ok("check", uri, f"checkpoint={folders[1]}") == "v2: 5 matching, 0 differing, 0 unchecked.\n"
    ran = commands.run("check", uri, f"checkpoint={folders[0]}")
    assert ran.status == 1 and "differs: large (it holds v1)\n" in ran.out and "not v2, in 3 tensors" in ran.err
    assert json.loads(commands.ok("check", uri, f"checkpoint={folders[0]}", "version=v1", "json=true"))["matches"]
    assert "no version 'v9'" in commands.fails("check", uri, f"checkpoint={folders[0]}", "version=v9")


def test_a_partial_version_is_installed_only_on_request_and_leaves_the_rest(tmp_path):
    part = {name: tensor for name, tensor in model().items() if name != "embed"}
    live = model(seed=5)
    rest = {"embed": live["embed"].clone()}
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(part)
        with refit.subscriber(live, f"uri={tmp_path}") as strict:
            assert strict.check().unchecked == ("embed",)
            with pytest.raises(refit.WeightsError, match=r"'embed' is not in it.*install.partial=true"):
                strict.sync()
        with refit.subscriber(live, f"uri={tmp_path}", "install.partial=true") as subscriber:
            for _ in range(2):
                subscriber.sync()
                assert_same_bits(live, part | rest)
                publisher.publish(step(part))
    with (
        refit.subscriber(rest, f"uri={tmp_path}", "install.partial=true") as smaller,
        pytest.raises(refit.WeightsError, match="'left' has no place here"),
    ):
        smaller.sync()


def test_a_text_only_trainer_feeds_a_vision_language_generator(tmp_path):
    import transformers

    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    trainer = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text))
    generator = transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text | rope, vision_config=vision)
    )
    tower = cloned(generator.model.visual.state_dict())
    with (
        refit.publisher(f"uri={tmp_path}") as publisher,
        refit.subscriber(generator, f"uri={tmp_path}", "install.partial=true") as subscriber,
    ):
        publisher.publish(trainer)
        subscriber.sync()
        report = subscriber.check()
    assert report.matches and len(report.unchecked) == len(tower)
    assert_same_bits(generator.model.language_model.state_dict(), trainer.model.state_dict())
    assert_same_bits(generator.model.visual.state_dict(), tower)
