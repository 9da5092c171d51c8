"""Decides which of a kernel's messages reach the frontend, and filters their content, including widgets' states."""

import re
from dataclasses import dataclass
from typing import Any

from ..text import quoted
from . import sanitizer
from .bundles import FilterContext, as_dict, as_list, as_text, filter_html, filter_output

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

_WIDGET_TARGET = "jupyter.widget"
_CONTROL_TARGET = "jupyter.widget.control"
_MAX_WIDGETS = 200_000

# Only the modules of ipywidgets 8. Those of version 7 put a control's description into the page as HTML.
_MODULES = {("@jupyter-widgets/base", "2"), ("@jupyter-widgets/controls", "2"), ("@jupyter-widgets/output", "1")}
_IDENTITY = tuple(f"_{part}_{key}" for part in ("model", "view") for key in ("name", "module", "module_version"))
_MEDIA = "Image|Audio|Video"
_MEDIA_FORMATS = ("png", "jpg", "jpeg", "gif", "webp", "bmp", "mp3", "mpeg", "wav", "x-wav", "ogg", "mp4", "webm")
_LINKABLE = ("value", "index", "selected_index", "min", "max", "step", "disabled", "playing")


class OutputFilter:
    """The filter for one sandbox. It remembers which comms and widgets are open."""

    def __init__(self) -> None:
        self._widgets = _Widgets()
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
            if content.get("target_name") != _WIDGET_TARGET:
                context.held_back(f"A comm to {quoted(str(content.get('target_name')))}")
            elif target is None and self._widgets.open(id, as_dict(data.get("state")), context):
                if safe := self._widgets.filter_update(id, data, context):
                    return {"comm_id": id, "target_name": _WIDGET_TARGET, "data": safe}
                self._widgets.close(id)
            return None
        if type == "comm_close":
            self._widgets.close(id)
            safe = {}
        elif target == _CONTROL_TARGET:
            safe = self._widgets.filter_all(data, context)
        elif self._widgets.is_open(id):
            safe = self._filter_widget_message(id, data, context)
        elif target not in (None, _WIDGET_TARGET) and context.allows_frames:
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


@dataclass(frozen=True)
class _Widget:
    identity: tuple[str | None, ...]
    """The values of the fields in _IDENTITY: the model's name, module and version, and then the view's."""

    def is_a(self, pattern: str) -> bool:
        """Return whether the name of the model or of the view matches the pattern."""
        return re.search(pattern, f"{self.identity[0]} {self.identity[3]}") is not None


