import json
import os
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import zstandard

import refit
from refit.pipeline.cli.main import main
from refit.pipeline.errors import FormatError, IntegrityError, MissingError, StoreError, WeightsError
from refit.stages.backends.foreign import history
from tests.faults import Faults
from tests.stages.foreign.writers import (
    CHECKSUMS,
    INDEX,
    bits,
    modelexpress_delta,
    save,
    slime_delta,
    steps,
    write_delta,
    write_whole,
)

VERSIONS = steps(5)  # the second changes nothing


@pytest.fixture
def root(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def overrides(root, tmp_path):
    return [f"uri={root}", f"seed={save(tmp_path / 'seed', VERSIONS[0])}"]


@pytest.fixture
def target():
    return {name: torch.zeros_like(tensor) for name, tensor in VERSIONS[0].items()}


@pytest.fixture
def subscriber(target, overrides):
    with refit.subscriber(target, *overrides) as opened:
        yield opened


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_a_slime_history_is_followed_exactly_and_gone_back_in(root, target, subscriber, encoding, checksum):
    assert subscriber.sync() is None
    for number in range(1, 6):
        if number == 4:
            write_whole(root / "weight_v000004", VERSIONS[4], index=encoding == "xor")
        else:
            slime_delta(root, number, VERSIONS, encoding, checksum)
        assert (subscriber.sync().version, bits(target)) == (f"{number:06d}", bits(VERSIONS[number]))
        assert subscriber.sync() is None
    for name, number in (("000003", 3), ("v1", 1), ("weight_v000005", 5), ("0", 0)):
        assert (subscriber.sync(name).version, bits(target)) == (f"{number:06d}", bits(VERSIONS[number]))


def test_a_late_joiner_starts_at_the_newest_whole_version_and_needs_no_seed(root, target):
    modelexpress_delta(root, 1, VERSIONS)
    write_whole(root / "v9", VERSIONS[3], "adler32")
    write_delta(root / "v10", "v10", "v9", *VERSIONS[3:5])
    os.utime(root / "v10" / INDEX, (1, 1))  # numbers decide, as a copied history has other times
    with refit.subscriber(target, f"uri={root}") as subscriber:
        assert (subscriber.sync().version, bits(target)) == ("v10", bits(VERSIONS[4]))
        with pytest.raises(MissingError, match="seed=DIR"):
            subscriber.sync("v1")


def test_ids_that_are_no_series_are_ordered_by_their_bases(root, target, subscriber):
    ids = ["base", "f00d", "cafe", "beef"]
    for number in (3, 2, 1):
        write_delta(root / f"at-{ids[number]}", ids[number], ids[number - 1], *VERSIONS[number - 1 : number + 1])
    assert (subscriber.sync().version, bits(target)) == ("beef", bits(VERSIONS[3]))


def test_a_version_still_being_written_is_not_taken_for_a_whole_one(root, subscriber):
    slime_delta(root, 1, VERSIONS)
    (slime_delta(root, 3, VERSIONS) / INDEX).unlink()
    write_whole(root / "weight_v000004", VERSIONS[4], index=False)
    (root / "weight_v000004" / "model-00002-of-00002.safetensors").unlink()
    assert subscriber.sync().version == "000001"


def test_a_deleted_base_is_not_mistaken_for_the_seed(root, target, subscriber, tmp_path):
    modelexpress_delta(root, 2, VERSIONS)  # being empty, it has no checksum that would show the mistake
    with pytest.raises(MissingError, match="'v1', is not there"):
        subscriber.sync()
    seed = save(tmp_path / "later", VERSIONS[1])
    with refit.subscriber(target, f"uri={root}", f"seed={seed}", "transfer.foreign.seed_version=v1") as told:
        assert (told.sync().version, bits(target)) == ("v2", bits(VERSIONS[2]))


def test_a_follower_goes_on_when_versions_behind_it_are_deleted(root, target, subscriber):
    for number in range(1, 5):
        slime_delta(root, number, VERSIONS)
        shutil.rmtree(root / f"weight_v{number - 1:06d}", ignore_errors=True)
        subscriber.sync()
        assert bits(target) == bits(VERSIONS[number])


def test_a_history_that_slime_wiped_and_began_again_is_followed(root, target, subscriber):
    slime_delta(root, 1, VERSIONS)
    subscriber.sync()
    shutil.rmtree(root)
    again = [VERSIONS[0], VERSIONS[5], VERSIONS[5]]
    for number in (1, 2):
        slime_delta(root, number, again, "overwrite")
    subscriber.sync()
    assert bits(target) == bits(VERSIONS[5])


def test_frames_are_read_however_they_are_cut(root, target, subscriber):
    def pack(data):
        skippable = struct.pack("<II", 0x184D2A50, 3) + b"abc"
        sizeless = zstandard.ZstdCompressor(write_content_size=False, write_checksum=True).compress
        return skippable + sizeless(data[:3]) + skippable + zstandard.compress(data[3:], 9) + skippable

    modelexpress_delta(root, 1, VERSIONS, pack=pack)
    report = subscriber.sync()
    assert bits(target) == bits(VERSIONS[1])
    assert 0 < report.wire_bytes < sum(file.stat().st_size for file in root.glob("v1/*.safetensors"))


DAMAGED = {
    "flipped": lambda data: zstandard.compress(data[:-1] + bytes([data[-1] ^ 1])),
    "short": lambda data: zstandard.compress(data[:-1]),
    "long": lambda data: zstandard.compress(data + bytes(1 << 22)),
    "cut off": lambda data: zstandard.compress(data)[:-2],
    "trailing": lambda data: zstandard.compress(data) + b"not zstd",
    "far offset": lambda data: zstandard.compress(data[:4] + b"\xff\xff\xff\x7f" + data[8:]),
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_a_damaged_delta_is_named_writes_nothing_and_can_be_repaired(root, target, subscriber, encoding, damage):
    for number in (1, 2):
        slime_delta(root, number, VERSIONS)
    subscriber.sync()
    folder = slime_delta(root, 3, VERSIONS, encoding)
    shard = folder / "model-00001-of-00003.safetensors"  # the first shard is applied before this one fails
    sound = shard.read_bytes()
    shutil.copy(slime_delta(root.with_name("bad"), 3, VERSIONS, encoding, pack=DAMAGED[damage]) / shard.name, shard)
    with pytest.raises(IntegrityError, match=rf"'b\.weight' in .*{shard.name}"):
        subscriber.sync()
    assert (subscriber.version, bits(target)) == ("000002", bits(VERSIONS[2]))
    shard.write_bytes(sound)
    assert (subscriber.sync().version, bits(target)) == ("000003", bits(VERSIONS[3]))


def test_a_delta_given_up_halfway_leaves_no_trace_in_another_version(root, target, overrides):
    for number in (1, 2, 3):
        modelexpress_delta(root, number, VERSIONS)
    with Faults(str(root)) as faults, refit.subscriber(target, *overrides, *faults.overrides) as subscriber:
        faults.fail("read_into", "v3/model-00001-*", skip=2)
        with pytest.raises(StoreError):
            subscriber.sync()
        subscriber.sync("v2")
        assert bits(target) == bits(VERSIONS[2])


def test_a_tensor_that_an_interrupt_left_half_changed_is_rebuilt(root, target, overrides, monkeypatch):
    def interrupted(packed, limit):
        yield from blocks(packed, limit)
        raise KeyboardInterrupt

    blocks = history._blocks
    modelexpress_delta(root, 1, VERSIONS)
    with refit.subscriber(target, *overrides, "workers=0") as subscriber:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(history, "_blocks", interrupted)
            subscriber.sync()
        assert (subscriber.sync().version, bits(target)) == ("v1", bits(VERSIONS[1]))


def test_a_staged_update_keeps_its_bits_when_a_later_one_is_staged(root, target, subscriber):
    for number in (1, 2, 3):
        modelexpress_delta(root, number, VERSIONS)
    first = subscriber.stage("v1")
    subscriber.stage("v3")
    first.install()
    assert bits(target) == bits(VERSIONS[1])


def test_drift_in_a_tensor_that_no_delta_touches_is_repaired(root, target, subscriber):
    modelexpress_delta(root, 1, VERSIONS)
    subscriber.sync()
    target["frozen"][3] += 1
    modelexpress_delta(root, 2, VERSIONS)
    assert (subscriber.sync().repaired, bits(target)) == (("frozen",), bits(VERSIONS[2]))


def test_a_wrong_seed_is_noticed_in_the_tensors_that_deltas_touch(root, target, tmp_path):
    modelexpress_delta(root, 1, VERSIONS)
    for name, weights, error in (
        ("values", VERSIONS[5], IntegrityError),
        ("names", {"x": torch.ones(1)}, WeightsError),
    ):
        seed = save(tmp_path / name, weights)
        with refit.subscriber(target, f"uri={root}", f"seed={seed}") as subscriber, pytest.raises(error, match="seed="):
            subscriber.sync()
    assert not any(tensor.any() for tensor in target.values())


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        ({"delta_encoding": "rle"}, FormatError, "encoding 'rle'"),
        ({"compression_format": "lz4"}, FormatError, "lz4"),
        ({"checksum_format": "crc"}, FormatError, "checksum 'crc'"),
        ({"checksum_format": None}, IntegrityError, "without version"),
        ({"base_version": "v1"}, IntegrityError, "loop"),
        ({"weight_map": {"scale": "../seed/model.safetensors"}}, IntegrityError, "no shard beside it"),
        ({"weight_map": {"scale": "absent.safetensors"}}, MissingError, "absent.safetensors"),
        ({"weight_map": {"scale": "model-00000-of-00003.safetensors"}}, IntegrityError, "lacks 'scale'"),
        ({"weight_map": []}, IntegrityError, "is damaged"),
    ],
)
def test_an_index_that_cannot_be_used_is_named(root, subscriber, change, error, complaint):
    path = modelexpress_delta(root, 1, VERSIONS) / INDEX
    index = json.loads(path.read_text())
    (index if "weight_map" in change else index["metadata"]).update(change)
    path.write_text(json.dumps(index))
    with pytest.raises(error, match=complaint):
        subscriber.sync()


