"""A real JupyterHub behind configurable-http-proxy, whose users are real and have no rights.

    with Hub('c.Spawner.notebook_dir = "~/work"') as hub:
        hub.settings.write_text("[ceiling]\\nsandbox_only = true")
        ada = hub.add_user("ada", groups=["staff"])
        assert ada.start().start_kernel().run("print(1)") == "1"

It all runs in a mount namespace of its own. There, /etc has the users' accounts and the administrator's `jupyter`
folder, and the users can reach the tests' own Python even if it is in root's home. So nothing is installed for them,
and the machine's /etc is not changed.
"""

import contextlib
import itertools
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import requests

import sandbox_kernel

from . import daemons, logs
from .cache import once
from .jupyter import Client, send
from .waiting import eventually
from .world import GATEWAY_LOGS, assert_no_traceback, has_ended

_PROXY = "configurable-http-proxy@5.3.0"
_OUTSIDE = dict(os.environ)
"""The environment before any World replaced it. It has npm's settings."""
_KEPT = ("LANG", "LD_LIBRARY_PATH", "PIP_CERT", "SSL_CERT_FILE", "PIP_INDEX_URL")
_CONFIG = """
import socket
from jupyterhub.spawner import LocalProcessSpawner

class Spawner(LocalProcessSpawner):
    def get_env(self):
        return super().get_env() | self.user_options.get("env", {{}})

    async def start(self):
        self.held = socket.socket()
        self.held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.held.bind(("127.0.0.1", 0))
        self.port = self.held.getsockname()[1]
        for name, value in self.user_options.get("traits", {{}}).items():
            setattr(self, name, value)
        return await super().start()

c.JupyterHub.spawner_class = Spawner
c.Spawner.apply_user_options = lambda spawner, options: None
c.Spawner.environment = {env!r}
c.Spawner.http_timeout = c.Spawner.start_timeout = 120
c.JupyterHub.bind_url = "http://127.0.0.1:{hub.port}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{hub.hub_port}"
c.JupyterHub.allow_named_servers = True
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 0, "slow_stop_timeout": 0}}
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{hub.proxy_port}"
c.ConfigurableHTTPProxy.should_start = False
c.JupyterHub.authenticator_class = "dummy"
c.DummyAuthenticator.password = {hub.password!r}
c.JupyterHub.services.append({{"name": "tests", "api_token": {hub.token!r}, "admin": True}})
"""


def installed(name, *command):
    """Return a folder of the cache. The command fills it once, and gets it as its last argument."""
    return once(name, lambda folder: subprocess.run([*command, folder], check=True, env=_OUTSIDE))


def proxy_program():
    daemons.need("node", "npm")
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error", "--prefix"]
    return installed(_PROXY, "npm", "install", _PROXY, *options) / "node_modules/.bin/configurable-http-proxy"


