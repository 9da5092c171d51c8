"""A reader of the manual, who copies its blocks into a terminal, a script and their settings."""

import contextlib
import os
import signal
import socket
import subprocess

from sandbox_kernel import Sandbox

from .internet import Internet
from .web import Site

_BASH = "bash", "-e", "-o", "pipefail", "-c"


class Reader(contextlib.ExitStack):
    """A reader whose package index is `index`. `internet` serves the hosts that the manual names."""

    def __init__(self, world):
        super().__init__()
        self.world, self.folder = world, world.workspace
        self.internet = self.enter_context(Internet(world))
        self.index = self.enter_context(Site(self.internet.authority.issue_cert("index.test")))
        self.internet.routes["index.test:443"] = self.index.port
        os.environ.update(
            PIP_INDEX_URL="https://index.test/simple", PIP_CERT=str(world.home / "ca.pem"), PIP_CONFIG_FILE=os.devnull
        )

    def settings(self, text):
        """Replace the reader's settings file. The routes to the hosts are in another file."""
        self.world.settings.write_text(text)
        routes = (f'"{name}" = "127.0.0.1:{port}"' for name, port in self.internet.routes.items())
        self.world.set_pool("\n".join(["[network]", 'ca_file = "~/ca.pem"', "[network.routes]", *routes]))

    def shell(self, text, **options):
        """Run a shell script, and return its output. Every command must succeed."""
        options.setdefault("input", "")
        return self.world.run(*_BASH, text, **options).stdout

    @contextlib.contextmanager
    def until_ctrl_c(self, text):
        """Run a command that continues until it is stopped, and yield its output as a file."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["env", "--default-signal=INT", *_BASH, text]  # tests that run in a shell's background ignore it
        with subprocess.Popen(command, cwd=self.folder, text=True, process_group=0, **pipes) as process:
            try:
                yield process.stdout
            finally:
                os.killpg(process.pid, signal.SIGINT)

    def python(self, text, **names):
        """Run Python code, and return the names that it defines."""
        with contextlib.chdir(self.folder):
            exec(text, names)
        return names

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    @contextlib.contextmanager
    def page(self, folder):
        """Give the reader a new folder and no settings. Afterwards, end everything that was started."""
        self.folder = self.world.workspace = self.world.home / folder
        self.folder.mkdir()
        self.settings("")
        self._kernels = []
        yield self
        for kernel in self._kernels:
            kernel.close()
        for status in Sandbox.list():
            if not status.kernel_id and not status.parent:
                Sandbox.connect(status.id).destroy(wipe=not status.workspace.startswith(str(self.folder)))

    def notebook(self):
        self._kernels.append(kernel := self.world.kernel())
        kernel.box = Sandbox.connect(kernel.manager.kernel_id)
        return kernel


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def in_one_line(text):
    """Join the lines of a text, since a page wraps long output."""
    return " ".join(text.split())
