"""Fetching a secret's value where its source is: in the client, with its variables and its logins."""

import asyncio
import os
import subprocess
from collections.abc import Mapping

from ..errors import SandboxError
from ..text import quoted, wellformed

COMMAND_TIMEOUT = 60


async def fetch(name: str, source: str | list[str], env: Mapping[str, str]) -> str:
    """`source` is a variable's name or a command. No error quotes what either holds or prints."""
    if not isinstance(source, str):
        return await asyncio.to_thread(_run, name, source, env)
    if not env.get(source):
        raise SandboxError(
            "missing_secret",
            f"The secret {name} comes from the variable {source}, which is not set.",
            "Set it where Jupyter or this command is started, or take the secret out of sandbox.toml.",
        )
    return wellformed(env[source])


def _run(name: str, command: list[str], env: Mapping[str, str]) -> str:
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
