"""Overrides as users type them, made safe from Hydra's grammar.

That grammar rejects =, ~, accents and brackets in a value, and reads 1.10 as 1.1. So the values of keys that hold
text (paths, URIs, names and versions) are quoted before Hydra sees them.
"""

import logging
import re
from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.config.secrets import is_secret, walk
from refit.pipeline.errors import ConfigError

_TEXT_KEY = re.compile(
    r"(?!hydra[./])(.+\.)?(uri|seed|run|name|version|checkpoint|before|after|out|model|state|url|address|trace"
    r"|\w+_(dir|file|url|address|uri|version))|capture\.files"
)
_LEFT_TO_HYDRA = re.compile(r"""null|(['"]).*\1|\$\{.*\}""")
_NOT_A_REFERENCE = re.compile(r"(\\+)\$\{|\$\{(?![\w.]+(:[^{}]*)?\})")
_REFERENCE = re.compile(r"(?<!\\)\$\{(\w+)[\w.]*\}")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(overrides: Sequence[str]) -> list[str]:
    """The same overrides, with text in quotes unless it already is. Quoting twice changes nothing."""
    return [_quoted(override) for override in overrides]


def _quoted(override: str) -> str:
    if not isinstance(override, str):
        raise ConfigError(f"An override is a string such as 'uri=/data/run1'; found a {type(override).__name__}.")
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if not (equals and (_TEXT_KEY.fullmatch(key) or is_secret(key))) or _LEFT_TO_HYDRA.fullmatch(value):
        return override
    if key == "capture.files" and value.lower() in ("true", "false"):
        return override
    literal = re.compile(r"(\\*)\$\{") if is_secret(key) else _NOT_A_REFERENCE
    escaped = literal.sub(lambda found: 2 * (found[1] or "") + r"\${", value)
    return f"{prefix}={QuotedString(escaped, Quote.single).with_quotes()}"


def keep_unknown_references(config: DictConfig, overrides: Sequence[str]) -> None:
    """In text, `${encode.level}` is interpolated. Where no such section or key exists, it is part of the text."""

    def kept(found: re.Match[str]) -> str:
        if found[1] in config:
            return found[0]
        logging.getLogger("refit").warning("%s names no config key, so it is taken as plain text.", found[0])
        return f"\\{found[0]}"

    keys = {key_of(typed) for typed in quote(overrides) if "${" in typed and "='" in typed}
    for key, value in walk(config) if keys else ():
        if key in keys and isinstance(value, str) and not _REFERENCE.fullmatch(value):
            OmegaConf.update(config, key, _REFERENCE.sub(kept, value))
