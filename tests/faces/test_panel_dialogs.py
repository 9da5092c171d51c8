"""What the panel asks before an action that loses something, and what it tells afterwards."""

import contextlib
import re

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from sandbox_kernel import Sandbox
from tests.support.browser import open_page, wait_for_kernel
from tests.support.internet import FETCH
from tests.support.sandboxes import files_in
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def lost(lab):
    return lab.dialog.get_by_role("group", name="Lost")


def kept(lab):
    return lab.dialog.get_by_role("group", name="Kept")


def backup_folder(lab, summary):
    """The folder that a notification's details name."""
    lab.toast(summary).get_by_role("button", name="Details").click()
    expect(lab.dialog).to_contain_text("kept for 30 days in")
    folder = re.search(r"kept for 30 days in (\S+)", lab.dialog.inner_text())[1]
    lab.answer("Close")
    return lab.world.state / folder


@pytest.mark.parametrize(("mode", "goes"), [("copy", "Every file that its code wrote"), ("none", "Every file in")])
def test_end_says_that_a_private_workspace_goes_and_can_save_it_first(lab, mode, goes):
    lab.open(path := lab.write_notebook(), workspace=mode)
    lab.run("!echo -n 42 > result")
    lab.press(f"End {path}")
    expect(lab.dialog).to_contain_text(f"End the sandbox of “{path}”?")
    expect(lost(lab)).to_contain_text(goes)
    expect(lost(lab)).to_contain_text("installed packages")
    lab.answer("Save a Snapshot and End")
    name = re.search(r"before-end-[\dT-]+", lab.toast("Saved the snapshot").inner_text())[0]
    eventually(lambda: lab.api.names() == [])
    assert not (lab.folder / "result").exists()
    with Sandbox.create(snapshot=name) as box:
        assert box.exec("cat result").stdout == "42"


def test_end_and_reset_say_what_happens_to_kept_packages_and_ask_again_if_that_changes(lab):
    lab.open(first := lab.write_notebook())
    lab.run("!echo -n 42 > ~/result")
    second = first.replace("n.ipynb", "m.ipynb")
    (lab.folder / "m.ipynb").write_bytes((lab.folder / "n.ipynb").read_bytes())
    other = lab.sandbox["kernel_id"]
    lab.open(second)
    lab.press(f"End {first}")
    expect(kept(lab)).to_contain_text("installed packages")
    expect(lab.dialog.get_by_role("button", name="Save a Snapshot")).to_have_count(0)
    lab.answer("Cancel")

    lab.press("Reset the sandbox")
    expect(kept(lab)).to_contain_text(f"in use by “{first}”")
    assert lab.api.server.request("DELETE", f"api/kernels/{other}").ok
    lab.answer("Reset")
    expect(lab.dialog).to_contain_text("Nothing was done")
    expect(lost(lab)).to_contain_text("The folder's other notebooks lose them too.")
    assert lab.api.run("cat ~/result", lab.sandbox["id"]) == "42"
    with lab.page.expect_response(re.compile("/reset")):
        lab.answer("Save a Snapshot and Reset")
    assert lab.api.run("cat ~/result", lab.sandbox["id"]) == ""

    lab.section("Snapshots").get_by_role("button", name="Restore before-reset-").click()
    with lab.page.expect_response(re.compile("/restore")):
        lab.answer("Restore")
    assert lab.api.run("cat ~/result", lab.sandbox["id"]) == "42"


def test_reset_is_for_the_notebook_that_is_being_worked_in(lab):
    lab.open(picked := lab.write_notebook(name="analysis.ipynb"))
    lab.run("!echo -n a > ~/mark")
    untouched = lab.sandbox["id"]
    lab.open(current := lab.write_notebook(name="analysis.ipynb"))
    lab.press(f"Show {picked}")
    lab.press("Reset the sandbox")
    expect(lab.dialog).to_contain_text(f"Reset the sandbox of “{picked}”?")
    lab.answer("Cancel")

    lab.run("!echo -n b > ~/mark")
    lab.press("Reset the sandbox")
    expect(lab.dialog).to_contain_text(f"Reset the sandbox of “{current}”?")
    expect(lab.dialog).to_contain_text(f"Folder: {lab.folder}")
    with lab.page.expect_response(re.compile("/reset")):
        lab.answer("Reset")
    expect(lab.run("!cat ~/mark")).to_contain_text("No such file")
    assert lab.api.run("cat ~/mark", untouched) == "a"


