"""Activating conda for one process: the image's environment, and then what conda has installed in the layer."""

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

TYPE_CHECKING = False  # importing `typing` would slow the agent's start
if TYPE_CHECKING:
    from typing import Any

_TIMEOUT = 15
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_NOT_FOR_SCRIPTS = (*_SHELL_VARIABLES, "JPY_SESSION_NAME", records.STARTING_VARIABLE, records.RESUME_VARIABLE)
"""Variables that differ from one process to the next. Leaving them out lets the scripts' result be cached."""


class CondaActivation:
    """Runs conda's activation scripts in a shell, and caches the env that they leave."""

    def __init__(self, variables: dict[str, str], scripts: list[dict[str, Any]]) -> None:
        """Each script has a `path`. At most one has a `text`, which is run in the place of its file."""
        self._variables = variables
        self._scripts = scripts
        self._run_cached = functools.lru_cache(maxsize=8)(self._run_scripts)

    def apply(self, env: dict[str, str]) -> tuple[dict[str, str], str]:
        """Return a new env with conda activated, and a warning if the scripts failed.

        The variables in `env` are the sandbox's or the user's. Conda may add to one, as to PATH, but not replace it.
        """
        conda_env = _merge(env, self._variables)
        warning = ""
        layer_scripts = _layer_scripts()
        if self._scripts or layer_scripts:
            inputs = tuple(item for item in conda_env.items() if item[0] not in _NOT_FOR_SCRIPTS)
            result, warning = self._run_cached(inputs, layer_scripts)
            conda_env = result or conda_env
        active = _merge(env, conda_env)
        if active["PATH"] != env["PATH"]:  # the layer's folders stay first, so that `python` is the layer's
            folders = env["PATH"].split(":")
            count = folders.index(records.SCRIPTS) + 1 if records.SCRIPTS in folders else 1
            active["PATH"] = ":".join(dict.fromkeys((*folders[:count], *active["PATH"].split(":"))))
        return active, warning

    def _run_scripts(
        self, env: tuple[tuple[str, str], ...], layer_scripts: tuple[tuple[str, int], ...]
    ) -> tuple[dict[str, str], str]:
        """Source all the scripts in one shell. Return the env after them, or no env and a warning."""
        import tempfile  # most environments have no scripts, and should not wait for this import

        with tempfile.TemporaryDirectory(dir=records.RUN_FOLDER) as folder:
            lines = []
            for script in self._scripts:
                file = script["path"]
                if script["text"] is not None:
                    file = f"{folder}/own.sh"
                    _write(file, script["text"])
                lines.append(_source_line(file, script["path"], folder))
            if layer_scripts:
                lines.append(f"_before=${{CONDA_PREFIX-}}; export CONDA_PREFIX={records.CONDA_PREFIX}")
                lines += [_source_line(path, path, folder) for path, _ in layer_scripts]
                lines.append('CONDA_PREFIX=$_before; [ -n "$CONDA_PREFIX" ] || unset CONDA_PREFIX')
            lines.append(f"exec /usr/bin/env -0 >{folder}/after")
            _write(f"{folder}/all.sh", "\n".join(lines))
            in_time = _run_shell(f"{folder}/all.sh", dict(env))
            output = _read(f"{folder}/after")
            if not output:
                script_name = _read(f"{folder}/at") or "a script"
                failure = "ended the shell" if in_time else f"took more than {_TIMEOUT} s"
                return {}, f"conda's activation was left out, because {script_name} {failure}."
        pairs = (entry.partition("=") for entry in output.split("\0") if entry)
        return {name: value for name, _, value in pairs if name not in _SHELL_VARIABLES}, ""


def _merge(env: dict[str, str], conda_env: dict[str, str]) -> dict[str, str]:
    """Combine two envs. `env` wins, except where conda has only added to a value. Search paths are joined."""
    merged = {**conda_env, **env}
    for name in env.keys() & conda_env.keys():
        own = env[name]
        if own == conda_env[name] or re.search(f"(^|[: ]){re.escape(own)}($|[: ])", conda_env[name]):
            merged[name] = conda_env[name]
        elif name in _SEARCH_PATHS:
            merged[name] = ":".join(filter(None, (conda_env[name], own)))
    return merged


def _layer_scripts() -> tuple[tuple[str, int], ...]:
    """Return the layer's activation scripts, each with its change time, which makes a changed one miss the cache."""
    scripts = []
    for path in sorted(glob.glob(f"{records.CONDA_SCRIPTS}/*.sh")):
        with contextlib.suppress(OSError):
            scripts.append((path, os.stat(path).st_ctime_ns))
    return tuple(scripts)


def _source_line(file: str, name: str, folder: str) -> str:
    """Return shell code that sources `file`, after it records `name` for the warning about a failure."""
    return f"printf %s {shlex.quote(name)} >|{folder}/at; . {shlex.quote(file)}"


def _run_shell(script: str, env: dict[str, str]) -> bool:
    """Run a script, and return False if it timed out. It runs in /, so a warm kernel gets the same result."""
    process = subprocess.Popen(
        ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", script],
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        process.wait(_TIMEOUT)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return False
    return True


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
