"""The commands that check and repair the installation: `doctor`, `gateway`, `trust-link`, `metrics`, `completion`."""

import asyncio
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

import click

from .. import client
from ..api.lifecycle import DOCTOR, Bypass, Diagnose, Diagnosis, DoctorCheck
from ..api.paths import RuntimePaths
from ..client.gateway_log import LogLine, LogReader
from ..errors import SandboxError, no_sandbox
from ..policy.regions import ENGINES
from ..text import printable, quoted, wellformed
from .kernelspecs import check_entries, check_installed
from .terminal import EventPrinter, complete_sandbox, json_option, print_json, profile_option, run

COMPLETE_VARIABLE = "_JUPYTER_SANDBOX_COMPLETE"
_MAY_FAIL = ["apt-get", "update"]
"""This command fails if any one package source is broken, and the install may still work."""

_CHECK_BY_REASON = {"bad_settings": "settings", "unknown_profile": "settings", "missing_secret": "secret"}
"""The check that `doctor` shows as failed, for each error that is not the gateway's fault."""

_POLL_SECONDS = 0.2
_MAX_LINE = 20_000


def repair_stores() -> bool:
    """Repair the state folder's databases. Return True if any needed it.

    A repair deletes nothing, so the user is not asked first.
    """
    from ..store.repair import repair_all

    reports = repair_all(RuntimePaths.locate())
    for report in reports:
        _tell_user(f"{report}\n")
    return bool(reports)


def offer_fixes(commands: Sequence[list[str]], assume_yes: bool) -> bool:
    """Show the commands that would fix the installation, and run them if the user agrees.

    Return True if any was run. Everything goes to standard error, so that standard output holds only the diagnosis.
    """
    if not commands:
        _tell_user("There is nothing here that --fix can do.")
        return False
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    _tell_user("\nThese commands should fix that:\n")
    for command in commands:
        _tell_user(f"    {shlex.join([*sudo, *command])}")
    _tell_user("")
    if sudo and not shutil.which("sudo"):
        _tell_user("Nothing was changed: there is no sudo here. Ask an administrator to run them.")
        return False
    if not (assume_yes or sys.stdin.isatty()):
        _tell_user("Nothing was changed: there is no terminal to ask on. Add --yes to run them.")
        return False
    if not (assume_yes or click.confirm("Run them?", err=True)):
        _tell_user("Nothing was changed.")
        return False
    for command in commands:
        _tell_user(f"+ {shlex.join([*sudo, *command])}")
        try:
            status = subprocess.run([*sudo, *command], stdout=sys.stderr, cwd="/").returncode
            failure = f"it exited with status {status}" if status else None
        except OSError as error:
            failure = error.strerror
        if failure and command != _MAY_FAIL:
            _tell_user(f"{command[0]} failed ({failure}), so nothing after it was run.")
            break
    return True


def _tell_user(text: str) -> None:
    click.echo(printable(text, keep="\n"), err=True)


@click.command()
@profile_option
@click.option("--bypasses", "always", is_flag=True, help="List the ways around a policy even where none is set.")
@click.option("--fix", is_flag=True, help="Repair damaged databases, and offer to install what bubblewrap needs.")
@click.option("--yes", is_flag=True, help="With --fix, run the commands without asking.")
@json_option
def doctor(profile: str, always: bool, fix: bool, yes: bool, as_json: bool) -> None:
    """Check the installation, and say what to fix.

    This starts a box on each engine. It exits with 1 if a kernel with the profile would not start.

    Under a JupyterHub or an administrator's ceiling, it also warns of each way around the policy that your running
    servers leave open.
    """
    if yes and not fix:
        raise click.UsageError("--yes goes with --fix.")
    is_repaired = fix and repair_stores()
    diagnosis = _diagnose(profile, always)
    if not as_json:
        _show(diagnosis, profile)
    commands = [command for check in diagnosis.checks for command in check.fix]
    if fix and (commands or not (is_repaired or diagnosis.ok)) and offer_fixes(commands, yes):
        diagnosis = _diagnose(profile, always)
        if not as_json:
            click.echo()
            _show(diagnosis, profile)
    if as_json:
        print_json(diagnosis)
    sys.exit(0 if diagnosis.ok else 1)


def _diagnose(profile: str, always: bool) -> Diagnosis:
    """Collect the gateway's checks, the kernelspecs' checks and the ways around the policy."""
    from ..doctor import find_bypasses
    from ..store.repair import check_all

    async def ask_gateway() -> Diagnosis:
        try:
            with await client.connect() as connection:
                request = Diagnose(caller=await client.describe_caller(connection, profile), profile=profile)
                return await connection.call(DOCTOR, request, EventPrinter())
        except SandboxError as error:
            if error.reason.startswith("store_") and (stores := check_all(RuntimePaths.locate())[0]):
                return Diagnosis(False, stores)
            name = _CHECK_BY_REASON.get(error.reason, "gateway")
            return Diagnosis(False, [DoctorCheck(name=name, ok=False, message=error.message, hint=error.hint)])

    diagnosis = run(ask_gateway())
    diagnosis.checks.append(check_installed())
    diagnosis.ok &= diagnosis.checks[-1].ok
    diagnosis.checks += check_entries()
    diagnosis.bypasses = find_bypasses(client.base_caller(), always)
    return diagnosis


