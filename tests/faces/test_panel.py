"""Journeys through the panel, in JupyterLab and Notebook."""

import contextlib
import os
import re
import time
from urllib.request import ProxyHandler, build_opener

import nbformat
import pytest
from playwright.sync_api import expect

from sandbox_kernel import Sandbox
from sandbox_kernel.views.network import PREVIEW_TYPE
from tests.support.browser import open_page
from tests.support.internet import FETCH
from tests.support.pool import until_warm
from tests.support.waiting import eventually
from tests.support.web import wheel

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


def fetching(host):
    return f"{FETCH}\nprint(fetch('http://{host}/'))"


def test_an_open_panel_with_no_sandbox_starts_no_gateway(lab):
    until_warm()  # the server starts a gateway for its warm box, but only once
    lab.world.cli("gateway", "stop")
    lab.command("sandbox:show-panel")
    expect(lab.panel).to_contain_text("No sandbox is running.")
    with lab.page.expect_response(re.compile("api/sandbox/sandboxes")):
        lab.press("Refresh")
    assert lab.world.gateways() == []


def test_a_blocked_host_is_allowed_and_the_cell_succeeds(lab):
    lab.open(path := lab.write_notebook())
    expect(lab.badge).to_have_text("Sandboxeddefault")
    expect(lab.run(fetching("a.test"))).to_contain_text("failed")
    toast = lab.toast(f"“{path}” was blocked from reaching a.test")
    expect(lab.panel.get_by_role("button", name="Allow a.test until")).to_be_enabled()
    lab.page.wait_for_timeout(1200)
    toast.get_by_role("button", name="Allow").click()
    expect(lab.page.locator(".Toastify__toast", has_text="Run the code that was blocked again")).to_be_visible()
    expect(lab.section("Allowed hosts")).to_contain_text("a.testthis sandbox")
    expect(lab.run(fetching("a.test"))).to_have_text("hello")

    activity = lab.section("Network activity")
    expect(activity.get_by_role("group", name="Cell [1]")).to_contain_text(re.compile("a.test:80.*blocked"))
    expect(activity.get_by_role("group", name="Cell [2]")).to_contain_text(re.compile("a.test:80.*allowed"))

    lab.press("Revoke a.test")
    expect(lab.section("Allowed hosts")).to_contain_text("a.testdenied")
    expect(lab.run(fetching("a.test"))).to_contain_text("failed")
    lab.enter("Host to allow", "https://b.test/path")
    expect(lab.panel.get_by_role("alert")).to_contain_text("b.test")
    expect(lab.panel.get_by_label("Host to allow")).to_have_value("https://b.test/path")
    lab.enter("Host to allow", "b.test")
    expect(lab.section("Allowed hosts")).to_contain_text("b.testthis sandbox")
    expect(lab.run(fetching("b.test"))).to_have_text("hello")


def test_the_panel_and_the_badge_follow_the_theme(lab):
    def brightness(element, style):
        # Painted, since a mixed colour is not given as rgb().
        paint = """(element, style) => {
            const canvas = new OffscreenCanvas(1, 1).getContext('2d');
            canvas.fillStyle = getComputedStyle(element)[style];
            canvas.fillRect(0, 0, 1, 1);
            return [...canvas.getImageData(0, 0, 1, 1).data];
        }"""
        return sum(element.evaluate(paint, style)[:3]) / 3

    lab.open()
    texts = (
        lab.badge,
        lab.section("Allowed hosts").locator(".sk-Section-title"),
        lab.panel.get_by_label("Host to allow"),
    )
    for theme, light in (("JupyterLab Dark", False), ("JupyterLab Light", True)):
        lab.command("apputils:change-theme", theme=theme)
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(lab.page.locator("#jupyterlab-splash")).to_be_hidden()
        assert (brightness(lab.panel, "backgroundColor") > 128) == light
        assert [brightness(text, "color") < 128 for text in texts] == [light] * len(texts)


