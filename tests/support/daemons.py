"""Docker and Podman daemons that the tests start themselves.

Each has its own folder, socket and network namespace, so the machine's own are neither used nor changed.
"""

import contextlib
import io
import json
import os
import re
import shutil
import socket as sockets
import subprocess
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import docker
import psutil
import trustme

from sandbox_kernel.api.paths import is_listening

from . import warm_boxes
from .cache import once
from .waiting import eventually

IMAGE = "localhost/test-kernel:1"
REGISTRY = "127.0.0.1:5000"
_MACHINES = dict(os.environ)
"""The environment as it was before any test gave apt a mirror of its own."""
_OF_GIT = r"\./usr/(bin/git.*|(lib|share)/git-core/.*|lib/[^/]*-linux-gnu/lib[^/]*)"
_OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Of the temporary folder, which holds every World, it keeps only its own part.
_HIDE = 'mount --bind "$0" /mnt && mount -t tmpfs none "${0%/*}" && mkdir "$0" && mount --move /mnt "$0" && exec "$@"'
_OWN_FILES = ["unshare", "--mount", "--propagation", "private", "sh", "-c", _HIDE]


class Missing(Exception):
    """The machine lacks a program or a permission that a test needs."""


def need(*programs, root=False):
    if root and os.geteuid() != 0:
        raise Missing("this needs root")
    if absent := [program for program in programs if not shutil.which(program)]:
        raise Missing(f"this needs {', '.join(absent)}")


def root_filesystem():
    """Return a tar file of a small Debian with apt, Python and ipykernel. It is built once."""

    def build(archive):
        need("mmdebstrap", root=True)
        options = ["--quiet", "--variant=essential", "--include=apt,python3,python3-pip,python3-ipykernel"]
        subprocess.run(
            ["mmdebstrap", *options, "--dpkgopt=path-exclude=/usr/share/doc/*", "bookworm", archive],
            env=_MACHINES,
            check=True,
        )

    return once("bookworm-apt-ipykernel.tar", build)


def git_layer():
    """Return a layer that adds Git to `root_filesystem`. Unpacking Git takes a tenth of the time of installing it."""

    def build(archive):
        need("mmdebstrap", root=True)
        command = ["mmdebstrap", "--quiet", "--variant=extract", "--include=git", "bookworm"]
        data = subprocess.run(command, env=_MACHINES, stdout=subprocess.PIPE, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(data)) as whole, tarfile.open(archive, "w") as layer:
            for member in whole:
                member.name = re.sub(r"^\./lib/", "./usr/lib/", member.name)  # below, /lib is a link
                if not member.isdir() and re.fullmatch(_OF_GIT, member.name):
                    layer.addfile(member, whole.extractfile(member) if member.isfile() else None)

    return once("bookworm-git.tar", build)


class Daemon:
    def __init__(self, socket, pid=None):
        self.socket = str(socket)
        self.url = f"unix://{socket}"
        self.pid = pid
        self.api = docker.APIClient(self.url, version="auto", timeout=170)

    def kernel_image(self):
        if not self.api.images(IMAGE):
            with open(root_filesystem(), "rb") as archive:
                self.api.import_image_from_data(archive, IMAGE)  # Podman ignores a separate tag
            self.derive(IMAGE, "true", changes=["ENV PATH=/usr/local/bin:/usr/bin:/bin FROM_IMAGE=yes"])
        return IMAGE

    def derive(self, name, command, changes=None):
        """Make an image by running a shell command in the kernel image, and return its name."""
        config = self.api.create_host_config(network_mode="none")
        container = self.api.create_container(IMAGE, ["/bin/sh", "-c", command], host_config=config)
        self.api.start(container)
        assert self.api.wait(container)["StatusCode"] == 0
        self.api.commit(container, *name.rsplit(":", 1), changes=changes)
        self.api.remove_container(container)
        return name

    def contents(self):
        """Return all the daemon's containers, volumes and images, except those of warm boxes."""
        images = {image["Id"]: sorted(image["RepoTags"] or ()) for image in self.api.images(all=True)}
        return (
            {container["Id"] for container in self._containers()},
            set(self._volumes()),
            {id: names for id, names in images.items() if "sandbox-kernel-host" not in str(names)},
        )

    def volumes(self):
        """Return the names of the volumes that gateways made, except those of warm boxes."""
        return self._volumes(label="sandbox-kernel.gateway")

    def containers(self, gateway=None):
        """Return the containers that gateways made, except those of warm boxes."""
        label = "sandbox-kernel.gateway" + (f"={gateway}" if gateway else "")
        listed = partial(self._containers, label=label)
        with contextlib.suppress(AssertionError):  # a gateway does not wait for the removal of one that has ended
            eventually(lambda: not any(map(self._has_ended, listed())))
        return listed()

    def _volumes(self, **filters):
        return warm_boxes.excluded_from(lambda: [each["Name"] for each in self.api.volumes(filters)["Volumes"] or ()])

    def _containers(self, **filters):
        list_all = partial(self.api.containers, all=True, filters=filters)
        return warm_boxes.excluded_from(list_all, lambda container: str(container["Names"]))

    def _has_ended(self, container):
        try:
            state = self.api.inspect_container(container)["State"]
        except docker.errors.APIError as error:
            # Podman answers 500 for one that goes while it is being inspected.
            if error.status_code == 404 or "no such container" in error.explanation:
                return True
            raise
        return state["Status"] != "created" and not os.path.exists(f"/proc/{state['Pid']}")

    @contextlib.contextmanager
    def registry(self, folder):
        """Run an image registry at REGISTRY, on the daemon's own loopback."""
        need("docker-registry", "nsenter")
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "http": {"addr": REGISTRY},
        }
        (folder / "config.yml").write_text(json.dumps(config))
        command = [
            "nsenter",
            "--net",
            "--target",
            str(self.pid),
            "docker-registry",
            "serve",
            folder / "config.yml",
        ]
        with _running(command, folder / "log"):
            eventually(lambda: "listening on" in (folder / "log").read_text())
            yield


