"""The pods and claims that we ask for, as plain values."""

import hashlib
import posixpath
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import SandboxError
from ...policy.folders import within
from ...policy.gpus import ALL, Gpus
from ...policy.regions import Cluster, SharedClaim
from ...text import printable, quoted
from ...wire.records import NAME_SERVER, RUN_FOLDER
from ..base import RUN_FOLDER_SIZE, BoxContext, BoxSpec, Limits, Mask, Mount
from ..containers import GATEWAY_LABEL, NO_GPUS, SANDBOX_LABEL
from ..linux.uid_mapping import GUEST_ID
from .api import Json
from .kubeconfig import OwnPod
from .pod_scripts import INIT

NETWORK_LABEL = "sandbox-kernel.network"
PROVING, CUT_OFF = "proving", "none"
"""Its values. The NetworkPolicy lets pods with the first reach each other's PORT, and nothing else."""
PORT = 29501
PREPARE, NETWORK, MAIN = "prepare", "network", "sandbox"
"""Containers."""
CLAIM_FOLDER = "/claim"

_MANAGED = {"app.kubernetes.io/managed-by": "sandbox-kernel"}
_HELPER = Limits(memory=128 << 20, cpus=1, processes=0)
_HELPER_REQUEST = 32 << 20, 0.01
_PLAIN = re.compile(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?")
_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,100}")


@dataclass(frozen=True)
class PodContext:
    """What all of one start's pods have in common."""

    site: BoxContext
    helper_image: str
    owner: OwnPod | None
    """Only one in the same namespace: the cluster would take any other for gone, and delete what it owns."""
    node: str | None = None
    """The only one that will do."""

    @property
    def cluster(self) -> Cluster:
        return self.site.region.cluster


def safe_name(text: str) -> str:
    """Fit for a name or a label."""
    return text if _PLAIN.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def claim_name(gateway: str, sandbox: str) -> str:
    return f"sandbox-{safe_name(gateway)}-{safe_name(sandbox)}"


def checked_file_name(name: str) -> str:
    if not _FILE_NAME.fullmatch(name):
        raise SandboxError("bad_request", f"{quoted(name)} cannot name a volume or a file.", "Use letters and digits.")
    return name


def claim(setting: PodContext) -> Json:
    site, cluster = setting.site, setting.cluster
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": str(cluster.storage)}}}
    return {
        "metadata": _metadata(
            claim_name(site.gateway, site.sandbox), setting, {SANDBOX_LABEL: safe_name(site.sandbox)}
        ),
        "spec": spec | ({"storageClassName": cluster.storage_class} if cluster.storage_class else {}),
    }


def canary_pod(setting: PodContext) -> Json:
    name = f"sandbox-{safe_name(setting.site.gateway)}-listener"
    return _pod(name, setting, {NETWORK_LABEL: PROVING}, (GUEST_ID, GUEST_ID), [_helper(PREPARE, setting)])


def claim_setup_pod(spec: BoxSpec, setting: PodContext) -> Json:
    """For a box with a shared claim. It must have no fsGroup, which would change the user's files too."""
    container = _helper(PREPARE, setting) | {"volumeMounts": [{"name": "own", "mountPath": CLAIM_FOLDER}]}
    pod = _of_sandbox(spec, setting, CUT_OFF, [container])
    _give_claim(pod, setting, owns_it=True)
    return pod


