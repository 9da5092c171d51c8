"""Describing this process to the gateway."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from jupyter_core import paths

from ..api.lifecycle import VARIABLES, ListRequiredEnv
from ..api.messages import Caller
from ..errors import SandboxError
from ..text import quoted, wellformed
from .connection import Connection

COMMAND_TIMEOUT = 60


async def fetch_secret(name: str, source: str | list[str], env: Mapping[str, str]) -> str:
    """`source` is a variable's name or a command. No error quotes what either holds or prints."""
    if not isinstance(source, str):
        return await asyncio.to_thread(_run_secret_command, name, source, env)
    if not env.get(source):
        raise SandboxError(
            "missing_secret",
            f"The secret {name} comes from the variable {source}, which is not set.",
            "Set it where Jupyter or this command is started, or take the secret out of sandbox.toml.",
        )
    return wellformed(env[source])


def _run_secret_command(name: str, command: list[str], env: Mapping[str, str]) -> str:
    # Neither the working folder nor a relative part of PATH may be a workspace.
    path = ":".join(filter(os.path.isabs, env.get("PATH", os.defpath).split(":")))
    try:
        done = subprocess.run(
            [os.path.expanduser(word) for word in command],
            cwd="/",
            env={**env, "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_TIMEOUT,
        )
        if done.returncode == 0:
            return done.stdout.decode(errors="replace")
        why = f"exited with status {done.returncode}"
    except subprocess.TimeoutExpired:
        why = f"did not finish within {COMMAND_TIMEOUT} s"
    except OSError as error:
        why = f"could not be run ({error.strerror})"
    raise SandboxError(
        "missing_secret",
        f"The secret {name} comes from the command {quoted(command[0])}, which {why}.",
        "Run it in a terminal to see why. It gets no shell and no input.",
    )


SETTINGS_NAME = "sandbox.toml"


async def describe_caller(
    connection: Connection,
    profile: str,
    env: Mapping[str, str] | None = None,
    with_secrets: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Caller:
    """Of `env` (this process's by default), only the variables that the gateway asks for are sent."""
    caller, env = base_caller(), os.environ if env is None else env
    request = ListRequiredEnv(caller=caller, profile=profile, overrides=dict(overrides or {}))
    wanted = await connection.call(VARIABLES, request)
    exact = set(wanted.names)
    prefixes = tuple(name[:-1] for name in exact if name.endswith("*"))
    caller.variables = {name: value for name, value in env.items() if name in exact or name.startswith(prefixes)}
    for name, source in wanted.secrets.items() if with_secrets else ():
        caller.secrets[name] = await fetch_secret(name, source, env)
    return caller


def base_caller() -> Caller:
    """With no variables."""
    folders = [os.path.abspath(folder) for folder in paths.jupyter_config_path()]
    settings = [os.path.join(folder, SETTINGS_NAME) for folder in reversed(folders)]
    named = os.environ.get("JUPYTER_SANDBOX_CONFIG")
    if named:
        named = os.path.abspath(os.path.expanduser(named))
        users = os.path.join(os.path.abspath(paths.jupyter_config_dir()), SETTINGS_NAME)
        settings = [*(path for path in settings if path not in (users, named)), named]
    others = [paths.jupyter_config_dir(), paths.jupyter_data_dir(), *paths.jupyter_path()]
    # The only way to read it is to set it. For that instant it errs on the private side.
    umask = os.umask(0o077)
    os.umask(umask)
    return Caller(
        python=sys.executable,
        home=os.path.expanduser("~"),
        umask=umask,
        settings=settings,
        required_settings=named or None,
        jupyter_runtime=os.path.abspath(paths.jupyter_runtime_dir()),
        jupyter_folders=[*folders, *map(os.path.abspath, others)],
        variables={},
    )