def test_a_whole_version_that_is_flipped_or_cut_off_is_refused(root, subscriber):
    write_whole(root / "v1", VERSIONS[1], "adler32")
    shard = root / "v1" / "model-00001-of-00002.safetensors"
    sound = shard.read_bytes()
    for damaged in (sound[:-1] + bytes([sound[-1] ^ 1]), sound[:-1], sound[:20], b""):
        shard.write_bytes(damaged)
        with pytest.raises(IntegrityError, match=shard.name):
            subscriber.sync()
    assert subscriber.version is None


def test_two_generator_ranks_each_take_their_own_rows(root, overrides):
    for number in (1, 2, 3):
        slime_delta(root, number, VERSIONS, "overwrite")
    shared = dist.HashStore()

    def rank(number):
        target = {name: torch.zeros_like(tensor) for name, tensor in VERSIONS[0].items() if name != "a.weight"}
        rows = torch.zeros_like(VERSIONS[0]["a.weight"][20 * number : 20 * number + 20])
        shards = [
            refit.Shard("a.weight", rows, (33, 17), (20 * number, 0)),
            *(refit.Shard(*item) for item in target.items()),
        ]
        with refit.subscriber(shards, *overrides, group=refit.Group(shared, number, 2)) as subscriber:
            subscriber.sync()
        return rows

    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(torch.cat(list(pool.map(rank, range(2)))), VERSIONS[3]["a.weight"])


