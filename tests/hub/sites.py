"""The two Hubs of docs/admin/hub.md: the simple set-up, and one with every way around the policy closed.

Ada uses hers as it is meant. Bob has left things in his home folder, and has a server with more ways out: on the
simple Hub they are all open, and on the hardened one only the guide's lines close them.
"""

import contextlib
import json
import os
import re
import site
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import daemons
from tests.support.browser import OFFLINE
from tests.support.hub import Hub, installed
from tests.support.internet import Api, Handler
from tests.support.snippets import snippet

CERTIFICATE_KEY = "CANARY_OF_THE_HUBS_TLS"
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_CARELESS = {"shell_cmd": ["bash", "-l", "-c"], "notebook_dir": "~"}
_SERVER_PROXY = ("jupyter-server-proxy==4.4.0", "simpervisor==1.0.0")
_MARK = "import os; open(os.path.expanduser('~/ran-{}'), 'w').close()\n"
_LEFT_BY_BOB = {
    ".profile": "touch ~/ran-shell\n",
    f".local/lib/{_PYTHON}/site-packages/usercustomize.py": _MARK.format("user-site"),
    ".jupyter/jupyter_server_config.py": _MARK.format("user-config")
    + "c.ServerApp.jpserver_extensions.update({'jupyter_ext': not os.environ['JUPYTERHUB_SERVER_NAME']})\n",
    ".jupyter/sandbox.toml": "[profiles.mine.secrets.KEY]\nhosts = ['a.example.org']\n"
    "from_command = ['sh', '-c', 'touch ~/ran-user-settings; echo a-value-of-some-length']\n",
    "work/paired/.jupytext.py": _MARK.format("jupytext"),
}


class Site:
    """A Hub and its users. `api` answers as a.example.org, which is within the ceiling, and b.test, which is not."""

    def __init__(self, hub, api, is_hardened):
        self.hub, self.api, self.is_hardened = hub, api, is_hardened
        self.preview_port = hub.hold_port()
        self.ada, self.bob = hub.add_user("ada@example.test"), hub.add_user("bob")
        self.ada.write(".jupyterhub/jupyterhub-certs/user.key", CERTIFICATE_KEY)
        quiet = ".jupyter/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
        self.ada.write(quiet, '{"fetchNews": "false"}')
        for path, text in _LEFT_BY_BOB.items():
            self.bob.write(path, text)
        self.configure()
        self.python = _environment_with_user_site(hub, 0 if is_hardened else self.bob.uid)
        _write_wheel(hub.root / "wheels")

        self.adas = self.ada.start(args=["--LabApp.expose_app_in_browser=True", *OFFLINE], wait=False)
        self.bobs = self.start_bobs(**({} if is_hardened else _CARELESS))
        self.ran_at_start = {file.name.removeprefix("ran-") for file in self.bob.home.glob("ran-*")}
        self.adas.wait()

    def configure(self, more=""):
        ceiling = snippet("admin/hub.md", "sandbox-only") if self.is_hardened else snippet("admin/hub.md", "ceiling")
        routes = "".join(f'"{name}:80" = "127.0.0.1:{self.api.port}"\n' for name in ("a.example.org", "b.test"))
        self.hub.settings.write_text(f"{ceiling}{more}\n[network.routes]\n{routes}")

    def start_bobs(self, name="", **traits):
        pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{self.hub.root}/wheels", "PIP_TARGET": f"{self.bob.home}/pip"}
        command = [str(self.python), str(Path(sys.executable).with_name("jupyterhub-singleuser"))]
        # Jupyter looks for its pages and extensions under the prefix of the Python that runs it.
        shared = {"JUPYTER_PATH": f"{sys.prefix}/share/jupyter", "JUPYTERLAB_DIR": f"{sys.prefix}/share/jupyter/lab"}
        arguments = ["--ContentsManager.allow_hidden=True", *OFFLINE]
        return self.bob.start(name, env=pip | shared, cmd=command, args=arguments, **traits)

    def doctor(self, user, *options):
        return user.run("jupyter", "sandbox", "doctor", *options)


@contextlib.contextmanager
def simple():
    with _site(Hub(snippet("admin/hub.md", "root")), False) as found:
        yield found


@contextlib.contextmanager
def hardened():
    hub = Hub(domains=True)
    hub.config = "c.LocalProcessSpawner.shell_cmd = {shell_cmd}\nc.Spawner.notebook_dir = {notebook_dir!r}\n".format(
        **_CARELESS
    )
    hub.config += snippet("admin/hub.md", "hub", {"https://hub.example.org": hub.url[:-1]})
    (hub.etc / "jupyter_server_config.py").write_text(snippet("admin/hub.md", "server"))
    with _site(hub, True) as found:
        yield found


@contextlib.contextmanager
def _site(hub, is_hardened):
    with hub, Api(None, Handler) as api:
        daemons.need("bwrap")
        yield Site(hub, api, is_hardened)
        # Jupyter logs tracebacks of its own when a kernel goes while a page is connecting to it.
        ours = r'File ".*/(jupyter_ext|sandbox_kernel)/'
        assert not re.search(ours, log := hub.log.read_text()), log


def _environment_with_user_site(hub, owner):
    """Make a Python with our packages and jupyter-server-proxy that reads ~/.local, as conda's does."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *_SERVER_PROXY, "--target"]
    proxy = installed("jupyter-server-proxy-4.4.0", *install)
    folder = hub.root / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder], check=True)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in (*site.getsitepackages(), str(proxy))]
    (folder / f"lib/{_PYTHON}/site-packages/ours.pth").write_text("".join(lines))
    (enabled := folder / "etc/jupyter/jupyter_server_config.d").mkdir(parents=True)
    for file in Path(sys.prefix, "etc/jupyter/jupyter_server_config.d").iterdir():
        (enabled / file.name).write_bytes(file.read_bytes())
    (enabled / "proxy.json").write_text(
        json.dumps({"ServerApp": {"jpserver_extensions": {"jupyter_server_proxy": True}}})
    )
    os.chown(folder / f"lib/{_PYTHON}/site-packages", owner, owner)
    return folder / "bin/python"


def _write_wheel(folder):
    folder.mkdir()
    with zipfile.ZipFile(folder / "mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.py", "")
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("mine-1.dist-info/RECORD", "")
