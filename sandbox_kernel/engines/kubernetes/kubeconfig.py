"""Which cluster is meant, and with whose credentials. It reads files, and neither runs nor connects to anything."""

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

VARIABLES = ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HOME", "PATH")
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_CURRENT = "current-context"
_FILE_KEYS = ("client-certificate", "client-key", "tokenFile", "certificate-authority")


@dataclass(frozen=True)
class ClusterAccess:
    """It holds no secret, so it can be written down for a sweep."""

    server: str
    namespace: str
    files: str = ""
    """Kubeconfig files, joined by colons. With none, it is the account of the pod that we run in."""
    context: str = ""
    home: str = ""
    programs: str = ""
    """These two are HOME and PATH for a credential plugin."""

    def __str__(self) -> str:
        return printable(f"the namespace {self.namespace} at {self.server}")


@dataclass(frozen=True)
class OwnPod:
    name: str
    uid: str
    namespace: str
    node: str | None


def find_cluster(cluster: Cluster, variables: Mapping[str, str]) -> ClusterAccess:
    """The settings' kubeconfig, or KUBECONFIG, or ~/.kube/config, or else this pod's own account."""
    files, host = _files(cluster, variables), variables.get("KUBERNETES_SERVICE_HOST")
    if not files and host and (ACCOUNT / "token").exists() and not cluster.context:
        inside = f"https://{f'[{host}]' if ':' in host else host}:{variables.get('KUBERNETES_SERVICE_PORT', 443)}"
        return ClusterAccess(inside, cluster.namespace or (ACCOUNT / "namespace").read_text().strip())
    if not files:
        raise EngineUnavailable(
            "No Kubernetes cluster is set up: there is no kubeconfig, and this is not a pod with a service account.",
            "Set `kubeconfig` under [kubernetes] in sandbox.toml, or the variable KUBECONFIG.",
        )
    documents = list(map(_read, files))
    name = cluster.context or next((str(each[_CURRENT]) for each in documents if each.get(_CURRENT)), "")
    contexts, clusters = _named(documents, "context"), _named(documents, "cluster")
    if name not in contexts:
        lack = f"no context {quoted(name)}" if name else "no current context"
        hint = f"{suggest(name, contexts)} Set `context` under [kubernetes] in sandbox.toml."
        raise EngineUnavailable(printable(f"{files[0]} has {lack}."), hint)
    if not (server := clusters.get(str(contexts[name].get("cluster")), {}).get("server")):
        raise _unusable(files[0], f"the context {quoted(name)} names no cluster with a server")
    namespace = cluster.namespace or str(contexts[name].get("namespace") or "default")
    home, programs = variables.get("HOME", ""), variables.get("PATH", "")
    return ClusterAccess(str(server).rstrip("/"), namespace, ":".join(files), name, home, programs)


def is_present(variables: Mapping[str, str]) -> bool:
    with contextlib.suppress(EngineUnavailable):
        return bool(find_cluster(Cluster(), variables))
    return False


def key_files(access: ClusterAccess) -> tuple[str, ...]:
    """Whoever could read these has the cluster, and whoever could write them chooses what the gateway runs."""
    if not access.files:
        return str(ACCOUNT / "token"), str(ACCOUNT / "ca.crt")
    return tuple(path for file in access.files.split(":") for path in (file, *_mentioned(file)))


def own_pod() -> OwnPod | None:
    """The one that we run in, as its account's token names it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode((ACCOUNT / "token").read_text().split(".")[1] + "=="))
        about = claims["kubernetes.io"]
        return OwnPod(about["pod"]["name"], about["pod"]["uid"], about["namespace"], about.get("node", {}).get("name"))
    return None


def _files(cluster: Cluster, variables: Mapping[str, str]) -> list[str]:
    """One that is named and missing is an error, or another cluster might be taken for it."""
    home = variables.get("HOME") or os.path.expanduser("~")
    named = cluster.kubeconfig or variables.get("KUBECONFIG", "")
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
    except (yaml.YAMLError, RecursionError):  # its own words would quote a line, which may hold a key
        raise _unusable(path, "it is not valid YAML") from None
    if not isinstance(document, dict):
        raise _unusable(path, "it is empty, or is something else")
    return document


def _named(documents: list[dict[str, Any]], kind: str) -> dict[str, dict[str, Any]]:
    """The first of each name counts."""
    found: dict[str, dict[str, Any]] = {}
    for entries in (document.get(f"{kind}s") for document in documents):
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and isinstance(entry.get(kind), dict):
                found.setdefault(str(entry.get("name")), entry[kind])
    return found


def _mentioned(file: str) -> Iterator[str]:
    documents = [_read(file)]
    for entry in (*_named(documents, "user").values(), *_named(documents, "cluster").values()):
        paths = [str(entry[key]) for key in _FILE_KEYS if entry.get(key)]
        if isinstance(plugin := entry.get("exec"), dict) and "/" in str(plugin.get("command")):
            paths.append(str(plugin["command"]))
        yield from (os.path.join(os.path.dirname(file), path) for path in paths)


def _unusable(path: str, why: str) -> EngineUnavailable:
    return EngineUnavailable(
        printable(f"The kubeconfig {path} cannot be used: {why}."),
        "Correct it, or name another with `kubeconfig` under [kubernetes] in sandbox.toml.",
    )
