"""Removes everything from TeX, CSS and HTML that could run code, load something, or affect the rest of the page.

`renderer` sends this file's source to a child process and calls `serve_sanitizer` there, so it must not import any
other module of this package.
"""

import contextlib
import functools
import hashlib
import marshal
import re
import resource
import signal
import sys
from collections.abc import Iterable
from html import escape
from typing import Any, Literal

Verdict = Literal["static", "active", "complex"]
_MAX_MEMORY = 1 << 30
_MAX_GROWTH = 16 << 20
_MAX_MARKDOWN_BYTES = 2 << 20

_TEX_DELIMITERS = ("$", "\\(", "\\[", "\\begin", "\\ref", "\\eqref")
_TEX_PIECE_LENGTH = 1 << 16
# These commands set links, styles, ids or attributes, or load more commands.
_UNSAFE_TEX = re.compile(
    r"\\(?=(href|style|class|cssId|data|mmlToken|bbox|fcolorbox|unicode|require|setOptions|includegraphics)(?![A-Za-z]))"
)


def defuse_tex(text: str) -> str:
    """Disable unsafe TeX commands with an invisible character, in text that MathJax would process.

    MathJax runs in the page itself, on LaTeX outputs and on the text of HTML and of widgets' labels.
    """
    if not any(delimiter in text for delimiter in _TEX_DELIMITERS):
        return text
    # Work in pieces, since a regular expression holds the interpreter's lock until it is done.
    pieces = []
    start = 0
    while (end := text.find("\\", start + _TEX_PIECE_LENGTH)) > 0:
        pieces.append(text[start:end])
        start = end
    return "".join(_UNSAFE_TEX.sub("\\\\\u2060", piece) for piece in (*pieces, text[start:]))


_ID_PREFIX = "sandbox-"
"""Keeps a guest's ids apart from the page's own, which scripts and styles look up."""

_MAX_CSS_VALUE_LENGTH = 10_000
_MAX_CSS_DEPTH = 20
# Only functions that are known to load nothing. `image-set("…")`, for one, loads an image without url().
_SAFE_CSS_FUNCTIONS = re.compile(
    r"rgba?|hsla?|hwb|(ok)?(lab|lch)|color(-mix)?|light-dark|var|calc|min|max|clamp|minmax|repeat|fit-content"
    r"|(-webkit-|-moz-)?(repeating-)?(linear|radial|conic)-gradient|(translate|scale|rotate|skew)[xyz]?|matrix"
    r"|counters?|cubic-bezier|steps|blur|brightness|contrast|grayscale|invert|opacity|saturate|drop-shadow|rect"
)
# Anchors tie a box to elements outside its container, and view transitions lift it above the page.
_PAGE_WIDE = re.compile(r"anchor|view-transition|behavior|binding")


def _sanitize_style_attribute(text: str) -> str:
    import tinycss2

    return _safe_declarations(tinycss2.parse_blocks_contents(text, skip_comments=True, skip_whitespace=True))


def sanitize_stylesheet(text: str, scope: str) -> str:
    """Return the safe rules, with each selector limited to `scope`. The result may go inside a <style> element."""
    import tinycss2

    rules = tinycss2.parse_stylesheet(text, skip_comments=True, skip_whitespace=True)
    return _safe_rules(rules, scope, 0).replace("<", "\\3c ")


def is_inert_css(text: str) -> bool:
    """Return whether a CSS property's value loads nothing."""
    import tinycss2

    return len(text) < _MAX_CSS_VALUE_LENGTH and _are_inert(tinycss2.parse_component_value_list(text), 0)


