"""Where HTML goes: into the page itself if that loses nothing, or else into a frame if the level allows one."""

from . import frames, tex
from .context import Context


def make_safe(source: str, context: Context, is_markdown: bool = False) -> str:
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
