from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.cli.bench import results
from refit.pipeline.cli.bench.sides import Refit
from refit.pipeline.cli.bench.steps import BenchRunner, scratch
from refit.pipeline.cli.workloads import Workload
from refit.pipeline.config.compose import compose
from refit.pipeline.launch.local import LocalLauncher
from tests.pipeline.cli.commands import weights

SMALL = Workload(size=1e6, tensors=5)


@pytest.fixture(scope="module")
def runner():
    with LocalLauncher() as launcher, BenchRunner(launcher, trainers=2, tensor_parallel=1) as runner:
        yield runner


@dataclass(frozen=True)
class Careless(Refit):
    """Gets the last bit of the model wrong at step 2."""

    @contextmanager
    def receiving(self, held, group):
        def receive(number):
            figures = move(number)
            list(held.tensors.values())[-1].view(torch.int16)[-1, -1] ^= number == 2
            return figures

        with super().receiving(held, group) as move:
            yield receive


def test_one_wrong_bit_fails_the_benchmark(runner):
    with (
        scratch("careless", compose([])) as ours,
        pytest.raises(refit.IntegrityError, match=r"step 2 of careless, the generator differs in .*linear4"),
    ):
        runner.run(SMALL, [Careless(ours.name, ours.config)], 3, 1)


def test_each_rank_holds_its_share_and_the_figures_are_for_the_whole_model(runner):
    with scratch("ours", compose([])) as ours:
        rows = runner.run(SMALL, [ours], steps=3, threads=1)
    assert [row["step"] for row in rows] == [2, 3, 4]
    for row in rows:
        assert row["trainer_shard_bytes"] == pytest.approx(row["generator_shard_bytes"] / 2, rel=0.01)
        assert row["changed_bytes"] == pytest.approx(0.01 * row["total_bytes"], rel=0.2)
        assert 0.5 * row["changed_bytes"] < row["wire_bytes"] < row["xor_bytes"]
        assert 0 < row["stage_seconds"] < row["publish_seconds"] < row["seconds"]
        assert 0 < row["pause_seconds"] < row["receive_seconds"]
        assert row["relative_error"] == row["differing_share"] == 0
    assert "shards)" in results.table_of_ranks(rows)


def test_a_lossy_capture_is_checked_against_what_it_published_and_its_error_is_reported(runner):
    with ExitStack() as stack:
        shares = {"little": 0.001, "more": 0.005, "all": 1}
        configs = {name: compose(["capture=topk", f"capture.share={share}"]) for name, share in shares.items()}
        contenders = [stack.enter_context(scratch(*item)) for item in configs.items()]
        little, more, everything = rows = runner.run(SMALL, contenders, steps=1, threads=1, warmup=0)
    assert little["wire_bytes"] < more["wire_bytes"] < everything["wire_bytes"]
    assert little["relative_error"] > more["relative_error"] > everything["relative_error"] == 0
    assert little["differing_share"] == pytest.approx(0.01 - 0.001, rel=0.2)
    assert "error from the true weights" in results.table_of_steps(rows)


def test_a_pair_of_checkpoints_gives_their_difference_at_every_step(runner, tmp_path):
    for step in (0, 1):
        save_file(weights(step), tmp_path / f"{step}.safetensors")
    pair = Workload("pair", before=str(tmp_path / "0.safetensors"), after=str(tmp_path / "1.safetensors"))
    with scratch("ours", compose([])) as ours:
        rows = runner.run(pair, [ours], steps=2, threads=1)
    assert [row["changed_bytes"] for row in rows] == [100 * 2 + 4 + 8] * 2
    assert rows[0]["trainer_memory_bytes"] is None


def test_a_graph_with_no_store_gets_a_control_plane(runner):
    with scratch("nixl", compose(["graph=nixl"])) as ours:
        (row,) = runner.run(SMALL, [ours], steps=1, threads=1, warmup=0)
    assert row["read_bytes"] >= row["total_bytes"]


@pytest.mark.gpu
def test_it_measures_on_a_device():
    with (
        LocalLauncher() as launcher,
        BenchRunner(launcher, device="cuda") as runner,
        scratch("ours", compose([])) as ours,
    ):
        (row,) = runner.run(SMALL, [ours], steps=1, threads=1)
    assert row["changed_bytes"] == pytest.approx(0.01 * row["total_bytes"], rel=0.2)
    assert row["to_host_seconds"] > 0
