"""Review mode, from the command line and REST."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def world(world):
    world.configure(workspace="review")
    for name in ("kept", "edited", "removed", "folder/inner"):
        (world.workspace / name).parent.mkdir(exist_ok=True)
        (world.workspace / name).write_text(f"{name}\n")
    return world


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def pending(world, *where):
    return {change["path"]: change["kind"] for change in world.json("diff", *where)["changes"]}


def test_apply_by_file_and_then_all_after_the_sandbox_has_gone(world):
    world.guest("echo new > edited; rm removed; rm -r folder; echo f > folder; mkdir d; echo d > d/x; touch kept")
    expected = {
        "d/x": "added",
        "edited": "modified",
        "folder": "added",
        "folder/inner": "deleted",
        "removed": "deleted",
    }
    assert pending(world) == pending(world, "visitor") == pending(world, world.workspace) == expected
    assert pending(world, "./d") == {"d/x": "added"}
    assert pending(world, "removed") == {"removed": "deleted"}
    assert len(world.json("diff", cwd=world.workspace / "folder")["changes"]) == len(expected)
    assert "No change to 'typo'" in world.cli("apply", ".", "d", "typo", status=1).stderr
    assert [change["path"] for change in world.json("apply", "visitor", "d")["done"]] == ["d/x"]
    assert files(world.workspace)["edited"] == "edited\n"
    saved = world.json("apply")["saved"]
    assert files(world.workspace) == {"kept": "kept\n", "edited": "new\n", "folder": "f\n", "d/x": "d\n"}
    assert files(saved) == {"edited": "edited\n", "removed": "removed\n", "folder/inner": "folder/inner\n"}
    assert pending(world) == {}
    world.guest("true")
    assert list(world.state.glob("reviews/*/files")) == []


def test_conflicts_are_left_until_forced(world):
    world.guest("for f in edited kept both; do echo guest > $f; done; rm removed")
    for name in ("edited", "removed", "both"):
        (world.workspace / name).write_text("user\n")
    (world.workspace / "kept").touch()
    outcome = world.json("apply", status=1)
    assert [[change["path"] for change in outcome[key]] for key in ("done", "left")] == [
        ["kept"],
        ["both", "edited", "removed"],
    ]
    assert files(world.workspace)["edited"] == "user\n"
    assert files(world.json("apply", "--force", ".", "edited")["saved"]) == {"edited": "user\n"}
    assert files(world.json("discard")["saved"]) == {"both": "guest\n"}
    assert world.guest("cat edited both removed") == "guest\nuser\nuser\n"


def test_only_plain_files_are_applied_and_never_through_a_link(world):
    outside = world.home / "outside"
    outside.mkdir()
    (outside / "inner").write_text("CANARY")
    world.guest(
        f"ln -s {outside}/inner link; mkfifo pipe; mkdir -p a/.git/hooks late; touch a/.git/hooks/x .ENVRC late/inner; "
        f"rm -r folder; ln -s {outside} folder; echo x > run; chmod 777 run; printf '\\033[2K\\r' > $'odd\\n\\xff'"
    )
    (world.workspace / "late").symlink_to(outside)
    shown = world.cli("diff").stdout
    assert ("CANARY" in shown, "\x1b" in shown, "run becomes executable" in shown) == (False, False, True)
    outcome = world.json("apply", "--force", status=1)
    assert {change["path"] for change in outcome["done"]} == {"folder/inner", "run", "odd\\n\\udcff"}
    assert files(outside) == {"inner": "CANARY"}
    assert (world.workspace / "run").stat().st_mode & 0o7777 == 0o755
    assert not {"link", "pipe", "a", ".ENVRC"} & set(os.listdir(world.workspace))
    world.cli("discard")
    assert pending(world) == {}

    world.configure(unprotect=[".git"], workspace="review")
    world.guest("mkdir -p a/.git; touch a/.git/x")
    world.cli("apply")
    assert (world.workspace / "a/.git/x").exists()


def test_what_changed_after_it_was_shown_is_not_applied(world):
    world.cli("create", "box", "--workspace", world.workspace)
    world.cli("exec", "box", "echo good > edited")
    token = world.json("diff", "box")["token"]
    world.cli("exec", "box", "echo evil > edited")
    assert world.json("apply", "box", "--as-shown", token, status=1)["error"]["reason"] == "changed"
    assert files(world.workspace)["edited"] == "edited\n"
    assert "1 changes to" in world.cli("destroy", "box").stderr
    world.cli("apply", "box", "--as-shown", world.json("diff", "box")["token"])
    assert files(world.workspace)["edited"] == "evil\n"


def test_rest(world):
    server = world.server()
    kernel = server.start_kernel()
    kernel.run("!echo new > edited; touch added")
    route = f"api/sandbox/sandboxes/{kernel.id}"
    assert "+new" in server.request("GET", f"{route}/diff?path=edited").json()["patch"]
    assert server.request("POST", f"{route}/apply", {}, headers={}).status_code == 403
    assert server.request("POST", f"{route}/discard", {"paths": ["added"]}).ok
    assert [change["path"] for change in server.request("POST", f"{route}/apply", {}).json()["done"]] == ["edited"]
    assert server.request("GET", "api/sandbox/sandboxes/unknown/diff").status_code == 404


def test_a_folder_that_is_not_in_review(world):
    assert world.json("diff", status=1)["error"]["reason"] == "not_in_review"


def test_an_environment_is_held_whole_and_a_locked_folder_hides_nothing(world):
    world.guest("mkdir -p env/bin d/e; touch env/pyvenv.cfg env/bin/activate d/e/f; chmod 0 d/e d")
    assert [change["path"] for change in world.json("apply", status=1)["done"]] == ["d/e/f"]
    assert not (world.workspace / "env").exists()
    world.configure(workspace="rw")
    assert "2 changes to" in world.kernel().ok("pass").stdout
