"""The blocks of the pages on the network, secrets, previews, ports, SSH and MCP."""

import json
import os
import re
import shutil
import socket
import ssl
import threading
import tomllib
from urllib.parse import urlsplit

import pexpect
import pytest
from mcp import StdioServerParameters

from sandbox_kernel import Sandbox
from tests.support import daemons, previews
from tests.support.agents import Agent, text_of
from tests.support.internet import FETCH, Handler
from tests.support.reader import free_port, in_one_line
from tests.support.sandboxes import sh
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def curl(box, *words):
    """The body, or nothing if it was not reached."""
    daemons.need("curl")
    return box.exec(["curl", "--silent", "--fail", *words]).stdout


def serve(box, port):
    box.write("index.html", f"port {port}")
    box.bg(f"python -m http.server --bind 127.0.0.1 {port}")
    previews.wait_for_port(box, port)


def test_a_blocked_host_and_a_request_for_it(reader):
    notebook = reader.notebook()
    said = notebook.ok(f"{FETCH}\nfetch('https://example.org')").stdout
    shown = snippet("how-to/network.md", "blocked", {"kernel-1be0bd80": notebook.box.status().name})
    assert said.strip() == in_one_line(shown)
    notebook.ok(snippet("how-to/network.md", "request"))
    (request,) = notebook.box.net_status().requests
    assert (request.rule, request.reason) == ("example.org", "to fetch the data set")


def test_answers_and_the_log(reader):
    reader.internet.api("example.org:443")
    reader.settings("")
    box = Sandbox.create("demo", workspace=reader.folder)
    for host in ("example.org", "other.example.org"):
        box.net_request(host, "please")
    assert re.search(r"other\.example\.org.*please", reader.shell(snippet("how-to/network.md", "answer")))
    assert [curl(box, "https://example.org") for _ in range(2)] == ["hello", ""]
    assert box.net_status().requests == []
    assert curl(box, "https://other.example.org") == ""

    log, suggest = map(reader.shell, snippet("how-to/network.md", "log").splitlines())
    assert re.search(r"example\.org:443 +allowed", log) and re.search(r"other\.example\.org:443 +blocked", log)
    assert tomllib.loads(suggest)["profiles"]["suggested"]["allow_net"] == ["example.org"]
    assert re.search(r'# *"other\.example\.org"', suggest)


def test_a_route(reader):
    api = reader.internet.api("unnamed.test:80")
    reader.settings(snippet("how-to/network.md", "route", {":8000": f":{api.port}"}))
    assert curl(Sandbox.create("demo"), "http://db-api.test") == "hello"
    assert api.header("host") == ["db-api.test"]


def test_links(reader):
    app, db = Sandbox.create("app"), Sandbox.create("db")
    serve(db, 5432)
    link, status, unlink = snippet("how-to/network.md", "links").splitlines()
    reader.shell(link)
    assert curl(app, "http://db.sandbox.internal:5432") == "port 5432"
    assert in_one_line(status.partition("#")[2]) in in_one_line(reader.shell(status))
    reader.shell(unlink)
    assert curl(app, "http://db.sandbox.internal:5432") == ""


