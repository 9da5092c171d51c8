"""`jupyter sandbox mcp`: the options of the MCP server, and the client configuration that it prints.

Everything that the user gives an MCP client is checked before anything is served.
"""

import importlib
import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from .. import client
from ..api.lifecycle import AgentGrant, InlineSecret
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..mcp import toolsets
from ..policy import values
from ..policy.folders import HostFolders
from ..policy.hosts import format_host, parse_host
from ..policy.rules import parse_entry
from ..policy.secrets import read_scope, read_value
from ..text import printable, wellformed
from .terminal import engine_variables, path_variables, print_json, profile_option, run

_HTTP_OPTIONS = ("host", "port", "allow_host", "key_file", "idle")

T = TypeVar("T")
V = TypeVar("V")

KEY_VARIABLE = "JUPYTER_SANDBOX_MCP_KEY"
MIN_KEY = 16
MAX_KEY = 1024


@click.command()
@profile_option
@click.option(
    "--allow-net", multiple=True, metavar="RULE", help="A host to allow, besides the profile's. May be repeated."
)
@click.option(
    "--secret",
    multiple=True,
    metavar="NAME@HOST[,HOST]",
    help="A key that its sandboxes can send to those hosts but not read. The value comes from your variable NAME.",
)
@click.option("--root", multiple=True, type=click.Path(), help="A folder of yours that it may read and write.")
@click.option("--name", help="The agent's name, for `share` and to find its sandboxes later. Random by default.")
@click.option("--toolset", multiple=True, help=f"More tools: {', '.join(toolsets.toolset_names())}.")
@click.option("--print-config", is_flag=True, help="Print a desktop client's JSON for these options, and exit.")
@click.option("--http", is_flag=True, help="Serve Streamable HTTP instead of standard input and output.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8765, type=click.IntRange(0, 65535), show_default=True, help="With 0, any free port.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Another name that clients reach it by.")
@click.option("--key-file", type=click.Path(), help=f"A file with the bearer key. Or set {KEY_VARIABLE}.")
@click.option(
    "--idle",
    default="30m",
    show_default=True,
    help="Disconnect a client that has had no open request and no job for this long.",
)
@click.pass_context
def mcp(context: click.Context, /, **options: Any) -> None:
    """Serve sandboxes to an AI agent, over the Model Context Protocol.

    The agent gets its own sandboxes and those that you `share`. It cannot widen what these options give it. The options
    after --http apply only with it.
    """
    for name in _HTTP_OPTIONS:
        if not options["http"] and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --http.")
    # Exit at once on Ctrl-C: the thread that reads input would block a clean exit, and the gateway cleans up anyway.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(message)s")
    run(_serve(options))


async def _serve(options: dict[str, Any]) -> None:
    grant = make_grant(options["name"], options["profile"], options["allow_net"], options["root"])
    hosts = secret_hosts(options["secret"])
    toolset_names = [name.strip() for names in options["toolset"] for name in names.split(",")]
    tools = toolsets.tools_for(toolset_names, has_roots=bool(grant.roots))
    _require_mcp_package()
    with await client.connect() as connection:  # this refuses an unknown profile, or invalid settings
        await client.describe_caller(connection, grant.profile, with_secrets=False)
    if options["print_config"]:
        entry = _http_config(options) if options["http"] else _stdio_config(options, grant, hosts)
        print_json({"mcpServers": {"sandbox": entry}})
        return
    grant.secrets = _with_values(hosts)
    if options["http"]:
        await _serve_http(options, grant, tools)
    else:
        from ..mcp.server import serve_stdio

        await serve_stdio(grant, tools)


async def _serve_http(options: dict[str, Any], grant: AgentGrant, tools: dict[str, Any]) -> None:
    from ..mcp import http

    idle = _parse_option("--idle", values.duration(7 * 24 * 3600), options["idle"])
    names = [
        _parse_host_option("--host", options["host"]),
        *(_parse_host_option("--allow-host", name) for name in options["allow_host"]),
    ]
    own_key = given_key(options["key_file"])
    key = own_key or secrets.token_urlsafe(32)
    with http.listen(names[0].strip("[]"), options["port"]) as listener:
        port = listener.getsockname()[1]
        app = http.App(grant, tools, key, idle, names, port)
        if not own_key:
            click.echo(f"The key, which is shown only now: {key}", err=True)
        if not http.is_local(listener):
            click.echo(
                "Other machines can reach this, and HTTP shows the key to the network. Put TLS in front.", err=True
            )
        click.echo(f"Serving {grant.agent} at http://{names[0]}:{port}{http.PATH}", err=True)
        await app.serve(listener)


def _require_mcp_package() -> None:
    try:
        importlib.import_module("mcp.server.subscriptions")
    except ImportError:
        hint = f"Run `{sys.executable} -m pip install 'sandbox-kernel[mcp]'`."
        raise SandboxError("missing_extra", "This command needs version 2 of the `mcp` package.", hint) from None


def _parse_host_option(option: str, text: str) -> str:
    is_bare_ipv6 = text.count(":") > 1 and "[" not in text
    return format_host(_parse_option(option, parse_host, f"[{text}]" if is_bare_ipv6 else text))


def _stdio_config(options: dict[str, Any], grant: AgentGrant, hosts: dict[str, list[str]]) -> dict[str, object]:
    """Return the entry with which a desktop client starts this server with the same options."""
    arguments = ["mcp"]
    if options["name"] is not None:
        arguments += ["--name", options["name"]]
    if options["profile"] != "default":
        arguments += ["--profile", options["profile"]]
    repeated = {
        "--allow-net": options["allow_net"],
        "--secret": options["secret"],
        "--toolset": options["toolset"],
        "--root": grant.roots,
    }
    for flag, flag_values in repeated.items():
        for value in flag_values:
            arguments += [flag, value]
    secret_references = {name: _reference(name) for name in hosts}
    return {
        "command": os.path.abspath(sys.argv[0]),
        "args": arguments,
        "env": path_variables() | engine_variables() | secret_references,
    }


def _http_config(options: dict[str, Any]) -> dict[str, object]:
    """Return the entry with which a client connects to this server over HTTP."""
    from ..mcp.http import PATH

    if not options["port"]:
        raise SandboxError(
            "bad_request", "--print-config needs a fixed port, and port 0 picks any.", "Give --port another number."
        )
    host = _parse_host_option("--host", (*options["allow_host"], options["host"])[0])
    return {
        "type": "http",
        "url": f"http://{host}:{options['port']}{PATH}",
        "headers": {"Authorization": f"Bearer {_reference(KEY_VARIABLE)}"},
    }


def _parse_option(name: str, read: Callable[[V], T], value: V) -> T:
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
        agent=f"agent-{secrets.token_hex(4)}" if name is None else _parse_option("--name", values.name, name),
        profile=profile,
        allow_net=[str(_parse_option("--allow-net", parse_entry, rule)) for rule in allow_net],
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
        hosts_by_name.setdefault(_parse_option("--secret", values.passable_variable, name), []).extend(hosts.split(","))
        _parse_option("--secret", read_scope, {"hosts": hosts_by_name[name]})
    return hosts_by_name


def _with_values(hosts: Mapping[str, list[str]]) -> dict[str, InlineSecret]:
    """Add each secret's value, from the environment variable of its name."""
    for name in hosts:
        if os.environ.get(name, "") in ("", _reference(name)):
            hint = "Set it where this command is started: for a desktop client, under `env` in its configuration."
            raise SandboxError("missing_secret", f"The variable {name}, which --secret names, has no value.", hint)
    return {
        name: InlineSecret(value=_parse_option(f"The value of {name}", read_value, os.environ[name]), hosts=hosts[name])
        for name in hosts
    }


def _reference(variable: str) -> str:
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
