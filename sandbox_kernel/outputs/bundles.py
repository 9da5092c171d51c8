"""Filters MIME bundles. A bundle is one output in several forms, of which the frontend shows the richest.

Static HTML is sanitized and shown in the page. HTML with scripts goes in a frame that has no origin of its own, and
that loads only what the sandbox may reach.
"""

import base64
import functools
import hashlib
import re
import string
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..policy import previews
from ..text import quoted
from ..views.network import PREVIEW_TYPE
from . import sanitizer
from .budget import BURST
from .renderer import Renderer

_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp")
_HTML_TYPES = ("text/html", "text/markdown", "image/svg+xml", "application/javascript", "text/javascript")
_BASE64 = f"{string.ascii_letters}{string.digits}+/=\r\n".encode()
_PIECE_LENGTH = 64 * 1024
_SAFE_METADATA = {"width": int | float, "height": int | float, "unconfined": bool, "expanded": bool, "root": str}
_MAX_REMEMBERED = 10_000
IsWidget = Callable[[object], bool]


class OutputTooLarge(Exception):
    """Filtering has made one message larger than all that a cell may show."""


@dataclass
class FilterContext:
    """What the filters know about the sandbox, and how they notify the user. Each message gets a new one."""

    level: str
    """The `outputs` setting."""
    sources: Sequence[str]
    """What a frame may load from, as sources of a content security policy."""
    notify: Callable[[str], None]
    renderer: Renderer
    safe_digests: set[bytes] = field(default_factory=set)
    """Digests of the HTML that the filter has produced for this kernel, and so with this level and these sources."""
    is_locked: bool = False
    """Whether the network is locked. Frames are then refused: they can leak data in ways that no policy covers."""
    bytes_left: int = BURST

    @property
    def allows_frames(self) -> bool:
        return self.level == "framed" and not self.is_locked

    def spend(self, size: int) -> None:
        """Count output that is about to be produced. Raise OutputTooLarge if the message has grown too much.

        Call this before making something larger than its source, since a message can hold any number of outputs.
        """
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise OutputTooLarge

    def held_back(self, what: str, needs: str = "trusted") -> None:
        """Tell the user that `what` is not shown, and which `outputs` level it needs."""
        if self.is_locked and needs == self.level:
            self.notify(f"{what} was held back, because the network is locked.")
        else:
            self.notify(f'{what} was held back. To allow it, set outputs = "{needs}" in sandbox.toml and restart.')


def filter_html(source: str, context: FilterContext, is_markdown: bool = False) -> str:
    """Return HTML that is safe to put in the page.

    HTML that this function returned earlier is not changed again, since an Output widget's content goes to the kernel
    and comes back.
    """
    if not is_markdown and _digest(source) in context.safe_digests:
        return source
    page = _sanitize_or_frame(source, context, is_markdown)
    if len(context.safe_digests) >= _MAX_REMEMBERED:
        context.safe_digests.clear()
    context.safe_digests.add(_digest(page))
    return page


def _digest(page: str) -> bytes:
    return hashlib.sha256(page.encode(errors="surrogatepass")).digest()


def _sanitize_or_frame(source: str, context: FilterContext, is_markdown: bool) -> str:
    if not is_markdown:
        if "<" not in source and "&" not in source:
            return sanitizer.defuse_tex(source)
        if context.allows_frames and "<script" in source:
            return frame(source, context)
    verdict, page = context.renderer.render(source, is_markdown, context.allows_frames)
    if verdict != "static":
        if context.allows_frames:
            return frame(page, context)
        what = "Very large HTML" if verdict == "complex" else "A script, form or remote content in HTML"
        context.held_back(what, "framed")
    context.spend(len(page))
    return page


