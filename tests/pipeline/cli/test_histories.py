"""inspect, verify and gc."""

import os
import shutil

import pytest
import torch

import refit
from tests.pipeline.cli.commands import GRAPHS, as_json, fails, flip, held, ok, publish, run, save, tree


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    """Five versions under each graph, with a whole copy at v3 and v5."""
    top = tmp_path_factory.mktemp("histories")
    for graph in GRAPHS:
        with refit.publisher(f"uri={top / graph}", f"graph={graph}", "snapshot.every=2", "workers=0") as publisher:
            for step in range(1, 6):
                publisher.publish(save(top / f"step-{step}", step))
    return top


@pytest.fixture
def graph():
    return "sparse_delta"


@pytest.fixture
def uri(histories, graph, tmp_path):
    return shutil.copytree(histories / graph, tmp_path / "run")


def payloads(uri, number):
    """The objects that hold an entry's records, smallest first."""
    found = (path for path in uri.rglob("*") if path.is_file() and f"{number:012d}-" in str(path))
    return sorted((path for path in found if ".json" not in path.name), key=os.path.getsize)


@pytest.mark.parametrize("command", ["inspect", "verify", "gc"])
def test_a_uri_with_no_history_is_a_failure(tmp_path, command):
    assert "Nothing is published" in fails(command, f"uri={tmp_path / 'absent'}")
    assert os.listdir(tmp_path) == []


def test_inspect_accounts_for_every_stored_byte(uri):
    rows = as_json("inspect", f"uri={uri}")
    assert [(row["version"], row["parent"]) for row in rows] == [
        ("v1", None),
        *((f"v{n + 1}", f"v{n}") for n in range(1, 5)),
    ]
    assert rows[1]["changed_bytes"] == 100 * 2 + 4 + 8
    stored = sum(len(data) for key, data in tree(uri).items() if key.startswith("_refit/data/"))
    assert sum(row["wire_bytes"] + (row["snapshot_bytes"] or 0) for row in rows) == stored
    assert sum(row["stored_bytes"] for row in rows) == sum(map(len, tree(uri).values()))
    lines = ok("inspect", f"uri={uri}", "top=2").splitlines()
    assert [line.split()[0] for line in lines] == ["version", "v4", "v5", "5"]


@pytest.mark.parametrize("graph", GRAPHS)
def test_inspect_shows_where_a_version_changes_and_what_that_costs(uri, graph):
    rows = as_json("inspect", f"uri={uri}", "version=v2")
    counted = {"large": 200, "small": 4, "step": 8}
    expected = {"frozen": 0, "empty": 0} | counted
    assert {row["name"]: row["changed_bytes"] for row in rows} == expected
    assert rows[0]["name"] == "large"
    if graph == "sparse_delta":
        assert sum(row["stored_bytes"] for row in rows) == os.path.getsize(payloads(uri, 2)[0])


def test_tensors_that_share_a_record_are_told_apart_and_named_in_plain_text(tmp_path):
    tensors = {"[bold]a\x1b[2J\n": torch.zeros(100), "b": torch.zeros(100), "c": torch.zeros(100)}
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(tensors)
        tensors["[bold]a\x1b[2J\n"][-3:], tensors["c"][0] = 1, 1
        publisher.publish(tensors)
    lines = ok("inspect", f"uri={tmp_path}", "tensors=true").splitlines()
    assert [(line.split()[0], line.split()[5]) for line in lines[1:3]] == [
        (r"[bold]a\x1b[2J\n", "3.00%"),
        ("c", "1.00%"),
    ]
    assert "2 of 3 tensors changed" in lines[3]


@pytest.mark.parametrize("graph", GRAPHS)
def test_verify_proves_a_sound_history_and_names_a_damaged_object(uri, graph):
    snapshots = 2 if graph == "sparse_delta" else 0
    assert f"Verified 5 versions and {snapshots} snapshots" in ok("verify", f"uri={uri}")
    flip(damaged := payloads(uri, 2)[0], -3)
    ran = run("verify", f"uri={uri}")
    assert ran.status == 1
    assert damaged.name in ran.err
    assert "v2: FAILED" in ran.out
    assert "v5: ok" in ran.out
    assert "Verified 2 versions" in ok("verify", f"uri={uri}", "version=v4") or graph == "full"


@pytest.mark.parametrize(
    ("graph", "damage", "words"),
    [
        ("sparse_delta", lambda uri: flip(payloads(uri, 3)[-1]), "v3 (snapshot): FAILED"),
        ("sparse_delta", lambda uri: payloads(uri, 5)[0].unlink(), "v5: FAILED"),
        ("sparse_delta", lambda uri: os.truncate(payloads(uri, 1)[0], 100), "v2: not verified"),
        ("sparse_delta", lambda uri: min(uri.glob("_refit/log/*")).unlink(), "entry 1: FAILED"),
        ("sparse_delta", lambda uri: flip(min(uri.rglob("tokenizer.json"))), "tokenizer.json is damaged"),
        ("xor_delta", lambda uri: flip(uri / "v2" / "model.safetensors.index.json"), "index.json is damaged"),
        ("xor_delta", lambda uri: flip(payloads(uri, 2)[0], 36), "damaged header"),
        ("full", lambda uri: flip(payloads(uri, 2)[0], 300), "damaged header"),
    ],
)
def test_verify_finds_damage_that_a_subscriber_might_never_meet(uri, damage, words):
    damage(uri)
    ran = run("verify", f"uri={uri}")
    assert ran.status == 1
    assert words in ran.out


def test_an_unreadable_snapshot_does_not_keep_later_deltas_from_being_verified(uri):
    min(uri.glob("_refit/snapshots/*")).write_bytes(b"not an entry")
    ran = run("verify", f"uri={uri}")
    assert ran.status == 1 and "(snapshot): FAILED" in ran.out
    assert all(f"v{step}: ok" in ran.out for step in range(1, 6))


def test_verify_needs_the_right_seed(tmp_path):
    uri, seed = f"uri={tmp_path / 'run'}", save(tmp_path / "seed", 0)
    publish(tmp_path / "run", [1], f"seed={seed}")
    assert "Verified 2 versions" in ok("verify", uri, f"seed={seed}")
    assert "seed=DIR" in fails("verify", uri)
    assert "does not match its digests" in fails("verify", uri, f"seed={save(tmp_path / 'other', 9)}")


@pytest.mark.parametrize("graph", GRAPHS)
def test_gc_deletes_only_when_told_and_leaves_every_kept_version(tmp_path, uri, graph):
    (uri / "notes.txt").write_text("mine")
    before = tree(uri)
    assert "retention.keep is not set" in ok("gc", f"uri={uri}")
    planned = ok("gc", f"uri={uri}", "retention.keep=2", "dry_run=true")
    assert tree(uri) == before
    assert ok("gc", f"uri={uri}", "retention.keep=2") == planned.replace("Would remove", "Removed")
    after = tree(uri)
    assert f"{len(before.keys() - after.keys())} objects" in planned
    assert after["notes.txt"] == b"mine"
    assert f"Verified {2 if graph == 'full' else 3} versions" in ok("verify", f"uri={uri}")
    ok("pull", f"uri={uri}", f"out={tmp_path / 'model'}", "version=v4")
    assert held(tmp_path / "model") == 4
    assert "no version 'v1'" in fails("inspect", f"uri={uri}", "version=v1")
