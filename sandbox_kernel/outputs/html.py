"""Where HTML goes: into the page itself if that loses nothing, or else into a frame if the level allows one."""

import hashlib

from . import frames, tex
from .context import Context

_MAX_REMEMBERED = 10_000


def make_safe(source: str, context: Context, is_markdown: bool = False) -> str:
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


def _place(source: str, context: Context, is_markdown: bool) -> str:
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
