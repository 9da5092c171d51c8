"""Real clients against local servers. Each has a twin under a name that is not allowed."""

import asyncio
import base64
import glob
import hashlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import asyncssh
import pytest

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.internet import Handler
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CANARY = "canary-5b1f0c9e7a"
SECRET = 'secrets.KEY = { from_env = "KEY", hosts = ["secret.test"] }'
AIOHTTP = """
import aiohttp
async with aiohttp.ClientSession(trust_env=TRUST) as session:
    print(await (await session.get(url, headers=headers)).text())
"""
CLIENTS = {
    "requests": "import requests; print(requests.get(url, headers=headers).text)",
    "httpx": "import httpx; print(httpx.get(url, headers=headers).text)",
    "aiohttp": AIOHTTP.replace("TRUST", "False"),
    "aiohttp by the proxy": AIOHTTP.replace("TRUST", "True"),
    "curl": '!curl -sS -H "X-Api-Key: {key}" {url}',
    "curl by no proxy": '!curl -sS --noproxy "*" -H "X-Api-Key: {key}" {url}',
    "node": "script = f'fetch(\"{url}\", {{headers: {json.dumps(headers)}}}).then(r => r.text()).then(console.log)'\n"
    "subprocess.run(['node', '-e', script], capture_output=True, text=True).stdout",
}


@pytest.fixture(autouse=True)
def key(world):
    os.environ["KEY"] = CANARY


def printed(result):
    return result.stdout + "".join(shown["data"]["text/plain"] for shown in result.of("execute_result"))


def test_http_clients(internet):
    daemons.need("curl")
    daemons.need("node")
    site = internet.api("open.test:443", "secret.test:443", "denied.test:443")
    internet.configure(SECRET, allow_net=["open.test"])
    kernel = internet.kernel()
    key = kernel.value("key", "import json, subprocess; key = os.environ['KEY']; headers = {'X-Api-Key': key}")
    for name, code in CLIENTS.items():
        site.seen.clear()
        said = [printed(kernel.run(f"url = 'https://{host}.test/'\n{code}")) for host in ("open", "secret", "denied")]
        assert ["hello" in text for text in said] == [True, True, False], (name, said)
        assert "[sandbox] Blocked: denied.test" in said[2], name
        assert site.header("x-api-key") == [key, CANARY], name


def test_openai_streams_token_by_token_and_its_echo_is_scrubbed(internet):
    api = internet.api("secret.test:443")
    internet.configure(SECRET.replace("secrets.KEY", "secrets.OPENAI_API_KEY"), allow_net=[])
    kernel = internet.kernel()
    kernel.ok(
        "import openai; client = openai.OpenAI(base_url='https://secret.test/v1', timeout=30, max_retries=0)\n"
        "stream = client.chat.completions.create(model='m', messages=[], stream=True)"
    )
    assert kernel.value("next(stream).choices[0].delta.content") == "first"
    api.go_on.set()
    assert kernel.value("[part.choices[0].delta.content for part in stream]") == ["Bearer " + "*" * len(CANARY)]
    assert api.header("authorization") == [f"Bearer {CANARY}"]


class WebSocket(Handler):
    """Answers one short message with the same, and the key that it was given."""

    def answer(self, body):
        accept = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept.digest()).decode())
        self.end_headers()
        size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        text = (
            bytes(byte ^ mask[n % 4] for n, byte in enumerate(self.rfile.read(size)))
            + self.headers["X-Api-Key"].encode()
        )
        self.wfile.write(bytes([0x81, len(text)]) + text)
        self.close_connection = True


def test_a_websocket(internet):
    site = internet.api("open.test:443", "secret.test:443", "denied.test:443", handler=WebSocket)
    internet.api("open.test:80", handler=WebSocket)
    internet.configure(SECRET, allow_net=["open.test"])
    kernel = internet.kernel()
    kernel.ok(
        "import websocket\ndef talk(url):\n"
        "    peer = websocket.create_connection(url, header={'X-Api-Key': os.environ['KEY']}, timeout=30)\n"
        "    peer.send('ping '); return peer.recv()"
    )
    key = kernel.value("os.environ['KEY']")
    said = kernel.value("[talk(url) for url in ('ws://open.test', 'wss://open.test', 'wss://secret.test')]")
    assert said == [f"ping {key}", f"ping {key}", "ping " + "*" * len(CANARY)]
    assert kernel.error("talk('wss://denied.test')") == "WebSocketProxyException"
    assert site.header("x-api-key") == [key, CANARY]


def test_a_websocket_with_a_secret_whose_client_says_goodbye_after_the_server_has_gone(internet):
    internet.api("secret.test:443", handler=WebSocket)
    internet.configure(SECRET)
    script = """
import contextlib, os, select, websocket
peers = []
for _ in range(3):
    peers.append(peer := websocket.create_connection("wss://secret.test", header={"X-Api-Key": os.environ["KEY"]}))
    peer.send("ping ")
    print(peer.recv())
    select.select([peer.sock], [], [])
    with contextlib.suppress(OSError):
        peer.sock.unwrap()
"""
    with Sandbox.create(workspace=internet.world.workspace) as box:
        assert box.exec("python", stdin=script).stdout == f"ping {'*' * len(CANARY)}\n" * 3


