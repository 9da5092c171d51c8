"""Readers for the values in sandbox.toml, and `Key`, which pairs a reader with its documentation.

A reader takes a value as TOML gives it and returns it checked and converted. It raises ValueError with a message for
the user.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..errors import SandboxError, suggest
from ..text import format_size, printable, quoted
from .hosts import Endpoint, parse_endpoint
from .rules import Rule, parse_denial, parse_entry, to_ascii

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}

T = TypeVar("T")
V = TypeVar("V")

MAX_LIST = 5000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_IMAGE = re.compile(r"([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.A)
# Each of these gives whoever reads it control of the unsandboxed server.
_SERVER_TOKENS = re.compile(r"JUPYTERHUB_.*(TOKEN|KEY.*|SECRET)|JPY_API_TOKEN|JUPYTER_TOKEN|JPY_COOKIE_SECRET")


def argument(name: str, read: Callable[[V], T], value: V) -> T:
    """Read an argument of a request with `read`. Turn its ValueError into a `bad_request` that uses `name`."""
    try:
        return read(value)
    except ValueError as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise SandboxError("bad_request", f"The {name} is wrong: {cause}", "Correct it and try again.") from None


def _with_unit(value: object, example_unit: str) -> str:
    """Return a size or a time as lowercase text, and refuse a bare number."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f'{text} needs a unit, as in "{text}{example_unit}"')
    return text


def parse_size(value: object) -> int:
    """Parse a size into bytes. GB counts in thousands; G and GiB count in 1024s, as they do for Docker."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:b|([kmgt])(b|i|ib)?)", _with_unit(value, "GiB"))
    if not match:
        raise ValueError(f'{quoted(str(value))} is not a size such as "512M" or "4GiB"')
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def parse_duration(value: object) -> float:
    """Parse a time such as "1h30m" into seconds. It must be more than zero."""
    text = _with_unit(value, "s")
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, text) if len(text) < 100 and re.fullmatch(f"(?:{part})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f'{quoted(str(value))} is not a time such as "30s", "20m" or "1h30m"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise ValueError("the time must be more than zero")
    return seconds


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{printable(str(value), 200)} must be text in quotes")
    if "\0" in value:
        raise ValueError("the text holds a NUL character")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false, without quotes")
    return value


def name(value: object) -> str:
    if not _NAME.fullmatch(text(value)):
        raise ValueError(
            f"{quoted(str(value))} is not a name: use up to 63 letters, digits, dots, hyphens and "
            "underscores, starting with a letter or a digit"
        )
    return str(value)


def choice(*choices: str) -> Callable[[object], str]:
    """Make a reader for one of these words, in any letter case."""

    def read(value: object) -> str:
        word = text(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{quoted(word)} is not one of the choices. {suggest(word, choices)}")
        return word

    return read


def many(read_one: Callable[[str], T]) -> Callable[[object], tuple[T, ...]]:
    """Make a reader for a list of texts, each of which `read_one` reads."""

    def read(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            example = printable(value, 200) if isinstance(value, str) else "…"
            raise ValueError(f'it must be a list, as in ["{example}"]')
        if len(value) > MAX_LIST:
            raise ValueError(f"it has {len(value)} entries, and the limit is {MAX_LIST}")
        return tuple(read_one(text(item)) for item in value)

    return read


def table(value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError("it must be a table, as in { key = value }")
    return value


def table_with_keys(value: object, keys: Collection[str], what: str) -> dict[str, object]:
    """Read a table that may have only these keys. `what` names the table in the error, as in "a mount"."""
    for key in table(value):
        if key not in keys:
            raise ValueError(f"{quoted(key)} is not a key of {what}. {suggest(key, keys)}")
    return table(value)


def image(value: object) -> str:
    reference = text(value).strip()
    if len(reference) > 400 or not _IMAGE.fullmatch(reference) or {"", ".", ".."} & set(reference.split("/")):
        raise ValueError(f'{quoted(reference)} is neither "host" nor an image name such as "team/notebook:1.2"')
    return reference


def size(least: int) -> Callable[[object], int]:
    """Make a reader for a size of at least `least` bytes."""

    def read(value: object) -> int:
        count = parse_size(value)
        if not least <= count < 1 << 60:
            raise ValueError(f"{quoted(str(value))} is out of range: the least is {format_size(least)}")
        return count

    return read


def duration(most: float) -> Callable[[object], float]:
    """Make a reader for a time of at most `most` seconds."""

    def read(value: object) -> float:
        if (seconds := parse_duration(value)) > most:
            raise ValueError(f"{quoted(str(value))} is out of range: the longest is {most:g}s")
        return seconds

    return read


def cpus(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.01 <= value <= 100_000:
        raise ValueError("it must be a number without quotes, from 0.01 to 100000")
    return float(value)


def count(least: int, most: int) -> Callable[[object], int]:
    """Make a reader for a whole number from `least` to `most`."""

    def read(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"it must be a whole number without quotes, from {least} to {most}")
        return value

    return read


def full_path(value: object) -> str:
    if not text(value).startswith("/"):
        raise ValueError(f"{quoted(str(value))} must begin with /")
    return str(value)


def relative_path(written: str) -> str:
    """Read a path that stays inside the workspace."""
    path = posixpath.normpath(written.strip())
    if path.split("/")[0] in ("", ".", "..", "~"):
        raise ValueError(f'{quoted(written)} is not a path inside the workspace, such as ".git"')
    return path


def module(written: str) -> str:
    if not all(part.isidentifier() for part in written.split(".")):
        raise ValueError(f"{quoted(written)} is not a name that Python imports, such as sklearn or matplotlib.pyplot")
    return written


def variable(key: str) -> str:
    """Read the name of an environment variable."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
        raise ValueError(f"{quoted(key)} is not the name of a variable")
    return key


