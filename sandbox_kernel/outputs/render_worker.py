"""What the renderer's process runs."""

import contextlib
import functools
import hashlib
import marshal
import re
import resource
import signal
import sys
from html import escape
from typing import Any, Literal

from . import css, tex

Verdict = Literal["static", "active", "complex"]

MAX_INLINE_TAGS = 200_000
MAX_INLINE_DEPTH = 500
MAX_STYLE_BYTES = 2 << 20

_TAGS = """
    a abbr address article aside audio b bdi bdo big blockquote br caption center cite code col colgroup dd del
    details dfn div dl dt em figcaption figure font footer h1 h2 h3 h4 h5 h6 header hr i img input ins kbd label li
    main mark meter nav ol p pre progress q rp rt ruby s samp section small source span strike strong sub summary sup
    table tbody td tfoot th thead time tr tt u ul var video
"""
_ATTRIBUTES = """
    align alt bgcolor border cellpadding cellspacing checked class color colspan controls dir disabled face for height
    hidden id lang loop max min muted open reversed rowspan scope size span start style title type valign value width
"""
_VOID = {"br", "col", "hr", "img", "input", "link", "meta", "source", "wbr", "p", "li", "td", "th", "tr"}
_TAG = re.compile(r"<(/?)([A-Za-z][A-Za-z0-9]*)")
# Only a guess at whether sanitising would lose something. Safety does not rest on it.
_ACTIVE = re.compile(
    r"<(script|iframe|svg|canvas|form|object|embed|link|button|select|textarea|math)\b"
    r"|<[a-z][^<>]{0,2000}?\s(on[a-z]+\s*=|src\s*=\s*+[\"']?\s*(https?:)?//)"
    r"|url\(\s*[\"']?(https?:)?//|@import",
    re.IGNORECASE,
)
_STYLE_START, _STYLE_END = re.compile(r"<style\b[^<>]*>", re.IGNORECASE), re.compile(r"</style", re.IGNORECASE)
_MEDIA = re.compile(r"data:(image|audio|video)/", re.IGNORECASE)
_RELATIVE = re.compile(r"(?!.*(\.\.|%2e|%5c))[\w.][\w./ %+,@()~-]*", re.IGNORECASE)
# The frontend's own classes carry its styles and its event handlers.
_RESERVED_CLASS = re.compile(r"(jp|lm|p|cm)-", re.IGNORECASE)


def classify(source: str) -> Verdict:
    if _is_too_complex(source):
        return "complex"
    return "active" if _ACTIVE.search(source) else "static"


def sanitise(source: str, links: bool) -> str:
    import nh3

    def check(tag: str, attribute: str, value: str) -> str | None:
        if attribute == "style":
            return css.declarations(value) if len(value) < css.MAX_VALUE_LENGTH else None
        if attribute in ("id", "for"):
            return css.ID_PREFIX + value
        if attribute == "class":
            return " ".join(name for name in value.split() if not _RESERVED_CLASS.match(name))
        if attribute == "src":
            return value if _MEDIA.match(value) or _RELATIVE.fullmatch(value) else None
        if attribute == "href":
            external = links and value.lower().startswith(("https://", "http://", "mailto:"))
            return value if external or _RELATIVE.fullmatch(value) else None
        if attribute == "type" and tag == "input":
            return "checkbox"  # they fold sections; a text field could ask for a password
        return value

    body = nh3.clean(
        source,
        tags=set(_TAGS.split()),
        clean_content_tags={"script", "style", "title", "svg", "math", "iframe", "noscript", "textarea", "select"},
        attributes={
            "*": set(_ATTRIBUTES.split()),
            "a": {"href"},
            **{t: {"src"} for t in ("img", "audio", "video", "source")},
        },
        attribute_filter=check,
        set_tag_attribute_values={"a": {"target": "_blank"}, "input": {"type": "checkbox"}},
        url_schemes={"http", "https", "mailto", "data"},
    )
    styles = _styles(source)
    scope = "sandbox-" + hashlib.sha256(styles.encode(errors="replace")).hexdigest()[:12]
    sheet = f"<style>{css.stylesheet(styles, '.' + scope)}</style>" if styles else ""
    # Paint containment clips everything inside, and is what `position: fixed` is then relative to.
    # The guest's rules reach the inner element at most, so they cannot undo that.
    box = '<div style="contain:paint;overflow-x:auto">'
    return f'{box}{sheet}<div class="{scope}">{tex.defuse(body)}</div></div>'


def _styles(source: str) -> str:
    found, position = [], 0
    while (start := _STYLE_START.search(source, position)) and (end := _STYLE_END.search(source, start.end())):
        found.append(source[start.end() : end.start()])
        position = end.end()
    return "\n".join(found)[:MAX_STYLE_BYTES]


def _is_too_complex(source: str) -> bool:
    """An HTML parser's time grows with the square of the nesting."""
    if source.count("<") > MAX_INLINE_TAGS:
        return True
    open_tags: list[str] = []
    for closing, name in _TAG.findall(source):
        name = name.lower()
        if not closing and name not in _VOID:
            open_tags.append(name)
            if len(open_tags) > MAX_INLINE_DEPTH:
                return True
        elif closing and open_tags and open_tags[-1] == name:
            open_tags.pop()
    return False


MAX_MARKDOWN_BYTES = 2 << 20


def markdown_to_html(text: str) -> str:
    return preformatted(text) if len(text) > MAX_MARKDOWN_BYTES else str(_renderer().render(text))


def preformatted(text: str) -> str:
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


MAX_MEMORY = 1 << 30
_MAX_GROWTH = 16 << 20


def serve(seconds: float) -> None:
    """Ends when its input does, and at any limit."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it has a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    while True:
        question = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        marshal.dump(_render(*question), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _render(source: str, is_markdown: bool, framed: bool) -> tuple[Verdict, str]:
    page = markdown_to_html(source) if is_markdown else source
    verdict = classify(page)
    if verdict == "static" or not framed:
        page = "" if verdict == "complex" else sanitise(page, links=framed)
    if len(page) > len(source) + _MAX_GROWTH:
        raise MemoryError
    return verdict, page
