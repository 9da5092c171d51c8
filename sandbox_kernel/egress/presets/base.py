"""What a preset is read from, and what it yields."""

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


@dataclass(frozen=True)
class Login:
    authorization: str = field(repr=False)
    password: str = field(repr=False)


@dataclass(frozen=True)
class Mirror:
    scheme: str
    authority: str
    endpoint: Endpoint
    path: str
    login: Login | None = None
    had_token: bool = False
    """Whether something that may be a secret, and that no header can carry, was taken out of the URL."""

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def folder(self) -> str:
        return self.path.rstrip("/") + "/"


def basic_login(user: str, password: str) -> Login:
    """A token is often written as a user name with no password."""
    pair = f"{user}:{password}".encode(errors="surrogateescape")
    return Login(f"Basic {base64.b64encode(pair).decode()}", password or user)


def is_remote(url: str) -> bool:
    """Anything else is left out of a preset: the guest does not see the host's folders."""
    return url.lower().startswith(("http://", "https://"))


def parse_mirror(url: str, origin: str) -> Mirror:
    """`origin` names the file or the variable that holds this http or https URL."""
    try:
        parts = urlsplit(url.strip())
        userinfo, _, authority = parts.netloc.rpartition("@")
        host, port = split_port(authority)
        endpoint = Endpoint(parse_host(to_ascii(host)), port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        # Neither the URL nor a part of it is quoted: it may hold a password.
        raise SandboxError(
            "bad_settings",
            f"{origin} holds a URL with no usable host.",
            "Correct it. In a password, write / as %2F, ? as %3F and # as %23.",
        ) from None
    user, _, password = userinfo.partition(":")
    login = basic_login(unquote(user), unquote(password)) if user or password else None
    return Mirror(parts.scheme, authority, endpoint, parts.path, login, bool(parts.query))


STAND_IN_TOKEN = "added-by-the-sandbox"
"""cargo will not ask a registry that wants a token unless it has one. The gateway replaces it."""


@dataclass(frozen=True)
class PresetContext:
    home: str
    prefix: str
    """The Python environment's."""
    variables: Mapping[str, str]
    trusted: Callable[[str], bool]
    """Whether a file is one that no guest could have written."""

    def expand_home(self, path: str) -> str:
        return with_home(path, self.home)


@dataclass(frozen=True)
class Credential:
    """The gateway adds it to GET and HEAD requests, on verified TLS to this endpoint. The guest never has it."""

    endpoint: Endpoint
    path: str
    """The part of the host that it is for. Of several for one endpoint, the longest that matches is used."""
    authorization: str = field(repr=False)
    """The whole value of that header."""
    password: str = field(repr=False)
    """The password or token by itself, so that an echo of it can be scrubbed."""


@dataclass
class Preset:
    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Points the guest's tool at the same places, with no credentials."""
    files: dict[str, str] = field(default_factory=dict)
    """Likewise, by their paths in the box. The agent creates their folders."""
    ca_files: list[str] = field(default_factory=list)
    unverified: list[Rule] = field(default_factory=list)
    """The mirrors whose certificates the user has told the tool not to check. The gateway does not either."""
    credentials: list[Credential] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list, compare=False)
    """The host's settings files that it was read from. Any of them may hold a credential."""


