"""What is kept of a message that is too large, so that a failure still shows and a request is still answered."""

import json
import re
from typing import Any

from .messages import DELIMITER, Message, Signer

_KEPT = 8000
_STEP = 1 << 16
_OVERLAP = 300
# Inside a JSON string every quote has a backslash before it, so these match keys only.
_FIELD = re.compile(rb'"(status|ename|execution_count)": ?(?:"([\w.]{1,200})"|(\d{1,9})\D)')
_TEXT = re.compile(rb'"(evalue|traceback)": ?\[?"')
_STRINGS = re.compile(rb'(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|", ?"(?!\w+":))*')


class TruncatedMessage:
    """Picks a few fields out of a message's content as it goes by, without holding it."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}
        self._texts: dict[str, bytes] = {}
        self._recent = b""

    def add(self, piece: bytes) -> None:
        for start in range(0, len(piece), _STEP):
            self._look(piece[start : start + _STEP])

    def content(self, type: str) -> dict[str, Any]:
        error = {
            "ename": str(self._fields.get("ename", "Error")),
            "evalue": "".join(self._strings("evalue")),
            "traceback": self._strings("traceback"),
        }
        if type == "error":
            return error
        reply = {"status": "ok", "execution_count": self._fields.get("execution_count", 0)}
        # Any other reply is of no use without the rest of it.
        succeeded = type == "execute_reply" and self._fields.get("status") == "ok"
        return reply if succeeded else {**reply, "status": "error", **error}

    def _look(self, piece: bytes) -> None:
        for name, text in self._texts.items():
            self._texts[name] = text + piece[: _KEPT - len(text)]
        window = self._recent + piece
        self._recent = window[-_OVERLAP:]
        for key, word, number in _FIELD.findall(window):
            self._fields.setdefault(key.decode(), word.decode() or int(number))
        for found in _TEXT.finditer(window):
            if (name := found[1].decode()) not in self._texts:
                self._texts[name] = window[found.end() : found.end() + _KEPT]

    def _strings(self, name: str) -> list[str]:
        whole = _STRINGS.match(self._texts.get(name, b""))
        assert whole
        return list(json.loads(f'["{whole[0].decode(errors="replace")}"]', strict=False))


class Skipped(Exception):
    """A message was too large to take in. The connection is still good."""

    def __init__(self, frames: list[bytes], remains: TruncatedMessage) -> None:
        self.frames = frames
        """Those that came before the limit."""
        self.remains = remains


def salvage(frames: list[bytes], remains: TruncatedMessage) -> Message | None:
    """A short form of an error or a reply, or None for anything else. Raises BadMessage.

    Its signature cannot be checked, and need not be: whatever can write to this connection can read the key.
    """
    if DELIMITER not in frames:
        return None
    content = frames.index(DELIMITER) + 5
    if sum(map(len, frames[:content])) > _STEP:
        return None
    message = Message.parse([*frames[:content], b"{}"], Signer(""))
    if message.type != "error" and not message.type.endswith("_reply"):
        return None
    if content < len(frames):
        remains = TruncatedMessage()
        remains.add(frames[content])
    return message.rewritten(remains.content(message.type))
