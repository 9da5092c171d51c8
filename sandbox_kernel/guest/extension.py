"""The IPython extension that a sandboxed kernel starts with: the magics, over the agent's socket."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import socket
from collections.abc import Callable
from typing import Any

from ..errors import SandboxError
from ..magics import SandboxMagic
from ..wire import records
from . import collector
from .variables import Variables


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
    if result and result.error_in_exec:
        from . import hints

        with contextlib.suppress(Exception):  # an exception's own methods can fail in any way
            if hint := hints.explain(result.error_in_exec, lambda: call("status", {}, print)):
                print(f"[sandbox] {hint}")


def _grammar() -> Any:
    import pkgutil

    return json.loads(pkgutil.get_data(records.PACKAGE, records.GRAMMAR) or b"[]")


def load_ipython_extension(shell: Any) -> None:
    collector.release()
    SandboxMagic(call, _grammar, is_guest=True).register(shell)
    shell.events.register("pre_run_cell", Variables().refresh)
    shell.events.register("post_run_cell", explain_failure)
    if os.environ.get(records.OUTPUTS_VARIABLE) == "framed":
        # Not a display hook: those hold for one thread, and widgets' callbacks run on another.
        publish = shell.display_pub.publish
        shell.display_pub.publish = lambda data, *rest, **options: publish(with_plotly_page(data), *rest, **options)
