"""A laptop with Docker Desktop, as far as Linux can play one.

The daemon is a real one that reads another system's name, memory and cores. Like Desktop's, it could mount the
user's files. The user's Python is an environment of its own, with Jupyter borrowed from ours.
"""

import hashlib
import io
import json
import os
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from . import daemons
from .mirrors import deb, tarball
from .web import Site, wheel

VM_MEMORY = 3 << 30
VERSION = "{}.{}".format(*sys.version_info)
BASE = f"python:{VERSION}-slim"

_AS_A_VM = 'mount --bind "$0/os-release" /etc/os-release && mount --bind "$0/meminfo" /proc/meminfo && exec "$@"'


def desktop_dockerd():
    daemons.need("dockerd", "docker", "unshare", "ip", "taskset", root=True)

    def prepare(folder, socket):
        (folder / "os-release").write_text('PRETTY_NAME="Docker Desktop"\n')
        _, *rest = Path("/proc/meminfo").read_text().splitlines(keepends=True)
        (folder / "meminfo").write_text("".join([f"MemTotal: {VM_MEMORY >> 10} kB\n", *rest]))
        command, env = daemons.prepare_dockerd(folder, socket)
        one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
        return ["unshare", "--mount", "--propagation", "slave", "sh", "-c", _AS_A_VM, folder, *one_core, *command], env

    return daemons.start(prepare)


def use_context(daemon, name="desktop-linux"):
    """Select the daemon by a Docker context instead of DOCKER_HOST, as Docker Desktop does."""
    del os.environ["DOCKER_HOST"]
    for words in (["create", name, "--docker", f"host={daemon.url}"], ["use", name]):
        subprocess.run(["docker", "context", *words], check=True, capture_output=True)


class Environment:
    def __init__(self, folder, is_a_mac=False, has_jupyter=True):
        self.folder, self.python = folder, folder / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        if has_jupyter:
            # By a finder, and not on its path, so that they are not its packages. Entry points are still found.
            (self.packages / "borrowed.py").write_text(_BORROW.format(ours=site.getsitepackages()[0]))
            (self.packages / "1.pth").write_text("import borrowed\n")
            for part in ("share", "etc"):
                subprocess.run(["cp", "-rs", f"{sys.prefix}/{part}", folder], check=True)
            for name in ("jupyter", "jupyter-sandbox", "jupyter-execute"):
                text = Path(sys.prefix, "bin", name).read_text().partition("\n")[2]
                (folder / "bin" / name).write_text(f"#!{self.python}\n{text}")
                (folder / "bin" / name).chmod(0o755)
        if is_a_mac:
            (self.packages / "as_a_mac.py").write_text(Path(__file__).with_name("as_a_mac.py").read_text())
            (self.packages / "2.pth").write_text("import as_a_mac\n")

    def activate(self):
        os.environ["PATH"] = f"{self.folder}/bin:{os.environ['PATH']}"

    def install(self, name, version="1.0", about="", **files):
        """Write the records of an installed package. `files` are further records, such as INSTALLER."""
        for earlier in self.packages.glob(f"{name}-*.dist-info"):
            subprocess.run(["rm", "-r", earlier], check=True)
        (info := self.packages / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{about}")
        for file, text in files.items():
            is_json = isinstance(text, dict)
            (info / (file + ".json" * is_json)).write_text(json.dumps(text) if is_json else text)


_BORROW = """\
import site, sys
from importlib import machinery, metadata
before = list(sys.path)
site.addsitedir({ours!r})
borrowed, sys.path[:] = [path for path in sys.path if path not in before], before

class Finder:
    def find_spec(name, path=None, target=None):
        return None if path else machinery.PathFinder.find_spec(name, borrowed)

    def find_distributions(context):
        if context.path is not sys.path:
            return []
        return metadata.MetadataPathFinder.find_distributions(type(context)(name=context.name, path=borrowed))

sys.meta_path.append(Finder)
"""


class Mirror(Site):
    """A package index and an apt source. Each apt package has one command, which prints that it ran."""

    def __init__(self):
        super().__init__()
        listed = []
        for package, command in {"git": "git", "nodejs": "node", "npm": "npm", "build-essential": "cc"}.items():
            data = self.pages[f"/apt/{package}.deb"] = deb(package, f"ln -s {package} /usr/bin/{command} || true")
            digest = hashlib.sha256(data).hexdigest()
            fields = f"Package: {package}\nVersion: 1\nArchitecture: all\nFilename: {package}.deb\n"
            listed.append(f"{fields}Size: {len(data)}\nSHA256: {digest}\n\n")
        self.pages["/apt/./Packages"] = self.pages["/apt/Packages"] = "".join(listed).encode()

    def offer(self, name, version="1.0", needs=(), platform="any"):
        file, data = wheel(name, version)
        with zipfile.ZipFile(io.BytesIO(data)) as given, zipfile.ZipFile(made := io.BytesIO(), "w") as changed:
            for member in given.namelist():
                more = "".join(f"Requires-Dist: {need}\n" for need in needs if member.endswith("METADATA"))
                changed.writestr(member, given.read(member) + more.encode())
        self._list(name, file.replace("-any.", f"-{platform}."), made.getvalue())

    def offer_source(self, name, code, version="1.0"):
        """Offer a source package whose own build backend runs `code` first."""
        file, data = wheel(name, version)
        backend = f"{code}\ndef build_wheel(to, *_, **__):\n"
        backend += f"    open(to + '/{file}', 'wb').write({data!r})\n    return {file!r}"
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        files = {f"{name}-{version}/pyproject.toml": project, f"{name}-{version}/backend.py": backend}
        self._list(name, f"{name}-{version}.tar.gz", tarball(files))

    def _list(self, name, file, data):
        name = name.replace("_", "-")
        self.pages[f"/files/{file}"] = data
        self.pages[f"/simple/{name}/"] = (
            self.pages.get(f"/simple/{name}/", b"") + f'<a href="/files/{file}">x</a>'.encode()
        )
