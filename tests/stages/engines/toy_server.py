"""A small model with a loader of the kind that inference servers have, and a host around it."""

import torch
from safetensors.torch import save_file
from torch import nn

from refit.pipeline.geometry.tensors import NAMES, Schema
from refit.stages.engines.loader import host

SHAPES = {"embed": (6, 4), "q": (8, 4), "k": (4, 4), "out": (4, 8), "experts.0": (2, 4), "experts.1": (2, 4)}


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def schema_of(tensors, ties=None):
    names = tuple(sorted(tensors))
    dtypes = tuple(NAMES[tensors[name].dtype] for name in names)
    return Schema(names, dtypes, tuple(tuple(tensors[name].shape) for name in names), ties or {})


def blank(*shape):
    return nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16), requires_grad=False)


class Model(nn.Module):
    """One of `ranks` tensor-parallel ranks: padded vocabulary, fused q and k, transposed experts, a tied head."""

    def __init__(self, ranks=1, rank=-1):
        super().__init__()
        self.ranks, self.rank, self.experts = ranks, rank, blank(2, 4, 2)
        self.embed, self.qk, self.out = blank(6 // ranks + 1, 4), blank(12 // ranks, 4), blank(4, 8 // ranks)
        self.head = self.embed

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "embed":
                self.embed[:-1].data.copy_(tensor.chunk(self.ranks)[self.rank])
                self.embed[-1:].data.fill_(0)
            elif name == "q":
                self.qk.data[: 8 // self.ranks].copy_(tensor.chunk(self.ranks)[self.rank])
            elif name == "k":
                self.qk.data[8 // self.ranks :].copy_(tensor.chunk(self.ranks)[self.rank])
            elif name == "out":
                self.out.data.copy_(tensor.chunk(self.ranks, 1)[self.rank].contiguous().to(self.out.device))
            elif name.startswith("experts."):
                self.experts.data[int(name[-1])].copy_(tensor.t())


class Host(host.Host):
    name = "vLLM"

    def __init__(self, folder, tensors, after_loading=lambda model: None, dummy=False):
        self.model, self.checkpoint = Model(), folder
        self.after_loading, self.reloads, self.faults = after_loading, 0, 0
        if folder:
            folder.mkdir(exist_ok=True)
            save_file(tensors, folder / "model.safetensors")
        if not dummy:
            self.model.load_weights(tensors.items())
            after_loading(self.model)

    def processes(self, module):
        return True

    def reload(self, weights, modules):
        self.reloads += 1
        self.model.load_weights(weights)
        if modules:
            self.after_loading(self.model)

    def rehearse_reload(self, stand_in):
        stand_in.load_weights(iter(()))

    def rederive(self, plain):
        if self.faults:
            self.faults -= 1
            raise RuntimeError("out of memory")

    def holds(self, tensors):
        """Whether the model is as a cold load of `tensors` would be."""
        cold = Host(None, tensors, self.after_loading).model.state_dict()
        return all(torch.equal(value, cold[name]) for name, value in self.model.state_dict().items())


def repack(model):
    model.experts.data.copy_(model.experts.flip(1))
