"""What all presets share: their types, reading a tool's settings files, and building a preset from its mirrors.

- A settings file is used only if no guest could have written it.
- No error or note quotes a file's content or a URL, since either may hold a password.
- Credentials stay with the gateway. The guest's tool is pointed at the same mirrors without them.
"""

import base64
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec

from ...errors import SandboxError
from ...policy.folders import with_home
from ...policy.hosts import Endpoint, parse_host, split_port
from ...policy.rules import Rule, rule_for, to_ascii

STAND_IN_TOKEN = "added-by-the-sandbox"
"""cargo will not ask a registry that wants a token unless it has one. The gateway replaces it."""
_NETRC_MACRO = re.compile(r"^[ \t]*macdef\s.*?(?:\n\s*\n|\Z)", re.MULTILINE | re.DOTALL)
_NETRC_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_NETRC_WORD = re.compile(r'"((?:[^"\\\n]|\\.)*)"|(\S+)')
T = TypeVar("T")


@dataclass(frozen=True)
class Login:
    """The value of an Authorization header, and the password or token in it."""

    authorization: str = field(repr=False)
    password: str = field(repr=False)


@dataclass(frozen=True)
class Mirror:
    """A registry's URL, split into its parts. `url` has no login and no query."""

    scheme: str
    authority: str
    endpoint: Endpoint
    path: str
    login: Login | None = None
    had_token: bool = False
    """Whether a possible secret was removed from the URL's path or query. No header can carry such a secret."""

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def folder(self) -> str:
        return self.path.rstrip("/") + "/"


def basic_login(user: str, password: str) -> Login:
    """Make a Basic login. With no password, the user name is treated as the secret: it is often a token."""
    pair = f"{user}:{password}".encode(errors="surrogateescape")
    return Login(f"Basic {base64.b64encode(pair).decode()}", password or user)


def is_remote(url: str) -> bool:
    """Return whether this is an HTTP or HTTPS URL. Presets skip all others, since the guest cannot see host folders."""
    return url.lower().startswith(("http://", "https://"))


def parse_mirror(url: str, origin: str) -> Mirror:
    """Parse an HTTP or HTTPS URL. `origin` names the file or environment variable that holds it, for errors."""
    try:
        parts = urlsplit(url.strip())
        userinfo, _, authority = parts.netloc.rpartition("@")
        host, port = split_port(authority)
        endpoint = Endpoint(parse_host(to_ascii(host)), port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        raise SandboxError(
            "bad_settings",
            f"{origin} holds a URL with no usable host.",
            "Correct it. In a password, write / as %2F, ? as %3F and # as %23.",
        ) from None
    user, _, password = userinfo.partition(":")
    login = basic_login(unquote(user), unquote(password)) if user or password else None
    return Mirror(parts.scheme, authority, endpoint, parts.path, login, bool(parts.query))


@dataclass(frozen=True)
class PresetContext:
    """The user's environment, from which presets are read."""

    home: str
    prefix: str
    """The prefix of the Python environment."""
    variables: Mapping[str, str]
    trusted: Callable[[str], bool]
    """Returns True for a path that no guest could have written."""

    def expand_home(self, path: str) -> str:
        return with_home(path, self.home)


@dataclass(frozen=True)
class Credential:
    """A mirror's login, which the gateway adds to GET and HEAD requests over verified TLS. The guest never has it."""

    endpoint: Endpoint
    path: str
    """The URL path that it is for. If an endpoint has several credentials, the longest matching path wins."""
    authorization: str = field(repr=False)
    """The whole value of the Authorization header."""
    password: str = field(repr=False)
    """The password or token by itself, so that an echo of it can be scrubbed."""


@dataclass
class Preset:
    """What a preset allows, and how it sets up its tool in the guest."""

    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Environment variables that point the guest's tool at the same mirrors."""
    files: dict[str, str] = field(default_factory=dict)
    """Settings files for the guest's tool, by their paths in the box. The guest agent creates their folders."""
    ca_files: list[str] = field(default_factory=list)
    unverified: list[Rule] = field(default_factory=list)
    """The mirrors whose certificates the user has told the tool not to check. The gateway skips them too."""
    credentials: list[Credential] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list, compare=False)
    """The host's settings files that it was read from. Any of them may hold a credential."""


