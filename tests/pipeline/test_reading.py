"""refit.history, against weights that the tests keep themselves."""

import json
import re
import subprocess
import sys

import pytest
import torch

import refit
from refit.pipeline.memory.bits import integers
from tests.pipeline.cli.commands import as_json, fails, flip, ok, tree
from tests.stages.foreign.writers import modelexpress_delta, save, steps
from tests.weights import assert_same_bits, blank, cloned, model, step

WAYS = ["graph=sparse_delta", "graph=xor_delta", "graph=full", "encode=compact", "snapshot.mode=inline"]


def record(uri, count, *overrides, share=0.02):
    """Each version's weights, by name. `norm` never changes, and `router` changes in full."""
    weights, kept = model(), {}
    with refit.publisher({"uri": uri, "workers": 0, "store.fsync": False}, *overrides) as publisher:
        for number in range(1, count + 1):
            step({name: weights[name] for name in ("embed", "left", "right", "experts")}, share, seed=number)
            weights["router"] = torch.randn(7, generator=torch.Generator().manual_seed(number))
            report = publisher.publish(weights, metadata={"step": 10 * number, "reward": number / 8})
            kept[report.version] = cloned(weights)
    return kept


def page_data(html):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])


@pytest.mark.parametrize("way", WAYS)
def test_changes_are_counted_exactly_and_versions_load_under_every_encoding(tmp_path, way):
    kept = record(tmp_path, 5, way, "snapshot.every=3")
    expected = {("v1", name): tensor.numel() for name, tensor in kept["v1"].items()}
    for number in range(2, 6):
        old, new = kept[f"v{number - 1}"], kept[f"v{number}"]
        expected |= {(f"v{number}", name): int((integers(old[name]) != integers(new[name])).sum()) for name in new}
    before = tree(tmp_path)
    with refit.history(f"uri={tmp_path}") as history:
        rows = history.tensors().to_pylist()
        assert {(row["version"], row["tensor"]): row["changed"] for row in rows} == expected
        assert history.tensors("v4").to_pylist() == [row for row in rows if row["version"] == "v4"]
        assert_same_bits(history.load("v3"), kept["v3"])
        assert_same_bits(history.load(), kept["v5"])
    assert tree(tmp_path) == before


def test_another_tool_s_history_is_read_like_ours(tmp_path):
    versions = steps(3)
    for number in (1, 2, 3):
        modelexpress_delta(tmp_path / "history", number, versions)
    expected = {name: int((integers(old) != integers(versions[3][name])).sum()) for name, old in versions[2].items()}
    with refit.history({"uri": tmp_path / "history", "seed": save(tmp_path / "seed", versions[0])}) as history:
        assert {row["tensor"]: row["changed"] for row in history.tensors("v3").to_pylist()} == expected
        assert_same_bits(history.load("v1"), versions[1])
        assert history.bisect(cloned(versions[0]), lambda: True) == "v1"


def test_listing_the_versions_imports_neither_torch_nor_numba(tmp_path):
    record(tmp_path, 2)
    code = "import refit, sys; print(len(refit.history(sys.argv[1]).versions()), {'torch', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, f"uri={tmp_path}"], text=True) == "2 set()\n"


def test_digests_alone_tell_only_which_tensors_stood_still(tmp_path):
    record(tmp_path, 2, "graph=audit")
    with refit.history(f"uri={tmp_path}") as history:
        changed = {row["tensor"]: row["changed"] for row in history.tensors("v2").to_pylist()}
        assert changed == dict.fromkeys(model()) | {"norm": 0}
        with pytest.raises(refit.ConfigError, match="digests and no weights"):
            history.load()


def test_a_loaded_version_fits_a_model_with_tied_weights(tmp_path):
    trainer, other = (torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8)) for _ in range(2))
    trainer[1].weight = trainer[0].weight
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(trainer)
    with refit.history(f"uri={tmp_path}") as history:
        other.load_state_dict(history.load("v1"))
    assert_same_bits(other.state_dict(), trainer.state_dict())


def test_a_version_is_found_by_its_metadata(tmp_path):
    kept = record(tmp_path, 4)
    with refit.history(f"uri={tmp_path}") as history:
        assert history.versions().flatten()["metadata.reward"].to_pylist() == [0.125, 0.25, 0.375, 0.5]
        assert history.find({"step": 20, "reward": 0.25}).version == history.find("step=20").version == "v2"
        assert_same_bits(history.load({"step": 30}), kept["v3"])
        for absent in ({"step": 25}, {}, "v9"):
            with pytest.raises(refit.MissingError, match="its newest is v4"):
                history.load(absent)
    assert as_json("inspect", f"uri={tmp_path}", "version=step=20") == as_json(
        "inspect", f"uri={tmp_path}", "version=v2"
    )