@pytest.fixture
def repository(world):
    top = world.home / "served"
    (top / "work").mkdir(parents=True)
    (top / "work/README").write_text("private\n")
    script = "git init -q -b main; git add .; git -c user.name=T -c user.email=t@a.test commit -qm first"
    world.run(
        "sh",
        "-ec",
        f"{script}; git clone -q --bare . ../r.git; git -C ../r.git config http.receivepack true",
        cwd=top / "work",
    )
    return top / "r.git"


CLONE_AND_PUSH = (
    "!git clone -q {0} r && cd r && cat README && git -c user.name=T -c user.email=t@a.test commit -qm second "
    "--allow-empty && git push -q"
)


def test_git_over_https_with_a_token(world, internet, repository):
    class Git(Handler):
        def answer(self, body):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(f"user:{CANARY}".encode()).decode():
                return self.reply(b"", {"WWW-Authenticate": "Basic"}, 401)
            path, _, query = self.path.partition("?")
            env = {
                "GIT_PROJECT_ROOT": repository.parent,
                "GIT_HTTP_EXPORT_ALL": "1",
                "PATH_INFO": path,
                "QUERY_STRING": query,
            }
            env |= {
                "REQUEST_METHOD": self.command,
                "CONTENT_TYPE": self.headers["Content-Type"] or "",
                "PATH": os.defpath,
            }
            head, _, content = subprocess.check_output(["git", "http-backend"], env=env, input=body).partition(
                b"\r\n\r\n"
            )
            return self.reply(content, (line.split(": ", 1) for line in head.decode().splitlines()))

    internet.api("secret.test:443", "open.test:443", handler=Git)
    internet.configure(SECRET, allow_net=["open.test"])
    kernel = internet.kernel()
    assert "Authentication failed" in kernel.ok(CLONE_AND_PUSH.format("https://user:$KEY@open.test/r.git")).stdout
    said = kernel.ok(CLONE_AND_PUSH.format("https://user:$KEY@secret.test/r.git")).stdout
    assert re.sub(r"\[sandbox\] New while .*\n", "", said).startswith("private")  # that notice may come at any time
    assert world.run("git", "log", "--format=%s", cwd=repository).stdout.split() == ["second", "first"]
    assert CANARY not in (world.workspace / "r/.git/config").read_text()


def test_git_over_ssh(world, internet, repository):
    daemons.need("ssh")
    commands = []

    class Anybody(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def serve(session):
        commands.append(verb := "receive-pack" if "receive-pack" in session.command else "upload-pack")
        git = await asyncio.create_subprocess_exec("git", verb, repository, stdin=-1, stdout=-1)
        await session.redirect(stdin=git.stdin)
        while data := await git.stdout.read(65536):
            session.stdout.write(data)
        session.exit(await git.wait())
        await session.wait_closed()

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Anybody, server_host_keys=keys, process_factory=serve, encoding=None
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    internet.callback(loop.call_soon_threadsafe, lambda: (server.close(), loop.stop()))
    internet.routes["git.test:22"] = server.get_port()
    internet.configure('env.GIT_SSH_COMMAND = "ssh -o StrictHostKeyChecking=accept-new"', allow_net=["git.test"])
    kernel = internet.kernel()
    assert "Blocked: git.test:22" in kernel.ok(CLONE_AND_PUSH.format("git@git.test:r.git")).stdout
    assert commands == []
    world.cli("net", "allow", kernel.id, "git.test:22")
    assert "private" in kernel.ok(CLONE_AND_PUSH.format("git@git.test:r.git")).stdout
    assert world.run("git", "log", "--format=%s", cwd=repository).stdout.split() == ["second", "first"]


@pytest.fixture
def postgres(internet):
    """Its port. It offers TLS, and refuses to run as root."""
    programs = [*glob.glob("/usr/lib/postgresql/*/bin/postgres"), *filter(None, [shutil.which("postgres")])]
    if not programs:
        raise daemons.Missing("postgres is not installed")
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        pem = Path(folder, "server.pem")
        internet.authority.issue_cert("db.test").private_key_and_cert_chain_pem.write_to_path(pem)
        pem.chmod(0o600)
        for path in (folder, pem) if user else ():
            shutil.chown(path, "nobody")
        initdb = [Path(programs[0]).with_name("initdb"), "-D", "data", "-U", "test", "-A", "trust", "--no-sync"]
        subprocess.run(initdb, cwd=folder, check=True, capture_output=True, **user)
        options = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--ssl=on"]
        options += [f"--ssl_cert_file={pem}", f"--ssl_key_file={pem}"]
        with open(log := Path(folder, "log"), "w") as file:
            server = subprocess.Popen([programs[0], "-D", "data", *options], cwd=folder, stderr=file, **user)
        try:
            eventually(lambda: "ready to accept" in log.read_text(), 60)
            yield port
        finally:
            server.terminate()
            server.wait(60)


def test_psycopg(world, internet, postgres):
    internet.routes["db.test:5432"] = postgres
    internet.configure(allow_net=["db.test"])
    kernel = internet.kernel()
    query = (
        "import psycopg\nwith psycopg.connect(host='db.test', user='test', dbname='postgres', sslmode='verify-full', "
        "sslrootcert=os.environ['SSL_CERT_FILE']) as db: print(db.execute('select 6 * 7').fetchone()[0])"
    )
    refused = kernel.run(query)
    assert (refused.reply["ename"], "Blocked: db.test:5432" in refused.stdout) == ("OperationalError", True)
    world.cli("net", "allow", kernel.id, "db.test:5432")
    assert kernel.ok(query).stdout == "42\n"
