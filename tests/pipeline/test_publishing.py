import gc
import json
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import refit
from refit.stages.diff import SparseDiff
from refit.stages.upload import ObjectsUpload
from tests.faults import Faults
from tests.weights import DELTA_GRAPHS, GRAPHS, assert_same_bits, blank, cloned, model, step

every_graph = pytest.mark.parametrize("graph", GRAPHS)
every_delta_graph = pytest.mark.parametrize("graph", DELTA_GRAPHS)


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def faults(uri):
    with Faults(uri) as faults:
        yield faults


def publisher(uri, graph="sparse_delta", *overrides, **keywords):
    return refit.publisher(
        f"uri={uri}", f"graph={graph}", "chunk_bytes=4096", *Faults.overrides, *overrides, **keywords
    )


def pulled(uri, like, version=None, *overrides):
    with refit.subscriber(target := blank(like), f"uri={uri}", *overrides) as subscriber:
        subscriber.sync(version)
    return target


def is_data(key):
    return key.endswith((".bin", ".safetensors"))


@every_graph
def test_stage_writes_nothing_and_publish_writes_data_before_the_index(uri, faults, graph):
    with publisher(uri, graph) as sender:
        staged = sender.stage(model())
        assert not faults.keys("put") and not uri.exists()
        report = staged.publish()
        written = faults.keys("put")
        assert staged.publish() is report and faults.keys("put") == written
        assert report.wire_bytes == sum(call.size for call in faults.calls if call.method == "put")
    commit = written.index("_refit/log/000000000001.json")
    assert is_data(written[0]) and not any(map(is_data, written[commit:]))
    assert (report.version, report.base, report.changed_bytes) == ("v1", None, report.total_bytes)


@every_graph
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("key", ["*.[bs][ia][nf]*", "*manifest*", "_refit/log/*"])
def test_a_retry_sends_the_bytes_captured_before_the_failure(uri, faults, graph, key, after):
    weights = model()
    with publisher(uri, graph) as sender:
        sender.publish(weights)
        captured = cloned(step(weights))
        staged = sender.stage(weights)
        step(weights, seed=2)
        faults.fail("put", key, after=after)
        faults.fail("get", "_refit/log/*")  # so that even a commit that went through is of unknown outcome
        with pytest.raises(refit.StoreError, match="injected"):
            staged.publish()
        faults.heal()
        assert sender.version == "v1"
        assert staged.publish().version == "v2"
        assert sender.publish(weights).base == (None if graph == "full" else "v2")
    assert_same_bits(pulled(uri, weights, "v2"), captured)
    assert_same_bits(pulled(uri, weights, "v3"), weights)


def test_a_retry_skips_the_uploads_that_finished(uri, faults):
    with publisher(uri) as sender:
        staged = sender.stage(model())
        faults.fail("put", "*manifest*")
        with pytest.raises(refit.StoreError):
            staged.publish()
        staged.publish()
    assert len([key for key in faults.keys("put") if is_data(key)]) == 1


@every_delta_graph
def test_failed_upload_does_not_advance_the_base(uri, faults, graph):
    weights = model()
    with publisher(uri, graph) as sender:
        sender.publish(weights)
        faults.fail("put")
        with pytest.raises(refit.StoreError):
            sender.publish(step(weights))
        report = sender.publish(step(weights, seed=2))
    assert (report.version, report.base) == ("v2", "v1")
    assert_same_bits(pulled(uri, weights), weights)


def test_only_one_version_is_staged_at_a_time(uri):
    weights = model()
    with publisher(uri) as sender:
        first = sender.stage(weights)
        with pytest.raises(refit.ConflictError, match="v1 is still staged"):
            sender.stage(weights)
        first.discard()
        with pytest.raises(refit.ConflictError, match="discarded"):
            first.publish()
        assert sender.publish(step(weights)).version == "v1"
    assert_same_bits(pulled(uri, weights), weights)


