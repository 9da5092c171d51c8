"""A user with a home folder, settings and a gateway of their own, all in a temporary folder."""

import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from jupyter_client import KernelManager

from . import forks, logs, warm_boxes
from .jupyter import Server
from .kernels import Kernel
from .waiting import eventually

_KEPT = ("PATH", "LANG", "LD_LIBRARY_PATH", "PIP_CERT", "SSL_CERT_FILE", "PIP_INDEX_URL")
_TIMEOUT = 170
GATEWAY_LOGS = "sandbox-kernel-*/*/*.log"
"""A pattern for the logs of gateways, relative to `JUPYTER_SANDBOX_RUNTIME_DIR`."""


class World:
    """A temporary user. While the world is entered, this process has that user's environment."""

    def __init__(self, daemon=None, pool=None, **profile) -> None:
        """Create the user's folders. With no `pool`, the product's default holds."""
        self.root = Path(tempfile.mkdtemp(prefix="w-")).resolve()
        self.home = self.root / "home"
        self.workspace = self.home / "project"
        self.state = self.home / ".local/share/jupyter/sandbox"
        self.settings = self.home / ".jupyter/sandbox.toml"
        self.daemon = daemon
        self.profile = profile
        self._exit = contextlib.ExitStack()
        for folder in (self.workspace, self.settings.parent):
            folder.mkdir(parents=True)
        self.configure()
        (self.root / "etc").mkdir()
        if pool is not None:
            self.set_pool(f"pool = {pool}")

    @property
    def env(self):
        return dict(os.environ)

    def __enter__(self):
        before = self.env
        os.environ.clear()
        os.environ.update({name: before[name] for name in _KEPT if name in before})
        os.environ.update(
            HOME=str(self.home),
            PATH=f"{Path(sys.executable).parent}:{before['PATH']}",
            JUPYTER_CONFIG_PATH=str(self.root / "etc"),
            JUPYTER_SANDBOX_RUNTIME_DIR=str(self.root),
            # Always set, so that no test can find a daemon that belongs to the machine.
            DOCKER_HOST=self.daemon.url if self.daemon else f"unix://{self.root}/no-docker.sock",
        )
        self._exit.callback(lambda: (os.environ.clear(), os.environ.update(before)))
        self._exit.callback(shutil.rmtree, self.root, ignore_errors=True)
        self._exit.enter_context(logs.watching(self.root, GATEWAY_LOGS, "*.log"))
        self._exit.callback(self.stop_gateways)
        return self

    def __exit__(self, *error):
        self._exit.close()

    def configure(self, more="", **profile) -> None:
        """Write the user's settings: the default profile's keys, and any more TOML."""
        lines = [f"{key} = {json.dumps(value)}" for key, value in {**self.profile, **profile}.items()]
        self.settings.write_text("\n".join(["[profiles.default]", *lines, more, ""]))

    def set_pool(self, keys) -> None:
        """Write the `[gateway]` table of the site's settings. A test that turns the pool off says why."""
        (self.root / "etc/sandbox.toml").write_text(f"[gateway]\n{keys}\n")

    def run(self, *command, status=0, **options):
        options.setdefault("cwd", self.workspace)
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=_TIMEOUT, **options)
        return _check_status(done, status)

    def cli(self, *arguments, status=0, cwd=None, **options):
        cwd = cwd or self.workspace
        if options:
            return self.run("jupyter-sandbox", *arguments, status=status, cwd=cwd, **options)
        return _check_status(forks.run_cli(list(map(str, arguments)), cwd, _TIMEOUT), status)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments[:1], "--json", *arguments[1:], **options).stdout)

    def guest(self, script, folder=None):
        """Run a script in a sandbox that has gone by the time this returns."""
        self.cli("create", "visitor", "--workspace", folder or self.workspace)
        printed = self.cli("exec", "visitor", f"set -e; {script}").stdout
        self.cli("destroy", "visitor")
        return printed

    def sandboxes(self):
        return self.json("list")

    def kernel(self, name="sandboxed-python", cwd=None, **options):
        manager = KernelManager(kernel_name=name, **options)
        manager.start_kernel(cwd=str(cwd or self.workspace))
        kernel = Kernel(manager)
        self._exit.callback(kernel.close)
        return kernel

    def server(self, *arguments, **options):
        server = Server(self, *arguments, **options)
        self._exit.callback(server.stop)
        return server

    def gateways(self) -> list[psutil.Process]:
        """Return this world's gateway processes."""
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if {"sandbox_kernel.gateway", "serve", str(self.state)} <= set(process.info["cmdline"] or ())
        ]

    def leftovers(self):
        """Return whatever a sandbox would leave if it were not cleaned up. The pool's boxes are no leftovers."""
        containers = self.daemon.containers() if self.daemon else []
        with contextlib.suppress(AssertionError):  # a container's note goes a moment after it
            eventually(lambda: containers or not self._find("sandbox-kernel-*/*/g-*/docker-*"), 1)
        found = self._find("sandbox-kernel-*/*/k-*") + self._find("sandbox-kernel-*/*/g-*/*")
        # Those two are the gateway's, and no sandbox's.
        found = [path for path in found if not path.name.startswith(("kubernetes-keys", "kubernetes-listener"))]
        return found + self.layers() + containers

    def is_clean(self):
        """Return True if there is no leftover, and no warm box either."""
        return not warm_boxes.ids() and not self.leftovers()

    def layers(self, pattern="*"):
        """Return the matching paths in the folder of layers, except those of warm boxes."""
        return self._find(f"{self.state.relative_to(self.root)}/layers/{pattern}")

    def _find(self, pattern):
        # `Path.glob` fails if a folder is removed under it.
        names = warm_boxes.excluded_from(lambda: glob.glob(pattern, root_dir=self.root, include_hidden=True))
        return [self.root / name for name in names]

    def stop_gateways(self):
        gateways = self.gateways()
        for gateway in gateways:
            gateway.terminate()
        eventually(lambda: all(map(has_ended, gateways)), 30)
        assert_no_traceback(self.root)


def _check_status(done, status):
    assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def assert_no_traceback(runtime_folder):
    """Fail if a gateway has logged an exception."""
    for path, text in logs.read(runtime_folder, GATEWAY_LOGS).items():
        records = re.split(r"\n(?=\d{4}-\d\d-\d\d )", text)
        if failed := [record for record in records if "Traceback" in record]:
            raise AssertionError(f"{path}:\n{failed[0]}")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def processes_with(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]
