"""A trainer that knows only vLLM's interfaces: URL OVERRIDE CHECKPOINT... It runs in vLLM's environment."""

import sys

from tests.peers.engines import vision  # noqa: F401

# isort: split
import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from refit.stages.engines.servers.vllm_trainer import RefitTrainerInitInfo

url, override, *checkpoints = sys.argv[1:]
model = torch.nn.Module()
for name, tensor in load_file(f"{checkpoints[0]}/model.safetensors").items():
    *path, leaf = name.split(".")
    module = model
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, torch.nn.Module())
        module = getattr(module, part)
    module.register_parameter(leaf, torch.nn.Parameter(tensor))

engine = WeightTransferTrainerFactory.trainer_init(
    RefitTrainerInitInfo([override], rank=0), client=HTTPVLLMWeightSyncClient(url), source=ModuleSource(model)
)
for checkpoint in checkpoints:
    model.load_state_dict(load_file(f"{checkpoint}/model.safetensors"))
    engine.send_weights()
assert engine.report.changed_bytes < engine.report.total_bytes / 10
engine.shutdown()
