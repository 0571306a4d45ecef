"""Weights that change as they do in training, cheaply enough to measure with, and the rows that one rank holds.

Real changes sit in the small weights, whose rounding intervals are narrow. So a step here is what an optimizer does:
it moves float32 masters and rounds them. It never picks positions at random.
"""

import copy
import functools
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

from refit.pipeline.config.build import open_reader
from refit.pipeline.errors import ConfigError, one_of, optional_module, real_number
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.memory.bits import integers, view_key
from refit.stages.backends.weights.checkpoints import locate, open_checkpoint

Weights = dict[str, torch.Tensor]
Specs = dict[str, tuple[torch.dtype, tuple[int, ...]]]
Hashes = dict[tuple[str, int], str]  # by tensor and first row
Figures = dict[str, Any]

# For the options of suites, which are checked against their annotations.
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]

# Drawing a number for each element would cost most of a step, so each block reads pools at offsets of its own.
_BLOCK, _POOL = 1 << 17, 1 << 21
_DEVICE_BLOCK = 1 << 20  # on a GPU the launches are the cost
_MOST = 0.99  # noise that changed more than this would drown the weights


def stepped(state_dict: Mapping[str, torch.Tensor], sigma: float = 2e-6, seed: int = 0) -> Iterator[Weights]:
    """The weights after each of endless steps, as new tensors. Ties are kept, and integers never change.

    On SmolLM2-135M, a sigma of 2e-6 changes about 1% of the elements and 1e-5 about 4%. See `sigma_for`.
    """
    weights, random = dict(state_dict), np.random.default_rng(seed)
    while True:
        weights = copied(weights)
        step(weights, sigma, random)
        yield dict(weights)


def step(weights: Mapping[str, torch.Tensor], sigma: float, random: np.random.Generator, every: bool = False) -> None:
    """Spread masters evenly over each rounding interval, add Gaussian noise, and round, in place.

    With `every`, an element that would keep its value has its last bit flipped.
    """
    for tensor in _distinct(weights).values():
        if not tensor.is_floating_point():
            continue
        for block in tensor.detach().view(-1).split(_BLOCK if tensor.is_cpu else _DEVICE_BLOCK):
            noise = _draw("normal", block, random)
            new = torch.add(_masters(block, random), noise, alpha=sigma).to(block.dtype)
            if every:
                integers(new).bitwise_xor_(integers(new) == integers(block))
            block.copy_(new)


def sigma_for(weights: Mapping[str, torch.Tensor], density: float) -> float:
    """The sigma at which a step changes this share of the floating-point elements, up to 99%."""
    if type(density) not in (int, float) or not 0 < density <= 1:
        raise ConfigError(f"density is {density!r}; it must be a share above 0 and at most 1, such as 0.01.")
    floats = [tensor.detach().reshape(-1) for tensor in _distinct(weights).values() if tensor.is_floating_point()]
    stride = sum(map(len, floats)) // (2 * _BLOCK) | 1
    samples: dict[str, list[torch.Tensor]] = {}
    for tensor in floats:
        samples.setdefault(str(tensor.dtype), []).append(tensor[::stride].cpu())
    before = {name: torch.cat(parts) for name, parts in samples.items()}
    low, high = -14.0, 6.0  # powers of ten
    for _ in range(18):
        after, middle = copied(before), (low + high) / 2
        step(after, 10**middle, np.random.default_rng(0))
        low, high = (middle, high) if changed_share(before, after) < min(density, _MOST) else (low, middle)
    return 10**high


