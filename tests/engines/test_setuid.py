"""No engine lets a guest leave a setuid or setgid file."""

import stat

from tests.support.waiting import eventually

SPECIAL = stat.S_ISUID | stat.S_ISGID


def marked_files(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & SPECIAL)


def test_no_setuid_file_is_left(engine_world, engine):
    workspace = engine_world.workspace
    (workspace / "users").touch()
    (workspace / "users").chmod(0o2755)
    kernel = engine_world.kernel()
    kernel.ok("import os, stat; file = os.open('plain', os.O_CREAT | os.O_WRONLY, 0o644); os.chmod('plain', 0o755)")
    for code in (
        "os.chmod('plain', 0o4755)",
        "os.fchmod(file, 0o4755)",
        "os.chmod('plain', 0o4755, dir_fd=os.open('.', 0))",
        "os.open('new', os.O_CREAT, 0o4755)",
        "os.open('new', os.O_CREAT, 0o2755)",
        "os.open('.', os.O_TMPFILE | os.O_WRONLY, 0o4755)",
        "os.mknod('new', stat.S_IFREG | 0o4755)",
    ):
        assert kernel.error(code) == "PermissionError", code
    assert "not permitted" in kernel.ok("!chmod u+s plain").stdout
    kernel.ok("os.mkdir('team'); os.chmod('team', 0o2775); open('team/tool', 'w').close()")
    kernel.ok("os.chmod('team/tool', 0o2755)")
    eventually((workspace / "team/tool").exists)
    kernel.manager.shutdown_kernel()
    assert marked_files(workspace) == ["users"]
    assert stat.S_IMODE((workspace / "plain").stat().st_mode) == 0o755
    if engine in ("bubblewrap", "docker", "docker-image", "podman"):  # the others do not carry it to the host
        assert (workspace / "team").stat().st_mode & stat.S_ISGID


def test_setgid_is_cleared_while_the_sandbox_runs_and_that_is_said(world):
    world.cli("create", "box", "--workspace", world.workspace)
    world.cli("exec", "box", "touch tool; chmod 2755 tool")
    eventually(lambda: world.cli("stats", "box") and not marked_files(world.workspace), 30)
    assert f"cleared on {world.workspace}/tool" in world.cli("status", "box").stdout.replace("\n", " ")