def test_a_companys_proxy_and_authority(reader):
    api, asked = reader.internet.api("outside.test:443"), []
    inside = f"127.0.0.1:{reader.internet.api('wiki.test:80').port}"

    class Proxy(Handler):
        def do_CONNECT(self):
            asked.append(self.path)
            with socket.create_connection(("127.0.0.1", api.port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=carry, args=(far, self.connection), daemon=True).start()
                carry(self.connection, far)

    def carry(source, target):
        while data := source.recv(65536):
            target.sendall(data)

    proxy = reader.internet.api("unnamed.test:80", handler=Proxy)
    shutil.copy(reader.world.home / "ca.pem", reader.world.home / "corp-ca.pem")
    ours = {"proxy.example.org:3128": f"127.0.0.1:{proxy.port}", "*.corp.example.org": inside}
    reader.settings(snippet("how-to/network.md", "proxy", ours))
    reader.world.set_pool("pool = 0")  # which also takes the other authority and the routes away
    box = Sandbox.create("demo", allow_net=["outside.test", inside])
    assert [curl(box, "--noproxy", "", url) for url in ("https://outside.test", f"http://{inside}")] == ["hello"] * 2
    assert (asked, proxy.seen) == (["outside.test:443"], [])


def test_secrets(reader, monkeypatch):
    api = reader.internet.api("api.example.org:443", "git.example.org:443")
    monkeypatch.setenv("OPENAI_API_KEY", "canary-from-the-profile")
    monkeypatch.setenv("NEW_TOKEN", "canary-rotated")
    reader.settings(snippet("how-to/secrets.md", "settings"))
    box = Sandbox.create("demo")

    def arrives(name, host):
        sh(box, f'curl -sf -H "Authorization: ${name}" https://{host}')
        assert "canary" not in sh(box, "env")
        return api.header("authorization")[-1]

    assert arrives("OPENAI_API_KEY", "api.example.org") == "canary-from-the-profile"
    give, rotate, listing, unset = snippet("how-to/secrets.md", "commands").splitlines()
    reader.shell(give, input="canary-typed\n")
    assert arrives("TOKEN", "git.example.org") == "canary-typed"
    reader.shell(rotate)
    assert arrives("TOKEN", "git.example.org") == "canary-rotated"
    listed = reader.shell(listing)
    assert re.search(r"TOKEN +git\.example\.org", listed) and "canary" not in listed
    reader.shell(unset)
    assert curl(box, "https://git.example.org") == ""


def test_previews(reader):
    reader.write("index.html", "the app")
    notebook = reader.notebook()
    shown = notebook.ok(snippet("how-to/previews.md", "magics")).of("display_data")[-1]["data"]
    previews.wait_for_port(notebook.box, 8000)
    (preview,) = notebook.box.ports().previews
    assert shown["application/vnd.sandbox-kernel.preview+json"] == {"id": preview.id, "port": 8000}
    assert previews.fetch(preview.url).data == b"the app"

    port, tls = free_port(), ssl.create_default_context()
    reader.internet.authority.configure_trust(tls)
    wildcard = reader.internet.authority.issue_cert("*.previews.example.test", "*.shared.example.test")
    wildcard.cert_chain_pems[0].write_to_path(reader.folder / "wildcard.pem")
    wildcard.private_key_pem.write_to_path(reader.folder / "wildcard.key")
    reader.settings(snippet("how-to/previews.md", "settings", {'.test"': f'.test:{port}"'}))
    with reader.until_ctrl_c(snippet("how-to/previews.md", "serve", {"0.0.0.0": "127.0.0.1", "443": port})) as output:
        assert output.readline().startswith("Serving previews")
        public = notebook.box.preview(8000, public=True).url
        private = f"https://{urlsplit(preview.url).hostname.partition('.')[0]}.previews.example.test:{port}/"
        assert public.endswith(f".shared.example.test:{port}/")
        assert [previews.fetch(url, tls=tls).data for url in (public, private)] == [b"the app"] * 2


def test_exposed_ports(reader):
    db, web, port = Sandbox.create("db"), Sandbox.create("web"), free_port()
    serve(db, 5432)
    serve(web, 8000)
    block = snippet("how-to/ssh.md", "expose", {"--host-port 8000": f"--host-port {port}"})
    expose, at_a_port, listing, unexpose = block.splitlines()
    said = reader.shell(expose)
    given = db.expose(5432).host_port
    assert said.strip() == expose.partition("# ")[2].replace("40117", str(given))
    reader.shell(at_a_port)
    assert [previews.fetch(f"http://127.0.0.1:{one}/").data for one in (given, port)] == [b"port 5432", b"port 8000"]
    assert "1 in all" in reader.shell(listing)
    reader.shell(unexpose)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", given))


def test_ssh(reader, monkeypatch):
    daemons.need("ssh", "make")
    # OpenSSH finds the home folder in the system's accounts, and would read the real user's settings.
    (reader.world.home / ".ssh").mkdir()
    (reader.world.home / ".ssh/config").touch()
    for name in ("ssh", "scp"):
        text = f'#!/bin/sh\nexec {shutil.which(name)} -F ~/.ssh/config -o GlobalKnownHostsFile=/dev/null "$@"'
        reader.write(f"../openssh/{name}", text).chmod(0o755)
    monkeypatch.setenv("PATH", f"{reader.world.home}/openssh:{os.environ['PATH']}")
    box, port = Sandbox.create("demo"), free_port()
    box.write("Makefile", "test:\n\t@echo passed in $$HOME\n")
    serve(box, 5432)
    reader.write("data/rows", "1,2")

    first, *rest, forward = snippet("how-to/ssh.md", "ssh", {"-L 5432": f"-L {port}"}).splitlines()
    terminal = pexpect.spawn("bash", ["-c", first], timeout=60, encoding="utf-8")
    terminal.expect(r"[$#] $")
    terminal.sendline("tty > terminal; exit")
    terminal.read()
    assert (terminal.wait(), box.read("terminal")[:9]) == (0, "/dev/pts/")
    reader.shell("\n".join(rest))
    assert ((reader.folder / "log.txt").read_text(), box.read("data/rows")) == ("passed in /sandbox/home\n", "1,2")
    with reader.until_ctrl_c(forward):
        eventually(lambda: is_listening(port), 60)
        assert previews.fetch(f"http://127.0.0.1:{port}/").data == b"port 5432"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_an_agent_from_the_printed_settings(reader):
    api = reader.internet.api("git.example.org:443")
    reader.settings("")
    reader.write("../project/notes", "mine")
    config = json.loads(reader.shell(snippet("how-to/mcp.md", "print-config")))["mcpServers"]["sandbox"]
    assert config["env"]["GIT_TOKEN"] == "${GIT_TOKEN}"
    config["env"] = reader.world.env | config["env"] | {"GIT_TOKEN": "canary-for-git"}
    config["args"] += ["--name", "coder"]
    with Agent(StdioServerParameters(**config)) as agent:
        agent.ok("upload", source="notes")
        assert agent.sh('cat notes; curl -sf -H "Authorization: $GIT_TOKEN" https://git.example.org') == "minehello"
        assert api.header("authorization") == ["canary-for-git"]
        (name,) = agent.names()
        shown = in_one_line(snippet("how-to/mcp.md", "blocked", {"sandbox-3f9a61c2": name}))
        assert shown.removesuffix("…") in text_of(agent.call("exec", command="curl https://api.example.org"))

        Sandbox.create("demo")
        share, unshare = snippet("how-to/mcp.md", "share").splitlines()
        reader.shell(share)
        assert agent.sh("echo in", sandbox="demo") == "in\n"
        reader.shell(unshare)
        assert agent.refused("exec", sandbox="demo", command="true")["reason"] == "forbidden"
    eventually(lambda: len(Sandbox.list()) == 1, 30)


def test_mcp_over_http(reader):
    daemons.need("openssl")
    port, key = free_port(), reader.world.home / ".mcp-key"
    block = snippet("how-to/mcp.md", "http", {"--http": f"--http --port {port}", ":8765": f":{port}"})
    with reader.until_ctrl_c(block) as output:
        url = block.partition("# ")[2].strip()
        assert output.readline().strip().endswith(url) and key.stat().st_mode & 0o077 == 0
        with Agent(url, key=key.read_text().strip()) as agent, Agent(url) as stranger:
            assert agent.names() == []
            assert [tool.name for tool in stranger.ask("list_tools").tools] == ["sandbox_info"]
