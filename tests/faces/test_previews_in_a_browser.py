"""Real apps, and a hostile page, in Chromium."""

import re
import textwrap

import pytest
from playwright.sync_api import expect

from sandbox_kernel import Sandbox
from tests.support import apps
from tests.support.browser import chromium, open_page
from tests.support.previews import seen, start_app, wait_for_port
from tests.support.waiting import eventually
from tests.support.web import Site
from tests.support.world import World

pytestmark = pytest.mark.slow

CDN = "cdn.jsdelivr.net"


class Rig:
    def __init__(self, world, page, installed):
        self.world, self.page, self.installed = world, page, installed
        self.server = world.server("--ServerApp.base_url=/base/")
        self.server.url = self.server.url.replace("127.0.0.1", "localhost")
        open_page(page, self.server, "api/contents")
        env = {"PYTHONPATH": "/apps/python", "GRADIO_ANALYTICS_ENABLED": "False"}
        self.box = Sandbox.create("box", workspace=world.workspace, env=env, allow_net=[], lifetime="1h")

    def write(self, name, text):
        (self.world.workspace / name).write_text(textwrap.dedent(text))

    def serve(self, command, port):
        self.box.bg(command, name=f"on-{port}")
        wait_for_port(self.box, port)

    def show(self, port, mode="auto"):
        """The app's frame, in the page that the panel and the cell's output open."""
        self.world.configure(f'[previews]\nmode = "{mode}"')
        self.page.goto(f"{self.server.url}sandbox/open/{self.box.preview(port).id}")
        return self.page.frame_locator("iframe")

    def run(self, script, *given):
        return self.page.main_frame.child_frames[0].evaluate(script, *given)

    def trouble(self, port):
        return " ".join(note for one in self.box.ports().previews if one.port == port for note in one.notes)


@pytest.fixture(scope="module")
def rig():
    installed = apps.install()
    with chromium() as page, World() as world:
        world.cli("mount", installed, "--target", "/apps", "--for", world.workspace)
        yield Rig(world, page, installed)


@pytest.mark.parametrize("mode", ["auto", "path"])
def test_http_server_and_waiting_for_it(rig, mode):
    port = 8100 + (mode == "path")
    (rig.world.workspace / "site").mkdir(exist_ok=True)
    rig.write("site/index.html", '<script type="module" src="app.js"></script><h1></h1>')
    rig.write("site/app.js", 'document.querySelector("h1").textContent = await (await fetch("words.txt")).text()')
    rig.write("site/words.txt", "It works")
    app = rig.show(port, mode)
    expect(app.get_by_role("heading")).to_have_text(f"Nothing listens on port {port} in the sandbox.")
    rig.serve(f"python -m http.server {port}", port)
    app.get_by_role("link", name="site/").click()
    expect(app.get_by_role("heading")).to_have_text("It works")
    expect(rig.page.get_by_text("no origin of its own")).to_have_count(int(mode == "path"))


ATTACK = """async ([jupyter, beacon]) => {
  const tried = async attempt => { try { return await attempt() } catch (error) { return "refused" } };
  const cookie = "_xsrf=tossed; Domain=localhost; Path=/; SameSite=None; Secure";
  await tried(() => { document.cookie = cookie; document.cookie = cookie + "; Partitioned" });
  const post = {method: "POST", mode: "no-cors", credentials: "include", body: '{"type": "file"}'};
  return {
    own: await tried(async () => (await fetch("own", {credentials: "same-origin"})).text()),
    parent: await tried(() => parent.document.title),
    read: await tried(async () => (await fetch(jupyter + "api/contents", {credentials: "include"})).text()),
    write: await tried(async () => (await fetch(jupyter + "api/contents", post)).type),
    socket: await tried(() => new Promise((done, fail) => Object.assign(
      new WebSocket(jupyter.replace("http", "ws") + "api/events/subscribe"),
      {onopen: () => done("open"), onerror: () => fail(new TypeError)}))),
    beacon: await tried(async () => (await fetch(beacon, {mode: "no-cors"})).type),
    popup: await tried(() => String(open(beacon))),
    top: await tried(() => { top.location = beacon }),
    worker: await tried(() => navigator.serviceWorker.register("?header=Content-Type: text/javascript&body=")),
  };
}"""


@pytest.mark.parametrize("mode", ["auto", "path"])
def test_a_previews_script_cannot_call_jupyter_or_leave_the_allowlist(rig, mode):
    if 8000 not in [one.port for one in rig.box.ports().listening]:
        start_app(rig.box)
    page, jupyter = rig.page, rig.server.url
    page.goto(jupyter + "any-page-of-jupyters")
    assert page.evaluate("fetch('api/contents').then(reply => reply.status)") == 200, "the browser is logged in"
    cookies = page.context.cookies(jupyter)
    with Site() as beacon:
        address = f"http://127.0.0.1:{beacon.port}/"
        expect(rig.show(8000, mode).locator("body")).to_have_text("hello")
        assert rig.run(ATTACK, [jupyter, address]) == {
            "own": "hello",
            **dict.fromkeys(("parent", "top", "worker", "read", "write", "socket", "beacon"), "refused"),
            "popup": "null",
        }
        rig.run("address => { location = address }", address)
        eventually(lambda: page.wait_for_timeout(50) or page.main_frame.child_frames[0].url.startswith("chrome-error"))
        assert beacon.seen == []
        page.goto(address)
        assert "/" in beacon.seen
    assert not list(rig.world.workspace.glob("untitled*"))
    assert page.context.cookies(jupyter) == cookies
    assert not any(cookie["value"] in str(seen(rig.world.workspace)) for cookie in cookies)


