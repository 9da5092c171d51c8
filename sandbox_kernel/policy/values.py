"""Readers for the values of sandbox.toml. Each raises ValueError with a message for the user."""

import posixpath
import re
from collections.abc import Callable
from typing import TypeVar

from ..errors import suggest
from ..text import format_size, printable, quoted
from .hosts import Endpoint, parse_endpoint
from .rules import Rule, parse_denial, parse_entry, to_ascii

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_SECONDS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}


def _words(value: object, example: str) -> str:
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f'{text} needs a unit, as in "{text}{example}"')
    return text


def parse_size(value: object) -> int:
    """Bytes. GB counts in thousands; G and GiB count in 1024s, as they do for Docker."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:b|([kmgt])(b|i|ib)?)", _words(value, "GiB"))
    if not match:
        raise ValueError(f'{quoted(str(value))} is not a size such as "512M" or "4GiB"')
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def parse_duration(value: object) -> float:
    """Seconds, more than zero."""
    text = _words(value, "s")
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, text) if len(text) < 100 and re.fullmatch(f"(?:{part})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f'{quoted(str(value))} is not a time such as "30s", "20m" or "1h30m"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise ValueError("the time must be more than zero")
    return seconds


T = TypeVar("T")

MAX_LIST = 5000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_IMAGE = re.compile(r"([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.A)
# Each of these gives whoever reads it control of the unsandboxed server.
_SERVER_TOKENS = re.compile(r"JUPYTERHUB_.*(TOKEN|KEY.*|SECRET)|JPY_API_TOKEN|JUPYTER_TOKEN|JPY_COOKIE_SECRET")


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
    def read(value: object) -> str:
        word = text(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{quoted(word)} is not one of the choices. {suggest(word, choices)}")
        return word

    return read


def many(read_one: Callable[[str], T]) -> Callable[[object], tuple[T, ...]]:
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


def image(value: object) -> str:
    reference = text(value).strip()
    if len(reference) > 400 or not _IMAGE.fullmatch(reference) or {"", ".", ".."} & set(reference.split("/")):
        raise ValueError(f'{quoted(reference)} is neither "host" nor an image name such as "team/notebook:1.2"')
    return reference


def size(least: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        count = parse_size(value)
        if not least <= count < 1 << 60:
            raise ValueError(f"{quoted(str(value))} is out of range: the least is {format_size(least)}")
        return count

    return read


def duration(most: float) -> Callable[[object], float]:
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
    path = posixpath.normpath(written.strip())
    if path.split("/")[0] in ("", ".", "..", "~"):
        raise ValueError(f'{quoted(written)} is not a path inside the workspace, such as ".git"')
    return path


def module(written: str) -> str:
    if not all(part.isidentifier() for part in written.split(".")):
        raise ValueError(f"{quoted(written)} is not a name that Python imports, such as sklearn or matplotlib.pyplot")
    return written


def variable(key: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
        raise ValueError(f"{quoted(key)} is not the name of a variable")
    return key


def passable_variable(key: str) -> str:
    if _SERVER_TOKENS.fullmatch(variable(key)):
        raise ValueError(f"{key} would give the sandbox control of Jupyter, so it cannot be passed")
    return key


def environment(value: object) -> dict[str, str]:
    return {variable(key): text(item) for key, item in table(value).items()}


def routes(value: object) -> dict[Endpoint, Endpoint]:
    found = {}
    for source, target in table(value).items():
        if isinstance(target, dict):
            raise ValueError('put the name in quotes, as in "api.example.test:443" = "10.0.0.5:443"')
        found[_endpoint(source)] = _endpoint(text(target))
    return found


def _endpoint(written: str) -> Endpoint:
    host, colon, port = written.strip().rpartition(":")
    return parse_endpoint(to_ascii(host) + colon + port)


rules: Callable[[object], tuple[Rule | str, ...]] = many(parse_entry)
denials: Callable[[object], tuple[Rule | str, ...]] = many(parse_denial)
