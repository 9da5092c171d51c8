"""What code displayed, as a model can take it. It is all the guest's, and so checked and bounded."""

import base64
import re
from typing import Any

from mcp_types import ImageContent

MAX_IMAGES = 8
MAX_BYTES = 600_000
"""Of all together. In Base64, and with the text, a result then fits the 1 MiB that clients take in one message."""

# A model's API refuses a whole request for one image that is not what it claims to be.
_BEGINNINGS = {"image/png": rb"\x89PNG\r\n\x1a\n", "image/jpeg": rb"\xff\xd8\xff", "image/gif": rb"GIF8[79]a"}
_READABLE = ("text/plain", "text/markdown", "application/json")


def separate(outputs: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[ImageContent], list[str]]:
    """The outputs with only their readable forms, their images, and a notice for each kind that was left out."""
    kept, images, notices, room = [], list[ImageContent](), [], MAX_BYTES
    for output in outputs:
        others = sorted(output.keys() - _READABLE)[:10]
        kept.append({kind: output[kind] for kind in _READABLE if kind in output} | dict.fromkeys(others, "[left out]"))
        if (kind := next((kind for kind in _BEGINNINGS if kind in output), None)) is None:
            continue
        if (data := _decoded(kind, output[kind])) is None:
            notices.append(f"An image was left out: it is not valid {kind}.")
        elif len(data) > room or len(images) == MAX_IMAGES:
            notices.append(
                f"An image was left out: a result holds {MAX_IMAGES}, and {MAX_BYTES // 1000} kB. "
                "Show fewer or smaller ones."
            )
        else:
            room -= len(data)
            images.append(ImageContent(data=base64.b64encode(data).decode(), mime_type=kind))
            kept[-1][kind] = f"[image {len(images)}]"
    return kept, images, list(dict.fromkeys(notices))


def _decoded(kind: str, value: object) -> bytes | None:
    try:
        data = base64.b64decode(value) if isinstance(value, str) else b""
    except ValueError:
        return None
    return data if re.match(_BEGINNINGS[kind], data) else None
