"""`sandbox/open/ID`: a page of ours, for a logged-in user, with the preview in a frame.

A page's own policy cannot stop it from navigating to any address. Its parent's `frame-src` can.
"""

from html import escape
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from tornado import web

from sandbox_kernel import client
from sandbox_kernel.api.ports import NO_PREVIEW_PAGE, OPEN_PREVIEW, OpenedPreview, error_page
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.policy.browser import PAGE_RIGHTS
from sandbox_kernel.policy.previews import ID

from .front import front_of

_STYLE = (
    "html,body{height:100%;margin:0}body{display:flex;flex-direction:column;font:12px system-ui,sans-serif}"
    "iframe{flex:1;border:0;width:100%;background:white}"
    "p{margin:0;padding:4px 10px;background:#fff8e1;color:#5d4700;border-top:1px solid #e6d9a8}"
)


def rule() -> tuple[str, type[web.RequestHandler]]:
    return r"/sandbox/open/([^/]*)/?", Handler


class Handler(JupyterHandler):
    auth_resource = "sandbox"

    @web.authenticated
    @authorized
    async def get(self, id: str) -> None:
        self._set_policy("'none'")
        try:
            opened = await self._exchange(id)
        except SandboxError as error:
            is_gone = error.reason in ("not_found", "no_such_preview")
            self.set_status(404 if is_gone else 503)
            self.write(NO_PREVIEW_PAGE if is_gone else error_page(error.message, error.hint))
            return
        self._set_policy(" ".join([opened.preview.url or "'none'", *opened.sources]))
        self.write(_framed(opened))

    async def _exchange(self, id: str) -> OpenedPreview:
        if not (found := ID.fullmatch(id)):
            raise SandboxError("not_found", "That is no preview's id.", "Open a preview.")
        with client.Session(reading_creates=False) as session:
            fields: dict[str, Any] = {"sandbox": found[1], "id": id, "front": front_of(self.request, self.base_url)}
            return await session.invoke(OPEN_PREVIEW, fields)

    def _set_policy(self, frames: str) -> None:
        """In the place of the server's, which on a Hub allows no framing at all."""
        policy = f"default-src 'none'; style-src 'unsafe-inline'; frame-src {frames}; frame-ancestors 'self'"
        self.set_header("Content-Security-Policy", policy)
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("Cache-Control", "no-store")
        self.clear_header("X-Frame-Options")
        self.clear_header("Access-Control-Allow-Origin")


def _framed(opened: OpenedPreview) -> str:
    preview = opened.preview
    title = escape(f"Port {preview.port} of {opened.sandbox}")
    rights = PAGE_RIGHTS + " allow-same-origin" * opened.has_origin
    frame = (
        f'<iframe title="{title}" sandbox="{rights}" allow="fullscreen *" src="{escape(preview.url or "")}"></iframe>'
    )
    notes = f"<p>{escape(' '.join(preview.notes).replace('`', ''))}</p>" * (not opened.has_origin)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}{frame}{notes}'
