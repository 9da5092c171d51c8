"""The @npm preset: npm's registries and their logins."""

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
"""Each key's value, and the file or environment variable that it is from."""


def read(context: PresetContext) -> Preset:
    builder = _builder(context)
    npm_folder = _npm_folder(context)
    options = _read_options(builder, npm_folder)
    if "registry" not in options and npm_folder and (default := _default_registry(builder.config, npm_folder)):
        options["registry"] = default, npm_folder
    registries = {
        key: base.parse_mirror(url, origin)
        for key, (url, origin) in options.items()
        if re.fullmatch(r"(@[^:\s]+:)?registry", key) and base.is_remote(url)
    }
    guest = {key: builder.add_mirror(mirror) for key, mirror in registries.items()}
    _add_logins(builder, options, registries)
    values = {key: value for key, (value, _) in options.items()}
    builder.trust(values.get("cafile", ""))
    builder.trust(context.variables.get("NODE_EXTRA_CA_CERTS", ""))
    if values.get("strict-ssl") == "false":
        builder.skip_verification(["*"])
    if "ca" in options and values["ca"] != "null":
        builder.note(f"npm's `ca` in {options['ca'][1]} is not used. Save it as a file, and name that in `cafile`.")
    guest |= {key: values[key] for key in _COPIED if key in values} | {"cafile": CA_BUNDLE}
    # Given as the global settings, so that a project's own still override them.
    builder.preset.env["NPM_CONFIG_GLOBALCONFIG"] = _GUEST_FILE
    builder.preset.files[_GUEST_FILE] = "".join(f"{key}={value}\n" for key, value in guest.items())
    return builder.finish(
        "neither npm nor a registry in its settings was found. Install npm, set `registry` in ~/.npmrc"
    )


def mentioned_variables(context: PresetContext) -> list[str]:
    builder = _builder(context)
    _read_options(builder, _npm_folder(context))
    config = builder.config
    return [name for path in list(config.paths_read) for name, _ in _VARIABLE.findall(config.read_text(path))]


def _builder(context: PresetContext) -> PresetBuilder:
    return PresetBuilder(ConfigFiles("npm", context, "Correct them: see `npm config list`."))


def _npm_folder(context: PresetContext) -> str | None:
    """Return the folder of npm's own package, or None if npm is not installed."""
    program = base.find_program("npm", context, [f"{context.prefix}/bin"])
    return program and os.path.dirname(os.path.dirname(program))


def _default_registry(config: ConfigFiles, npm_folder: str) -> str | None:
    """Find the default registry in npm's source. Debian keeps npm's dependencies beside it, not inside it."""
    paths = [f"{npm_folder}/{part}" for part in _DEFINITIONS]
    paths.append(f"{os.path.dirname(npm_folder)}/{_DEFINITIONS[0].removeprefix('node_modules/')}")
    found = (_DEFAULT.search(config.read_bytes(path).decode(errors="replace")) for path in paths)
    return next((match[1] for match in found if match), None)


def _read_options(builder: PresetBuilder, npm_folder: str | None) -> Options:
    """Merge npm's own file, the global one, the user's and the env, in rising precedence.

    Each may say where the files of lower precedence are.
    """
    context = builder.config.context
    from_env: Options = {}
    for name, value in context.variables.items():
        key = name[len("npm_config_") :]
        if name.lower().startswith("npm_config_") and key and value:
            if not key.startswith("//"):
                key = key[:1].lower() + key[1:].lower().replace("_", "-")
            from_env[key] = value, name

    def path_in(key: str, known: Options, default: str) -> str:
        return context.expand_home(known[key][0] if key in known else default)

    own = _read_file(builder, f"{npm_folder}/npmrc") if npm_folder else {}
    users = _read_file(builder, path_in("userconfig", own | from_env, "~/.npmrc"))
    node = base.find_program("node", context, [f"{context.prefix}/bin"])
    prefix = context.variables.get("PREFIX") or (os.path.dirname(os.path.dirname(node)) if node else "")
    known = own | users | from_env
    shared = _read_file(builder, path_in("globalconfig", known, path_in("prefix", known, prefix) + "/etc/npmrc"))
    return {key: pair for key, pair in (own | shared | users | from_env).items() if pair[0]}


def _read_file(builder: PresetBuilder, path: str) -> Options:
    variables = builder.config.context.variables
    options: Options = {}
    for key, value in _pairs(builder.config.read_text(path)):
        if not _USED.fullmatch(key):
            continue
        needed = [name for name, optional in _VARIABLE.findall(key + value) if not optional and name not in variables]
        if needed:
            builder.note_unset_variable(path, needed[0])
        else:
            key, value = (_VARIABLE.sub(lambda match: variables.get(match[1], ""), text) for text in (key, value))
            options[key] = value, path
    return options


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    """Yield the keys and values in an npmrc. npm accepts any line, and ignores everything under a [section]."""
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


def _add_logins(builder: PresetBuilder, options: Options, registries: Mapping[str, base.Mirror]) -> None:
    """Add each registry's login. Its keys start with `//host/path/:`, or have no prefix for the main registry."""
    prefixes = dict.fromkeys(key.rpartition(":")[0] for key in options if key.rpartition(":")[2] in _LOGIN_KEYS)
    for prefix in sorted(prefixes, key=len, reverse=True):
        authority, _, path = prefix.removeprefix("//").partition("/")
        for key, mirror in registries.items():
            spellings = (str(mirror.endpoint), mirror.authority.lower().removesuffix(":443"))
            if not prefix and key == "registry" and (login := _login(builder, options, "")):
                builder.add_login(mirror, login)
            elif authority.lower() in spellings and (login := _login(builder, options, f"{prefix}:")):
                builder.add_login(mirror, login, f"/{path}".rstrip("/") + "/")


def _login(builder: PresetBuilder, options: Options, prefix: str) -> base.Login | None:
    def decoded(key: str) -> str:
        value, origin = options[prefix + key]
        try:
            return base64.b64decode(value + "==").decode(errors="surrogateescape")
        except ValueError:
            raise builder.config.malformed(origin, f"{key} is not in base64") from None

    if prefix + "_authToken" in options:
        token = options[prefix + "_authToken"][0]
        return base.Login(f"Bearer {token}", token)
    if prefix + "_auth" in options:
        user, _, password = decoded("_auth").partition(":")
        return base.basic_login(user, password)
    if prefix + "username" in options and prefix + "_password" in options:
        return base.basic_login(options[prefix + "username"][0], decoded("_password"))
    return None
