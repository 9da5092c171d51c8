"""The places where sandboxes run: [regions.NAME] for a named place, and [kubernetes] for a cluster."""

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
from .values import Key, Keys

KUBERNETES = "kubernetes"

_PART = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = rf"{_PART}(\.{_PART})*"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_NAME}/)?{_WORD}"
_TAINT = re.compile(rf"(?P<key>{_KEY})(=(?P<value>{_WORD}))?(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?")

HOST_IMAGE = "host"
ENGINES = ("auto", "bubblewrap", "docker", KUBERNETES, REMOTE)


@dataclass(frozen=True)
class SharedClaim:
    """A persistent volume claim that is also mounted on this machine."""

    name: str
    path: str
    """Where the claim is mounted on this machine."""
    sub_path: str = ""
    """The folder of the claim that appears at `path`."""


@dataclass(frozen=True)
class Toleration:
    key: str
    value: str | None
    effect: str | None


@dataclass(frozen=True)
class Cluster:
    """The values of [kubernetes]. `CLUSTER_KEYS` describes each."""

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
    """Make a reader for text that matches a pattern. `what` completes the error "… is not"."""

    def read(value: object) -> str:
        if len(text := values.text(value)) > 253 or not re.fullmatch(pattern, text):
            raise ValueError(f"{quoted(text)} is not {what}")
        return text

    return read


_name = _matching(_NAME, "a name in Kubernetes: use lowercase letters, digits, dots and hyphens")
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
    table = values.table_with_keys(value, ("name", "path", "sub_path"), "a claim")
    if not ({"name", "path"} <= table.keys() and values.text(table["path"]).startswith("/")):
        raise ValueError('each needs a name and a full path, as in { name = "home", path = "/home/jovyan" }')
    sub_path = posixpath.normpath(values.text(table.get("sub_path", ".")))
    if sub_path.split("/")[0] in ("", ".."):
        raise ValueError(f"{quoted(sub_path)} is not a folder inside the claim")
    return SharedClaim(
        _name(table["name"]), posixpath.normpath(str(table["path"])), "" if sub_path == "." else sub_path
    )


def _claims(value: object) -> tuple[SharedClaim, ...]:
    if not isinstance(value, list):
        raise ValueError('it must be a list, as in [{ name = "home", path = "/home/jovyan" }]')
    return tuple(map(_claim, value))


CLUSTER_KEYS: Keys = {
    "kubeconfig": Key(
        _file,
        "path",
        "`KUBECONFIG`, then `~/.kube/config`, then the account of the gateway's own pod",
        "The kubeconfig file. It and the files that it names must be out of every sandbox's reach, and it must verify "
        "the server. A credential plugin gets your `HOME` and `PATH`, and no other variable.",
    ),
    "context": Key(values.text, "text", "the kubeconfig's current context", "The context in the kubeconfig to use."),
    "namespace": Key(
        _matching(_PART, "a namespace: use up to 63 lowercase letters, digits and hyphens"),
        "name",
        "the context's, or the gateway's own pod's",
        "The namespace that sandboxes run in.",
    ),
    "node_selector": Key(_labels, "table of texts", "`{}`", "The labels that a sandbox's node must have."),
    "tolerations": Key(
        values.many(_toleration),
        "list of taints",
        "`[]`",
        "The taints that a sandbox's pod tolerates, each as `KEY`, `KEY=VALUE` or `KEY=VALUE:EFFECT`.",
    ),
    "isolation": Key.choice(("policy", "interface"), '`"policy"`', "How a pod is cut off from the network."),
    "helper_image": Key(
        _image,
        "text",
        "the sandbox's image",
        "The image that checks a pod's isolation. It needs only `python3`. Name one of your own wherever users "
        "choose images.",
    ),
    "pull_secrets": Key(values.many(_name), "list of names", "`[]`", "The Secrets that log in to a private registry."),
    "storage_class": Key(
        _name, "name", "the cluster's default", "The class of each sandbox's own claim. It must honour `fsGroup`."
    ),
    "storage": Key.size(1 << 20, '`"10GiB"`', "The size of each sandbox's own claim."),
    "shared_claims": Key(
        _claims,
        "list of tables",
        "`[]`",
        "The claims that Jupyter has mounted too. Each has a `name` and a `path`, and may have a `sub_path`.",
    ),
    "memory_request": Key.size(
        1 << 20, '`"256MiB"`', "The memory that the scheduler sets aside for a pod, but never more than its limit."
    ),
    "cpu_request": Key.cpus(
        "`0.05`", "The CPU that the scheduler sets aside for a pod, but never more than its limit."
    ),
    "pending_timeout": Key(
        values.duration(most=24 * 3600),
        "time, at most 24h",
        '`"60s"`',
        "How long a pod may find no node, or fail on its node. For an autoscaler, raise this and `start_timeout`.",
    ),
}