class _OwnDaemon(Daemon):
    def __init__(self, socket, start):
        self._start, self._process = start, start()
        super().__init__(socket, self._process.pid)

    def kill_and_start_again(self):
        """Kill the daemon and start another. Wait for the old containerd to die, or the new daemon would adopt it."""
        helpers = psutil.Process(self.pid).children()
        self._process.kill()
        self._process.wait()
        psutil.wait_procs(helpers, timeout=10)
        self._process = self._start()
        self.pid = self._process.pid
        self.api.ping()


@contextlib.contextmanager
def _running(command, log, env=None, stdin=subprocess.DEVNULL):
    with open(log, "w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, stdin=stdin, env=env, cwd=os.path.dirname(log)
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def start(prepare, far=False, stdin=subprocess.DEVNULL):
    folder = Path(tempfile.mkdtemp(prefix="engine-"))
    socket = folder / "api.sock"
    command, env = prepare(folder, socket)
    if far:
        command = [*_OWN_FILES, folder, *command]
    try:
        with contextlib.ExitStack() as stack:

            def begin():
                process = stack.enter_context(_running([*_OWN_NETWORK, *command], folder / "log", env, stdin))
                eventually(lambda: is_listening(socket) or process.poll() is not None, 60)
                assert process.poll() is None, (folder / "log").read_text()
                return process

            daemon = _OwnDaemon(socket, begin)
            yield daemon
            for container in daemon.api.containers(all=True):
                with contextlib.suppress(docker.errors.APIError):
                    daemon.api.remove_container(container, force=True)
    finally:
        mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
        for mount in sorted((mount for mount in mounts if mount.startswith(f"{folder}/")), reverse=True):
            subprocess.run(["umount", "--lazy", mount], capture_output=True)
        subprocess.run(["rm", "-rf", "--one-file-system", folder])


def dockerd():
    need("dockerd", "unshare", "ip", root=True)
    return start(prepare_dockerd)


@contextlib.contextmanager
def remote_dockerd():
    """Start a daemon that sees no World's files, as a remote one. Clients with `cert_path` can also use `tcp`."""
    need("dockerd", "unshare", "ip", root=True)
    authority = trustme.CA()

    def prepare(folder, socket):
        server = write_tls_files(folder / "server", authority, "127.0.0.1")
        files = {"tlscacert": f"{server}/ca.pem", "tlscert": f"{server}/cert.pem", "tlskey": f"{server}/key.pem"}
        command, env = prepare_dockerd(folder, socket, hosts=[f"unix://{socket}", "fd://"], tlsverify=True, **files)
        # The port is on our loopback, not its own, so it inherits the socket as it would from systemd.
        return ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh", *command], env

    with sockets.create_server(("127.0.0.1", 0)) as listener, start(prepare, True, listener) as daemon:
        daemon.tcp = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        daemon.cert_path = write_tls_files(Path(daemon.socket).with_name("client"), authority, "client")
        yield daemon


def write_tls_files(folder, authority, name):
    folder.mkdir(parents=True)
    certificate = authority.issue_cert(name)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return folder


def prepare_dockerd(folder, socket, **more):
    config = {
        "hosts": [f"unix://{socket}"],
        "data-root": str(folder / "data"),
        "exec-root": str(folder / "run"),
        "pidfile": str(folder / "pid"),
        "containerd-namespace": folder.name.replace("_", "x"),
        "bridge": "none",
        **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
    }
    if runsc := shutil.which("runsc"):
        config["runtimes"] = {"runsc": {"path": runsc, "runtimeArgs": ["--network=none"]}}
    (folder / "daemon.json").write_text(json.dumps(config | more))
    return ["dockerd", "--config-file", folder / "daemon.json"], None


def podman(far=False, runtime="runc"):
    need("podman", "runc", "unshare", "ip", root=True)

    def prepare(folder, socket):
        # Podman's default limits are higher than some machines let a process raise its own to.
        (folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
            f'[engine]\nlock_type = "file"\n[network]\nnetwork_config_dir = "{folder}/networks"\n'
        )
        places = ["--root", folder / "data", "--runroot", folder / "run", "--tmpdir", folder / "tmp"]
        options = ["--runtime", runtime, "--cgroup-manager", "cgroupfs", "--events-backend", "file"]
        # Podman would copy this variable into each container. The tests check that no guest sees it.
        env = {
            **os.environ,
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "ftp_proxy": "http://u:CANARY@p.test",
        }
        return ["podman", *places, *options, "system", "service", "--time=0", f"unix://{socket}"], env

    return start(prepare, far)