def changed_share(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> float:
    """Of the elements, those whose bits differ."""
    changed = sum(int(torch.count_nonzero(integers(before[name]) != integers(after[name]))) for name in before)
    return changed / max(sum(tensor.numel() for tensor in before.values()), 1)


def synthetic(nbytes: float = 64e6, tensors: int = 100, seed: int = 0) -> Weights:
    """About `nbytes` of bfloat16 in equal matrices: Gaussian near 0.03, with a scale for each tensor and row."""
    return dict(synthetic_tensors(nbytes, tensors, seed))


def synthetic_tensors(nbytes: float, tensors: int, seed: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The same, one at a time."""
    if type(tensors) is not int or type(nbytes) not in (int, float) or not 0 < 2 * tensors <= nbytes < math.inf:
        raise ConfigError(f"Cannot make {tensors!r} tensors of {nbytes!r} bytes in all; give two positive numbers.")
    random, elements = np.random.default_rng(seed), nbytes / 2 / tensors
    columns = 2 ** int(math.log2(elements) / 2)
    for number in range(tensors):
        tensor = torch.empty(round(elements / columns), columns, dtype=torch.bfloat16)
        scale = 0.03 * random.lognormal(0, 0.3)
        for rows in tensor.split(max(_BLOCK // columns, 1)):
            scales = torch.from_numpy(scale * random.lognormal(0, 0.2, (len(rows), 1))).float()
            rows.copy_(_draw("normal", rows, random).view_as(rows) * scales)
        yield f"model.layers.{number // 8}.linear{number % 8}.weight", tensor


def checkpoint(source: str) -> Weights:
    """A folder's, file's or hub model's tensors as memory maps, with each tied one under its first name only."""
    return _distinct(open_checkpoint(source)[0])


def alternating(before: str, after: str) -> Iterator[Weights]:
    """Two checkpoints in turn, without end, so that the same change is measured again and again."""
    pair = [open_checkpoint(before)[0], open_checkpoint(after)[0]]
    for name in sorted(pair[0].keys() | pair[1].keys()):
        found = [f"{state[name].dtype} {tuple(state[name].shape)}" if name in state else "missing" for state in pair]
        if found[0] != found[1]:
            raise ConfigError(f"{name} is {found[0]} in {before} and {found[1]} in {after}. Give two of one model.")
    names = list(checkpoint(before))
    while True:
        yield from ({name: state[name] for name in names} for state in pair)


def optimized(model: str, learning_rate: float = 1e-6, seed: int = 0) -> Iterator[Weights]:
    """A language model's bfloat16 weights, then the same after each AdamW step on float32 masters.

    The loss is next-token prediction on random tokens. The masters start spread, as they are well into a run.
    """
    network = pretrained("AutoModelForCausalLM", str(locate(model)), dtype=torch.float32)
    random = np.random.default_rng(seed)
    for parameter in network.parameters():
        for block in parameter.detach().view(-1).split(_BLOCK):
            block.copy_(_masters(block.bfloat16(), random))
    optimizer = torch.optim.AdamW(network.parameters(), lr=learning_rate, weight_decay=0, fused=True)
    while True:
        yield {name: parameter.detach().bfloat16() for name, parameter in network.named_parameters()}
        tokens = torch.from_numpy(random.integers(network.config.vocab_size, size=(2, 16)))
        network(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def pretrained(auto_class: str, model: str, **options: object) -> Any:
    transformers = optional_module("transformers", f"model={model}", "hf")
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(model, **options)
    except (OSError, ValueError) as error:
        cause, advice = str(error).partition("\n")[0], "Give the hub id or folder of a causal language model."
        raise ConfigError(f"model={model} cannot be loaded: {cause} {advice}") from None


def copied(weights: Mapping[str, torch.Tensor]) -> Weights:
    """New, contiguous tensors with the same ties."""
    distinct = _distinct(weights).values()
    copies = {view_key(tensor): tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in distinct}
    return {name: copies[view_key(tensor)] for name, tensor in weights.items()}


def _distinct(weights: Mapping[str, torch.Tensor]) -> Weights:
    """With each tied tensor under its first name only."""
    first: dict[object, str] = {}
    for name, tensor in weights.items():
        first.setdefault(view_key(tensor), name)
    return {name: weights[name] for name in first.values()}


def _masters(block: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Wider floats, spread evenly over those that round to each element."""
    if block.itemsize >= 4:
        return block
    wide = block.float()
    spare_bits = 23 + round(math.log2(torch.finfo(block.dtype).eps))
    spread = (wide.view(torch.int32) + (_draw("bits", block, random) >> (32 - spare_bits))).view(torch.float32)
    return spread.nan_to_num_(0.0)  # below a zero lie the bits of NaN


def _draw(kind: str, like: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    start = int(random.integers(_POOL - like.numel()))
    return _pool(kind, like.device)[start : start + like.numel()]


@functools.cache
def _pool(kind: str, device: torch.device) -> torch.Tensor:
    random = np.random.default_rng(len(kind))
    if kind == "normal":
        return torch.from_numpy(random.standard_normal(_POOL, np.float32)).to(device)
    return torch.from_numpy(random.integers(-(1 << 31) + (1 << 20), 1 << 31, _POOL, np.int32)).to(device)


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
        self.tensors: Weights = {}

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
            held.load(checkpoint(self.model).items())
        else:
            held.load(synthetic_tensors(self.size, self.tensors))
        sigma = sigma_for(held.tensors, self.density) if self.sigma is None else self.sigma
        random = np.random.default_rng(held.rank)
        stepping = {name: tensor for name, tensor in held.tensors.items() if tensor.ndim or held.ranks == 1}
        while True:
            yield
            step(stepping, sigma, random, every=self.sigma is None and self.density == 1)

    def _real_steps(self) -> Iterator[Weights]:
        if self.recorded is not None:
            with open_reader(self.recorded) as reader:
                yield from reader.replay()
        elif self.workload == "pair":
            yield from alternating(str(self.before), str(self.after))
        else:
            yield from optimized(str(self.model), self.learning_rate)
