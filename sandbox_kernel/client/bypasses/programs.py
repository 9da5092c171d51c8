"""Code that a user could have run as the server starts, or in its place."""

import contextlib
import os
from collections.abc import Iterator

from ...api.lifecycle import Bypass
from ...policy.folders import outermost
from .facts import Facts
from .rights import can_change, can_write, is_at_home, listed

_START_UP_FILES = (".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile")


def check(facts: Facts) -> Iterator[Bypass]:
    if facts.user_site and can_change(facts.user_site):
        yield Bypass(
            "user-site",
            f"The server's Python runs whatever a user puts in {listed([facts.user_site])}.",
            'Add `"PYTHONNOUSERSITE": "1"` to `c.Spawner.environment`.',
        )
    if facts.server and _was_started_by_a_shell(facts):
        files = [os.path.join(facts.home, name) for name in _START_UP_FILES]
        if files := [*filter(can_change, filter(None, [facts.variables.get("BASH_ENV"), *files]))]:
            yield Bypass(
                "shell",
                f"A shell started the server, and may have run the user's {listed(files[:2])}.",
                "Have the spawner start the server itself: `c.LocalProcessSpawner.shell_cmd = []`. If the shell is a "
                "script of yours that reads no file of the user's, end it with: exec env -u SHLVL -u PWD COMMAND",
            )
    if paths := outermost(_changeable(facts)):
        yield Bypass(
            "environment",
            f"A user can change the programs or the configuration that the server runs, in {listed(paths)}.",
            "Install as root, and let no user write there. Keep users' folders off the server's PATH and PYTHONPATH.",
        )


def _was_started_by_a_shell(facts: Facts) -> bool:
    """A shell gives its place to the last command, and leaves only these. No spawner passes them on."""
    return "SHLVL" in facts.variables or "PWD" in facts.variables


def _changeable(facts: Facts) -> Iterator[str]:
    """Each folder, and what is directly in it. The user's own packages and configuration are judged apart."""
    searched = [facts.variables[name] for name in ("PATH", "LD_LIBRARY_PATH") if facts.variables.get(name)]
    entries = [entry or "." for path in searched for entry in path.split(":")]
    folders = [*facts.prefixes, *facts.import_path, *entries]
    for config in facts.server.config_folders if facts.server else ():
        folders += [] if is_at_home(config, facts.home) else [config, f"{config}/jupyter_server_config.d"]
    for folder in dict.fromkeys(folders):
        if folder != facts.user_site:
            yield from [folder] if can_change(folder) else _changeable_in(folder)


def _changeable_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in entries if _is_open(entry)]
    return []


def _is_open(entry: os.DirEntry[str]) -> bool:
    """Some systems link a program that is switched off to /dev/null, which anybody may write."""
    if not (entry.is_file() or entry.is_dir()):
        return False
    return can_change(entry.path) if entry.is_symlink() else can_write(entry.path)
