"""Keys and engines that the user's own process holds. Nothing is opened or connected to."""

import os
import stat
from collections.abc import Iterator

from ...api.lifecycle import Bypass
from ...policy.folders import with_home
from ...policy.regions import Region
from .ceiling import Files
from .facts import Facts
from .rights import listed

ENGINE_SOCKETS = (
    "/var/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
)
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/token"

_SHARED = "the shared gateway (docs/admin/shared-gateway.md)"


def check(facts: Facts, files: Files) -> Iterator[Bypass]:
    profiles = [profile for file in files.given for profile in file.profiles.values()]
    if names := [name for profile in profiles for name in profile.get("secrets", {})]:
        yield Bypass(
            "secrets",
            f"The user's own process reads {listed(names)}, so any other way around gives the user the value.",
            f"Move each secret to {_SHARED}, and take its variable or file away from the servers.",
        )
    if daemons := list(_daemons(facts, files)):
        yield Bypass(
            "docker",
            f"The user can reach a container engine that is not their own, at {listed(daemons)}. Unless it is "
            "rootless, that is root on its machine.",
            f"Take that access away. Use bubblewrap, the user's own rootless Podman, or {_SHARED}.",
        )
    if paths := [path for path in _cluster_files(facts, files) if os.path.isfile(path) and os.access(path, os.R_OK)]:
        yield Bypass(
            "cluster",
            f"The user can read a cluster's credentials, in {listed(paths)}. Whoever may create pods needs no sandbox.",
            f"Mount no service account's token and no kubeconfig for the servers, and use {_SHARED}.",
        )


def _cluster_files(facts: Facts, files: Files) -> list[str]:
    named = [SERVICE_ACCOUNT, "~/.kube/config", *facts.variables.get("KUBECONFIG", "").split(":")]
    named += [file.sections.get("kubernetes", {}).get("kubeconfig", "") for file in (*files.given, *files.own)]
    named += [region.cluster.kubeconfig or "" for region in _regions(files)]
    return [with_home(path, facts.home) for path in named]


def _regions(files: Files) -> list[Region]:
    return [region for file in (*files.given, *files.own) for region in file.sections.get("regions", {}).values()]


def _daemons(facts: Facts, files: Files) -> Iterator[str]:
    named = [(facts.variables.get("DOCKER_HOST"), facts.variables.get("DOCKER_CERT_PATH"))]
    named += [(region.host, region.cert_path) for region in _regions(files)]
    for url, keys in [*named, *((f"unix://{path}", None) for path in ENGINE_SOCKETS)]:
        scheme, _, place = (url or "").partition("://")
        if scheme == "unix" and _is_anothers_socket(place):
            yield place
        elif place and scheme != "unix" and (not keys or os.access(os.path.expanduser(f"{keys}/key.pem"), os.R_OK)):
            yield f"{scheme}://{place.rpartition('@')[2]}"


def _is_anothers_socket(path: str) -> bool:
    """A rootless daemon's belongs to its user."""
    try:
        found = os.stat(path)
    except OSError:
        return False
    is_own = found.st_uid == os.getuid() != 0
    return stat.S_ISSOCK(found.st_mode) and not is_own and os.access(path, os.W_OK)