def _show(diagnosis: Diagnosis, profile: str) -> None:
    for check in diagnosis.checks:
        if check.ok:
            mark = click.style("ok  ", fg="green")
        elif diagnosis.ok and check.name in ENGINES:  # another engine works
            mark = click.style("skip", fg="yellow")
        else:
            mark = click.style("FAIL", fg="red")
        text = printable(f"{check.message}\n{check.hint}".strip(), keep="\n").replace("\n", "\n" + " " * 18)
        click.echo(f"{mark}  {check.name:<10}  {text}")
    if diagnosis.bypasses is not None:
        _show_bypasses(diagnosis.bypasses)
    click.echo(f"\nA kernel with the profile {profile!a} {'will' if diagnosis.ok else 'will not'} start.")


def _show_bypasses(bypasses: list[Bypass]) -> None:
    click.echo("\nWays around the policy:" if bypasses else "\nNo way around the policy was found.")
    for bypass in bypasses:
        lines = [bypass.message, f"Fix: {bypass.hint}", *(f"On: {server}" for server in bypass.servers)]
        text = ("\n" + " " * 25).join(map(printable, lines))
        click.echo(f"{click.style('WARN', fg='yellow')}  {bypass.name:<17}  {text}")


@click.command("trust-link")
@click.argument("paths", metavar="LINK...", nargs=-1, required=True, type=click.Path(readable=False))
def trust_link(paths: tuple[str, ...]) -> None:
    """Tell Jupyter that these symlinks are yours, so that it follows them.

    Jupyter does not follow a symlink that sandboxed code may have made. Check where each LINK leads before you trust
    it.
    """
    from ..hostfs.symlink_guard import absolute_path
    from ..hostfs.symlinks import trust_symlink
    from ..store.store import Store
    from ..store.write_history import GuestWriteHistory

    def work() -> None:
        write_history = GuestWriteHistory(Store(RuntimePaths.locate()))
        for path in paths:
            click.echo(printable(f"Jupyter now follows {path} -> {trust_symlink(write_history, absolute_path(path))}"))

    run(asyncio.to_thread(work))


@click.command()
def metrics() -> None:
    """Print the sandboxes' metrics in Prometheus's format.

    They count starts, pool hits and denials, and what is in use. This starts no gateway.
    """
    from prometheus_client import generate_latest

    from ..client.metrics import SandboxCollector

    click.echo(run(asyncio.to_thread(generate_latest, SandboxCollector())), nl=False)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script for tab completion in SHELL.

    It completes commands, options and sandbox names after `jupyter-sandbox`. Source it from the shell's start-up file.
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "jupyter-sandbox", COMPLETE_VARIABLE, f"{shell}_source")


@click.group()
def gateway() -> None:
    """Manage the background process that owns the sandboxes.

    It starts when it is needed, and exits when it is idle.
    """


@gateway.command()
def stop() -> None:
    """Stop the gateway and end all its sandboxes.

    Your folders, and the workspaces of named sandboxes, stay.
    """
    click.echo("Stopped the gateway." if run(client.stop_gateways()) else "No gateway is running.")


@gateway.command()
@click.argument("sandbox", required=False, shell_complete=complete_sandbox)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines until Ctrl-C.")
def logs(sandbox: str | None, follow: bool) -> None:
    """Print the gateway's log, oldest lines first.

    The log has each state change and decision. SANDBOX limits it to one sandbox, given by its name, its id or its
    kernel's id. A name selects the latest sandbox that had it.

    This also works after the sandbox has ended or the gateway has exited, and it starts no gateway. If several
    gateways have run, as after an upgrade, their logs are merged by time.
    """
    run(_print_log(sandbox, follow))


async def _print_log(sandbox: str | None, follow: bool) -> None:
    paths = RuntimePaths.locate()
    paths.prepare()  # refuses a runtime folder that another user could write
    with contextlib.closing(LogReader(paths.runtime)) as reader:
        lines = reader.read(include_unfinished=not follow)
        sandbox_id = None if sandbox is None else _find_id(sandbox, lines, paths)
        if not _print_lines(lines, sandbox_id) and not follow:
            about = "" if sandbox is None else f" about {quoted(sandbox)}"
            click.echo(f"The gateway has logged nothing{about}.", err=True)
        while follow:
            await asyncio.sleep(_POLL_SECONDS)
            _print_lines(reader.read(), sandbox_id)


def _find_id(sandbox: str, lines: list[LogLine], paths: RuntimePaths) -> str:
    """Return a sandbox's id. An id that is in the log needs no history, which may be what is damaged."""
    if any(line.sandbox == sandbox for line in lines):
        return sandbox
    from ..store.history import History

    with contextlib.closing(History(paths)) as history:
        sandbox_id = history.latest_id(str(os.getuid()), wellformed(sandbox))
    if sandbox_id is None:
        raise no_sandbox(quoted(sandbox))
    return sandbox_id


def _print_lines(lines: list[LogLine], sandbox_id: str | None) -> bool:
    """Print the lines about one sandbox, or all lines. Return True if there were any."""
    texts = [printable(line.text, _MAX_LINE) for line in lines if sandbox_id in (None, line.sandbox)]
    if texts:
        click.echo("\n".join(texts))
    return bool(texts)


COMMANDS = (doctor, trust_link, metrics, completion, gateway)
