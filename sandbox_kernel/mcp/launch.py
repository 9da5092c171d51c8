"""What the user gives an agent at launch, checked before anything is served."""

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
    try:
        return read(value)
    except ValueError as error:
        message = f"{name} is wrong: {str(error).removesuffix('.')}."
        raise SandboxError("bad_request", message, "See `jupyter sandbox mcp --help`.") from None


def make_grant(name: str | None, profile: str, allow_net: Iterable[str], roots: Iterable[str]) -> AgentGrant:
    """Agents of one name share their sandboxes, secrets and all, so no two launches get the same by default."""
    return AgentGrant(
        agent=f"agent-{secrets.token_hex(4)}" if name is None else option("--name", values.name, name),
        profile=profile,
        allow_net=[str(option("--allow-net", parse_entry, rule)) for rule in allow_net],
        roots=[_root(path) for path in roots],
    )


def secret_hosts(written: Iterable[str]) -> dict[str, list[str]]:
    """From NAME@HOST,HOST. What does not have that form is never quoted, since it may be a value."""
    found: dict[str, list[str]] = {}
    for text in written:
        name, _, hosts = text.partition("@")
        if "=" in text or not (hosts and name.isidentifier()):
            hint = "Write it as NAME@HOST. The value comes from the variable NAME, and is never an argument."
            raise SandboxError("bad_request", "--secret takes a variable's name and its hosts.", hint)
        found.setdefault(option("--secret", values.passable_variable, name), []).extend(hosts.split(","))
        option("--secret", read_scope, {"hosts": found[name]})
    return found


def with_values(hosts: Mapping[str, list[str]]) -> dict[str, InlineSecret]:
    for name in hosts:
        if os.environ.get(name, "") in ("", reference(name)):
            hint = "Set it where this command is started: for a desktop client, under `env` in its configuration."
            raise SandboxError("missing_secret", f"The variable {name}, which --secret names, has no value.", hint)
    return {
        name: InlineSecret(value=option(f"The value of {name}", read_value, os.environ[name]), hosts=hosts[name])
        for name in hosts
    }


def reference(variable: str) -> str:
    """As clients' configurations write a variable that they fill in."""
    return f"${{{variable}}}"


def given_key(file: str | None) -> str | None:
    """From the file, or else from the variable."""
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
    with await client.connect() as connection:
        await client.describe_caller(connection, profile, with_secrets=False)


def _root(path: str) -> str:
    """An agent that could write the settings would choose its own profile."""
    real = os.path.realpath(os.path.expanduser(path))
    caller = client.base_caller()
    places = RuntimePaths.locate()
    private = {
        **dict.fromkeys((*caller.jupyter_folders, caller.jupyter_runtime), "Jupyter's own files"),
        **dict.fromkeys(caller.settings, "the sandbox's settings"),
        **dict.fromkeys(map(str, (places.state, places.runtime.parent)), "the sandboxes' state"),
    }
    # A project's own environment is no reason to refuse the project.
    environment = os.path.dirname(os.path.dirname(caller.python)) + "/"
    resolved = {os.path.realpath(at): what for at, what in private.items() if not at.startswith(environment)}
    why = HostFolders([os.path.realpath(caller.home)], resolved).unsafe_to_write(real)
    if not (path and os.path.isdir(real) and wellformed(real) == real):
        why = "is not a folder with a UTF-8 name" if os.path.isdir(real) and path else "is not a folder"
    if why:
        message = printable(f"'{path}' {why}, so it cannot be a root.")
        raise SandboxError("bad_folder", message, "Give --root the folder of a project.")
    return real
