"""What is known of a process that serves a user, and cannot change while it runs."""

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
"""These are written to a file, so none may hold a token."""


class ServerFacts(Struct, kw_only=True):
    """As it is with all its extensions loaded."""

    has_terminals: bool
    is_sandbox_only: bool
    extensions: list[str]
    installs_extensions: bool
    host_exporters: list[str]
    """The classes of nbconvert that are on, and would run a notebook's TeX or scripts."""
    root: str
    allows_hidden: bool
    config_folders: list[str]


class ProcessFacts(Struct, kw_only=True):
    home: str
    settings: list[str]
    """Where sandbox.toml may be, weakest first."""
    private: list[str]
    """Jupyter's folders, and the sandboxes' state and sockets."""
    prefixes: list[str]
    import_path: list[str]
    user_site: str | None
    """Set if Python reads it."""
    variables: dict[str, str]
    base_url: str | None = None
    """Set if it is a server."""
    server: ServerFacts | None = None
    """Set if that server has our extension."""

    @property
    def is_under_a_hub(self) -> bool:
        return "JUPYTERHUB_SERVICE_PREFIX" in self.variables


def of_this_process(caller: Caller) -> ProcessFacts:
    places = RuntimePaths.locate()
    return ProcessFacts(
        home=caller.home,
        settings=caller.settings,
        private=[*caller.jupyter_folders, caller.jupyter_runtime, str(places.state), str(places.runtime)],
        prefixes=list(dict.fromkeys((sys.prefix, sys.base_prefix))),
        # An editable install is found by a hook, and not on the path.
        import_path=list(dict.fromkeys([*map(os.path.abspath, sys.path), str(Path(__file__).parents[1])])),
        user_site=site.getusersitepackages() if site.ENABLE_USER_SITE else None,
        variables=_recorded_variables(os.environ),
    )


def _recorded_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in VARIABLES if name in variables}


_CLOCK_SLACK = 2
"""Seconds. A process's start is reckoned from the boot's, which is known to the second."""


def record(facts: ProcessFacts) -> None:
    """Called by a server."""
    file = _file(os.getpid())
    with secure_write(str(draft := file.with_suffix(".part")), binary=True) as output:
        # A path that is not UTF-8 can be written only with escapes.
        output.write(json.dumps(msgspec.to_builtins(facts)).encode())
    draft.replace(file)


def forget() -> None:
    with contextlib.suppress(OSError):
        _file(os.getpid()).unlink()


def running_servers(caller: Caller) -> list[ProcessFacts]:
    """One that has left no record gets this process's facts, with its own address and variables."""
    found = []
    for listing in sorted(Path(jupyter_runtime_dir()).glob("jpserver-*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            said = json.loads(listing.read_bytes())
            process = psutil.Process(said["pid"])
            if process.uids().real == os.getuid() and _is_written_by(process, listing):
                found.append(_recorded(process) or _guessed(caller, process, str(said["base_url"])))
    return found


def _recorded(process: psutil.Process) -> ProcessFacts | None:
    with contextlib.suppress(OSError, ValueError):
        if _is_written_by(process, file := _file(process.pid)):
            return msgspec.convert(json.loads(file.read_bytes()), ProcessFacts)
    return None


def _guessed(caller: Caller, process: psutil.Process, base_url: str) -> ProcessFacts:
    return msgspec.structs.replace(
        of_this_process(caller), base_url=base_url, variables=_recorded_variables(process.environ())
    )


def _is_written_by(process: psutil.Process, file: Path) -> bool:
    """A killed server leaves its files, and in a container the next one has the same id."""
    return process.status() != psutil.STATUS_ZOMBIE and file.stat().st_mtime > process.create_time() - _CLOCK_SLACK


def _file(pid: int) -> Path:
    return Path(jupyter_runtime_dir(), f"sandbox-server-{pid}.json")