def _safe_rules(rules: Iterable[Any], scope: str, depth: int) -> str:
    import tinycss2

    kept = []
    for rule in rules:
        if rule.type == "qualified-rule" and (selectors := _safe_selectors(rule.prelude, scope)):
            body = tinycss2.parse_blocks_contents(rule.content, skip_comments=True, skip_whitespace=True)
            kept.append(f"{selectors}{{{_safe_declarations(body)}}}")
        elif rule.type == "at-rule" and rule.lower_at_keyword == "media" and rule.content and depth < 3:
            condition = tinycss2.serialize(rule.prelude)
            if re.fullmatch(r"[\w\s(),:.-]*", condition):
                inner = tinycss2.parse_rule_list(rule.content, skip_comments=True, skip_whitespace=True)
                kept.append(f"@media {condition}{{{_safe_rules(inner, scope, depth + 1)}}}")
    return "\n".join(kept)


def _safe_selectors(prelude: list[Any], scope: str) -> str:
    import tinycss2

    if not _are_well_formed(prelude, 0):
        return ""
    groups: list[list[Any]] = [[]]
    for token in prelude:
        if token == ",":
            groups.append([])
        elif token.type == "hash":
            groups[-1].append(tinycss2.ast.HashToken(0, 0, _ID_PREFIX + token.value, True))
        else:
            groups[-1].append(token)
    scoped = []
    for selector in (tinycss2.serialize(group).strip() for group in groups):
        if selector.lower() in (":root", "html", "body"):
            scoped.append(scope)
        # A selector that starts with + or ~ would match beside the scope, not inside it.
        elif re.match(r"[\w.#*:\[]", selector):
            scoped.append(f"{scope} {selector}")
    return ",".join(scoped)


def _safe_declarations(items: Iterable[Any]) -> str:
    return ";".join(
        item.serialize()
        for item in items
        if item.type == "declaration" and not _PAGE_WIDE.search(item.lower_name) and _are_inert(item.value, 0)
    )


def _are_inert(tokens: list[Any], depth: int) -> bool:
    if not _are_well_formed(tokens, depth):
        return False
    for token in tokens:
        if token.type == "url" and not token.value.startswith("data:image/"):
            return False
        if token.type == "function" and token.lower_name == "url":
            if [part.type for part in token.arguments] != ["string"] or token.arguments[0].value[:11] != "data:image/":
                return False
        elif token.type == "function" and not _SAFE_CSS_FUNCTIONS.fullmatch(token.lower_name):
            return False
        if not _are_inert(_children(token), depth + 1):
            return False
    return True


def _are_well_formed(tokens: list[Any], depth: int) -> bool:
    """Return False for tokens that a browser might end, or recover from, at another place than our parser did."""
    return depth < _MAX_CSS_DEPTH and all(
        token.type not in ("error", "{} block")
        and token not in (";", "\\")
        and _are_well_formed(_children(token), depth + 1)
        for token in tokens
    )


def _children(token: Any) -> list[Any]:
    return list(getattr(token, "arguments", None) or getattr(token, "content", None) or ())


_MAX_INLINE_TAGS = 200_000
_MAX_INLINE_DEPTH = 500
_MAX_STYLE_BYTES = 2 << 20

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
# This only guesses whether sanitizing would remove something. Safety does not depend on it.
_ACTIVE = re.compile(
    r"<(script|iframe|svg|canvas|form|object|embed|link|button|select|textarea|math)\b"
    r"|<[a-z][^<>]{0,2000}?\s(on[a-z]+\s*=|src\s*=\s*+[\"']?\s*(https?:)?//)"
    r"|url\(\s*[\"']?(https?:)?//|@import",
    re.IGNORECASE,
)
_STYLE_START = re.compile(r"<style\b[^<>]*>", re.IGNORECASE)
_STYLE_END = re.compile(r"</style", re.IGNORECASE)
_MEDIA = re.compile(r"data:(image|audio|video)/", re.IGNORECASE)
_RELATIVE = re.compile(r"(?!.*(\.\.|%2e|%5c))[\w.][\w./ %+,@()~-]*", re.IGNORECASE)
# The frontend's own classes carry its styles and its event handlers.
_RESERVED_CLASS = re.compile(r"(jp|lm|p|cm)-", re.IGNORECASE)


