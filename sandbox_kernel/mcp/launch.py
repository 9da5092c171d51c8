"""Checking what the user gives an MCP client on the command line, before anything is served."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from .. import client
from ..api.lifecycle import AgentGrant, InlineSecret
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..policy import values
from ..policy.folders import HostFolders
from ..policy.rules import parse_entry
from ..policy.secrets import read_scope, read_value
from ..text import printable, wellformed

T = TypeVar("T")
V = TypeVar("V")

KEY_VARIABLE = "JUPYTER_SANDBOX_MCP_KEY"
MIN_KEY = 16
MAX_KEY = 1024


def option(name: str, read: Callable[[V], T], value: V) -> T:
    """Parse an option's value with `read`. Turn a ValueError into an error that names the option."""
    try:
        return read(value)
    except ValueError as error:
        message = f"{name} is wrong: {str(error).removesuffix('.')}."
        raise SandboxError("bad_request", message, "See `jupyter sandbox mcp --help`.") from None


def make_grant(name: str | None, profile: str, allow_net: Iterable[str], roots: Iterable[str]) -> AgentGrant:
    """Build the MCP client's grant from the options.

    Clients with the same name share their sandboxes and secrets, so the default name is random.
    """
    return AgentGrant(
        agent=f"agent-{secrets.token_hex(4)}" if name is None else option("--name", values.name, name),
        profile=profile,
        allow_net=[str(option("--allow-net", parse_entry, rule)) for rule in allow_net],
        roots=[_check_root(path) for path in roots],
    )


def secret_hosts(options: Iterable[str]) -> dict[str, list[str]]:
    """Parse NAME@HOST,HOST options into hosts by name. A malformed one is never quoted: it may be a value."""
    hosts_by_name: dict[str, list[str]] = {}
    for text in options:
        name, _, hosts = text.partition("@")
        if "=" in text or not (hosts and name.isidentifier()):
            hint = "Write it as NAME@HOST. The value comes from the variable NAME, and is never an argument."
            raise SandboxError("bad_request", "--secret takes a variable's name and its hosts.", hint)
        hosts_by_name.setdefault(option("--secret", values.passable_variable, name), []).extend(hosts.split(","))
        option("--secret", read_scope, {"hosts": hosts_by_name[name]})
    return hosts_by_name


def with_values(hosts: Mapping[str, list[str]]) -> dict[str, InlineSecret]:
    """Add each secret's value, from the environment variable of its name."""
    for name in hosts:
        if os.environ.get(name, "") in ("", reference(name)):
            hint = "Set it where this command is started: for a desktop client, under `env` in its configuration."
            raise SandboxError("missing_secret", f"The variable {name}, which --secret names, has no value.", hint)
    return {
        name: InlineSecret(value=option(f"The value of {name}", read_value, os.environ[name]), hosts=hosts[name])
        for name in hosts
    }


def reference(variable: str) -> str:
    """Return the text that a client's configuration replaces with an environment variable's value."""
    return f"${{{variable}}}"


def given_key(file: str | None) -> str | None:
    """Return the bearer key from `file`, or else from the environment. Return None if neither is given."""
    source = KEY_VARIABLE
    key = os.environ.get(KEY_VARIABLE)
    if file is not None:
        source = printable(file)
        try:
            with open(file, "rb") as opened:
                key = opened.read(MAX_KEY * 2).decode("utf-8-sig", "replace")
        except OSError as error:
            raise SandboxError("bad_request", f"Cannot read {source}: {error.strerror}.", "Check --key-file.") from None
    if key is None:
        return None
    key = key.strip()
    if not (MIN_KEY <= len(key) <= MAX_KEY and all("!" <= character <= "~" for character in key)):
        message = f"The key in {source} must be {MIN_KEY} to {MAX_KEY} ASCII characters, with no space."
        raise SandboxError("bad_request", message, "`openssl rand -hex 32` makes one.")
    return key


async def check_profile(profile: str) -> None:
    """Raise SandboxError if the profile is unknown or the settings are invalid."""
    with await client.connect() as connection:
        await client.describe_caller(connection, profile, with_secrets=False)


def _check_root(path: str) -> str:
    """Return a root's real path. Refuse one that holds settings or state, or the client could choose its policy."""
    real = os.path.realpath(os.path.expanduser(path))
    caller = client.base_caller()
    paths = RuntimePaths.locate()
    private = {
        **dict.fromkeys((*caller.jupyter_folders, caller.jupyter_runtime), "Jupyter's own files"),
        **dict.fromkeys(caller.settings, "the sandbox's settings"),
        **dict.fromkeys(map(str, (paths.state, paths.runtime.parent)), "the sandboxes' state"),
    }
    # A project's own environment is no reason to refuse the project.
    environment = os.path.dirname(os.path.dirname(caller.python)) + "/"
    resolved = {
        os.path.realpath(location): what for location, what in private.items() if not location.startswith(environment)
    }
    problem = HostFolders([os.path.realpath(caller.home)], resolved).unsafe_to_write(real)
    if not (path and os.path.isdir(real) and wellformed(real) == real):
        problem = "is not a folder with a UTF-8 name" if os.path.isdir(real) and path else "is not a folder"
    if problem:
        message = printable(f"'{path}' {problem}, so it cannot be a root.")
        raise SandboxError("bad_folder", message, "Give --root the folder of a project.")
    return real
