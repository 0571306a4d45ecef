import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
import zstandard

import refit
from refit import Chunk, Delta, Op
from refit.pipeline.cli.workloads import copied, sigma_for, stepped, synthetic
from refit.stages.diff import SparseDiff
from refit.stages.encode import PlanesEncode
from refit.stages.encode.compact import CompactEncode
from tests.weights import assert_same_bits, blank

ENCODE = CompactEncode()


def chunk_of(bits):
    return Chunk.of(torch.from_numpy(bits.view({1: np.uint8, 2: np.int16, 4: np.int32}[bits.itemsize])))


def decoded(data, base):
    return ENCODE.decode(np.frombuffer(data, np.uint8), len(base), base.itemsize, lambda: base)


def round_trip(base, positions, values):
    """Whether the record was coded against the base."""
    delta = Delta(len(base), values.astype(base.dtype), positions.astype(np.uint32), Op.ADD)
    data = ENCODE(delta, chunk_of(base)).data
    back = decoded(data, base)
    assert (back.op, back.values.dtype, back.positions.dtype) == (Op.ADD, base.dtype, np.uint32)
    assert np.array_equal(back.positions, delta.positions) and np.array_equal(back.values, delta.values)
    return data[0] == 1


@pytest.fixture(scope="module")
def steps():
    first = synthetic(1.2e6, 6)
    later = stepped(first, sigma_for(first, 0.01))
    return [first, *(next(later) for _ in range(3))]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_any_base_positions_and_values_come_back(dtype):
    random, top = np.random.default_rng(0), np.iinfo(dtype).max
    for size in (200, 255, 8191, 8192, 8193, 16384, 100_003, 3_000_000):
        bases = random.integers(0, top, size, dtype, endpoint=True), np.zeros(size, dtype), np.full(size, top, dtype)
        spread = np.sort(random.choice(size, max(200, size // 50), replace=False))
        at_the_ends = np.r_[:100, size - 100 : size]  # one gap far above the mean
        for base in bases:
            for positions in (spread, at_the_ends, np.r_[: size // 2 + 99, size - 1]):
                values = random.integers(1, top, len(positions), endpoint=True)
                values[:4] = 1, top, top // 2, top // 2 + 1
                assert round_trip(base, positions, values)


def test_what_the_base_cannot_help_with_is_stored_as_planes():
    base, many = np.arange(5000, dtype=np.uint16), np.arange(0, 5000, 10)
    assert not round_trip(base, many[:5], np.ones(5))
    assert not round_trip(base, many, np.arange(500))  # a difference of 0
    assert not round_trip(base.astype(np.uint32), many, np.ones(500))
    assert ENCODE(SparseDiff()(chunk_of(base), chunk_of(base)), chunk_of(base)).nbytes == 0


def test_a_realistic_step_takes_under_a_byte_for_each_change():
    before = synthetic(4e6, 1)
    new, old = (Chunk.of(*own.values()) for own in (next(stepped(before, sigma_for(before, 0.01))), before))
    delta = SparseDiff()(new, old)
    assert ENCODE(delta, old).nbytes < min(len(delta.values), 0.7 * PlanesEncode()(delta).nbytes)


def test_the_stored_format_is_fixed():
    """Written out from the format: one class below level 128, one from it on, and three changes."""
    base = np.array([0x3C00, 0x4000] * 20, np.uint16)  # levels 120 and 128 in turn
    frames = [zstandard.compress(tokens) for tokens in (bytes([0x02, 0x10]), bytes([0x03]), b"")]
    limits, shifts = bytes([0, 128, *[255] * 6]), bytes([0, 1, *[0] * 6])
    head = struct.pack("<B8s8s8I3I", 1, limits, shifts, 2, 1, *[0] * 6, *map(len, frames))
    # From the lowest bit: +1 | negative, and the low bit of 3 | the low bit of the gap 7, and +1.
    delta = decoded(b"".join([head, *frames, bytes([0b0_1_11_0])]), base)
    assert delta.positions.tolist() == [4, 6, 15]
    assert delta.values.view(np.int16).tolist() == [1, -3, 1]


def test_a_damaged_record_is_refused_or_stays_inside_its_chunk(steps):
    new, old = (Chunk.of(next(iter(own.values()))) for own in (steps[1], steps[0]))
    data, random = ENCODE(SparseDiff()(new, old), old).data, np.random.default_rng(0)
    for length in [*range(80), len(data) - 1]:
        with pytest.raises(refit.IntegrityError):
            decoded(data[:length], old.bits)
    for base in (old.bits[:5000], np.zeros_like(old.bits), old.bits.astype(np.uint32)):
        with pytest.raises(refit.IntegrityError):
            decoded(data, base)
    with pytest.raises(refit.IntegrityError):
        ENCODE.decode(np.frombuffer(data, np.uint8), len(old.bits), 2, None)
    accepted = 0
    for trial in range(3000):
        damaged = bytearray(data)
        damaged[random.integers(64 if trial % 2 else len(data))] = random.integers(256)
        with suppress(refit.IntegrityError):
            delta = decoded(damaged, old.bits)
            assert len(delta.positions) == len(delta.values) and delta.positions[-1] < len(old.bits)
            assert (np.diff(delta.positions.astype(np.int64)) > 0).all()
            accepted += 1
    assert 0 < accepted < 3000


def test_a_subscriber_that_knows_only_the_uri_follows_joins_late_and_goes_back(steps, tmp_path):
    live, late, uri = blank(steps[0]), blank(steps[0]), f"uri={tmp_path}"
    with refit.publisher(uri, "encode=compact") as publisher, refit.subscriber(live, uri) as subscriber:
        for weights in steps:
            report = publisher.publish(weights)
            subscriber.sync()
            assert_same_bits(live, weights)
        assert report.wire_bytes < 0.0065 * report.total_bytes
        subscriber.sync("v2")
        assert_same_bits(live, steps[1])
    with refit.subscriber(late, uri) as subscriber:
        subscriber.sync()
    assert_same_bits(late, steps[-1])


def test_drift_in_the_base_is_repaired_and_never_decoded_into_wrong_weights(steps, tmp_path):
    live, uri = blank(steps[0]), f"uri={tmp_path}"
    with refit.publisher(uri, "encode=compact") as publisher, refit.subscriber(live, uri) as subscriber:
        publisher.publish(steps[0])
        subscriber.sync()
        name = next(iter(live))
        live[name].mul_(16)  # it shares a chunk with the others
        publisher.publish(steps[1])
        assert subscriber.sync().repaired == (name,)
    assert_same_bits(live, steps[1])


def test_a_reader_of_column_shards_is_told_at_its_first_version(steps, tmp_path):
    with refit.publisher(f"uri={tmp_path}", "encode=compact") as publisher:
        publisher.publish(steps[0])
    store = torch.distributed.HashStore()

    def rank(number):
        halves = {name: tensor.chunk(2, 1)[number] for name, tensor in copied(steps[1]).items()}
        shards = [
            refit.Shard(name, own, tuple(steps[0][name].shape), (0, number * own.shape[1]))
            for name, own in halves.items()
        ]
        with (
            refit.subscriber(shards, f"uri={tmp_path}", group=refit.Group(store, number, 2)) as subscriber,
            pytest.raises(refit.ConfigError, match="encode=planes"),
        ):
            subscriber.sync()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2)))


@pytest.mark.gpu
def test_it_works_with_the_weights_and_the_base_on_a_device(steps, tmp_path):
    versions = [{name: tensor.cuda() for name, tensor in weights.items()} for weights in steps]
    live, uri = blank(versions[0]), f"uri={tmp_path}"
    with refit.publisher(uri, "encode=compact", "diff.base=device") as publisher, refit.subscriber(live, uri) as reader:
        for weights in versions:
            publisher.publish(weights)
            reader.sync()
            assert_same_bits(live, weights)
