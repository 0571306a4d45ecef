"""The contracts of capture, diff, encode and checksum."""

import inspect
from contextlib import suppress

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.memory.digest import digest_pieces
from tests.contracts.variants import names, stage
from tests.weights import assert_same_bits, cloned, noise, step

DTYPES = (torch.uint8, torch.bfloat16, torch.float32, torch.int64)
DIFF_FOR = {"raw": "whole", "xor_zstd": "xor", "example": "example"}  # other encoders take any delta


def pairs():
    """Chunks and their bases, of random bits: unchanged, sparse and dense, in each width."""
    for dtype in DTYPES:
        old = {"w": noise((33, 64), dtype, torch.Generator().manual_seed(0))}
        for share in (0, 0.01, 1):
            yield refit.Chunk.of(step(cloned(old), share)["w"]), refit.Chunk.of(old["w"])


def delta_of(name, chunk, base):
    diff = stage("diff", name)
    return diff(chunk) if name == "whole" else diff(chunk, base)


# The others convert particular kinds of model (PEFT, Megatron, FP8), and are tested on those.
@pytest.mark.parametrize("name", ["default", "example"])
def test_a_capture_gives_each_tensor_s_bits_once_and_leaves_the_model_alone(name):
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.BatchNorm1d(4)).bfloat16()
    before = cloned(model.state_dict())
    shards = [shard for bucket in stage("capture", name)(model).buckets for shard in bucket]
    assert len(shards) == len(before)
    assert_same_bits({shard.name: shard.tensor for shard in shards}, before)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("name", names("diff"))
def test_a_diff_turns_the_base_into_the_chunk_and_writes_to_neither(name):
    for chunk, base in pairs():
        new, old = chunk.bits.copy(), base.bits.copy()
        delta = delta_of(name, chunk, base)
        assert np.array_equal(chunk.bits, new) and np.array_equal(base.bits, old)
        assert delta.size == chunk.size and delta.values.dtype == new.dtype
        if delta.positions is not None:
            assert delta.positions.dtype == np.uint32 and (np.diff(delta.positions.astype(int)) > 0).all()
        assert delta.changed_bytes == (new.nbytes if name == "whole" else (new != old).sum() * new.itemsize)
        delta.apply(old)
        assert np.array_equal(old, new)


def records(name):
    """Each record, with what `decode` is called with and the bits that it must lead to."""
    for chunk, base in pairs():
        for delta in (refit.Whole.of(chunk), delta_of(DIFF_FOR.get(name, "sparse"), chunk, base)):
            encode, old = stage("encode", name), None if isinstance(delta, refit.Whole) else base
            record = encode(delta, old) if "base" in inspect.signature(encode).parameters else encode(delta)
            yield np.frombuffer(record.data, np.uint8).copy(), old and old.bits.copy, chunk, base


@pytest.mark.parametrize("name", names("encode"))
def test_an_encoder_decodes_what_it_encoded_and_an_empty_record_means_no_change(name):
    for data, old, chunk, base in records(name):
        bits = base.bits.copy() if old else np.zeros_like(base.bits)
        if len(data):
            delta = stage("encode", name).decode(data, chunk.size, bits.itemsize, old)
            assert old or (delta.op, delta.positions) == (refit.Op.SET, None)
            delta.apply(bits)
        assert np.array_equal(bits, chunk.bits)


@pytest.mark.parametrize("name", names("encode"))
def test_a_damaged_record_is_refused_or_stays_inside_its_chunk(name):
    random, refused = np.random.default_rng(0), 0
    for data, old, chunk, base in records(name):
        if len(data):
            flipped = data.copy()
            flipped[random.integers(min(len(data), 24))] ^= 0x55
            for damaged in (flipped, data[: len(data) // 2].copy()):
                refused += 1
                with suppress(refit.IntegrityError):
                    stage("encode", name).decode(damaged, chunk.size, base.bits.itemsize, old).apply(base.bits.copy())
                    refused -= 1
    assert refused


@pytest.mark.parametrize("name", names("checksum"))
def test_a_checksum_stage_gives_the_digest_that_generators_take_and_a_32_bit_checksum(name):
    checksum = stage("checksum", name)
    for chunk, _ in pairs():
        assert checksum(chunk).by_tensor(1).tolist() == digest_pieces(chunk.pieces, chunk.bits).tolist()
    seals = [checksum.seal(data) for data in (b"record", np.frombuffer(b"record", np.uint8), b"recorc")]
    assert all(0 <= seal < 1 << 32 for seal in seals) and seals[0] == seals[1]
    assert seals[0] != seals[2] or seals == [0, 0, 0]
