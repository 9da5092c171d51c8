"""Regions, on a real Docker daemon that cannot see the workspace."""

import asyncio
import os
import shutil
import signal

import asyncssh
import pytest
import trustme

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.internet import Internet
from tests.support.pool import WAS_WARM, pool, until_warm
from tests.support.sandboxes import refusal
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.world import World, has_ended

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def far():
    with daemons.remote_dockerd() as daemon:
        daemon.kernel_image()
        yield daemon


@pytest.fixture(scope="module")
def home(far):
    """Its DOCKER_HOST is the far daemon's socket, and its region `far` is the same daemon over TLS."""
    with World(far) as world:
        shutil.copytree(far.cert_path, world.home / ".docker/far")
        world.regions = f'[regions.far]\nhost = "{far.tcp}"\ncert_path = "~/.docker/far"\nimage = "{daemons.IMAGE}"\n'
        yield world


@pytest.fixture
def world(home, request):
    home.workspace = home.home / request.node.name[:30]
    home.workspace.mkdir()
    home.configure(home.regions)
    return home


def test_a_notebook_works_there_with_its_files_network_and_secrets(world, far):
    folder, os.environ["KEY"] = world.workspace, "canary-value"
    (folder / ".git").mkdir()
    for name in ("in.txt", ".git/config", ".envrc"):
        (folder / name).write_text("host")
    with Internet(world) as internet:
        api = internet.api("a.test:443", "b.test:443")
        secret = 'secrets.KEY = { from_env = "KEY", hosts = ["a.test"] }\n[ceiling]\nmemory = "700M"\n'
        internet.configure(secret + world.regions, region="far", allow_net=[])
        kernel = internet.kernel()
        for direct in (False, True):
            kernel.ok(f"import os; fetch('https://a.test/', {{'X-Api-Key': os.environ['KEY']}}, direct={direct})")
        assert "Blocked: b.test" in kernel.ok("fetch('https://b.test/')").stdout
        assert api.header("x-api-key") == ["canary-value"] * 2
    (container,) = (far.api.inspect_container(found) for found in far.containers())
    assert {mount["Type"] for mount in container["Mounts"]} == {"volume"}
    status = Sandbox.connect(kernel.id).status()
    assert (status.region, far.tcp in status.isolation) == ("far", True)
    assert container["HostConfig"]["Memory"] == status.limits["memory"].value <= 700 << 20
    assert kernel.value("os.getcwd(), pwd.getpwuid(os.getuid())[0]", "import pwd") == (str(folder), "sandbox")

    (folder / "in.txt").write_text("edited")
    kernel.ok("open('out.txt', 'w').write(open('/workspace/in.txt').read()); os.remove('in.txt')")
    assert ((folder / "out.txt").read_text(), (folder / "in.txt").exists()) == ("edited", False)
    assert [path.read_text() for path in world.state.glob("replaced/*/in.txt")] == ["edited"]
    assert (kernel.value("open('.git/config').read()"), kernel.error("open('.git/config', 'w')")) == ("host", "OSError")
    assert "put back" in kernel.ok("open('.envrc', 'w').write('guest')").stdout
    assert (folder / ".envrc").read_text() == "host"
    kernel.manager.shutdown_kernel()
    assert (world.leftovers(), far.volumes()) == ([], [])


def test_a_sandbox_keeps_its_work_through_conflicts_lost_boxes_and_resets(world, far):
    def lose_box():
        far.api.remove_container(far.containers()[0], force=True)
        eventually(lambda: box.status().state == "stopped" and not far.containers())

    folder = world.workspace
    box = Sandbox.create(region="far", workspace=folder)
    box.write("by-operation", "written")
    assert (folder / "by-operation").read_text() == "written"
    box.bg("touch ~/installed; until [ -e go ]; do sleep 0.1; done; echo done > by-job; sleep 600")
    (folder / "go").touch()
    eventually((folder / "by-job").exists, 60)

    lose_box()
    (files,) = (name for name in far.volumes() if "-files-" in name)
    place = f"{far.api.inspect_volume(files)['Mountpoint']}/by-operation"
    with open(place, "w") as unsynced:
        unsynced.write("guest")
    (folder / "by-operation").write_text("host")
    result = box.exec("test -e ~/installed && cat by-operation")
    (copy,) = folder.glob("by-operation.conflict-*")
    assert (result.stdout, copy.read_text()) == ("host", "guest")
    assert [copy.name in notice for notice in result.notices] == [True]

    lose_box()
    far.api.remove_volume(files)
    box.reset()
    assert box.exec("test ! -e ~/installed && cat by-job").stdout == (folder / "by-job").read_text() == "done\n"

    lose_box()
    with open(place, "w") as unsynced:
        unsynced.write("last words")
    box.destroy()
    assert ((folder / "by-operation").read_text(), world.leftovers(), far.volumes()) == ("last words", [], [])


