"""Putting a preset together: a rule for each mirror, and its credentials for the gateway."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping

from ...policy.rules import Rule, rule_for
from . import host_files
from .base import Credential, Login, Mirror, Preset
from .host_files import ConfigFiles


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
        return host_files.parse_netrc(self.sources.text(path))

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
