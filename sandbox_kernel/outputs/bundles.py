"""MIME bundles: one output in several forms, of which the frontend picks the richest."""

import base64
import hashlib
import string
from collections.abc import Callable
from typing import Any

from ..policy import previews
from ..text import quoted
from ..views.ports import PREVIEW_TYPE
from . import frames, tex
from .context import FilterContext

_MAX_REMEMBERED = 10_000


def filter_html(source: str, context: FilterContext, is_markdown: bool = False) -> str:
    """What this made before passes as it is: an Output widget's content goes to the kernel and comes back."""
    if not is_markdown and _digest(source) in context.made:
        return source
    page = _place(source, context, is_markdown)
    if len(context.made) >= _MAX_REMEMBERED:
        context.made.clear()
    context.made.add(_digest(page))
    return page


def _digest(page: str) -> bytes:
    return hashlib.sha256(page.encode(errors="surrogatepass")).digest()


def _place(source: str, context: FilterContext, is_markdown: bool) -> str:
    if not is_markdown:
        if "<" not in source and "&" not in source:
            return tex.defuse(source)
        if context.allows_frames and "<script" in source:
            return frames.frame(source, context)
    verdict, page = context.renderer.render(source, is_markdown, context.allows_frames)
    if verdict != "static":
        if context.allows_frames:
            return frames.frame(page, context)
        what = "Very large HTML" if verdict == "complex" else "A script, form or remote content in HTML"
        context.held_back(what, "framed")
    context.spend(len(page))
    return page


WIDGET = "application/vnd.jupyter.widget-view+json"

_RASTER = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp")
_AS_HTML = ("text/html", "text/markdown", "image/svg+xml", "application/javascript", "text/javascript")
_BASE64 = f"{string.ascii_letters}{string.digits}+/=\r\n".encode()
_PIECE = 64 * 1024
_OPTIONS = {"width": int | float, "height": int | float, "unconfined": bool, "expanded": bool}

IsWidget = Callable[[object], bool]


def filter_output(content: dict[str, Any], context: FilterContext, is_widget: IsWidget) -> dict[str, Any]:
    """`content`, with its `data` and `metadata` replaced by safe ones."""
    data, metadata = as_dict(content.get("data")), as_dict(content.get("metadata"))
    safe: dict[str, Any] = {}
    texts = {kind: text for kind, value in data.items() if (text := as_text(value)) is not None}
    if "text/plain" in texts:
        safe["text/plain"] = texts["text/plain"]
    if "text/latex" in texts:
        safe["text/latex"] = tex.defuse(texts["text/latex"])
    safe |= {kind: texts[kind] for kind in _RASTER if kind in texts and _is_base64(texts[kind])}
    if "application/json" in data:
        safe["application/json"] = data["application/json"]
    view = as_dict(data.get(WIDGET))
    if is_widget(view.get("model_id")):
        safe[WIDGET] = {"model_id": view["model_id"], "version_major": 2, "version_minor": 0}
    if PREVIEW_TYPE in data and (preview := _preview(as_dict(data[PREVIEW_TYPE]), context)):
        safe[PREVIEW_TYPE] = preview
    kind = next((kind for kind in _AS_HTML if kind in texts), None)
    if kind and (page := _to_html(kind, texts[kind], context)):
        safe["text/html"] = page
    # A type that we do not know needs no notice if a rich form of the same output is shown.
    unknown = [kind for kind in data if kind not in (*safe, *_AS_HTML, WIDGET, PREVIEW_TYPE)]
    if unknown and set(safe) <= {"text/plain"}:
        context.held_back(f"An output of type {quoted(unknown[0])}")
    options = {kind: _options(metadata[kind]) for kind in safe if kind in metadata}
    return {**content, "data": safe, "metadata": _options(metadata) | options}


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str | None:
    """Text may come as a list of lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    if not isinstance(value, str):
        return None
    return value if value.isascii() else value.encode(errors="replace").decode()


def _is_base64(text: str) -> bool:
    """In pieces, which stay in the processor's cache and let other threads run."""
    return not any(text[at : at + _PIECE].encode().translate(None, _BASE64) for at in range(0, len(text), _PIECE))


def _to_html(kind: str, text: str, context: FilterContext) -> str | None:
    if kind == "image/svg+xml":  # as an image, it can neither run scripts nor load anything
        return f'<img src="data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}">'
    if kind == "text/markdown":
        return filter_html(text, context, is_markdown=True)
    if kind != "text/html":
        if not context.allows_frames:
            context.held_back("A JavaScript output", "framed")
            return None
        text = frames.script_page(text)
    return filter_html(text, context)


def _preview(given: dict[str, Any], context: FilterContext) -> dict[str, Any] | None:
    id, port = given.get("id"), given.get("port")
    if not context.allows_frames:
        context.held_back("A preview", "framed")
    elif isinstance(id, str) and previews.ID.fullmatch(id) and type(port) is int and 0 < port < 65536:
        return {"id": id, "port": port}
    return None


def _options(metadata: object) -> dict[str, Any]:
    """Not `isolated`, among others: it makes the frontend use a frame with no sandbox."""
    given = as_dict(metadata)
    kept = {key: value for key, value in given.items() if key in _OPTIONS and isinstance(value, _OPTIONS[key])}
    if given.get("needs_background") in ("light", "dark"):
        kept["needs_background"] = given["needs_background"]
    return kept