def test_a_restore_with_files_lists_them_first_and_says_where_they_are_kept(lab):
    lab.open(path := lab.write_notebook(cells=[nbformat.v4.new_markdown_cell("as saved")]))
    lab.api.ok("POST", f"sandboxes/{lab.sandbox['id']}/snapshots", {"name": "then", "workspace": True})
    lab.run("!echo -n 1 > newer.csv")
    with lab.page.expect_response(lambda response: response.request.method == "PUT" and path in response.url):
        lab.command("docmanager:save")
    lab.run("not_saved_yet = 1")
    lab.section("Snapshots")
    lab.press("Restore then")
    expect(lab.dialog).to_contain_text(f"Restore “then” in “{path}”?")
    lab.dialog.get_by_role("checkbox").check()
    lab.answer("Restore")
    rows = lab.dialog.get_by_role("listitem")
    expect(rows).to_have_text(["newer.csvdeleted", re.compile("^n.ipynbIt is open here.*overwritten$")])

    (lab.folder / "unseen.csv").write_text("2")
    lab.answer("Restore Files")
    expect(lab.dialog).to_contain_text("Nothing was restored")
    expect(rows).to_have_count(3)
    assert (lab.folder / "unseen.csv").exists() and (lab.folder / "newer.csv").exists()
    lab.answer("Restore Files")
    backup = files_in(backup_folder(lab, "Restored “then”."))
    assert (backup["newer.csv"], backup["unseen.csv"]) == ("1", "2")
    assert "not_saved_yet" in backup["n.ipynb"]
    assert list(lab.folder.glob("*.csv")) == []
    expect(lab.page.locator(".jp-Notebook:visible")).not_to_contain_text("not_saved_yet")
    expect(lab.run("6 * 7")).to_contain_text("42")

    lab.press("Delete then")
    expect(lab.dialog).to_contain_text("A running sandbox is based on “then”.")
    lab.answer("Close")
    lab.enter("Snapshot's name", "unused")
    lab.press("Delete unused")
    expect(lab.dialog).to_contain_text(f"Delete the snapshot “unused” of “{path}”?")
    lab.answer("Delete")
    expect(lab.section("Snapshots").locator(".sk-Row-name")).to_have_text(["then"])


def test_overwrite_and_discard_touch_nothing_that_was_not_shown(lab):
    path = lab.write_notebook()
    for name in ("a", "b"):
        (lab.folder / name).write_text("old")
    lab.open(path, workspace="review")
    lab.run("!echo -n guest | tee a > b")
    (lab.folder / "a").write_text("mine")
    lab.press("Review all changes")
    expect(lab.dialog).to_contain_text(f"Review 2 changes for “{path}”")
    lab.dialog.get_by_role("checkbox").check()
    (lab.folder / "b").write_text("mine too")
    lab.answer("Apply")
    expect(lab.dialog).to_contain_text("Nothing was applied")
    expect(lab.dialog.get_by_role("checkbox")).not_to_be_checked()
    assert [(lab.folder / name).read_text() for name in "ab"] == ["mine", "mine too"]

    lab.api.run("echo -n result > a", lab.sandbox["id"])
    lab.answer("Discard")
    expect(lab.dialog).to_contain_text("Nothing was discarded")
    assert lab.api.run("cat a", lab.sandbox["id"]) == "result"
    lab.answer("Discard")
    assert files_in(backup_folder(lab, "Discarded 2 changes.")) == {"a": "result", "b": "guest"}


def test_stopping_a_job_and_replacing_a_file_ask_first(lab):
    lab.open(path := lab.write_notebook())
    jobs = lab.section("Background jobs")
    lab.enter("Command to run in the background", "sleep 600")
    lab.press("Stop Job 1")
    expect(lab.dialog).to_contain_text(f"Stop “Job 1” in “{path}”?sleep 600")
    lab.answer("Stop")
    expect(jobs.get_by_role("button", name="Stop Job 1")).to_have_count(0)
    (job,) = lab.api.ok("GET", f"sandboxes/{lab.sandbox['id']}/ps")["runs"]
    expect(jobs).to_contain_text(job["message"].replace("`", ""))

    (table := lab.folder / "table").write_text("old")
    upload = {"name": "table", "mimeType": "text/plain", "buffer": b"uploaded"}
    lab.section("Files").locator("input[type=file]").set_input_files(upload)
    expect(lab.dialog).to_contain_text(f"{table} has 3 B")
    table.write_text("newer")
    lab.answer("Replace")
    expect(lab.dialog).to_contain_text("Nothing was replaced")
    assert table.read_text() == "newer"
    lab.answer("Replace")
    expect(lab.section("Files")).to_contain_text("8 B")


