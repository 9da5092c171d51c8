"""Activating the image's conda environment, and what conda has put into the layer, for one process."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import shlex
import signal
import subprocess

from ...wire import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE = 15
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")
_SEARCHED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_FOR_ONE_PROCESS = ("JPY_SESSION_NAME", records.STARTING_VARIABLE, records.RESUME_VARIABLE)


class CondaActivation:
    def __init__(self, variables: dict[str, str], scripts: list[dict[str, Any]]) -> None:
        self._variables, self._scripts = variables, scripts
        self._outcome = functools.lru_cache(maxsize=8)(self._run)

    def apply(self, env: dict[str, str]) -> tuple[dict[str, str], str]:
        """The variables once it is active, and what went wrong, if anything.

        Those in `env` are the sandbox's or the user's. It may add to one, as to a PATH, but not replace it.
        """
        start = _over(env, self._variables)
        installed = _installed_scripts()
        given = tuple(item for item in start.items() if item[0] not in (*_OF_THE_SHELL, *_FOR_ONE_PROCESS))
        after, problem = self._outcome(given, installed) if self._scripts or installed else ({}, "")
        active = _over(env, after or start)
        if active["PATH"] != env["PATH"]:  # `python` must stay the layer's
            known = env["PATH"].split(":")
            first = known[: known.index(records.SCRIPTS) + 1] if records.SCRIPTS in known else known[:1]
            active["PATH"] = ":".join(dict.fromkeys((*first, *active["PATH"].split(":"))))
        return active, problem

    def _run(
        self, given: tuple[tuple[str, str], ...], installed: tuple[tuple[str, int], ...]
    ) -> tuple[dict[str, str], str]:
        """From the root folder, so that the outcome is the same for a spare kernel."""
        import tempfile  # most environments have no scripts, and should not wait for this

        with tempfile.TemporaryDirectory(dir=records.RUN_FOLDER) as folder:
            lines = []
            for script in self._scripts:
                if script["text"] is not None:
                    _write(f"{folder}/own.sh", script["text"])
                lines.append(_source(script["path"], folder, script["text"] is not None))
            if installed:
                lines.append(f"_before=${{CONDA_PREFIX-}}; export CONDA_PREFIX={records.CONDA_PREFIX}")
                lines += [_source(path, folder, False) for path, _ in installed]
                lines.append('CONDA_PREFIX=$_before; [ -n "$CONDA_PREFIX" ] || unset CONDA_PREFIX')
            _write(f"{folder}/all.sh", "\n".join([*lines, f"exec /usr/bin/env -0 >{folder}/after"]))
            why = _shell(f"{folder}/all.sh", dict(given))
            if not (after := _read(f"{folder}/after")):
                return {}, f"conda's activation was left out, because {_read(f'{folder}/at') or 'a script'} {why}."
        pairs = (entry.partition("=") for entry in after.split("\0") if entry)
        return {name: value for name, _, value in pairs if name not in _OF_THE_SHELL}, ""


def _over(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    merged = {**theirs, **ours}
    for name in ours.keys() & theirs.keys():
        if ours[name] == theirs[name] or re.search(f"(^|[: ]){re.escape(ours[name])}($|[: ])", theirs[name]):
            merged[name] = theirs[name]
        elif name in _SEARCHED:
            merged[name] = ":".join(filter(None, (theirs[name], ours[name])))
    return merged


def _installed_scripts() -> tuple[tuple[str, int], ...]:
    """The layer's, each with when it changed."""
    found = []
    for path in sorted(glob.glob(f"{records.CONDA_SCRIPTS}/*.sh")):
        with contextlib.suppress(OSError):
            found.append((path, os.stat(path).st_ctime_ns))
    return tuple(found)


def _source(path: str, folder: str, was_sent: bool) -> str:
    return f"printf %s {shlex.quote(path)} >|{folder}/at; . {shlex.quote(f'{folder}/own.sh' if was_sent else path)}"


def _shell(script: str, env: dict[str, str]) -> str:
    """Returns the words for its having stopped early."""
    shell, nowhere = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", subprocess.DEVNULL
    process = subprocess.Popen(
        [shell, script], env=env, cwd="/", stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
    )
    try:
        process.wait(_PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"took more than {_PATIENCE} s"
    return "ended the shell"


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
