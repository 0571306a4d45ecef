"""One set of rules for the keys and values of a composed config, wherever they were written, and for secrets.

Whether a value is in range is left to the stage or store that takes it.
"""

import copy
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.errors import MASK, ConfigError, hide_in_urls, log

_CONF = Path(__file__).parents[2] / "conf"
_SIZE_KEY = re.compile(r".*_bytes|size")
_OPTIONAL_PLACE = re.compile(r"trace|.*(_dir|_file|address)")
_SECRET_NAME = r"(?:token|api_key|password|secret\w*|(?:account|access|sas)_key)"
_ASSIGNMENT = re.compile(rf"""(\b{_SECRET_NAME})=(?!null\b)('.*?'|".*?"|\S+)""")
_REFERENCE = re.compile(rf"\$\{{(\w+\.)*{_SECRET_NAME}\}}")


def settle(config: DictConfig) -> None:
    """Refuse keys that nothing reads and values of the wrong kind, and turn sizes such as 4GiB into numbers."""
    values = {key: value for key, value in walk(config) if key.partition(".")[0] != "hydra"}
    if values.get("experiment"):
        raise ConfigError("config: an experiment's file must start with the line `# @package _global_`.")
    for key, value in values.items():
        if isinstance(value, str) and "${" in value:
            if not (_SIZE_KEY.fullmatch(key) or key == "version" or isinstance(_defaults().get(key), bool)):
                continue
            value = OmegaConf.select(config, key)
        if (settled := _settled(key, value)) is not value:
            OmegaConf.update(config, key, settled)
    for key in values.keys() - _defaults().keys():
        _check_is_read(key, values)


def similar_keys(key: str, known: Any) -> list[str]:
    """What the user may have meant by `key`: the same name in a section, or a name spelled nearly alike."""
    nested = sorted((other for other in known if other.endswith(f".{key}")), key=lambda other: other.count("."))
    return nested[:3] or difflib.get_close_matches(key, known, 1, 0.75)


def _settled(key: str, value: Any) -> Any:
    default = _defaults().get(key)
    if isinstance(default, dict) and not isinstance(value, dict) and "." not in key:
        raise ConfigError(
            f"config: {key} is a section, and cannot be {value!r}. Set a key in it, as in "
            f"{key}.{next((name for name in default if name not in ('_target_', 'defaults')), 'NAME')}=VALUE."
        )
    if isinstance(default, bool) and not isinstance(value, bool):  # the word "no" would count as true
        raise ConfigError(f"config: {key} is {value!r}; it must be true or false.")
    if isinstance(value, str) and _SIZE_KEY.fullmatch(key) and (size := _size(value)) is not None:
        return size
    if key == "version" and type(value) in (int, float):  # as a YAML file gives `version: 7`
        return str(value)
    if key not in _defaults():
        return value
    if isinstance(value, str) and key.endswith("_bytes"):
        raise ConfigError(f"config: {key} is {value!r}; it must be a size, such as 4GiB, 64MB or 1e8.")
    if isinstance(value, float) and value.is_integer() and (default is None or isinstance(default, int)):
        return int(value)
    if default is None and _OPTIONAL_PLACE.fullmatch(key) and value is not None:
        if str(value).lower() == "true":
            raise ConfigError(f"config: {key} is {value!r}; it must be a path or an address, or null for none.")
        if str(value).lower() in ("false", "none"):
            return None
    return value


def _size(text: str) -> int | None:
    import pydantic  # only now, as it takes longer than some commands do

    class Size(pydantic.ByteSize):
        """Strict, since its base would read "1,5GB" as one byte, and guess that 4G is not 4GiB."""

        byte_string_re = re.compile(pydantic.ByteSize.byte_string_pattern + r"(?<=[bB])\s*$")

    with suppress(pydantic.ValidationError):
        return int(pydantic.TypeAdapter(pydantic.FiniteFloat | Size).validate_python(text))
    return None


def _check_is_read(key: str, values: Mapping[str, Any]) -> None:
    """Hydra lets a file or a `+key=` add any key, so a misspelt one would silently do nothing."""
    section, _, name = key.rpartition(".")
    if section:  # a constructor refuses its own unknown arguments, and some sections hold names that users choose
        ours = _defaults().get(section)
        if "." in section or not (isinstance(ours, dict) and ours) or f"{section}._target_" in values:
            return
    reference = re.compile(rf"\$\{{(oc\.\w+:)?{re.escape(key)}\b")
    if any(isinstance(value, str | list) and reference.search(str(value)) for value in values.values()):
        return
    if similar := similar_keys(key, _defaults()):
        raise ConfigError(f"config: {key} is set, but nothing reads it. Did you mean {' or '.join(similar)}?")
    if section:
        raise ConfigError(f"config: {key} is set, but {section} has no key {name}. Remove it.")
    log.warning("%s is set, but nothing reads it.", key)


@cache
def _defaults() -> dict[str, Any]:
    """The dotted keys of all our files, with their defaults. A user's one file may serve several commands."""
    defaults: dict[str, Any] = {"experiment": None}
    for path in sorted(_CONF.rglob("*.yaml")):
        text, group = path.read_text(encoding="utf-8"), path.relative_to(_CONF).parts[0]
        if group == "experiment":
            continue
        values = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
        # An entry GROUP@PACKAGE of a defaults list makes the key PACKAGE.
        packages = dict.fromkeys(re.findall(r"@(\w+)", str(values.pop("defaults", ""))))
        values = packages | values
        for key, value in (values if path.parent == _CONF or "@package _global_" in text else {group: values}).items():
            defaults.setdefault(key, value)
            for name, inner in value.items() if isinstance(value, dict) else ():
                defaults.setdefault(f"{key}.{name}", inner)
    return defaults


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
