"""`xor_delta` and `full`, read back with nothing of ours."""

import io
import json
import zlib

import numpy as np
import pytest
import torch
import zstandard
from safetensors import safe_open
from transformers import AutoModelForCausalLM, LlamaConfig

import refit
from refit.pipeline.geometry.tensors import DTYPES
from tests.weights import assert_same_bits, cloned, model, noise, raw, step


def read(folder):
    text = (folder / "model.safetensors.index.json").read_text()
    index = json.loads(text)
    assert text == json.dumps(index, sort_keys=True, separators=(",", ":"))
    tensors, checksums = {}, {}
    for name, file in index["weight_map"].items():
        with safe_open(folder / file, "pt") as shard:
            tensors[name], checksums[name] = shard.get_tensor(name), shard.metadata()[name]
    return index, tensors, checksums


def adler32(weights):
    return {name: f"{zlib.adler32(raw(tensor).numpy()):08x}" for name, tensor in weights.items()}


@pytest.mark.parametrize("chunk_bytes", [1000, 1 << 20])
def test_a_delta_lists_changed_tensors_as_zstd_of_new_xor_base(tmp_path, chunk_bytes):
    old = model()
    new = cloned(old)
    new["embed"][150, 3] += 1  # with small chunks, most of this tensor's do not change
    step({"left": new["left"]}, 0.5)
    with refit.publisher(f"uri={tmp_path}", "graph=xor_delta", f"chunk_bytes={chunk_bytes}") as sender:
        for weights in (old, new, new):
            sender.publish(weights)
    index, entries, checksums = read(tmp_path / "v2")
    formats = {"checksum_format": "adler32", "compression_format": "zstd", "delta_encoding": "xor"}
    assert index["metadata"] == {"version": "v2", "base_version": "v1", **formats}
    assert checksums == adler32({name: new[name] for name in ("embed", "left")})
    assert index["refit"]["digests"].keys() == new.keys()
    for name, entry in entries.items():
        frames = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(entry.numpy()), read_across_frames=True)
        assert np.array_equal(np.frombuffer(frames.read(), np.uint8), raw(new[name]) ^ raw(old[name]))
    index, _, _ = read(tmp_path / "v3")
    assert index["weight_map"] == {} and index["metadata"] == {"version": "v3", "base_version": "v2", **formats}


def test_a_whole_version_is_plain_safetensors_for_every_dtype(tmp_path):
    generator = torch.Generator().manual_seed(0)
    weights = {name: noise((3, 7), dtype, generator) for name, dtype in DTYPES.items()}
    weights |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 2), "é": torch.ones(1)}
    with refit.publisher(f"uri={tmp_path}", "graph=full", "chunk_bytes=40", "capture.nonfinite=allow") as sender:
        report = sender.publish(weights)
    index, tensors, checksums = read(tmp_path / "v1")
    assert index["metadata"] == {"checksum_format": "adler32", "total_size": report.total_bytes}
    assert_same_bits(tensors, weights)
    assert checksums == adler32(weights)


def test_a_full_version_loads_with_from_pretrained(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    trainer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with refit.publisher(f"uri={tmp_path}", "graph=full", "upload.shard_bytes=4000") as sender:
        sender.publish(trainer)
        step(dict(trainer.named_parameters()))
        sender.publish(trainer)
    assert "lm_head.weight" not in read(tmp_path / "v2")[1]
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path / "v2").state_dict(), trainer.state_dict())
