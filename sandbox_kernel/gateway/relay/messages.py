"""Jupyter's messages: parsing, making and signing them, and truncating those that are too large."""

import hmac
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import msgspec

MAX_VALUES = 1_000_000
"""The most JSON values in one part. Decoding holds the GIL, and takes about 100 bytes for even the shortest value."""

DELIMITER = b"<IDS|MSG>"

_COUNT_STEP = 256 * 1024
_SESSION = uuid.uuid4().hex
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class BadMessage(Exception):
    """A message is malformed, or its signature is wrong."""


class TooLarge(Exception):
    """A message has too many values to decode."""


class Signer:
    """Signs messages with an HMAC. With an empty key, signatures are empty and are not checked."""

    def __init__(self, key: str, scheme: str = "hmac-sha256") -> None:
        """Raise ValueError for a scheme that Python lacks."""
        self._keyed = hmac.new(key.encode(), digestmod=scheme.removeprefix("hmac-")) if key else None

    def sign(self, parts: Sequence[bytes]) -> bytes:
        if self._keyed is None:
            return b""
        digest = self._keyed.copy()
        for part in parts:
            digest.update(part)
        return digest.hexdigest().encode()


@dataclass
class Message:
    """A Jupyter message, both as its raw parts and parsed."""

    route: list[bytes]
    """Routing identities, or on iopub the topic."""
    parts: list[bytes]
    """The header, the parent's header, the metadata and the content, as JSON."""
    buffers: list[bytes]
    header: dict[str, Any]
    parent: dict[str, Any]
    content: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.header["msg_id"])

    @property
    def parent_id(self) -> object:
        """The id of the request that this message is about. It has not been checked, and may be of any type."""
        return self.parent.get("msg_id")

    @property
    def type(self) -> str:
        return str(self.header["msg_type"])

    @property
    def is_idle(self) -> bool:
        return self.type == "status" and self.content.get("execution_state") == "idle"

    @classmethod
    def parse(cls, frames: list[bytes], signer: Signer) -> Self:
        """Parse frames and check their signature. Raise BadMessage or TooLarge."""
        try:
            split = frames.index(DELIMITER)
            signature = frames[split + 1]
            parts = frames[split + 2 : split + 6]
            expected = signer.sign(parts)
            if expected and not hmac.compare_digest(signature, expected):
                raise BadMessage("its signature is wrong")
            header, parent, _, content = map(_decode_object, parts)
        except (ValueError, IndexError, RecursionError) as error:
            raise BadMessage("it is malformed") from error
        if not isinstance(header.get("msg_type"), str) or not isinstance(header.get("msg_id"), str):
            raise BadMessage("it has no type or no id")
        return cls(frames[:split], parts, frames[split + 6 :], header, parent, content)

    @classmethod
    def make(cls, type: str, content: dict[str, Any], parent: Mapping[str, Any], route: Sequence[bytes] = ()) -> Self:
        """Make a message that the gateway itself sends."""
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": type,
            "session": _SESSION,
            "username": "sandbox",
            "date": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            "version": "5.3",
        }
        parts = [_encode(part) for part in (header, parent, {}, content)]
        return cls(list(route), parts, [], header, dict(parent), content)

    def metadata(self) -> dict[str, Any]:
        try:
            return _decode(self.parts[2])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return {}

    def rewritten(self, content: dict[str, Any]) -> Self:
        """Return a copy with this content.

        Every part is encoded again from its parsed form, so that no other parser can find more in it, such as a
        repeated key.
        """
        parts = [*map(_encode, (self.header, self.parent, _decode_object(self.parts[2]), content))]
        return type(self)(self.route, parts, self.buffers, self.header, self.parent, content)

    def frames(self, signer: Signer) -> list[bytes]:
        return [*self.route, DELIMITER, signer.sign(self.parts), *self.parts, *self.buffers]


def _encode(part: object) -> bytes:
    try:
        return msgspec.json.encode(part)
    except UnicodeEncodeError:
        return json.dumps(part).encode()


