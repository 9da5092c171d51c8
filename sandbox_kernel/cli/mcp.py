"""`jupyter sandbox mcp`: the options of the MCP server, and the client configuration that it prints."""

import importlib
import logging
import os
import secrets
import signal
import sys
from typing import Any

import click
from click.core import ParameterSource

from ..api.lifecycle import AgentGrant
from ..errors import SandboxError
from ..mcp import launch, toolsets
from ..policy import values
from ..policy.hosts import format_host, parse_host
from .terminal import engine_variables, path_variables, print_json, profile_option, run

_HTTP_OPTIONS = ("host", "port", "allow_host", "key_file", "idle")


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
@click.option("--key-file", type=click.Path(), help=f"A file with the bearer key. Or set {launch.KEY_VARIABLE}.")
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
    grant = launch.make_grant(options["name"], options["profile"], options["allow_net"], options["root"])
    hosts = launch.secret_hosts(options["secret"])
    toolset_names = [name.strip() for names in options["toolset"] for name in names.split(",")]
    tools = toolsets.tools_for(toolset_names, has_roots=bool(grant.roots))
    _require_mcp_package()
    await launch.check_profile(grant.profile)
    if options["print_config"]:
        entry = _http_config(options) if options["http"] else _stdio_config(options, grant, hosts)
        print_json({"mcpServers": {"sandbox": entry}})
        return
    grant.secrets = launch.with_values(hosts)
    if options["http"]:
        await _serve_http(options, grant, tools)
    else:
        from ..mcp.server import serve_stdio

        await serve_stdio(grant, tools)


async def _serve_http(options: dict[str, Any], grant: AgentGrant, tools: dict[str, Any]) -> None:
    from ..mcp import http

    idle = launch.option("--idle", values.duration(7 * 24 * 3600), options["idle"])
    names = [
        _parse_host_option("--host", options["host"]),
        *(_parse_host_option("--allow-host", name) for name in options["allow_host"]),
    ]
    given_key = launch.given_key(options["key_file"])
    key = given_key or secrets.token_urlsafe(32)
    with http.listen(names[0].strip("[]"), options["port"]) as listener:
        port = listener.getsockname()[1]
        app = http.App(grant, tools, key, idle, names, port)
        if not given_key:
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
    return format_host(launch.option(option, parse_host, f"[{text}]" if is_bare_ipv6 else text))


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
    secret_references = {name: launch.reference(name) for name in hosts}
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
        "headers": {"Authorization": f"Bearer {launch.reference(launch.KEY_VARIABLE)}"},
    }


COMMANDS = (mcp,)
