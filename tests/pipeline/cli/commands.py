"""Running commands in this process, on a small checkpoint that changes a little at each step."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import refit
from refit.pipeline.cli.main import main

GRAPHS = ["sparse_delta", "xor_delta", "full"]
CONFIG = b'{"model_type": "llama"}'


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments: object) -> Ran:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return Ran(status, out.getvalue(), err.getvalue())


def ok(*arguments: object) -> str:
    ran = run(*arguments)
    assert ran.status == 0, ran.err
    return ran.out


def fails(*arguments: object) -> str:
    ran = run(*arguments)
    assert ran.status != 0, ran.out
    assert "Traceback" not in ran.err, ran.err
    return ran.err


def as_json(*arguments: object):
    return json.loads(ok(*arguments, "json=true"))


def weights(step: int, rows: int = 256) -> dict[str, torch.Tensor]:
    """Each step changes 100 elements of `large`, one of `small` and `step`; `frozen` never changes."""
    generator = torch.Generator().manual_seed(0)
    large = torch.randn(rows, 256, generator=generator).bfloat16()
    small, frozen = torch.randn(7, generator=generator), torch.randn(64, 64, generator=generator).half()
    large.view(torch.int16).view(-1)[: 100 * 97 : 97] += step
    small.view(torch.int32)[3] += step
    return {"large": large, "small": small, "frozen": frozen, "step": torch.tensor(step), "empty": torch.empty(0, 3)}


def save(folder: Path, step: int, **files: bytes) -> Path:
    """`files` are JSON files, by stem."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights(step), folder / "model.safetensors")
    for stem, data in ({"config": CONFIG, "tokenizer": b'{"vocab": 1}'} | files).items():
        (folder / f"{stem}.json").write_bytes(data)
    return folder


def publish(uri: object, steps, *overrides: str) -> None:
    with refit.publisher(f"uri={uri}", *overrides) as publisher:
        for step in steps:
            publisher.publish(weights(step))


def bits(tensors) -> dict:
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def held(folder: Path) -> int:
    """The step that the folder's weights are, bit for bit."""
    tensors = load_file(folder / "model.safetensors")
    step = int(tensors["step"])
    assert bits(tensors) == bits(weights(step, len(tensors["large"])))
    return step


def tree(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path: Path, at: int | None = None) -> None:
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)
