"""The IPython extension that every sandboxed kernel loads: the magics, the hints, and updates of the env."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import shlex
import socket
import sys
from collections.abc import Callable
from typing import Any

from ...errors import SandboxError
from ...magics import SandboxMagic
from ...text import printable
from ...wire import records
from .. import collector
from . import home_files


class EnvUpdater:
    """Keeps a running kernel's env up to date with the gateway's, as when a secret is set."""

    def __init__(self) -> None:
        self._file_stamp: tuple[int, int] | None = None
        self._applied: dict[str, str] = {}
        self.refresh(overwrite=False)

    def refresh(self, *_: object, overwrite: bool = True) -> None:
        """Apply only what the gateway has changed, so that a variable that the code set for itself stays."""
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(records.ENV_FILE)
            stamp = (status.st_ino, status.st_mtime_ns)
            if stamp == self._file_stamp:
                return
            with open(records.ENV_FILE) as file:
                current = dict(json.load(file))
            for name in self._applied.keys() - current.keys():
                os.environ.pop(name, None)
            for name, value in current.items():
                if self._applied.get(name) != value and (overwrite or name not in os.environ):
                    os.environ[name] = value
            self._file_stamp = stamp
            self._applied = current


def call(operation: str, request: dict[str, Any], on_event: Callable[[dict[str, Any]], None]) -> Any:
    """Call an operation of the gateway with the guest's rights, and return its result.

    `on_event` gets each event before the result. An interrupt closes the connection, which cancels the operation.
    """
    import http.client

    connection = http.client.HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.connect(records.API_SOCKET)
        connection.request("POST", f"/operations/{operation}", json.dumps(request))
        with connection.getresponse() as response:
            for line in response:
                event = json.loads(line)
                if "error" in event:
                    raise SandboxError(**event["error"])
                if "result" in event:
                    return event["result"]
                on_event(event)
    except (OSError, http.client.HTTPException):
        pass
    finally:
        connection.close()
    raise SandboxError("gateway_lost", "The sandbox's gateway did not answer.", "Restart the kernel.")


def call_from_cell(operation: str, request: dict[str, Any], on_event: Callable[[dict[str, Any]], None]) -> Any:
    """Call an operation, and save the namespace if the operation needs it.

    The gateway cannot ask this kernel to save, because the kernel is waiting for the gateway.
    """
    if operation == "install" and request.get("manager") in ("apt", "apk"):
        from ..namespace import save_after_cell

        reply = call(operation, request, on_event)
        if not reply["exit_code"]:
            save_after_cell()
        return reply
    if operation != "snapshot-save" or not request.get("variables"):
        return call(operation, request, on_event)
    from .. import namespace

    dump = os.urandom(6).hex()
    try:
        namespace.save(dump)
    except OSError as error:
        raise SandboxError("no_space", f"The variables could not be written: {error}.", "Free some space.") from None
    try:
        return call(operation, {**request, "dump": dump}, on_event)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{records.SAVED_VARIABLES}-{dump}")


def resume(shell: Any, number: int, variables: bool) -> None:
    """Continue from an earlier kernel: take its next cell `number`, and load its saved `variables` if asked to."""
    shell.execution_count = number
    for inputs in (shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw):
        inputs += [""] * (number - len(inputs))
    if variables:
        from .. import namespace

        try:
            lost = namespace.load()
        except Exception as error:  # IPython would only log this, and run on without the variables
            os.write(2, f"The saved variables cannot be loaded: {error!r}".encode())
            os._exit(1)
        notify_before_next_cell(shell, [f"The variable {name} did not come back: {why}" for name, why in lost.items()])


def with_plotly_page(data: Any) -> Any:
    """Add HTML that a frame can show to a Plotly figure. Plotly's own type needs a script in Jupyter's page."""
    try:
        figure = data["application/vnd.plotly.v1+json"]
        page = importlib.import_module("plotly.io").to_html(
            {key: figure[key] for key in ("data", "layout", "frames") if key in figure},
            config=figure.get("config"),
            full_html=False,
            default_height=figure.get("layout", {}).get("height") or 450,
            auto_play=False,
            validate=False,
        )
    except Exception:  # not a figure, or not one that we can draw, which must not fail the cell
        return data
    return {**data, "text/html": page}


def explain_failure(result: Any) -> None:
    """Print a hint under a cell that raised, or whose `!` command failed, because of the sandbox."""
    from IPython import get_ipython

    if not (result and (result.error_in_exec or get_ipython().user_ns.get("_exit_code"))):
        return
    from . import hints

    status = functools.partial(call, "status", {}, print)
    with contextlib.suppress(Exception):  # an exception's own methods can fail in any way
        error = result.error_in_exec
        hint = hints.explain(error, status) if error else hints.explain_commands(result.info.raw_cell, status)
        if hint:
            print(f"[sandbox] {hint}")


def conda_magic(shell: Any, name: str) -> Callable[[str], None]:
    """Return the `%conda` magic or its like. IPython's own would refuse the layer's Python, which is not conda's."""

    def magic(line: str) -> None:
        """Run conda, mamba or micromamba. What it installs goes into the sandbox, over your environment."""
        # `shell.system` would fill in {names} a second time.
        system = importlib.import_module("IPython.utils.process").system
        command = [sys.executable, "-I", "-m", f"{records.PACKAGE}.guest.conda", name]
        shell.user_ns["_exit_code"] = system(f"{shlex.join(command)} {line}")
        importlib.invalidate_caches()

    return magic


def notify_before_next_cell(shell: Any, lines: list[str]) -> None:
    """Print these notices under the next cell that runs."""

    def notify(*_: object) -> None:
        shell.events.unregister("pre_run_cell", notify)
        for line in lines:
            print(printable(f"[sandbox] {line}"))

    shell.events.register("pre_run_cell", notify)


def _grammar() -> Any:
    """Load the table of operations that came in the agent's bundle."""
    import pkgutil

    return json.loads(pkgutil.get_data(records.PACKAGE, records.GRAMMAR) or b"[]")


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__package__}.baseline")  # it must see the process before any cell runs
    collector.release()
    SandboxMagic(call_from_cell, _grammar, is_guest=True).register(shell)
    shell.events.register("pre_run_cell", EnvUpdater().refresh)
    shell.events.register("post_run_cell", explain_failure)
    home_files.watch(shell.events, lambda: call("status", {}, print))
    for name in records.CONDAS:
        shell.register_magic_function(conda_magic(shell, name), "line", name)
    if problem := os.environ.get(records.ACTIVATION_VARIABLE):
        notify_before_next_cell(shell, [problem])
    if os.environ.get(records.OUTPUTS_VARIABLE) == "framed":
        # Not a display hook: those hold for one thread, and widgets' callbacks run on another.
        publish = shell.display_pub.publish
        shell.display_pub.publish = lambda data, *rest, **options: publish(with_plotly_page(data), *rest, **options)
    if previous := os.environ.pop(records.RESUME_VARIABLE, None):
        resume(shell, **json.loads(previous))
