"""Presets only download, with real clients against local servers."""

import hashlib
import json
import os
import pwd
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from sandbox_kernel import Sandbox
from tests.support import daemons, model_hub
from tests.support.extra_packages import installed
from tests.support.git import TOKEN, GitHost
from tests.support.internet import FETCH, Handler
from tests.support.mirrors import tarball
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.web import Site

pytestmark = pytest.mark.slow

POST = "print(fetch('https://index.test/legacy/', data=b'KEY=1' * 500_000))"
XET_STORAGE = "cas-server.xethub.hf.co"
XET_TOKEN = "/api/models/me/model/xet-read-token/main"


class Pages(Handler):
    """Serves the server's `pages` to any method."""

    do_HEAD = do_PUT = Handler.do_GET

    def answer(self, body):
        page = self.server.pages.get(self.path.partition("?")[0])
        self.reply(page or b"", {"Content-Type": "application/json"}, 404 if page is None else 200)


def serve(internet, *hosts, pages):
    server = internet.api(*(f"{host}:443" for host in hosts), handler=Pages)
    server.pages = pages
    return server


def methods(server):
    return [seen["method"] for seen in server.seen]


@pytest.fixture
def index(internet):
    os.environ.update(PIP_INDEX_URL="https://index.test/simple", PIP_CONFIG_FILE=os.devnull)
    return internet.api("index.test:443")


def test_an_upload_is_refused_told_and_logged_and_the_notices_command_allows_it(world, internet, index):
    internet.configure()
    kernel = internet.kernel()
    said = kernel.ok(POST).stdout
    (notice,) = (line for line in said.splitlines() if line.startswith("[sandbox]"))
    assert "a POST request was not sent to index.test:443, because @pip allows only downloads" in notice
    assert ("HTTP Error 403" in said, index.seen) == (True, [])
    assert "failed" in kernel.value("fetch('https://index.test/', data=b'1', direct=True)")
    assert "failed" in kernel.value("fetch('https://index.test/', {'Host': 'other.test'})")
    assert index.seen == []

    said = kernel.ok("print(fetch('https://index.test/', {'Authorization': 'Bearer mine'}))").stdout
    assert ("own login was not sent" in said, "hello" in said, index.header("authorization")) == (True, True, [None])
    box = Sandbox.connect(kernel.id)
    kernel.ok("fetch('https://other.test/')")
    status = box.net_status()
    assert (status.blocked, status.download_only) == (["index.test", "other.test"], ["index.test"])
    assert ("blocked", "download_only") in [(entry.decision, entry.reason) for entry in box.net_log()]

    world.run("sh", "-c", notice.split("`")[1])
    assert kernel.ok(POST).stdout == "hello\n"
    assert kernel.value("fetch('https://index.test/', {'Authorization': 'Bearer mine'})") == "hello"
    assert (methods(index), index.header("authorization")[-1]) == (["GET", "POST", "GET"], "Bearer mine")
    assert box.net_status().blocked == ["other.test"]

    box.net_deny("index.test")
    assert "403" in kernel.value("fetch('https://index.test/')")
    box.net_allow("@pip")
    assert (kernel.value("fetch('https://index.test/')"), "403" in kernel.ok(POST).stdout) == ("hello", True)


def test_turning_an_upload_down_leaves_the_downloads(world, internet, index):
    internet.configure()
    kernel = internet.kernel()
    kernel.ok(POST)
    world.cli("net", "reject", kernel.id, "index.test")
    assert "403" in kernel.ok(POST).stdout
    assert (Sandbox.connect(kernel.id).net_status().blocked, kernel.value("fetch('https://index.test/')")) == (
        [],
        "hello",
    )


def test_an_upload_is_held_for_the_user_and_granted_once(world, internet, index):
    internet.configure(on_deny="ask", ask_timeout="30s")
    with Sandbox.create() as box, ThreadPoolExecutor(1) as thread:
        for answer, expected in ((["grant", "--for", "once"], "hello"), (["reject"], "403")):
            posting = thread.submit(box.exec, ["python", "-c", FETCH + POST])
            eventually(lambda: any(request.held for request in box.net_status().requests), 30)
            world.cli("net", *answer, box.id, "index.test")
            assert expected in posting.result().stdout
    assert methods(index) == ["POST"]


