"""Stored data whose hashes are in order and whose contents are not."""

import base64
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import zstandard

import refit
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import Schema
from refit.pipeline.history import format as limits
from refit.pipeline.history.format import Part
from refit.stages.encode import PlanesEncode
from tests.pipeline.recovery.forgery import Forgery, packed
from tests.pipeline.recovery.test_damage import with_files
from tests.pipeline.recovery.world import Engine, graph_named
from tests.weights import cloned

FAR = ["../outside", "/etc/passwd", "a/../../b", "a\\b", "line\nbreak", "x" * 2000]


@pytest.fixture
def forgery(world):
    """Of v2, a delta of one chunk."""
    world.weights = {"w": torch.randn(32, 32).bfloat16()}
    world.advance(world.publisher(), 2, share=0.1)
    return Forgery(world.objects, 2)


def refused(world, match, error=refit.IntegrityError):
    """A generator at v1 refuses the newest version before any write. Gives the message."""
    subscriber = world.subscriber(engine := Engine(cloned(world.truth["v1"])))
    with pytest.raises(error, match=match) as caught:
        subscriber.sync()
    assert engine.calls == [] and torch.equal(engine.weights["w"], world.truth["v1"]["w"])
    assert str(caught.value).isprintable()
    return str(caught.value)


def with_record(forgery, world, record, offset=0, size=None):
    seal = world.graph["checksum"].seal(record)
    part = Part.of([forgery.put("record", record)["key"]], [(0, offset, size or len(record), seal)])
    forgery.manifest["parts"] = [{"objects": part.objects, "table": base64.b64encode(part.table).decode()}]
    forgery.save()


def test_a_forgery_that_changes_nothing_is_accepted(world, forgery):
    with_record(forgery, world, world.objects[world.data(2)[0]])
    world.assert_rebuilds("v2")


@pytest.mark.parametrize("path", FAR, ids=range(len(FAR)))
@pytest.mark.parametrize("place", ["manifest", "layout", "object", "file name", "file", "copy"])
def test_no_path_leaves_its_folder(world, forgery, place, path):
    manifest, own = forgery.manifest, forgery.put("file", b"x")
    {
        "manifest": lambda: forgery.entry["manifest"].update(key=path),
        "layout": lambda: manifest["layout"].update(key=path),
        "object": lambda: manifest["parts"][0].update(objects=[path]),
        "file name": lambda: manifest.update(files={path: own}),
        "file": lambda: manifest.update(files={"config.json": {**own, "key": path}}),
        "copy": lambda: manifest.update(copies={path: own}),
    }[place]()
    forgery.save()
    refused(world, "not a valid object key|the limit is 1,024")
    assert path not in world.faults.keys("get", "read_into", "size")


def test_a_config_file_is_never_in_a_subfolder(world, forgery):
    forgery.manifest["files"] = {"sub/config.json": forgery.put("file", b"x")}
    forgery.save()
    refused(world, "no plain file name")


def test_a_manifest_cannot_make_a_publisher_write_into_the_log(world, forgery):
    forgery.manifest["copies"] = {"_refit/floor/000000000009.json": forgery.put("file", b"{}")}
    forgery.save()
    assert world.advance(world.publisher()).base is None
    assert world.numbers("floor") == []


@pytest.mark.parametrize("version", ["v2", "theirs"])
def test_a_manifest_cannot_make_clean_up_delete_what_is_not_ours(world, forgery, version):
    world.objects["theirs/results.csv"] = b"precious"
    forgery.entry["version"] = forgery.manifest["version"] = version
    forgery.manifest["copies"] = {"theirs/results.csv": forgery.put("file", b"anything")}
    forgery.manifest["parts"][0]["objects"].append("theirs/results.csv")
    forgery.save()
    world.advance(world.publisher(graph=graph_named("full"), keep=1), 2)
    assert world.numbers("log") == [4] and world.objects["theirs/results.csv"] == b"precious"


@pytest.mark.parametrize("key", ["encoding", "checksum"])
def test_a_manifest_names_no_class(world, forgery, key):
    for document in (forgery.entry, forgery.manifest, forgery.layout):
        document["_target_"] = "this.s"
    forgery.manifest[key] = "this.s"
    forgery.save()
    refused(world, "stage 'this.s', which this subscriber does not have", refit.FormatError)
    assert "this" not in sys.modules


