"""Refusing a version whose config.json changes a setting that a running engine cannot take up, such as `rope_theta`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from refit.pipeline.errors import IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.history.format import Version
from refit.pipeline.history.history import History
from refit.pipeline.stage import Engine

_CONFIG = "config.json"

# Keys that do not change what a model computes from given weights. Dtypes and quantisation are checked on the tensors.
_HARMLESS = (
    *("_*", "*_version", "architectures", "auto_map", "model_type", "id2label", "label2id"),
    *("dtype", "torch_dtype", "quantization_config", "max_position_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("use_cache", "cache_implementation", "return_dict", "output_attentions", "output_hidden_states"),
    *("*dropout*", "*pdrop", "*jitter*", "*loss*", "output_router_logits", "init*", "gradient_checkpointing"),
)
# Releases of transformers spell the rotary settings differently, and a model with images nests those of its text.
_SECTIONS = {"rope_scaling": "rope_parameters.", "text_config": ""}
_KEYS = {"rope_theta": "rope_parameters.rope_theta", "rope_parameters.type": "rope_parameters.rope_type"}


def check_settings(engine: Engine, history: History, last: Version | None, target: Version) -> None:
    """Refuse `target` if it changes a setting for which the engine still has the earlier value.

    The earlier value is that of `last`, which the engine last served, or else of the oldest version kept. An engine
    that has a third value was given it by its operator.
    """
    engine_config = engine.model_config() if _CONFIG in target.manifest.files else {}
    if not engine_config or (earlier := last or _oldest(history)) is None:
        return
    if earlier.manifest.files.get(_CONFIG) in (None, target.manifest.files[_CONFIG]):
        return
    try:
        old = _flat(json.loads(history.read(earlier.manifest.files[_CONFIG])))
    except MissingError:  # clean-up has removed that version
        return check_settings(engine, history, None, target) if last else None
    new, running = _flat(json.loads(history.read(target.manifest.files[_CONFIG]))), _flat(engine_config)
    keys = sorted(old.keys() & new.keys())  # any other is a default, which only some releases of transformers spell out
    if changed := [key for key in keys if running.get(key) == old[key] != new[key]]:
        version = target.entry.version
        raise WeightsError(
            f"install: the config of {version} in {history.uri} changes settings that a running engine cannot take up: "
            f"{listed(f'{key} from {old[key]!r} to {new[key]!r}' for key in changed)}. Nothing was written. "
            f"Start the engine with the new settings, for example from `refit pull version={version}`."
        )


def _oldest(history: History) -> Version | None:
    for number in (history.log.floor, history.log.floor + 1):  # only a seed is numbered 0
        with suppress(MissingError, IntegrityError):
            return history.version(history.log.entry(number))
    return None


def _flat(config: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """The settings that matter, by dotted names that do not depend on the release which wrote them."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if any(fnmatchcase(str(key), pattern) for pattern in _HARMLESS):
            continue
        if isinstance(value, Mapping):
            settings |= _flat(value, section + _SECTIONS.get(key, f"{key}."))
        else:
            name = f"{section}{key}"
            settings[_KEYS.get(name, name)] = list(value) if isinstance(value, tuple) else value
    if not section and "rope_parameters.rope_theta" in settings:
        settings.setdefault("rope_parameters.rope_type", "default")
    return settings
