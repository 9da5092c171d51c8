"""apt's `apt.conf`, which says where its other files are."""

import os
import re

from .sources import Sources, listed

_WORD = re.compile(r'"[^"\n]*"|//[^\n]*|#[^\n]*|/\*.*?\*/|[{};]|[^\s"{};]+|"', re.DOTALL)
_PLACES = {
    "dir": "/",
    "dir::etc": "etc/apt",
    "dir::etc::main": "apt.conf",
    "dir::etc::parts": "apt.conf.d",
    "dir::etc::sourcelist": "sources.list",
    "dir::etc::sourceparts": "sources.list.d",
    "dir::etc::netrc": "auth.conf",
    "dir::etc::netrcparts": "auth.conf.d",
    "dir::etc::trusted": "trusted.gpg",
    "dir::etc::trustedparts": "trusted.gpg.d",
}


class AptConf:
    def __init__(self, sources: Sources) -> None:
        self.options = dict(_PLACES)
        """By their full names, in lower case."""
        self._take(sources, sources.where.variables.get("APT_CONFIG", ""))
        for path in listed(self.place("parts")):
            if re.fullmatch(r"[\w-]+|[\w.-]+\.conf", os.path.basename(path)):
                self._take(sources, path)
        self._take(sources, self.place("main"))

    def place(self, name: str) -> str:
        return os.path.join(self.options["dir"], self.options["dir::etc"], self.options[f"dir::etc::{name}"])

    def _take(self, sources: Sources, path: str) -> None:
        scopes: list[str] = []
        words: list[str] = []
        for word in _WORD.findall(sources.text(path)):
            if word == '"':
                raise sources.malformed(path, "a quote is not closed")
            if word == "{":
                scopes.append(words[0] if words else "")
            elif word in (";", "}"):
                if len(words) == 2:
                    self.options["::".join((*scopes, words[0])).lower()] = words[1]
                scopes = scopes[:-1] if word == "}" else scopes
            else:
                words += [] if word.startswith(("//", "#", "/*")) else [word.strip('"')]
                continue
            words = []
        if words:
            raise sources.malformed(path, "the last line lacks its ;")
