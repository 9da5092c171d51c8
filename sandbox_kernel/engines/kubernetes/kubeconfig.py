"""Finding the cluster and the credentials for it. This reads files; it runs nothing and connects to nothing."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import suggest
from ...policy.folders import with_home
from ...policy.regions import Cluster
from ...text import printable, quoted
from ..base import EngineUnavailable

ENV_NAMES = ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HOME", "PATH")
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_CURRENT_CONTEXT = "current-context"
_FILE_KEYS = ("client-certificate", "client-key", "tokenFile", "certificate-authority")


@dataclass(frozen=True)
class ClusterAccess:
    """How to reach one namespace. It holds no secret, and notes for the sweep store its fields by name."""

    server: str
    namespace: str
    files: str = ""
    """Kubeconfig files, joined by colons. Empty for the service account of the pod that we run in."""
    context: str = ""
    home: str = ""
    """HOME for a credential plugin."""
    programs: str = ""
    """PATH for a credential plugin."""

    def __str__(self) -> str:
        return printable(f"the namespace {self.namespace} at {self.server}")


@dataclass(frozen=True)
class OwnPod:
    """The pod that this process runs in."""

    name: str
    uid: str
    namespace: str
    node: str | None


def find_cluster(cluster: Cluster, env: Mapping[str, str]) -> ClusterAccess:
    """Use the settings' kubeconfig, or else KUBECONFIG, ~/.kube/config or this pod's service account."""
    files = _kubeconfig_files(cluster, env)
    host = env.get("KUBERNETES_SERVICE_HOST")
    if not files and host and (SERVICE_ACCOUNT / "token").exists() and not cluster.context:
        if ":" in host:
            host = f"[{host}]"
        url = f"https://{host}:{env.get('KUBERNETES_SERVICE_PORT', 443)}"
        return ClusterAccess(url, cluster.namespace or (SERVICE_ACCOUNT / "namespace").read_text().strip())
    if not files:
        raise EngineUnavailable(
            "No Kubernetes cluster is set up: there is no kubeconfig, and this is not a pod with a service account.",
            "Set `kubeconfig` under [kubernetes] in sandbox.toml, or the variable KUBECONFIG.",
        )
    documents = list(map(_read, files))
    name = cluster.context or next(
        (str(document[_CURRENT_CONTEXT]) for document in documents if document.get(_CURRENT_CONTEXT)), ""
    )
    contexts = _entries_by_name(documents, "context")
    clusters = _entries_by_name(documents, "cluster")
    if name not in contexts:
        problem = f"no context {quoted(name)}" if name else "no current context"
        hint = f"{suggest(name, contexts)} Set `context` under [kubernetes] in sandbox.toml."
        raise EngineUnavailable(printable(f"{files[0]} has {problem}."), hint)
    if not (server := clusters.get(str(contexts[name].get("cluster")), {}).get("server")):
        raise _unusable(files[0], f"the context {quoted(name)} names no cluster with a server")
    namespace = cluster.namespace or str(contexts[name].get("namespace") or "default")

    return ClusterAccess(
        str(server).rstrip("/"), namespace, ":".join(files), name, env.get("HOME", ""), env.get("PATH", "")
    )


def key_files(access: ClusterAccess) -> tuple[str, ...]:
    """Return the files whose reader could control the cluster, or whose writer could make the gateway run code."""
    if not access.files:
        return str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")
    return tuple(path for file in access.files.split(":") for path in (file, *_referenced_files(file)))


def own_pod() -> OwnPod | None:
    """Return the pod that we run in, as named by its service account's token."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        payload = (SERVICE_ACCOUNT / "token").read_text().split(".")[1]
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))["kubernetes.io"]
        node = claims.get("node", {}).get("name")
        return OwnPod(claims["pod"]["name"], claims["pod"]["uid"], claims["namespace"], node)
    return None


def _kubeconfig_files(cluster: Cluster, env: Mapping[str, str]) -> list[str]:
    """Return the kubeconfig files that exist.

    It is an error if some are named and all are missing, since a fallback could select another cluster.
    """
    home = env.get("HOME") or os.path.expanduser("~")
    named = cluster.kubeconfig or env.get("KUBECONFIG", "")
    paths = [with_home(path, home) for path in named.split(":") if path]
    for path in paths:
        if not os.path.isabs(path):
            raise EngineUnavailable(f"KUBECONFIG names {quoted(path)}, which is not a full path.", "Begin it with /.")
    found = list(filter(os.path.exists, paths or [f"{home}/.kube/config"]))
    if paths and not found:
        raise _unusable(paths[0], "there is no such file")
    return found


def _read(path: str) -> dict[str, Any]:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        with open(path, "rb") as file:
            document = yaml.safe_load(file)
    except OSError as error:
        raise _unusable(path, str(error.strerror)) from None
    except (yaml.YAMLError, RecursionError):  # the parser's message would quote a line, which may hold a key
        raise _unusable(path, "it is not valid YAML") from None
    if not isinstance(document, dict):
        raise _unusable(path, "it is empty, or is not a kubeconfig")
    return document


def _entries_by_name(documents: list[dict[str, Any]], kind: str) -> dict[str, dict[str, Any]]:
    """Return the contexts, clusters or users of these kubeconfigs. The first entry of each name wins."""
    found: dict[str, dict[str, Any]] = {}
    for entries in (document.get(f"{kind}s") for document in documents):
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and isinstance(entry.get(kind), dict):
                found.setdefault(str(entry.get("name")), entry[kind])
    return found


def _referenced_files(file: str) -> Iterator[str]:
    """Yield the key files and credential plugins that a kubeconfig names."""
    documents = [_read(file)]
    for entry in (*_entries_by_name(documents, "user").values(), *_entries_by_name(documents, "cluster").values()):
        paths = [str(entry[key]) for key in _FILE_KEYS if entry.get(key)]
        if isinstance(plugin := entry.get("exec"), dict) and "/" in str(plugin.get("command")):
            paths.append(str(plugin["command"]))
        yield from (os.path.join(os.path.dirname(file), path) for path in paths)


def _unusable(path: str, cause: str) -> EngineUnavailable:
    return EngineUnavailable(
        printable(f"The kubeconfig {path} cannot be used: {cause}."),
        "Correct it, or name another with `kubeconfig` under [kubernetes] in sandbox.toml.",
    )
