"""A model of several modules, each loaded in one of the ways that real engines have, and a host around it."""

import torch
from safetensors.torch import save_file
from torch import nn

from refit.stages.engines.loader.host import Host

SHAPES = {"embed.w": (5, 8), "mlp.up": (64, 8), "mlp.down": (8, 64), "mlp.bias": (8,), "gate.w": (4,), "norm.w": (8,)}


def weights(seed, **dtypes):
    generator = torch.Generator().manual_seed(seed)
    made = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    return {name: tensor.to(dtypes.get(name.split(".")[0], torch.bfloat16)) for name, tensor in made.items()}


def holding(dtype=torch.bfloat16, **shapes):
    module = nn.Module()
    for name, shape in shapes.items():
        setattr(module, name, nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False))
    return module


class Layered(nn.Module):
    """One of `ranks` ranks. With `computes`, its loader derives a second form of the norm and rewrites the gate."""

    def __init__(self, rank=0, ranks=1, computes=False):
        super().__init__()
        self.rank, self.ranks, self.computes, self.given = rank, ranks, computes, []
        self.embed, self.gate, self.norm = holding(w=(6, 8)), holding(torch.float32, w=4), holding(w=8)
        self.mlp = holding(up=(64 // ranks, 8), down=(8, 64 // ranks), bias=8)
        self.norm.register_buffer("plus_one", torch.ones(8).bfloat16())

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if name not in SHAPES:
                continue
            self.given.append(name)
            target = self.get_parameter(name).data
            if name in ("mlp.up", "mlp.down"):
                tensor = tensor.chunk(self.ranks, int(name == "mlp.down"))[self.rank]
            if name == "mlp.bias" and self.rank:
                tensor.zero_()  # as gpt-oss does
            target[: len(tensor)].copy_(tensor)
            if self.computes and name == "norm.w":
                self.norm.plus_one.copy_(target).add_(1)
            if self.computes and name == "gate.w":
                target.copy_(-target.exp())


class LayeredHost(Host):
    """With `repacks`, post-processing shuffles the MLP's `down` and doubles its `up`, which must never happen twice."""

    name = "vLLM"

    def __init__(self, folder, tensors, repacks=False, **options):
        self.model, self.checkpoint, self.repacks, self.options = Layered(**options), folder, repacks, options
        self.draft_hosts, self.faults = [], 0
        if folder and not (folder / "model.safetensors").exists():
            folder.mkdir(exist_ok=True)
            save_file(tensors, folder / "model.safetensors")
        self.load(tensors)
        self.model.given.clear()

    def load(self, tensors):
        self.reload(((name, tensor.clone()) for name, tensor in tensors.items()), [self.model.mlp])

    def drafts(self):
        return self.draft_hosts

    def processes(self, module):
        return module is self.model.mlp

    def reload(self, weights, modules):
        self.model.load_weights(weights)
        if self.repacks and self.model.mlp in modules:
            self.model.mlp.down.data = self.model.mlp.down.data.flip(1)
            self.model.mlp.up.data *= 2

    def rederive(self, plain):
        if self.faults:
            self.faults -= 1
            raise RuntimeError("out of memory")

    def sleep(self):
        for tensor in self.model.state_dict().values():
            tensor.fill_(torch.nan)
        if not self.model.computes:
            self.model.norm.plus_one.fill_(1)

    def holds(self, tensors):
        """Whether the model is as a cold load of `tensors` would be."""
        cold = LayeredHost(None, tensors, self.repacks, **self.options).model.state_dict()
        return all(torch.equal(value, cold[name]) for name, value in self.model.state_dict().items())