@pytest.mark.parametrize(("ceiling", "sent"), [("", ["GET", "POST"]), ('[ceiling]\nallow_net = ["@pip"]', ["GET"])])
def test_a_secret_allows_uploads_within_the_ceiling_and_reads_in_any_case(world, internet, index, ceiling, sent):
    os.environ["KEY"] = "canary-of-the-index"
    internet.configure(f'secrets.KEY = {{ from_env = "KEY", hosts = ["index.test"] }}\n{ceiling}')
    with Sandbox.create() as box:
        read = "fetch('https://index.test/', {'Authorization': os.environ['KEY']})\n"
        said = box.exec(["python", "-c", FETCH + read + POST]).stdout
        assert ("the ceiling's allow_net has it only in @pip" in said) == bool(ceiling)
        assert world.cli("net", "allow", box.id, "index.test", status=None).returncode == bool(ceiling)
    assert (methods(index), index.header("authorization")[0]) == (sent, "canary-of-the-index")


def test_a_child_uploads_only_where_its_parent_may(world, internet, index):
    internet.configure(spawn=True)
    with Sandbox.create() as parent:
        child = parent.spawn("child", allow_net=["index.test:443"])
        assert "may only download" in child.exec(["python", "-c", FETCH + POST]).stdout
        assert index.seen == []
        parent.net_allow("index.test")
        assert child.exec(["python", "-c", FETCH + POST]).stdout == "hello\n"


def test_git_fetches_and_pushes_only_once_the_host_is_named(internet):
    daemons.need("git")
    host = GitHost(internet, "github.com")
    url = host.create("app", {"a.py": "x = 1"}, public=True)
    commit = host.git("app", "rev-parse", "main")
    for number in range(40):  # enough for Git to pack its request
        host.git("app", "branch", f"b{number}", host.git("app", "commit-tree", "-m", str(number), f"{commit}^{{tree}}"))
    internet.configure(allow_net=["@github"])
    with Sandbox.create() as box:
        for number, how in enumerate(("clone", "-c protocol.version=0 clone", "clone --depth 1 --filter=blob:none")):
            done = box.exec(f"git {how} -q {url} /tmp/{number} && cat /tmp/{number}/a.py")
            assert (done.stdout, done.notices) == ("x = 1", []), done.stderr
        assert "gzip" in host.server.header("content-encoding")
        push = f"git -C /tmp/0 push https://me:{TOKEN}@github.com/app.git main:pushed"
        documented = snippet("reference/presets.md", "refusal", {"kernel-1be0bd80": box.status().name})
        assert ["[sandbox]", *box.exec(push).notices[0].split()] == documented.split()
        assert (host.git("app", "branch", "--list", "pushed"), host.logins) == ("", [])
        box.net_allow("github.com")
        assert box.exec(push).exit_code == 0
    assert host.git("app", "rev-parse", "pushed") == commit


def test_common_clients_trust_the_opened_connection(internet):
    daemons.need("wget", "curl", "node")
    internet.api("raw.githubusercontent.com:443")
    internet.configure(allow_net=["@github"])
    url = "https://raw.githubusercontent.com/x"
    commands = (
        f"wget -qO- {url}",
        f"curl -sS {url}",
        f"node -e \"fetch('{url}').then(r => r.text()).then(t => process.stdout.write(t))\"",
        *(f"python -c \"import {name}; print({name}.get('{url}').text, end='')\"" for name in ("requests", "httpx")),
    )
    with Sandbox.create() as box:
        assert [box.exec(command).stdout for command in commands] == ["hello"] * len(commands)
        pinned = box.exec(f"curl -sS --cacert /etc/ssl/certs/ca-certificates.crt {url}")
        assert pinned.exit_code and "net allow" in " ".join(pinned.notices)


