"""`jupyter sandbox mcp`."""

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
from . import terminal
from .terminal import print_json, profile_option, run

_FOR_HTTP = ("host", "port", "allow_host", "key_file", "idle")


@click.command()
@profile_option
@click.option("--allow-net", multiple=True, metavar="RULE", help="Besides the profile's. May be repeated.")
@click.option(
    "--secret",
    multiple=True,
    metavar="NAME@HOST[,HOST]",
    help="A key that its sandboxes can use there, but not read. The value is that of your variable NAME.",
)
@click.option("--root", multiple=True, type=click.Path(), help="A folder of yours that it may read and write.")
@click.option("--name", help="For `share`, and to find its sandboxes again later. A new one each time by default.")
@click.option("--toolset", multiple=True, help=f"More tools: {', '.join(toolsets.toolset_names())}.")
@click.option("--print-config", is_flag=True, help="Print a desktop client's JSON for these options, and exit.")
@click.option("--http", is_flag=True, help="Serve Streamable HTTP, and not standard input and output.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8765, type=click.IntRange(0, 65535), show_default=True, help="0 picks a free one.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Another name that clients reach it by.")
@click.option("--key-file", type=click.Path(), help=f"Holds the bearer key. Or set {launch.KEY_VARIABLE}.")
@click.option("--idle", default="30m", show_default=True, help="A client with no open request for this long has gone.")
@click.pass_context
def mcp(context: click.Context, /, **options: Any) -> None:
    """Serve sandboxes to an AI agent, over the Model Context Protocol.

    The agent gets its own sandboxes and those that you `share`. It cannot widen what these options give it.
    """
    for name in () if options["http"] else _FOR_HTTP:
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --http.")
    # However this process ends, the gateway removes what was tied to it. A thread that reads input would hold it up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(message)s")
    run(_serve(options))


async def _serve(options: dict[str, Any]) -> None:
    terms = launch.terms(options["name"], options["profile"], options["allow_net"], options["root"])
    hosts = launch.secret_hosts(options["secret"])
    chosen = [name.strip() for names in options["toolset"] for name in names.split(",")]
    tools = toolsets.tools_for(chosen, has_roots=bool(terms.roots))
    _need_the_extra()
    await launch.check_profile(terms.profile)
    if options["print_config"]:
        print_json({"mcpServers": {"sandbox": _remote(options) if options["http"] else _local(options, terms, hosts)}})
        return
    terms.secrets = launch.with_values(hosts)
    if options["http"]:
        await _serve_http(options, terms, tools)
    else:
        from ..mcp.server import serve_stdio

        await serve_stdio(terms, tools)


async def _serve_http(options: dict[str, Any], terms: AgentGrant, tools: dict[str, Any]) -> None:
    from ..mcp import http

    idle = launch.option("--idle", values.duration(7 * 24 * 3600), options["idle"])
    names = [_host("--host", options["host"]), *(_host("--allow-host", name) for name in options["allow_host"])]
    given = launch.given_key(options["key_file"])
    key = given or secrets.token_urlsafe(32)
    with http.listen(names[0].strip("[]"), options["port"]) as listener:
        port = listener.getsockname()[1]
        app = http.App(terms, tools, key, idle, names, port)
        if not given:
            click.echo(f"The key, which is shown only now: {key}", err=True)
        if not http.is_local(listener):
            click.echo(
                "Other machines can reach this, and HTTP shows the key to the network. Put TLS in front.", err=True
            )
        click.echo(f"Serving {terms.agent} at http://{names[0]}:{port}{http.PATH}", err=True)
        await app.serve(listener)


def _need_the_extra() -> None:
    try:
        importlib.import_module("mcp.server.subscriptions")
    except ImportError:
        hint = f"Run `{sys.executable} -m pip install 'sandbox-kernel[mcp]'`."
        raise SandboxError("missing_extra", "This command needs version 2 of the `mcp` package.", hint) from None


def _host(option: str, text: str) -> str:
    return format_host(
        launch.option(option, parse_host, f"[{text}]" if text.count(":") > 1 and "[" not in text else text)
    )


def _local(options: dict[str, Any], terms: AgentGrant, hosts: dict[str, list[str]]) -> dict[str, object]:
    given = {key: options[key] for key in ("allow_net", "secret", "toolset")} | {"root": terms.roots}
    unsaid = {"name": None, "profile": "default"}
    given = {key: [options[key]] for key, value in unsaid.items() if options[key] != value} | given
    return {
        "command": os.path.abspath(sys.argv[0]),
        "args": [
            "mcp",
            *(word for key in given for value in given[key] for word in (f"--{key.replace('_', '-')}", value)),
        ],
        "env": terminal.path_variables()
        | terminal.engine_variables()
        | {name: launch.reference(name) for name in hosts},
    }


def _remote(options: dict[str, Any]) -> dict[str, object]:
    from ..mcp.http import PATH

    if not options["port"]:
        raise SandboxError("bad_request", "A client cannot be told of port 0.", "Give --port a number.")
    host = _host("--host", (*options["allow_host"], options["host"])[0])
    return {
        "type": "http",
        "url": f"http://{host}:{options['port']}{PATH}",
        "headers": {"Authorization": f"Bearer {launch.reference(launch.KEY_VARIABLE)}"},
    }


COMMANDS = (mcp,)
