"""The manifest of a saved folder: each path, with its mode, its time and its content's digest."""

import json
import os
import re
from typing import Literal, NamedTuple

import msgspec

from ...errors import SandboxError
from ...hostfs.safe_dir import MAX_DEPTH
from ...text import printable

MAX_ENTRIES = 500_000
MAX_PATH = 3500
MAX_BYTES = 128 << 20
"""The limit on the encoded manifest itself."""
MAX_SIZE = 1 << 40
"""The limit on the total size of its files."""
DIGEST = re.compile("[0-9a-f]{64}")


class ManifestEntry(NamedTuple):
    kind: Literal["file", "folder", "link"]
    mode: int
    size: int
    modified: int
    """In nanoseconds."""
    content: str
    """A file's SHA-256, or a symlink's target."""


Manifest = dict[str, ManifestEntry]
"""Entries sorted by path, so each folder comes before its content."""


def entry(
    kind: Literal["file", "folder", "link"], mode: int, size: int, modified: int, content: str = ""
) -> ManifestEntry:
    """Return a normalized entry. Its mode has no setuid or setgid bit, and always lets the owner read it."""
    mode = mode & 0o777 | (0o700 if kind == "folder" else 0o400)
    return ManifestEntry(kind, mode, size if kind == "file" else 0, min(max(modified, 0), (1 << 63) - 1), content)


def size_of(manifest: Manifest) -> int:
    return sum(item.size for item in manifest.values())


def contents_of(manifest: Manifest) -> dict[str, ManifestEntry]:
    """Return an entry for each distinct file content, by digest, in the order of first mention."""
    return {item.content: item for item in manifest.values() if item.kind == "file"}


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest, separators=(",", ":")).encode()


def decode(data: bytes) -> Manifest:
    """Parse a manifest that may be hostile. Raise ValueError unless unpacking it would stay inside a new folder."""
    manifest = msgspec.convert(json.loads(data), Manifest)
    if len(manifest) > MAX_ENTRIES or list(manifest) != sorted(manifest) or size_of(manifest) > MAX_SIZE:
        raise ValueError("its list of files is too long, or out of order")
    for path, item in manifest.items():
        folder, slash, name = path.rpartition("/")
        has_parent = not slash or (folder in manifest and manifest[folder].kind == "folder")
        is_name = name not in ("", ".", "..") and _is_valid_text(name, 255) and fits(path)
        has_content = DIGEST.fullmatch(item.content) if item.kind == "file" else _is_valid_text(item.content, 4095)
        if not (has_parent and is_name and has_content and item.size >= 0 and item == entry(*item)):
            raise ValueError(f"it has a wrong entry for {printable(path, 200)}")
    return manifest


def fits(path: str) -> bool:
    """Return True if a path is short and shallow enough for a manifest."""
    return len(os.fsencode(path)) <= MAX_PATH and path.count("/") < MAX_DEPTH


def too_large(shown_as: str) -> SandboxError:
    limits = f"{MAX_ENTRIES:,} files or 1 TiB, or a path has more than {MAX_DEPTH} parts or {MAX_PATH:,} bytes"
    message = printable(f"{shown_as} cannot be saved: it has more than {limits}.")
    return SandboxError("too_large", message, "Remove some files, and try again.")


def _is_valid_text(text: str, max_bytes: int) -> bool:
    """Return True if `text` can be a name or a symlink's target, and no other text encodes to the same bytes."""
    raw = os.fsencode(text)
    return b"\0" not in raw and len(raw) <= max_bytes and os.fsdecode(raw) == text