def test_requests_are_answered_by_keyboard_and_each_answer_is_for_its_own_rule(lab):
    lab.open()
    long = f"{'.'.join(['a' * 50] * 3)}.test"
    lab.run(f"%sandbox net request a.test {MARKUP}\n%sandbox net request b.test\n%sandbox net request {long}")
    waiting, toasts = lab.section("Blocked and requested"), lab.page.locator(".Toastify__toast")
    expect(waiting).to_contain_text(MARKUP)
    expect(waiting).to_contain_text(long)
    expect(toasts.filter(has_text="a very long name").locator(".jp-toast-button")).to_have_text(["Show"])

    def tab_to(name):
        button = waiting.get_by_role("button", name=name)
        expect(button).to_be_enabled()
        for _ in range(20):
            lab.page.keyboard.press("Tab")
            if button.evaluate("button => button === document.activeElement"):
                lab.page.keyboard.press("Enter")
                return expect(button).to_have_count(0)
        raise AssertionError(f"Tab does not reach {name}")

    lab.command("sandbox:show-panel")
    tab_to("Allow b.test always")
    tab_to("Deny a.test")
    expect(toasts).to_have_count(1)
    net = lab.api.ok("GET", f"sandboxes/{lab.sandbox['id']}/net")
    assert (net["granted_for_folder"], net["granted"], [r["rule"] for r in net["requests"]]) == (["b.test"], [], [long])
    lab.world.cli("net", "reject", lab.sandbox["id"], long)
    expect(waiting).to_contain_text("Nothing waits")
    expect(toasts).to_have_count(0)
    lab.page.keyboard.press("Escape")
    expect(lab.page.locator(".jp-Notebook:focus-within")).to_have_count(1)


def test_a_notification_that_has_just_appeared_cannot_be_allowed(lab):
    lab.open()
    lab.page.evaluate(
        """() => new MutationObserver((_, observer) => {
            const allow = document.querySelector('.jp-toast-button.jp-mod-accept');
            if (allow) { observer.disconnect(); allow.click(); window.clickedEarly = true; }
        }).observe(document.body, {childList: true, subtree: true})"""
    )
    lab.run("%sandbox net request a.test")
    lab.page.wait_for_function("window.clickedEarly")
    lab.page.wait_for_timeout(1200)
    route = f"sandboxes/{lab.sandbox['id']}/net"
    assert lab.api.ok("GET", route)["granted"] == []
    lab.page.locator(".Toastify__toast").get_by_role("button", name="Allow").click()
    eventually(lambda: lab.api.ok("GET", route)["granted"] == ["a.test"])


def test_install_snapshot_reset_and_restore(lab):
    lab.open()
    name, data = wheel("added")
    (lab.folder / name).write_bytes(data)
    lab.run(f"%pip install -q --no-index {name}\nkept = 42")
    snapshots = lab.section("Snapshots")
    snapshots.get_by_label("With variables").check()
    lab.enter("Snapshot's name", "ready")
    expect(snapshots).to_contain_text("1 variable")

    for button, verb, said in (("Reset the sandbox", "Reset", "No module"), ("Restore ready", "Restore", "/added")):
        lab.press(button)
        with lab.page.expect_response(re.compile(f"/{verb.lower()}")) as reply:
            lab.answer(verb)
        assert reply.value.ok
        expect(lab.run("import added; print(added.__file__)")).to_contain_text(said)
    expect(lab.run("kept")).to_contain_text("42")