_MACRO = re.compile(r"^[ \t]*macdef\s.*?(?:\n\s*\n|\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r'"((?:[^"\\\n]|\\.)*)"|(\S+)')


def parse_netrc(text: str) -> list[tuple[str, Login]]:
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
        (entry["machine"], basic_login(entry.get("login", ""), entry.get("password", "")))
        for entry in entries
        if entry.get("machine") and (entry.get("login") or entry.get("password"))
    ]


T = TypeVar("T")


def find_program(name: str, where: PresetContext, also: Iterable[str] = ()) -> str | None:
    """The real path of a program on the caller's PATH, or else in one of `also`, that no guest could have written."""
    for folder in (*where.variables.get("PATH", os.defpath).split(":"), *also):
        path = os.path.join(folder, name)
        runs = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)
        # The folder too, or a guest's link could choose among the host's programs.
        if runs and where.trusted(folder) and where.trusted(path):
            return os.path.realpath(path)
    return None


def cache_until_changed(learn: Callable[[str], T]) -> Callable[[str], T]:
    """Keep what is learnt from a file for as long as the file stays the same. A failure is not kept."""

    @functools.lru_cache(maxsize=16)
    def kept(path: str, version: tuple[int, ...]) -> T:
        return learn(path)

    def current(path: str) -> T:
        found = os.stat(path)
        return kept(path, (found.st_mtime_ns, found.st_size, found.st_ino))

    return current


class ConfigFiles:
    """No error quotes a file's content, which may hold a password."""

    def __init__(self, tool: str, where: PresetContext, fix: str) -> None:
        self.tool = tool
        self.where = where
        self.fix = fix
        self.read: list[str] = []
        self.unreadable: list[str] = []

    def counts(self, path: str) -> bool:
        return os.path.isabs(path) and os.path.isfile(path) and self.where.trusted(path)

    def data(self, path: str) -> bytes:
        """Empty for a file that does not count."""
        if not self.counts(path):
            return b""
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            self.unreadable.append(path)
            return b""

    def text(self, path: str) -> str:
        """Of a file of settings. Bytes that are not UTF-8, as in an old comment, are replaced."""
        if data := self.data(path):
            self.read.append(path)
        return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")

    def document(self, path: str, decode: Callable[[str], Any], shape: type[T]) -> T:
        """`decode` is one of msgspec's."""
        text = self.text(path)
        try:
            return msgspec.convert((decode(text) if text else None) or {}, shape, strict=False)
        except msgspec.ValidationError as error:
            raise self.malformed(path, str(error)) from None  # names types and keys, not values
        except (msgspec.DecodeError, ValueError):
            raise self.malformed(path, "the syntax is wrong") from None

    def malformed(self, path: str, why: str) -> SandboxError:
        return SandboxError("bad_settings", f"{self.tool}'s settings in {path} cannot be read: {why}.", self.fix)


def list_folder(folder: str, *endings: str) -> list[str]:
    """The paths in a folder such as `sources.list.d`, in order."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(endings or "")]
    except OSError:
        return []


def to_toml(document: Mapping[str, object]) -> str:
    return "".join(f"{_value(key)} = {_value(value)}\n" for key, value in document.items())


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_value(key)} = {_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


class PresetBuilder:
    def __init__(self, sources: ConfigFiles, preset: Preset | None = None) -> None:
        self.sources = sources
        self.preset = preset or Preset()

    def add(self, mirror: Mirror, login: Login | None = None, folder: str | None = None) -> str:
        """Allow a mirror, and return its URL for the guest. A login in the URL comes before `login`."""
        self.allow([rule_for(mirror.endpoint, mirror=True)])
        if login := mirror.login or login:
            self.log_in(mirror, login, folder)
        if mirror.had_token:
            self.withheld(mirror, "they are in the URL's path or query")
        return mirror.url

    def allow(self, rules: Iterable[Rule]) -> None:
        self.preset.rules = list(dict.fromkeys((*self.preset.rules, *rules)))

    def log_in(self, mirror: Mirror, login: Login, folder: str | None = None) -> None:
        """`folder` is the part of the host that it is for, if not the mirror's own. The first for each one stays."""
        path = folder or mirror.folder
        if mirror.scheme != "https":
            self.withheld(mirror, "it does not use https")
        elif not (login.authorization.isascii() and login.authorization.isprintable()):
            self.withheld(mirror, "they hold a character that a header cannot")
        elif not any((known.endpoint, known.path) == (mirror.endpoint, path) for known in self.preset.credentials):
            self.preset.credentials.append(Credential(mirror.endpoint, path, login.authorization, login.password))

    def from_netrc(self, mirror: Mirror) -> Login | None:
        return next((login for host, login in self._netrc if host.lower() == str(mirror.endpoint.host)), None)

    @functools.cached_property
    def _netrc(self) -> list[tuple[str, Login]]:
        path = self.sources.where.expand_home(self.sources.where.variables.get("NETRC") or "~/.netrc")
        return parse_netrc(self.sources.text(path))

    def trust(self, path: str) -> None:
        """For the guest. The gateway takes only those of `ca_files` that no guest could have written."""
        if os.path.isabs(path := self.sources.where.expand_home(path)):
            self.preset.ca_files = list(dict.fromkeys((*self.preset.ca_files, path)))
        elif path:
            self.note(f"{self.sources.tool}'s certificates in {path} are not used. Give the file's full path.")

    def skip_verification(self, hosts: Iterable[str]) -> None:
        """Record that the tool does not check these mirrors' certificates. Each is a host, host:port, a URL or `*`."""
        written = {re.sub(r"^\w+://|/.*", "", host.lower()) for host in hosts}
        for rule in self.preset.rules:
            if written & {"*", str(rule), str(Rule(rule.target))} and rule not in self.preset.unverified:
                self.preset.unverified.append(rule)

    def withheld(self, mirror: Mirror, why: str) -> None:
        self.note(
            f"{self.sources.tool}'s credentials for {mirror.endpoint} are not sent, because {why}, "
            "so it may refuse the sandbox."
        )

    def unset(self, origin: str, variable: str) -> None:
        self.note(
            f"A setting in {origin} is left out: it needs the variable {variable}, which the gateway was not given."
        )

    def note(self, text: str) -> None:
        if text not in self.preset.notes:
            self.preset.notes.append(text)

    def finish(self, if_empty: str = "") -> Preset:
        """`if_empty` says why there may be no rules, and what to do. The guest's tool is then left as it is."""
        for path in self.sources.unreadable:
            self.note(f"{path} is left out of {self.sources.tool}'s settings: you may not read it.")
        self.preset.sources = list(dict.fromkeys((*self.preset.sources, *self.sources.read)))
        if if_empty and not self.preset.rules:
            note = f"@{self.sources.tool} allows nothing: {if_empty}, or add the mirror's host to allow_net."
            return Preset(notes=[*self.preset.notes, note], sources=self.preset.sources)
        return self.preset
