"""HTML with scripts, in a frame that has no origin of its own and loads only what the sandbox may reach.

There are two frames, one inside the other. A page's policy cannot stop that page from navigating itself
to any address, but its parent's `frame-src` can. So the outer frame holds the policy, which the inner inherits.
"""

import functools
import re
import subprocess
import sys
from fnmatch import fnmatchcase

from ..text import quoted
from .context import FilterContext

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
