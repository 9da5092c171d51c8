"""docs/admin/hub.md, on real Hubs. It is one module so that one worker starts them, once."""

import contextlib
import json
import re
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path

import nbformat
import pytest
import trustme
import websocket
from playwright.sync_api import expect

from jupyter_ext.rest.routes import PREFIX, routes
from tests.hub import sites
from tests.hub.bypass_attempts import WAYS
from tests.support import previews
from tests.support.browser import chromium, run_cell, wait_for_kernel
from tests.support.internet import FETCH, Api, Handler
from tests.support.jupyter import Socket
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

APP = Path(previews.__file__).with_name("guest_app.py")
FORM = "<h1>Hello</h1><form method=post action=?body=Posted><button>Send</button></form>"
GATHER = """
import glob, os, re
found = set()
paths = glob.glob("/proc/*/environ") + glob.glob("/proc/*/cmdline")
for top in ({root!r}, "/etc/jupyter", "/run/sandbox", "/sandbox/home"):
    paths += [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
for path in filter(os.path.isfile, paths):
    try:
        found.update(re.findall(r"[0-9a-f]{{32}}|CANARY\\w+|JUPYTERHUB_\\w+", open(path, errors="replace").read(99999)))
    except OSError:
        pass
print(*found)
"""


@pytest.fixture(scope="module")
def simple():
    with sites.simple() as site:
        yield site


@pytest.fixture(scope="module")
def hardened():
    with sites.hardened() as site:
        yield site


