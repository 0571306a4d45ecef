"""The keys of our objects, and the names that versions may have."""

import re

from refit.pipeline.errors import ConfigError

ROOT = "_refit/"
LOG, FLOORS, SNAPSHOTS, DATA = (f"{ROOT}{folder}/" for folder in ("log", "floor", "snapshots", "data"))
ENDED = f"{ROOT}ended/"  # a copy of the last entry of each run that ended normally
INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"  # the only folder among a version's config and tokenizer files

_NUMBERED = re.compile(r"(\d{12})\.json")
_ATTEMPT = r"(\d{12})-[0-9a-f]{16}"
_OF_AN_ATTEMPT = re.compile(rf"{DATA}{_ATTEMPT}/.+|[^/]+/model-\d+-of-\d+-{_ATTEMPT}\.safetensors")


def numbered(folder: str, number: int, suffix: str = "") -> str:
    return f"{folder}{number:012d}{suffix}.json"


def number_in(folder: str, key: str) -> int | None:
    found = _NUMBERED.fullmatch(key.removeprefix(folder))
    return int(found[1]) if found else None


def attempt(number: int, token: int) -> str:
    """Every object of one try at one entry has this in its key, so no try can block or overwrite another."""
    return f"{number:012d}-{token % 2**64:016x}"


def attempted(key: str) -> int | None:
    """The entry that the object was written for; None if the key is not one of ours."""
    found = _OF_AN_ATTEMPT.fullmatch(key)
    return int(found[1] or found[2]) if found else None


def counter_in(version: str) -> int | None:
    return int(version[1:]) if re.fullmatch(r"v[0-9]{1,15}", version) else None


def series_and_place(version: str) -> tuple[tuple[str, ...], list[int]]:
    """A name's text, and its numbers. Names with the same text, such as `step-9` and `step-10`, are one series."""
    parts = re.split(r"([0-9]+)", version)
    return tuple(parts[::2]), list(map(int, parts[1::2]))


def comes_after(version: str, other: str) -> bool:
    """Whether the names are of one series, and `version` has the higher numbers."""
    (series, place), (other_series, other_place) = series_and_place(version), series_and_place(other)
    return series == other_series and place > other_place


def name_and_number(version: str) -> tuple[str, int | None]:
    """`step-11@25` is the `step-11` that is entry 25 of the log. A plain name has no number."""
    found = re.fullmatch(r"(.+)@([0-9]{1,12})", version)
    return (found[1], int(found[2])) if found else (version, None)


def is_name(name: str) -> bool:
    """Whether a version may be called so. Some formats make the name a folder."""
    return name.isprintable() and 0 < len(name.encode()) <= 200 and name[0] not in "._" and not set(name) & set("/\\")


def version_name(version: object, uri: str) -> str:
    """Check a name that a user gave. A version's folder or index under `uri` stands for its name."""
    if not isinstance(version, str):
        raise ConfigError(f"A version is a string, such as 'v7'; found {version!r}.")
    name = version
    if "://" in version or version.startswith("/"):
        prefix = uri.removeprefix("file://").rstrip("/") + "/"
        if not version.removeprefix("file://").startswith(prefix):
            raise ConfigError(f"The version {version!r} does not lie under {prefix}.")
        name = version.removeprefix("file://").removeprefix(prefix).removesuffix(f"/{INDEX}").rstrip("/")
    if not is_name(name_and_number(name)[0]):
        raise ConfigError(
            f"{version!r} cannot name a version: a name is printable, has at most 200 bytes and no slash, and does "
            "not start with '.' or '_'."
        )
    return name


def new_version_name(version: object, uri: str) -> str:
    """Check a name that a user wants to publish."""
    name = version_name(version, uri)
    if name_and_number(name)[1] is not None:
        raise ConfigError(f"{name!r} cannot name a new version: '@' and a number stand for a place in the log.")
    return name


def is_file_name(name: str) -> bool:
    return "/" not in name.removeprefix(f"{TEMPLATES}/") and len(name.encode()) <= 255
