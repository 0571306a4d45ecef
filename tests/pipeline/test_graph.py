import zlib
from dataclasses import dataclass

import numpy as np
import pytest

import refit
from refit.pipeline.history.format import Entry, Receipt
from refit.stages.announce import PollAnnounce
from refit.stages.capture import Capture
from refit.stages.checksum import Xxh3Checksum
from refit.stages.diff import SparseDiff, XorDiff
from refit.stages.encode import PlanesEncode, RawEncode, XorZstdEncode
from refit.stages.index import LogIndex
from refit.stages.install import InPlaceInstall
from refit.stages.transfer import StoreTransfer
from refit.stages.upload import ObjectsUpload
from tests.weights import assert_same_bits, blank, cloned, model, step


def by_hand(**others):
    stages = {
        "capture": Capture(),
        "diff": SparseDiff(),
        "encode": PlanesEncode(),
        "checksum": Xxh3Checksum(),
        "upload": ObjectsUpload(),
        "index": LogIndex(),
        "announce": PollAnnounce(),
        "transfer": StoreTransfer(),
        "install": InPlaceInstall(),
    }
    return refit.Graph(**stages | others)


def run(uri, graph, *overrides):
    weights = model()
    with (
        refit.publisher(f"uri={uri}", "chunk_bytes=4096", *overrides, graph=graph) as sender,
        refit.subscriber(target := blank(weights), f"uri={uri}", *overrides, graph=graph) as receiver,
    ):
        reports = []
        for seed in range(2):
            reports.append(sender.publish(step(weights, seed=seed)))
            receiver.sync()
            assert_same_bits(target, weights)
    return reports


class DenseXor(refit.Stage):
    def __call__(self, chunk: refit.Chunk, base: refit.Chunk) -> refit.Delta:
        return refit.Delta(len(chunk.bits), chunk.bits ^ base.bits, op=refit.Op.XOR)


class Deflate(refit.Encoder):
    name = "deflate"

    def __call__(self, delta: refit.Delta) -> refit.Record:
        return refit.Record(bytes([delta.op]) + zlib.compress(delta.values))

    def decode(self, data, size, width, base):
        return refit.Delta(size, np.frombuffer(zlib.decompress(data[1:]), f"u{width}"), op=refit.Op(data[0]))


@dataclass
class Count:
    nbytes: int

    @staticmethod
    def merge(parts):
        return Count(sum(part.nbytes for part in parts))


class Measure(refit.Stage):
    def __call__(self, delta: refit.Delta) -> Count:
        return Count(delta.changed_bytes)


class Tell(refit.Stage):
    def __init__(self):
        self.told = []

    def __call__(self, entry: Entry, measure: Count) -> None:
        self.told.append((entry.version, measure.nbytes))


def test_a_graph_needs_no_yaml(tmp_path):
    assert run(tmp_path, by_hand())[1].base == "v1"


def test_each_stage_runs_alone_on_a_tensor():
    old = model()
    new = step(cloned(old))["embed"]
    chunk, base = refit.Chunk.of(new), refit.Chunk.of(old["embed"])
    delta = SparseDiff()(chunk, base)
    assert delta.positions.tolist() == (new != old["embed"]).view(-1).nonzero().view(-1).tolist()
    record = PlanesEncode()(delta)
    PlanesEncode().decode(np.frombuffer(record.data, np.uint8), delta.size, 2, lambda: base.bits).apply(base.bits)
    assert_same_bits({"embed": old["embed"]}, {"embed": new})
    assert Xxh3Checksum()(base).digests == Xxh3Checksum()(chunk).digests


def test_own_stages_replace_built_in_ones(tmp_path):
    run(tmp_path, by_hand(diff=DenseXor(), encode=Deflate()))
    with (
        refit.subscriber(blank(model()), f"uri={tmp_path}") as other,
        pytest.raises(refit.FormatError, match="'deflate'"),
    ):
        other.sync()


