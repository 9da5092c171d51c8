"""Works out which earlier outputs a message clears or replaces, as a frontend would. There is no I/O here.

The guest's messages are taken at face value. A guest that lies can only lose its own outputs, since replaced output
has a limit too.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .bundles import as_dict, as_list

_MAX_REMEMBERED = 10_000
_MAX_GROUPS_IN_AREA = 100
_MAX_NESTED_CAPTURES = 20

Key = TypeVar("Key")
Value = TypeVar("Value")


class _RecentDict(dict[Key, Value]):
    """A dictionary that forgets its oldest entries, for keys that the guest chooses."""

    def put(self, key: Key, value: Value) -> None:
        self.pop(key, None)
        self[key] = value
        if len(self) > _MAX_REMEMBERED:
            del self[next(iter(self))]


@dataclass(eq=False)
class OutputGroup:
    """Messages that are replaced together, such as all the outputs of one frame of an animation."""

    is_capture: bool = False
    """Whether the messages are the start and the end of a `with output:` block. Neither may be dropped alone."""
    is_in_cell: bool = False
    """Whether the messages are shown directly under a cell, and not in a widget."""
    sent: int = 0
    """The total cost of the messages that have been sent to Jupyter."""
    held: set[int] = field(default_factory=set)
    """The outbox's numbers for the messages that are still waiting."""


@dataclass
class RedrawEffect:
    """What one message does to the outputs that a frontend shows: the group it joins, and those it replaces."""

    group: OutputGroup
    replaces: list[OutputGroup] = field(default_factory=list)


class _OutputArea:
    """The outputs of one cell, or of one Output widget."""

    def __init__(self, is_cell: bool) -> None:
        self._is_cell = is_cell
        self._frame = OutputGroup(is_in_cell=is_cell)
        self._others: deque[OutputGroup] = deque(maxlen=_MAX_GROUPS_IN_AREA)
        self._cleared: list[OutputGroup] = []
        """What `clear_output(wait=True)` removes when the next output comes."""
        self._line: OutputGroup | None = None
        """The latest output, if it is a line that a carriage return can overwrite."""
        self._line_stream = ""
        self._is_at_line_start = False

    def include(self, group: OutputGroup) -> None:
        """Add a group that is removed when this area is cleared."""
        self._others.append(group)

    def clear(self, wait: bool) -> RedrawEffect:
        if not self._cleared:
            self._cleared = [self._frame, *self._others]
            self._others.clear()
            self._frame = OutputGroup(is_in_cell=self._is_cell)
        self._line = None
        return RedrawEffect(self._frame) if wait else self.add()

    def add(self) -> RedrawEffect:
        effect = RedrawEffect(self._frame, self._cleared)
        self._cleared = []
        self._line = None
        return effect

    def write(self, stream: str, text: str) -> RedrawEffect:
        """Return the effect of text on a stream. After a carriage return, it replaces the unfinished line."""
        line = self._line if stream == self._line_stream else None
        if "\n" in text or not (line or "\r" in text):
            return self.add()
        replaces = self.add().replaces
        if not line:
            line = OutputGroup(is_in_cell=self._is_cell)
            self.include(line)
        elif text.strip("\r\b") and (self._is_at_line_start or text.lstrip("\b").startswith("\r")):
            replaces.append(line)
        self._line = line
        self._line_stream = stream
        self._is_at_line_start = text.endswith("\r")
        return RedrawEffect(line, replaces)


class RedrawTracker:
    """Follows one kernel's outputs. It keeps only hashes of the guest's ids, since those can be of any length."""

    def __init__(self) -> None:
        self._areas: _RecentDict[int, _OutputArea] = _RecentDict()
        self._updates: _RecentDict[int, OutputGroup] = _RecentDict()
        self._captures: _RecentDict[int, dict[int, OutputGroup]] = _RecentDict()
        """For each request, the Output widgets that take its outputs, with the innermost last."""
        self._captured: _RecentDict[int, int] = _RecentDict()
        """For each of those widgets, the request."""

    def read(self, type: str, request: object, content: dict[str, Any]) -> RedrawEffect:
        """Return the effect of a published message. `request` is the id of its parent."""
        if type == "comm_msg":
            return self._read_widget_message(content)
        if type == "update_display_data":
            return self._update("display", as_dict(content.get("transient")).get("display_id"))
        if type not in ("clear_output", "stream", "display_data", "execute_result", "error"):
            return RedrawEffect(OutputGroup())
        captures = self._captures.get(_hash_id(request))
        area = self._area(next(reversed(captures))) if captures else self._area(_hash_id(request), is_cell=True)
        if type == "clear_output":
            return area.clear(bool(content.get("wait")))
        if type == "stream" and isinstance(text := content.get("text"), str):
            return area.write("stderr" if content.get("name") == "stderr" else "stdout", text)
        return area.add()

    def _read_widget_message(self, content: dict[str, Any]) -> RedrawEffect:
        data = as_dict(content.get("data"))
        if data.get("method") not in ("update", "echo_update"):
            return RedrawEffect(OutputGroup())
        state = as_dict(data.get("state"))
        if "msg_id" in state:
            return self._capture(_hash_id(content.get("comm_id")), state["msg_id"])
        binary = (name for path in as_list(data.get("buffer_paths")) for name in as_list(path)[:1])
        return self._update(data["method"], content.get("comm_id"), *sorted(map(str, (*state, *binary))))

    def _capture(self, widget: int, request: object) -> RedrawEffect:
        """Start or end a capture. An Output widget's `msg_id` names the request to capture, or is empty to stop."""
        started = self._captures.get(self._captured.pop(widget, 0), {}).pop(widget, None)
        if not request:
            if started:
                self._area(widget).include(started)
            return RedrawEffect(started or OutputGroup(is_capture=True))
        group = OutputGroup(is_capture=True)
        captures = self._captures.get(_hash_id(request), {})
        if len(captures) < _MAX_NESTED_CAPTURES:
            captures[widget] = group
            self._captures.put(_hash_id(request), captures)
            self._captured.put(widget, _hash_id(request))
        return RedrawEffect(group)

    def _update(self, *what: object) -> RedrawEffect:
        """Return the effect of an update, which replaces the earlier updates to the same thing."""
        key = hash(tuple(map(_hash_id, what)))
        group = self._updates.get(key) or OutputGroup()
        self._updates.put(key, group)
        return RedrawEffect(group, [group])

    def _area(self, key: int, is_cell: bool = False) -> _OutputArea:
        area = self._areas.get(key) or _OutputArea(is_cell)
        self._areas.put(key, area)
        return area


def _hash_id(value: object) -> int:
    return hash(value if isinstance(value, str | int) else None)
