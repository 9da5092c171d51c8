"""What `doctor --fix` does: repairing stores, and running, with the user's consent, the commands that it proposes."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

import click

from ..text import printable

_MAY_FAIL = ["apt-get", "update"]
"""It does for any one broken source, and the install may work even so."""


def repair_stores() -> bool:
    """Repair the state folder's databases. Return whether any needed it. Nothing is deleted, so nothing is asked."""
    from ..api.paths import RuntimePaths
    from ..store.repair import repair_all

    reports = repair_all(RuntimePaths.locate())
    for report in reports:
        _say(f"{report}\n")
    return bool(reports)


def offer(commands: Sequence[list[str]], is_agreed: bool) -> bool:
    """Whether any was run. All that it prints goes to standard error, which leaves the output to the diagnosis."""
    if not commands:
        _say("There is nothing here that --fix can do.")
        return False
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    _say("\nThese commands should fix that:\n")
    for command in commands:
        _say(f"    {shlex.join([*sudo, *command])}")
    _say("")
    if sudo and not shutil.which("sudo"):
        _say("Nothing was changed: there is no sudo here. Ask an administrator to run them.")
        return False
    if not (is_agreed or sys.stdin.isatty()):
        _say("Nothing was changed: there is no terminal to ask on. Add --yes to run them.")
        return False
    if not (is_agreed or click.confirm("Run them?", err=True)):
        _say("Nothing was changed.")
        return False
    for command in commands:
        _say(f"+ {shlex.join([*sudo, *command])}")
        try:
            status = subprocess.run([*sudo, *command], stdout=sys.stderr, cwd="/").returncode
            failure = f"it exited with status {status}" if status else None
        except OSError as error:
            failure = error.strerror
        if failure and command != _MAY_FAIL:
            _say(f"{command[0]} failed ({failure}), so nothing after it was run.")
            break
    return True


def _say(text: str) -> None:
    click.echo(printable(text, keep="\n"), err=True)
