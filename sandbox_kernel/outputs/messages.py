"""Decides which of a kernel's messages reach the frontend, and filters their content."""

from typing import Any

from ..text import quoted
from .bundles import FilterContext, as_dict, as_list, filter_output
from .widgets import CONTROL_TARGET, TARGET, Widgets

_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_REPLIES = ("execute", "inspect", "complete", "history", "is_complete", "comm_info", "kernel_info", "shutdown")
_CONTROL_REPLIES = ("kernel_info", "shutdown", "interrupt", "debug", "usage")
_ALLOWED_TYPES = {
    "iopub": {
        *("status", "stream", "error", "execute_input", "clear_output", "debug_event", "shutdown_reply"),
        *("comm_open", "comm_msg", "comm_close", *_DISPLAYS),
    },
    "shell": {f"{name}_reply" for name in (*_REPLIES, "debug")},
    "control": {f"{name}_reply" for name in (*_CONTROL_REPLIES, "create_subshell", "delete_subshell", "list_subshell")},
    "stdin": {"input_request"},
}
_QUICK_TYPES = {"status", "stream", "error", "execute_input", "clear_output"}
# The fields of replies that a frontend renders or acts on. jupyter_client renames `user_variables`.
_RICH_FIELDS = ("data", "payload", "user_expressions", "user_variables", "help_links", "body")
_MAX_COMMS = 10_000

Content = dict[str, Any]


class OutputFilter:
    """The filter for one sandbox. It remembers which comms and widgets are open."""

    def __init__(self) -> None:
        self._widgets = Widgets()
        self._opened_by_jupyter: dict[str, str] = {}

    def note_request(self, type: str, content: Content) -> None:
        """Track the comms that the frontend opens and closes.

        The kernel may answer on those, since each leads to an extension that the user installed and that asked for it.
        """
        id = str(content.get("comm_id"))
        if type == "comm_open" and len(self._opened_by_jupyter) < _MAX_COMMS:
            self._opened_by_jupyter[id] = str(content.get("target_name"))
        elif type == "comm_close":
            self._opened_by_jupyter.pop(id, None)

    def forget_comms(self) -> None:
        self._widgets.forget_all()
        self._opened_by_jupyter.clear()

    @staticmethod
    def is_quick(type: str, content: Content) -> bool:
        """Return whether filtering this message is so fast that it needs no thread."""
        if type.endswith("_reply"):
            return not any(map(content.get, _RICH_FIELDS))
        return type in _QUICK_TYPES or (type in _DISPLAYS and as_dict(content.get("data")).keys() <= {"text/plain"})

    def apply(self, channel: str, type: str, content: Content, context: FilterContext) -> Content | None:
        """Return the safe content to send for a message, or None to drop it. This blocks unless `is_quick`."""
        if type not in _ALLOWED_TYPES[channel]:
            context.held_back(f"A message of type {quoted(type)}")
            return None
        if type in _DISPLAYS:
            return self._filter_output(content, context)
        if type.endswith("_reply"):
            return self._filter_reply(content, context)
        if type in ("comm_open", "comm_msg", "comm_close"):
            return self._filter_comm(type, content, context) if isinstance(content.get("comm_id"), str) else None
        return content

    def _filter_output(self, content: Content, context: FilterContext) -> Content:
        return filter_output(content, context, self._widgets.is_open)

    def _filter_reply(self, content: Content, context: FilterContext) -> Content:
        """Filter a reply by its fields, not its type: a frontend treats any reply as the kind that it asked for."""
        safe = self._filter_output(content, context) if "data" in content else dict(content)
        safe.pop("user_variables", None)
        if "help_links" in content:
            safe["help_links"] = []  # JupyterLab opens them in frames of its own
        if "data" in as_dict(content.get("body")):  # the debugger's rich view of a variable
            safe["body"] = self._filter_output(content["body"], context)
        if "payload" in content:
            payloads = (self._filter_payload(as_dict(item), context) for item in as_list(content["payload"]))
            safe["payload"] = [payload for payload in payloads if payload]
        if "user_expressions" in content:
            safe["user_expressions"] = {
                name: self._filter_output(value, context) if "data" in as_dict(value) else value
                for name, value in as_dict(content["user_expressions"]).items()
            }
        return safe

    def _filter_payload(self, item: Content, context: FilterContext) -> Content | None:
        source = item.get("source")
        if source == "page":
            return self._filter_output(item, context)
        if source == "set_next_input":
            context.notify("The sandbox's code wrote the next cell. Read it before you run it.")
            # The guest may add a cell, but never replace what the user wrote.
            return {"source": source, "text": str(item.get("text")), "replace": False}
        return {"source": source, "keepkernel": bool(item.get("keepkernel"))} if source == "ask_exit" else None

    def _filter_comm(self, type: str, content: Content, context: FilterContext) -> Content | None:
        id = content["comm_id"]
        data = as_dict(content.get("data"))
        target = self._opened_by_jupyter.get(id)
        safe: Content | None = None
        if type == "comm_open":
            if content.get("target_name") != TARGET:
                context.held_back(f"A comm to {quoted(str(content.get('target_name')))}")
            elif target is None and self._widgets.open(id, as_dict(data.get("state")), context):
                if safe := self._widgets.filter_update(id, data, context):
                    return {"comm_id": id, "target_name": TARGET, "data": safe}
                self._widgets.close(id)
            return None
        if type == "comm_close":
            self._widgets.close(id)
            safe = {}
        elif target == CONTROL_TARGET:
            safe = self._widgets.filter_all(data, context)
        elif self._widgets.is_open(id):
            safe = self._filter_widget_message(id, data, context)
        elif target not in (None, TARGET) and context.allows_frames:
            safe = data
        return None if safe is None else {"comm_id": id, "data": safe}

    def _filter_widget_message(self, id: str, data: Content, context: FilterContext) -> Content | None:
        method = data.get("method")
        if method in ("update", "echo_update"):
            update = self._widgets.filter_update(id, data, context)
            return update and {"method": method, **update}
        action = as_dict(data.get("content")).get("do")
        if method == "custom" and action in ("focus", "blur"):
            return {"method": method, "content": {"do": action}}
        return None