@pytest.mark.parametrize("document", ["entry", "manifest", "layout"])
def test_a_newer_format_is_refused_by_name_whatever_else_differs(world, forgery, document):
    known = 1 if document == "manifest" else 2
    newer = b'{"format":%d,"version":[]}' % (known + 1)
    forgery.save(**{document: newer if document == "entry" else packed(newer)})
    refused(world, f"is in format {known + 1}, and this release reads up to {known}. Upgrade", refit.FormatError)
    before = dict(world.objects)
    if document != "layout":
        with pytest.raises(refit.FormatError):
            world.advance(world.publisher())
        with pytest.raises(refit.FormatError):
            world.clean(1)
        assert world.objects == before


ENTRIES = {
    "a path as its name": {"version": "../v2"},
    "an escape in its name": {"version": "\x1b[2J"},
    "an escape in its parent": {"parent": "\x1b[2J"},
    "another number": {"number": 7},
    "a negative size": {"wire_bytes": -1},
    "a counter of 100 bits": {"counter": 1 << 100},
    "a time that no calendar has": {"time_s": 1e300},
    "another fingerprint": {"fingerprint": "0"},
    "no parent": {"parent": None},
    "format 0": {"format": 0},
}


@pytest.mark.parametrize("fault", ENTRIES)
def test_an_entry_that_makes_no_sense_is_refused(world, forgery, fault):
    forgery.entry.update(ENTRIES[fault])
    forgery.save()
    refused(world, "is damaged|does not agree")


def test_an_entry_far_up_the_log_costs_no_walk_down_to_the_others(world, forgery):
    forgery.entry["number"] = far = 10**12 - 1
    world.objects[f"_refit/log/{far}.json"] = zstandard.decompress(packed(forgery.entry))
    world.faults.calls.clear()
    world.assert_rebuilds("v1")
    assert world.clean(1).versions == 0
    assert len(world.faults.calls) < 100
    with pytest.raises(refit.IntegrityError, match="no number left"):
        world.advance(world.publisher())


LAYOUTS = {
    "a tile past the end": ({"tables": [[[0, 1, 32, 0, 32]]]}, "overlap"),
    "a gap": ({"tables": [[[0, 0, 31, 0, 32]]]}, "has a gap"),
    "an overlap": ({"tables": [[[0, 0, 17, 0, 32], [0, 16, 16, 0, 32]]]}, "overlap"),
    "a tile twice": ({"tables": [[[0, 0, 32, 0, 32]] * 2]}, "repeated"),
    "a rank that is not there": ({"tables": [[[1, 0, 32, 0, 32]]]}, "on no rank"),
    "a negative row": ({"tables": [[[0, -1, 33, 0, 32]]]}, ">= 0"),
    "a table that is not there": ({"table_of": [1]}, "damaged"),
    "a tie to nothing": ({"ties": {"a": "b"}}, "tied to nothing"),
    "chunks of no bytes": ({"chunk_bytes": 0}, ">= 8"),
    "a million ranks": ({"ranks": 10**6}, "<= 65536"),
    "a shape that overflows": ({"shapes": [[1 << 40, 1 << 40]]}, "bytes; the limit is"),
    "an empty shape that overflows": ({"shapes": [[1 << 40, 1 << 40, 0]]}, "bytes; the limit is"),
    "too many chunks": ({"shapes": [[1 << 40]]}, "chunks; the limit is 16,777,216"),
    "one table for two shapes": (
        {"names": ["a", "w"], "dtypes": ["BF16"] * 2, "shapes": [[32, 32], [16, 64]], "table_of": [0, 0]},
        "another shape",
    ),
}


@pytest.mark.parametrize("fault", LAYOUTS)
def test_a_layout_that_makes_no_sense_is_refused(world, forgery, fault):
    change, phrase = LAYOUTS[fault]
    forgery.layout.update(change)
    forgery.save()
    refused(world, phrase)


def test_a_tensors_name_is_shown_as_plain_text(world, forgery):
    forgery.layout["names"] = ["\x1b]0;owned\x07"]
    forgery.save()
    assert r"\x1b]0;owned\x07" in refused(world, "does not fit this model", refit.WeightsError)


def peak_of_refusing(world, match):
    world.assert_rebuilds("v1")  # loading kernels takes memory too
    tracemalloc.start()
    try:
        refused(world, match)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def zeros_frame(size, declared):
    """A zstd frame of `size` zeros in run-length blocks, whose header says `declared`."""
    blocks = size >> 17
    block = struct.pack("<I", 1 << 20 | 2)[:3] + b"\0"
    head = b"\x28\xb5\x2f\xfd" + (b"\x00\x58" if declared is None else b"\xc0\x58" + struct.pack("<Q", declared))
    return head + block * (blocks - 1) + bytes([block[0] | 1]) + block[1:]