def test_npm_audits_and_does_not_publish(world, internet):
    daemons.need("npm")
    registry = serve(internet, "npm.test", pages={"/-/npm/v1/security/advisories/bulk": b"{}", "/mine": b"{}"})
    (world.home / ".npmrc").write_text("registry=https://npm.test/\n")
    locked = {"": {"dependencies": {"dep": "1"}}, "node_modules/dep": {"version": "1.0.0"}}
    (world.workspace / "package.json").write_text('{"name": "mine", "version": "1.0.0", "dependencies": {"dep": "1"}}')
    (world.workspace / "package-lock.json").write_text(json.dumps({"lockfileVersion": 3, "packages": locked}))
    internet.configure(allow_net=["@npm"])
    with Sandbox.create(workspace=str(world.workspace)) as box:
        audit = box.exec("npm audit --no-update-notifier")
        assert ("found 0 vulnerabilities" in audit.stdout, audit.notices) == (True, []), audit.stderr
        publish = "npm publish --no-update-notifier --//npm.test/:_authToken=mine"
        assert box.exec(publish).exit_code and "PUT" not in methods(registry)
        box.net_allow("npm.test")
        assert box.exec(publish).exit_code == 0 and "PUT" in methods(registry)


def test_cargo_and_micromamba_install(world, internet):
    daemons.need("cargo", "micromamba")
    crate = tarball({"dep-1.0.0/Cargo.toml": '[package]\nname = "dep"\nversion = "1.0.0"', "dep-1.0.0/src/lib.rs": ""})
    entry = {"name": "dep", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    facts = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "depends": []}
    package = tarball({"share/tool": "here", "info/index.json": json.dumps(facts), "info/files": "share/tool"}, "bz2")
    listed = {"tool-1-0.tar.bz2": {**facts, "size": len(package), "sha256": hashlib.sha256(package).hexdigest()}}
    pages = {
        "/index/config.json": b'{"dl": "https://mirror.test/crates"}',
        "/index/3/d/dep": json.dumps(entry).encode(),
        "/crates/dep/1.0.0/download": crate,
        "/conda/noarch/repodata.json": json.dumps({"packages": listed}).encode(),
        "/conda/noarch/tool-1-0.tar.bz2": package,
    }
    serve(internet, "mirror.test", pages=pages)
    (world.home / ".cargo").mkdir()
    (world.home / ".cargo/config.toml").write_text('[registries.ours]\nindex = "sparse+https://mirror.test/index/"')
    (world.home / ".condarc").write_text("channels: [https://mirror.test/conda]")
    real_home = pwd.getpwuid(os.getuid()).pw_dir  # where rustup has its toolchains
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], env={**os.environ, "HOME": real_home}, text=True)
    mount = f'mounts = [{{ source = "{sysroot.strip()}", target = "/rust" }}]'
    internet.configure(mount, allow_net=["@cargo", "@conda"])
    with Sandbox.create() as box:
        done = box.exec(
            "PATH=/rust/bin:$PATH; cd /tmp && cargo new -q --vcs none app && cd app "
            "&& cargo add -q --registry ours dep && cargo fetch "
            f"&& {shutil.which('micromamba')} create -qy -p /tmp/env tool && cat /tmp/env/share/tool"
        )
        assert (done.stdout.strip(), done.notices) == ("here", []), done.stderr
        assert "Downloaded dep v1.0.0" in done.stderr


def test_the_hugging_face_client_reads_with_a_token_of_its_own_left_out_and_does_not_write(internet):
    file = b'[{"type": "file", "path": "a.txt", "size": 1, "oid": "1"}]'
    hub = serve(internet, model_hub.HUB, pages={"/api/models/me/model/paths-info/main": file})
    os.environ["PYTHONPATH"] = str(model_hub.client())
    internet.configure(allow_net=["@huggingface"])
    api = "from huggingface_hub import HfApi; api = HfApi(token='hf_mine'); "
    with Sandbox.create() as box:
        read = box.exec(["python", "-c", api + "print(api.get_paths_info('me/model', ['a.txt'])[0].path)"])
        assert read.stdout == "a.txt\n", read.stderr
        assert "a POST request was not sent" in box.exec(["python", "-c", api + "api.create_repo('x')"]).notices[0]
    assert not any(hub.header("authorization")) and methods(hub).count("POST") == 1


