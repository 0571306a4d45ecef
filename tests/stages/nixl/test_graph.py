"""graph=nixl when nothing fails."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, STRIDE
from refit.stages.backends.nixl.feeds import needed_runs
from tests.stages.nixl.actors import DELTAS, TOTAL, Generator, Scene, Trainer, together, until, weights
from tests.stages.stores.tensor_contract import bits, random_bits


def test_three_trainer_ranks_reach_two_tensor_parallel_ranks_with_one_plan(scene, tmp_path):
    trainers = [scene.remote(Trainer, *DELTAS, rendezvous=str(tmp_path / "t"), rank=r, ranks=3) for r in range(3)]
    options = dict(rendezvous=str(tmp_path / "g"), ranks=2)
    ranks = [scene.remote(Generator, "transfer.gap_bytes=0", rank=r, **options) for r in range(2)]
    for published, step, planned in [([0], 0, True), ([1, 100], 100, False)]:
        for each in published:
            version, _, _ = together(trainers, "publish", each)
        assert sum(read["trainer"] for read in together(ranks, "sync")) == TOTAL  # no byte went to both
        assert together(ranks, "serves", version, step) == [True, True]
        assert together(ranks, "was_planned") == [planned, planned]

    together(trainers, "publish", 101)
    assert all(0 < read["trainer"] < TOTAL / 20 for read in together(ranks, "sync"))
    assert together(ranks, "serves", "v4", 101) == [True, True]

    newcomers = [scene.remote(Generator, rendezvous=str(tmp_path / "n"), rank=r, ranks=2) for r in range(2)]
    assert [list(read) for read in together(newcomers, "sync")] == [["peer"], ["peer"]]
    assert together(newcomers, "serves", "v4", 101) == [True, True]
    unsharded = scene.local(Generator)  # the peers have another layout
    assert unsharded.sync() == {"trainer": TOTAL}
    assert unsharded.serves("v4", 101)


def test_only_a_generator_one_step_behind_reads_the_patch(scene):
    trainer, generator = scene.local(Trainer, *DELTAS), scene.local(Generator, "transfer.serve=false")
    assert generator.subscriber.sync() is None
    trainer.publish(0)
    assert generator.sync() == {"trainer": TOTAL}
    assert TOTAL < generator.report.wire_bytes < TOTAL + 2000
    assert 0 < generator.report.wire_seconds < generator.report.seconds

    trainer.publish(1)
    assert generator.sync()["trainer"] < TOTAL / 20
    assert generator.serves("v2", 1)
    trainer.publish(1)
    assert generator.sync() == {}
    trainer.publish(2)
    trainer.publish(3)
    assert generator.sync()["trainer"] > TOTAL * 0.9
    assert generator.serves("v5", 3)

    generator.drift()
    assert generator.sync("v5") == {"trainer": weights(0)["up"].nbytes}
    assert generator.serves("v5", 3)
    generator.drift()
    trainer.publish(4)
    generator.sync()
    assert generator.serves("v6", 4) and generator.report.repaired == ("up",)

    with pytest.raises(refit.MissingError, match=r"serves v6.*only its newest version.*uri"):
        generator.sync("v2")
    assert generator.serves("v6", 4)


def test_every_dtype_and_a_delta_too_large_for_its_buffer_are_exact(scene, plane):
    made = {str(dtype): random_bits(dtype, (5, 3)) for dtype in refit.pipeline.geometry.tensors.DTYPES.values()}
    made |= {"scalar": torch.tensor(-0.0), "large": random_bits(torch.int32, (1 << 19,))}
    first, second = (
        {n: torch.zeros_like(t.view(-1).view(torch.uint8)).view(t.dtype).view(t.shape) for n, t in made.items()}
        for _ in "12"
    )
    shared = ("graph=nixl", f"control.address={plane.address}", f"run={scene.run}", *DELTAS)
    with refit.publisher(*shared) as publisher, refit.subscriber(first, *shared) as subscriber:
        publisher.publish(first)
        subscriber.sync()
        assert publisher.publish(made).base == "v1"
        subscriber.sync()
        with refit.subscriber(second, *shared, "transfer.sources=[peer]", "transfer.serve=false") as newcomer:
            newcomer.sync()
    assert all(bits(first[name]) == bits(second[name]) == bits(tensor) for name, tensor in made.items())


def test_with_a_seed_the_first_version_is_a_patch(scene, tmp_path):
    save_file(weights(0), tmp_path / "model.safetensors")
    trainer, generator = (
        scene.local(Trainer, *DELTAS, f"seed={tmp_path}"),
        scene.local(Generator, "transfer.serve=false"),
    )
    for shard in generator.boxes:
        shard.tensor.copy_(weights(0)[shard.name])
    trainer.publish(1)
    assert 0 < generator.sync()["trainer"] < TOTAL / 20
    assert generator.serves("v1", 1)


def test_sources_are_tried_in_order_down_to_the_store(scene, plane, tmp_path):
    uri = f"uri={tmp_path}"
    trainer, first = scene.local(Trainer, uri, *DELTAS), scene.local(Generator, uri, "transfer.sources=[store,trainer]")
    second = scene.local(Generator, uri, "transfer.serve=false")
    trainer.publish(0)
    assert [list(generator.sync()) for generator in (first, second)] == [["store"], ["peer"]]
    trainer.publish(1)
    assert [list(generator.sync()) for generator in (first, second)] == [["store"], ["trainer"]]
    trainer.publish(2)
    trainer.close()
    assert not any(source.ready for source in plane.sources(scene.run, "trainer"))
    assert list(second.sync()) == ["store"] and second.serves("v3", 2)
    assert list(second.sync("v1")) == ["store"] and second.serves("v1", 0)
    assert scene.local(Trainer, uri, *DELTAS).publisher.publish(weights(3)).base == "v3"


def test_two_runs_of_one_model_never_see_each_other(scene, plane):
    with Scene(plane.address, scene.run + "-other") as other:
        trainers = [each.local(Trainer) for each in (scene, other)]
        generators = [each.local(Generator) for each in (scene, other)]
        trainers[0].publish(0)
        generators[0].sync()
        assert generators[1].subscriber.sync() is None
        trainers[1].publish(0)  # the same name, number and weights
        assert list(generators[1].sync()) == ["trainer"]
        trainers[1].publish(100)
        generators[1].sync()
        assert generators[0].subscriber.sync() is None
        assert generators[0].serves("v1", 0) and generators[1].serves("v2", 100)


def test_a_peer_is_read_only_at_install_and_leased_until_then(scene, plane):
    trainer, peer = scene.local(Trainer), scene.remote(Generator, strided=True)
    newcomer = scene.local(Generator, "transfer.window_bytes=4096")
    trainer.publish(0)
    peer("sync")
    trainer.close()

    def readers():
        return plane.sources(scene.run, "peer")[0].readers

    update = newcomer.subscriber.stage()
    assert readers() == 1 and newcomer.is_blank()
    del update
    until(lambda: readers() == 0)
    update = newcomer.subscriber.stage()
    assert readers() == 1
    report = update.install()
    assert newcomer.serves("v1", 0) and report.wire_bytes > TOTAL
    assert [(source.ready, source.readers) for source in plane.sources(scene.run, "peer")] == [(True, 0)] * 2


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        (Trainer, "control.address=null", "control.address"),
        (Trainer, "upload.heartbeat_s=0", "heartbeat_s"),
        (Trainer, "upload.heartbeat_s=1000", "below ttl_s"),
        (Trainer, "upload.drain_s=-1", "upload.drain_s"),
        (Generator, "transfer.sources=[peers]", "peer,trainer,store"),
        (Generator, "transfer.sources=[]", "peer,trainer,store"),
        (Generator, "transfer.sources=[store]", "no uri"),
        (Generator, "transfer.window_bytes=0", "transfer.window_bytes"),
    ],
)
def test_a_bad_setting_fails_before_anything_is_published(scene, plane, kind, override, message):
    with pytest.raises(refit.ConfigError, match=message):
        scene.local(kind, override)
    assert plane.sources(scene.run) == []


def test_rows_are_read_apart_only_where_the_gap_is_worth_a_descriptor():
    blocks = np.zeros((2, STRIDE + 1), np.int64)
    blocks[:, [OFFSET, ROWS, COLS, STRIDE]] = [(300, 1, 5, 5), (10, 3, 20, 100)]
    assert needed_runs(blocks, 2, gap_bytes=0).tolist() == [[20, 40], [220, 40], [420, 40], [600, 10]]
    assert needed_runs(blocks, 2, gap_bytes=140).tolist() == [[20, 40], [220, 40], [420, 190]]
    assert needed_runs(blocks, 2, gap_bytes=160).tolist() == [[20, 590]]


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["host", "device"])
def test_device_weights_go_from_trainer_to_generator_to_peer(scene, base):
    publisher = scene.local(Trainer, *DELTAS, f"diff.base={base}").publisher
    first, second = (scene.remote(Generator, device="cuda:0") for _ in range(2))
    for step in range(2):
        publisher.publish({name: tensor.cuda() for name, tensor in weights(step).items()})
        assert list(first("sync")) == ["trainer"] and first("serves", f"v{step + 1}", step)
    assert list(second("sync")) == ["peer"] and second("serves", "v2", 1)