def test_the_bombs_are_real():
    assert zstandard.decompress(zeros_frame(1 << 20, 1 << 20)) == bytes(1 << 20)


@pytest.mark.parametrize("declared", [1 << 30, 1024, None], ids=["honest", "lying", "silent"])
@pytest.mark.parametrize("place", ["manifest", "layout", "planes", "xor_zstd"])
def test_nothing_is_decompressed_past_its_limit_or_its_declared_size(world, forgery, place, declared):
    bomb = zeros_frame(1 << 30, 2048 if (place, declared) == ("xor_zstd", 1024) else declared)
    if place in ("manifest", "layout"):
        forgery.save(**{place: bomb})
    else:
        forgery.manifest["encoding"] = place
        head = struct.pack("<BHII", 8 + 1, 1, 1024, len(bomb)) if place == "planes" else b""
        with_record(forgery, world, head + bomb)
    assert peak_of_refusing(world, "declares|decompress") < 1 << 20


@pytest.mark.parametrize(
    ("item", "count", "limit"), [(b"[],", limits.MAX_LISTS, "lists"), (b"0,", limits.MAX_VALUES, "values")]
)
def test_a_small_document_of_very_many_values_is_refused_before_it_is_parsed(world, forgery, item, count, limit):
    document = b'{"format":1,"tables":[' + item * count + b"[]]}"
    forgery.save(layout=packed(document))
    assert peak_of_refusing(world, f"{limit}; the limit is {count:,}") < 1.2 * len(document)


def test_the_layout_of_a_trillion_parameters_on_256_ranks_is_within_the_limits():
    count, rows = 70_000, np.arange(256)
    schema = Schema(
        tuple(f"layers.{n:05d}.experts.weight" for n in range(count)), ("BF16",) * count, ((2048, 7168),) * count
    )
    table = np.column_stack([rows, 8 * rows, 0 * rows + 8, 0 * rows, 0 * rows + 7168])
    layout = Layout(schema, Placement(256, [table], np.zeros(count, np.int64)), 4 << 20, True)
    assert schema.total_bytes > 2e12
    assert limits.unpack_layout(limits.pack_layout(layout), "it").structure == layout.structure


def test_too_many_tensors_are_refused(world, forgery):
    forgery.layout["names"] = [""] * (limits.MAX_TENSORS + 1)
    forgery.save()
    refused(world, r"past a limit.*<= 1048576.*names")


@pytest.mark.parametrize("size", [-1, limits.MAX_DOCUMENT_BYTES + 1])
def test_an_object_of_a_size_past_the_limit_is_not_asked_for(world, forgery, size):
    forgery.manifest["layout"].update(key="huge", size=size)
    forgery.save()
    refused(world, "the limit is 268,435,456")
    assert "huge" not in world.faults.keys("get")


def test_what_could_not_be_read_is_not_published(world):
    files = {f"{n}.json": b"" for n in range(limits.MAX_FILES + 1)}
    with pytest.raises(refit.WeightsError, match="1,025 config and tokenizer files; the limit is 1,024"):
        world.advance(world.publisher(graph=with_files(world, files)))
    assert world.numbers("log") == []


@pytest.mark.parametrize("positions", [[1024], [5, 2**32 - 1], [7, 3], [3, 3]])
def test_a_position_outside_its_chunk_or_out_of_order_is_refused(world, forgery, positions):
    delta = refit.Delta(1024, np.ones(len(positions), np.uint16), np.array(positions, np.uint32), refit.Op.ADD)
    with_record(forgery, world, PlanesEncode()(delta).data)
    refused(world, "position outside its chunk")


@pytest.mark.parametrize(
    ("offset", "size", "phrase"),
    [(-1, None, "points outside"), (1 << 62, None, "points outside"), (9, None, "cut off"), (0, 2**32 - 1, "gives")],
)
def test_a_record_that_lies_outside_its_object_is_refused(world, forgery, offset, size, phrase):
    with_record(forgery, world, world.objects[world.data(2)[0]], offset, size)
    refused(world, phrase)


def test_a_sound_record_of_other_changes_fails_the_proof(world, forgery):
    delta = refit.Delta(1024, np.ones(1, np.uint16), np.array([3], np.uint32), refit.Op.ADD)
    with_record(forgery, world, PlanesEncode()(delta).data)
    refused(world, "does not match its digests in 'w'")
