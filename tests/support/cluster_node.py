"""The first process of the test cluster's namespaces: `FOLDER PROGRAMS DESCRIPTOR`. It ends when its input does."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import trustme

from . import cluster_addons

NAME = "node"
ADDRESS = "10.200.0.1"
PAUSE = "localhost/pause:1"
CERTIFIED = "certified"
"""The user whose certificate and key are in client.pem. This user begins with no permissions."""
CNI_PLUGINS = "/usr/lib/cni"
_API_SERVICE = "10.96.0.1"
# The kubelet would set these for the whole machine. It is shown files that have its values already.
_TUNABLES = {
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_CONTAINERD = """\
version = 2
root = "{folder}/containerd"
state = "/run/containerd"
grpc.address = "{folder}/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runsc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{runsc}"
"""


def write_credentials(folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = authority.issue_cert("127.0.0.1", ADDRESS, _API_SERVICE, "kubernetes.default.svc")
    server.cert_chain_pems[0].write_to_path(folder / "server.pem")
    server.private_key_pem.write_to_path(folder / "server.key")
    client = authority.issue_cert("client.test", common_name=CERTIFIED)
    client.private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(folder / "accounts.key")
    (folder / "token").write_text(token := secrets.token_hex())
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")


def _set_apart(folder):
    def run(*command):
        subprocess.run(command, check=True)

    run("ip", "link", "set", "lo", "up")
    for address in (ADDRESS, _API_SERVICE):
        run("ip", "address", "add", f"{address}/32", "dev", "lo")
    run("mount", "--make-rshared", "/")
    for place in ("/run", "/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "none", place)
    for name, value in _TUNABLES.items():
        if os.path.exists(f"/proc/sys/{name}"):
            (stand_in := folder / name.replace("/", ".")).write_text(f"{value}\n")
            run("mount", "--bind", stand_in, f"/proc/sys/{name}")


def _configure(folder):
    known = {"pause": PAUSE, "plugins": CNI_PLUGINS, "runsc": Path(__file__).with_name("cluster_runsc.py")}
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder, **known))
    addresses = {"type": "host-local", "subnet": "10.201.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}
    cluster = {"server": "https://127.0.0.1", "certificate-authority": f"{folder}/ca.pem"}
    files = {
        "cni/pods.conflist": {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]},
        "inner.json": {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": (folder / "token").read_text()}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        },
        "kubelet.json": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "featureGates": {"KubeletInUserNamespace": True},
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            "resolvConf": "",
            "volumePluginDir": f"{folder}/plugins",
        },
    }
    (folder / "cni").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _commands(folder):
    """Return the commands that start at once, and those that must wait for the API server."""
    client = [f"--kubeconfig={folder}/inner.json"]
    alone = [*client, "--leader-elect=false", "--secure-port=0"]
    first = [
        ["containerd", f"--config={folder}/containerd.toml"],
        ["etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync", "--log-level=error"],
        [
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--secure-port=443",
            f"--advertise-address={ADDRESS}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens.csv",
            f"--client-ca-file={folder}/ca.pem",
            f"--tls-cert-file={folder}/server.pem",
            f"--tls-private-key-file={folder}/server.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--kubelet-preferred-address-types=InternalIP",
        ],
    ]
    then = [
        ["kube-scheduler", *alone],
        [
            "kube-controller-manager",
            *alone,
            f"--root-ca-file={folder}/ca.pem",
            f"--flex-volume-plugin-dir={folder}/plugins",
            "--kube-api-qps=200",
        ],
        [
            "kubelet",
            *client,
            f"--config={folder}/kubelet.json",
            f"--root-dir={folder}/kubelet",
            f"--hostname-override={NAME}",
            f"--node-ip={ADDRESS}",
        ],
    ]
    return first, then


class _Door:
    """Forwards connections from the machine's loopback to the API server."""

    def __init__(self, listener, folder):
        self._open = set()
        control = socket.socket(socket.AF_UNIX)
        control.bind(str(folder / "drop.sock"))
        control.listen()
        _aside(self._serve, listener)
        _aside(self._drop_when_asked, control)

    def _serve(self, listener):
        while True:
            _aside(self._join, listener.accept()[0])

    def _join(self, outer):
        with contextlib.suppress(OSError), outer, socket.create_connection(("127.0.0.1", 443)) as inner:
            for end in (outer, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open.add(outer)
            back = _aside(self._carry, inner, outer)
            self._carry(outer, inner)
            back.join()
        self._open.discard(outer)

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _drop_when_asked(self, control):
        while True:
            with control.accept()[0]:
                for connection in list(self._open):
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)


def _aside(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _die(error):
    traceback.print_exception(error.exc_value)
    os._exit(1)


def main(folder, programs, door):
    threading.excepthook = _die
    _aside(lambda: (sys.stdin.read(), os._exit(0)))
    _set_apart(folder)
    _configure(folder)
    _Door(socket.socket(fileno=door), folder)
    api, running = cluster_addons.Api(folder, "https://127.0.0.1"), {}

    def start(commands):
        for name, *arguments in commands:
            with open(folder / f"{name}.log", "w") as log:
                program = shutil.which(name, path=programs) or name
                process = subprocess.Popen([program, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                running[process.pid] = name, process

    def go_on():
        while not api.is_up():
            time.sleep(0.2)
        start(then)
        for work in cluster_addons.install(api, NAME):
            _aside(work)

    first, then = _commands(folder)
    start(first)
    _aside(go_on)
    # Containers' shims are left to this process. It takes only those, since the add-ons wait for their own.
    while True:
        for pid in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
            if pid not in running:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        for name, process in list(running.values()):
            if process.poll() is not None:
                sys.exit(f"{name} ended:\n{(folder / f'{name}.log').read_text()[-3000:]}")
        time.sleep(0.5)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
