"""MIME bundles: one output in several forms, of which the frontend picks the richest."""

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
from ..views.ports import PREVIEW_TYPE
from . import sanitizer
from .budget import BURST
from .renderer import Renderer


class OutputTooLarge(Exception):
    """One message has grown past all that a cell may show."""


@dataclass
class FilterContext:
    """One for each message."""

    level: str
    """The `outputs` setting."""
    sources: Sequence[str]
    """What a frame may load from, as sources of a content security policy."""
    notify: Callable[[str], None]
    renderer: Renderer
    made: set[bytes] = field(default_factory=set)
    """Digests of the HTML that was made safe for this kernel, and so under this level and these sources."""
    is_locked: bool = False
    """A frame has ways out that no policy covers, so there are none once the network has been given up."""
    room: int = BURST

    @property
    def allows_frames(self) -> bool:
        return self.level == "framed" and not self.is_locked

    def spend(self, size: int) -> None:
        """Called before making something larger than its source. A message can hold any number of outputs."""
        self.room -= size
        if self.room < 0:
            raise OutputTooLarge

    def held_back(self, what: str, needs: str = "trusted") -> None:
        if self.is_locked and needs == self.level:
            self.notify(f"{what} was held back, because the network is locked.")
        else:
            self.notify(f'{what} was held back. To allow it, set outputs = "{needs}" in sandbox.toml and restart.')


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
            return sanitizer.defuse(source)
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
        safe["text/latex"] = sanitizer.defuse(texts["text/latex"])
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
        text = script_page(text)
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


MAX_HEIGHT = 4000

# The only code of ours that runs in the frontend's page. It takes one number, from this frame alone.
_FOLLOW_HEIGHT = (
    "var f=this;function h(e){if(!f.isConnected){window.removeEventListener('message',h)}"
    "else if(e.source&&e.source===f.contentWindow[0]&&typeof e.data==='number')"
    f"{{f.style.height=Math.min(e.data,{MAX_HEIGHT})+'px'}}}}"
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

_ESCAPING = len("&amp;quot;") - 1
# Only a guess, for the notice. It is the policy that refuses.
_LOAD = re.compile(
    r"<(?:img|script|iframe|video|audio|source|link)\b[^<>]{0,500}?\s(?:src|href)=[\"']?(https?:)?//([\w.-]{1,253})(:\d+)?"
)
_SEARCHED = 100_000


def frame(source: str, context: FilterContext) -> str:
    libraries = _vega_scripts(context) if _WANTS_VEGA in source else ""
    inner = f"<!doctype html><style>{_STYLE}</style><script>{_REPORT_HEIGHT}</script>{libraries}<body>{source}"
    context.spend(len(inner) + _ESCAPING * sum(map(inner.count, '&"<')))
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
        f'<iframe style="{_FILL};height:100vh" srcdoc="{_attribute(inner)}"></iframe>'
    )
    return (
        f'<iframe title="Sandboxed output" sandbox="allow-scripts" style="{_FILL};height:150px;background:white" '
        f'onload="{_attribute(_FOLLOW_HEIGHT)}" srcdoc="{_attribute(outer)}"></iframe>'
    )


def script_page(code: str) -> str:
    """A JavaScript output expects `element` to be its output area."""
    return f'<div id="element"></div><script>{_in_script(code)}</script>'


def _explain_refusals(source: str, context: FilterContext) -> None:
    for scheme, host, port in dict.fromkeys(_LOAD.findall(source, 0, _SEARCHED)):
        wanted = f"{scheme or 'https:'}//{host.lower()}{port or ':443'}"
        if not any(fnmatchcase(wanted, allowed) for allowed in context.sources):
            context.notify(
                f"Content from {quoted(host + port)} was held back. To allow it, use HTTPS "
                "and add that name to allow_net in sandbox.toml."
            )


def _attribute(text: str) -> str:
    # "<" too, since frontends search an output's text for tags before they parse it.
    return text.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")


def _in_script(code: str) -> str:
    return re.sub(r"<(?=/script|!--)", r"\\x3c", code, flags=re.IGNORECASE)


def _vega_scripts(context: FilterContext) -> str:
    try:
        return f"<script>{_vega()}</script><script>{_AS_REQUIREJS}</script>"
    except (OSError, subprocess.SubprocessError):
        context.notify("Vega could not be put into this chart. Run the cell again, or reinstall vl-convert-python.")
        return ""


@functools.cache
def _vega() -> str:
    """Vega, Vega-Lite and their embedder as one script. Another process builds it, which keeps this one small."""
    build = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
    done = subprocess.run([sys.executable, "-P", "-c", build], cwd="/", capture_output=True, timeout=120, check=True)
    return _in_script(done.stdout.decode())
