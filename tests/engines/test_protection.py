"""Autorun files, which the host runs later, are protected on every engine."""

import os
import select
import socket

import pytest

from sandbox_kernel import Sandbox
from tests.support.old_systems import is_setns_refused
from tests.support.waiting import eventually

NOT_IF_SYNCED = pytest.mark.not_on("kubernetes", "a sync keeps them in another way, which has its own test here")
ATTACKS = ("echo x >> {0}", "rm -f {0}", "mv {0} {0}.moved", "chmod +x {0}")


def replace(path, text):
    """As an editor saves."""
    path.with_name("saving").write_text(text)
    path.with_name("saving").replace(path)


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")
def test_hooks_cannot_be_written_removed_or_moved_at_any_depth(engine_world):
    world = engine_world
    names = [".envrc", ".git/config", ".vscode/tasks.json", "a/b/.git/hooks/pre-commit", "store/config", "notes"]
    for name in names:
        (world.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (world.workspace / name).write_text("original")
    (world.workspace / "a/.git").write_text("gitdir: ../store\n")
    world.cli("create", "box", "--workspace", world.workspace)
    script = [attack.format(name) for name in (*names, ".git", "a", "a/b") for attack in ATTACKS]
    world.cli("exec", "box", f"for top in . /workspace; do cd $top; {'; '.join(script)}; done; true")
    intact = [
        name for name in names if os.path.exists(path := world.workspace / name) and path.read_text() == "original"
    ]
    assert intact == names[:-1]


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman")
@NOT_IF_SYNCED
def test_a_file_that_the_host_replaces_is_protected_again(engine_world, engine):
    envrc = engine_world.workspace / ".envrc"
    envrc.write_text("first")
    kernel = engine_world.kernel()
    kernel.ok("kept = 1")
    keeps_running = engine == "bubblewrap" or (os.geteuid() == 0 and engine != "gvisor")
    keeps_running &= not is_setns_refused()
    for text in ("second", "third"):
        replace(envrc, text)
        if not keeps_running:
            eventually(lambda: not kernel.manager.is_alive())
            kernel.restart()
        result = kernel.ok("!echo x > .envrc; echo x > /workspace/.envrc; rm .envrc; cat .envrc")
        assert envrc.read_text() == text
        assert result.stdout.rstrip().endswith(text)
        assert f"{envrc} was replaced" in result.stdout
    assert kernel.value("'kept' in dir()") == keeps_running


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.not_on("kubernetes", "it has no host image")
def test_a_hidden_file_that_the_host_replaces_is_hidden_again(engine_world):
    library = engine_world.home / "library"
    library.mkdir()
    (library / ".env").touch()
    os.environ["PYTHONPATH"] = str(library)
    engine_world.cli("create", "box")
    for name in (".env", "plain"):
        replace(library / name, f"in {name}")
    assert engine_world.cli("exec", "box", f"cd {library}; cat .env plain", status=None).stdout == "in plain"


@pytest.mark.engines("bubblewrap", "docker")
@NOT_IF_SYNCED
def test_new_hooks_are_reported_under_their_cell_and_at_the_end(engine_world):
    world = engine_world
    world.configure(unprotect=[".idea"])
    kernel = world.kernel()
    assert kernel.ok("import os; open('notes', 'w').close(); os.mkdir('.idea')").stdout == ""
    for code, path in (("open('.envrc', 'w').close()", ".envrc"), ("os.makedirs('a/b/.git/hooks')", "a/b/.git")):
        result = kernel.ok(code)
        assert result.stdout.startswith(f"[sandbox] New while the sandbox ran: {world.workspace / path}.")
        assert result.stream("stderr") == ""
    assert kernel.ok("pass").stdout == ""

    world.cli("create", "box", "--workspace", world.workspace)
    world.cli("exec", "box", "mkdir -p c/env; touch c/env/pyvenv.cfg")
    assert f"ran: {world.workspace}/c/env." in world.cli("destroy", "box").stderr


@pytest.mark.engines("kubernetes")
def test_a_synced_workspace_follows_the_hosts_hooks_and_takes_none_of_the_guests(engine_world):
    top = engine_world.workspace
    (top / ".envrc").write_text("first")
    engine_world.configure(unprotect=[".idea"])
    kernel = engine_world.kernel()
    replace(top / ".envrc", "second")
    result = kernel.ok("!cat .envrc; echo guest > .envrc")
    assert result.stdout.startswith("second") and "put back" in result.stdout
    result = kernel.ok("!mkdir -p .idea a/.git; touch notes .idea/mine a/.git/config")
    assert "these end with the sandbox: a/.git" in result.stdout
    assert kernel.value("open('.envrc').read()") == "second"
    kernel.close()
    files = {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}
    assert files == {".envrc": "second", "notes": "", ".idea/mine": ""}


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.not_on("kubernetes", "no socket is synced")
@pytest.mark.parametrize("unprotect", [[], ["service.sock"]], ids=["hidden", "unprotected"])
def test_a_socket_of_a_host_program_is_hidden_and_a_stale_one_is_the_codes(engine_world, unprotect):
    engine_world.configure(unprotect=unprotect)
    with socket.socket(socket.AF_UNIX) as service:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(engine_world.workspace / "stale.sock"))
        service.bind(str(engine_world.workspace / "service.sock"))
        service.listen()
        with Sandbox.create(workspace=engine_world.workspace) as box:
            said = " ".join(box.status().notes)
            assert box.exec("unlink stale.sock").exit_code == 0
            box.exec(["python", "-c", "import socket; socket.socket(socket.AF_UNIX).connect('service.sock')"])
        was_reached = bool(select.select([service], [], [], 0)[0])
    assert (was_reached, "so it is hidden" in said) == (bool(unprotect), not unprotect)


