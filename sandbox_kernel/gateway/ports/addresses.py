"""Chooses a preview's URL, which depends on how the caller's browser reaches this machine."""

from ...api.ports import Preview, PublicOrigin
from ...errors import SandboxError
from ...policy import previews
from ...policy.previews import PreviewSettings
from .listeners import PreviewListeners
from .preview import ActivePreview

PATH_MODE = (
    "This preview has no origin of its own, so an app that needs cookies, storage or paths that begin with / will not "
    "work in it. Open Jupyter on localhost, or set `domain` under [previews] in sandbox.toml."
)
_SAMPLE_KEY = previews.new_key("0" * 8)


def check_public(settings: PreviewSettings, origin: PublicOrigin) -> None:
    """Raise SandboxError unless there is a usable domain for public previews."""
    if not settings.public_domain:
        hint = "Set `public_domain` under [previews] in sandbox.toml. `jupyter sandbox serve-previews` can serve it."
        raise SandboxError("no_public_domain", "No domain is set up for links that others may open.", hint)
    if why := _why_unusable(settings.public_domain, origin):
        raise SandboxError("no_public_domain", why, "Use a private preview, or ask whoever manages sandbox.toml.")


def describe(preview: ActivePreview, origin: PublicOrigin | None, listeners: PreviewListeners) -> Preview:
    """Describe a preview for a caller whose browser uses `origin`. With no origin, as for a guest, it has no URL."""
    url, path_url, notes = _addresses(preview, origin, listeners) if origin else (None, None, [])
    return Preview(
        id=preview.id,
        port=preview.port,
        public=preview.public,
        by=preview.by.label,
        created=preview.created,
        expires=preview.expires,
        url=url,
        path_url=path_url,
        notes=[*filter(None, [preview.trouble]), *notes],
    )


def _addresses(
    preview: ActivePreview, origin: PublicOrigin, listeners: PreviewListeners
) -> tuple[str | None, str | None, list[str]]:
    """Return the preview's best URL, its URL in path mode, and notes for the user."""
    settings = preview.settings
    label = previews.label(preview.key, origin.route)
    if preview.public:
        return settings.public_domain and f"https://{label}.{settings.public_domain}/", None, []
    host = origin.host or f"127.0.0.1:{listeners.loopback_port()}"
    base = origin.base_url + previews.PATH if origin.host else "/"
    path_url = f"{origin.scheme}://{host}{base}{preview.key}/"
    if settings.mode == "auto" and origin.is_direct and origin.scheme == "http" and previews.is_local(host):
        port = host.rpartition("]")[2].partition(":")[2]
        suffix = f":{port}" if port else ""
        return f"http://{preview.key}.localhost{suffix}/", path_url, []
    if settings.mode == "auto" and settings.domain:
        if why := _why_unusable(settings.domain, origin):
            return path_url, path_url, [why, PATH_MODE]
        return f"https://{label}.{settings.domain}/", path_url, []
    return path_url, path_url, [PATH_MODE]


def _why_unusable(domain: str, origin: PublicOrigin) -> str | None:
    if previews.is_same_site(domain, origin.host):
        return (
            f"The domain {domain} is not used: it is on Jupyter's own site, where a page could set Jupyter's cookies."
        )
    if len(previews.label(_SAMPLE_KEY, origin.route)) > previews.MAX_LABEL:
        return f"The domain {domain} is not used: this user's and server's names are too long for a host name."
    return None