def test_the_config_beside_a_whole_version_replaces_the_seeds(root, overrides, tmp_path):
    write_whole(root / "weight_v000001", VERSIONS[1])
    (root / "weight_v000001" / "config.json").write_text('{"new": 1}')
    slime_delta(root, 2, VERSIONS)
    assert main(["pull", *overrides, f"out={tmp_path / 'out'}"]) == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"new": 1}


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_tensors_that_span_many_blocks_or_none_are_exact(root, tmp_path, encoding):
    old = {"large": torch.zeros(1_100_001, dtype=torch.int16), "empty": torch.zeros(0, 3), "flag": torch.tensor([True])}
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["large"][::524_287] = -1
    write_whole(root / "weight_v000001", old)
    slime_delta(root, 2, [None, old, new], encoding)
    target = {name: torch.ones_like(tensor) for name, tensor in old.items()}
    with refit.subscriber(target, f"uri={root}", "chunk_bytes=300000") as subscriber:
        subscriber.sync()
    assert bits(target) == bits(new)


def test_a_random_change_to_any_stored_byte_gives_our_error_or_the_exact_weights(root, target, overrides):
    write_whole(root / "v1", VERSIONS[1], "adler32")
    write_delta(root / "v2", "v2", "v1", VERSIONS[1], VERSIONS[3])
    chance, files, refused = random.Random(0), sorted(root.glob("*/*.safetensors")), 0
    with refit.subscriber(target, *overrides) as subscriber:
        for trial in range(60):
            file = chance.choice(files)
            sound = file.read_bytes()
            at = chance.randrange(len(sound))
            file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << chance.randrange(8)]) + sound[at + 1 :])
            for index in root.glob(f"*/{INDEX}"):  # so that both versions count as written anew
                os.utime(index, (trial, trial))
            try:
                subscriber.sync()
            except refit.RefitError:
                refused += 1
            else:
                assert bits(target) == bits(VERSIONS[3])
            file.write_bytes(sound)
    assert refused > 40