def classify(source: str) -> Verdict:
    """Return "complex" for HTML that is too large to parse, "active" if it needs a frame, and otherwise "static"."""
    if _is_too_complex(source):
        return "complex"
    return "active" if _ACTIVE.search(source) else "static"


def sanitize_html(source: str, links: bool) -> str:
    """Return HTML that is safe to put in the page. `links` says whether links to other sites are kept."""
    import nh3

    def check(tag: str, attribute: str, value: str) -> str | None:
        if attribute == "style":
            return _sanitize_style_attribute(value) if len(value) < _MAX_CSS_VALUE_LENGTH else None
        if attribute in ("id", "for"):
            return _ID_PREFIX + value
        if attribute == "class":
            return " ".join(name for name in value.split() if not _RESERVED_CLASS.match(name))
        if attribute == "src":
            return value if _MEDIA.match(value) or _RELATIVE.fullmatch(value) else None
        if attribute == "href":
            external = links and value.lower().startswith(("https://", "http://", "mailto:"))
            return value if external or _RELATIVE.fullmatch(value) else None
        if attribute == "type" and tag == "input":
            return "checkbox"  # checkboxes fold sections, but a text field could ask for a password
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
    styles = _extract_styles(source)
    scope = "sandbox-" + hashlib.sha256(styles.encode(errors="replace")).hexdigest()[:12]
    sheet = f"<style>{sanitize_stylesheet(styles, '.' + scope)}</style>" if styles else ""
    # Paint containment clips everything inside, and is what `position: fixed` is then relative to.
    # The guest's rules reach the inner element at most, so they cannot undo that.
    box = '<div style="contain:paint;overflow-x:auto">'
    return f'{box}{sheet}<div class="{scope}">{defuse_tex(body)}</div></div>'


def _extract_styles(source: str) -> str:
    found = []
    position = 0
    while (start := _STYLE_START.search(source, position)) and (end := _STYLE_END.search(source, start.end())):
        found.append(source[start.end() : end.start()])
        position = end.end()
    return "\n".join(found)[:_MAX_STYLE_BYTES]


def _is_too_complex(source: str) -> bool:
    """Return whether there are too many tags, or they nest too deeply. Parsing is quadratic in the depth."""
    if source.count("<") > _MAX_INLINE_TAGS:
        return True
    open_tags: list[str] = []
    for closing, name in _TAG.findall(source):
        name = name.lower()
        if not closing and name not in _VOID:
            open_tags.append(name)
            if len(open_tags) > _MAX_INLINE_DEPTH:
                return True
        elif closing and open_tags and open_tags[-1] == name:
            open_tags.pop()
    return False


def _markdown_to_html(text: str) -> str:
    return preformatted(text) if len(text) > _MAX_MARKDOWN_BYTES else str(_markdown_parser().render(text))


def preformatted(text: str) -> str:
    return f"<pre>{escape(text, quote=False)}</pre>"


@functools.cache
def _markdown_parser() -> Any:
    from markdown_it import MarkdownIt
    from mdit_py_plugins.amsmath import amsmath_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def formula(tex: str, options: dict[str, Any]) -> str:
        """Put a formula back between its dollar signs, unchanged by Markdown, for the frontend's MathJax."""
        dollars = "$$" if options["display_mode"] else "$"
        return escape(f"{dollars}{tex}{dollars}")

    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return markdown.use(dollarmath_plugin, double_inline=True, renderer=formula).use(amsmath_plugin)


def serve_sanitizer(seconds: float) -> None:
    """Answer the renderer's requests on stdin. The process exits when stdin ends, or when it exceeds a limit."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it has a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    while True:
        request = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        marshal.dump(_render(*request), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _render(source: str, is_markdown: bool, framed: bool) -> tuple[Verdict, str]:
    page = _markdown_to_html(source) if is_markdown else source
    verdict = classify(page)
    if verdict == "static" or not framed:
        page = "" if verdict == "complex" else sanitize_html(page, links=framed)
    if len(page) > len(source) + _MAX_GROWTH:
        raise MemoryError
    return verdict, page
