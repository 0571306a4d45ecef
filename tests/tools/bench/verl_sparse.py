"""verl's sparse path as a contender: its own diff, checksum and loader, with a file in place of its NCCL broadcast."""

import json
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class VerlSparse:
    """A step is one flush, so the model has one dtype."""

    folder: Path
    threads: int
    name: str = "verl"

    @contextmanager
    def sending(self, held, group):
        from verl.checkpoint_engine.delta_sync.encode import DeltaParam, checksum
        from verl.checkpoint_engine.delta_sync.sparse_gather import shard_delta_indices

        def send(number):
            start, positions, values, params, done = time.perf_counter(), [], [], [], 0
            for name, tensor in held.tensors.items():
                at, new = shard_delta_indices(tensor.view(-1), snapshots[name], 0)
                snapshots[name].copy_(tensor.view(-1))
                positions.append(at.int())
                values.append(new)
                dtype, end = str(tensor.dtype).removeprefix("torch."), done + len(at)
                params.append(asdict(DeltaParam(name, dtype, list(tensor.shape), 4 * done, 4 * end, 4, done, end)))
                done = end
            blocked = time.perf_counter() - start
            flush = {"__positions__": torch.cat(positions).view(torch.uint8), "__values__": torch.cat(values)}
            spec = json.dumps({"encoding": "indices", "checksum": checksum(*flush.values()), "params": params})
            save_file(flush | {"__delta_spec__": torch.frombuffer(bytearray(spec, "ascii"), dtype=torch.uint8)}, path)
            return lambda: {"stage_seconds": blocked, "wire_bytes": path.stat().st_size}

        torch.set_num_threads(self.threads)
        path = self.folder / "verl.safetensors"
        snapshots = {name: torch.zeros_like(tensor).view(-1) for name, tensor in held.tensors.items()}
        yield send

    @contextmanager
    def receiving(self, held, group):
        from verl.workers.rollout.sglang_rollout.delta_loader import apply_delta

        def load_weights(named):
            for name, tensor in named:
                held.tensors[name].copy_(tensor)

        def receive(number):
            flush = load_file(path)
            start = time.perf_counter()
            apply_delta(SimpleNamespace(load_weights=load_weights), flush.items())
            pause = time.perf_counter() - start
            return lambda: path.unlink() or {"pause_seconds": pause}

        torch.set_num_threads(self.threads)
        path = self.folder / "verl.safetensors"
        yield receive
