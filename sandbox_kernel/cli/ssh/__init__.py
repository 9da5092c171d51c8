"""The command, and the settings that make OpenSSH use it."""

import importlib.util
import os
import shlex
import shutil
import sys

import click

from ... import client
from ...api.lifecycle import STATUS
from ...api.paths import RuntimePaths
from ...errors import SandboxError
from ...text import printable
from .. import terminal
from ..terminal import EventPrinter, complete_sandbox, run

SUFFIX = ".sandbox"
_FAILED = 255
"""As ssh's own failures."""
_MAIN = "from sandbox_kernel.cli import main; main()"


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("sandbox", required=False, shell_complete=complete_sandbox)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--print-config", is_flag=True, help=f"Print what ~/.ssh/config needs for `ssh NAME{SUFFIX}` to work.")
def ssh(sandbox: str | None, arguments: tuple[str, ...], print_config: bool) -> None:
    """Reach SANDBOX with OpenSSH.

    On a terminal, or with ARGUMENTS, this starts ssh and passes them on. Otherwise it is a ProxyCommand, which
    speaks SSH on its standard input and output.
    """
    if print_config == bool(sandbox):
        raise click.UsageError("Give either a sandbox or --print-config.")
    run(_work(sandbox, arguments[arguments[:1] == ("--",) :]), failure=_FAILED)


async def _work(sandbox: str | None, arguments: tuple[str, ...]) -> None:
    if not importlib.util.find_spec("asyncssh"):
        hint = f"Run `{sys.executable} -m pip install 'sandbox-kernel[ssh]'`."
        raise SandboxError("missing_extra", "This command needs the `asyncssh` package.", hint)
    from . import server

    places = RuntimePaths.locate()
    key = server.host_key(places)
    settings = _settings(str(server.known_hosts(places)), server.ALIAS)
    if sandbox is None:
        click.echo("\n".join([f"Host *{SUFFIX}", *(f"    {name} {value}" for name, value in settings.items())]))
        return
    with client.Session() as session:
        found = await session.invoke(STATUS, {"sandbox": sandbox.removesuffix(SUFFIX)}, EventPrinter())
        if not (arguments or os.isatty(0) or os.isatty(1)):
            await server.serve(session, found.id, key)
            return
    if not (program := shutil.which("ssh")):
        hint = f"Install OpenSSH's client, or use `jupyter sandbox shell {found.name}`."
        raise SandboxError("no_tool", "There is no `ssh` on PATH.", printable(hint))
    options = (f"-o{name}={value}" for name, value in settings.items())
    os.execv(program, ["ssh", *options, found.id + SUFFIX, *arguments])


def _settings(known_hosts: str, alias: str) -> dict[str, str]:
    folders = [f"{name}={value}" for name, value in terminal.path_variables().items()]
    # With -P, nothing is imported from the current folder, which a guest may have written.
    command = shlex.join(["env", *folders, sys.executable, "-P", "-c", _MAIN, "ssh", "--"])
    escaped = known_hosts.replace("\\", "\\\\").replace('"', '\\"')
    return {
        "ProxyCommand": f"{command.replace('%', '%%')} '%n'",
        "HostKeyAlias": alias,
        "UserKnownHostsFile": f'"{escaped.replace("%", "%%")}"',
        "StrictHostKeyChecking": "yes",
        "ForwardAgent": "no",
        "ForwardX11": "no",
    }
