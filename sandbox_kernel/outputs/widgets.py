"""Filters the state of ipywidgets' standard controls. Their code is the frontend's, and their state is the guest's.

What a field can do depends on the widget's model and view, so neither may change after the widget is opened.
"""

import re
from dataclasses import dataclass
from typing import Any

from ..text import quoted
from . import bundles, sanitizer
from .bundles import FilterContext, as_dict, as_list, as_text, filter_output

TARGET = "jupyter.widget"
CONTROL_TARGET = "jupyter.widget.control"
MAX_OPEN = 200_000

# Only the modules of ipywidgets 8. Those of version 7 put a control's description into the page as HTML.
_MODULES = {("@jupyter-widgets/base", "2"), ("@jupyter-widgets/controls", "2"), ("@jupyter-widgets/output", "1")}
_IDENTITY = tuple(f"_{part}_{key}" for part in ("model", "view") for key in ("name", "module", "module_version"))
_MEDIA = "Image|Audio|Video"
_MEDIA_FORMATS = ("png", "jpg", "jpeg", "gif", "webp", "bmp", "mp3", "mpeg", "wav", "x-wav", "ogg", "mp4", "webm")
_LINKABLE = ("value", "index", "selected_index", "min", "max", "step", "disabled", "playing")


@dataclass(frozen=True)
class _Widget:
    identity: tuple[str | None, ...]
    """The values of the fields in _IDENTITY: the model's name, module and version, and then the view's."""

    def is_a(self, pattern: str) -> bool:
        """Return whether the name of the model or of the view matches the pattern."""
        return re.search(pattern, f"{self.identity[0]} {self.identity[3]}") is not None


class Widgets:
    """The widgets that one kernel has open."""

    def __init__(self) -> None:
        self._open: dict[str, _Widget] = {}

    def is_open(self, id: object) -> bool:
        return isinstance(id, str) and id in self._open

    def open(self, id: str, state: dict[str, Any], context: FilterContext) -> bool:
        """Register a widget with its first state. Return False if it is refused."""
        identity = tuple(as_text(state.get(key)) for key in _IDENTITY)
        modules = [identity[1:3]]
        if any(identity[3:]):  # it has a view
            modules.append(identity[4:6])
        for module, version in modules:
            if (module, (version or "").lstrip("^~").partition(".")[0]) not in _MODULES:
                context.held_back(f"A widget that brings its own JavaScript ({quoted(str(module))})")
                return False
        if id not in self._open and len(self._open) >= MAX_OPEN:
            context.notify(f"More than {MAX_OPEN:,} widgets are open, so new ones are not shown. Close some.")
            return False
        is_short = all(len(name or "") < 200 for name in (id, *identity))
        return is_short and self._open.setdefault(id, _Widget(identity)).identity == identity

    def close(self, id: str) -> None:
        self._open.pop(id, None)

    def forget_all(self) -> None:
        self._open.clear()

    def filter_update(self, id: str, data: dict[str, Any], context: FilterContext) -> dict[str, Any] | None:
        """Return the safe state and buffer paths of an open widget's update, or None if it must be dropped."""
        if not all(self._takes_buffer(id, path) for path in as_list(data.get("buffer_paths"))):
            return None
        state = self._filter_state(id, as_dict(data.get("state")), context)
        return None if state is None else {"state": state, "buffer_paths": as_list(data.get("buffer_paths"))}

    def filter_all(self, data: dict[str, Any], context: FilterContext) -> dict[str, Any]:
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

    def _filter_state(self, id: str, state: dict[str, Any], context: FilterContext) -> dict[str, Any] | None:
        widget = self._open[id]
        safe = {key: _defused(value) for key, value in state.items() if re.fullmatch(r"_?[a-z][a-z0-9_]*", key)}
        safe |= {key: fixed for key, fixed in zip(_IDENTITY, widget.identity, strict=True) if key in state}
        if "value" in state:
            safe["value"] = _as_label(state["value"]) if widget.is_a("Label") else state["value"]
        if "description" in state:
            safe["description"] = _as_label(state["description"])
        if "value" in state and widget.is_a("HTML"):
            safe["value"] = bundles.filter_html(as_text(state["value"]) or "", context)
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

    def _filter_nested(self, output: dict[str, Any], context: FilterContext) -> dict[str, Any]:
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
