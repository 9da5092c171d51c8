"""What a saved folder holds: each path, with its mode, its time, and its content's digest."""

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
"""Of the manifest itself."""
MAX_SIZE = 1 << 40
DIGEST = re.compile("[0-9a-f]{64}")


class ManifestEntry(NamedTuple):
    kind: Literal["file", "folder", "link"]
    mode: int
    size: int
    modified: int
    """In nanoseconds."""
    content: str
    """A file's SHA-256, or a link's text."""


Manifest = dict[str, ManifestEntry]
"""Sorted by path, so each folder comes before what it holds."""


def entry(
    kind: Literal["file", "folder", "link"], mode: int, size: int, modified: int, content: str = ""
) -> ManifestEntry:
    """Never setuid, and never closed to its owner."""
    mode = mode & 0o777 | (0o700 if kind == "folder" else 0o400)
    return ManifestEntry(kind, mode, size if kind == "file" else 0, min(max(modified, 0), (1 << 63) - 1), content)


def size_of(manifest: Manifest) -> int:
    return sum(found.size for found in manifest.values())


def contents_of(manifest: Manifest) -> dict[str, ManifestEntry]:
    """By digest, in the order of first mention."""
    return {found.content: found for found in manifest.values() if found.kind == "file"}


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest, separators=(",", ":")).encode()


def decode(data: bytes) -> Manifest:
    """Raises ValueError unless it could be unpacked in a new folder with nothing landing outside."""
    manifest = msgspec.convert(json.loads(data), Manifest)
    if len(manifest) > MAX_ENTRIES or list(manifest) != sorted(manifest) or size_of(manifest) > MAX_SIZE:
        raise ValueError("its list of files is too long, or out of order")
    for path, found in manifest.items():
        folder, slash, name = path.rpartition("/")
        has_place = not slash or (folder in manifest and manifest[folder].kind == "folder")
        is_name = name not in ("", ".", "..") and _is_text(name, 255) and fits(path)
        has_content = DIGEST.fullmatch(found.content) if found.kind == "file" else _is_text(found.content, 4095)
        if not (has_place and is_name and has_content and found.size >= 0 and found == entry(*found)):
            raise ValueError(f"it has a wrong entry for {printable(path, 200)}")
    return manifest


def fits(path: str) -> bool:
    return len(os.fsencode(path)) <= MAX_PATH and path.count("/") < MAX_DEPTH


def too_large(place: str) -> SandboxError:
    limits = f"{MAX_ENTRIES:,} files or 1 TiB, or a path has more than {MAX_DEPTH} parts or {MAX_PATH:,} bytes"
    return SandboxError("too_large", printable(f"{place} cannot be saved: it has more than {limits}."), "Remove some.")


def _is_text(text: str, most: int) -> bool:
    """No two texts may stand for the same bytes."""
    raw = os.fsencode(text)
    return b"\0" not in raw and len(raw) <= most and os.fsdecode(raw) == text
