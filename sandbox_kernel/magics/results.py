"""What a magic shows, and what it returns."""

from __future__ import annotations

import binascii
import codecs
import contextlib
import sys
from typing import Any

from ..text import HeadTailBuffer, printable
from ..views import VIEWS
from ..views.formatting import Table
from ..views.network import preview_output
from ..views.telemetry import event_line


class Result(dict[str, Any]):
    """A reply whose keys are attributes too. The cell that made it has shown it, and does not show it again."""

    def __init__(self, reply: dict[str, Any], shell: Any) -> None:
        super().__init__(reply)
        self._shell = shell
        self._cell_number = shell.execution_count

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no {name!r}. It has: {', '.join(self)}.")
        return self[name]

    def __dir__(self) -> list[str]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _ipython_display_(self) -> None:
        if self._shell.execution_count != self._cell_number:
            from IPython.display import display

            display(dict(self))


class EventDisplay:
    """Shows a call's events as they come, and keeps the start and the end of its output for the result."""

    def __init__(self, quiet: bool) -> None:
        self.output = {name: HeadTailBuffer(1 << 20) for name in ("stdout", "stderr")}
        self._quiet = quiet
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self.output}
        self._progress_bar: Any = None

    def __call__(self, event: dict[str, Any]) -> None:
        for name in self.output.keys() & event.keys():
            data = binascii.a2b_base64(event[name])
            self.output[name].add(data)
            if not self._quiet:
                getattr(sys, name).write(self._decoders[name].decode(data))
        if self._quiet:
            return
        if "progress" in event:
            print(printable(event["progress"]))
        if "item" in event:
            print(event_line(event["item"]), flush=True)
        if event.get("total"):
            self._show_progress(int(event.get("done", 0)), int(event["total"]))

    def _show_progress(self, done: int, total: int) -> None:
        from IPython.display import display

        bar = {"text/plain": f"{done / total:.0%}", "text/html": f'<progress max="{total}" value="{done}"></progress>'}
        if self._progress_bar:
            self._progress_bar.update(bar, raw=True)
        else:
            self._progress_bar = display(bar, raw=True, display_id=True)


def show(operation: str, reply: dict[str, Any]) -> None:
    """Display an operation's reply in the cell's output."""
    from IPython.display import display

    view = VIEWS[operation](reply)
    if operation == "preview" and not reply["public"]:
        display(preview_output(reply), raw=True)
    elif isinstance(view, Table):
        display({"text/plain": str(view), "text/html": view.html()}, raw=True)
    elif view:
        print(view)
    if operation != "run-code":
        return
    # Show only images, since nothing filters an ordinary kernel's outputs.
    for data in reply["outputs"]:
        for kind in data.keys() & {"image/png", "image/jpeg"}:
            with contextlib.suppress(ValueError, TypeError):
                display({kind: binascii.b2a_base64(binascii.a2b_base64(data[kind])).decode()}, raw=True)