@every_delta_graph
def test_a_step_that_changes_nothing_is_a_version_with_no_data(uri, faults, graph):
    weights = model()
    with publisher(uri, graph) as sender, refit.subscriber(blank(weights), f"uri={uri}") as receiver:
        sender.publish(weights)
        receiver.sync()
        faults.calls.clear()
        report = sender.publish(weights)
        assert (report.version, report.changed_bytes) == ("v2", 0)
        assert not any(map(is_data, faults.keys("put")))
        assert (receiver.sync().changed_bytes, receiver.version) == (0, "v2")


@every_delta_graph
def test_with_a_seed_the_first_version_is_a_delta(uri, tmp_path, graph):
    (seed := tmp_path / "seed").mkdir()
    weights = model()
    save_file(weights, seed / "model.safetensors")
    loaded, start = cloned(weights), cloned(weights)
    with publisher(uri, graph, f"seed={seed}") as sender:
        report = sender.publish(step(weights))
    assert (report.version, report.base) == ("v1", "v0") and report.wire_bytes < report.total_bytes / 4
    with refit.subscriber(loaded, f"uri={uri}") as receiver:  # it holds the seed, so it needs no copy of it
        receiver.sync()
    assert_same_bits(loaded, weights)
    assert_same_bits(pulled(uri, weights, "v1", f"seed={seed}"), weights)
    assert_same_bits(pulled(uri, weights, "v0", f"seed={seed}"), start)
    with pytest.raises(refit.MissingError, match="seed=DIR"):
        pulled(uri, weights)


class Unreadable(torch.Tensor):
    """Fails whoever reads its values; its address, if used, would fault."""

    def data_ptr(self):
        return 8


class SeedOfOwnHalf(refit.Stage):
    def __init__(self, own):
        self.own = own

    def __call__(self, weights) -> refit.Captured:
        if isinstance(weights, str):
            weights = {n: t if n in self.own else t.as_subclass(Unreadable) for n, t in model().items()}
        return refit.Captured([[refit.Shard(name, tensor) for name, tensor in weights.items()]])


def test_with_a_seed_a_rank_reads_only_the_tensors_that_it_owns(uri):
    weights, store = step(model()), torch.distributed.HashStore()
    halves, reports = (["embed", "norm"], ["left", "right", "experts", "router"]), []

    def rank(number):
        graph = refit.graph().replace(capture=SeedOfOwnHalf(halves[number]))
        with refit.publisher(f"uri={uri}", "seed=seed", graph=graph, group=refit.Group(store, number, 2)) as sender:
            reports.append(sender.publish({name: weights[name] for name in halves[number]}))

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [report.base for report in reports] == ["v0", "v0"]
    with refit.subscriber(target := model(), f"uri={uri}") as receiver:
        receiver.sync()
    assert_same_bits(target, weights)


def test_whole_checkpoints_are_split_by_size_uploaded_together_and_become_the_base(uri, faults):
    weights, together = model(), threading.Barrier(2, timeout=60)
    with publisher(uri, "xor_delta", "upload.shard_bytes=12000", "snapshot.every=2") as sender:
        faults.on("put", "*.safetensors", lambda _: together.wait(), times=2)
        bases = [sender.publish(step(weights, seed=seed)).base for seed in range(4)]
    assert bases == [None, "v1", None, "v3"]
    weight_map = json.loads((uri / "v3/model.safetensors.index.json").read_text())["weight_map"]
    files = [sorted(safe_open(uri / "v3" / file, "pt").keys()) for file in sorted(set(weight_map.values()))]
    assert files == [["embed"], ["experts", "left", "norm"], ["right", "router"]]
    assert_same_bits(pulled(uri, weights), weights)


def test_buckets_are_processed_concurrently(uri):
    together = threading.Barrier(2, timeout=60)

    class Meeting(SparseDiff):
        def __call__(self, chunk: refit.Chunk, base: refit.Chunk) -> refit.Delta:
            together.wait()
            return super().__call__(chunk, base)

    weights = {name: torch.ones(1024) for name in ("left", "right")}
    graph = refit.graph().replace(diff=Meeting())
    with refit.publisher(f"uri={uri}", "workers=2", "chunk_bytes=4096", graph=graph) as sender:
        sender.publish(weights)
        sender.publish([item] for item in step(weights).items())
    assert_same_bits(pulled(uri, weights), weights)


