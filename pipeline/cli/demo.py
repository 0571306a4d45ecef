"""`refit demo`: a policy, its trainer and its sampler, and their loop (publish, refit, sample, check, learn).

The model is one from transformers, or a small character-level decoder that needs no download.
"""

import hashlib
import inspect
import string
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.nn import functional

from refit.pipeline.cli.services import provide_for_trial
from refit.pipeline.cli.terminal import count, share, size
from refit.pipeline.cli.workloads import pretrained
from refit.pipeline.config.build import open_publisher
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import ConfigError, IntegrityError, printable, real_number, whole_number
from refit.pipeline.launch.fleet import Fleet, Served
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Place
from refit.pipeline.runtime.report import PublishReport

ALPHABET = string.ascii_lowercase + string.digits + " :"
HEADS = 12  # so that 1, 2, 3, 4, 6 or 12 ranks can share them
_HEAD_WIDTH = 24
_WIDTH = HEADS * _HEAD_WIDTH
_INNER = 768
_LAYERS = 2
_POSITIONS = 256
_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")  # how tensor-parallel ranks split these projections

Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]

MOST_TOKENS = 200
_ROW = "{:>4}  {:<8}{:>6}  {:>8}  {:>9}  {:>9}  {:>9}  {}"


class Block(nn.Module):
    """The projections have Llama's names, so that one tensor-parallel plan fits this and real models."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(_WIDTH, 1e-6), nn.RMSNorm(_WIDTH, 1e-6)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(4))
        self.gate_proj, self.up_proj = (nn.Linear(_WIDTH, _INNER, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(_INNER, _WIDTH, bias=False)

    def forward(self, x: torch.Tensor, cache: Cache, layer: int) -> torch.Tensor:
        """With this layer in `cache`, `x` is one further position."""
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2).float()
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if earlier := cache.get(layer):
            k, v = torch.cat([earlier[0], k], 2), torch.cat([earlier[1], v], 2)
        cache[layer] = k, v
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=earlier is None)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2).to(x.dtype))
        normed = self.mlp_norm(x)
        return x + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))


class TinyDecoder(nn.Module):
    """2.1 million parameters, drawn from torch's global generator."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(len(ALPHABET), _WIDTH)
        self.embed_positions = nn.Embedding(_POSITIONS, _WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(_LAYERS))
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)
        self.lm_head = nn.Linear(_WIDTH, len(ALPHABET), bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.15 if weight is self.lm_head.weight else 0.05)

    def forward(self, tokens: torch.Tensor, cache: Cache | None = None) -> tuple[torch.Tensor, Cache]:
        cache = cache or {}
        start = cache[0][0].shape[2] if cache else 0
        x = self.embed_tokens(tokens) + self.embed_positions(torch.arange(start, start + tokens.shape[1]))
        for layer, block in enumerate(self.layers):
            x = block(x, cache, layer)
        return self.lm_head(self.norm(x)), {} if self.training else cache


def reward(text: str) -> float:
    """The share of the characters that are digits."""
    return sum(character.isdigit() for character in text) / max(len(text), 1)


@dataclass(frozen=True)
class Rollouts:
    tokens: list[list[int]]  # the prompt, then what was sampled
    rewards: list[float]
    weights: str  # the `sha256` of the weights that sampled them


@dataclass(frozen=True)
class Policy:
    module: nn.Module
    prompt: list[int]
    heads: int  # of keys and values: tensor-parallel ranks must share them evenly
    logits: Callable[..., tuple[torch.Tensor, Any]]  # from tokens and a cache, their logits and the next cache
    decode: Callable[[Sequence[int]], str]


