"""Describing this process to the gateway."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from jupyter_core import paths

from ..api.lifecycle import VARIABLES, ListRequiredEnv
from ..api.messages import Caller
from . import secret_sources
from .connection import Connection

SETTINGS_NAME = "sandbox.toml"


async def describe_caller(
    connection: Connection,
    profile: str,
    env: Mapping[str, str] | None = None,
    with_secrets: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Caller:
    """Of `env` (this process's by default), only the variables that the gateway asks for are sent."""
    caller, env = surroundings(), os.environ if env is None else env
    request = ListRequiredEnv(caller=caller, profile=profile, overrides=dict(overrides or {}))
    wanted = await connection.call(VARIABLES, request)
    exact = set(wanted.names)
    prefixes = tuple(name[:-1] for name in exact if name.endswith("*"))
    caller.variables = {name: value for name, value in env.items() if name in exact or name.startswith(prefixes)}
    for name, source in wanted.secrets.items() if with_secrets else ():
        caller.secrets[name] = await secret_sources.fetch(name, source, env)
    return caller


def surroundings() -> Caller:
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
