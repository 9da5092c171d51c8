"""A one-node Kubernetes cluster of our own, with RBAC and Pod Security on. It needs root.

    with cluster.start() as kube:
        kube.namespace("mine", level="restricted", enforcing=True)
        kube.load_image("localhost/mine:1", ["rootfs.tar"], env=["PATH=/usr/bin"])
        kube.run("helm", "install", ...)        # or kubectl, as the administrator
        kube.get("/api/v1/namespaces/mine/pods")

- `kube.kubeconfig` is the administrator's, and works from this process and its children.
- A pod reaches the API server at its usual address, so in-cluster credentials work. There is no DNS, and no other
  Service has a route: use a pod's own address, or `kube.inside(...)` to run a program on the node.
- Claims are given folders of `kube.folder / "volumes"`, which this process sees too.
- The RuntimeClass `gvisor` is runsc, through `cluster_runsc.py`.
- NetworkPolicy is ignored, except in a namespace that was made `enforcing`. See `cluster_addons.py`.

It has its own network, mounts and processes, so the machine's are neither used nor changed.
"""

import base64
import contextlib
import glob
import hashlib
import io
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

from . import cluster_node, daemons
from .cache import CACHE, once
from .cluster_addons import ENFORCING, Api
from .waiting import eventually

ROOT = Path(__file__).parents[2]
TOOLS = CACHE / "cluster-tools"
NODE = cluster_node.NAME
_PACKAGES = ("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm")


def tools():
    """Return the folder of Kubernetes' programs and helm, and install them the first time."""

    def install(folder):
        daemons.need("micromamba")
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", folder, *channel, *_PACKAGES], check=True)

    return once(TOOLS.name, install) / "bin"


class Cluster(Api):
    def __init__(self, folder, port, pid):
        super().__init__(folder, f"https://127.0.0.1:{port}")
        self.pid = pid
        self.kubeconfig = self.write_kubeconfig(folder / "admin.yaml", self.token)
        self._images = set()

    def write_kubeconfig(self, path, token, namespace="default"):
        authority = base64.b64encode((self.folder / "ca.pem").read_bytes()).decode()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority-data": authority}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def run(self, program, *arguments, input=None):
        """Run kubectl or helm as the administrator, and return its output."""
        env = {"HOME": str(self.folder), "KUBECONFIG": str(self.kubeconfig)}
        return _output(TOOLS / "bin" / program, *arguments, env=env, input=input)

    def inside(self, *command):
        """Run a program in the node's network namespace, and return its output."""
        return _output("nsenter", "--net", "--target", self.pid, *command)

    def namespace(self, name, level="restricted", enforcing=False):
        """Create a namespace that enforces a Pod Security level, and wait until it can have pods."""
        labels = {"pod-security.kubernetes.io/enforce": level, **({ENFORCING: "true"} if enforcing else {})}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        eventually(lambda: self.get(f"/api/v1/namespaces/{name}/serviceaccounts/default"), 60)
        return name

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def load_image(self, name, layers, env=(), command=()):
        """Load an image from tar files, lowest layer first. Avoid the tag `latest`, which the kubelet would pull."""
        if name in self._images:
            return name
        digests = [_digest(layer) for layer in layers]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": list(env), "Cmd": list(command)},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": digests}]
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            with tarfile.open(file.name, "w") as archive:
                for layer, digest in zip(layers, digests, strict=True):
                    archive.add(os.path.realpath(layer), digest)
                for member, content in (("config.json", config), ("manifest.json", manifest)):
                    info, data = tarfile.TarInfo(member), json.dumps(content).encode()
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
            _output("ctr", "-a", self.folder / "containerd.sock", "-n", "k8s.io", "images", "import", file.name)
        self._images.add(name)
        return name

    def kernel_image(self):
        env = ["PATH=/usr/local/bin:/usr/bin:/bin", "FROM_IMAGE=yes"]
        return self.load_image(daemons.IMAGE, [daemons.root_filesystem(), daemons.git_layer()], env)

    def drop_connections(self):
        """Cut this machine's connections to the API server, as a load balancer's restart would."""
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(str(self.folder / "drop.sock"))
            control.recv(1)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            node = self.get(f"/api/v1/nodes/{NODE}")
            return node and not node["spec"].get("taints") and self.get("/apis/storage.k8s.io/v1/storageclasses/local")
        return False


@contextlib.contextmanager
def start():
    daemons.need("containerd", "ctr", "runc", "busybox", "iptables", "unshare", "nsenter", "ip", root=True)
    daemons.need(f"{cluster_node.CNI_PLUGINS}/ptp")
    programs, folder = tools(), Path(tempfile.mkdtemp(prefix="cluster-")).resolve()
    cluster_node.write_credentials(folder)
    apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The port is on our loopback, not the node's, so it inherits the socket.
    with socket.create_server(("127.0.0.1", 0), backlog=512) as door, open(folder / "node.log", "w") as log:
        command = [*apart, sys.executable, "-m", cluster_node.__name__, folder, programs, str(door.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[door.fileno()], cwd=ROOT
        )
        port = door.getsockname()[1]
    try:
        cluster = Cluster(folder, port, process.pid)
        eventually(lambda: (folder / "containerd.sock").exists() or process.poll() is not None, 60)
        assert process.poll() is None, (folder / "node.log").read_text()
        cluster.load_image(cluster_node.PAUSE, [_busybox(folder)], command=["/busybox", "sleep", "2147483647"])
        eventually(lambda: process.poll() is not None or cluster._is_ready(), 180)
        assert process.poll() is None, (folder / "node.log").read_text()
        yield cluster
    finally:
        _stop(process, folder)


def _stop(process, folder):
    """Close the node's input, which ends all its processes. Then remove their cgroups and files."""
    tasks = glob.glob(f"/proc/{process.pid}/root/run/containerd/io.containerd.runtime.v2.task/k8s.io/*")
    groups = [f"/k8s.io/{os.path.basename(task)}" for task in tasks]
    process.stdin.close()
    process.wait(60)
    for group in (*groups, "/k8s.io"):
        for path in (f"/sys/fs/cgroup{group}", *glob.glob(f"/sys/fs/cgroup/*{glob.escape(group)}")):
            with contextlib.suppress(OSError):
                os.rmdir(path)
    subprocess.run(["rm", "-rf", "--one-file-system", folder])


def _busybox(folder):
    with tarfile.open(folder / "busybox.tar", "w", dereference=True) as archive:
        archive.add(shutil.which("busybox"), "busybox")
    return folder / "busybox.tar"


def _digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
