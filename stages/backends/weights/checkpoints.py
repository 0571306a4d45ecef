"""Checkpoints as people save them, opened as memory maps: a page is read when something first looks at it."""

import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import torch
from safetensors import SafetensorError, safe_open

from refit.pipeline.errors import ConfigError, IntegrityError, StoreError, log, optional_module
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.history.keys import TEMPLATES
from refit.stages.backends.weights.documents import (
    CONFIG,
    MAYBE_NEEDED,
    PATTERNS,
    config_in,
    describes_model,
    first_bytes,
    read_documents,
    read_json,
    with_config,
)
from refit.stages.backends.weights.headers import decode_header, header_size
from refit.stages.backends.weights.modules import EMBEDDINGS, EXTRA_STATE, HEAD

_HUB_ID = re.compile(r"(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)

_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")
_NOT_THE_MODEL = (".", "adapter_model", "optimizer", "scheduler", "scaler", "rng_state", "training_args")


def locate(source: str | os.PathLike[str], weights: bool = True) -> Path:
    """The file or folder that `source` means. A hub model is downloaded, without its weights unless `weights`."""
    typed = os.fspath(source)
    if path := _local(typed):
        return path
    if "://" in typed and not typed.startswith("file://"):
        raise ConfigError(f"The checkpoint {typed!r} is a URL. Give a local path, or a hub id such as owner/model.")
    hub = _HUB_ID.fullmatch(typed) if isinstance(source, str) else None
    if hub is None or Path(hub["owner"]).is_dir():
        raise ConfigError(
            f"The checkpoint {typed!r} does not exist (the working directory is {Path.cwd()}). "
            "Give a folder, a file, or a hub id such as owner/model."
        )
    return _download(hub["id"], hub["revision"], weights)


def already_here(source: str, revision: str | None = None) -> Path | None:
    """The folder that a model was loaded from, if it is still on this machine. Nothing is downloaded."""
    if path := _local(source):
        return path if path.is_dir() else None
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(source, CONFIG, revision=revision)
        return Path(config).parent if isinstance(config, str) else None
    return None


def _local(typed: str) -> Path | None:
    spelled = os.path.expanduser(unquote(re.sub("^file://(localhost)?", "", typed)) if "://" in typed else typed)
    if not os.path.exists(spelled):
        return None
    path = Path(spelled).absolute()  # not resolved: in a hub cache only the links have the files' names
    main = path / "refs" / "main"
    return path / "snapshots" / main.read_text().strip() if os.path.isfile(main) else path


def _download(model: str, revision: str | None, weights: bool) -> Path:
    download = optional_module("huggingface_hub", f"{model!r} is not a local path, so it", "hf").snapshot_download

    def fetch(*patterns: str, skip: tuple[str, ...] = ("*/*", "consolidated*")) -> Path:
        """What is skipped are other formats of the same weights."""
        return Path(download(model, revision=revision, allow_patterns=[*patterns], ignore_patterns=[*skip]))

    try:
        folder = fetch(*PATTERNS, *MAYBE_NEEDED, *(("*.safetensors", "*.safetensors.index.json") if weights else ()))
        if (folder / "chat_template.jinja").exists():
            fetch(f"{TEMPLATES}/*.jinja", skip=())
        if weights and not any(folder.glob("*.safetensors")):
            fetch("pytorch_model*.bin", "pytorch_model.bin.index.json")
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StoreError(f"{model!r} is not a local path, and the hub did not give it: {cause}") from error
    return folder


def open_checkpoint(source: str | os.PathLike[str]) -> tuple[dict[str, torch.Tensor], dict[str, bytes]]:
    """A checkpoint's tensors, and its config and tokenizer. Its files must not change while the tensors are in use."""
    path = locate(source)
    try:
        folder, chosen = (path, _choose(path)) if path.is_dir() else (path.parent, _siblings(path))
        files = read_documents(folder)
    except OSError as error:
        raise ConfigError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    if (config := config_in(files)) and not describes_model(config, folder):  # a project's settings may hold secrets
        log.warning("%s has no model_type, so it is published only if capture.files names its folder.", folder / CONFIG)
        del files[CONFIG]
    tensors = _indexed(chosen[0]) if chosen[0].suffix == ".json" else _joined(chosen)
    if not tensors:
        raise IntegrityError(f"The checkpoint {path} holds no tensors.")
    if config_in(files).get("tie_word_embeddings") and not _tie_head(tensors):  # or an engine would drop the head
        files = dict(with_config(files, tie_word_embeddings=False))
    return tensors, files


def _choose(folder: Path) -> list[Path]:
    """An index, or the files of weights; of several forms, the one that `from_pretrained` prefers."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(_NOT_THE_MODEL)]
    for usual, ending in (("model", ".safetensors"), ("pytorch_model", ".bin"), ("model", ".pt"), ("model", ".pth")):
        for name in (f"{usual}{ending}", f"{usual}{ending}.index.json"):
            if folder / name in paths:
                return [folder / name]
        indexes = [path for path in paths if path.name.endswith(f"{ending}.index.json")]
        if len(indexes) > 1:
            raise ConfigError(f"{folder} has several indexes: {listed(p.name for p in indexes)}. Give the one to use.")
        if found := indexes or [path for path in paths if path.suffix == ending]:
            return list(dict.fromkeys(shard for path in found for shard in _siblings(path)))
    if (folder / "adapter_config.json").exists():
        raise ConfigError(
            f"{folder} holds only a PEFT adapter. Load it onto its base model and publish that model, "
            "or publish the adapter alone, with capture=adapter."
        )
    there = listed(sorted(path.name for path in folder.iterdir())) or "nothing"
    raise ConfigError(f"{folder} has no weights (*.safetensors, pytorch_model.bin or *.pt). It holds: {there}.")


def _siblings(path: Path) -> list[Path]:
    """All the files of the numbered set that `path` is in."""
    numbered = _NUMBERED.fullmatch(path.name)
    if numbered is None:
        return [path]
    stem, number, count, suffix = numbered.groups()
    every = [path.with_name(f"{stem}-{i:0{len(number)}}-of-{count}{suffix}") for i in range(min(int(count), 10**5) + 1)]
    expected = every[1:]
    if os.path.lexists(every[0]):  # numbered from 0, up to the count or to one less
        expected = every if os.path.lexists(every[-1]) else every[:-1]
    _require(expected, path.parent)
    return expected


def _require(shards: list[Path], folder: Path) -> None:
    if missing := [path.name for path in shards if not os.path.lexists(path)]:
        raise IntegrityError(
            f"The checkpoint {folder} is missing {len(missing)} of its {len(shards)} shards: {listed(missing)}. "
            "Copy or download it again."
        )


def _indexed(index: Path) -> dict[str, torch.Tensor]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise IntegrityError(f'{index} is not a checkpoint index: it needs a "weight_map" of tensor names to files.')
    paths = {file: _beside(index, file) for file in sorted(set(places.values()))}
    _require(list(paths.values()), index.parent)
    contents = {file: _open(path) for file, path in paths.items()}
    if absent := [f"{name!r} in {file}" for name, file in places.items() if name not in contents[file]]:
        raise IntegrityError(f"{index} lists tensors that are not there: {listed(absent)}. Is it another save's index?")
    tensors = {name: tensor for content in contents.values() for name, tensor in content.items()}
    return tensors | {name: contents[file][name] for name, file in places.items()}


def _beside(index: Path, file: str) -> Path:
    relative = Path(file.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or "\0" in file:
        raise IntegrityError(f"{index} names the shard {file!r}, which is outside the checkpoint's folder.")
    return index.parent / relative


def _joined(paths: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    homes: dict[str, Path] = {}
    for path in paths:
        for name, tensor in _open(path).items():
            if homes.setdefault(name, path) != path:
                raise IntegrityError(
                    f"{name!r} is in both {homes[name]} and {path.name}, and no index says which counts. "
                    "Remove the stale file, or give the one to use."
                )
            tensors[name] = tensor
    return tensors


def _open(path: Path) -> dict[str, torch.Tensor]:
    head = first_bytes(path, 64)
    if not head:
        raise IntegrityError(f"{path} is cut off: it is empty. Copy or download it again.")
    if path.suffix != ".safetensors" and head[8:9] != b"{":
        return _unpickled(path, zipped=head.startswith(b"PK"))
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, OSError, RuntimeError) as error:
        size, needed = path.stat().st_size, _declared_size(path, head)
        if size < needed:
            raise IntegrityError(
                f"{path} is cut off: it has {size:,} bytes of at least {needed:,}. Copy or download it again."
            ) from None
        raise IntegrityError(f"{path} is not a safetensors file that can be read: {error}") from None


def _declared_size(path: Path, head: bytes) -> int:
    if len(head) < 9:
        return 10
    start = header_size(head)
    if head[8:9] != b"{" or start > 10**8:
        return 0
    try:
        return start + max(entry.end for entry in decode_header(first_bytes(path, start))[0].values())
    except ValueError:
        return start


def _unpickled(path: Path, zipped: bool) -> dict[str, torch.Tensor]:
    if zipped and not zipfile.is_zipfile(path):
        raise IntegrityError(f"{path} is cut off: its archive has no end. Copy or download it again.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise IntegrityError(
            f"{path} is not a file of plain tensors, and loading it could run code. Save it as safetensors."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise IntegrityError(f"{path} is cut off or is not a torch checkpoint: {error!r}") from error
    for key in ("state_dict", "model_state_dict", "model", "module"):  # a training loop's own checkpoint
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise IntegrityError(f"{path} holds a {type(state).__name__}, where a state dict is expected.")
    return {name: value for name, value in state.items() if not str(name).endswith(EXTRA_STATE)}


def _tie_head(tensors: dict[str, torch.Tensor]) -> bool:
    """Some tied models are saved with the head written out too. Tie it again; False if it is not the embedding."""
    head = tensors.get(HEAD)
    embeddings = [tensor for name, tensor in tensors.items() if str(name).endswith(EMBEDDINGS)]
    if not isinstance(head, torch.Tensor) or len(embeddings) != 1:
        return True
    first, second = ((t.dtype, t.shape, t.detach().reshape(-1).view(torch.uint8)) for t in (head, embeddings[0]))
    if first[:2] != second[:2] or not torch.equal(first[2], second[2]):
        return False
    tensors[HEAD] = embeddings[0]
    return True
