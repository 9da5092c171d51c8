"""Sizes and times as people type them. Parsers raise ValueError with a message for the user."""

import re

from ..text import quoted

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