class _Widgets:
    """The widgets that one kernel has open, which must be ipywidgets' standard controls.

    Their code is the frontend's, and their state is the guest's. What a field can do depends on the widget's model and
    view, so neither may change after the widget is opened.
    """

    def __init__(self) -> None:
        self._open: dict[str, _Widget] = {}

    def is_open(self, id: object) -> bool:
        return isinstance(id, str) and id in self._open

    def open(self, id: str, state: Content, context: FilterContext) -> bool:
        """Register a widget with its first state. Return False if it is refused."""
        identity = tuple(as_text(state.get(key)) for key in _IDENTITY)
        modules = [identity[1:3]]
        if any(identity[3:]):  # it has a view
            modules.append(identity[4:6])
        for module, version in modules:
            if (module, (version or "").lstrip("^~").partition(".")[0]) not in _MODULES:
                context.held_back(f"A widget that brings its own JavaScript ({quoted(str(module))})")
                return False
        if id not in self._open and len(self._open) >= _MAX_WIDGETS:
            context.notify(f"More than {_MAX_WIDGETS:,} widgets are open, so new ones are not shown. Close some.")
            return False
        is_short = all(len(name or "") < 200 for name in (id, *identity))
        return is_short and self._open.setdefault(id, _Widget(identity)).identity == identity

    def close(self, id: str) -> None:
        self._open.pop(id, None)

    def forget_all(self) -> None:
        self._open.clear()

    def filter_update(self, id: str, data: Content, context: FilterContext) -> Content | None:
        """Return the safe state and buffer paths of an open widget's update, or None if it must be dropped."""
        if not all(self._takes_buffer(id, path) for path in as_list(data.get("buffer_paths"))):
            return None
        state = self._filter_state(id, as_dict(data.get("state")), context)
        return None if state is None else {"state": state, "buffer_paths": as_list(data.get("buffer_paths"))}

    def filter_all(self, data: Content, context: FilterContext) -> Content:
        """Filter the message that sends the states of all widgets to a page that has just loaded."""
        states = {}
        for id, entry in as_dict(data.get("states")).items():
            if self.is_open(id) and (state := self._filter_state(id, as_dict(as_dict(entry).get("state")), context)):
                name, module, version = self._open[id].identity[:3]
                states[id] = {
                    "model_name": name,
                    "model_module": module,
                    "model_module_version": version,
                    "state": state,
                }

        def is_allowed(path: object) -> bool:
            match path:
                case [id, "state", *rest]:
                    return str(id) in states and self._takes_buffer(str(id), rest)
            return False

        # Buffers are matched to paths by position, so a refused one is sent to a model that does not exist.
        paths = [path if is_allowed(path) else ["", "state", "value"] for path in as_list(data.get("buffer_paths"))]
        return {"method": "update_states", "states": states, "buffer_paths": paths}

    def _takes_buffer(self, id: str, path: object) -> bool:
        widget = self._open[id]
        match path:
            case ["value"]:
                return widget.is_a(_MEDIA) and not widget.is_a("HTML")
            case ["value", int(), "content"]:
                return widget.is_a("FileUpload") and not widget.is_a("HTML")
        return False

    def _filter_state(self, id: str, state: Content, context: FilterContext) -> Content | None:
        widget = self._open[id]
        safe = {key: _defused(value) for key, value in state.items() if re.fullmatch(r"_?[a-z][a-z0-9_]*", key)}
        safe |= {key: fixed for key, fixed in zip(_IDENTITY, widget.identity, strict=True) if key in state}
        if "value" in state:
            safe["value"] = _as_label(state["value"]) if widget.is_a("Label") else state["value"]
        if "description" in state:
            safe["description"] = _as_label(state["description"])
        if "value" in state and widget.is_a("HTML"):
            safe["value"] = filter_html(as_text(state["value"]) or "", context)
        if "description_allow_html" in state:
            safe["description_allow_html"] = False
        # A widget is not clipped, and the page has CSS classes that put an element on top of everything else.
        if "_dom_classes" in state:
            safe["_dom_classes"] = [name for name in as_list(state["_dom_classes"]) if name == "widget-interact"]
        if "icons" in state:
            safe["icons"] = [re.split(r"[^\w-]", str(icon), maxsplit=1)[0] for icon in as_list(state["icons"])]
        if "format" in state and widget.is_a(_MEDIA) and state["format"] not in _MEDIA_FORMATS:
            context.held_back(f"A widget's media in the format {quoted(str(state['format']))}")
            safe["format"] = "png"
        if "outputs" in state:
            safe["outputs"] = [self._filter_nested(as_dict(output), context) for output in as_list(state["outputs"])]
        if widget.is_a("LayoutModel|StyleModel") or "handle_color" in state:
            safe = {key: value if key in _IDENTITY or _is_inert(value) else None for key, value in safe.items()}
        # A jslink copies a field in the browser, where no filter sees it.
        ends = (state[end] for end in ("source", "target") if end in state)
        if widget.is_a("LinkModel") and not all(map(self._is_linkable, ends)):
            context.held_back("A jslink to HTML or to a field other than a control's value")
            return None
        return safe

    def _filter_nested(self, output: Content, context: FilterContext) -> Content:
        return filter_output(output, context, self.is_open) if "data" in output else output

    def _is_linkable(self, end: object) -> bool:
        reference, field = end if isinstance(end, list) and len(end) == 2 else ("", "")
        widget = self._open.get(str(reference).removeprefix("IPY_MODEL_"))
        return widget is not None and not widget.is_a("HTML|Label") and field in _LINKABLE


def _as_label(value: object) -> str:
    """Return a label's safe text. A list is refused: the frontend would join it, and so a formula split over it."""
    return sanitizer.defuse_tex(value) if isinstance(value, str) else ""


def _defused(value: object) -> object:
    if isinstance(value, list):
        return [sanitizer.defuse_tex(item) if isinstance(item, str) else item for item in value]
    return sanitizer.defuse_tex(value) if isinstance(value, str) else value


def _is_inert(value: object) -> bool:
    return sanitizer.is_inert_css(value) if isinstance(value, str) else not isinstance(value, list | dict)
