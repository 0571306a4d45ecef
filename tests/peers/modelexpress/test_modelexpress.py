"""Us and the real ModelExpress client in one process, on SeaweedFS, through our server."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from modelexpress_rl import refit_pb2
from transformers import LlamaConfig, LlamaForCausalLM

import refit
from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, MissingError
from refit.protos import modelexpress_pb2
from refit.stages.backends.control.server import Server
from tests import servers
from tests.peers.modelexpress import ranks
from tests.peers.modelexpress.driver import Generator, Orchestrator, Setup, State, Trainer
from tests.stages.control.support import eventually
from tests.stages.foreign.writers import bits, save, steps

VERSIONS = steps(5)  # the second changes nothing


@pytest.fixture
def setup(seaweedfs_uri, tmp_path):
    with Server() as server:
        yield Setup(server.address, seaweedfs_uri, save(tmp_path / "seed", VERSIONS[0]), "org/model")


def blank(weights=VERSIONS[0]):
    return {name: torch.zeros_like(tensor) for name, tensor in weights.items()}


def ours(setup: Setup, *overrides: str) -> list[str]:
    announce = ["announce=modelexpress", f"announce.model={setup.model}", f"control.address={setup.address}"]
    return [f"uri={setup.uri}", f"seed={setup.seed}", *announce, *overrides]


def test_our_messages_are_theirs_on_the_wire():
    def shapes(module):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        messages = {
            message.name: {
                (f.name, f.number, f.type, f.label, f.proto3_optional, f.type_name.rpartition(".")[2])
                for f in message.field
            }
            for message in file.message_type
        }
        enums = {enum.name: {(value.name, value.number) for value in enum.value} for enum in file.enum_type}
        methods = list(module.DESCRIPTOR.services_by_name["RefitService"].methods_by_name)
        return messages | enums | {"methods": set(methods)}

    assert shapes(modelexpress_pb2).items() <= shapes(refit_pb2).items()


def test_it_publishes_and_both_its_generator_and_ours_install_exactly(setup, tmp_path):
    target = blank()
    with (
        Orchestrator(setup) as orchestrator,
        Trainer(setup, VERSIONS[0]) as trainer,
        Generator(setup, tmp_path / "cache") as generator,
        refit.subscriber(target, f"uri={setup.uri}", f"seed={setup.seed}") as subscriber,
    ):
        assert subscriber.sync() is None
        for number, weights in enumerate(VERSIONS[1:], 1):
            uid = orchestrator.create(f"v{number}", None if number == 4 else f"v{number - 1}")
            trainer.stage(uid, weights).publish()
            orchestrator.ready(uid)
            assert bits(generator.sync(uid)) == bits(weights)
            assert (subscriber.sync().version, bits(target)) == (uid, bits(weights))
        subscriber.sync("v1")
        assert bits(target) == bits(VERSIONS[1])
    late = blank()
    with refit.subscriber(late, f"uri={setup.uri}") as subscriber:  # the whole v4 spares it the seed
        assert (subscriber.sync().version, bits(late)) == ("v5", bits(VERSIONS[5]))


def test_we_install_by_ids_that_only_the_server_knows_and_only_once_they_are_ready(setup):
    setup, target, uids = replace(setup, seed_id="base-7"), blank(), ["base-7"]
    with Orchestrator(setup) as orchestrator, Trainer(setup, VERSIONS[0]) as trainer:
        for number, folder in enumerate(["steps/one", "whole/two", "steps/three"], 1):
            uids.append(orchestrator.create(None, None if number == 2 else uids[-1], folder))
            trainer.stage(uids[-1], VERSIONS[number]).publish()
            if number < 3:
                orchestrator.ready(uids[-1])
        with refit.subscriber(target, *ours(setup, "timeout_s=1")) as impatient, pytest.raises(DeadlineError):
            impatient.sync(uids[3])
        orchestrator.ready(uids[3])
    with refit.subscriber(target, *ours(setup)) as subscriber:
        for number in (1, 3, 0, 2):
            assert (subscriber.sync(uids[number]).version, bits(target)) == (uids[number], bits(VERSIONS[number]))


@pytest.mark.parametrize("overrides", [["graph=xor_delta", "chunk_bytes=64", "snapshot.every=3"], ["graph=full"]])
def test_we_publish_and_it_installs_exactly(setup, tmp_path, overrides):
    with refit.publisher(*ours(setup, *overrides)) as publisher:
        reports = [publisher.publish(weights) for weights in VERSIONS[1:]]
    assert any(report.base is None for report in reports)
    with Generator(setup, tmp_path / "stepwise") as stepwise, Generator(setup, tmp_path / "late") as late:
        for report, weights in zip(reports, VERSIONS[1:], strict=True):
            assert bits(stepwise.sync(report.version)) == bits(weights)
        assert bits(late.sync("v5")) == bits(VERSIONS[5])


def test_we_follow_an_orchestrators_ids_uris_and_formats(setup, tmp_path):
    target, uid = blank(), "v0"
    with (
        Orchestrator(setup) as orchestrator,
        refit.publisher(*ours(setup, "graph=xor_delta")) as publisher,
        Generator(setup, tmp_path / "cache") as generator,
        refit.subscriber(target, *ours(setup)) as subscriber,
    ):
        for number, weights in enumerate(VERSIONS[1:], 1):
            base = None if number == 3 else uid
            uid = orchestrator.create(None, base, f"step={number}")
            assert publisher.publish(weights, version=uid).base == base
            assert bits(generator.sync(uid)) == bits(weights)
            assert (subscriber.sync().version, bits(target)) == (uid, bits(weights))


def test_a_record_that_we_cannot_honour_stops_the_publish_before_any_write(setup):
    with (
        Orchestrator(setup) as orchestrator,
        Orchestrator(replace(setup, uri=setup.uri + "x")) as neighbour,
        refit.publisher(*ours(setup, "graph=xor_delta")) as publisher,
    ):
        orchestrator.ready(orchestrator.create("taken", None))
        for uid, error, complaint in (
            (neighbour.create("outside", "v0"), ConfigError, f"must be {setup.uri}/FOLDER"),
            (orchestrator.create("forked", "taken"), ConfigError, "a delta on 'taken'"),
            (orchestrator.create("deep", "v0", "a/b"), ConfigError, f"must be {setup.uri}/FOLDER"),
            ("taken", ConflictError, "already a version"),
        ):
            with pytest.raises(error, match=complaint):
                publisher.publish(VERSIONS[1], version=uid)
    with (
        refit.publisher(*ours(replace(setup, model="other"), "graph=xor_delta")) as other,
        pytest.raises(ConflictError, match="'v0' belongs to the model 'org/model'"),
    ):
        other.publish(VERSIONS[1])
    with refit.publisher(*ours(setup)) as sparse, pytest.raises(ConfigError, match="graph=xor_delta"):
        sparse.publish(VERSIONS[1])
    client, prefix = servers.s3_client(setup.storage()["endpoint_url"]), setup.uri.rpartition("/")[2]
    assert "Contents" not in client.list_objects_v2(Bucket=servers.BUCKET, Prefix=prefix)


def test_versions_published_while_the_server_was_down_are_recorded_later(setup, tmp_path):
    with Server(state=tmp_path / "state") as server:
        setup = replace(setup, address=server.address)
    with refit.publisher(*ours(setup, "graph=xor_delta")) as publisher:
        for weights in VERSIONS[1:4]:
            publisher.publish(weights)
    with Server(setup.address, state=tmp_path / "state"):
        with refit.publisher(*ours(setup, "graph=xor_delta")) as restarted:
            restarted.publish(VERSIONS[4])
        with Generator(setup, tmp_path / "cache") as generator:
            assert bits(generator.sync("v4")) == bits(VERSIONS[4])


def test_clean_up_releases_the_records_of_what_it_removes(setup):
    with (
        Orchestrator(setup) as orchestrator,
        refit.publisher(*ours(setup, "graph=full", "retention.keep=1")) as publisher,
    ):
        for weights in VERSIONS[1:]:
            publisher.publish(weights)
        eventually(lambda: orchestrator.client.get_weight_version("v0").state == State.RELEASING)
        assert orchestrator.client.get_weight_version("v5").state == State.READY


def test_a_tied_model_goes_both_ways_though_its_seed_spells_the_head_out(setup, tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    old, new = ({embedding: weights["a.weight"]} for weights in VERSIONS[:2])
    seed = save(tmp_path / "tied", old | {head: old[embedding].clone()})
    (seed / "config.json").write_text(json.dumps({"tie_word_embeddings": True}))
    setup = replace(setup, seed=seed)
    with refit.publisher(*ours(setup, "graph=xor_delta")) as publisher:
        publisher.publish(new | {head: new[embedding]})
    with Generator(setup, tmp_path / "cache") as generator:
        assert bits(generator.sync("v1"))[embedding] == bits(new)[embedding]
    theirs = replace(setup, uri=f"{setup.uri}-theirs", seed_id="t0")
    with Orchestrator(theirs) as orchestrator, Trainer(theirs, old) as trainer:
        trainer.stage(orchestrator.create("t1", "t0"), new).publish()
    target = blank(old | {head: old[embedding]})
    with refit.subscriber(target, f"uri={theirs.uri}") as unseeded, pytest.raises(MissingError, match="seed=DIR"):
        unseeded.sync()
    with refit.subscriber(target, f"uri={theirs.uri}", f"seed={seed}") as subscriber:
        subscriber.sync()
    assert bits(target) == bits(new | {head: new[embedding]})


def test_versions_from_two_ranks_are_exact_in_both_directions(setup, tmp_path):
    command = [sys.executable, "-m", ranks.__name__]
    arguments = [setup.address, setup.uri, setup.seed, setup.model]
    processes = [subprocess.Popen([*command, rank, *arguments], cwd=Path(__file__).parents[3]) for rank in "01"]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    target, client = blank(), servers.s3_client(setup.storage()["endpoint_url"])
    for folder in ("theirs/their-1", "ours/v1"):
        prefix = f"{setup.uri.rpartition('/')[2]}/{folder}/model-"
        assert client.list_objects_v2(Bucket=servers.BUCKET, Prefix=prefix)["KeyCount"] == 2
    with (
        refit.subscriber(target, f"uri={setup.uri}/theirs", f"seed={setup.seed}") as subscriber,
        Generator(setup, tmp_path / "cache") as generator,
    ):
        for number in range(1, ranks.COUNT + 1):
            subscriber.sync(f"their-{number}")
            assert bits(target) == bits(generator.sync(f"v{number}")) == bits(VERSIONS[number])


def test_a_transformers_model_takes_its_deltas_and_gives_the_trainers_logits(setup, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    trained, served = (LlamaForCausalLM(config).bfloat16().eval() for _ in range(2))
    trained.save_pretrained(tmp_path / "llama")
    setup, weights = replace(setup, seed=tmp_path / "llama"), dict(trained.named_parameters())
    with torch.no_grad(), Orchestrator(setup) as orchestrator, Trainer(setup, weights) as trainer:
        for tensor in weights.values():
            tensor.view(-1)[::7] *= 1.5
        trainer.stage(orchestrator.create("v1", "v0"), weights).publish()
    with refit.subscriber(served, f"uri={setup.uri}", f"seed={setup.seed}") as subscriber:
        subscriber.sync()
    prompt = torch.arange(8)[None]
    assert bits(served.state_dict()) == bits(trained.state_dict())
    assert torch.equal(served(prompt).logits, trained(prompt).logits)
