"""From what a user types for a checkpoint (a path, a file URI or a hub id) to a place on this machine."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from refit.pipeline.errors import ConfigError, StoreError
from refit.pipeline.history.keys import TEMPLATES
from refit.stages.weights.documents import PATTERNS

_HUB_ID = re.compile(r"(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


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

        config = try_to_load_from_cache(source, "config.json", revision=revision)
        return Path(config).parent if isinstance(config, str) else None
    return None


def _local(typed: str) -> Path | None:
    spellings = [typed]
    if typed.startswith("file://"):
        rest = typed.removeprefix("file://")
        rest = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
        spellings = [rest, unquote(rest)]
    for spelling in map(os.path.expanduser, spellings):
        if spelling and os.path.exists(spelling):
            path = Path(spelling).absolute()  # not resolved: in a hub cache only the links have the files' names
            main = path / "refs" / "main"
            return path / "snapshots" / main.read_text().strip() if os.path.isfile(main) else path
    return None


def _download(model: str, revision: str | None, weights: bool) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ConfigError(
            f"{model!r} is not a local path. To read it from the hub: pip install huggingface-hub"
        ) from None

    def fetch(*patterns: str, skip: tuple[str, ...] = ("*/*", "consolidated*")) -> Path:
        """What is skipped are other formats of the same weights."""
        return Path(snapshot_download(model, revision=revision, allow_patterns=[*patterns], ignore_patterns=[*skip]))

    try:
        folder = fetch(*PATTERNS, "*.py", *(("*.safetensors", "*.safetensors.index.json") if weights else ()))
        if (folder / "chat_template.jinja").exists():
            fetch(f"{TEMPLATES}/*.jinja", skip=())
        if weights and not any(folder.glob("*.safetensors")):
            fetch("pytorch_model*.bin", "pytorch_model.bin.index.json")
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StoreError(f"{model!r} is not a local path, and the hub did not give it: {cause}") from error
    return folder