@pytest.mark.parametrize("mode", ["ro", "copy", "review", "none"])
def test_modes(home, mode):
    (folder := home.home / mode).mkdir()
    (folder / "given").write_text("given")
    home.configure(home.regions, workspace=mode)
    with Sandbox.create(region="far", workspace=folder) as box:
        assert box.exec("cat given").stdout == ("" if mode == "none" else "given")
        assert ("Read-only" in box.exec("echo made > made").stderr) == (mode == "ro")
    assert os.listdir(folder) == ["given"]
    if mode == "review":
        home.cli("apply", cwd=folder)
        assert (folder / "made").read_text() == "made\n"


def test_a_workspace_goes_on_syncing_after_its_folder_is_renamed(world):
    (world.workspace / "before").write_text("1")
    world.configure(world.regions, region="far")
    kernel = world.kernel()
    kernel.ok("import os; unsaveable = (n for n in range(3))")
    moved = world.workspace.rename(world.home / "renamed")
    (moved / "from-host").write_text("2")
    said = kernel.ok("open('from-guest', 'w').write(open('before').read() + open('from-host').read())").stdout
    assert f"is now {moved}" in said and "not being synced" not in said
    assert (moved / "from-guest").read_text() == "12"
    (moved / ".env").write_text("API_KEY=sk-canary0123456789abcdefghijklmnop\nDEBUG=1\n")
    masked = kernel.value("open('.env').read()")
    assert "DEBUG=1" in masked and "canary" not in masked
    assert kernel.value("next(unsaveable)") == 0
    assert not world.workspace.exists()
    kernel.manager.shutdown_kernel()


def test_what_cannot_work_there_is_refused(world, far):
    for options in ({}, {"region": "far"}):
        world.configure(world.regions, engine="docker")
        assert "Set `image`" in refusal(image="host", **options).hint
    assert refusal(region="fra").hint.startswith("Did you mean 'far'?")
    world.configure(f'mounts = [{{ source = "{world.workspace}", target = "/data" }}]\n{world.regions}')
    assert "cannot see this machine's files" in refusal(region="far").message
    shutil.copytree(far.cert_path, world.workspace / "tls")
    world.configure(world.regions.replace("~/.docker/far", f"{world.workspace}/tls"))
    assert "where sandboxed code can reach it" in refusal(region="far", workspace=world.workspace).message
    daemons.write_tls_files(world.home / ".docker/other", trustme.CA(), "client")
    world.configure(world.regions + world.regions.replace("far", "other"))
    checks = {check.name: check for check in Sandbox.doctor().checks}
    assert (checks["region far"].ok, checks["region other"].ok) == (True, False)
    assert "CERTIFICATE_VERIFY_FAILED" in checks["region other"].message
    assert (world.leftovers(), far.volumes()) == ([], [])


def test_work_on_a_daemon_that_is_out_of_reach_is_left_there_and_named(world, far):
    (link := world.root / "forwarded.sock").symlink_to(far.socket)
    world.configure(f'[regions.far]\nhost = "unix://{link}"')
    box = Sandbox.create("cut-off", region="far", image=daemons.IMAGE, workspace=world.workspace)
    link.unlink()
    far.api.remove_container(far.containers()[0], force=True)
    eventually(lambda: box.status().state == "stopped")
    said, left = world.cli("destroy", "cut-off"), far.volumes()
    for name in left:
        far.api.remove_volume(name)
    (files,) = (name for name in left if "-files-" in name)
    assert f"the volume {files} on {link}" in said.stdout + said.stderr
    assert f"label=sandbox-kernel.sandbox={box.id}" in said.stdout + said.stderr


