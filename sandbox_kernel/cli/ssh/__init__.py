"""`jupyter sandbox ssh`: the command, and the settings that make OpenSSH use it.

SSH ends on the host, in `server.py`. The guest has no sshd.
"""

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
"""The exit status that ssh uses for its own failures."""
_MAIN = "from sandbox_kernel.cli import main; main()"


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("sandbox", required=False, shell_complete=complete_sandbox)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--print-config", is_flag=True, help=f"Print what ~/.ssh/config needs for `ssh NAME{SUFFIX}` to work.")
def ssh(sandbox: str | None, arguments: tuple[str, ...], print_config: bool) -> None:
    """Connect to a sandbox with OpenSSH.

    On a terminal, or with ARGUMENTS, this starts ssh and passes the arguments on. Otherwise it acts as a ProxyCommand,
    and speaks SSH on its standard input and output.
    """
    if print_config == bool(sandbox):
        raise click.UsageError("Give either a sandbox or --print-config.")
    if arguments[:1] == ("--",):
        arguments = arguments[1:]
    run(_connect(sandbox, arguments), failure=_FAILED)


async def _connect(sandbox: str | None, arguments: tuple[str, ...]) -> None:
    if not importlib.util.find_spec("asyncssh"):
        hint = f"Run `{sys.executable} -m pip install 'sandbox-kernel[ssh]'`."
        raise SandboxError("missing_extra", "This command needs the `asyncssh` package.", hint)
    from . import server

    paths = RuntimePaths.locate()
    key = server.host_key(paths)
    settings = _ssh_settings(str(server.known_hosts(paths)), server.ALIAS)
    if sandbox is None:
        click.echo("\n".join([f"Host *{SUFFIX}", *(f"    {name} {value}" for name, value in settings.items())]))
        return
    with client.Session() as session:
        status = await session.invoke(STATUS, {"sandbox": sandbox.removesuffix(SUFFIX)}, EventPrinter())
        if not (arguments or os.isatty(0) or os.isatty(1)):
            await server.serve(session, status.id, key)
            return
    if not (program := shutil.which("ssh")):
        hint = f"Install OpenSSH's client, or use `jupyter sandbox shell {status.name}`."
        raise SandboxError("no_tool", "There is no `ssh` on PATH.", printable(hint))
    options = (f"-o{name}={value}" for name, value in settings.items())
    os.execv(program, ["ssh", *options, status.id + SUFFIX, *arguments])


def _ssh_settings(known_hosts: str, alias: str) -> dict[str, str]:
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
