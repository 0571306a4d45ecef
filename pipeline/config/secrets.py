"""Which settings are secret, and how they are kept out of messages and files."""

import copy
import re
from collections.abc import Iterable, Iterator

from omegaconf import DictConfig, OmegaConf

from refit.pipeline.errors import MASK, hide_in_urls

_SECRET_NAME = r"(?:token|api_key|password|secret\w*|(?:account|access|sas)_key)"
_ASSIGNMENT = re.compile(rf"""(\b{_SECRET_NAME})=(?!null\b)('.*?'|".*?"|\S+)""")
_REFERENCE = re.compile(rf"\$\{{(\w+\.)*{_SECRET_NAME}\}}")


def is_secret(key: str) -> bool:
    """Whether the dotted `key` holds a secret. The last part of its name decides, for anyone's stage or store."""
    return re.fullmatch(rf"[+~]*(.+\.)?{_SECRET_NAME}", key) is not None


def secret_keys(config: DictConfig) -> list[str]:
    """The keys of `config` that hold a secret, and do not merely refer to another such key."""
    values = {key: str(value) for key, value in walk(config) if is_secret(key) and isinstance(value, str | int)}
    return [key for key, value in values.items() if not _REFERENCE.fullmatch(value)]


def hide_secrets(config: DictConfig) -> DictConfig:
    """A copy that is safe to print or save."""
    hidden = copy.deepcopy(config)
    for key in secret_keys(config):
        OmegaConf.update(hidden, key, MASK)
    return hidden


def hide_in_override(override: str) -> str:
    """An override that is safe to print or save, also if it holds a list of overrides or a URL with a password."""
    key, _, value = override.partition("=")
    if is_secret(key) and value not in ("", "null"):
        return f"{key}='{MASK}'"
    return hide_in_urls(_ASSIGNMENT.sub(rf"\1={MASK}", override))


def secrets_in(overrides: Iterable[str]) -> set[str]:
    pairs = (override.partition("=") for override in overrides)
    return {value for key, _, value in pairs if is_secret(key) and value not in ("", "null")}


def walk(config: DictConfig) -> Iterator[tuple[str, object]]:
    """Every dotted key with its value, unresolved."""
    pending = [("", OmegaConf.to_container(config))]
    while pending:
        prefix, node = pending.pop()
        for key, value in node.items() if isinstance(node, dict) else ():
            yield f"{prefix}{key!s}", value
            pending.append((f"{prefix}{key!s}.", value))
