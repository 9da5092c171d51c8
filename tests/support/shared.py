"""A shared gateway beside a real Hub, and calls to it such as a user's own program could make."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import requests
import trustme

from sandbox_kernel.api import shared_gateway as shared
from sandbox_kernel.api.shared_gateway import SharedClient
from sandbox_kernel.engines import BoxContext, BoxSpec, Limits, Volume
from sandbox_kernel.engines.remote import Remote
from sandbox_kernel.policy.regions import Region
from sandbox_kernel.policy.remote_policy import SharedGateway

from . import daemons
from .snippets import snippet
from .waiting import eventually

ROLES = """
access = "access:services!service=sandbox"
c.JupyterHub.services.append({"name": "sandbox", "api_token": "never used by the service"})
c.JupyterHub.load_roles.append({"name": "user", "scopes": ["self", access]})
c.JupyterHub.load_roles.append({"name": "server", "scopes": ["users:activity!user", "access:servers!server", access]})
"""
"""The configuration of a Hub whose shared gateway the tests start themselves."""


class Shared:
    """A shared gateway, started by a Hub or by `start`. Its files are in `folder`, which only root can read."""

    def __init__(self, hub, daemon, name="service", authority=None):
        self.hub, self.daemon, self.folder = hub, daemon, hub.root / name
        self.authority, self.port = authority or trustme.CA(), hub.hold_port()
        daemons.write_tls_files(self.folder, self.authority, "127.0.0.1").chmod(0o700)
        self.ca_file = hub.root / f"{name}-ca.pem"
        self.authority.cert_pem.write_to_path(self.ca_file)
        self.url, self.file, self.log = f"https://127.0.0.1:{self.port}", self.folder / "service.toml", hub.log
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    def as_in_the_manual(self, course):
        places = {"/etc/sandbox-kernel": self.folder, "/var/lib/sandbox-kernel": self.folder / "state"}
        others = {"0.0.0.0:8443": f"127.0.0.1:{self.port}", "sandbox-guest": daemons.IMAGE, "/srv/course": course}
        return snippet("admin/shared-gateway.md", "service", places | others | {"example.org": "example.test"})

    def settings(self, more="", service=""):
        """Return settings with one profile. `more` continues that profile's table."""
        return f"""
            [service]
            listen = "127.0.0.1:{self.port}"
            cert_file = "{self.folder}/cert.pem"
            key_file = "{self.folder}/key.pem"
            state = "{self.folder}/state"
            hub_api = "{self.hub.api_url}"
            {service}
            [profiles.default]
            image = "{daemons.IMAGE}"
            {more}
        """

    def write(self, text):
        (draft := self.folder / "draft").write_text(text)
        draft.rename(self.file)

    def change(self, text):
        """Replace the settings, and wait until the shared gateway has loaded them."""
        before = self.log.read_text().count("were read again")
        self.write(text)
        eventually(lambda: self.log.read_text().count("were read again") > before, 60)

    def start(self, command=None, **more):
        self.log = self.folder / "log"
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "DOCKER_HOST": self.daemon.url, **more}
        command = command or [Path(sys.executable).with_name("jupyter-sandbox"), "serve", "--config", self.file]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        return self.wait()

    def wait(self):
        listening = f"Listening on 127.0.0.1:{self.port}"
        eventually(lambda: listening in self.log.read_text() or (self.process and self.process.poll() is not None), 90)
        assert listening in self.log.read_text(), self.log.read_text()
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(60)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    @contextlib.contextmanager
    def running(self, *command, **env):
        try:
            yield self.start(command, **env)
        finally:
            self.stop()

    def section(self):
        return f'[remote]\nurl = "{self.url}"\nca_file = "{self.ca_file}"\n'

    def post(self, token, name, body=None, **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"token {token}"} if token else {}
            url = f"{self.url}{shared.PREFIX}{name}"
            options.setdefault("data", json.dumps(body or {}))
            return session.post(url, headers=headers, verify=self.ca_file, timeout=120, **options)

    def ok(self, token, name, body=None):
        response = self.post(token, name, body)
        assert response.ok, response.text
        return response.json()

    def refusal(self, token, name, body=None, **options):
        response = self.post(token, name, body, **options)
        assert not response.ok and all(response.json().values()), response.text
        return response.json()["reason"]

    def client(self, user):
        return SharedClient(self.url, str(self.ca_file), user.token)

    @contextlib.asynccontextmanager
    async def shell(self, user, sandbox="same", profile="default", volumes=None, **limits):
        """Start a box that runs a shell, with no user's gateway in between to check the request."""
        spec = BoxSpec(
            image=daemons.IMAGE,
            runtime=None,
            command=("/bin/sh",),
            mounts=(),
            masks=(),
            symlinks=(),
            limits=Limits(**{"memory": 100 << 20, "cpus": 1, "processes": 100} | limits),
            volumes=tuple(volumes or [Volume("files", "/work")]),
        )
        region = Region(shared=SharedGateway((self.url,), str(self.ca_file), profile))
        site = BoxContext("own", "1", self.folder, {"JUPYTERHUB_API_TOKEN": user.token}, region, sandbox)
        box = await Remote().start(spec, site, lambda _: None)

        async def run(command):
            box.writer.write(f"{{ {command}; }} 2>&1; echo END\n".encode())
            return (await asyncio.wait_for(box.reader.readuntil(b"END\n"), 60)).decode().removesuffix("END\n")

        box.run = run
        try:
            yield box
        finally:
            await box.stop()


def become(user):
    """Give the current World a user's identity on the Hub."""
    os.environ.update(JUPYTERHUB_API_TOKEN=user.token, JUPYTERHUB_USER=user.name)
