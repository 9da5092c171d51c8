"""@apt."""

import base64
import os
import re
from collections.abc import Iterator

from ...policy.folders import LAYER
from ...wire.records import CA_BUNDLE, RUN_FOLDER
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext, list_folder

_BEGIN, _END = "-----BEGIN PGP PUBLIC KEY BLOCK-----", "-----END PGP PUBLIC KEY BLOCK-----"
_PUBLIC_KEY_PACKET = (b"\x98", b"\x99", b"\x9a", b"\xc6")


def armored(keyring: bytes) -> str:
    """Empty for a file that is not of public keys."""
    if keyring.startswith(_PUBLIC_KEY_PACKET):
        return f"{_BEGIN}\n\n{base64.encodebytes(keyring).decode()}{_END}\n"
    blocks = re.findall(f"{_BEGIN}.*?{_END}", keyring.decode(errors="replace"), re.DOTALL)
    return "".join(f"{block}\n" for block in blocks)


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
    def __init__(self, sources: ConfigFiles) -> None:
        self.options = dict(_PLACES)
        """By their full names, in lower case."""
        self._take(sources, sources.where.variables.get("APT_CONFIG", ""))
        for path in list_folder(self.place("parts")):
            if re.fullmatch(r"[\w-]+|[\w.-]+\.conf", os.path.basename(path)):
                self._take(sources, path)
        self._take(sources, self.place("main"))

    def place(self, name: str) -> str:
        return os.path.join(self.options["dir"], self.options["dir::etc"], self.options[f"dir::etc::{name}"])

    def _take(self, sources: ConfigFiles, path: str) -> None:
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


VARIABLES = ("APT_CONFIG",)
_GUEST_ETC = f"{RUN_FOLDER}/apt"
_GUEST_STATE = f"{LAYER}/apt"
_GUEST_SETTINGS = f"""\
Dir::Etc "{_GUEST_ETC}";
Dir::State::lists "{_GUEST_STATE}/lists";
Dir::Cache "{_GUEST_STATE}";
Acquire::https::CaInfo "{CA_BUNDLE}";
"""
_GUEST_FOLDERS = (
    *(f"{_GUEST_ETC}/{name}.d" for name in ("apt.conf", "preferences", "sources.list")),
    *(f"{_GUEST_STATE}/{name}/partial" for name in ("lists", "archives")),
)
_LINE = re.compile(r"(deb|deb-src)\s+(?:\[([^\]]*)\]\s*)?(cdrom:\[.*\]\S*|\S+:\S+)\s+(\S.*)")
_LIST_OF_MIRRORS = "mirror+file:"


def read(where: PresetContext) -> Preset:
    return _Apt(PresetBuilder(ConfigFiles("apt", where, "Correct them: `apt-cache policy` shows the fault."))).read()