def _without(name):
    return [item for item in model().items() if item[0] != name]


MISTAKES = {
    "unknown": ([*model().items(), ("extra", torch.ones(2))], ["'extra' is unknown"]),
    "missing": (_without("norm"), ["'norm' is missing"]),
    "repeated": ([*_without("right"), ("left", model()["left"])], ["'left' is repeated", "'right' is missing"]),
    "dtype": ([*_without("left"), ("left", model()["left"].half())], ["'left' is F16", "not BF16"]),
    "shape": ([*_without("left"), ("left", model()["left"].view(32, 128))], ["'left' is BF16 (32, 128)", "(64, 64)"]),
}


@every_graph
@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("restart", [False, True])
def test_tensors_that_differ_from_the_history_are_named_and_make_no_version(uri, graph, mistake, form, restart):
    items, phrases = MISTAKES[mistake]
    with publisher(uri, graph) as first, publisher(uri, graph) as second:
        first.publish(model())
        sender = second if restart else first
        with pytest.raises(refit.WeightsError) as caught:
            sender.publish(form(items))
        assert all(phrase in str(caught.value) for phrase in phrases)
        weights = step(model())
        assert sender.publish(weights).version == "v2"
    assert_same_bits(pulled(uri, weights), weights)


@pytest.mark.parametrize("name", ["../x", "a/b", "", ".", "_refit", "a\\b", "a\nb", "x" * 201, 7])
def test_names_that_could_leave_the_prefix_are_refused(uri, name):
    with publisher(uri, "full") as sender, pytest.raises(refit.ConfigError, match="version"):
        sender.publish(model(), version=name)
    assert not uri.exists()


def test_a_version_given_as_a_uri_must_lie_under_the_prefix(moto_uri):
    with refit.publisher(f"uri={moto_uri}/runs/a", "graph=full") as sender:
        with pytest.raises(refit.ConfigError, match="does not lie under"):
            sender.publish(model(), version=f"{moto_uri}/runs/av1/model.safetensors.index.json")
        assert sender.publish(model(), version=f"{moto_uri}/runs/a/v1/model.safetensors.index.json").version == "v1"


def test_newest_means_last_committed_and_unnamed_versions_never_reuse_a_name(uri):
    weights = model()
    with publisher(uri) as sender, refit.subscriber(blank(weights), f"uri={uri}") as receiver:
        names = [sender.publish(step(weights), version=name).version for name in ("v7", None, "1.10", "étape 2")]
        assert names == ["v7", "v8", "1.10", "étape 2"]
        assert [receiver.sync(name).version for name in (None, "1.10", "v7")] == ["étape 2", "1.10", "v7"]


@pytest.mark.parametrize("graph", GRAPHS[1:])
def test_formats_with_the_name_in_the_path_refuse_to_reuse_it(uri, graph):
    with publisher(uri, graph) as sender:
        sender.publish(model(), version="best")
        with pytest.raises(refit.ConflictError, match="already exists"):
            sender.publish(model(1), version="best")
        assert sender.publish(model(1)).version == "v2"
    assert_same_bits(pulled(uri, model(), "best"), model())


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("checksum=crc7", "crc7"),
        ("uri=ftp://host/run", "scheme"),
        ("chunk_size=1", "chunk_size"),
        ("encode=xor_zstd", "encode.delta"),
        ("upload=safetensors", "upload.records"),
        ("encode.compression=brotli", "brotli"),
        ("timeout_s=0", "timeout_s"),
        ("timeout_s=inf", "timeout_s"),
        ("workers=two", "workers"),
        ("retention.keep=0", "retention.keep"),
        ("uri=null", "uri=DIRECTORY"),
        ("diff._target_=no.such.Stage", "no.such"),
        ("no equals sign", "config"),
    ],
)
def test_a_bad_configuration_fails_before_any_store_call(uri, faults, override, cause):
    with pytest.raises(refit.ConfigError, match=cause):
        publisher(uri, "sparse_delta", override)
    assert [call.method for call in faults.calls] in ([], ["close"])