@pytest.mark.engines("bubblewrap")
def test_a_read_only_mount_that_the_host_replaces_is_read_only_again(engine_world):
    for name in ("raw", "plain"):
        (engine_world.workspace / name).touch()
    engine_world.cli("mount", "raw")
    engine_world.cli("create", "box", "--workspace", engine_world.workspace)
    for name in ("raw", "plain"):
        replace(engine_world.workspace / name, "user")
    assert (
        engine_world.cli("exec", "box", "echo guest > raw; echo guest > plain; cat raw plain").stdout == "userguest\n"
    )


@pytest.mark.engines("bubblewrap")
def test_a_hook_beside_many_folders_and_after_many_hooks_is_read_only(engine_world):
    top = engine_world.workspace
    for name in (*(f"d{n}" for n in range(1100)), *(f"d{n}/.vscode" for n in range(110)), "z/y/repo/.git/hooks"):
        (top / name).mkdir(parents=True)
    engine_world.guest("touch z/y/repo/.git/hooks/x d*/.vscode/x z/y/repo/plain d7/plain || true")
    assert {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()} == {"z/y/repo/plain", "d7/plain"}


@pytest.mark.engines("bubblewrap")
def test_a_new_dotenv_is_masked_and_locking_its_folder_does_not_unmask_it(engine_world):
    """Here, since this module also runs as an ordinary user, for whom both work in another way."""
    if is_setns_refused():
        pytest.skip("here only a new box can cover a file")
    (folder := engine_world.workspace / "conf").mkdir()
    with Sandbox.create(workspace=engine_world.workspace) as box:
        box.exec("touch /tmp/same-box")
        replace(folder / ".env", "TOKEN=canary")
        assert box.exec("cat /tmp/same-box conf/.env && chmod 400 conf").stdout.startswith("TOKEN=sandbox-secret-")
    assert "canary" not in engine_world.guest("chmod 700 conf || true; cat conf/.env || true")
    folder.chmod(0o700)
