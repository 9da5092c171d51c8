"""[kubernetes]: how to reach a cluster, and where in it sandboxes run. A region takes the same keys."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..errors import suggest
from ..text import quoted
from . import values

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


READERS: Mapping[str, Callable[[object], object]] = {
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
