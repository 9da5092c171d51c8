"""Markdown as HTML. The frontend would render it with its raw HTML intact, so we render it first."""

import functools
from html import escape
from typing import Any

MAX_BYTES = 2 << 20


def to_html(text: str) -> str:
    return as_text(text) if len(text) > MAX_BYTES else str(_renderer().render(text))


def as_text(text: str) -> str:
    return f"<pre>{escape(text, quote=False)}</pre>"


@functools.cache
def _renderer() -> Any:
    from markdown_it import MarkdownIt
    from mdit_py_plugins.amsmath import amsmath_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def formula(tex: str, options: dict[str, Any]) -> str:
        """Back between its dollars, untouched by Markdown, for the frontend's MathJax."""
        dollars = "$$" if options["display_mode"] else "$"
        return escape(f"{dollars}{tex}{dollars}")

    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return markdown.use(dollarmath_plugin, double_inline=True, renderer=formula).use(amsmath_plugin)