class _Apt:
    def __init__(self, builder: PresetBuilder) -> None:
        self._builder = builder
        self._sources = builder.sources
        self._files = builder.preset.files
        self._conf = conf = AptConf(builder.sources)
        login_files = [conf.place("netrc"), *list_folder(conf.place("netrcparts"), ".conf")]
        self._logins = [entry for path in login_files for entry in base.parse_netrc(self._sources.text(path))]

    def read(self) -> Preset:
        conf = self._conf
        paths = [conf.place("sourcelist"), *list_folder(conf.place("sourceparts"), ".list", ".sources")]
        lines = [line for path in paths if not path.endswith(".sources") for line in self._lines(path)]
        stanzas = [stanza for path in paths if path.endswith(".sources") for stanza in self._stanzas(path)]
        self._files[f"{_GUEST_ETC}/sources.list"] = "".join(lines)
        self._files[f"{_GUEST_ETC}/sources.list.d/host.sources"] = "\n".join(stanzas)
        for path in (conf.place("trusted"), *list_folder(conf.place("trustedparts"), ".gpg", ".asc")):
            self._copy_key(path, "trusted.gpg.d")
        for key, value in conf.options.items():
            if re.fullmatch(r"acquire::https?(::.+)?::cainfo", key):
                self._builder.trust(value)
        self._files |= {f"{folder}/.keep": "" for folder in _GUEST_FOLDERS}
        self._files[f"{_GUEST_ETC}/sandbox.conf"] = _GUEST_SETTINGS
        self._builder.preset.env["APT_CONFIG"] = f"{_GUEST_ETC}/sandbox.conf"
        return self._builder.finish(f"apt has no http or https source on this machine. List one in {paths[0]}")

    def _lines(self, path: str) -> Iterator[str]:
        for number, line in enumerate(self._sources.text(path).split("\n"), 1):
            if not (line := line.partition("#")[0].strip()):
                continue
            if not (match := _LINE.fullmatch(line)):
                raise self._sources.malformed(path, f"line {number} is not of the form `deb URL SUITE COMPONENT`")
            kind, options, uri, rest = match.groups("")
            if url := self._add(uri, path):
                options = re.sub(r"(?<=signed-by=)\S+", lambda keys: self._signers(keys[0], ","), options)
                yield " ".join(filter(None, (kind, options and f"[{options}]", url, rest))) + "\n"

    def _stanzas(self, path: str) -> Iterator[str]:
        for text in re.split(r"\n\s*\n", re.sub(r"(?m)^#.*\n?", "", self._sources.text(path))):
            written = [field.partition(":") for field in re.split(r"\n(?=\S)", text.strip()) if field]
            fields = {name.strip().lower(): value.strip(" \t") for name, _, value in written}
            if not fields or fields.get("enabled", "").lower() in ("no", "false", "off", "0", "disable", "without"):
                continue
            if "uris" not in fields or not all(
                colon and re.fullmatch(r"[\w-]+\s*", name) for name, colon, _ in written
            ):
                raise self._sources.malformed(path, "an entry lacks `URIs`, or has a line that is not `Name: value`")
            fields["uris"] = " ".join(filter(None, (self._add(uri, path) for uri in fields["uris"].split())))
            if "signed-by" in fields and "-----BEGIN" not in fields["signed-by"]:
                fields["signed-by"] = self._signers(fields["signed-by"], " ")
            if fields["uris"]:
                yield "".join(f"{name}: {value}\n" for name, value in fields.items() if not name.startswith("x-"))

    def _add(self, uri: str, origin: str) -> str | None:
        """Allow a source, and return it as the guest's apt should have it."""
        if uri.startswith(_LIST_OF_MIRRORS):
            return self._add_list("/" + uri.removeprefix(_LIST_OF_MIRRORS).lstrip("/"))
        if not base.is_remote(uri):
            return None
        mirror = base.parse_mirror(uri, origin)
        return self._builder.add(mirror, next((it for machine, it in self._logins if _names(machine, mirror)), None))

    def _add_list(self, path: str) -> str | None:
        entries = (line.strip().partition("\t") for line in self._sources.text(path).split("\n"))
        lines = [f"{self._add(url, path)}{tab}{rest}\n" for url, tab, rest in entries if base.is_remote(url)]
        if not lines:
            return None
        self._files[copy := f"{_GUEST_ETC}/mirrors/{_flat(path)}"] = "".join(lines)
        return _LIST_OF_MIRRORS + copy

    def _signers(self, written: str, separator: str) -> str:
        """Each is a keyring's path or a key's fingerprint."""
        return separator.join(self._copy_key(word, "keyrings") or word for word in re.findall(r"[^\s,]+", written))

    def _copy_key(self, path: str, folder: str) -> str | None:
        if not (keys := armored(self._sources.data(path))):
            return None
        self._files[copy := f"{_GUEST_ETC}/{folder}/{_flat(path)}.asc"] = keys
        return copy


def _flat(path: str) -> str:
    return re.sub(r"[^\w-]", "_", os.path.normpath(path).lstrip("/"), flags=re.ASCII)


def _names(machine: str, mirror: base.Mirror) -> bool:
    """Whether `[scheme://]host[:port][/path]` is for this mirror."""
    scheme, _, rest = machine.rpartition("://")
    authority, slash, path = rest.partition("/")
    spellings = (str(mirror.endpoint), str(mirror.endpoint).rpartition(":")[0])
    return scheme in ("", mirror.scheme) and authority.lower() in spellings and mirror.folder.startswith(slash + path)