def test_a_change_is_reviewed_and_only_what_was_shown_is_applied(lab):
    path = lab.write_notebook()
    (notes := lab.folder / "notes.txt").write_text("old\n")
    lab.open(path, workspace="review")
    lab.run(f"!echo '{MARKUP}' > notes.txt; echo junk > '{MARKUP}'")
    lab.section("Pending changes")
    lab.press("Review notes.txt")
    expect(lab.dialog.locator("[data-kind=deleted]")).to_have_text("-old")
    expect(lab.dialog.locator("[data-kind=added]")).to_have_text(f"+{MARKUP}")

    # Lab gives a dialog the focus only when the page is next idle.
    expect(lab.dialog.get_by_role("group", name="Diff")).to_be_focused()
    lab.dialog.get_by_role("button", name="Apply").press("Tab")
    expect(lab.dialog.get_by_role("group", name="Changed files")).to_be_focused()

    lab.api.run("echo unseen > notes.txt", lab.sandbox["id"])
    lab.answer("Apply")
    expect(lab.dialog).to_contain_text("Nothing was applied")
    assert notes.read_text() == "old\n"
    expect(lab.dialog.locator("[data-kind=added]")).to_have_text("+unseen")
    lab.answer("Apply")
    expect(lab.panel.get_by_role("button", name="Review notes.txt")).to_have_count(0)
    assert notes.read_text() == "unseen\n"

    lab.press("Review all changes")
    lab.answer("Discard")
    expect(lab.section("Pending changes")).to_contain_text("Nothing waits for review.")
    assert MARKUP not in {*lab.api.run("ls", lab.sandbox["id"]).splitlines(), *(p.name for p in lab.folder.iterdir())}


def test_files_folders_jobs_and_the_terminal(lab):
    lab.open()
    files, name = lab.section("Files"), f"{MARKUP} #1%?.txt"
    lab.run("!mkdir inner")
    lab.press("Open inner")
    for content in (b"first", b"\xff second"):
        files.locator("input[type=file]").set_input_files({"name": name, "mimeType": "text/html", "buffer": content})
        expect(files).to_contain_text(name)
    assert (lab.folder / "inner" / name).read_bytes() == b"first"
    lab.answer("Replace")
    expect(files).to_contain_text("8 B")
    with lab.page.expect_download() as download:
        lab.press(f"Download {name}")
    assert download.value.path().read_bytes() == b"\xff second"

    jobs = lab.section("Background jobs")
    lab.enter(
        "Command to run in the background", f"echo '{MARKUP}'; until [ -e go ]; do sleep 0.1; done; echo on; exit 3"
    )
    expect(jobs.get_by_role("log")).to_have_text(MARKUP)
    lab.press("Open a terminal in the sandbox")
    expect(lab.page.locator(".sk-Terminal textarea")).to_be_focused()
    expect(lab.page.locator(".lm-DockPanel-tabBar", has_text=f"Sandbox: {lab.folder.name}/n.ipynb")).to_be_visible()
    lab.page.keyboard.type("hostname > name; mv name go; exit\n")
    expect(jobs.get_by_role("log")).to_have_text(f"{MARKUP} on")
    expect(jobs).to_contain_text("status 3")
    expect(lab.page.locator(".sk-Terminal")).to_have_count(0)
    assert (lab.folder / "go").read_text() == "sandbox\n"

    (data := lab.world.workspace / "data").mkdir()
    (data / "table").write_text("rows")
    folders = lab.section("Shared folders")
    lab.enter("Folder to share", "data")
    expect(folders).to_contain_text("From the next start")
    lab.press("Restart the kernel")
    expect(lab.dialog).to_contain_text(f"Restart the kernel of “{lab.folder.name}/n.ipynb”?")
    expect(lab.dialog.get_by_role("group", name="Lost")).to_contain_text(re.compile("background jobs.*/tmp"))
    lab.answer("Restart")
    expect(folders).to_contain_text(f"{data}read-only")
    assert lab.api.run(f"cat {data}/table", lab.sandbox["id"]) == "rows"
    lab.press(f"Stop sharing {data}")
    expect(folders).to_contain_text("Until the next start")


