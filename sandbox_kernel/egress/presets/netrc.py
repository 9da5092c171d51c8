"""The format of `.netrc` and of apt's `auth.conf`. As in the tools, what is not understood is passed over."""

import re

from .urls import Login, basic

_MACRO = re.compile(r"^[ \t]*macdef\s.*?(?:\n\s*\n|\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r'"((?:[^"\\\n]|\\.)*)"|(\S+)')


def logins(text: str) -> list[tuple[str, Login]]:
    """Each machine with its login, in order. The `default` entry is left out: it was not meant for any one mirror."""
    found = _WORD.findall(_COMMENT.sub("", _MACRO.sub("", text)))
    words = (bare or re.sub(r"\\(.)", r"\1", quoted) for quoted, bare in found)
    entries: list[dict[str, str]] = [{}]
    for word in words:
        if word in ("machine", "default"):
            entries.append({})
        if word in ("machine", "login", "password", "account"):
            entries[-1][word] = next(words, "")
    return [
        (entry["machine"], basic(entry.get("login", ""), entry.get("password", "")))
        for entry in entries
        if entry.get("machine") and (entry.get("login") or entry.get("password"))
    ]