def parse_netrc(text: str) -> list[tuple[str, Login]]:
    """Return each machine with its login, in order. The `default` entry is skipped: it is not meant for a mirror."""
    found = _NETRC_WORD.findall(_NETRC_COMMENT.sub("", _NETRC_MACRO.sub("", text)))
    words = (bare or re.sub(r"\\(.)", r"\1", quoted) for quoted, bare in found)
    entries: list[dict[str, str]] = [{}]
    for word in words:
        if word in ("machine", "default"):
            entries.append({})
        if word in ("machine", "login", "password", "account"):
            entries[-1][word] = next(words, "")
    return [
        (entry["machine"], basic_login(entry.get("login", ""), entry.get("password", "")))
        for entry in entries
        if entry.get("machine") and (entry.get("login") or entry.get("password"))
    ]


def find_program(name: str, context: PresetContext, also: Iterable[str] = ()) -> str | None:
    """Return the real path of a trusted program on the caller's PATH, or else in the folders in `also`."""
    for folder in (*context.variables.get("PATH", os.defpath).split(":"), *also):
        path = os.path.join(folder, name)
        is_executable = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)
        # The folder must be trusted too, or a guest's symlink could choose among the host's programs.
        if is_executable and context.trusted(folder) and context.trusted(path):
            return os.path.realpath(path)
    return None


def cache_until_changed(function: Callable[[str], T]) -> Callable[[str], T]:
    """Cache a function of a file's path until that file changes. An exception is not cached."""

    @functools.lru_cache(maxsize=16)
    def cached(path: str, version: tuple[int, ...]) -> T:
        return function(path)

    def wrapper(path: str) -> T:
        found = os.stat(path)
        return cached(path, (found.st_mtime_ns, found.st_size, found.st_ino))

    return wrapper


class ConfigFiles:
    """Reads one tool's settings files. `fix` is the hint to give when one is malformed."""

    def __init__(self, tool: str, context: PresetContext, fix: str) -> None:
        self.tool = tool
        self.context = context
        self.fix = fix
        self.paths_read: list[str] = []
        self.unreadable: list[str] = []

    def is_trusted(self, path: str) -> bool:
        """Return whether this is the absolute path of a file that no guest could have written."""
        return os.path.isabs(path) and os.path.isfile(path) and self.context.trusted(path)

    def read_bytes(self, path: str) -> bytes:
        """Return a file's content, or b"" if it is missing, untrusted or unreadable."""
        if not self.is_trusted(path):
            return b""
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            self.unreadable.append(path)
            return b""

    def read_text(self, path: str) -> str:
        """Return a settings file's text, and record its path. Bytes that are not UTF-8 are replaced."""
        if data := self.read_bytes(path):
            self.paths_read.append(path)
        return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")

    def read_document(self, path: str, decode: Callable[[str], Any], shape: type[T]) -> T:
        """Parse a settings file into `shape`, with one of msgspec's decoders."""
        text = self.read_text(path)
        try:
            return msgspec.convert((decode(text) if text else None) or {}, shape, strict=False)
        except msgspec.ValidationError as error:
            raise self.malformed(path, str(error)) from None  # names types and keys, not values
        except (msgspec.DecodeError, ValueError):
            raise self.malformed(path, "the syntax is wrong") from None

    def malformed(self, path: str, why: str) -> SandboxError:
        return SandboxError("bad_settings", f"{self.tool}'s settings in {path} cannot be read: {why}.", self.fix)