def load(model: str | None, dtype: torch.dtype, seed: int) -> Policy:
    torch.manual_seed(seed)
    if model is None:
        tiny = TinyDecoder().to(dtype)
        return Policy(tiny, [ALPHABET.index(":")], HEADS, tiny, lambda tokens: "".join(ALPHABET[t] for t in tokens))

    def logits(tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        output = module(input_ids=tokens, use_cache=not torch.is_grad_enabled(), **{cache_name: cache})
        return output.logits, getattr(output, cache_name)

    tokenizer, module = pretrained("AutoTokenizer", model), pretrained("AutoModelForCausalLM", model, dtype=dtype)
    # Releases of transformers 5 differ in this name, and a model silently ignores one that it does not know.
    cache_name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    heads = getattr(module.config, "num_key_value_heads", None) or getattr(module.config, "num_attention_heads", 1)
    return Policy(module, tokenizer("Things that I have counted today:").input_ids, heads, logits, tokenizer.decode)


def sha256(parameters: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None = None) -> str:
    """A hash of all names and bits that owes nothing to Refit's own digest. Collective if the tensors are sharded."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(parameters, key=lambda named: named[0]):
        tensor = tensor.detach()
        whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to(dtype or tensor.dtype)
        hashed.update(f"{name} {whole.dtype} {tuple(whole.shape)}".encode())
        hashed.update(whole.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


class Trainer:
    """One rank, with AdamW on fp32 weights. Several shard the model with FSDP2, and each publishes its own shard."""

    def __init__(self, place: Place, config: DictConfig) -> None:
        self._place = place
        self._policy = load(config.model, torch.float32, seed=0)
        if place.size > 1:
            _shard(self._policy.module, place.size)
        self._optimizer = torch.optim.AdamW(self._policy.module.parameters(), lr=config.learning_rate, weight_decay=0)
        self._publisher = open_publisher(config, group=place.group)

    def learn(self, groups: Sequence[Rollouts]) -> None:
        """One step on this rank's share of the rollouts, each weighted by how far it beat the mean."""
        tokens = torch.tensor([sequence for group in groups for sequence in group.tokens])
        rewards = torch.tensor([reward for group in groups for reward in group.rewards])
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
        mine = slice(self._place.rank, None, self._place.size)
        start = len(self._policy.prompt)
        logits = self._policy.logits(tokens[mine, :-1])[0][:, start - 1 :]
        chosen = logits.log_softmax(-1).gather(-1, tokens[mine, start:, None]).squeeze(-1)
        loss = -(advantages[mine] * chosen.mean(-1)).sum() * self._place.size / len(tokens)  # FSDP averages the ranks
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def publish(self, version: str | None = None) -> PublishReport:
        return self._publisher.publish(self._policy.module, version=version)

    def sha256(self) -> str:
        """Of what a generator should hold."""
        return sha256(self._policy.module.named_parameters(), torch.bfloat16)

    def close(self) -> None:
        self._publisher.close()


def _shard(module: nn.Module, ranks: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (ranks,))
    for layers in [child for child in module.modules() if isinstance(child, nn.ModuleList)][:1]:
        for layer in layers:
            fully_shard(layer, mesh=mesh)
    fully_shard(module, mesh=mesh)


class Sampler:
    """One rank, in bf16. Several split attention heads and MLP columns between them."""

    def __init__(self, place: Place, *, model: str | None) -> None:
        seed = zlib.crc32(place.name.encode())  # not the trainer's: the small model starts out as other weights
        self._policy = load(model, torch.bfloat16, seed)
        self._random = torch.Generator().manual_seed(seed)  # equal on a replica's ranks, which must sample alike
        self.module = self._policy.module.eval()
        if place.size > 1:
            _split(self._policy, place.size)

    @torch.no_grad()
    def sample(self, count: int, length: int) -> Rollouts:
        tokens = torch.tensor([self._policy.prompt] * count)
        unseen, cache = tokens, None
        for _ in range(length):
            logits, cache = self._policy.logits(unseen, cache)
            unseen = torch.multinomial(logits[:, -1].float().softmax(-1), 1, generator=self._random)
            tokens = torch.cat([tokens, unseen], 1)
        rewards = [reward(self._policy.decode(sequence)) for sequence in tokens[:, -length:].tolist()]
        return Rollouts(tokens.tolist(), rewards, sha256(self.module.named_parameters()))


def _split(policy: Policy, ranks: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

    if policy.heads % ranks:
        fitting = ", ".join(str(count) for count in range(1, policy.heads + 1) if policy.heads % count == 0)
        raise ConfigError(f"tensor_parallel={ranks} does not divide this model's {policy.heads} heads. Use {fitting}.")
    linears = {
        name: name.rpartition(".")[2] for name, child in policy.module.named_modules() if type(child) is nn.Linear
    }
    if not set(linears.values()) >= {*_BY_OUTPUT, *_BY_INPUT}:
        raise ConfigError(
            "tensor_parallel needs a model with Llama's projections (q_proj, ..., down_proj). Leave it at 1."
        )
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name, role in linears.items() if role in _BY_OUTPUT}
    plan |= {name: RowwiseParallel() for name, role in linears.items() if role in _BY_INPUT}
    parallelize_module(policy.module, init_device_mesh("cpu", (ranks,)), plan, src_data_rank=None)


def _train(trainer: Mesh, fleet: Fleet, config: DictConfig) -> tuple[list[PublishReport], list[float]]:
    """Print a row for each step. Gives the steps' reports and their mean rewards."""
    print(_ROW.format("step", "version", "reward", "changed", "sent", "of model", "pause", "exact"), flush=True)
    reports, rewards = [], []
    for step in range(1, config.steps + 1):
        reports.append(report := trainer.ask("publish")[0])
        installing, expected = fleet.refit(report.version), trainer.ask("sha256")[0]
        pause_s = max((install.pause_seconds for install in installing.survivors().values() if install), default=0.0)
        sampled = fleet.call("sample", config.rollouts, config.tokens).survivors()
        check(sampled, report.version, expected)
        groups = [served.value for served in sampled.values()]
        rewards.append(mean := fmean(reward for group in groups for reward in group.rewards))

        changed = share(report.changed_bytes, report.total_bytes) if report.base else "whole"
        sent = size(report.wire_bytes), share(report.wire_bytes, report.total_bytes)
        installed = f"{pause_s * 1e3:.1f} ms", f"{len(groups)} of {config.generators}"
        print(_ROW.format(step, printable(report.version), f"{mean:.3f}", changed, *sent, *installed), flush=True)
        if step < config.steps:
            trainer.ask("learn", groups)
    return reports, rewards


def check(sampled: dict[str, Served], version: str, expected: str) -> None:
    for name, served in sampled.items():
        for rank, rollouts in enumerate(served.values):
            if (served.version, rollouts.weights) != (version, expected):
                raise IntegrityError(
                    f"demo: {name} rank {rank} is not exact. It reports {served.version} and its weights have SHA-256 "
                    f"{rollouts.weights[:16]}; the trainer's {version} has {expected[:16]}."
                )


def demo(config: DictConfig) -> None:
    """Run a real RL loop, and check at every step that the generators hold exactly the trainer's weights.

        refit demo                                        a small model of our own: no download, server or GPU
        refit demo model=HuggingFaceTB/SmolLM2-135M-Instruct steps=5
        refit demo uri=runs/demo                          keep the history, for inspect, verify and pull
        refit demo trainers=2 tensor_parallel=2           FSDP2 shards to tensor-parallel ranks
        refit demo graph=nixl                             memory to memory; starts its own control plane
        refit demo launcher=ray generators=3              or torchrun, or monarch

    The trainer takes policy-gradient steps (AdamW, fp32 masters) on rollouts that bf16 generators sample in other
    processes. The reward is the share of digits in the text. A mismatch of one bit fails the command.
    """
    _complete(config)
    kept, control_plane = config.uri, config.control.address
    with ExitStack() as stack:
        provide_for_trial(config, stack)
        if config.control.address != control_plane:
            print(f"Started a control plane on {config.control.address}.")
        print(_introduction(config), flush=True)
        launcher = stack.enter_context(instantiate(config.launcher))
        factory = partial(Trainer, config=config)
        trainer = Mesh(launcher, factory, {"fsdp": config.trainers}, within="fsdp", name="trainer")
        stack.callback(trainer.close)
        shape = {"replica": config.generators, "tp": config.tensor_parallel}
        sampler = partial(Sampler, model=config.model)
        fleet = stack.enter_context(Fleet(config, sampler, shape, lambda worker: worker.module, launcher))
        trainer.started.result()
        reports, rewards = _train(trainer, fleet, config)
    print("\nEvery rollout came from exactly the trainer's weights (SHA-256 of all tensors, on every rank).")
    if config.steps > 1:
        print(_summary(reports, rewards))
    if kept:
        print(f"The history is in {printable(kept)}.")


def _complete(config: DictConfig) -> None:
    """Fill in the defaults that depend on the model, and refuse what cannot run."""
    small = config.model is None
    if config.rollouts is None:
        config.rollouts = 32 if small else 4
    if config.learning_rate is None:
        config.learning_rate = 3e-6 if small else 1e-6
    for key in ("steps", "generators", "tensor_parallel", "trainers", "rollouts", "tokens"):
        whole_number(f"demo: {key}", config[key], most=MOST_TOKENS if key == "tokens" else None)
    real_number("demo: learning_rate", config.learning_rate)
    if config.trainers > config.rollouts:
        raise ConfigError(f"demo: {config.trainers} trainers need rollouts={config.trainers} or more, one for each.")
    if "dtype" not in config.capture or config.capture.dtype not in (None, "bfloat16"):
        raise ConfigError("demo: its generators are bfloat16, so leave capture and capture.dtype at their defaults.")
    config.capture.dtype = "bfloat16"


def _introduction(config: DictConfig) -> str:
    model = printable(config.model or "a small decoder")
    ranks = f" of {config.tensor_parallel} ranks" if config.tensor_parallel > 1 else ""
    return (
        f"Teaching {model} to write digits: {count(config.trainers, 'trainer rank')} (AdamW on fp32, learning rate "
        f"{config.learning_rate:g}), {count(config.generators, 'bf16 generator')}{ranks}.\n"
    )


def _summary(reports: Sequence[PublishReport], rewards: Sequence[float]) -> str:
    part, total = max(len(rewards) // 4, 1), reports[0].total_bytes
    before, after = fmean(rewards[:part]), fmean(rewards[-part:])
    sent = fmean(report.wire_bytes for report in reports[1:])
    return (
        f"Mean reward: {before:.3f} at the start, {after:.3f} at the end ({count(part, 'step')} each).\n"
        f"After the first, a step sent {size(sent)} on average: {share(sent, total)} of the {size(total)} model."
    )