def box_pod(spec: BoxSpec, setting: PodContext) -> Json:
    cluster, limits = setting.cluster, spec.limits
    scratch = {"tmp": ("/tmp", limits.memory), "shm": ("/dev/shm", limits.memory), "run": (RUN_FOLDER, RUN_FOLDER_SIZE)}
    texts = {f"sandbox-kernel.etc.{number}": text for number, text in enumerate((*spec.etc.values(), ""))}
    files = zip((*map(checked_file_name, spec.etc), ".empty"), texts, strict=True)
    items = [{"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}} for name, key in files]
    volumes: list[Json] = [{"name": "etc", "downwardAPI": {"items": items}}]
    volumes += [
        {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}} for name, (_, size) in scratch.items()
    ]
    mounts = [_mount(name, target, True) for name, (target, _) in scratch.items()]
    mounts += [_mount("etc", f"/etc/{name}", False, name) for name in spec.etc]
    mounts += [_mount("own", volume.target, volume.writable, checked_file_name(volume.name)) for volume in spec.volumes]
    shared = {name: f"shared-{number}" for number, name in enumerate(shared_claims(spec, cluster))}
    volumes += [{"name": ours, "persistentVolumeClaim": {"claimName": name}} for name, ours in shared.items()]
    mounts += [_shared_mount(item, cluster, shared) for item in spec.layout()]
    if any(mask.is_folder for mask in spec.masks):
        volumes.append({"name": "empty", "emptyDir": {}})
    assert spec.image
    request = min(cluster.memory_request, limits.memory), min(cluster.cpu_request, limits.cpus)
    main = _container(MAIN, spec.image, spec.command, limits, request) | {"volumeMounts": mounts}
    if spec.gpus:
        _give_gpus(main, spec.gpus)
    pod = _of_sandbox(spec, setting, PROVING, [main])
    pod["metadata"]["annotations"] = texts
    pod["spec"] |= {"volumes": volumes, "initContainers": _first_steps(spec, setting)}
    pod["spec"]["securityContext"]["sysctls"] = [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]
    if spec.volumes:
        _give_claim(pod, setting, owns_it=not spec.mounts)
    if spec.runtime:
        pod["spec"]["runtimeClassName"] = spec.runtime
    return pod


def shared_claims(spec: BoxSpec, cluster: Cluster) -> list[str]:
    return sorted({_holding(mount.source, cluster).name for mount in spec.mounts})


def _first_steps(spec: BoxSpec, setting: PodContext) -> list[Json]:
    """The last of them proves that the pod has no network."""
    steps = [_helper(PREPARE, setting)]
    if spec.volumes and not spec.mounts:
        steps[0]["volumeMounts"] = [{"name": "own", "mountPath": CLAIM_FOLDER}]
    if setting.cluster.isolation == "interface":
        steps.append(_helper(NETWORK, setting))
        # Only root is given a capability that a container asks for.
        steps[1]["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}
        steps[1]["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    return steps


def _holding(path: str, cluster: Cluster) -> SharedClaim:
    if found := [claim for claim in cluster.shared_claims if within(path, claim.path)]:
        return max(found, key=lambda claim: len(claim.path))
    message = printable(f"{path} cannot be mounted: it is in none of the claims that the cluster shares with us.")
    raise SandboxError("bad_mount", message, "List its claim in `shared_claims`, under [kubernetes].")


def _shared_mount(item: Mount | Mask, cluster: Cluster, names: Mapping[str, str]) -> Json:
    if isinstance(item, Mask):
        return _mount("empty", item.target, False) if item.is_folder else _mount("etc", item.target, False, ".empty")
    claim = _holding(item.source, cluster)
    below = posixpath.normpath(posixpath.join(claim.sub_path, posixpath.relpath(item.source, claim.path)))
    return _mount(names[claim.name], item.target, item.writable, "" if below == "." else below)


def _mount(volume: str, target: str, writable: bool, below: str = "") -> Json:
    try:
        (target + below).encode()
    except UnicodeEncodeError:
        message = printable(f"{target} cannot be mounted in a pod: its name is not UTF-8.")
        raise SandboxError("bad_workspace", message, "Rename it.") from None
    return {"name": volume, "mountPath": target, "readOnly": not writable, "subPath": below}


def _give_gpus(container: Json, gpus: Gpus) -> None:
    if gpus.numbers or gpus.count == ALL:
        message = "On Kubernetes the cluster chooses the GPUs, so `gpus` must say how many."
        raise SandboxError("no_gpu", message, "Set it to a number, as in gpus = 1.")
    container["resources"]["limits"]["nvidia.com/gpu"] = str(gpus.count)
    container["env"] = []


def _give_claim(pod: Json, setting: PodContext, owns_it: bool) -> None:
    site, spec = setting.site, pod["spec"]
    own = {"name": "own", "persistentVolumeClaim": {"claimName": claim_name(site.gateway, site.sandbox)}}
    spec["volumes"] = [*spec.get("volumes", ()), own]
    if owns_it:
        context = spec["securityContext"]
        context |= {"fsGroup": context["runAsGroup"], "fsGroupChangePolicy": "OnRootMismatch"}
    # A restore starts a box beside the last one, and a claim is on one node at a time.
    ours = {key: pod["metadata"]["labels"][key] for key in (GATEWAY_LABEL, SANDBOX_LABEL)}
    beside = {"labelSelector": {"matchLabels": ours}, "topologyKey": "kubernetes.io/hostname"}
    spec["affinity"]["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [beside]}


def _of_sandbox(spec: BoxSpec, setting: PodContext, network: str, containers: list[Json]) -> Json:
    site = setting.site
    labels = {NETWORK_LABEL: network, SANDBOX_LABEL: safe_name(site.sandbox)}
    pod = _pod(claim_name(site.gateway, site.sandbox), setting, labels, spec.ids or (GUEST_ID, GUEST_ID), containers)
    if setting.node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [setting.node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["spec"]["affinity"]["nodeAffinity"] = required
    return pod


def _pod(
    stem: str, setting: PodContext, labels: Mapping[str, str], ids: tuple[int, int], containers: list[Json]
) -> Json:
    cluster = setting.cluster
    tolerations = [
        {"key": each.key, "operator": "Equal" if each.value else "Exists", "value": each.value, "effect": each.effect}
        for each in cluster.tolerations
    ]
    return {
        "metadata": _metadata(f"{stem}-{secrets.token_hex(2)}", setting, labels),
        "spec": {
            "containers": containers,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [NAME_SERVER]},
            "securityContext": {
                "runAsUser": ids[0],
                "runAsGroup": ids[1],
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "nodeSelector": dict(cluster.node_selector),
            "tolerations": tolerations,
            "affinity": {},
            "imagePullSecrets": [{"name": name} for name in cluster.pull_secrets],
        },
    }


def _metadata(name: str, setting: PodContext, labels: Mapping[str, str]) -> Json:
    owners = [{"apiVersion": "v1", "kind": "Pod", "name": own.name, "uid": own.uid} for own in [setting.owner] if own]
    ours = {**_MANAGED, GATEWAY_LABEL: safe_name(setting.site.gateway), **labels}
    return {"name": name, "labels": ours, "ownerReferences": owners}


def _helper(name: str, setting: PodContext) -> Json:
    return _container(name, setting.helper_image, (), _HELPER, _HELPER_REQUEST)


def _container(name: str, image: str, command: Sequence[str], limits: Limits, request: tuple[int, float]) -> Json:
    def amounts(memory: int, cpus: float) -> Json:
        return {"memory": str(memory), "cpu": f"{round(cpus * 1000)}m"}

    return {
        "name": name,
        "image": image,
        # The kubelet would fill in $(NAME).
        "command": [word.replace("$", "$$") for word in ("python3", "-I", "-S", "-c", INIT, name, *command)],
        "workingDir": "/",
        "env": [dict(zip(("name", "value"), NO_GPUS, strict=True))],
        "resources": {"limits": amounts(limits.memory, limits.cpus), "requests": amounts(*request)},
        # That file is on the node's disk, and anybody may write it. Most images let only root into this folder.
        "terminationMessagePath": "/root/.termination-log",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
