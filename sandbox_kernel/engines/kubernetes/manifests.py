"""The pods and claims that we ask for, as plain values. There is no I/O here."""

import hashlib
import posixpath
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import SandboxError
from ...policy.folders import within
from ...policy.host_resources import ALL_GPUS, Gpus
from ...policy.regions import Cluster, SharedClaim
from ...text import printable, quoted
from ...wire.records import NAME_SERVER, RUN_FOLDER
from ..base import GATEWAY_LABEL, NO_GPUS, RUN_FOLDER_SIZE, SANDBOX_LABEL, BoxContext, BoxSpec, Limits, Mask, Mount
from ..linux.uid_mapping import GUEST_ID
from .api import Json
from .kubeconfig import OwnPod
from .pod_scripts import INIT

NETWORK_LABEL = "sandbox-kernel.network"
PROVING, CUT_OFF = "proving", "none"
"""The values of NETWORK_LABEL. The NetworkPolicy lets "proving" pods reach each other's PORT, and nothing else."""
PORT = 29501
PREPARE, NETWORK, MAIN = "prepare", "network", "sandbox"
"""The names of a pod's containers, in the order in which they run."""
CLAIM_FOLDER = "/claim"

_MANAGED_BY = {"app.kubernetes.io/managed-by": "sandbox-kernel"}
_HELPER_LIMITS = Limits(memory=128 << 20, cpus=1, processes=0)
_HELPER_REQUEST = 32 << 20, 0.01
_SAFE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?")
_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,100}")


@dataclass(frozen=True)
class PodContext:
    """What all the pods of one start have in common."""

    box_context: BoxContext
    helper_image: str
    owner: OwnPod | None
    """The pod whose deletion deletes ours. It must be in the same namespace, or the cluster takes it for gone."""
    node: str | None = None
    """The node that the pods must run on, if a shared claim can be mounted on only one."""

    @property
    def cluster(self) -> Cluster:
        return self.box_context.region.cluster


def safe_name(text: str) -> str:
    """Return the text if it is valid in a name or a label, and a hash of it if not."""
    return text if _SAFE_NAME.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def claim_name(context: BoxContext) -> str:
    return f"sandbox-{safe_name(context.gateway)}-{safe_name(context.sandbox)}"


def checked_file_name(name: str) -> str:
    if not _FILE_NAME.fullmatch(name):
        raise SandboxError("bad_request", f"{quoted(name)} cannot name a volume or a file.", "Use letters and digits.")
    return name


def claim(context: PodContext) -> Json:
    """Return the PersistentVolumeClaim that holds a sandbox's volumes."""
    cluster = context.cluster
    sandbox = context.box_context.sandbox
    spec: Json = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": str(cluster.storage)}}}
    if cluster.storage_class:
        spec["storageClassName"] = cluster.storage_class
    name = claim_name(context.box_context)
    return {"metadata": _metadata(name, context, {SANDBOX_LABEL: safe_name(sandbox)}), "spec": spec}


def canary_pod(context: PodContext) -> Json:
    name = f"sandbox-{safe_name(context.box_context.gateway)}-listener"
    return _pod(name, context, {NETWORK_LABEL: PROVING}, (GUEST_ID, GUEST_ID), [_helper_container(PREPARE, context)])


def claim_setup_pod(spec: BoxSpec, context: PodContext) -> Json:
    """Return a pod that prepares the sandbox's own claim, for a box that also mounts a shared claim.

    Such a box must have no fsGroup, which would change the group of the user's files too.
    """
    container = _helper_container(PREPARE, context) | {"volumeMounts": [{"name": "own", "mountPath": CLAIM_FOLDER}]}
    pod = _sandbox_pod(spec, context, CUT_OFF, [container])
    _add_claim(pod, context, set_fs_group=True)
    return pod


