"""Guessing whether a variable of a conda environment holds a key. A wrong "yes" costs only a notice."""

import re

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


def may_hold_a_key(script: str) -> bool:
    """Comments count, since an old key is often left in one."""
    return any(map(_NAME.search, _ASSIGNMENT.findall(script))) or _holds_a_key(script)


def _holds_a_key(text: str) -> bool:
    return bool(_LOGIN.search(text)) or any(re.search(r"\d", run[0]) for run in _RUN.finditer(text))