def _has_too_many_values(part: bytes) -> bool:
    if _count_separators(part) < MAX_VALUES:
        return False
    unescaped = part.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_VALUES:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return _count_separators(outside_strings) >= MAX_VALUES


def _count_separators(text: bytes) -> int:
    """Count the characters that can come before a JSON value.

    Each span is searched before it is counted, since `find` is twenty times faster and a Base64 image has none.
    """
    spans = ((mark, at, at + _COUNT_STEP) for at in range(0, len(text), _COUNT_STEP) for mark in b",[{")
    return sum(text.count(*span) for span in spans if text.find(*span) >= 0)


def _decode_object(part: bytes) -> dict[str, Any]:
    if len(part) >= MAX_VALUES and _has_too_many_values(part):
        raise TooLarge
    try:
        return _decode(part)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Jupyter's own packer lets NaN, lone surrogates and stray bytes through, and its unpacker takes them.
        value = json.loads(part.decode(errors="replace"))
        if not isinstance(value, dict | None):
            raise ValueError("not an object") from None
        return value or {}


_MAX_TEXT_BYTES = 8000
_SCAN_STEP = 1 << 16
_SCAN_OVERLAP = 300
# Inside a JSON string every quote has a backslash before it, so these match keys only.
_FIELD = re.compile(rb'"(status|ename|execution_count)": ?(?:"([\w.]{1,200})"|(\d{1,9})\D)')
_TEXT = re.compile(rb'"(evalue|traceback)": ?\[?"')
_STRINGS = re.compile(rb'(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|", ?"(?!\w+":))*')


class TruncatedMessage:
    """Collects a few fields from the content of a message that is too large to hold.

    They are enough for a failure to be shown and for a request to be answered.
    """

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}
        self._texts: dict[str, bytes] = {}
        self._recent = b""

    def add(self, piece: bytes) -> None:
        """Scan the next piece of the content."""
        for start in range(0, len(piece), _SCAN_STEP):
            self._scan(piece[start : start + _SCAN_STEP])

    def content(self, type: str) -> dict[str, Any]:
        """Return a short content for an error or a reply of this type."""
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

    def _scan(self, piece: bytes) -> None:
        for name, text in self._texts.items():
            self._texts[name] = text + piece[: _MAX_TEXT_BYTES - len(text)]
        window = self._recent + piece
        self._recent = window[-_SCAN_OVERLAP:]
        for key, word, number in _FIELD.findall(window):
            self._fields.setdefault(key.decode(), word.decode() or int(number))
        for found in _TEXT.finditer(window):
            if (name := found[1].decode()) not in self._texts:
                self._texts[name] = window[found.end() : found.end() + _MAX_TEXT_BYTES]

    def _strings(self, name: str) -> list[str]:
        whole = _STRINGS.match(self._texts.get(name, b""))
        assert whole
        return list(json.loads(f'["{whole[0].decode(errors="replace")}"]', strict=False))


class Skipped(Exception):
    """A message was too large to read. The connection can still be used."""

    def __init__(self, frames: list[bytes], truncated: TruncatedMessage) -> None:
        self.frames = frames
        """The frames that came before the limit."""
        self.truncated = truncated


def salvage(frames: list[bytes], truncated: TruncatedMessage) -> Message | None:
    """Return a short form of an error or a reply, or None for any other message. Raise BadMessage.

    The signature cannot be checked, and need not be: any process that can write to this connection can read the key.
    """
    if DELIMITER not in frames:
        return None
    content_index = frames.index(DELIMITER) + 5
    if sum(map(len, frames[:content_index])) > _SCAN_STEP:
        return None
    message = Message.parse([*frames[:content_index], b"{}"], Signer(""))
    if message.type != "error" and not message.type.endswith("_reply"):
        return None
    if content_index < len(frames):
        truncated = TruncatedMessage()
        truncated.add(frames[content_index])
    return message.rewritten(truncated.content(message.type))
