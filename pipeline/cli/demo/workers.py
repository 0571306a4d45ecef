"""The demo's two sides: policy gradient with AdamW on fp32 master weights, and a bf16 model that samples rollouts."""

import zlib
from collections.abc import Sequence

import torch
from omegaconf import DictConfig
from torch import nn

from refit.pipeline.cli.demo.policy import Policy, Rollouts, load, reward, sha256
from refit.pipeline.config.build import open_publisher
from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.rank import Place
from refit.pipeline.runtime.report import PublishReport

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")


class Trainer:
    """One rank. Several ranks shard the model with FSDP2, and each publishes its own shard."""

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
    """One rank. Several ranks split attention heads and MLP columns between them."""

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
