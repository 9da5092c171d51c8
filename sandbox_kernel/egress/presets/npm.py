"""@npm."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping

from ...wire.records import CA_BUNDLE, RUN_FOLDER
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext

VARIABLES = ("PATH", "PREFIX", "NPM_*", "npm_config_*", "NODE_AUTH_TOKEN", "NODE_EXTRA_CA_CERTS")
_GUEST_FILE = f"{RUN_FOLDER}/npmrc"
_COPIED = ("strict-ssl", "replace-registry-host", "audit", "fund", "fetch-retries", "fetch-timeout", "ignore-scripts")
_LOGIN_KEYS = ("_authToken", "_auth", "username", "_password")
_USED = re.compile(
    rf"(.*:)?(registry|{'|'.join(_LOGIN_KEYS)})|ca|cafile|prefix|(user|global)config|{'|'.join(_COPIED)}"
)
_VARIABLE = re.compile(r"(?<!\\)\$\{([^${}?]+)(\?)?\}")
_DEFAULT = re.compile(r"""\(\s*['"]registry['"]\s*,\s*\{\s*default:\s*['"](https://[^'"]+)['"]""")
_DEFINITIONS = ("node_modules/@npmcli/config/lib/definitions/definitions.js", "lib/utils/config/definitions.js")

Options = dict[str, tuple[str, str]]
"""Each key's value, and the file or variable that it is from."""


def read(where: PresetContext) -> Preset:
    builder = _builder(where)
    installed = _installed(where)
    options = _options(builder, installed)
    if "registry" not in options and installed and (default := _default_registry(builder.sources, installed)):
        options["registry"] = default, installed
    registries = {
        key: base.parse_mirror(url, origin)
        for key, (url, origin) in options.items()
        if re.fullmatch(r"(@[^:\s]+:)?registry", key) and base.is_remote(url)
    }
    guest = {key: builder.add(mirror) for key, mirror in registries.items()}
    _log_in(builder, options, registries)
    values = {key: value for key, (value, _) in options.items()}
    builder.trust(values.get("cafile", ""))
    builder.trust(where.variables.get("NODE_EXTRA_CA_CERTS", ""))
    if values.get("strict-ssl") == "false":
        builder.skip_verification(["*"])
    if "ca" in options and values["ca"] != "null":
        builder.note(f"npm's `ca` in {options['ca'][1]} is not used. Save it as a file, and name that in `cafile`.")
    guest |= {key: values[key] for key in _COPIED if key in values} | {"cafile": CA_BUNDLE}
    # As the global settings, so that a project's own still come first.
    builder.preset.env["NPM_CONFIG_GLOBALCONFIG"] = _GUEST_FILE
    builder.preset.files[_GUEST_FILE] = "".join(f"{key}={value}\n" for key, value in guest.items())
    return builder.finish(
        "neither npm nor a registry in its settings was found. Install npm, set `registry` in ~/.npmrc"
    )


def mentioned_variables(where: PresetContext) -> list[str]:
    builder = _builder(where)
    _options(builder, _installed(where))
    sources = builder.sources
    return [name for path in list(sources.read) for name, _ in _VARIABLE.findall(sources.text(path))]


def _builder(where: PresetContext) -> PresetBuilder:
    return PresetBuilder(ConfigFiles("npm", where, "Correct them: see `npm config list`."))


def _installed(where: PresetContext) -> str | None:
    """The folder of npm's own package."""
    program = base.find_program("npm", where, [f"{where.prefix}/bin"])
    return program and os.path.dirname(os.path.dirname(program))


def _default_registry(sources: ConfigFiles, installed: str) -> str | None:
    """From npm's source. Debian keeps npm's dependencies beside it."""
    paths = [f"{installed}/{part}" for part in _DEFINITIONS]
    paths.append(f"{os.path.dirname(installed)}/{_DEFINITIONS[0].removeprefix('node_modules/')}")
    found = (_DEFAULT.search(sources.data(path).decode(errors="replace")) for path in paths)
    return next((match[1] for match in found if match), None)


def _options(builder: PresetBuilder, installed: str | None) -> Options:
    """npm's own file, then the global one, the user's and the variables. Each may say where the weaker ones are."""
    where = builder.sources.where
    from_env = {
        key if key.startswith("//") else key[:1].lower() + key[1:].lower().replace("_", "-"): (value, name)
        for name, value in where.variables.items()
        if name.lower().startswith("npm_config_") and value and (key := name[len("npm_config_") :])
    }

    def place(key: str, known: Options, default: str) -> str:
        return where.expand_home(known[key][0] if key in known else default)

    own = _file(builder, f"{installed}/npmrc") if installed else {}
    users = _file(builder, place("userconfig", own | from_env, "~/.npmrc"))
    node = base.find_program("node", where, [f"{where.prefix}/bin"])
    prefix = where.variables.get("PREFIX") or (os.path.dirname(os.path.dirname(node)) if node else "")
    known = own | users | from_env
    shared = _file(builder, place("globalconfig", known, place("prefix", known, prefix) + "/etc/npmrc"))
    return {key: pair for key, pair in (own | shared | users | from_env).items() if pair[0]}


def _file(builder: PresetBuilder, path: str) -> Options:
    variables, options = builder.sources.where.variables, {}
    for key, value in _pairs(builder.sources.text(path)):
        if not _USED.fullmatch(key):
            continue
        needed = [name for name, optional in _VARIABLE.findall(key + value) if not optional and name not in variables]
        if needed:
            builder.unset(path, needed[0])
        else:
            key, value = (_VARIABLE.sub(lambda match: variables.get(match[1], ""), text) for text in (key, value))
            options[key] = value, path
    return options


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    """npm accepts any line, and ignores what is under a [section]."""
    for line in map(str.strip, text.split("\n")):
        if re.fullmatch(r"\[[^\]]*\]", line):
            return
        key, equals, value = line.partition("=")
        if line and not line.startswith((";", "#")):
            yield _unquoted(key).removesuffix("[]"), _unquoted(value) if equals else "true"


def _unquoted(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        with contextlib.suppress(ValueError):
            return str(json.loads(text))
        return text[1:-1]
    return re.sub(r"\\([;#\\])", r"\1", re.split(r"(?<!\\)[;#]", text)[0]).strip()


def _log_in(builder: PresetBuilder, options: Options, registries: Mapping[str, base.Mirror]) -> None:
    """A login is written under `//host/path/:`. One with no such start is for the main registry."""
    starts = dict.fromkeys(key.rpartition(":")[0] for key in options if key.rpartition(":")[2] in _LOGIN_KEYS)
    for start in sorted(starts, key=len, reverse=True):
        authority, _, path = start.removeprefix("//").partition("/")
        for key, mirror in registries.items():
            spellings = (str(mirror.endpoint), mirror.authority.lower().removesuffix(":443"))
            if not start and key == "registry" and (login := _login(builder, options, "")):
                builder.log_in(mirror, login)
            elif authority.lower() in spellings and (login := _login(builder, options, f"{start}:")):
                builder.log_in(mirror, login, f"/{path}".rstrip("/") + "/")


def _login(builder: PresetBuilder, options: Options, start: str) -> base.Login | None:
    def decoded(key: str) -> str:
        value, origin = options[start + key]
        try:
            return base64.b64decode(value + "==").decode(errors="surrogateescape")
        except ValueError:
            raise builder.sources.malformed(origin, f"{key} is not in base64") from None

    if start + "_authToken" in options:
        token = options[start + "_authToken"][0]
        return base.Login(f"Bearer {token}", token)
    if start + "_auth" in options:
        user, _, password = decoded("_auth").partition(":")
        return base.basic_login(user, password)
    if start + "username" in options and start + "_password" in options:
        return base.basic_login(options[start + "username"][0], decoded("_password"))
    return None