def passable_variable(key: str) -> str:
    """Read the name of an environment variable that is safe to copy into a sandbox."""
    if _SERVER_TOKENS.fullmatch(variable(key)):
        raise ValueError(f"{key} would give the sandbox control of Jupyter, so it cannot be passed")
    return key


def environment(value: object) -> dict[str, str]:
    return {variable(key): text(item) for key, item in table(value).items()}


def routes(value: object) -> dict[Endpoint, Endpoint]:
    """Read a table that maps each endpoint to the endpoint that is dialled instead."""
    parsed = {}
    for source, target in table(value).items():
        if isinstance(target, dict):
            raise ValueError('put the name in quotes, as in "api.example.test:443" = "10.0.0.5:443"')
        parsed[_endpoint(source)] = _endpoint(text(target))
    return parsed


def _endpoint(written: str) -> Endpoint:
    host, colon, port = written.strip().rpartition(":")
    return parse_endpoint(to_ascii(host) + colon + port)


rules: Callable[[object], tuple[Rule | str, ...]] = many(parse_entry)
denials: Callable[[object], tuple[Rule | str, ...]] = many(parse_denial)


@dataclass(frozen=True)
class Key:
    """One key of a settings file: how to read its value, and what the reference says about it.

    The texts are Markdown without links. Calling a key reads a value.
    """

    read: Callable[[object], object]
    type: str
    default: str
    """A TOML value in backticks, or words for a default that no value spells. A test compares it with the code."""
    description: str

    def __call__(self, value: object) -> object:
        return self.read(value)

    @classmethod
    def flag(cls, default: str, description: str) -> "Key":
        return cls(flag, "true or false", default, description)

    @classmethod
    def choice(cls, choices: Sequence[str], default: str, description: str) -> "Key":
        *others, last = (f'`"{word}"`' for word in choices)
        return cls(choice(*choices), f"{', '.join(others)} or {last}", default, description)

    @classmethod
    def count(cls, least: int, most: int, default: str, description: str) -> "Key":
        return cls(count(least, most), f"whole number, {least:,} to {most:,}", default, description)

    @classmethod
    def size(cls, least: int, default: str, description: str) -> "Key":
        return cls(size(least), f"size, at least {format_size(least)}", default, description)

    @classmethod
    def time(cls, default: str, description: str) -> "Key":
        return cls(parse_duration, "time", default, description)

    @classmethod
    def cpus(cls, default: str, description: str) -> "Key":
        return cls(cpus, "number, 0.01 to 100,000", default, description)


Keys = Mapping[str, Key]
"""The keys of one table, by name."""
