"""Collects the outputs of one piece of code, within limits, for a caller that gets them all at the end."""

from dataclasses import dataclass
from typing import Any

from ..text import HeadTailBuffer
from .bundles import as_dict, as_text
from .redraws import OutputGroup, RedrawEffect, RedrawTracker

MAX_TEXT = 1 << 20
MAX_OUTPUTS = 100
MAX_OUTPUT_BYTES = 32 << 20


class CollectedStream:
    """The text of stdout or stderr. If all of it is too long, only the text that was not cleared or overwritten."""

    def __init__(self) -> None:
        self._all = HeadTailBuffer(MAX_TEXT)
        self.clear()

    def clear(self) -> None:
        self._shown = HeadTailBuffer(MAX_TEXT)
        self._latest = bytearray()
        """The text of the latest group, which may still be overwritten."""
        self._group: OutputGroup | None = None

    def add(self, text: str, effect: RedrawEffect) -> None:
        if effect.group in effect.replaces:
            self._latest.clear()
        elif effect.group is not self._group or len(self._latest) > MAX_TEXT:
            self._commit_latest()
        self._group = effect.group
        data = text.encode()
        self._latest += data
        self._all.add(data)

    def text(self) -> str:
        self._commit_latest()
        return (self._shown if self._all.omitted else self._all).text()

    def _commit_latest(self) -> None:
        self._shown.add(bytes(self._latest))
        self._latest.clear()


@dataclass
class _Display:
    data: dict[str, Any]
    size: int
    id: object
    group: OutputGroup


class OutputCollector:
    """The streams and displays of one execution. Past its limits, it keeps the first outputs and the last."""

    def __init__(self) -> None:
        self.streams = {"stdout": CollectedStream(), "stderr": CollectedStream()}
        self.dropped = 0
        """How many displays were left out, and not cleared afterwards."""
        self._displays: list[_Display] = []
        self._redraws = RedrawTracker()

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return [display.data for display in self._displays]

    def add(self, type: str, request: object, content: dict[str, Any], size: int) -> None:
        """Add a kernel's message, of `size` bytes. A message that is not an output is ignored."""
        effect = self._redraws.read(type, request, content)
        self._remove_cleared(effect)
        if type == "stream":
            stream = self.streams["stderr" if content.get("name") == "stderr" else "stdout"]
            stream.add(as_text(content.get("text")) or "", effect)
        elif type in ("display_data", "execute_result", "update_display_data"):
            if size > MAX_OUTPUT_BYTES:
                self.dropped += 1
                return
            data = as_dict(content.get("data"))
            id = as_dict(content.get("transient")).get("display_id")
            for display in self._displays:
                if id is not None and display.id == id:
                    display.data = data
                    display.size = size
            if data and type != "update_display_data":
                self._displays.append(_Display(data, size, id, effect.group))
            self._keep_within_limits()

    def _remove_cleared(self, effect: RedrawEffect) -> None:
        if cleared := set(effect.replaces) - {effect.group}:
            self._displays = [display for display in self._displays if display.group not in cleared]
            if any(group.is_in_cell for group in cleared):
                self.dropped = 0
                for stream in self.streams.values():
                    stream.clear()

    def _keep_within_limits(self) -> None:
        while len(self._displays) > MAX_OUTPUTS or sum(display.size for display in self._displays) > MAX_OUTPUT_BYTES:
            del self._displays[(len(self._displays) - 1) // 2]
            self.dropped += 1
