"""What a benchmark moves, and the rows of it that one rank holds."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
import xxhash
from msgspec import Meta
from omegaconf import DictConfig

from refit.pipeline.cli import workloads
from refit.pipeline.config.build import open_reader
from refit.pipeline.errors import ConfigError, one_of, real_number
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.memory.bits import integers

Specs = dict[str, tuple[torch.dtype, tuple[int, ...]]]
Hashes = dict[tuple[str, int], str]  # by tensor and first row

Figures = dict[str, Any]

# For the options of suites, which are checked against their annotations.
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]


class Held:
    """An even share of the rows of every tensor. A scalar is on every rank."""

    def __init__(self, rank: int, ranks: int, device: str) -> None:
        self.rank, self.ranks, self.device = rank, ranks, torch.device(device)
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise ConfigError(f"bench: device={device}, but torch finds no CUDA device.")
            if self.device.index is None:
                self.device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.specs: Specs = {}
        self.tensors: workloads.Weights = {}

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Take this rank's rows of whole tensors, into the same memory each time."""
        for name, whole in tensors:
            if name not in self.specs:
                self.add_zeros({name: (whole.dtype, tuple(whole.shape))})
            self.tensors[name].copy_(whole[slice(*self._rows(len(whole)))] if whole.ndim else whole)

    def add_zeros(self, specs: Specs) -> None:
        self.specs |= specs
        for name, (dtype, shape) in specs.items():
            start, stop = self._rows(shape[0] if shape else 0)
            self.tensors[name] = torch.zeros(shape and (stop - start, *shape[1:]), dtype=dtype, device=self.device)

    def described(self) -> Mapping[str, torch.Tensor] | list[Shard]:
        """As a publisher or a subscriber takes it."""
        if self.ranks == 1:
            return self.tensors
        return [
            Shard(name, self.tensors[name], shape, shape and (self._rows(shape[0])[0], *[0] * (len(shape) - 1)))
            for name, (_, shape) in self.specs.items()
        ]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def hashes(self, parts: int) -> Hashes:
        """XXH3 of this rank's share of `parts` runs of rows, which owes nothing to the digest under test."""
        found, each = {}, parts // self.ranks
        for name, tensor in self.tensors.items():
            bits, shape = integers(tensor).to("cpu", non_blocking=True).numpy(), self.specs[name][1]
            self.synchronize()  # a copy that does not block goes to pinned memory, which is several times as fast
            if not shape:
                found[name, 0] = xxhash.xxh3_128_hexdigest(bits.tobytes())
                continue
            cuts = [shape[0] * part // parts for part in range(self.rank * each, (self.rank + 1) * each + 1)]
            for start, stop in pairwise(cuts):
                if stop > start:
                    found[name, start] = xxhash.xxh3_128_hexdigest(bits[start - cuts[0] : stop - cuts[0]].data)
        return found

    def as_published(self, shards: Sequence[Shard]) -> "Held":
        """These rows with the values of a capture stage's shards; this very object if they are its own memory."""
        tensors = {shard.name: shard.tensor.to(shard.dtype or shard.tensor.dtype) for shard in shards}
        for name, true in self.tensors.items():
            if len(shards) > len(tensors) or name not in tensors or tensors[name].shape != true.shape:
                raise ConfigError(f"bench: the capture stage must give each tensor, such as {name!r}, as one shard.")
        if all(tensors[name].data_ptr() == true.data_ptr() for name, true in self.tensors.items()):
            return self
        published = copy.copy(self)
        published.tensors = {name: tensors[name].contiguous() for name in self.tensors}
        return published

    def error_from(self, true: "Held") -> dict[str, float]:
        """The norm of the difference over that of the true weights, and the share of the elements that differ."""
        errors = norms = differing = 0.0
        for name, exact in true.tensors.items() if self is not true else ():
            errors += float(torch.linalg.vector_norm(self.tensors[name].float() - exact.float())) ** 2
            norms += float(torch.linalg.vector_norm(exact.float())) ** 2
            differing += int(torch.count_nonzero(integers(self.tensors[name]) != integers(exact)))
        elements = sum(tensor.numel() for tensor in true.tensors.values())
        return {"relative_error": math.sqrt(errors / (norms or 1)), "differing_share": differing / max(elements, 1)}

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _rows(self, rows: int) -> tuple[int, int]:
        return rows * self.rank // self.ranks, rows * (self.rank + 1) // self.ranks


@dataclass(frozen=True)
class Workload:
    """The fields are those of `refit bench`."""

    workload: str = "stepped"
    model: str | None = None
    size: float = 256e6
    tensors: int = 256
    density: float = 0.01
    sigma: float | None = None
    learning_rate: float = 1e-6
    before: str | None = None
    after: str | None = None
    recorded: DictConfig | None = None  # for `history`: the job's configuration, with `history_uri` as its uri

    def __post_init__(self) -> None:
        one_of("bench: workload", self.workload, ("stepped", "optimizer", "pair", "history"))
        if (self.recorded is None) == (self.workload == "history"):
            raise ConfigError("bench: workload=history and history_uri=URI go together.")
        if self.workload == "optimizer" and self.model is None:
            raise ConfigError("bench: workload=optimizer needs model=, a hub id or the folder of a language model.")
        if {self.before is None, self.after is None} != {self.workload != "pair"}:
            raise ConfigError("bench: workload=pair, before=CHECKPOINT and after=CHECKPOINT go together.")
        for key in ("size", "density", "learning_rate", *(["sigma"] if self.sigma is not None else [])):
            real_number(f"bench: {key}", getattr(self, key))
        if not 0 < self.density <= 1:
            raise ConfigError(f"bench: density is {self.density}; it must be above 0 and at most 1, where 0.01 is 1%.")

    def steps(self, held: Held) -> Iterator[None]:
        """Fills `held`, and then changes it in place, once for each item."""
        if self.workload != "stepped":
            for weights in self._real_steps():
                held.load(weights.items())
                yield
            return
        if self.model:
            held.load(workloads.checkpoint(self.model).items())
        else:
            held.load(workloads.synthetic_tensors(self.size, self.tensors))
        sigma = workloads.sigma_for(held.tensors, self.density) if self.sigma is None else self.sigma
        random = np.random.default_rng(held.rank)
        stepping = {name: tensor for name, tensor in held.tensors.items() if tensor.ndim or held.ranks == 1}
        while True:
            yield
            workloads.step(stepping, sigma, random, every=self.sigma is None and self.density == 1)

    def _real_steps(self) -> Iterator[workloads.Weights]:
        if self.recorded is not None:
            with open_reader(self.recorded) as reader:
                yield from reader.replay()
        elif self.workload == "pair":
            yield from workloads.alternating(str(self.before), str(self.after))
        else:
            yield from workloads.optimized(str(self.model), self.learning_rate)