def test_the_meters_follow_use_and_the_list_ends_a_sandbox(lab):
    def share(name):
        return int(lab.panel.get_by_role("meter", name=name).get_attribute("aria-valuenow"))

    lab.open(memory="1GiB", cpus=1, disk="100MiB")
    for name, limit in (("Memory", "1 GiB"), ("CPU", "1 core"), ("Disk", "100 MiB")):
        expect(lab.panel.get_by_role("meter", name=name)).to_have_attribute("aria-valuetext", re.compile(f"of {limit}"))
    eventually(lambda: share("Memory") < 30 and share("CPU") < 5 and share("Disk") < 10, 60)
    script = "held = b'x' * (400 << 20); open('big', 'wb').write(held[:50 << 20])\nwhile True: pass"
    lab.api.ok("POST", f"sandboxes/{lab.sandbox['id']}/bg", {"command": f'python -c "{script}"'})
    eventually(lambda: share("Memory") >= 39 and share("CPU") >= 10 and share("Disk") >= 50, 60)

    listed = lab.section("All sandboxes")
    listed.get_by_role("button", name=re.compile("^End ")).click()
    lab.answer("End")
    expect(listed).to_contain_text("No sandbox is running.")
    eventually(lambda: lab.api.ok("GET", "sandboxes") == [])


def test_looking_is_no_activity_and_a_hidden_panel_asks_nothing(lab):
    def last_activity():
        return lab.api.server.request("GET", "api/status").json()["last_activity"]

    def polled():
        with lab.page.expect_response(re.compile("/stats")):
            pass

    def uncounted(route):
        """Lab's own calls are activity, such as saving its layout."""
        route.continue_(url=f"{route.request.url}{'&' if '?' in route.request.url else '?'}no_track_activity=1")

    asked = []
    with (
        Sandbox.create("watched", workspace=lab.world.workspace / "watched", memory="1GiB") as box,
        contextlib.ExitStack() as stack,
    ):
        lab.command("sandbox:show-panel")
        lab.press("Show watched")
        expect(lab.panel.get_by_role("meter", name="Memory")).to_have_attribute(
            "aria-valuetext", re.compile("of 1 GiB")
        )
        for title in lab.panel.locator(".sk-Section").evaluate_all("all => all.map(section => section.ariaLabel)"):
            lab.section(title)
        lab.page.route(re.compile(r"/api/(?!sandbox/)"), uncounted)
        stack.callback(lab.page.unroute_all)
        polled()
        before, began = last_activity(), time.time()
        lab.page.on("request", record := lambda request: asked.append(request.url))
        stack.callback(lab.page.remove_listener, "request", record)
        polled()
        with lab.page.expect_response(re.compile(r"/net\?")):
            lab.press("Refresh")
        polled()
        routes = set(re.findall(r"(\w+)\?", " ".join(asked)))
        assert routes >= {"stats", "net", "log", "mount", "ls", "snapshots", "ports", "ps"}
        assert last_activity() == before
        assert time.time() - box.status().idle < began

        lab.command("application:toggle-right-area")
        expect(lab.panel).to_be_hidden()
        lab.page.wait_for_timeout(500)
        asked.clear()
        lab.page.wait_for_timeout(3500)
        assert [url for url in asked if "api/sandbox" in url] == []

        lab.command("sandbox:show-panel")
        lab.press("End watched")
        lab.answer("End")
        expect(lab.panel).to_contain_text("No sandbox is running.")
        assert lab.api.names() == []


def test_leaving_the_sandbox_is_warned_of_once(lab):
    lab.open()
    lab.pick_kernel("Python 3 (ipykernel)")
    expect(lab.dialog).to_contain_text(f"“{lab.folder.name}/n.ipynb” last ran in a sandbox.")
    lab.answer("Cancel")
    expect(lab.run("import socket; print(socket.gethostname())")).to_have_text("sandbox")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(lab.badge).to_have_text("No sandbox yet")
    lab.pick_kernel("Python 3 (ipykernel)")
    lab.answer("Run Unsandboxed")
    expect(lab.badge).to_have_text("Not sandboxed")
    expect(lab.panel).to_contain_text("its code runs with all your rights")
    eventually(lambda: not lab.api.names())

    with lab.page.expect_response(lambda response: response.request.method == "PATCH"):
        lab.pick_kernel("Python 3 (ipykernel)")
    expect(lab.dialog).to_have_count(0)