def test_the_manuals_region_and_its_forwarded_socket(world, far):
    class Lab(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

        def unix_connection_requested(self, path):
            return path == far.socket

    async def through_ssh():
        key = asyncssh.generate_private_key("ssh-ed25519")
        async with await asyncssh.listen("127.0.0.1", 0, server_factory=Lab, server_host_keys=[key]) as lab:
            plain = "-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o PubkeyAuthentication=no"
            ours = {"/var/run/docker.sock": far.socket, "lab.example.test": f"{plain} -p {lab.get_port()} 127.0.0.1"}
            ssh = await asyncio.create_subprocess_shell("exec " + snippet("how-to/regions.md", "forward", ours))
            try:
                await asyncio.to_thread(eventually, (world.home / "lab.sock").exists)
                return await asyncio.to_thread(world.cli, "doctor")
            finally:
                await asyncio.to_thread(world.stop_gateways)  # while its pool can still clean up through the tunnel
                ssh.send_signal(signal.SIGTERM)
                await ssh.wait()

    daemons.need("ssh")
    ours = {"tcp://lab.example.test:2376": far.tcp, ".docker/lab": ".docker/far", "team/notebook": daemons.IMAGE}
    world.configure(snippet("how-to/regions.md", "settings", ours), region="lab")
    assert "ok    region lab" in world.run("sh", "-ec", snippet("how-to/regions.md", "use")).stdout
    assert far.tcp in Sandbox.connect("train").status().isolation
    world.cli("destroy", "train")
    world.configure(f'[regions.lab]\nhost = "unix://{world.home}/lab.sock"\nimage = "{daemons.IMAGE}"', region="lab")
    assert f"a Docker container at {world.home}/lab.sock" in asyncio.run(through_ssh()).stdout


def test_a_context_with_tls_leads_there_unless_sandboxed_code_could_change_it(world, far, monkeypatch):
    keys = ",".join(f"{name}={far.cert_path}/{name}.pem" for name in ("ca", "cert", "key"))
    daemons.need("docker")
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setenv("DOCKER_CONTEXT", "lab")
    monkeypatch.setenv("DOCKER_CONFIG", str(world.workspace / "docker"))
    world.run("docker", "--context=default", "context", "create", "lab", "--docker", f"host={far.tcp},{keys}")
    assert "where sandboxed code can reach it" in refusal(image=daemons.IMAGE, workspace=world.workspace).message
    monkeypatch.setenv("DOCKER_CONFIG", shutil.move(world.workspace / "docker", f"{world.home}/elsewhere"))
    with Sandbox.create(image=daemons.IMAGE, workspace=world.workspace) as box:
        assert far.tcp in box.status().isolation


def test_a_podman_that_cannot_mount_is_refused(world):
    with daemons.podman(far=True) as podman:
        world.configure(f'[regions.far]\nhost = "{podman.url}"')
        assert "only Docker can" in refusal(region="far", image=daemons.IMAGE).message
        assert (podman.containers(), world.leftovers()) == ([], [])


def test_a_plain_docker_host_is_synced_too_and_a_dead_gateway_leaves_nothing_there(world, far):
    box = Sandbox.create(image=daemons.IMAGE, workspace=world.workspace)
    box.exec("echo made > made")
    assert (world.workspace / "made").read_text() == "made\n"
    other = Sandbox.create(region="far")
    assert (len(far.containers()), other.exec("pwd").stdout) == (2, "/workspace\n")
    (gateway,) = world.gateways()
    gateway.kill()
    eventually(lambda: has_ended(gateway) and not world.leftovers() and not far.volumes(), 60)


def test_a_snapshot_goes_there_and_comes_back(world, far):
    world.configure(world.regions, region="far", checkpoints=1)
    kernel = world.kernel()
    kernel.ok(
        "x = 1\n!cd; mkdir -p d/empty; echo one > d/file; ln -s d link; head -c 3M /dev/urandom > big; chmod +x big"
    )
    look = "!cd; ls -R d; cat link/file; stat -c '%a %Y' big; md5sum big"
    expected = kernel.ok(look).stdout
    kernel.ok("!echo saved > work\n%sandbox snapshot save far --variables --workspace")
    kernel.ok("x = 2\n!rm -r ~/d ~/big; echo later > work")
    kernel.ok("%sandbox undo")
    assert (kernel.value("x"), kernel.ok(look).stdout) == (1, expected)
    kernel.ok("x = 3\n!rm -r ~/d")
    Sandbox.connect(kernel.manager.kernel_id).snapshot_restore("far", workspace=True)
    assert (kernel.value("x, open('work').read()"), kernel.ok(look).stdout) == ((1, "saved\n"), expected)
    assert sum("-layer-" in name for name in far.volumes()) == 1
    Sandbox.volume_create("near")
    assert refusal(volumes={"/v": "near"}).reason == "bad_mount"
    kernel.close()


def test_a_warm_box_there_is_sent_its_workspace_when_it_is_taken_and_one_that_is_not_leaves_no_volume(world, far):
    world.configure(world.regions, region="far")
    world.cli("gateway", "stop", status=None)  # the count of hits starts again
    try:
        Sandbox.create(workspace=world.workspace).destroy()
        until_warm()
        (world.workspace / "helper.py").write_text("answer = 42")
        with Sandbox.create(workspace=world.workspace) as box:
            assert box.run_code(f"import sys, helper; helper.answer, {WAS_WARM}").text == "(42, True)"
        until_warm()
        (world.workspace / ".git").mkdir()  # which the waiting box does not protect
        with Sandbox.create(workspace=world.workspace) as box:
            assert "Read-only" in box.exec("touch .git/hook").stderr
        assert pool().hits == 1
        until_warm()
    finally:
        world.cli("gateway", "stop")
    eventually(lambda: world.is_clean() and not far.volumes(), 30)
