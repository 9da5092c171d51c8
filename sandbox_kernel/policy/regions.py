"""[regions.NAME]: a named place to run sandboxes."""

import ipaddress
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import clusters, values
from .clusters import KUBERNETES, Cluster
from .folders import with_home
from .terms import REMOTE, SharedGateway

HOST_IMAGE = "host"
ENGINES = ("auto", "bubblewrap", "docker", KUBERNETES, REMOTE)


@dataclass(frozen=True)
class Region:
    """With no keys set, it is this machine."""

    engine: str = "auto"
    host: str | None = None
    cert_path: str | None = None
    """A folder with ca.pem, cert.pem and key.pem."""
    sync: bool = False
    """Never mount, even if the daemon seems to see this machine's files."""
    image: str | None = None
    runtime: str | None = None
    shared: SharedGateway | None = None
    """Not a key of its own: it is set for the engine `remote`."""
    cluster: Cluster = Cluster()  # noqa: RUF009
    """For the engine `kubernetes`: the keys of [kubernetes], and over them the region's own."""

    def at_home(self, home: str) -> "Region":
        return replace(self, cert_path=with_home(self.cert_path, home)) if self.cert_path else self


def read_host(value: object) -> str:
    address = values.text(value).strip()
    scheme, _, rest = address.partition("://")
    if scheme == "unix" and rest.startswith("/"):
        return address
    if scheme == "ssh":
        raise ValueError(
            "ssh:// is not supported. Forward the socket with `ssh -N -L ~/docker.sock:/var/run/docker.sock HOST`, "
            "and give its full path after unix://"
        )
    if scheme == "tcp":
        parts = urlsplit(address.removesuffix("/"))
        if parts.hostname and parts.port and parts.netloc == rest.removesuffix("/") and not set("@ ") & set(rest):
            return parts.geturl()
    shown = "the address" if "@" in address else quoted(address)  # it may hold a password
    raise ValueError(f"{shown} is neither unix:///PATH nor tcp://HOST:PORT")


def needs_tls(host: str) -> bool:
    """Whoever is on the way to a daemon could read the stream, and answer in its place."""
    name = urlsplit(host).hostname or ""
    try:
        return host.startswith("tcp://") and name != "localhost" and not ipaddress.ip_address(name).is_loopback
    except ValueError:
        return True


def _folder(value: object) -> str:
    if not values.text(value).startswith(("/", "~/")):
        raise ValueError(f"{quoted(str(value))} must begin with / or ~/")
    return str(value)


READERS: Mapping[str, Callable[[object], object]] = {
    "engine": values.choice(*ENGINES),
    "host": read_host,
    "cert_path": _folder,
    "sync": values.flag,
    "image": values.image,
    "runtime": values.name,
    **clusters.READERS,
}


def build(keys: Mapping[str, Any], of_section: Mapping[str, Any]) -> Region:
    """From a region's keys and those of [kubernetes]. Raises ValueError if its own do not go together."""
    own = {key: value for key, value in keys.items() if key not in clusters.READERS}
    of_cluster = {key: value for key, value in keys.items() if key in clusters.READERS}
    if of_cluster and own.setdefault("engine", KUBERNETES) != KUBERNETES:
        raise ValueError(f'`{next(iter(of_cluster))}` is only for engine = "kubernetes"')
    if own.get("engine") == KUBERNETES:
        if own.get("host"):
            raise ValueError("`host` is a Docker daemon's. A cluster is named by `kubeconfig` and `context`")
        own["cluster"] = Cluster(**{**of_section, **of_cluster})
    region = Region(**own)
    host = region.host or ""
    if region.cert_path and not host.startswith("tcp://"):
        raise ValueError("`cert_path` needs a tcp:// `host`")
    if needs_tls(host) and not region.cert_path:
        raise ValueError(f"{printable(host)} needs TLS: set `cert_path` to a folder with ca.pem, cert.pem and key.pem")
    return region


def find(name: str, regions: Mapping[str, Region]) -> Region:
    if name not in regions:
        hint = (
            f"{suggest(name, regions)} " * bool(regions) + "Regions are defined under [regions.NAME] in sandbox.toml."
        )
        raise SandboxError("unknown_region", f"There is no region {quoted(name)}.", hint)
    return regions[name]


def profile_keys(region: Region, of_profile: Mapping[str, object]) -> dict[str, object]:
    """Its engine takes the place of the profile's. Its image and runtime are for a profile that names none."""
    unset = [key for key in ("image", "runtime") if of_profile.get(key) in (None, HOST_IMAGE)]
    return {key: value for key in ("engine", *unset) if (value := getattr(region, key))}
