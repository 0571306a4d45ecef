"""The demo's generator: a bf16 model that samples rollouts."""

import zlib

import torch
from torch import nn

from refit.pipeline.cli.demo.policy import Policy, Rollouts, load, reward, sha256
from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.rank import Place

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")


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
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name, own in linears.items() if own in _BY_OUTPUT}
    plan |= {name: RowwiseParallel() for name, own in linears.items() if own in _BY_INPUT}
    parallelize_module(policy.module, init_device_mesh("cpu", (ranks,)), plan, src_data_rank=None)
