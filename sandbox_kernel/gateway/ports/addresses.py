"""Choosing a preview's address, which depends on how the caller's browser gets here."""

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


def check_public(settings: PreviewSettings, front: PublicOrigin) -> None:
    if not settings.public_domain:
        hint = "Set `public_domain` under [previews] in sandbox.toml. `jupyter sandbox serve-previews` can serve it."
        raise SandboxError("no_public_domain", "No domain is set up for links that others may open.", hint)
    if why := _unfit(settings.public_domain, front):
        raise SandboxError("no_public_domain", why, "Use a private preview, or ask whoever keeps sandbox.toml.")


def describe(entry: ActivePreview, front: PublicOrigin | None, doors: PreviewListeners) -> Preview:
    """With no front it is for a guest, and has no address."""
    url, path_url, notes = _addresses(entry, front, doors) if front else (None, None, [])
    return Preview(
        id=entry.id,
        port=entry.port,
        public=entry.public,
        by=entry.by.label,
        created=entry.created,
        expires=entry.expires,
        url=url,
        path_url=path_url,
        notes=[*filter(None, [entry.trouble]), *notes],
    )


def _addresses(
    entry: ActivePreview, front: PublicOrigin, doors: PreviewListeners
) -> tuple[str | None, str | None, list[str]]:
    settings, label = entry.settings, previews.label(entry.key, front.route)
    if entry.public:
        return settings.public_domain and f"https://{label}.{settings.public_domain}/", None, []
    host = front.host or f"127.0.0.1:{doors.loopback_port()}"
    base = front.base_url + previews.PATH if front.host else "/"
    path_url = f"{front.scheme}://{host}{base}{entry.key}/"
    why = None
    if settings.mode == "auto" and front.is_direct and front.scheme == "http" and previews.is_local(host):
        port = host.rpartition("]")[2].partition(":")[2]
        return f"http://{entry.key}.localhost{':' * bool(port)}{port}/", path_url, []
    if settings.mode == "auto" and settings.domain and not (why := _unfit(settings.domain, front)):
        return f"https://{label}.{settings.domain}/", path_url, []
    return path_url, path_url, [*filter(None, [why]), PATH_MODE]


def _unfit(domain: str, front: PublicOrigin) -> str | None:
    if previews.is_same_site(domain, front.host):
        return (
            f"The domain {domain} is not used: it is on Jupyter's own site, where a page could set Jupyter's cookies."
        )
    if len(previews.label(_SAMPLE_KEY, front.route)) > previews.MAX_LABEL:
        return f"The domain {domain} is not used: this user's and server's names are too long for a host name."
    return None