@dataclass(frozen=True)
class Region:
    """A place to run sandboxes. `REGION_KEYS` describes the keys. With none set, the place is this machine."""

    engine: str = "auto"
    host: str | None = None
    cert_path: str | None = None
    sync: bool = False
    image: str | None = None
    runtime: str | None = None
    shared: SharedGateway | None = None
    """The shared gateway, for the engine `remote`. A region has no key for it."""
    cluster: Cluster = Cluster()
    """The cluster, for the engine `kubernetes`: the keys of [kubernetes], overridden by the region's own."""

    def at_home(self, home: str) -> "Region":
        """Return this region with a leading ~ in `cert_path` expanded."""
        return replace(self, cert_path=with_home(self.cert_path, home)) if self.cert_path else self


def read_host(value: object) -> str:
    """Read the address of a Docker daemon."""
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
    """Return True for a TCP address other than loopback, where others could read the stream or forge replies."""
    name = urlsplit(host).hostname or ""
    try:
        return host.startswith("tcp://") and name != "localhost" and not ipaddress.ip_address(name).is_loopback
    except ValueError:
        return True


def _folder(value: object) -> str:
    if not values.text(value).startswith(("/", "~/")):
        raise ValueError(f"{quoted(str(value))} must begin with / or ~/")
    return str(value)


REGION_KEYS: Keys = {
    "engine": Key.choice(ENGINES, '`"auto"`', "The region's engine, which replaces the profile's."),
    "host": Key(
        read_host, "address", "the usual daemon", "The Docker daemon's address: `unix:///PATH` or `tcp://HOST:PORT`."
    ),
    "cert_path": Key(
        _folder,
        "path",
        "none",
        "A folder with `ca.pem`, `cert.pem` and `key.pem`, out of every sandbox's reach. A `tcp://` host needs it, "
        "except on loopback.",
    ),
    "sync": Key.flag("`false`", "Never mount the workspace. This is for a daemon that sees only some of your files."),
    "image": Key(values.image, "text", "none", 'The image for a profile that names none, or whose image is `"host"`.'),
    "runtime": Key(values.name, "name", "none", "The runtime for a profile that names none."),
}


def build(keys: Mapping[str, Any], section_keys: Mapping[str, Any]) -> Region:
    """Build a region from its own keys and those of [kubernetes]. Raise ValueError if its keys conflict."""
    own = {key: value for key, value in keys.items() if key not in CLUSTER_KEYS}
    cluster_keys = {key: value for key, value in keys.items() if key in CLUSTER_KEYS}
    if cluster_keys and own.setdefault("engine", KUBERNETES) != KUBERNETES:
        raise ValueError(f'`{next(iter(cluster_keys))}` is only for engine = "kubernetes"')
    if own.get("engine") == KUBERNETES:
        if own.get("host"):
            raise ValueError("`host` is a Docker daemon's. A cluster is named by `kubeconfig` and `context`")
        own["cluster"] = Cluster(**{**section_keys, **cluster_keys})
    region = Region(**own)
    host = region.host or ""
    if region.cert_path and not host.startswith("tcp://"):
        raise ValueError("`cert_path` needs a tcp:// `host`")
    if needs_tls(host) and not region.cert_path:
        raise ValueError(f"{printable(host)} needs TLS: set `cert_path` to a folder with ca.pem, cert.pem and key.pem")
    return region


def find(name: str, regions: Mapping[str, Region]) -> Region:
    """Return the region with this name, or raise SandboxError."""
    if name not in regions:
        hint = "Regions are defined under [regions.NAME] in sandbox.toml."
        if regions:
            hint = f"{suggest(name, regions)} {hint}"
        raise SandboxError("unknown_region", f"There is no region {quoted(name)}.", hint)
    return regions[name]


def profile_keys(region: Region, profile: Mapping[str, object]) -> dict[str, object]:
    """Return the profile keys that a region sets: its engine, and its image and runtime if the profile names none."""
    unset = [key for key in ("image", "runtime") if profile.get(key) in (None, HOST_IMAGE)]
    return {key: value for key in ("engine", *unset) if (value := getattr(region, key))}
