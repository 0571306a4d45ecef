"""Only a PEFT adapter, for generators that keep the base model: the tensors and config that PEFT would save."""

import json
import os
from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import ConfigError, WeightsError
from refit.stages.backends.weights.checkpoints import already_here, locate, open_checkpoint
from refit.stages.backends.weights.documents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_json
from refit.stages.backends.weights.modules import Walk, bare_name, is_pretrained
from refit.stages.backends.weights.sources import Wanted, Weights, named_shards
from refit.stages.capture.default import Capture

_PREFIX = "base_model.model."
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to initialise LoRA


class AdapterCapture(Capture):
    """Takes a PEFT model, whose active adapter is read in place however it is sharded, or a saved adapter's folder."""

    def _read(self, weights: object, wanted: Wanted) -> Weights:
        if isinstance(weights, nn.Module):
            tensors, config = _of_model(weights)
        elif isinstance(weights, str | os.PathLike):
            tensors, config = _of_folder(weights)
        else:
            raise WeightsError(
                f"capture=adapter takes a PEFT model or a saved adapter's folder, but got a {type(weights).__name__}."
            )
        if str(initial := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
            raise WeightsError(
                f"init_lora_weights={initial!r} has changed the base weights, so this adapter does not fit the base "
                "that generators hold. Publish merged weights, with the default capture."
            )
        files = {ADAPTER_CONFIG: (json.dumps(config, indent=2, sort_keys=True, default=sorted) + "\n").encode()}
        return Weights(named_shards(list(tensors), list(tensors.values()), wanted), files=files, aliases=None)


def _of_model(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    walk = Walk(module)
    model: Any = walk.root
    active = sorted({adapter for layer in walk.tuners for adapter in layer.active_adapters})
    if len(active) != 1:
        raise WeightsError(
            f"capture=adapter needs a model with one active PEFT adapter, but this {type(model).__name__} has "
            f"{active or 'none'}."
        )
    config = model.peft_config[active[0]].to_dict() | {"inference_mode": True}
    return _saved_tensors(walk, active[0]), config


def _saved_tensors(walk: Walk, adapter: str) -> dict[str, Any]:
    """PEFT chooses and names the tensors. It is shown empty stand-ins, so that it gathers nothing."""
    from peft import get_peft_model_state_dict

    held = {
        bare_name(f"{path}.{key}".lstrip(".")): value
        for path, module in walk.root.named_modules(remove_duplicate=False)
        for key, value in (*module._buffers.items(), *walk.parameters(module).items())
        if value is not None
    }
    stand_ins = {name: torch.empty(value.shape, device="meta") for name, value in held.items()}
    names = {id(stand_in): name for name, stand_in in stand_ins.items()}
    try:
        saved = get_peft_model_state_dict(walk.root, stand_ins, adapter, save_embedding_layers=_was_resized(walk.root))
        return {_PREFIX + bare_name(name): held[names[id(value)]] for name, value in saved.items()}
    except (KeyError, RuntimeError, NotImplementedError) as error:
        raise WeightsError(
            f"PEFT computes what it saves of the adapter {adapter!r}, so it cannot be read in place. Save it with "
            "save_pretrained, and publish that folder."
        ) from error


def _was_resized(model: Any) -> bool:
    """Whether the vocabulary is not that of the checkpoint which the model came from, if that is on this machine."""
    if not is_pretrained(model):
        return False
    folder = already_here(str(model.config.name_or_path), getattr(model.config, "_commit_hash", None))
    saved = read_json(folder / CONFIG) if folder and (folder / CONFIG).exists() else {}
    size = saved.get("text_config", saved).get("vocab_size")
    return size is not None and size != model.config.get_text_config().vocab_size


def _of_folder(source: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    folder = locate(source)
    if not ((folder / ADAPTER_CONFIG).exists() and (folder / ADAPTER_WEIGHTS).exists()):
        raise ConfigError(
            f"capture=adapter needs a folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}, unlike {folder}."
        )
    return open_checkpoint(folder / ADAPTER_WEIGHTS)[0], read_json(folder / ADAPTER_CONFIG)