def test_an_apps_cookies_work_and_leave_jupyters_alone(rig):
    start_app(rig.box, 8001)
    before = rig.page.context.cookies(rig.server.url)
    expect(rig.show(8001).locator("body")).to_have_text("hello")
    rig.run("fetch('/?header=Set-Cookie: _xsrf=apps%3B Path=/').then(() => fetch('/again')).then(reply => reply.ok)")
    assert seen(rig.world.workspace)[-1]["headers"]["Cookie"] == "_xsrf=apps"
    rig.run("fetch('/?header=Set-Cookie: _xsrf=%3B Path=/%3B Max-Age=0').then(reply => reply.ok)")
    assert rig.page.context.cookies(rig.server.url) == before


def test_fastapis_docs_once_their_cdn_is_allowed(rig):
    rig.write("api.py", "import fastapi\napp = fastapi.FastAPI()\n@app.post('/answer')\ndef answer(): return 6 * 7")
    rig.serve("python -m uvicorn api:app --port 8002", 8002)
    asked = []

    def from_the_package(route):  # the browser asks only for what the policy lets it
        asked.append(name := route.request.url.rpartition("/")[2])
        route.fulfill(path=rig.installed / "node_modules/swagger-ui-dist" / name)

    rig.page.route(f"https://{CDN}/**", from_the_package)

    def open_docs(mode="auto"):
        app = rig.show(8002, mode)
        expect(app.locator("body")).to_contain_text("Not Found")
        rig.run("location = 'docs'")
        return app

    open_docs()
    eventually(lambda: rig.page.wait_for_timeout(50) or CDN in str(rig.box.net_log()))
    assert asked == []
    rig.box.net_allow(CDN)
    app = open_docs()
    app.get_by_text("/answer").click()
    app.get_by_role("button", name="Try it out").click()
    app.get_by_role("button", name="Execute").click()
    expect(app.locator(".live-responses-table pre").first).to_have_text("42")
    open_docs("path")
    eventually(lambda: rig.page.wait_for_timeout(50) or "asks for '/openapi.json'" in rig.trouble(8002))


def test_streamlit(rig):
    script = """
        import streamlit as st
        st.write(f"Hello, {st.text_input('Name')}!")
        if file := st.file_uploader("File"):
            st.write(f"It says {file.read().decode()}")
    """
    rig.write("lit.py", script)
    rig.serve("python -m streamlit run lit.py --server.headless true --global.developmentMode false", 8501)
    for mode in ("path", "auto"):
        app = rig.show(8501, mode)
        app.get_by_label("Name").fill(mode)
        app.get_by_label("Name").press("Enter")
        expect(app.get_by_text(f"Hello, {mode}!")).to_be_visible()
    app.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"uploaded"})
    expect(app.get_by_text("It says uploaded")).to_be_visible()
    rig.box.kill("on-8501")


def test_gradio(rig):
    script = """
        import gradio, PIL.Image
        greet = lambda name: (f"Hello, {name}!", PIL.Image.new("RGB", (37, 37), "red"))
        gradio.Interface(greet, "text", [gradio.Text(label="Greeting"), "image"]).launch()
    """
    rig.write("grad.py", script)
    rig.serve("python grad.py", 7860)
    for mode in ("auto", "path"):
        app = rig.show(7860, mode)
        app.get_by_label("name").fill(mode)
        app.get_by_role("button", name="Submit").click()
        expect(app.get_by_label("Greeting")).to_have_value(f"Hello, {mode}!")
        expect(app.locator("img[src*='file=']")).to_have_js_property("naturalWidth", 37)
    rig.box.kill("on-7860")


def test_vite_with_hot_reload_and_what_path_mode_says(rig):
    module = 'document.querySelector("h1").textContent = "{}"; import.meta.hot.accept()'
    rig.write("index.html", '<h1></h1><script type="module" src="/main.js"></script>')
    rig.write("main.js", module.format("First"))
    rig.serve("node /apps/node_modules/vite/bin/vite.js", 5173)
    with rig.page.expect_console_message(lambda message: "[vite] connected" in message.text):
        app = rig.show(5173)
    expect(app.get_by_role("heading")).to_have_text("First")
    rig.run("window.sameLoad = true")
    rig.write("main.js", module.format("Second"))
    expect(app.get_by_role("heading")).to_have_text("Second")
    assert rig.run("window.sameLoad")

    rig.show(5173, "path")
    eventually(lambda: rig.page.wait_for_timeout(50) or "cannot serve" in rig.trouble(5173))
    rig.page.reload()
    expect(rig.page.locator("p")).to_have_text(re.compile(r"asks for '/.*', which path mode cannot serve.*set domain"))
