"""[regions.NAME]: a named place to run sandboxes."""

import ipaddress
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import values
from .folders import with_home
from .remote_policy import REMOTE, SharedGateway

KUBERNETES = "kubernetes"

_PART = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = rf"{_PART}(\.{_PART})*"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_NAME}/)?{_WORD}"
_TAINT = re.compile(rf"(?P<key>{_KEY})(=(?P<value>{_WORD}))?(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?")


@dataclass(frozen=True)
class SharedClaim:
    """A volume claim that is mounted on this machine too."""

    name: str
    path: str
    """Where."""
    sub_path: str = ""
    """The folder of the claim that shows there."""


@dataclass(frozen=True)
class Toleration:
    key: str
    value: str | None
    effect: str | None


@dataclass(frozen=True)
class Cluster:
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    node_selector: tuple[tuple[str, str], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    isolation: str = "policy"
    helper_image: str | None = None
    pull_secrets: tuple[str, ...] = ()
    storage_class: str | None = None
    storage: int = 10 << 30
    shared_claims: tuple[SharedClaim, ...] = ()
    memory_request: int = 256 << 20
    cpu_request: float = 0.05
    pending_timeout: float = 60.0


def _matching(pattern: str, what: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if len(text := values.text(value)) > 253 or not re.fullmatch(pattern, text):
            raise ValueError(f"{quoted(text)} is not {what}")
        return text

    return read


_name = _matching(_NAME, "a name in Kubernetes: use small letters, digits, dots and hyphens")
_key = _matching(_KEY, "a label's key, such as topology.kubernetes.io/zone")
_value = _matching(f"({_WORD})?", "a label's value: use up to 63 letters, digits, dots, hyphens and underscores")


def _file(value: object) -> str:
    if not values.text(value).startswith(("/", "~/")) or ":" in str(value):
        raise ValueError(f"{quoted(str(value))} must begin with / or ~/, and have no colon")
    return str(value)


def _labels(value: object) -> tuple[tuple[str, str], ...]:
    table = values.table(value)
    if any(isinstance(item, dict) for item in table.values()):
        raise ValueError('put a key with dots in quotes, as in { "topology.kubernetes.io/zone" = "a" }')
    return tuple(sorted((_key(key), _value(item)) for key, item in table.items()))


def _toleration(written: str) -> Toleration:
    if not (found := _TAINT.fullmatch(written)):
        raise ValueError(f'{quoted(written)} is not a taint, such as "dedicated=user:NoSchedule"')
    return Toleration(found["key"], found["value"], found["effect"])


def _image(value: object) -> str:
    if (name := values.image(value)) == "host":
        raise ValueError("a cluster cannot run this machine's files: name an image with Python 3.9")
    return name


def _claim(value: object) -> SharedClaim:
    table, keys = values.table(value), ("name", "path", "sub_path")
    for key in table.keys() - keys:
        raise ValueError(f"{quoted(key)} is not a key of a claim. {suggest(key, keys)}")
    if not ({"name", "path"} <= table.keys() and values.text(table["path"]).startswith("/")):
        raise ValueError('each needs a name and a full path, as in { name = "home", path = "/home/jovyan" }')
    below = posixpath.normpath(values.text(table.get("sub_path", ".")))
    if below.split("/")[0] in ("", ".."):
        raise ValueError(f"{quoted(below)} is not a folder inside the claim")
    return SharedClaim(_name(table["name"]), posixpath.normpath(str(table["path"])), "" if below == "." else below)


def _claims(value: object) -> tuple[SharedClaim, ...]:
    if not isinstance(value, list):
        raise ValueError('it must be a list, as in [{ name = "home", path = "/home/jovyan" }]')
    return tuple(map(_claim, value))


CLUSTER_KEYS: Mapping[str, Callable[[object], object]] = {
    "kubeconfig": _file,
    "context": values.text,
    "namespace": _matching(_PART, "a namespace: use up to 63 small letters, digits and hyphens"),
    "node_selector": _labels,
    "tolerations": values.many(_toleration),
    "isolation": values.choice("policy", "interface"),
    "helper_image": _image,
    "pull_secrets": values.many(_name),
    "storage_class": _name,
    "storage": values.size(least=1 << 20),
    "shared_claims": _claims,
    "memory_request": values.size(least=1 << 20),
    "cpu_request": values.cpus,
    "pending_timeout": values.duration(most=24 * 3600),
}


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
    cluster: Cluster = Cluster()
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
    **CLUSTER_KEYS,
}


def build(keys: Mapping[str, Any], of_section: Mapping[str, Any]) -> Region:
    """From a region's keys and those of [kubernetes]. Raises ValueError if its own do not go together."""
    own = {key: value for key, value in keys.items() if key not in CLUSTER_KEYS}
    of_cluster = {key: value for key, value in keys.items() if key in CLUSTER_KEYS}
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
