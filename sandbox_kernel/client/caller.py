"""Describing this process to the gateway, which inherits nothing from its clients.

Secrets are fetched here, in the client, because their sources need its environment variables and logins.
"""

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

SETTINGS_NAME = "sandbox.toml"


async def fetch_secret(name: str, source: str | list[str], env: Mapping[str, str]) -> str:
    """Return a secret's value. `source` is the name of an environment variable, or a command.

    No error quotes the variable's value or the command's output.
    """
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
    # The working folder or a relative part of PATH could be a workspace, so use neither.
    path = ":".join(filter(os.path.isabs, env.get("PATH", os.defpath).split(":")))
    try:
        process = subprocess.run(
            [os.path.expanduser(word) for word in command],
            cwd="/",
            env={**env, "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_TIMEOUT,
        )
        if process.returncode == 0:
            return process.stdout.decode(errors="replace")
        failure = f"exited with status {process.returncode}"
    except subprocess.TimeoutExpired:
        failure = f"did not finish within {COMMAND_TIMEOUT} s"
    except OSError as error:
        failure = f"could not be run ({error.strerror})"
    raise SandboxError(
        "missing_secret",
        f"The secret {name} comes from the command {quoted(command[0])}, which {failure}.",
        "Run it in a terminal to see why. It gets no shell and no input.",
    )


async def describe_caller(
    connection: Connection,
    profile: str,
    env: Mapping[str, str] | None = None,
    with_secrets: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Caller:
    """Describe this process for a request with the given profile.

    Of `env` (by default this process's), only the variables that the gateway asks for are included.
    """
    caller = base_caller()
    env = os.environ if env is None else env
    request = ListRequiredEnv(caller=caller, profile=profile, overrides=dict(overrides or {}))
    required = await connection.call(VARIABLES, request)
    names = set(required.names)
    prefixes = tuple(name[:-1] for name in names if name.endswith("*"))
    caller.variables = {name: value for name, value in env.items() if name in names or name.startswith(prefixes)}
    if with_secrets:
        for name, source in required.secrets.items():
            caller.secrets[name] = await fetch_secret(name, source, env)
    return caller


def base_caller() -> Caller:
    """Describe this process's Python, home folder and settings files, with no variables and no secrets."""
    folders = [os.path.abspath(folder) for folder in paths.jupyter_config_path()]
    settings = [os.path.join(folder, SETTINGS_NAME) for folder in reversed(folders)]
    override = os.environ.get("JUPYTER_SANDBOX_CONFIG")
    if override:
        override = os.path.abspath(os.path.expanduser(override))
        user_file = os.path.join(os.path.abspath(paths.jupyter_config_dir()), SETTINGS_NAME)
        settings = [*(path for path in settings if path not in (user_file, override)), override]
    others = [paths.jupyter_config_dir(), paths.jupyter_data_dir(), *paths.jupyter_path()]
    # The umask can only be read by setting it. Use a strict one, since another thread may create a file meanwhile.
    umask = os.umask(0o077)
    os.umask(umask)
    return Caller(
        python=sys.executable,
        home=os.path.expanduser("~"),
        umask=umask,
        settings=settings,
        required_settings=override or None,
        jupyter_runtime=os.path.abspath(paths.jupyter_runtime_dir()),
        jupyter_folders=[*folders, *map(os.path.abspath, others)],
        variables={},
    )