class Hub:
    """A JupyterHub. `config` follows ours in jupyterhub_config.py, so it should `append` to lists, not replace them.

    It may also be set between making a Hub and entering it, when `root` and the ports are known. `env` is for every
    user's server. With `domains`, each user has a name under `hub.localhost`.
    """

    def __init__(self, config="", env=None, domains=False):
        daemons.need("unshare", "nsenter", "setpriv", "mount", root=True)
        self._proxy = proxy_program()
        self._exit = contextlib.ExitStack()
        self.root = Path(tempfile.mkdtemp(prefix="h-")).resolve()
        self._exit.callback(shutil.rmtree, self.root)
        self.root.chmod(0o755)
        self.etc = self.root / "jupyter"
        """The folder that the users see as /etc/jupyter. It may be changed at any time."""
        self.settings = self.etc / "sandbox.toml"
        self.log = self.root / "hub/log"
        """The log of the Hub and of every user's server."""
        for name, mode in {"jupyter": 0o755, "home": 0o755, "hub": 0o700, "run": 0o1777}.items():
            (self.root / name).mkdir()
            (self.root / name).chmod(mode)
        self.port, self.hub_port, self.proxy_port = (self.hold_port() for _ in range(3))
        self.url = f"http://{'hub.localhost' if domains else '127.0.0.1'}:{self.port}/"
        self.api_url = f"http://127.0.0.1:{self.hub_port}/hub/api"
        self.token, self.password, self.proxy_token = (secrets.token_hex(16) for _ in range(3))
        self.config, self.domains = config, domains
        self.env = {
            **{name: _OUTSIDE[name] for name in _KEPT if name in _OUTSIDE},
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
            "JUPYTER_SANDBOX_RUNTIME_DIR": str(self.root / "run"),
            # Always set, so that no test can find a daemon that belongs to the machine.
            "DOCKER_HOST": f"unix://{self.root}/no-docker.sock",
            **(env or {}),
        }
        # Process limits go by uid, so Hubs that run at once must not share any.
        self._uids = itertools.count(1_000_000 + self.port * 100)

    def hold_port(self):
        """Reserve a free port and return it. A server with SO_REUSEADDR can still listen on it."""
        held = self._exit.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return held.getsockname()[1]

    def __enter__(self):
        with self._exit as stack:
            # The first pattern matches the Hub's log, and those of the shared gateways beside it.
            stack.enter_context(logs.watching(self.root, "*/log", f"run/{GATEWAY_LOGS}"))
            self._keeper = stack.enter_context(_namespace(self.root))
            stack.callback(self._end_the_rest)
            self._start()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._exit.close()

    def inside(self, *command, user=None):
        """Return a command line that runs a command in the Hub's namespace, as root or as a user."""
        enter = [
            "nsenter",
            "--mount",
            "--target",
            self._keeper.pid,
            "env",
            "-C",
            user.home if user else self.log.parent,
        ]
        become = ["setpriv", f"--reuid={user.uid}", f"--regid={user.uid}", "--init-groups"] if user else []
        return list(map(str, [*enter, *become, *command]))

    def request(self, method, path, body=None, token=None):
        """Send a request to the Hub's API, as an administrator unless a token is given."""
        return send(method, f"{self.api_url}/{path}", {"Authorization": f"token {token or self.token}"}, json=body)

    def ok(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.ok, response.text
        return response.json() if response.content else None

    def add_user(self, name, groups=(), admin=False):
        """Add a user with an account, and a private home that holds the folder `work`. Missing groups are created."""
        user = User(self, name, next(self._uids))
        with open(self.root / "passwd", "a") as accounts, open(self.root / "group", "a") as own_groups:
            accounts.write(f"{name}:x:{user.uid}:{user.uid}::{user.home}:/bin/bash\n")
            own_groups.write(f"{name}:x:{user.uid}:\n")
        user.make_folder("work")
        user.home.chmod(0o700)
        self.ok("POST", user.path)
        if admin:
            self.ok("PATCH", user.path, {"admin": True})
        for group in groups:
            self.add_to_group(group, user)
        user.token = user.new_token()
        return user

    def add_to_group(self, group, *users):
        assert self.request("POST", f"groups/{group}").status_code in (201, 409)
        self.ok("POST", f"groups/{group}/users", {"users": [user.name for user in users]})

    def processes(self):
        """Return the processes in the Hub's namespace. Boxes have their own namespaces, and end with their gateways."""
        ours, found = os.readlink(f"/proc/{self._keeper.pid}/ns/mnt"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self._keeper.pid and os.readlink(f"/proc/{process.pid}/ns/mnt") == ours:
                    found.append(process)
        return found

    def _start(self):
        domains = f"c.JupyterHub.subdomain_host = {self.url[:-1]!r}\n" * self.domains
        text = _CONFIG.format(hub=self, env=self.env) + domains + self.config
        (self.log.parent / "jupyterhub_config.py").write_text(text)
        env = {**self.env, "HOME": str(self.log.parent), "CONFIGPROXY_AUTH_TOKEN": self.proxy_token}
        proxy = [shutil.which("node"), self._proxy, "--ip=127.0.0.1", f"--port={self.port}", "--log-level=warn"]
        proxy += ["--api-ip=127.0.0.1", f"--api-port={self.proxy_port}", *["--host-routing"] * self.domains]
        proxy += [f"--error-target=http://127.0.0.1:{self.hub_port}/hub/error"]
        with open(self.log, "a") as log:
            for command in (proxy, self.inside(sys.executable, "-m", "jupyterhub")):
                process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                self._exit.callback(_stop, process)
        eventually(lambda: process.poll() is not None or self._answers(), 120)
        assert process.poll() is None, self.log.read_text()

    def _answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return "JupyterHub is now running" in self.log.read_text() and send("GET", f"{self.url}hub/api").ok

    def _end_the_rest(self):
        """End the processes that remain, such as gateways, which outlive the servers that started them."""
        for end, seconds in ((psutil.Process.terminate, 30), (psutil.Process.kill, 10)):
            for process in (left := self.processes()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            with contextlib.suppress(AssertionError):
                eventually(lambda left=left: all(map(has_ended, left)), seconds)
        assert_no_traceback(self.root / "run")


class User:
    """A user of the Hub. `token` is an API token with all their permissions."""

    def __init__(self, hub, name, uid):
        self.hub, self.name, self.uid = hub, name, uid
        self.home = hub.root / "home" / name
        self.path = f"users/{quote(name, safe='')}"

    def new_token(self, scopes=None):
        return self.hub.ok("POST", f"{self.path}/tokens", {"scopes": scopes} if scopes else {})["token"]

    def make_folder(self, path):
        folder = self.home / path
        for step in reversed([folder, *folder.parents]):
            if not step.exists():
                step.mkdir()
                os.chown(step, self.uid, self.uid)
        return folder

    def write(self, path, text):
        """Write a file that this user owns. The path is relative to their home."""
        file = self.make_folder(os.path.dirname(path)) / os.path.basename(path)
        file.write_text(text)
        os.chown(file, self.uid, self.uid)
        return file

    def run(self, *command, env=None, status=0, **options):
        """Run a command as if this user had logged in to the machine, without the Hub's environment variables."""
        env = {**self.hub.env, "HOME": str(self.home), "USER": self.name, **(env or {})}
        command = self.hub.inside(*command, user=self)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=170, **options)
        assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, name="", env=None, wait=True, **traits):
        """Start a server. `env` and the spawner's `traits` apply only to this one."""
        server = UserServer(self, name)
        self.hub.ok("POST", server.path, {"env": env or {}, "traits": traits})
        return server.wait() if wait else server

    def log_in(self, page, url):
        """Log in through the Hub's form, and arrive at `url`. The browser must not be logged in yet."""
        page.goto(url)
        page.fill("#username_input", self.name)
        page.fill("#password_input", self.hub.password)
        page.click("#login_submit")
        page.wait_for_url(lambda now: "/hub/login" not in now)


class UserServer(Client):
    """A user's server, reached through the proxy with its owner's token."""

    def __init__(self, user, name):
        self.user, self.hub, self.name, self.token = user, user.hub, name, user.token
        self.path = f"{user.path}/servers/{quote(name, safe='')}" if name else f"{user.path}/server"

    def wait(self):
        eventually(lambda: (model := self._model()) is None or model["ready"], 150)
        model = self._model()
        assert model, self.hub.log.read_text()[-6000:]
        self.url = model["full_url"] or self.hub.url + model["url"][1:]
        self.base_url, self.pid = urlsplit(self.url).path, model["state"]["pid"]
        return self

    def as_user(self, user):
        return Client(self.url, user.token)

    def environment(self):
        return psutil.Process(self.pid).environ()

    def stop(self):
        self.hub.ok("DELETE", self.path)
        eventually(lambda: self._model() is None, 120)

    def _model(self):
        time.sleep(0.2)  # it is polled, and each answer costs the Hub some 20 ms that a starting server could use
        return self.hub.ok("GET", self.user.path)["servers"].get(self.name)


def _stop(process):
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _namespace(root):
    """Set up the Hub's mount namespace, and yield a process that keeps it alive."""
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root)
    (root / "more/jupyter").mkdir(parents=True)
    mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    steps = [("mount", "-t", "overlay", "overlay", "-o", f"lowerdir={root}/more:/etc", root / "etc")]
    steps += [("mount", "--bind", path, f"{root}{path}") for path in mounts if path.startswith("/etc/")]
    steps += [("mount", "--bind", root / name, root / "etc" / name) for name in ("passwd", "group", "jupyter")]
    steps += [("mount", "--move", root / "etc", "/etc")]
    for closed, wanted in _closed_folders().items():
        # An empty folder takes its place, so the users see nothing else that is in it.
        steps += [("mount", "-t", "tmpfs", "-o", "mode=755", "none", root / "etc")]
        for folder in wanted:
            place = root / "etc" / folder.relative_to(closed)
            steps += [("mkdir", "-p", place), ("mount", "--rbind", folder, place)]
        steps += [("mount", "--move", root / "etc", closed)]
    (root / "etc").mkdir()
    script = " && ".join([*(shlex.join(map(str, step)) for step in steps), "echo ready", "exec cat"])
    command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as keeper:
        assert (said := keeper.stdout.readline()) == b"ready\n", said
        yield keeper


def _closed_folders():
    """Map each folder that hides our Python or our code from other users to the subfolders that they need."""
    found = {}
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(sandbox_kernel.__file__).parents[1])}
    for folder in sorted(needed):
        if closed := next((step for step in reversed(folder.parents) if not step.stat().st_mode & 0o001), None):
            found.setdefault(closed, []).append(folder)
    return found