class XetHub(Pages):
    """Sends the client to Xet's storage with a token. The storage then has no such file."""

    def answer(self, body):
        if self.path == XET_TOKEN:
            grant = {"accessToken": "given", "exp": 4_000_000_000, "casUrl": f"https://{XET_STORAGE}"}
            names = ("X-Xet-Access-Token", "X-Xet-Token-Expiration", "X-Xet-Cas-Url")
            return self.reply(json.dumps(grant).encode(), zip(names, grant.values(), strict=True))
        if "/resolve/" not in self.path:
            return self.reply(b"", status=404)
        link = f'<https://{model_hub.HUB}{XET_TOKEN}>; rel="xet-auth"'
        facts = {"X-Repo-Commit": "c" * 40, "X-Linked-Etag": "e" * 64, "X-Linked-Size": 5, "X-Xet-Hash": "a" * 64}
        return self.reply(b"", {**facts, "Link": link, "Location": f"https://{model_hub.STORAGE}/x"}, 302)


def test_the_xet_client_reaches_its_storage_with_the_token_that_the_hub_gave_it(internet):
    hub = internet.api(f"{model_hub.HUB}:443", f"{XET_STORAGE}:443", handler=XetHub)
    os.environ["PYTHONPATH"] = f"{model_hub.client()}:{installed('hf_xet')}"
    internet.configure(allow_net=["@huggingface"])
    with Sandbox.create() as box:
        done = box.exec(["python", "-c", "import huggingface_hub as hub; hub.hf_hub_download('me/model', 'x.bin')"])
    tokens = {seen["headers"].get("authorization") for seen in hub.seen if seen["headers"]["host"] == XET_STORAGE}
    assert (tokens, done.notices) == ({"Bearer given"}, []), done.stderr


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_mirror_with_an_unknown_certificate_works_where_pip_is_told_to_trust_it(internet, is_trusted):
    with Site(trustme.CA().issue_cert("index.test")) as mirror:
        mirror.publish("mirrored")
        internet.routes["index.test:443"] = mirror.port
        os.environ.update(PIP_INDEX_URL="https://index.test/simple", PIP_CONFIG_FILE=os.devnull)
        os.environ.update({"PIP_TRUSTED_HOST": "index.test"} if is_trusted else {})
        internet.configure()
        with Sandbox.create() as box:
            done = box.exec("pip install -q --retries 0 --disable-pip-version-check mirrored && mirrored")
    assert ("mirrored ran" in done.stdout, bool(mirror.seen)) == (is_trusted, is_trusted)
    assert ("did not prove who it is" in " ".join(done.notices)) != is_trusted


REJECTS_AFTER_ITS_EXIT = """
import os, select, socket, ssl
host = "raw.githubusercontent.com"
context = ssl.create_default_context(cafile="/etc/ssl/certs/ca-certificates.crt")
incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
tls, connection = context.wrap_bio(incoming, outgoing, server_hostname=host), socket.create_connection((host, 443))
while True:
    try:
        tls.do_handshake()
    except ssl.SSLWantReadError:
        connection.sendall(outgoing.read())
        incoming.write(connection.recv(65536))
    except ssl.SSLError:
        break
parent = os.pidfd_open(os.getpid())
if not os.fork():
    os.closerange(0, 3)
    select.select([parent], [], [])
    select.select([], [], [], 0.02)
    connection.sendall(outgoing.read())
os._exit(1)
"""


def test_a_rejected_certificate_is_explained_even_if_the_commands_end_overtakes_the_alert(internet):
    internet.api("raw.githubusercontent.com:443")
    internet.configure(allow_net=["@github"])
    with Sandbox.create() as box:
        failed = box.exec(["python", "-c", REJECTS_AFTER_ITS_EXIT])
    assert (failed.stderr, "did not accept the sandbox's certificate" in " ".join(failed.notices)) == ("", True)