def box_pod(spec: BoxSpec, context: PodContext) -> Json:
    """Return a box's pod. Its init containers must succeed before the guest's container is created."""
    cluster = context.cluster
    limits = spec.limits
    # Files for /etc travel as annotations, which the downward API shows as files. One more, empty, masks files.
    annotations = {}
    etc_items = []
    etc_files = [*((checked_file_name(name), text) for name, text in spec.etc.items()), (".empty", "")]
    for number, (name, text) in enumerate(etc_files):
        key = f"sandbox-kernel.etc.{number}"
        annotations[key] = text
        etc_items.append({"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    volumes: list[Json] = [{"name": "etc", "downwardAPI": {"items": etc_items}}]
    mounts = []
    scratch = [("tmp", "/tmp", limits.memory), ("shm", "/dev/shm", limits.memory), ("run", RUN_FOLDER, RUN_FOLDER_SIZE)]
    for name, target, size in scratch:
        volumes.append({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}})
        mounts.append(_mount(name, target, True))
    mounts += [_mount("etc", f"/etc/{name}", False, name) for name in spec.etc]
    mounts += [_mount("own", volume.target, volume.writable, checked_file_name(volume.name)) for volume in spec.volumes]
    shared = {claim: f"shared-{number}" for number, claim in enumerate(shared_claims(spec, cluster))}
    volumes += [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in shared.items()]
    mounts += [_shared_mount(item, cluster, shared) for item in spec.layout()]
    if any(mask.is_folder for mask in spec.masks):
        volumes.append({"name": "empty", "emptyDir": {}})
    assert spec.image
    request = min(cluster.memory_request, limits.memory), min(cluster.cpu_request, limits.cpus)
    main = _container(MAIN, spec.image, spec.command, limits, request) | {"volumeMounts": mounts}
    if spec.gpus:
        _add_gpus(main, spec.gpus)
    pod = _sandbox_pod(spec, context, PROVING, [main])
    pod["metadata"]["annotations"] = annotations
    pod["spec"] |= {"volumes": volumes, "initContainers": _init_containers(spec, context)}
    pod["spec"]["securityContext"]["sysctls"] = [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]
    if spec.volumes:
        _add_claim(pod, context, set_fs_group=not spec.mounts)
    if spec.runtime:
        pod["spec"]["runtimeClassName"] = spec.runtime
    return pod


def shared_claims(spec: BoxSpec, cluster: Cluster) -> list[str]:
    """Return the names of the shared claims that hold the spec's mounts."""
    return sorted({_claim_containing(mount.source, cluster).name for mount in spec.mounts})


def _init_containers(spec: BoxSpec, context: PodContext) -> list[Json]:
    """Return the init containers. The isolation check runs in the last of them."""
    containers = [_helper_container(PREPARE, context)]
    if spec.volumes and not spec.mounts:
        containers[0]["volumeMounts"] = [{"name": "own", "mountPath": CLAIM_FOLDER}]
    if context.cluster.isolation == "interface":
        containers.append(_helper_container(NETWORK, context))
        # Only root is given a capability that a container asks for.
        containers[1]["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}
        containers[1]["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    return containers


def _claim_containing(path: str, cluster: Cluster) -> SharedClaim:
    if found := [claim for claim in cluster.shared_claims if within(path, claim.path)]:
        return max(found, key=lambda claim: len(claim.path))
    message = printable(f"{path} cannot be mounted: it is in none of the claims that the cluster shares with us.")
    raise SandboxError("bad_mount", message, "List its claim in `shared_claims`, under [kubernetes].")


def _shared_mount(item: Mount | Mask, cluster: Cluster, names: Mapping[str, str]) -> Json:
    if isinstance(item, Mask):
        return _mount("empty", item.target, False) if item.is_folder else _mount("etc", item.target, False, ".empty")
    claim = _claim_containing(item.source, cluster)
    sub_path = posixpath.normpath(posixpath.join(claim.sub_path, posixpath.relpath(item.source, claim.path)))
    return _mount(names[claim.name], item.target, item.writable, "" if sub_path == "." else sub_path)


def _mount(volume: str, target: str, writable: bool, sub_path: str = "") -> Json:
    try:
        (target + sub_path).encode()
    except UnicodeEncodeError:
        message = printable(f"{target} cannot be mounted in a pod: its name is not UTF-8.")
        raise SandboxError("bad_workspace", message, "Rename it.") from None
    return {"name": volume, "mountPath": target, "readOnly": not writable, "subPath": sub_path}


def _add_gpus(container: Json, gpus: Gpus) -> None:
    if gpus.numbers or gpus.count == ALL_GPUS:
        message = "On Kubernetes the cluster chooses the GPUs, so `gpus` must say how many."
        raise SandboxError("no_gpu", message, "Set it to a number, as in gpus = 1.")
    container["resources"]["limits"]["nvidia.com/gpu"] = str(gpus.count)
    container["env"] = []


def _add_claim(pod: Json, context: PodContext, set_fs_group: bool) -> None:
    """Give the pod the sandbox's own claim. With `set_fs_group`, the claim's files are given to the guest."""
    spec = pod["spec"]
    name = claim_name(context.box_context)
    spec["volumes"] = [*spec.get("volumes", ()), {"name": "own", "persistentVolumeClaim": {"claimName": name}}]
    if set_fs_group:
        security = spec["securityContext"]
        security |= {"fsGroup": security["runAsGroup"], "fsGroupChangePolicy": "OnRootMismatch"}
    # A restore starts a box beside the last one, and a claim is on one node at a time.
    labels = {key: pod["metadata"]["labels"][key] for key in (GATEWAY_LABEL, SANDBOX_LABEL)}
    same_node = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    spec["affinity"]["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [same_node]}


def _sandbox_pod(spec: BoxSpec, context: PodContext, network: str, containers: list[Json]) -> Json:
    labels = {NETWORK_LABEL: network, SANDBOX_LABEL: safe_name(context.box_context.sandbox)}
    pod = _pod(claim_name(context.box_context), context, labels, spec.ids or (GUEST_ID, GUEST_ID), containers)
    if context.node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [context.node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["spec"]["affinity"]["nodeAffinity"] = required
    return pod


def _pod(
    stem: str, context: PodContext, labels: Mapping[str, str], ids: tuple[int, int], containers: list[Json]
) -> Json:
    cluster = context.cluster
    tolerations = [
        {
            "key": toleration.key,
            "operator": "Equal" if toleration.value else "Exists",
            "value": toleration.value,
            "effect": toleration.effect,
        }
        for toleration in cluster.tolerations
    ]
    return {
        "metadata": _metadata(f"{stem}-{secrets.token_hex(2)}", context, labels),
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


def _metadata(name: str, context: PodContext, labels: Mapping[str, str]) -> Json:
    owner = context.owner
    owners = [{"apiVersion": "v1", "kind": "Pod", "name": owner.name, "uid": owner.uid}] if owner else []
    labels = {**_MANAGED_BY, GATEWAY_LABEL: safe_name(context.box_context.gateway), **labels}
    return {"name": name, "labels": labels, "ownerReferences": owners}


def _helper_container(name: str, context: PodContext) -> Json:
    return _container(name, context.helper_image, (), _HELPER_LIMITS, _HELPER_REQUEST)


def _container(name: str, image: str, command: Sequence[str], limits: Limits, request: tuple[int, float]) -> Json:
    def amounts(memory: int, cpus: float) -> Json:
        return {"memory": str(memory), "cpu": f"{round(cpus * 1000)}m"}

    return {
        "name": name,
        "image": image,
        # Escape "$", or the kubelet would expand $(NAME).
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
