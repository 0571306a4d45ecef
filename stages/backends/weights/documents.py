"""The small files that travel with weights: config and tokenizer, and JSON as people save it."""

import json
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.history.keys import TEMPLATES

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PATTERNS = (
    "config.json",
    "*_config.json",
    "params.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "chat_template.*",
    "*.model",
    "*.spm",
    "*.tiktoken",
)
_LFS = b"version https://git-lfs"


def read_documents(folder: Path) -> dict[str, bytes]:
    """The config and tokenizer in `folder`, and the model's own code if its config refers to some."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not path.is_dir()]
    files = {
        path.name: _read(path)
        for path in paths
        if any(fnmatchcase(path.name, pattern) for pattern in PATTERNS)
        and path.name != ADAPTER_CONFIG  # it would make from_pretrained look for adapters
        and path.suffix not in (".safetensors", ".bin", ".pt")
    }
    files |= {f"{TEMPLATES}/{path.name}": _read(path) for path in sorted(folder.glob(f"{TEMPLATES}/[!.]*.jinja"))}
    configs = [
        parse_json(files[name], folder / name) for name in ("config.json", "tokenizer_config.json") if name in files
    ]
    if any("auto_map" in config for config in configs):
        files |= {path.name: _read(path) for path in paths if path.suffix == ".py"}
    return files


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
    if "config.json" not in files:
        return files
    config = parse_json(files["config.json"], "config.json")
    changed = config | changes
    if "dtype" in changes:  # older configs spell it otherwise, and those of composite models repeat it
        changed = _with_dtype(config, changes["dtype"]) | changes
    if changed == config:
        return files
    return {**files, "config.json": (json.dumps(changed, indent=2) + "\n").encode()}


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


class _Unparsed(json.JSONDecoder):
    """Gives back the text that `json.loads` has decoded, so that a file keeps its formatting."""

    def decode(self, text: str, *_: Any) -> str:  # type: ignore[override]
        return text


def _read(path: Path) -> bytes:
    """JSON comes back as UTF-8 with no byte-order mark, which is all that transformers reads."""
    data = first_bytes(path)
    if path.suffix != ".json":
        return data
    try:
        return json.loads(data, cls=_Unparsed).encode()
    except UnicodeError as error:
        raise IntegrityError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def _with_dtype(config: dict[str, Any], dtype: object) -> dict[str, Any]:
    changed = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            changed[key] = _with_dtype(value, dtype)
    return config | changed
