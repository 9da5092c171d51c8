"""Recognising credentials in shared files and in conda's scripts, and deciding what sandboxed code sees instead."""

import codecs
import re
from collections.abc import Callable, Collection
from enum import Enum

from . import dotenv
from .dotenv import Masked
from .secrets import PLACEHOLDER_PREFIX

_KEY_NAME = re.compile(
    r"KEYS?(_|$)|TOKENS?(_|$)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK"
    r"|(^|_)(PASS|PWD|PW|PAT|AUTH|COOKIE|DSN)(_|$)",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"://[^/\s]*@|(key|token|secret|password|pwd|sig)=\S|-----BEGIN", re.IGNORECASE)
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{20,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ASSIGNMENT = re.compile(r"\b([A-Za-z_]\w{0,200})=")

MAX_BYTES = 1 << 20
"""The most of a file that is read."""
_MAX_PARSED = 64 << 10
"""A larger file is not parsed. It is hidden whole if it seems to hold a key, and otherwise counts as data."""
NOTICE = "# The sandbox hides this file, because it holds credentials. `unprotect` in sandbox.toml shows it.\n"


def looks_like_a_key(name: str, value: str) -> bool:
    """Guess whether a conda environment's variable holds a key. A wrong "yes" costs only a notice."""
    return bool(_KEY_NAME.search(name)) or _holds_a_key(value)


def first_key(script: str, readable: Collection[str] = ()) -> str | None:
    """Name the first variable or line of a script that seems to hold a key, ignoring the `readable` variables.

    Comments count too, since an old key is often left in one.
    """
    for number, line in enumerate(script.splitlines(), 1):
        assigned = _ASSIGNMENT.findall(line)
        others = [name for name in assigned if name not in readable]
        if name := next(filter(_KEY_NAME.search, others), None):
            return str(name)
        if (others or not assigned) and _holds_a_key(line):
            return f"line {number}"
    return None


def _holds_a_key(text: str) -> bool:
    return bool(_LOGIN.search(text)) or any(re.search(r"\d", run[0]) for run in _RANDOM_RUN.finditer(text))


class CredentialKind(Enum):
    """The kind of a credential file, which decides how it is masked."""

    DOTENV = "dotenv"
    """Each key becomes a placeholder."""
    TEMPLATE = "template"
    """Like DOTENV, but for a file such as .env.example, whose values are mostly examples."""
    SETTINGS = "settings"
    """The logins are removed and the rest is shown, so that Git and npm work."""
    PRIVATE_KEY = "private key"
    """The file is hidden if its content is a private key."""
    WHOLE = "whole"
    """The whole file is hidden."""


_HIDDEN_WHOLE = re.compile(r"[._]netrc|\.pypirc|\.git-credentials|\.pgpass|\.s3cfg|kaggle\.json|.+\.(p12|pfx)")
_SETTINGS = re.compile(r"\.npmrc|\.yarnrc(\.yml)?|\.gitconfig")
_PRIVATE_KEY = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)[\w-]*|.+\.(pem|key|ppk|p8)|.*[_-](key|rsa|ed25519)"
    r"|.*(credentials|service[_-]?account|client_secret|adminsdk|[_-]key).*\.json|key\.json|.+-[0-9a-f]{12}\.json"
)
_DOTENV = re.compile(
    r"\.env([._ -].*)?|.*\.env(\.[\w-]+)?|\.envrc|\.flaskenv|\.renviron|.*[._-]secrets?\.toml"
    r"|(_?env|dotenv|\.?secrets?)([._-](local|dev|development|test|staging|prod|production|disabled|off|example|sample))?"
    r"(\.(toml|sh))?"
)
_NOT_DOTENV = re.compile(r".*\.(py|pyc|ipynb|js|mjs|ts|json|ya?ml|md|html|csv)")
_TEMPLATE = re.compile(r".*\b(example|sample|template|dist)\b.*")
_IN_FOLDERS = {(".aws", "credentials"): CredentialKind.WHOLE}

