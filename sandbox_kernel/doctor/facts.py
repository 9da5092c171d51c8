"""The facts about a server's process that cannot change while it runs.

A server records them in a file beside the one by which Jupyter lists that server. The fields' names are that file's
keys.
"""

import contextlib
import json
import os
import site
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
import psutil
from jupyter_core.paths import jupyter_runtime_dir, secure_write
from msgspec import Struct

from ..api.messages import Caller
from ..api.paths import RuntimePaths

VARIABLES = (
    *("JUPYTERHUB_SERVICE_PREFIX", "JUPYTERHUB_HOST", "JUPYTERHUB_OAUTH_CALLBACK_URL", "PATH", "LD_LIBRARY_PATH"),
    *("DOCKER_HOST", "DOCKER_CERT_PATH", "KUBECONFIG", "SHLVL", "PWD", "BASH_ENV"),
)
"""The environment variables to record. They are written to a file, so none may hold a token."""

_CLOCK_SLACK_SECONDS = 2
"""A process's start time is computed from the boot time, which is known only to the second."""


class ServerFacts(Struct, kw_only=True):
    """A server's configuration, once all its extensions have loaded."""

    has_terminals: bool
    is_sandbox_only: bool
    extensions: list[str]
    installs_extensions: bool
    host_exporters: list[str]
    """The enabled nbconvert exporters that would run a notebook's TeX or scripts."""
    root: str
    allows_hidden: bool
    config_folders: list[str]


class ProcessFacts(Struct, kw_only=True):
    """Where a process finds its settings, programs and packages."""

    home: str
    settings: list[str]
    """The paths where sandbox.toml may be, lowest priority first."""
    private: list[str]
    """Jupyter's folders, and the sandboxes' state and sockets."""
    prefixes: list[str]
    import_path: list[str]
    user_site: str | None
    """The user's site-packages folder, if Python reads it."""
    variables: dict[str, str]
    base_url: str | None = None
    """The server's base URL, or None if the process is not a server."""
    server: ServerFacts | None = None
    """The server's configuration, or None if it does not run our extension."""

    @property
    def is_under_a_hub(self) -> bool:
        return "JUPYTERHUB_SERVICE_PREFIX" in self.variables


def of_this_process(caller: Caller) -> ProcessFacts:
    """Collect this process's facts. A server then adds `base_url` and `server`."""
    paths = RuntimePaths.locate()
    return ProcessFacts(
        home=caller.home,
        settings=caller.settings,
        private=[*caller.jupyter_folders, caller.jupyter_runtime, str(paths.state), str(paths.runtime)],
        prefixes=list(dict.fromkeys((sys.prefix, sys.base_prefix))),
        # An editable install is found by a hook, and not on the path.
        import_path=list(dict.fromkeys([*map(os.path.abspath, sys.path), str(Path(__file__).parents[1])])),
        user_site=site.getusersitepackages() if site.ENABLE_USER_SITE else None,
        variables=_recorded_variables(os.environ),
    )


def _recorded_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in VARIABLES if name in variables}


def record(facts: ProcessFacts) -> None:
    """Write the facts of this server's process, for `running_servers` to read."""
    file = _facts_file(os.getpid())
    temporary = file.with_suffix(".part")
    with secure_write(str(temporary), binary=True) as output:
        # Unlike msgspec, json can write a path that is not UTF-8.
        output.write(json.dumps(msgspec.to_builtins(facts)).encode())
    temporary.replace(file)


def forget() -> None:
    """Remove what `record` wrote."""
    with contextlib.suppress(OSError):
        _facts_file(os.getpid()).unlink()


def running_servers(caller: Caller) -> list[ProcessFacts]:
    """Return the facts of this user's running servers.

    A server that recorded none gets this process's facts, with its own base URL and environment variables.
    """
    servers = []
    for listing in sorted(Path(jupyter_runtime_dir()).glob("jpserver-*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            server_info = json.loads(listing.read_bytes())
            process = psutil.Process(server_info["pid"])
            if process.uids().real == os.getuid() and _is_written_by(process, listing):
                servers.append(_recorded(process) or _guessed(caller, process, str(server_info["base_url"])))
    return servers


def _recorded(process: psutil.Process) -> ProcessFacts | None:
    with contextlib.suppress(OSError, ValueError):
        file = _facts_file(process.pid)
        if _is_written_by(process, file):
            return msgspec.convert(json.loads(file.read_bytes()), ProcessFacts)
    return None


def _guessed(caller: Caller, process: psutil.Process, base_url: str) -> ProcessFacts:
    return msgspec.structs.replace(
        of_this_process(caller), base_url=base_url, variables=_recorded_variables(process.environ())
    )


def _is_written_by(process: psutil.Process, file: Path) -> bool:
    """Return True if the process is alive and is older than the file.

    A killed server leaves its files behind, and in a container the next server has the same process id.
    """
    return (
        process.status() != psutil.STATUS_ZOMBIE and file.stat().st_mtime > process.create_time() - _CLOCK_SLACK_SECONDS
    )


def _facts_file(pid: int) -> Path:
    return Path(jupyter_runtime_dir(), f"sandbox-server-{pid}.json")