def test_a_second_tabs_badge_follows_a_change_of_kernel_without_a_poll(lab):
    lab.open(path := lab.write_notebook())
    with lab.second_tab() as second:
        open_page(second, lab.api.server, f"lab/workspaces/second/tree/{path}")
        wait_for_kernel(second)
        badge = second.locator(".sk-Badge:visible")
        expect(badge).to_contain_text("Sandboxed")
        # Lab's own poll would get there too, in the end.
        second.evaluate(
            """async () => {
                for (const manager of [jupyterapp.serviceManager.sessions, jupyterapp.serviceManager.kernels]) {
                    manager._pollModels.frequency = {interval: 1e6, max: 1e6};
                    await manager.refreshRunning();
                }
            }"""
        )
        lab.pick_kernel("Python 3 (ipykernel)")
        expect(lost(lab)).to_contain_text("variables")
        lab.answer("Run Unsandboxed")
        expect(lab.badge).to_have_text("Not sandboxed")
        expect(badge).to_have_text("Not sandboxed")
        lab.pick_kernel("Sandboxed Python")
        expect(badge).to_have_text("Sandboxeddefault")


def test_a_first_start_that_fails_shows_its_reason(lab):
    lab.internet.configure(memory="2 gigs")
    lab.command("docmanager:open", path=lab.write_notebook())
    expect(lab.dialog).to_contain_text("2 gigs")
    assert lab.dialog.locator("pre").first.evaluate("text => text.scrollWidth <= text.clientWidth")
    expect(lab.badge).to_have_text("No sandbox yet")
    lab.answer("Ok")


def test_a_refused_upload_is_named_and_denying_it_leaves_downloads_alone(lab):
    lab.open(allow_net=["@pip"])
    expect(lab.run(f"{FETCH}\nprint(fetch('https://index.test/', data=b'1'))")).to_contain_text("failed")
    expect(lab.toast("was blocked from uploading or logging in to index.test")).to_be_visible()
    waiting = lab.section("Blocked and requested")
    expect(waiting).to_contain_text("Downloads already work.")
    lab.press("Deny index.test")
    expect(waiting).to_contain_text("Nothing waits")
    expect(lab.run("print(fetch('https://index.test/'))")).to_have_text("hello")


