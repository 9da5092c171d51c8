"""Guessing whether a variable of a conda environment holds a key. A wrong "yes" costs only a notice."""

import re
from collections.abc import Collection

_NAME = re.compile(
    r"KEYS?(_|$)|TOKENS?(_|$)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK"
    r"|(^|_)(PASS|PWD|PW|PAT|AUTH|COOKIE|DSN)(_|$)",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"://[^/\s]*@|(key|token|secret|password|pwd|sig)=\S|-----BEGIN", re.IGNORECASE)
_RUN = re.compile(r"[A-Za-z0-9]{20,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ASSIGNMENT = re.compile(r"\b([A-Za-z_]\w{0,200})=")


def looks_like_a_key(name: str, value: str) -> bool:
    return bool(_NAME.search(name)) or _holds_a_key(value)


def first_key(script: str, readable: Collection[str] = ()) -> str | None:
    """Which variable or line seems to hold one. Comments count, since an old key is often left in one."""
    for number, line in enumerate(script.splitlines(), 1):
        assigned = _ASSIGNMENT.findall(line)
        others = [name for name in assigned if name not in readable]
        if name := next(filter(_NAME.search, others), None):
            return str(name)
        if (others or not assigned) and _holds_a_key(line):
            return f"line {number}"
    return None


def _holds_a_key(text: str) -> bool:
    return bool(_LOGIN.search(text)) or any(re.search(r"\d", run[0]) for run in _RUN.finditer(text))
