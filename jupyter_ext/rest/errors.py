"""The HTTP status of each error, and Jupyter's and Tornado's own refusals as SandboxErrors."""

from collections.abc import Collection

from tornado import web

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.text import printable, quoted

from .routes import DESCRIPTION, PREFIX

_UNAVAILABLE = """
    bad_connection bad_folder bad_kernelspec bad_python bad_settings destroyed engine_unavailable gateway_failed
    gateway_lost image_missing kernel_failed limit_not_enforced missing_secret sandbox_busy sandbox_lost start_failed
    start_timeout store_failed store_too_new
"""
_STATUSES = {
    **dict.fromkeys(("guest_error", "not_text"), 400),
    **dict.fromkeys(("not_logged_in", "forbidden", "guest_link", "permission_denied", "protected", "read_only"), 403),
    **dict.fromkeys(("not_found", "unknown_route", "no_job", "no_request", "no_secret", "no_variable"), 404),
    **dict.fromkeys(("no_snapshot", "no_volume", "no_image"), 404),
    "wrong_method": 405,
    "too_large": 413,
    "bad_encoding": 415,
    "internal": 500,
    **dict.fromkeys(_UNAVAILABLE.split(), 503),
}
_BY_PREFIX = {"bad_": 400, "unknown_": 400, "no_such_": 404}
_CONFLICT = 409
"""The status of all other errors: the request was valid, but the current state does not allow it."""


def status_of(error: SandboxError) -> int:
    by_prefix = (status for prefix, status in _BY_PREFIX.items() if error.reason.startswith(prefix))
    return _STATUSES.get(error.reason) or next(by_prefix, _CONFLICT)


def no_route(method: str, path: str, allowed: Collection[str]) -> SandboxError:
    shown = quoted(f"{PREFIX}/{path}")
    if allowed:
        return SandboxError(
            "wrong_method", f"{shown} takes no {printable(method, 20)}.", f"Use {' or '.join(allowed)}."
        )
    return SandboxError("unknown_route", f"There is no route {shown}.", f"{PREFIX}/{DESCRIPTION} lists them all.")


def not_logged_in() -> SandboxError:
    return SandboxError(
        "not_logged_in",
        "Jupyter does not know who is calling, or does not answer under this host name.",
        "Send the header `Authorization: token …`, to the address that `jupyter server list` shows.",
    )


def cross_site(error: web.HTTPError) -> SandboxError:
    cause = printable(error.log_message or "it has another origin", 300).rstrip(".")
    hint = "With a login cookie, send the `_xsrf` cookie's value as the header X-XSRFToken. Or use a token."
    return SandboxError("forbidden", f"The request may come from another site: {cause}.", hint)


def not_authorised(action: str, resource: str) -> SandboxError:
    message = f"You do not have the permission '{action}' on the resource '{resource}'."
    return SandboxError("forbidden", message, "Ask whoever runs this Jupyter server.")


def internal() -> SandboxError:
    return SandboxError("internal", "The server extension failed.", "Jupyter's log has the details.")