def test_a_key_is_bound_revealed_and_hidden_again(lab):
    values = {"SHOP_TOKEN": "shop-3f9a1c77e2b04d58", "OPENAI_API_KEY": "sk-proj-81c2e6f0a9d34b7785aa"}
    path = lab.write_notebook()
    (lab.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    lab.open(path)
    lab.run(f"{FETCH}\nfrom dotenv import dotenv_values")
    keys = lab.section("Keys")
    shop = keys.get_by_role("listitem").filter(has_text="SHOP_TOKEN")
    expect(shop).to_contain_text("the real key is sent nowhere")

    def arrives(name, host):
        lab.secure.seen.clear()
        lab.run(f"fetch('https://{host}/', {{'Authorization': dotenv_values('.env')['{name}']}})")
        return lab.secure.header("authorization") == [values[name]]

    def is_readable():
        return values["SHOP_TOKEN"] in lab.api.run("cat .env", lab.sandbox["id"])

    lab.press("Allow api.openai.com:443 for this folder")
    expect(keys).not_to_contain_text("Not allowed yet")
    assert arrives("OPENAI_API_KEY", "api.openai.com")

    lab.press("Bind SHOP_TOKEN to hosts")
    lab.enter("Hosts for SHOP_TOKEN", "https://api.test/path")
    expect(shop.get_by_role("alert")).to_be_visible()
    lab.enter("Hosts for SHOP_TOKEN", "api.test")
    expect(shop).to_contain_text("Put into requests to api.test")
    assert arrives("SHOP_TOKEN", "api.test") and not is_readable()
    lab.press("Unbind SHOP_TOKEN")
    expect(shop).to_contain_text("the real key is sent nowhere")
    assert not arrives("SHOP_TOKEN", "api.test")

    lab.press("Reveal SHOP_TOKEN")
    expect(lab.dialog).to_contain_text(f"Reveal SHOP_TOKEN to “{path}”?")
    assert not is_readable()
    lab.answer("Reveal")
    expect(shop).to_contain_text("The code can read it.")
    expect(keys.get_by_role("status")).to_contain_text("load_dotenv(override=True)")
    assert is_readable()
    lab.press("Hide SHOP_TOKEN again")
    expect(shop).to_contain_text("the real key is sent nowhere")
    assert not is_readable()
    assert not any(value in lab.page.content() for value in values.values())


def restart_kernel(lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


def test_each_restart_on_the_last_good_settings_has_one_notification(lab):
    lab.open(path := lab.write_notebook())
    lab.command("application:toggle-right-area")
    lab.run("!echo -n kept > ~/mark")
    toast = lab.toast(f"“{path}” restarted on its last good settings.")
    for wrong in ("2 gigs", "3 gigs"):
        lab.internet.configure(memory=wrong)
        restart_kernel(lab)
        expect(toast).to_have_count(1)
        expect(toast).to_contain_text(wrong)
        toast.get_by_role("button", name="Details").click()
        expect(lab.dialog).to_contain_text(f"{lab.world.settings}, profiles.default.memory is wrong: '{wrong}'")
        lab.answer("Close")
        expect(lab.run("!cat ~/mark")).to_contain_text("kept")
        expect(toast).to_have_count(0)

    lab.command("sandbox:show-panel")
    expect(lab.panel.get_by_role("alert")).to_contain_text("3 gigs")
    lab.internet.configure()
    restart_kernel(lab)
    expect(lab.panel.get_by_role("alert")).to_have_count(0)
    expect(toast).to_have_count(0)


def test_a_restart_that_starts_no_sandbox_has_a_dialog_and_can_be_tried_again(lab):
    def failures(**options):
        return lab.api.server.request("GET", "sandbox/panel/failures", **options)

    lab.open(path := lab.write_notebook())
    lab.command("application:toggle-right-area")
    lab.run("!echo -n kept > ~/mark")
    lab.internet.configure('mounts = [{ source = "~/missing" }]')
    restart_kernel(lab)
    expect(lab.dialog).to_contain_text(f"The sandbox of “{path}” could not start")
    expect(lab.dialog).to_contain_text("missing cannot be mounted")
    expect(lab.badge).to_have_text("Sandbox failed")
    first = failures().json()
    assert list(first) == [lab.sandbox["kernel_id"]] and failures().json() == first
    denied = {**lab.api.login, "Deny": "read sandbox"}
    assert [failures(headers=headers).status_code for headers in ({}, denied)] == [403, 403]

    # The reason arrives even if no gateway answers.
    lab.page.route(re.compile(r"api/sandbox/sandboxes\?"), lambda route: route.abort())
    with lab.page.expect_response(re.compile("/restart")) as reply:
        lab.answer("Try Again")
    assert reply.value.ok, reply.value.text()
    expect(lab.dialog).to_contain_text("missing cannot be mounted")
    lab.page.unroute_all()
    assert failures().json() != first
    lab.answer("Close")
    lab.badge.click()
    expect(lab.panel.get_by_role("group", name="Failed start")).to_contain_text("missing cannot be mounted")

    (lab.world.home / "missing").mkdir()
    lab.press("Start the sandbox again")
    expect(lab.badge).to_have_text("Sandboxeddefault")
    expect(lab.run("!cat ~/mark")).to_contain_text("kept")
    expect(lab.dialog).to_have_count(0)
    assert failures().json() == {}


def test_a_crash_after_which_no_sandbox_starts_has_the_dialog_too(lab):
    lab.open(path := lab.write_notebook())
    lab.internet.configure('mounts = [{ source = "~/absent" }]')
    editor = lab.page.locator(".jp-Notebook:visible .cm-content")
    editor.fill("import os; os._exit(1)")
    editor.press("Shift+Enter")
    expect(lab.dialog).to_contain_text("Kernel Restarting")
    lab.answer("Ok")
    expect(lab.dialog).to_contain_text(f"The sandbox of “{path}” could not start")
    lab.internet.configure()
    lab.answer("Try Again")
    expect(lab.badge).to_have_text("Sandboxeddefault")


def test_the_head_says_when_a_sandbox_ends_and_why_its_box_stopped(lab):
    lab.internet.configure()
    with Sandbox.create("script", lifetime="idle") as box:
        lab.command("sandbox:show-panel")
        lab.press("Show script")
        expect(lab.panel).to_contain_text("unless it is used")
        (gateway,) = lab.world.gateways()
        for agent in [process for process in gateway.children(recursive=True) if "-S" in process.cmdline()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()
        message = eventually(lambda: box.status().message)
        expect(lab.panel.get_by_role("alert").first).to_have_text(message.replace("`", ""))