def test_own_stages_come_from_overrides_too(tmp_path):
    chosen = [
        "diff=whole",
        "~diff.backend",
        f"diff._target_={__name__}.DenseXor",
        f"+branches.measure._target_={__name__}.Measure",
    ]
    rows = {row["stage"]: row for row in run(tmp_path, None, *chosen)[1].metrics.to_pylist()}
    assert rows["diff"]["bytes"] == rows["measure"]["bytes"] == rows["capture"]["bytes"]


def test_branches_run_at_their_own_scope(tmp_path):
    reports = run(tmp_path, by_hand().add("measure", Measure()).add("tell", tell := Tell()))
    assert tell.told == [(report.version, report.changed_bytes) for report in reports]


def test_a_plain_function_is_a_branch_and_ports_can_be_wired_by_hand(tmp_path):
    seen = []
    reports = run(tmp_path, by_hand().add("sizes", lambda thing: seen.append(thing.nbytes), thing="capture"))
    assert sum(seen) == 2 * reports[0].total_bytes


def test_a_failing_stage_stops_the_step_and_leaves_the_publisher_usable(tmp_path):
    failures = [ZeroDivisionError("mine")]

    def flaky(chunk):
        if failures and "left" in chunk.names:
            raise failures.pop()

    graph, weights = by_hand().add("flaky", flaky), model()
    with refit.publisher(f"uri={tmp_path}", "chunk_bytes=1024", graph=graph) as sender:
        for form in (dict, lambda own: iter(own.items())):
            with pytest.raises(ZeroDivisionError, match="mine"):
                sender.publish(form(weights))
            sender.publish(step(weights))
            failures.append(ZeroDivisionError("mine"))
    with refit.subscriber(target := blank(weights), f"uri={tmp_path}") as receiver:
        assert receiver.sync().version == "v2"
    assert_same_bits(target, weights)


def two(first, second): ...
def text(delta: refit.Delta) -> str: ...
def chunks(chunk: list[refit.Chunk]) -> None: ...
def late(receipt: Receipt, delta: refit.Delta) -> None: ...
def idle() -> None: ...


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: refit.Graph(diff=SparseDiff()), "no stage for capture, encode"),
        (lambda: by_hand(diff=SparseDiff), "must be an instance"),
        (lambda: by_hand(diff=text), "returns str; that slot must return Delta"),
        (lambda: by_hand(encode=text), "subclass of refit.Encoder"),
        (lambda: by_hand(encode=XorZstdEncode()), r"takes XorDelta \| Whole, but diff \(SparseDiff\) gives Delta"),
        (lambda: by_hand(diff=XorDiff(), encode=RawEncode()), "takes Whole, but diff"),
        (lambda: by_hand().add("x", two, first="diff"), "x.second .* is open"),
        (lambda: by_hand().add("x", two, first="diff", second="nowhere"), "wired to 'nowhere'"),
        (lambda: by_hand().add("x", two, third="diff"), "no port 'third'"),
        (lambda: by_hand(wiring={"nobody": {"a": "diff"}}), "names 'nobody'"),
        (lambda: by_hand().replace(dif=XorDiff()), "no node 'dif'"),
        (lambda: by_hand().add("diff", XorDiff()), "already a node"),
        (lambda: by_hand().add("x", chunks), "cannot be collected"),
        (lambda: by_hand().add("x", late), "no merge"),
        (lambda: by_hand().add("x", idle), "no port"),
        (
            lambda: by_hand(a=two, b=two, wiring={n: {"first": "diff", "second": m} for n, m in ("ab", "ba")}),
            "cycle, (a -> b -> a|b -> a -> b)",
        ),
    ],
)
def test_a_graph_that_could_not_run_is_refused_when_built(build, phrase):
    with pytest.raises(refit.GraphError, match=phrase):
        build()


def test_a_branch_that_needs_a_base_sits_out_whole_versions(tmp_path):
    seen = []

    def old_bytes(base: refit.Chunk) -> int:
        return base.nbytes

    graph = by_hand().add("old", old_bytes).add("total", lambda old: seen.append(old))
    reports = run(tmp_path, graph)
    assert sum(seen) == reports[1].total_bytes