def test_an_app_is_started_and_previewed(lab):
    lab.open()
    (lab.folder / "index.html").write_text("<h1>First</h1>")
    lab.section("Background jobs")
    lab.enter("Command to run in the background", "python -m http.server 8000")
    ports = lab.section("Ports")
    expect(ports).to_contain_text("http.server")
    lab.press("Preview port 8000")
    with lab.page.expect_popup() as opened:
        ports.get_by_role("link", name="Open the preview").click()
    expect(opened.value.frame_locator("iframe").locator("h1")).to_have_text("First")
    assert opened.value.evaluate("window.opener") is None
    opened.value.close()

    output = lab.run("%sandbox preview 8000")
    heading = output.frame_locator("iframe").frame_locator("iframe").locator("h1")
    expect(heading).to_have_text("First")
    (index := lab.folder / "index.html").write_text("<h1>Second</h1>")
    os.utime(index, (later := index.stat().st_mtime + 5, later))  # http.server's times are whole seconds
    output.get_by_role("button", name="Reload the preview").press("Enter")
    expect(heading).to_have_text("Second")
    output.get_by_role("separator").press("ArrowDown")
    expect(output.locator("iframe")).to_have_css("height", "440px")

    lab.press("Expose port 8000 on the server's loopback")
    address = ports.get_by_text(re.compile(r"^127\.0\.0\.1:")).inner_text()
    assert build_opener(ProxyHandler({})).open(f"http://{address}/").read() == b"<h1>Second</h1>"
    expect(ports).to_contain_text("1 in all")
    lab.press("Stop exposing port 8000")
    ports.get_by_role("button", name="End the previews of port 8000").first.click()
    expect(ports.locator(".sk-Row .sk-Row")).to_have_count(0)
    found = lab.api.ok("GET", f"sandboxes/{lab.sandbox['id']}/ports")
    assert (found["previews"], found["exposed"]) == ([], [])


def test_a_saved_preview_loads_only_when_asked_and_only_by_a_proper_id(lab):
    def showing(id):
        output = nbformat.v4.new_output("display_data", {PREVIEW_TYPE: {"id": id, "port": 8000}, "text/plain": ""})
        return nbformat.v4.new_code_cell(outputs=[output])

    id = f"{'0' * 8}-{'1' * 16}"
    lab.open(lab.write_notebook(cells=[showing(id), showing("../../api/contents")]))
    notebook = lab.page.locator(".jp-Notebook")
    expect(notebook).to_contain_text("This output names no preview.")
    expect(notebook.locator("iframe")).to_have_count(0)
    notebook.get_by_role("button", name="Load the preview").click()
    expect(notebook.locator("iframe")).to_have_attribute("src", f"{lab.api.server.url}sandbox/open/{id}")


def test_notebook_7_has_the_badge_the_panel_the_notification_and_the_terminal(lab):
    lab.internet.configure(on_deny="ask")
    open_page(lab.page, lab.api.server, f"notebooks/{lab.write_notebook()}")
    expect(lab.badge).to_contain_text("Sandboxed")
    lab.badge.click()
    lab.run(FETCH)
    editor = lab.page.locator(".jp-CodeCell .cm-content").last
    editor.fill("print(fetch('http://a.test/'))")
    editor.press("Shift+Enter")
    expect(lab.page.locator(".Toastify__toast")).to_contain_text("asks to reach a.test")
    expect(lab.section("Blocked and requested")).to_contain_text("Holding 1 connection")
    lab.press("Allow a.test once")
    expect(lab.page.locator(".jp-Notebook")).to_contain_text("hello")

    lab.press("Open a terminal in the sandbox")
    lab.page.locator(".sk-Terminal .xterm-screen").click()
    lab.page.keyboard.type("hostname > name; mv name done\n")
    assert eventually(lambda: (lab.folder / "done").exists() and (lab.folder / "done").read_text()) == "sandbox\n"
