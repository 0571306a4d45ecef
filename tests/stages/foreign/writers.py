"""Writes foreign histories from their formats' descriptions, with none of our own code."""

import json
import struct
import zlib
from pathlib import Path

import blake3
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import xxhash
import zstandard

INDEX = "model.safetensors.index.json"
CHECKSUMS = {
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
}


def raw(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def bits(weights) -> dict:
    return {name: (tensor.dtype, tuple(tensor.shape), raw(tensor)) for name, tensor in weights.items()}


def model() -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    return {
        "a.weight": torch.randn(33, 17, generator=random).bfloat16(),
        "b.weight": torch.randn(7, 5, generator=random),
        "c.bias": torch.randn(9, generator=random).half(),
        "frozen": torch.randn(11, generator=random).bfloat16(),
        "scale": torch.tensor(1.5),
    }


def steps(count: int) -> list[dict[str, torch.Tensor]]:
    """The seed and `count` versions. Version 2 changes nothing, and no version changes "frozen"."""
    made, random = [model()], torch.Generator().manual_seed(1)
    for number in range(1, count + 1):
        made.append({name: tensor.clone() for name, tensor in made[-1].items()})
        for name in () if number == 2 else ("a.weight", "b.weight" if number % 2 else "c.bias", "scale"):
            flat = made[-1][name].view(-1)
            flat[torch.randint(flat.numel(), (5,), generator=random)] += 0.5
    return made


def save(folder: Path, weights) -> Path:
    folder.mkdir(parents=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def encode(encoding: str, old: bytes, new: bytes) -> bytes:
    difference = np.frombuffer(old, np.uint8) ^ np.frombuffer(new, np.uint8)
    if encoding == "xor":
        return difference.tobytes()
    offsets = np.flatnonzero(difference).tolist()
    return struct.pack(f"<{1 + len(offsets)}I", len(offsets), *offsets) + bytes(new[offset] for offset in offsets)


def write_delta(folder: Path, version, base, old, new, encoding="xor", checksum="adler32", pack=zstandard.compress):
    """A shard for each changed tensor, as if each were on its own rank."""
    folder.mkdir(parents=True, exist_ok=True)
    changed = [name for name in new if raw(new[name]) != raw(old[name])]
    files = {name: f"model-{rank:05d}-of-{len(changed):05d}.safetensors" for rank, name in enumerate(changed)}
    for name, file in files.items():
        entry = np.frombuffer(pack(encode(encoding, raw(old[name]), raw(new[name]))), np.uint8)
        safetensors.numpy.save_file({name: entry}, folder / file, {name: CHECKSUMS[checksum](raw(new[name]))})
    formats = {"delta_encoding": encoding, "compression_format": "zstd", "checksum_format": checksum}
    metadata = {"version": version, "base_version": base, **formats}
    (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": files}))


def write_whole(folder: Path, weights, checksum: str | None = None, index: bool = True) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"model-{1 + position % 2:05d}-of-00002.safetensors" for position, name in enumerate(weights)}
    for file in set(files.values()):
        own = {name: weights[name] for name in weights if files[name] == file}
        sums = checksum and {name: CHECKSUMS[checksum](raw(tensor)) for name, tensor in own.items()}
        safetensors.torch.save_file(own, folder / file, sums)
    if index:
        metadata = {"checksum_format": checksum} if checksum else {"total_size": 0}
        (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": files}))


def slime_delta(root: Path, number: int, versions, encoding="xor", checksum="xxh3-128", **more) -> Path:
    folder = root / f"weight_v{number:06d}"
    write_delta(
        folder, f"{number:06d}", f"{number - 1:06d}", *versions[number - 1 : number + 1], encoding, checksum, **more
    )
    return folder


def modelexpress_delta(root: Path, number: int, versions, **more) -> Path:
    write_delta(root / f"v{number}", f"v{number}", f"v{number - 1}", *versions[number - 1 : number + 1], **more)
    return root / f"v{number}"