def filter_output(content: dict[str, Any], context: FilterContext, is_widget: IsWidget) -> dict[str, Any]:
    """Return an output's content with safe `data` and `metadata`. `is_widget` says whether a model's id is open."""
    data = as_dict(content.get("data"))
    metadata = as_dict(content.get("metadata"))
    safe: dict[str, Any] = {}
    texts = {kind: text for kind, value in data.items() if (text := as_text(value)) is not None}
    if "text/plain" in texts:
        safe["text/plain"] = texts["text/plain"]
    if "text/latex" in texts:
        safe["text/latex"] = sanitizer.defuse_tex(texts["text/latex"])
    safe |= {kind: texts[kind] for kind in _RASTER_TYPES if kind in texts and _is_base64(texts[kind])}
    if "application/json" in data:
        safe["application/json"] = data["application/json"]
    view = as_dict(data.get(_WIDGET_TYPE))
    if is_widget(view.get("model_id")):
        safe[_WIDGET_TYPE] = {"model_id": view["model_id"], "version_major": 2, "version_minor": 0}
    if PREVIEW_TYPE in data and (preview := _filter_preview(as_dict(data[PREVIEW_TYPE]), context)):
        safe[PREVIEW_TYPE] = preview
    kind = next((kind for kind in _HTML_TYPES if kind in texts), None)
    if kind and (page := _to_html(kind, texts[kind], context)):
        safe["text/html"] = page
    # An unknown type needs no notice if another rich form of the same output is shown.
    unknown = [kind for kind in data if kind not in (*safe, *_HTML_TYPES, _WIDGET_TYPE, PREVIEW_TYPE)]
    if unknown and set(safe) <= {"text/plain"}:
        context.held_back(f"An output of type {quoted(unknown[0])}")
    metadata_by_type = {kind: _filter_metadata(metadata[kind]) for kind in safe if kind in metadata}
    return {**content, "data": safe, "metadata": _filter_metadata(metadata) | metadata_by_type}


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str | None:
    """Return a string, or a list of lines, as one string with no lone surrogates. Return None for anything else."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    if not isinstance(value, str):
        return None
    return value if value.isascii() else value.encode(errors="replace").decode()


def _is_base64(text: str) -> bool:
    # Small pieces stay in the processor's cache, and let other threads run.
    pieces = (text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH))
    return not any(piece.encode().translate(None, _BASE64) for piece in pieces)


def _to_html(kind: str, text: str, context: FilterContext) -> str | None:
    if kind == "image/svg+xml":  # as an image, it can neither run scripts nor load anything
        return f'<img src="data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}">'
    if kind == "text/markdown":
        return filter_html(text, context, is_markdown=True)
    if kind != "text/html":
        if not context.allows_frames:
            context.held_back("A JavaScript output", "framed")
            return None
        text = _script_page(text)
    return filter_html(text, context)


def _filter_preview(given: dict[str, Any], context: FilterContext) -> dict[str, Any] | None:
    id = given.get("id")
    port = given.get("port")
    if not context.allows_frames:
        context.held_back("A preview", "framed")
    elif isinstance(id, str) and previews.ID.fullmatch(id) and type(port) is int and 0 < port < 65536:
        return {"id": id, "port": port}
    return None


def _filter_metadata(metadata: object) -> dict[str, Any]:
    """Keep only harmless metadata. `isolated`, for one, would make the frontend use a frame with no sandbox."""
    given = as_dict(metadata)
    kept = {
        key: value for key, value in given.items() if key in _SAFE_METADATA and isinstance(value, _SAFE_METADATA[key])
    }
    if given.get("needs_background") in ("light", "dark"):
        kept["needs_background"] = given["needs_background"]
    return kept


_MAX_HEIGHT = 4000

# The only code of ours that runs in the frontend's page. It accepts one number, and only from this frame.
_FOLLOW_HEIGHT = (
    "var f=this;function h(e){if(!f.isConnected){window.removeEventListener('message',h)}"
    "else if(e.source&&e.source===f.contentWindow[0]&&typeof e.data==='number')"
    f"{{f.style.height=Math.min(e.data,{_MAX_HEIGHT})+'px'}}}}"
    "window.addEventListener('message',h);f.contentWindow[0].postMessage('height','*')"
)
_REPORT_HEIGHT = """\
{const root = document.documentElement;
const report = () => parent.parent.postMessage(Math.ceil(root.getBoundingClientRect().height), "*");
new ResizeObserver(report).observe(root);
addEventListener("message", report)}"""
_STYLE = "body{margin:0;display:flow-root;font:14px system-ui,sans-serif}"
_FILL = "display:block;border:0;width:100%"

# Altair fetches Vega through RequireJS where it finds that, and from a CDN where it does not.
_WANTS_VEGA = "/vega-embed@"
_AS_REQUIREJS = "var define=Object.assign(()=>{},{amd:{}}),requirejs={config(){}},require=(_,use)=>use(vegaEmbed)"

_GROWTH_PER_ESCAPE = len("&amp;quot;") - 1
# This only decides whether to show a notice. The content security policy does the refusing.
_REMOTE_RESOURCE = re.compile(
    r"<(?:img|script|iframe|video|audio|source|link)\b[^<>]{0,500}?\s(?:src|href)=[\"']?(https?:)?//([\w.-]{1,253})(:\d+)?"
)
_MAX_SEARCHED = 100_000


def frame(source: str, context: FilterContext) -> str:
    """Return a sandboxed iframe that shows this HTML and runs its scripts.

    There are two frames, one inside the other. A page's policy cannot stop that page from navigating itself to any
    address, but its parent's `frame-src` can. So the outer frame holds the policy, and the inner one inherits it.
    """
    libraries = _vega_scripts(context) if _WANTS_VEGA in source else ""
    inner = f"<!doctype html><style>{_STYLE}</style><script>{_REPORT_HEIGHT}</script>{libraries}<body>{source}"
    context.spend(len(inner) + _GROWTH_PER_ESCAPE * sum(map(inner.count, '&"<')))
    _explain_refusals(source, context)
    remote = " ".join(context.sources)
    frames = remote or "'none'"
    policy = (
        f"default-src 'unsafe-inline' 'unsafe-eval' data: blob: {remote}; "
        f"frame-src {frames}; form-action 'none'; base-uri 'none'; object-src 'none'"
    )
    outer = (
        f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="referrer" content="no-referrer"><body style="margin:0">'
        f'<iframe style="{_FILL};height:100vh" srcdoc="{_escape_attribute(inner)}"></iframe>'
    )
    return (
        f'<iframe title="Sandboxed output" sandbox="allow-scripts" style="{_FILL};height:150px;background:white" '
        f'onload="{_escape_attribute(_FOLLOW_HEIGHT)}" srcdoc="{_escape_attribute(outer)}"></iframe>'
    )


def _script_page(code: str) -> str:
    """Wrap a JavaScript output in HTML. Such code expects `element` to be its output area."""
    return f'<div id="element"></div><script>{_escape_script(code)}</script>'


def _explain_refusals(source: str, context: FilterContext) -> None:
    """Tell the user of each host that this HTML seems to load from, and that a frame may not reach."""
    for scheme, host, port in dict.fromkeys(_REMOTE_RESOURCE.findall(source, 0, _MAX_SEARCHED)):
        wanted = f"{scheme or 'https:'}//{host.lower()}{port or ':443'}"
        if not any(fnmatchcase(wanted, allowed) for allowed in context.sources):
            context.notify(
                f"Content from {quoted(host + port)} was held back. To allow it, use HTTPS "
                "and add that name to allow_net in sandbox.toml."
            )


def _escape_attribute(text: str) -> str:
    # "<" is escaped too, since frontends search an output's text for tags before they parse it.
    return text.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")


def _escape_script(code: str) -> str:
    return re.sub(r"<(?=/script|!--)", r"\\x3c", code, flags=re.IGNORECASE)


def _vega_scripts(context: FilterContext) -> str:
    try:
        return f"<script>{_vega()}</script><script>{_AS_REQUIREJS}</script>"
    except (OSError, subprocess.SubprocessError):
        context.notify("Vega could not be put into this chart. Run the cell again, or reinstall vl-convert-python.")
        return ""


@functools.cache
def _vega() -> str:
    """Return Vega, Vega-Lite and their embedder as one script. A child process builds it, to save memory here."""
    build = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
    done = subprocess.run([sys.executable, "-P", "-c", build], cwd="/", capture_output=True, timeout=120, check=True)
    return _escape_script(done.stdout.decode())
