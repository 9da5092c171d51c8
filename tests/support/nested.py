"""Containers in which the product itself runs, from this machine's programs and this Python environment."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

from . import daemons
from .snippets import snippet

CHECKOUT = Path(__file__).resolve().parents[2]
IMAGE = "localhost/test-outer:1"
HOME = "/home/user"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ssl/certs", "/etc/ld.so.cache")


def docker(daemon, *arguments, status=0):
    """Run the `docker` command. Some options have a meaning only there, and not in the API."""
    daemons.need("docker")
    env = {"PATH": os.environ["PATH"], "DOCKER_HOST": daemon.url, "DOCKER_BUILDKIT": "0"}
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, env=env, cwd=CHECKOUT, capture_output=True, text=True, timeout=280)
    assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout[-6000:]}\n{done.stderr}"
    return done


def words(command):
    return shlex.split(command.replace("\\\n", " "))


def options(*without):
    """Return the manual's options for `docker run`, each with its value."""
    found = words(snippet("admin/containers.md", "docker-run"))
    assert found[:3] == ["docker", "run", "--rm"]
    assert found[-4:] == ["IMAGE", "jupyter", "sandbox", "doctor"]
    pairs = list(zip(found[3:-4:2], found[4:-4:2], strict=True))
    assert set(without) <= set(pairs)
    return [pair for pair in pairs if pair not in without]


def shared_folders():
    """Return the folders to mount. The checkout is mounted in parts, since other users may not enter its top."""
    parts = ("binder", "jupyter_ext", "pyproject.toml", "sandbox_kernel", "tests")
    folders = {sys.prefix, sys.base_prefix, *(str(CHECKOUT / part) for part in parts), *_SYSTEM}
    return sorted(folder for folder in folders if os.path.exists(folder) and not _is_top_link(folder))


def _is_top_link(path):
    return path.count("/") == 1 and os.path.islink(path)


def outer_image(daemon):
    """Make an image that has a user, and mount points for `shared_folders`."""
    if not daemon.api.images(IMAGE):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:

            def add(path, kind, mode, owner=0, data=b"", link=""):
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(data), link
                entry.uid = entry.gid = owner
                tar.addfile(entry, io.BytesIO(data))

            for folder, mode in (("/etc", 0o755), ("/home", 0o755), ("/run", 0o755), ("/tmp", 0o1777)):
                add(folder, tarfile.DIRTYPE, mode)
            add(HOME, tarfile.DIRTYPE, 0o700, 1000)
            users = f"root:x:0:0::/tmp:/bin/sh\nuser:x:1000:1000::{HOME}:/bin/sh\n"
            add("/etc/passwd", tarfile.REGTYPE, 0o644, data=users.encode())
            for path in filter(_is_top_link, _SYSTEM):
                add(path, tarfile.SYMTYPE, 0o777, link=os.readlink(path))
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        daemon.api.import_image_from_data(archive.getvalue(), IMAGE, changes=[f"ENV PATH={path}", f"WORKDIR {HOME}"])
    return IMAGE


def run(daemon, options, *command, status=0):
    mounts = [f"--volume={folder}:{folder}:ro" for folder in shared_folders()]
    flat = [word for option in options for word in option]
    return docker(daemon, "run", "--rm", "--network=none", *flat, *mounts, outer_image(daemon), *command, status=status)


def visit(daemon, options, function, *arguments):
    """Call a function of `container_checks` in a new container, and return its result."""
    call = f"import json, sys; sys.path[0] = {str(CHECKOUT)!r}; from tests.support import container_checks; "
    call += f"print(json.dumps(container_checks.{function}(*json.loads(sys.argv[1]))))"
    return json.loads(run(daemon, options, "python", "-c", call, json.dumps(arguments)).stdout.splitlines()[-1])


@contextlib.contextmanager
def running(daemon, options):
    """Start an idle container, and yield its id."""
    id = run(daemon, [*options, ("--detach", "--interactive")], "cat").stdout.strip()
    try:
        yield id
    finally:
        daemon.api.kill(id)