@pytest.mark.parametrize("wanted", ["train/step=1", "_step=1", "saved=/data/1"])
def test_metadata_that_could_be_no_name_still_finds_its_version(wanted, tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        for at in (1, 2):
            metadata = {"train/step": at, "_step": at, "saved": f"/data/{at}"}
            publisher.publish({"at": torch.tensor([at])}, metadata=metadata)
    assert refit.pin(f"uri={tmp_path}", version=wanted).version == "v1"
    with refit.history(f"uri={tmp_path}") as history, pytest.raises(refit.ConfigError, match="cannot name a version"):
        history.find("train/step")


def test_the_commands_find_a_version_by_its_metadata_too(tmp_path):
    record(tmp_path / "run", 3)
    uri = f"uri={tmp_path / 'run'}"
    assert "holds v2" in ok("pull", uri, "version=step=20", "timeout_s=5", f"out={tmp_path / 'model'}")
    assert "v1 is a milestone" in ok("pin", uri, "version=reward=0.125", "only=true")
    assert refit.rollback(uri, version="step=20").version == "v2"
    assert "no version 'step=25'" in fails("pin", uri, "version=step=25")


def test_metadata_of_mixed_kinds_still_makes_a_table(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        for metadata in (None, {"note": 1, "loss": 2}, {"note": "é", "loss": 0.5}):
            publisher.publish({"w": torch.ones(1)}, metadata=metadata)
    with refit.history(f"uri={tmp_path}") as history:
        table = history.versions().flatten()
    assert table["metadata.note"].to_pylist() == [None, "1", '"é"']
    assert table["metadata.loss"].to_pylist() == [None, 2, 0.5]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    uri = tmp_path_factory.mktemp("run")
    return uri, record(uri, 13)


@pytest.mark.parametrize("planted", [1, 2, 7, 13, None])
def test_bisect_finds_the_first_bad_version_and_leaves_the_model_there(long_run, planted):
    (uri, kept), live, tried = long_run, blank(model()), []

    def is_bad():
        tried.append(next(name for name, weights in kept.items() if torch.equal(weights["router"], live["router"])))
        assert_same_bits(live, kept[tried[-1]])
        return planted and int(tried[-1][1:]) >= planted

    with refit.history(f"uri={uri}") as history:
        assert history.bisect(live, is_bad) == (planted and f"v{planted}")
    assert len(tried) == len(set(tried)) <= 4
    assert_same_bits(live, kept[f"v{planted or 13}"])


def test_bisect_does_not_believe_a_wrong_bound(long_run):
    with refit.history(f"uri={long_run[0]}") as history:
        with pytest.raises(refit.ConfigError, match="true at v3, which was given as good"):
            history.bisect(model(), lambda: True, good="v3", bad={"step": 90})
        with pytest.raises(refit.ConfigError, match="false at v9, which was given as bad"):
            history.bisect(model(), lambda: False, good="v3", bad={"step": 90})
        with pytest.raises(refit.ConfigError, match="must come before"):
            history.bisect(model(), lambda: True, good="v9", bad="v3")


def test_a_report_with_few_columns_keeps_the_step_that_changed_most(tmp_path):
    weights = {f"layers.{layer}.w": torch.zeros(1000) for layer in range(12)}
    with refit.publisher(f"uri={tmp_path / 'run'}", "workers=0") as publisher:
        for number in range(1, 10):
            weights["layers.10.w"][: 100 if number == 7 else 1] += 1
            publisher.publish(weights)
    ok("report", f"uri={tmp_path / 'run'}", f"out={tmp_path / 'new' / 'page.html'}", "columns=2")
    layers = page_data((tmp_path / "new" / "page.html").read_text())["layers"]
    assert layers["rows"] == [f"layers.{layer}" for layer in range(12)]
    assert layers["cells"] == [[0] * 10 + [share, 0] for share in (0.001, 0.1)]


def test_a_report_names_a_version_that_it_cannot_read(tmp_path):
    record(tmp_path, 4)
    flip(next(tmp_path.glob("_refit/data/000000000003-*/manifest*")))
    with refit.history(f"uri={tmp_path}") as history:
        assert page_data(history.report().html)["unreadable"][0] == "v3"


def test_a_report_that_fails_leaves_the_old_page(tmp_path):
    (out := tmp_path / "page.html").write_text("old")
    assert "Nothing is published" in fails("report", f"uri={tmp_path / 'absent'}", f"out={out}")
    assert "a local file" in fails("report", f"uri={tmp_path}", f"out={tmp_path}")
    assert out.read_text() == "old"


def test_steps_are_marked_as_superseded_whatever_the_resumed_run_published_first(tmp_path):
    for names in (["step-1", "step-2", "step-3", "step-4"], [None, "step-3"]):
        with refit.publisher(f"uri={tmp_path}") as publisher:
            for name in names:
                publisher.publish({"at": torch.zeros(1)}, name)
    with refit.history(f"uri={tmp_path}") as history:
        assert history.versions()["superseded"].to_pylist() == [False, False, True, True, False, False]


def test_the_steps_that_a_resumed_run_did_again_are_marked_and_left_out_of_a_bisection(tmp_path):
    for run, numbers in enumerate([range(8, 14), range(10, 13)]):
        with refit.publisher(f"uri={tmp_path}", f"name=trainer-{run}") as publisher:
            for number in numbers:
                publisher.publish({"at": torch.tensor([run, number])}, f"step-{number}", metadata={"step": number})
    live = {"at": torch.zeros(2, dtype=torch.int64)}
    with refit.history(f"uri={tmp_path}") as history:
        rows = history.versions().to_pylist()
        assert [(row["trainer"], row["superseded"]) for row in rows] == (
            [("trainer-0", False)] * 2 + [("trainer-0", True)] * 4 + [("trainer-1", False)] * 3
        )
        assert history.load({"step": 11})["at"].tolist() == [1, 11]
        assert history.bisect(live, lambda: live["at"][1] >= 11) == "step-11" and live["at"].tolist() == [1, 11]
        assert history.bisect(live, lambda: live["at"][1] >= 11, bad="step-13@6") == "step-11@4"
        assert history.load("step-11@4")["at"].tolist() == [0, 11]