def test_a_failed_start_closes_what_it_opened(uri, faults):
    closed = []

    class Tap(refit.Stage):
        def __call__(self, delta: refit.Delta) -> None: ...

        def close(self):
            closed.append(self)

    class Broken(Tap):
        def bind(self, context):
            raise refit.ConfigError("cannot start")

    with pytest.raises(refit.ConfigError, match="cannot start"):
        refit.publisher(
            f"uri={uri}", *faults.overrides, graph=refit.graph().add("tap", tap := Tap()).add("x", Broken())
        )
    assert closed == [tap] and [call.method for call in faults.calls] == ["close"]


def test_close_frees_the_base(uri):
    bases = []

    class Watching(ObjectsUpload):
        def allocate(self, nbytes, device):
            base = super().allocate(nbytes, device)
            bases.append(weakref.ref(base.untyped_storage()))
            return base

    sender = refit.publisher(f"uri={uri}", graph=refit.graph().replace(upload=Watching()))
    sender.publish(model())
    staged = sender.stage(step(model()))
    assert len(bases) == 1 and bases[0]() is not None
    sender.close()
    gc.collect()
    assert bases[0]() is None
    with pytest.raises(refit.ConfigError, match="closed"):
        staged.publish()


def test_reports_have_a_row_for_each_stage(uri):
    weights = model()
    with publisher(uri) as sender, refit.subscriber(blank(weights), f"uri={uri}") as receiver:
        sender.publish(weights)
        receiver.sync()
        before = cloned(weights)
        sent, received = sender.publish(step(weights)), receiver.sync()
    changed = sum(int((weights[name] != before[name]).sum()) * before[name].itemsize for name in before)
    assert sent.changed_bytes == received.changed_bytes == changed
    rows = {row["stage"]: row for row in sent.metrics.to_pylist() + received.metrics.to_pylist()}
    assert set(refit.graph().stages) <= set(rows)
    assert rows["capture"]["bytes"] == sent.total_bytes
    assert rows["encode"]["bytes"] == rows["upload"]["bytes"] == rows["transfer"]["bytes"] < received.wire_bytes
    assert sent.events.num_rows == sum(sent.metrics["calls"].to_pylist())


def test_a_script_that_ends_right_after_publish_async_still_publishes(uri):
    script = f"""
import refit, time
from tests.faults import Faults
from tests.weights import model
with Faults({str(uri)!r}) as faults:
    faults.on("put", "*.bin", lambda call: time.sleep(0.3))
    refit.publisher("uri={uri}", *faults.overrides).publish_async(model())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200, cwd=Path(__file__).parents[2])
    assert_same_bits(pulled(uri, model()), model())


@pytest.mark.parametrize(
    ("local", "mebibytes", "overrides", "sizes"),
    [
        (False, 10, ["workers=8"], [10]),
        (True, 3, ["workers=4"], [3]),
        (True, 10, ["workers=0"], [10]),
        (True, 10, ["workers=2"], [5, 5]),
        (True, 10, ["workers=8"], [4, 4, 2]),
        (True, 10, ["workers=2", "upload.object_bytes=3MiB"], [3, 3, 3, 1]),
    ],
)
def test_workers_share_the_writing_of_a_version_only_on_a_local_disk(
    uri, local, mebibytes, overrides, sizes, monkeypatch
):
    monkeypatch.setattr("refit.stages.backends.stores.directory.DirectoryStore.is_local", local)
    weights = {"w": torch.arange(mebibytes << 18, dtype=torch.int32).view(-1, 1024)}
    with refit.publisher(f"uri={uri}", "encode=raw", "diff=whole", "chunk_bytes=1MiB", *overrides) as sender:
        sender.publish(weights)
    assert [path.stat().st_size / 2**20 for path in sorted(uri.rglob("*.bin"))] == sizes
    with refit.subscriber(target := blank(weights), f"uri={uri}") as receiver:
        receiver.sync()
    assert_same_bits(target, weights)