@pytest.fixture(params=["simple", "hardened"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def second(simple):
    """A named server of Ada's, beside her first."""
    return simple.ada.start("second", args=["--LabApp.expose_app_in_browser=True", *sites.OFFLINE])


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page.context.browser


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_context(viewport={"width": 1600, "height": 1400})) as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


@pytest.fixture(scope="module")
def listed(simple, hardened):
    """By site, what the guide's command says to Bob."""
    command = shlex.split(snippet("admin/hub.md", "doctor"))
    return {site: json.loads(site.bob.run(*command, "--json").stdout) for site in (simple, hardened)}


def call(server, method, path, body=None):
    return server.request(method, f"api/sandbox/{path}", body)


def ok(server, method, path, body=None):
    response = call(server, method, path, body)
    assert response.ok, response.text
    return response.json()


@contextlib.contextmanager
def sandbox(server, name="box", **fields):
    status = ok(server, "POST", "sandboxes", {"name": name, **fields})
    try:
        yield status
    finally:
        call(server, "DELETE", f"sandboxes/{name}?wipe=true" if "workspace" not in fields else f"sandboxes/{name}")


def start_app(server, name, folder, says="hello"):
    shutil.copy(APP, folder)
    ok(server, "POST", f"sandboxes/{name}/bg", {"command": shlex.join(["python", APP.name, "8000", says])})
    eventually(lambda: ok(server, "GET", f"sandboxes/{name}/ports")["listening"], 90)


@pytest.mark.parametrize("where", ["named", "own domain"])
def test_a_notebook_the_panel_a_download_and_a_preview_work_in_a_browser(where, page, request):
    site = request.getfixturevalue("simple" if where == "named" else "hardened")
    server = request.getfixturevalue("second") if where == "named" else site.adas
    assert re.fullmatch(
        r"http://127\.0\.0\.1:\d+/user/ada@example\.test/second/"
        if where == "named"
        else r"http://u-ada[\w-]+\.hub\.localhost:\d+/user/ada@example\.test/",
        server.url,
    )
    metadata = {"kernelspec": {"name": "sandboxed-python", "display_name": "Sandboxed Python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=metadata)
    folder = site.ada.write("work/tour/n.ipynb", nbformat.writes(notebook)).parent
    shutil.copy(APP, folder)
    # On the simple Hub she then has the cookies of two servers, and the first one's path covers the second's.
    site.ada.log_in(page, f"{site.adas.url}sandbox/open/none")
    expect(page).to_have_url(f"{site.adas.url}sandbox/open/none")
    page.goto(f"{server.url}lab/tree/tour/n.ipynb")
    wait_for_kernel(page)
    page.locator(".sk-Badge:visible").press("Enter")
    panel = page.locator("#sandbox-panel")

    def section(title):
        found = panel.get_by_role("region", name=title, exact=True)
        if (heading := found.locator(".sk-Section-title")).get_attribute("aria-expanded") == "false":
            heading.click()
        return found

    def press(name):
        panel.get_by_role("button", name=name, exact=True).click()

    code = f"{FETCH}\nopen('made.txt', 'w').write(socket.gethostname())\nprint(os.getuid(), fetch('http://a.example.org/'))"
    expect(run_cell(page, code)).to_contain_text(f"{site.ada.uid} failed")
    expect(section("Blocked and requested")).to_contain_text("a.example.org")
    section("Allowed hosts").get_by_role("textbox").fill("a.example.org")
    page.keyboard.press("Enter")
    expect(section("Allowed hosts").locator(".sk-Row", has_text="a.example.org")).to_be_visible()
    expect(run_cell(page, "print(fetch('http://a.example.org/'))")).to_contain_text("hello")

    section("Files")
    with page.expect_download() as download:
        press("Download made.txt")
    assert download.value.path().read_text() == "sandbox"

    section("Background jobs")
    panel.get_by_label("Command to run in the background", exact=True).fill(f"python {APP.name} 8000 '{FORM}'")
    page.keyboard.press("Enter")
    section("Ports")
    press("Preview port 8000")
    expect(panel.get_by_role("link", name="Open the preview")).to_be_visible()
    app = run_cell(page, "%sandbox preview 8000").frame_locator("iframe").frame_locator("iframe")
    app.get_by_role("button", name="Send").click()
    expect(app.locator("body")).to_have_text("Posted")
    seen = previews.seen(folder)
    logins = [cookie["value"] for cookie in page.context.cookies()] + [
        page.evaluate("jupyterapp.serviceManager.serverSettings.token")
    ]
    assert "/?body=Posted" in [one["target"] for one in seen] and len(logins) > 3
    assert [value for value in logins if value in json.dumps(seen)] == []

    frame = page.locator(".jp-OutputArea iframe").last.get_attribute("src")
    with contextlib.closing(page.context.new_page()) as tab:
        tab.goto(frame.replace(server.url, site.adas.url))
        expect(tab.frame_locator("iframe").locator("h1")).to_have_text("Hello")

    press("Open a terminal in the sandbox")
    expect(page.locator(".sk-Terminal textarea")).to_be_focused()
    page.keyboard.type("hostname > name; mv name typed\n")
    assert eventually(lambda: (folder / "typed").exists() and (folder / "typed").read_text(), 60) == "sandbox\n"
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


def test_two_servers_of_one_user_share_sandboxes_and_a_kernels_ends_with_its_server(simple, second):
    first, other = simple.adas.start_kernel(), second.start_kernel()
    assert (first.run("x = 1; print(x)"), other.run("print('x' in dir())")) == ("1", "False")

    def kernels(server):
        return {status["kernel_id"] for status in ok(server, "GET", "sandboxes")} & {first.id, other.id}

    assert kernels(simple.adas) == kernels(second) == {first.id, other.id}
    second.stop()
    eventually(lambda: kernels(simple.adas) == {first.id}, 60)
    assert first.run("print(x)") == "1"
    simple.adas.request("DELETE", first.path)


def test_another_user_is_refused_on_every_route(site, page):
    intruder, folder = site.adas.as_user(site.bob), site.ada.make_folder("work/private")
    with sandbox(site.adas, workspace="private") as status:
        ok(site.adas, "POST", "sandboxes/box/exec", {"command": "echo ADAS > kept"})
        preview = ok(site.adas, "POST", "sandboxes/box/previews", {"port": 8000})
        pages = [f"{PREFIX}/sandboxes/box/files/kept", f"sandbox/open/{preview['id']}", "sandbox/panel/notebook?path=n"]
        pages += [f"{PREFIX}/openapi.json", "api/kernels"]
        assert {site.adas.request("GET", path).status_code for path in pages} == {200}
        assert {intruder.request("GET", path, allow_redirects=False).status_code for path in pages} == {403}
        for route in routes():
            path = route.path.format(id="box", path="kept", name="x", port=8000)
            assert call(intruder, route.method, path, {"command": "rm kept"}).status_code == 403, path

        site.adas.open_socket(terminal := f"sandbox/panel/terminal/{status['id']}").close()
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            intruder.open_socket(terminal)

        site.bob.log_in(page, f"{site.hub.url}hub/home")
        expect(page.locator("body")).to_contain_text("bob")
        for path in (*pages[:2], "lab"):
            assert page.goto(site.adas.url + path).status == 403, path
        assert (folder / "kept").read_text() == "ADAS\n"
        assert ok(site.adas, "GET", "sandboxes/box")["id"] == status["id"]


def test_nobody_can_list_stop_or_restore_what_is_anothers(simple):
    adas, bobs, bob = simple.adas, simple.bobs, simple.bob
    with sandbox(adas, "adas") as status, sandbox(bobs, "bobs"):
        ok(adas, "POST", "sandboxes/adas/exec", {"command": "echo ADAS > ~/kept"})
        ok(adas, "POST", "sandboxes/adas/snapshots", {"name": "saved"})
        ok(adas, "POST", "sandboxes/adas/exec", {"command": "rm ~/kept"})
        url = ok(adas, "POST", "sandboxes/adas/previews", {"port": 8000})["url"]

        assert [one["name"] for one in ok(bobs, "GET", "sandboxes")] == ["bobs"]
        assert ok(bobs, "GET", "snapshots")["snapshots"] == []
        for method, path, body in (
            ("DELETE", "sandboxes/adas", None),
            ("DELETE", f"sandboxes/{status['id']}", None),
            ("POST", "sandboxes/bobs/snapshots/saved/restore", {}),
            ("POST", "sandboxes", {"snapshot": "saved"}),
            ("DELETE", "snapshots/saved", None),
        ):
            assert call(bobs, method, path, body).status_code == 404, path
        assert previews.fetch(url).status == 502  # the preview is there, with nothing on its port
        assert previews.fetch(url.replace(adas.url, bobs.url)).status == 404

        # With a shell of his own, he can name her state and her sockets.
        hers = {"JUPYTER_SANDBOX_HOME": str(simple.ada.home / ".local/share/jupyter/sandbox")}
        assert "Permission denied" in bob.run("jupyter-sandbox", "snapshot", "list", env=hers, status=1).stderr
        socket = next(simple.hub.root.glob(f"run/sandbox-kernel-{simple.ada.uid}/*/*.sock"))
        connect = ["python", "-c", f"import socket; socket.socket(socket.AF_UNIX).connect({str(socket)!r})"]
        assert "PermissionError" in bob.run(*connect, status=1).stderr
        simple.ada.run(*connect)

        ok(adas, "POST", "sandboxes/adas/snapshots/saved/restore", {})
        assert ok(adas, "POST", "sandboxes/adas/exec", {"command": "cat ~/kept"})["stdout"] == "ADAS\n"


def test_a_users_pip_settings_add_nothing_to_a_preset_of_the_ceiling(simple):
    def mirrors():
        with sandbox(simple.adas, allow_net=["@pip"]):
            return ok(simple.adas, "GET", "sandboxes/box/net")["presets"]["@pip"]

    own = simple.ada.write(".config/pip/pip.conf", "[global]\nextra-index-url = https://own.test/simple")
    try:
        assert "own.test:443" not in mirrors()
        simple.hub.settings.write_text('[ceiling]\nallow_net = ["*"]')
        assert "own.test:443" in mirrors()
    finally:
        simple.configure()
        own.unlink()


def test_a_users_settings_narrow_the_ceiling_and_never_loosen_it(simple):
    def outcome(settings):
        simple.ada.write(".jupyter/sandbox.toml", settings)
        with sandbox(simple.adas) as status:
            call(simple.adas, "POST", "sandboxes/box/net/allow", {"rules": ["b.test"]})
            before = len(simple.api.seen)
            code = f"{FETCH}\nfetch('http://a.example.org/'), fetch('http://b.test/')"
            ok(simple.adas, "POST", "sandboxes/box/exec", {"command": ["python", "-c", code]})
        return status["limits"]["memory"]["text"], simple.api.header("host")[before:]

    greedy = '[profiles.default]\nallow_net = ["*"]\nmemory = "64GiB"\n[ceiling]\n'
    try:
        assert outcome(greedy + 'allow_net = ["*"]\nmemory = "64GiB"') == ("4GiB", ["a.example.org"])
        assert outcome(greedy + 'allow_net = []\nmemory = "1GiB"') == ("1GiB", [])
        simple.ada.write(".jupyter/sandbox.toml", "")
        with Api(None, Handler) as elsewhere:
            detour = f'[network.routes]\n"a.example.org:80" = "127.0.0.1:{elsewhere.port}"'
            with sandbox(simple.adas, allow_net=["a.example.org"]):
                simple.ada.write(".jupyter/sandbox.toml", detour)
                assert "not an address in the ceiling" in call(simple.adas, "POST", "sandboxes", {}).json()["message"]
                visit = {"command": ["python", "-c", f"{FETCH}\nfetch('http://a.example.org/')"]}
                ok(simple.adas, "POST", "sandboxes/box/exec", visit)
            assert elsewhere.seen == []
            listing = simple.hub.settings.read_text().replace(
                '"*.example.org"', f'"*.example.org", "127.0.0.1:{elsewhere.port}"'
            )
            simple.hub.settings.write_text(listing)
            with sandbox(simple.adas, allow_net=["a.example.org"]):
                ok(simple.adas, "POST", "sandboxes/box/exec", visit)
            assert elsewhere.header("host") == ["a.example.org"]
    finally:
        simple.configure()
        (simple.ada.home / ".jupyter/sandbox.toml").unlink()


def test_no_token_or_key_of_the_hub_is_in_the_guest(simple):
    hub, server = simple.hub, simple.adas
    held = {server.environment()["JUPYTERHUB_API_TOKEN"], sites.CERTIFICATE_KEY, "JUPYTERHUB_API_URL"}
    simple.ada.write("work/mine.txt", "CANARY_IN_THE_WORKSPACE")
    found = {}
    for name in ("python3", "sandboxed-python"):
        kernel = Socket(server, server.request("POST", "api/kernels", {"name": name, "path": ""}).json()["id"])
        found[name] = set(kernel.run(GATHER.format(root=str(hub.root))).split())
        server.request("DELETE", kernel.path)
    assert held <= found["python3"]
    assert "CANARY_IN_THE_WORKSPACE" in (inside := found["sandboxed-python"])
    assert inside & {*held, simple.ada.token, hub.token, hub.proxy_token} == set()
    assert [word for word in inside if word.startswith("JUPYTERHUB_")] == []

    settings = simple.ada.write(".jupyter/sandbox.toml", '[profiles.default]\npass_env = ["JUPYTERHUB_API_TOKEN"]')
    refusal = call(server, "POST", "sandboxes", {}).json()
    settings.unlink()
    assert "JUPYTERHUB_API_TOKEN would give the sandbox control" in refusal["message"]


def test_previews_have_a_domain_through_the_hubs_proxy(site):
    authority, tls, folder = trustme.CA(), ssl.create_default_context(), site.ada.make_folder("work/app")
    authority.configure_trust(tls)
    authority.issue_cert("*.previews.test").private_key_and_cert_chain_pem.write_to_path(site.hub.root / "wild.pem")
    ours = {
        "wildcard.pem": site.hub.root / "wild.pem",
        "--ip 0.0.0.0 --port 443": f"--port {site.preview_port}",
        "127.0.0.1:8000": f"127.0.0.1:{site.hub.port}",
        "--subdomain-host https://hub.example.org": f"--subdomain-host {site.hub.url}" * site.is_hardened,
    }
    command = site.hub.inside("sh", "-c", "exec " + snippet("admin/hub.md", "serve-previews", ours))
    site.configure(snippet("admin/hub.md", "previews", {"example-previews.net": f"previews.test:{site.preview_port}"}))
    with contextlib.ExitStack() as stack:
        stack.callback(site.configure)
        front = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=site.hub.env))
        stack.callback(front.terminate)
        stack.enter_context(sandbox(site.adas, workspace="app"))
        start_app(site.adas, "box", folder)
        assert "Serving" in front.stdout.readline()
        url = ok(site.adas, "POST", "sandboxes/box/previews", {"port": 8000})["url"]
        assert re.fullmatch(r"https://\w+-ada-40example-2etest\.previews\.test:\d+/", url)
        assert previews.fetch(url + "a?b", "POST", {"Origin": url[:-1]}, b"x", tls).data == b"hello"
        (seen,) = previews.seen(folder)
        assert (seen["target"], seen["headers"]["Origin"]) == ("/a?b", "http://localhost:8000")
        assert "previews.test" not in json.dumps(seen)
        with contextlib.closing(previews.open_socket(url + "ws", tls, origin=url[:-1])) as socket:
            socket.send("echo")
            assert socket.recv() == "echo"
        for other in ("bob", "nobody"):
            reply = previews.fetch(url.replace("ada-40example-2etest", other), tls=tls)
            assert reply.status == 404 and b"JupyterHub" not in reply.data


@pytest.mark.parametrize("name", WAYS)
def test_a_way_that_is_listed_is_real_and_its_fix_shuts_it(name, simple, hardened, listed):
    assert name in [bypass["name"] for bypass in listed[simple]["bypasses"]]
    assert (WAYS[name](simple), WAYS[name](hardened)) == (True, False)


def test_the_fixes_that_doctor_prints_are_the_guides_and_leave_nothing_open(simple, hardened, listed):
    guide = snippet("admin/hub.md", "sandbox-only") + snippet("admin/hub.md", "server") + snippet("admin/hub.md", "hub")
    hints = {bypass["name"]: bypass["hint"] for bypass in listed[simple]["bypasses"]}
    assert hints.keys() == {*WAYS, "exports"}
    assert [line for hint in hints.values() for line in re.findall("`(.*?)`", hint) if line not in guide] == []
    assert (listed[simple]["ok"], listed[hardened]["ok"], listed[hardened]["bypasses"]) == (True, True, [])
    assert ok(hardened.adas, "POST", "doctor", {})["bypasses"] == []


def test_the_list_is_in_the_log_in_rest_and_on_the_screen_unasked(simple, hardened):
    found = {bypass["name"]: bypass for bypass in ok(simple.adas, "POST", "doctor", {})["bypasses"]}
    assert simple.adas.base_url in found["terminals"]["servers"]
    assert found.keys().isdisjoint({"root", "shell", "user-site", "environment", "server-proxy"})  # those are Bob's
    warning = f"(terminals): {found['terminals']['message']} {found['terminals']['hint']}"
    eventually(lambda: warning in simple.hub.log.read_text(), 60)
    eventually(lambda: "Ways around the sandbox policy on /user/bob/: 0" in hardened.hub.log.read_text(), 60)
    shown = simple.doctor(simple.ada).stdout
    assert re.search(r"WARN  terminals +Jupyter's terminals.*\n +Fix: Set `sandbox_only.*\n +On: /user/ada@", shown)


def test_the_exports_that_are_listed_are_those_that_the_server_offers(site):
    """The tests have Playwright, but neither TeX nor a browser that it finds by itself."""
    offered = site.bobs.request("GET", "api/nbconvert").json()
    assert ("html" in offered, "webpdf" in offered, "pdf" in offered) == (True, *[not site.is_hardened] * 2)


def test_a_sandbox_starts_outside_the_root_only_without_sandbox_only(site):
    outside = site.ada.make_folder("outside")
    refused = {"../outside": False, "/a/../../outside": False, "a/..": True}
    for path, is_allowed in (refused if site.is_hardened else {"../outside": True}).items():
        started = site.adas.request("POST", "api/kernels", {"name": "sandboxed-python", "path": path})
        assert started.status_code == (201 if is_allowed else 403), started.text
        if started.ok:
            kernel = Socket(site.adas, started.json()["id"])
            kernel.run("open('was-here', 'w').close()")
            site.adas.request("DELETE", kernel.path)
    found = [file.parent for file in site.ada.home.glob("*/was-here")]
    assert found == [site.ada.home / "work" if site.is_hardened else outside]


def test_a_user_whose_configuration_is_read_can_turn_the_extension_off(hardened):
    server = hardened.start_bobs("careless", disable_user_config=False)
    try:
        assert server.request("POST", "api/terminals").ok
        found = json.loads(hardened.doctor(hardened.bob, "--json").stdout)["bypasses"]
        assert [bypass["servers"] for bypass in found if bypass["name"] == "extension"] == [["/user/bob/careless/"]]
    finally:
        server.stop()