def list_folder(folder: str, *endings: str) -> list[str]:
    """Return the sorted paths in a folder such as `sources.list.d`, optionally only those with these endings."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(endings or "")]
    except OSError:
        return []


def to_toml(document: Mapping[str, object]) -> str:
    """Write a document as TOML, with inline tables."""
    return "".join(f"{_toml_value(key)} = {_toml_value(value)}\n" for key, value in document.items())


def _toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml_value(key)} = {_toml_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


class PresetBuilder:
    """Collects a preset: a rule for each mirror, its credentials for the gateway, and notes for the user."""

    def __init__(self, config: ConfigFiles, preset: Preset | None = None) -> None:
        self.config = config
        self.preset = preset or Preset()

    def add_mirror(self, mirror: Mirror, login: Login | None = None, folder: str | None = None) -> str:
        """Allow a mirror, and return its URL for the guest. A login in the URL overrides `login`."""
        self.allow([rule_for(mirror.endpoint, mirror=True)])
        if login := mirror.login or login:
            self.add_login(mirror, login, folder)
        if mirror.had_token:
            self.note_withheld(mirror, "they are in the URL's path or query")
        return mirror.url

    def allow(self, rules: Iterable[Rule]) -> None:
        self.preset.rules = list(dict.fromkeys((*self.preset.rules, *rules)))

    def add_login(self, mirror: Mirror, login: Login, folder: str | None = None) -> None:
        """Add a credential for the URL path `folder`, by default the mirror's own. The first one for a path wins."""
        path = folder or mirror.folder
        if mirror.scheme != "https":
            self.note_withheld(mirror, "it does not use https")
        elif not (login.authorization.isascii() and login.authorization.isprintable()):
            self.note_withheld(mirror, "they hold a character that a header cannot")
        elif not any((known.endpoint, known.path) == (mirror.endpoint, path) for known in self.preset.credentials):
            self.preset.credentials.append(Credential(mirror.endpoint, path, login.authorization, login.password))

    def netrc_login(self, mirror: Mirror) -> Login | None:
        return next((login for host, login in self._netrc if host.lower() == str(mirror.endpoint.host)), None)

    @functools.cached_property
    def _netrc(self) -> list[tuple[str, Login]]:
        path = self.config.context.expand_home(self.config.context.variables.get("NETRC") or "~/.netrc")
        return parse_netrc(self.config.read_text(path))

    def trust(self, path: str) -> None:
        """Have the guest trust a file's certificates. The gateway does too, unless a guest could have written it."""
        path = self.config.context.expand_home(path)
        if os.path.isabs(path):
            self.preset.ca_files = list(dict.fromkeys((*self.preset.ca_files, path)))
        elif path:
            self.note(f"{self.config.tool}'s certificates in {path} are not used. Give the file's full path.")

    def skip_verification(self, hosts: Iterable[str]) -> None:
        """Record that the tool does not check these mirrors' certificates. Each is a host, host:port, a URL or `*`."""
        written = {re.sub(r"^\w+://|/.*", "", host.lower()) for host in hosts}
        for rule in self.preset.rules:
            if written & {"*", str(rule), str(Rule(rule.target))} and rule not in self.preset.unverified:
                self.preset.unverified.append(rule)

    def note_withheld(self, mirror: Mirror, why: str) -> None:
        self.note(
            f"{self.config.tool}'s credentials for {mirror.endpoint} are not sent, because {why}, "
            "so it may refuse the sandbox."
        )

    def note_unset_variable(self, origin: str, variable: str) -> None:
        self.note(
            f"A setting in {origin} is left out: it needs the variable {variable}, which the gateway was not given."
        )

    def note(self, text: str) -> None:
        if text not in self.preset.notes:
            self.preset.notes.append(text)

    def finish(self, if_empty: str = "") -> Preset:
        """Return the preset.

        If it has no rules, `if_empty` tells the user why and what to do, and the guest's tool keeps its own settings.
        """
        for path in self.config.unreadable:
            self.note(f"{path} is left out of {self.config.tool}'s settings: you may not read it.")
        self.preset.sources = list(dict.fromkeys((*self.preset.sources, *self.config.paths_read)))
        if if_empty and not self.preset.rules:
            note = f"@{self.config.tool} allows nothing: {if_empty}, or add the mirror's host to allow_net."
            return Preset(notes=[*self.preset.notes, note], sources=self.preset.sources)
        return self.preset
