"""The small files that travel with weights: config and tokenizer, and JSON as people save it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from refit.pipeline.errors import ConfigError, IntegrityError, WeightsError
from refit.pipeline.history.format import MAX_DOCUMENT_BYTES
from refit.pipeline.history.keys import TEMPLATES

CONFIG = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By exact name, since a folder of weights often holds other configs and scripts too, with secrets in them.
_CONFIGS = (
    CONFIG,
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
PATTERNS = (
    *_CONFIGS,
    "generation_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "*.tiktoken",
)
_CARD = "README.md"  # never published, but read by `describes_model`
# The others are published only if something else shows them to be the model's; see `read_documents`.
MAYBE_NEEDED = (_CARD, "*.py", "*.model", "params.json")
_MODEL_KEYS = {"model_type", "architectures", "auto_map", "quantization_config", "tie_word_embeddings"}
_MODEL_KEYS |= {"_class_name", "pretrained_cfg", "ssm_cfg", "n_obs_steps"}  # diffusers, timm, Mamba and LeRobot
_BESIDE_PARAMS = ("tekken.", "tokenizer.model", "consolidated")  # Mistral and Llama call their config params.json
_AUTO_MAP = re.compile(r'"auto_map": \{[^}]*')  # at any depth, since a vision tower's config may have its own
_CLASS_IN_MODULE = re.compile(r'"(?:[^"]*--)?([\w-]+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"\bfrom\s+\.(\w*)\s+import\b\s*(\([^)]*|[\w, ]*)")
_LFS = b"version https://git-lfs"


def read_documents(folder: Path) -> dict[str, bytes]:
    """The config and tokenizer in `folder`, with the modules that their `auto_map` needs."""
    names = [path.name for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not path.is_dir()]
    files = {name: _read(folder / name) for name in names if any(fnmatchcase(name, pattern) for pattern in PATTERNS)}
    files |= {f"{TEMPLATES}/{path.name}": _read(path) for path in sorted(folder.glob(f"{TEMPLATES}/[!.]*.jinja"))}
    if "params.json" in names and any(name.startswith(_BESIDE_PARAMS) for name in names):
        params = _read(folder / "params.json")
        if {"dim", "n_layers"} <= parse_json(params, folder / "params.json").keys():  # and so not a run's own settings
            files["params.json"] = params

    configs = json.dumps([parse_json(files[name], folder / name) for name in _CONFIGS if name in files])
    pending = _CLASS_IN_MODULE.findall(" ".join(_AUTO_MAP.findall(configs)))
    while pending:
        if (name := f"{pending.pop()}.py") in names and name not in files:
            files[name] = code = _read(folder / name)
            for module, members in _RELATIVE_IMPORT.findall(code):
                pending += re.findall(r"\w+", (module or members).decode())
            # A tokenizer with its own code may also have its own name for its vocabulary.
            files |= {name: _read(folder / name) for name in names if name.endswith(".model") and name.encode() in code}
    return files


def describes_model(config: Mapping[str, Any], folder: Path) -> bool:
    """Whether a library of models wrote this config. The hub's mixin writes any keys, but tags the model's card."""
    card = folder / _CARD
    return not _MODEL_KEYS.isdisjoint(config) or (card.is_file() and b"model_hub_mixin" in first_bytes(card, 1 << 16))


def config_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return parse_json(files.get(CONFIG, b"{}"), CONFIG)


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(_read(path), path)


def parse_json(data: bytes, where: object) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs) and any(values[key] != value for key, value in pairs):
            key = Counter(key for key, value in pairs if values[key] != value).most_common(1)[0][0]
            raise IntegrityError(f"{where} gives {key!r} twice, with different values. Remove one.")
        return values

    try:
        values = json.loads(data, object_pairs_hook=unique)
    except ValueError as error:
        raise IntegrityError(f"{where} is not valid JSON: {error}. Correct it, or copy it again.") from None
    if not isinstance(values, dict):
        raise IntegrityError(f"{where} holds a JSON {type(values).__name__}, where an object is expected.")
    return values


def with_config(files: Mapping[str, bytes], **changes: object) -> Mapping[str, bytes]:
    """`files` with these keys set in config.json, if there is one."""
    if CONFIG not in files:
        return files
    config = config_in(files)
    changed = config | changes
    if "dtype" in changes:  # older configs spell it otherwise, and those of composite models repeat it
        changed = _with_dtype(config, changes["dtype"]) | changes
    if changed == config:
        return files
    return {**files, CONFIG: (json.dumps(changed, indent=2) + "\n").encode()}


def first_bytes(path: Path, count: int = -1) -> bytes:
    """The start of a checkpoint's file, or all of it. What is not the file itself is named for what it is."""
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        cause = f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "is missing"
        raise IntegrityError(f"{path} {cause}. Copy or download the checkpoint again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_LFS):
        raise IntegrityError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return data


def _read(path: Path) -> bytes:
    """JSON comes back as UTF-8 with no byte-order mark, which is all that transformers reads."""
    if path.is_file() and (size := path.stat().st_size) > MAX_DOCUMENT_BYTES:
        raise WeightsError(f"{path} has {size:,} bytes; the limit for such a file is {MAX_DOCUMENT_BYTES:,}.")
    data = first_bytes(path)
    if path.suffix != ".json":
        return data
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError as error:
        raise IntegrityError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def _with_dtype(config: dict[str, Any], dtype: object) -> dict[str, Any]:
    changed = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            changed[key] = _with_dtype(value, dtype)
    return config | changed
