"""The @apt preset: the sources, signing keys and logins of Debian's package manager."""

import base64
import os
import re
from collections.abc import Iterator

from ...policy.folders import LAYER
from ...wire.records import CA_BUNDLE, RUN_FOLDER
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext, list_folder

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
_SOURCE_LINE = re.compile(r"(deb|deb-src)\s+(?:\[([^\]]*)\]\s*)?(cdrom:\[.*\]\S*|\S+:\S+)\s+(\S.*)")
_LIST_OF_MIRRORS = "mirror+file:"
_CONF_TOKEN = re.compile(r'"[^"\n]*"|//[^\n]*|#[^\n]*|/\*.*?\*/|[{};]|[^\s"{};]+|"', re.DOTALL)
_DEFAULT_PATHS = {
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

_BEGIN = "-----BEGIN PGP PUBLIC KEY BLOCK-----"
_END = "-----END PGP PUBLIC KEY BLOCK-----"
_PUBLIC_KEY_PACKET = (b"\x98", b"\x99", b"\x9a", b"\xc6")


def _armored_keys(keyring: bytes) -> str:
    """Return a keyring's public keys as ASCII armor, or "" if the file holds none."""
    if keyring.startswith(_PUBLIC_KEY_PACKET):
        return f"{_BEGIN}\n\n{base64.encodebytes(keyring).decode()}{_END}\n"
    blocks = re.findall(f"{_BEGIN}.*?{_END}", keyring.decode(errors="replace"), re.DOTALL)
    return "".join(f"{block}\n" for block in blocks)


class _AptConf:
    """The options in apt.conf and its parts."""

    def __init__(self, config: ConfigFiles) -> None:
        self.options = dict(_DEFAULT_PATHS)
        """The values, by the options' full names in lower case."""
        self._parse(config, config.context.variables.get("APT_CONFIG", ""))
        for path in list_folder(self.path_of("parts")):
            if re.fullmatch(r"[\w-]+|[\w.-]+\.conf", os.path.basename(path)):
                self._parse(config, path)
        self._parse(config, self.path_of("main"))

    def path_of(self, name: str) -> str:
        return os.path.join(self.options["dir"], self.options["dir::etc"], self.options[f"dir::etc::{name}"])

    def _parse(self, config: ConfigFiles, path: str) -> None:
        scopes: list[str] = []
        words: list[str] = []
        for word in _CONF_TOKEN.findall(config.read_text(path)):
            if word == '"':
                raise config.malformed(path, "a quote is not closed")
            if word == "{":
                scopes.append(words[0] if words else "")
            elif word in (";", "}"):
                if len(words) == 2:
                    self.options["::".join((*scopes, words[0])).lower()] = words[1]
                if word == "}":
                    scopes = scopes[:-1]
            else:
                if not word.startswith(("//", "#", "/*")):
                    words.append(word.strip('"'))
                continue
            words = []
        if words:
            raise config.malformed(path, "the last line lacks its ;")


def read(context: PresetContext) -> Preset:
    config = ConfigFiles("apt", context, "Correct them: `apt-cache policy` shows the fault.")
    return _AptReader(PresetBuilder(config)).read()


class _AptReader:
    def __init__(self, builder: PresetBuilder) -> None:
        self._builder = builder
        self._config = builder.config
        self._files = builder.preset.files
        self._conf = _AptConf(builder.config)
        login_files = [self._conf.path_of("netrc"), *list_folder(self._conf.path_of("netrcparts"), ".conf")]
        self._logins = [entry for path in login_files for entry in base.parse_netrc(self._config.read_text(path))]

    def read(self) -> Preset:
        conf = self._conf
        paths = [conf.path_of("sourcelist"), *list_folder(conf.path_of("sourceparts"), ".list", ".sources")]
        lines = [line for path in paths if not path.endswith(".sources") for line in self._add_list_file(path)]
        stanzas = [stanza for path in paths if path.endswith(".sources") for stanza in self._add_sources_file(path)]
        self._files[f"{_GUEST_ETC}/sources.list"] = "".join(lines)
        self._files[f"{_GUEST_ETC}/sources.list.d/host.sources"] = "\n".join(stanzas)
        for path in (conf.path_of("trusted"), *list_folder(conf.path_of("trustedparts"), ".gpg", ".asc")):
            self._copy_key(path, "trusted.gpg.d")
        for key, value in conf.options.items():
            if re.fullmatch(r"acquire::https?(::.+)?::cainfo", key):
                self._builder.trust(value)
        self._files |= {f"{folder}/.keep": "" for folder in _GUEST_FOLDERS}
        self._files[f"{_GUEST_ETC}/sandbox.conf"] = _GUEST_SETTINGS
        self._builder.preset.env["APT_CONFIG"] = f"{_GUEST_ETC}/sandbox.conf"
        return self._builder.finish(f"apt has no http or https source on this machine. List one in {paths[0]}")

    def _add_list_file(self, path: str) -> Iterator[str]:
        """Allow each source in a file of the one-line format, and yield its line for the guest."""
        for number, line in enumerate(self._config.read_text(path).split("\n"), 1):
            line = line.partition("#")[0].strip()
            if not line:
                continue
            if not (match := _SOURCE_LINE.fullmatch(line)):
                raise self._config.malformed(path, f"line {number} is not of the form `deb URL SUITE COMPONENT`")
            kind, options, uri, rest = match.groups("")
            if url := self._add_source(uri, path):
                options = re.sub(r"(?<=signed-by=)\S+", lambda keys: self._copy_signers(keys[0], ","), options)
                yield " ".join(filter(None, (kind, options and f"[{options}]", url, rest))) + "\n"

    def _add_sources_file(self, path: str) -> Iterator[str]:
        """Allow each source in a file of the deb822 format, and yield its stanza for the guest."""
        for text in re.split(r"\n\s*\n", re.sub(r"(?m)^#.*\n?", "", self._config.read_text(path))):
            written = [field.partition(":") for field in re.split(r"\n(?=\S)", text.strip()) if field]
            fields = {name.strip().lower(): value.strip(" \t") for name, _, value in written}
            if not fields or fields.get("enabled", "").lower() in ("no", "false", "off", "0", "disable", "without"):
                continue
            is_well_formed = all(colon and re.fullmatch(r"[\w-]+\s*", name) for name, colon, _ in written)
            if "uris" not in fields or not is_well_formed:
                raise self._config.malformed(path, "an entry lacks `URIs`, or has a line that is not `Name: value`")
            fields["uris"] = " ".join(filter(None, (self._add_source(uri, path) for uri in fields["uris"].split())))
            if "signed-by" in fields and "-----BEGIN" not in fields["signed-by"]:
                fields["signed-by"] = self._copy_signers(fields["signed-by"], " ")
            if fields["uris"]:
                yield "".join(f"{name}: {value}\n" for name, value in fields.items() if not name.startswith("x-"))

    def _add_source(self, uri: str, origin: str) -> str | None:
        """Allow a source, and return its URI for the guest. Return None if the guest cannot reach it."""
        if uri.startswith(_LIST_OF_MIRRORS):
            return self._add_mirror_list("/" + uri.removeprefix(_LIST_OF_MIRRORS).lstrip("/"))
        if not base.is_remote(uri):
            return None
        mirror = base.parse_mirror(uri, origin)
        login = next((login for machine, login in self._logins if _machine_matches(machine, mirror)), None)
        return self._builder.add_mirror(mirror, login)

    def _add_mirror_list(self, path: str) -> str | None:
        entries = (line.strip().partition("\t") for line in self._config.read_text(path).split("\n"))
        lines = [f"{self._add_source(url, path)}{tab}{rest}\n" for url, tab, rest in entries if base.is_remote(url)]
        if not lines:
            return None
        copy = f"{_GUEST_ETC}/mirrors/{_flat_name(path)}"
        self._files[copy] = "".join(lines)
        return _LIST_OF_MIRRORS + copy

    def _copy_signers(self, written: str, separator: str) -> str:
        """Copy the keyrings that a `signed-by` value names, and return it for the guest. Fingerprints are kept."""
        return separator.join(self._copy_key(word, "keyrings") or word for word in re.findall(r"[^\s,]+", written))

    def _copy_key(self, path: str, folder: str) -> str | None:
        if not (keys := _armored_keys(self._config.read_bytes(path))):
            return None
        copy = f"{_GUEST_ETC}/{folder}/{_flat_name(path)}.asc"
        self._files[copy] = keys
        return copy


def _flat_name(path: str) -> str:
    return re.sub(r"[^\w-]", "_", os.path.normpath(path).lstrip("/"), flags=re.ASCII)


def _machine_matches(machine: str, mirror: base.Mirror) -> bool:
    """Return whether a `machine` in auth.conf, of the form `[scheme://]host[:port][/path]`, is for this mirror."""
    scheme, _, rest = machine.rpartition("://")
    authority, slash, path = rest.partition("/")
    spellings = (str(mirror.endpoint), str(mirror.endpoint).rpartition(":")[0])
    return scheme in ("", mirror.scheme) and authority.lower() in spellings and mirror.folder.startswith(slash + path)
