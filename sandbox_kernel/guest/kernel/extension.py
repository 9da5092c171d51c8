"""The IPython extension that a sandboxed kernel starts with: the magics, over the agent's socket."""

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
    def __init__(self) -> None:
        self._stamp: tuple[int, int] | None = None
        self._known: dict[str, str] = {}
        self.refresh(apply=False)

    def refresh(self, *_: object, apply: bool = True) -> None:
        """Only what the gateway has changed is touched, so what the code set for itself stays."""
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(records.ENV_FILE)
            if (stamp := (found.st_ino, found.st_mtime_ns)) == self._stamp:
                return
            with open(records.ENV_FILE) as file:
                wanted = dict(json.load(file))
            for name in self._known.keys() - wanted.keys():
                os.environ.pop(name, None)
            changed = {name: value for name, value in wanted.items() if self._known.get(name) != value}
            os.environ.update({name: value for name, value in changed.items() if apply or name not in os.environ})
            self._stamp, self._known = stamp, wanted


def call(operation: str, request: dict[str, Any], on_event: Callable[[dict[str, Any]], None]) -> Any:
    """Call the gateway with the guest's rights. Leaving early hangs up, which cancels the call."""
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
    """The gateway cannot ask a kernel for its variables while that kernel waits for the gateway."""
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
    """Go on from where another kernel was."""
    shell.execution_count = number
    for inputs in (shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw):
        inputs += [""] * (number - len(inputs))
    if variables:
        from .. import namespace

        try:
            lost = namespace.load()
        except Exception as error:  # IPython would carry on without them
            os.write(2, f"The saved variables cannot be loaded: {error!r}".encode())
            os._exit(1)
        tell_once(shell, [f"The variable {name} did not come back: {why}" for name, why in lost.items()])


def with_plotly_page(data: Any) -> Any:
    """Plotly's own type is drawn by a script in the frontend's page. Offer a page that a frame can show."""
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
        if hint := hints.explain(error, status) if error else hints.explain_commands(result.info.raw_cell, status):
            print(f"[sandbox] {hint}")


def conda_magic(shell: Any, name: str) -> Callable[[str], None]:
    """IPython's own would refuse the layer's Python, as not conda's."""

    def magic(line: str) -> None:
        """Run conda, mamba or micromamba. What it installs goes into the sandbox, over your environment."""
        # The shell's own would fill in {names} a second time.
        system = importlib.import_module("IPython.utils.process").system
        command = [sys.executable, "-I", "-m", f"{records.PACKAGE}.guest.conda", name]
        shell.user_ns["_exit_code"] = system(f"{shlex.join(command)} {line}")
        importlib.invalidate_caches()

    return magic


def tell_once(shell: Any, lines: list[str]) -> None:
    """Under the next cell."""

    def tell(*_: object) -> None:
        shell.events.unregister("pre_run_cell", tell)
        for line in lines:
            print(printable(f"[sandbox] {line}"))

    shell.events.register("pre_run_cell", tell)


def _grammar() -> Any:
    import pkgutil

    return json.loads(pkgutil.get_data(records.PACKAGE, records.GRAMMAR) or b"[]")


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__package__}.baseline")  # before any code has run
    collector.release()
    SandboxMagic(call_from_cell, _grammar, is_guest=True).register(shell)
    shell.events.register("pre_run_cell", EnvUpdater().refresh)
    shell.events.register("post_run_cell", explain_failure)
    home_files.watch(shell.events, lambda: call("status", {}, print))
    for name in records.CONDAS:
        shell.register_magic_function(conda_magic(shell, name), "line", name)
    if problem := os.environ.get(records.ACTIVATION_VARIABLE):
        tell_once(shell, [problem])
    if os.environ.get(records.OUTPUTS_VARIABLE) == "framed":
        # Not a display hook: those hold for one thread, and widgets' callbacks run on another.
        publish = shell.display_pub.publish
        shell.display_pub.publish = lambda data, *rest, **options: publish(with_plotly_page(data), *rest, **options)
    if before := os.environ.pop(records.RESUME_VARIABLE, None):
        resume(shell, **json.loads(before))