# What Jupyter, editors and file managers add to the name of a copy.
_COPY_MARKS = re.compile(r"^\.~|^#|#$|~$|-checkpoint|-copy\d+| copy( \d+)?| \(\d+\)|\.(bak|backup|old|orig|save|tmp)$")
_SWAP_FILE = re.compile(r"(\..+)\.(sw[a-p]|un~|kate-swp)")
_LIKELY_NAME = re.compile(
    r"env|netrc|pypirc|credentials|pgpass|s3cfg|kaggle|npmrc|yarnrc|config|key|rsa|dsa|ed25519|secret|account|adminsdk"
    r"|\.(pem|ppk|p8|p12|pfx)|-[0-9a-f]{12}\.json"
)

_KEY_MATERIAL = re.compile(rb'-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File|"(client_secret|refresh_token)"')
_ANY_KEY = re.compile(rb"(?i:key|token|secret|pass|auth)\w{0,20} ?=|://[^\s/@]{1,200}@")
_LOGIN_IN_URL = re.compile(r"(?<=://)([^\s/\"']{1,2000})@")
_LOGIN_LINE = re.compile(
    r"(?i:(_auth|authtoken|authident|_password|\b(\w*token|\w*password|pass|secret))\"?\s{0,20}[=:\s]\s{0,20}(?!\"?\$)\S"
    r"|extraheader\s{0,20}=.{0,100}(authorization|token))"
)


def kind_of(path: str) -> CredentialKind | None:
    """Tell from a file's path what credentials it may hold. A backup of such a file has the same kind."""
    folder, _, name = path.lower().rpartition("/")
    if folder.endswith(".ssh"):
        return CredentialKind.PRIVATE_KEY
    if not _LIKELY_NAME.search(name):  # a quick way out, since this runs for each file of a workspace
        return None
    if swap := _SWAP_FILE.fullmatch(name):
        is_of_credentials = kind_of(f"{folder}/{swap[1]}") or kind_of(f"{folder}/{swap[1][1:]}")
        return CredentialKind.WHOLE if is_of_credentials else None
    name = _COPY_MARKS.sub("", name)
    if kind := _IN_FOLDERS.get((folder.rpartition("/")[2], name)):
        return kind
    if _DOTENV.fullmatch(name) and not _NOT_DOTENV.fullmatch(name):
        return CredentialKind.TEMPLATE if _TEMPLATE.fullmatch(name) else CredentialKind.DOTENV
    if _SETTINGS.fullmatch(name) or (name == "config" and ".git/" in f"{folder}/"):
        return CredentialKind.SETTINGS
    if _HIDDEN_WHOLE.fullmatch(name):
        return CredentialKind.WHOLE
    return CredentialKind.PRIVATE_KEY if _PRIVATE_KEY.fullmatch(name) else None


def mask(
    kind: CredentialKind,
    data: bytes,
    placeholder: Callable[[str, int], str] = lambda name, number: dotenv.HIDDEN,
    is_revealed: Callable[[str], bool] = lambda name: False,
) -> Masked | None:
    """Work out what to show instead of a file. Return None if it holds no credentials."""
    if kind is CredentialKind.WHOLE or (kind is CredentialKind.PRIVATE_KEY and _KEY_MATERIAL.search(data)):
        return Masked(NOTICE, [], True) if data.strip() else None
    if kind is CredentialKind.PRIVATE_KEY or data.startswith(b"\x7fELF"):  # there is a program named env
        return None
    if len(data) > _MAX_PARSED:
        return Masked(NOTICE, [], True) if _ANY_KEY.search(data) else None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes it
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
    if kind is CredentialKind.SETTINGS:
        shown = "".join(map(_without_login, text.splitlines(keepends=True)))
        return Masked(shown, [], True) if shown != text else None
    masked = dotenv.mask(text, placeholder, is_revealed, kind is CredentialKind.TEMPLATE)
    return masked if masked.holds_credentials else None


def _without_login(line: str) -> str:
    """Remove the login from each URL in a line, or the whole line if it sets a credential."""

    def drop(login: re.Match[str]) -> str:
        is_secret = ":" in login[1] or dotenv.looks_random(login[1])
        return "" if is_secret and PLACEHOLDER_PREFIX not in login[1] else login[0]

    line = _LOGIN_IN_URL.sub(drop, line)
    return "" if _LOGIN_LINE.search(line) and not line.lstrip().startswith(("[", "merge")) else line
