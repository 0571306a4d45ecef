import json
from importlib.resources import files
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from refit.pipeline.cli.bench import results
from refit.pipeline.config.build import build_graph
from refit.pipeline.config.compose import compose
from tests.pipeline.cli.commands import fails, ok, publish, tree

RECIPES = sorted(own.name.removesuffix(".yaml") for own in (files("refit.conf") / "experiment").iterdir())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_sweep_saves_one_table_with_its_configs_and_leaves_the_store_as_it_was(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "theirs").write_bytes(b"kept")
    small = ["size=1e6", "tensors=4", "steps=2", "uri=store", "control.token=hunter2"]
    out = ok("bench", "-m", *small, "density=0.01,1", "graph=xor_delta", "compare=['graph=full control.token=hunter3']")
    rows = pq.read_table("results/steps").to_pylist()
    found = {(row["diff"], json.loads(row["config"])["density"]): row for row in rows}
    assert len(rows) == 8 and set(found) == {(diff, own) for diff in ("XorDiff", "WholeDiff") for own in (0.01, 1)}
    assert found["XorDiff", 0.01]["wire_bytes"] < 0.03e6 < 1e6 <= found["WholeDiff", 0.01]["wire_bytes"] * 1.01
    assert found["XorDiff", 1]["changed_bytes"] == found["XorDiff", 1]["total_bytes"]
    assert "hunter" not in out + repr(rows)
    assert out.count("each checked bit for bit") == 2
    assert tree(tmp_path / "store") == {"theirs": b"kept"}
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["theirs"]


def test_a_recorded_run_is_replayed_through_other_graphs_no_faster_than_the_link():
    publish("run", range(1, 6))
    before = tree(Path("run"))
    ok("bench", "workload=history", "history_uri=run", "link_mbps=20", "compare=['graph=full']")
    rows = pq.read_table("results/steps").to_pylist()
    assert [(row["step"], row["changed_bytes"]) for row in rows] == [(step, 212) for step in (2, 2, 3, 3, 4, 4)]
    for row in rows[1::2]:
        assert row["publish_seconds"] >= 8 * row["total_bytes"] / 20e6
        assert row["receive_seconds"] >= 8 * row["read_bytes"] / 20e6 > 0.05
    assert tree(Path("run")) == before
    assert "the history has 5" in fails("bench", "workload=history", "history_uri=run", "steps=4")


def test_the_configurations_that_are_compared_have_the_settings_of_the_users_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("encode: {level: 3}\nsize: 1MB\ntensors: 2\nsteps: 1\ncompare: [workers=1]\n")
    ok("bench", "--config-dir", ".", "--config-name", "mine")
    configs = [json.loads(config) for config in pq.read_table("results/steps")["config"].to_pylist()]
    assert [(config["encode"]["level"], config["workers"]) for config in configs] == [(3, None), (3, 1)]


def test_a_password_in_a_url_is_not_saved():
    described = results.described(compose(["command=bench", "store.endpoint_url=http://me:hunter2@127.0.0.1:9"]))
    assert json.loads(described)["store"]["endpoint_url"] == "http://***@127.0.0.1:9"


def test_planning_reads_only_what_a_rank_needs():
    sizes = {"layers": 2, "experts": 16, "trainers": 16, "generators": 16}
    ok("bench", "suite=planning", *(f"+options.{key}={value}" for key, value in sizes.items()))
    placed, split = pq.read_table("results/planning").to_pylist()
    assert placed["tensors"] == split["tensors"] == 2 + 2 * (4 + 3 * 16)
    for row in (placed, split):
        assert 8 * row["tensors"] < row["manifest_each_step_bytes"] < row["delta_share_bytes"] / 100
        assert row["delta_share_bytes"] <= row["delta_read_bytes"] < 2 * row["delta_share_bytes"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("suite=step", "one of steps"),
        ("density=5", "0.01 is 1%"),
        ("density=1%", "a plain number"),
        ("size=big", "size is 'big'"),
        ("steps=0", "from 1 up"),
        ("workers=-1", "from 0 up"),
        ("device=gpu", "cpu, cuda or cuda:N"),
        ("workload=optimizer", "needs model="),
        ("before=a", "go together"),
        ("workload=history", "go together"),
        ("link_mbps=0", "above 0"),
        ("link_mbps=100 graph=nixl", "a graph that uses a store"),
        ("compare=full", "a list of overrides"),
        ("compare=['density=1']", "--multirun"),
        ("compare=['graph=ful']", "graph/ful"),
        ("encode=xor_zstd", "Choose stages that fit"),
        ("uri=ftp://127.0.0.1/x", "the scheme of uri"),
        ("out=/dev/null/x", "cannot write results"),
        ("suite=planning +options.layer=1", "no option layer"),
        ("suite=planning +options.layers=two", "its default is 61"),
        ("suite=ranks +options.ranks=[0]", ">= 1"),
        ("suite=watchers +options.rounds=0", ">= 1"),
        ("suite=nixl +options.transports=[udp]", "its default is ('tcp', 'default')"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(overrides, message, tmp_path):
    assert message in fails("bench", *overrides.split())
    assert not list(tmp_path.iterdir())


def test_every_recipe_composes_into_graphs_that_fit():
    recipes = [compose(["command=bench", f"experiment={recipe}"]) for recipe in RECIPES]
    compared = [compose(item.split()) for item in {item for config in recipes for item in config.compare}]
    encoders = {build_graph(config)["encode"].name for config in (*recipes, *compared)}
    assert encoders == {"planes", "compact", "xor_zstd", "raw"}
