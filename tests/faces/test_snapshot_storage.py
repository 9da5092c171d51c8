"""Who owns a snapshot, which sandboxes it fits, and how much may be stored."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.agents import Agent
from tests.support.faults import Faults
from tests.support.rest import serving
from tests.support.sandboxes import SITE, files_in, refusal, sh
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_the_magics_say_what_they_did(world):
    def said(words):
        result = box.run_code(f"%sandbox snapshot {words}")
        return result.stdout + result.stderr + "".join(output["text/plain"] for output in result.outputs)

    with Sandbox.create(workspace=world.workspace) as box:
        assert "No snapshots" in said("list")
        assert "Saved own" in said("save own")
        assert "Only you" in said("restore own --workspace")
        assert "Deleted" in said("delete own")


def test_restoring_the_workspace_saves_what_it_replaces_and_writes_no_hook(world):
    folder, outside = world.workspace, world.home / "outside"
    outside.mkdir()
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text("old")
    with Sandbox.create(workspace=folder) as box:
        sh(box, "mkdir d sub; echo -n 1 | tee same edited removed d/x swap > sub/.envrc; ln -s /etc/passwd link")
        box.snapshot_save("plain")
        assert box.snapshot_save("all", workspace=True).workspace
        sh(box, f"echo -n 2 | tee edited > added; rm -r removed d swap sub link; mkdir swap; ln -s {outside} d")
        (folder / ".git/config").write_text("new")
        assert "without its workspace" in refusal(box.snapshot_restore, "plain", workspace=True).message
        box.snapshot_restore("all")
        assert (folder / "edited").read_text() == "2"

        assert box.snapshot_restore("all", workspace=True).left == ["d", "d/x", "link", "sub/.envrc"]
        assert (os.readlink(folder / "d"), os.listdir(outside)) == (str(outside), [])
        sh(box, "echo -n 2 | tee edited > added; rm d")
        done = box.snapshot_restore("all", workspace=True)
        expected = dict.fromkeys(("same", "edited", "removed", "d/x", "swap"), "1") | dict.fromkeys(
            (".git", "d", "sub")
        )
        assert (files_in(folder), done.left) == (expected | {".git/config": "new"}, ["link", "sub/.envrc"])
        assert files_in(world.state / done.saved) == {"edited": "2", "added": "2"}
        assert (os.listdir(outside), sh(box, "cat edited")) == ([], "1")
    with Sandbox.create(snapshot="all") as box:
        assert sh(box, "ls -A") == "d\nedited\nlink\nremoved\nsame\nsub\nswap\n"


def test_a_restore_is_under_todays_policy_and_a_lock_holds(world, internet):
    api = internet.api("a.test:443", "b.test:443")
    os.environ["KEY"] = "canary-value"
    secret = 'secrets.KEY = { from_env = "KEY", hosts = ["b.test"] }'
    internet.configure(secret, allow_net=["a.test"])
    kernel = internet.kernel()
    kernel.ok(
        "import os; key = os.environ['KEY']; fetch('https://a.test/'); fetch('https://b.test/', {'X-Api-Key': key})"
    )
    kernel.ok("!env > ~/env\n%sandbox snapshot save open --variables --workspace")
    internet.configure(secret, allow_net=[], memory="800M")
    kernel.ok("%sandbox snapshot restore open")
    assert (
        "Blocked: a.test" in kernel.ok("fetch('https://a.test/'); fetch('https://b.test/', {'X-Api-Key': key})").stdout
    )
    assert (api.header("x-api-key")[1:], world.sandboxes()[0]["limits"]["memory"]["text"]) == (
        ["canary-value"] * 2,
        "800MiB",
    )
    stored = b"".join(path.read_bytes() for path in world.state.glob("snapshots/objects/*/*"))
    assert (kernel.value("key").encode() in stored, b"canary-value" in stored) == (True, False)

    kernel.ok("%sandbox net lock\n%sandbox snapshot save closed")
    kernel.ok("%sandbox snapshot restore open")
    assert "locked" in kernel.ok("fetch('https://b.test/')").stdout
    assert len(api.header("x-api-key")) == 3
    neighbour = internet.kernel()
    assert "after `net lock`" in neighbour.run("%sandbox snapshot restore closed").stream("stderr")
    neighbour.ok("%sandbox net lock\n%sandbox snapshot restore closed")


def test_a_changed_environment_works_unless_the_layer_needs_what_changed(world):
    venv = world.home / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    ours = next(path for path in sys.path if path.endswith("site-packages"))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")

    def have(**versions):
        for folder in packages.glob("*.dist-info"):
            shutil.rmtree(folder)
        for name, version in versions.items():
            (folder := packages / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def cli(*words, **options):
        return world.run(venv / "bin/python", "-c", "from sandbox_kernel.cli import main; main()", *words, **options)

    have(dep="1.0", other="1.0")
    cli("create", "box")
    cli(
        "exec",
        "box",
        f"cd {SITE}; mkdir a-1.dist-info; printf 'Name: a\nRequires-Dist: dep<2\n' > a-1.dist-info/METADATA",
    )
    cli("snapshot", "save", "box", "s")
    have(dep="1.5")
    cli("create", "fine", "--snapshot", "s")
    have(dep="2.0")
    for words in (("create", "broken", "--snapshot", "s"), ("snapshot", "restore", "box", "s")):
        assert "a needs dep<2, which is now 2.0" in cli(*words, status=1).stderr
    assert [(box["name"], box["state"]) for box in world.sandboxes()] == [("box", "running"), ("fine", "running")]


@pytest.mark.engines("docker")
def test_one_moves_between_engines_and_brings_its_image(engine_world):
    world, image = engine_world, engine_world.daemon.kernel_image()
    world.configure('[profiles.wrap]\nengine = "bubblewrap"')
    with Sandbox.create(workspace=world.workspace) as box:
        sh(box, "mkdir ~/d; touch ~/d/old ~/gone")
        box.snapshot_save("host")
    with Sandbox.create(image=image, workspace=world.workspace) as box:
        box.snapshot_save("named")
        assert refusal(box.snapshot_restore, "host").reason == "incompatible"
    with Sandbox.create(snapshot="named") as box:
        assert (box.status().image, sh(box, "echo $FROM_IMAGE")) == (image, "yes\n")
    assert "only the host image" in refusal(Sandbox.create, profile="wrap", snapshot="named").message

    world.configure(engine="bubblewrap", snapshot="host")
    kernel = world.kernel()
    assert "was saved on the image" in kernel.run("%sandbox snapshot restore named").stream("stderr")
    kernel.ok("!rm -r ~/d ~/gone; mkdir ~/d; touch ~/d/new")
    assert kernel.ok("!grep -c ' /sandbox .* overlay ' /proc/self/mountinfo").stdout.strip() == "1"
    world.configure(snapshot="host")
    kernel.restart()
    assert (world.sandboxes()[0]["engine"], kernel.ok("!cd; echo * d/*").stdout.split()) == (
        "docker",
        ["d", "project", "d/new"],
    )


def test_a_bubblewrap_that_makes_no_overlay_gets_a_copy(world):
    (folder := world.root / "bin").mkdir()
    world.root.chmod(0o755)
    real = shutil.which("bwrap")
    (folder / "bwrap").write_text(f'#!/bin/sh\n[ "$1" != --help ] && exec {real} "$@"\n{real} --help | grep -v overlay')
    (folder / "bwrap").chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    with Sandbox.create() as box:
        sh(box, "echo saved > ~/mark")
        box.snapshot_save("s")
        box.snapshot_restore("s")
        assert sh(box, "cat ~/mark; ! grep ' /sandbox .* overlay ' /proc/self/mountinfo") == "saved\n"


@pytest.mark.engines("bubblewrap", "docker")
def test_a_folders_packages_are_kept_with_two_notebooks_and_a_killed_gateway(engine_world):
    world = engine_world
    world.configure(keep=True)

    def open_one(folder=world.workspace):
        return Sandbox.create(workspace=folder)

    def installed(box):
        return sh(box, f"cd {SITE}; echo *.py").split()

    one, two = open_one(), open_one()
    sh(one, f"touch {SITE}/one.py"), sh(two, f"touch {SITE}/two.py")
    one.reset()
    assert (installed(one), "stay as they are" in one.status().notes[-1]) == (["*.py"], True)
    world.gateways()[0].kill()
    eventually(lambda: not world.leftovers(), 60)
    with open_one() as box, open_one(world.home / "other") as other:
        assert (installed(box), installed(other)) == (["one.py", "two.py"], ["*.py"])
        box.reset()
        sh(box, f"touch {SITE}/three.py"), sh(other, f"touch {SITE}/other.py")
    (world.home / "other").rmdir()
    assert len(Sandbox.prune().volumes) == 1
    with open_one() as box:
        assert installed(box) == ["three.py"]
    assert [volume.kept_for for volume in Sandbox.volume_list()] == [str(world.workspace)]
    assert len(list(world.state.glob("volumes/*"))) == 1


def test_a_volume_that_is_written_past_its_capacity_stops_its_writer(world):
    Sandbox.volume_create("small", capacity="20M")
    with Sandbox.create(volumes={"/v": "small"}, memory="1G") as box:
        sh(box, "head -c 15M /dev/zero > /v/fits")
        flood = "for n in $(seq 200); do head -c 3M /dev/zero > /v/$n; sleep 0.1; done"
        assert "volume small" in refusal(box.exec, flood, timeout=100).message
        sh(box, "rm /v/[0-9]*")
        assert Sandbox.volume_list()[0].used < 20 << 20


def test_the_command_line_exports_and_imports(world):
    with Sandbox.create("box") as box:
        sh(box, "echo saved > ~/mark")
        world.cli("snapshot", "save", "box", "s")
    assert "Wrote" in world.cli("snapshot", "export", "s", "s.snapshot").stdout
    assert "overwrite" in world.cli("snapshot", "export", "s", "s.snapshot", status=1).stderr
    world.cli("snapshot", "delete", "s")
    (world.workspace / "cut").write_bytes((world.workspace / "s.snapshot").read_bytes()[:-1])
    for name, says in (
        ("cut", "checksum"),
        ("none", "No such file"),
        (".", "not a regular file"),
        ("/bin/sh", "not a snapshot"),
    ):
        assert says in world.cli("snapshot", "import", name, status=1).stderr
    world.cli("snapshot", "import", "s.snapshot", "--folder", ".")
    assert "already" in world.cli("snapshot", "import", "s.snapshot", "--folder", ".", status=1).stderr
    kernel = world.kernel()
    kernel.ok("%sandbox snapshot restore s")
    assert kernel.ok("!cat ~/mark").stdout.strip() == "saved"
    world.cli("volume", "create", "v", "--snapshot", "s")
    world.cli("create", "reader", "--volumes", "/v=v:ro")
    assert world.cli("exec", "reader", "cat /v/home/mark").stdout == "saved\n"
    assert "reader" in world.cli("volume", "list").stdout
    assert "Did you mean 'v'" in world.cli("create", "--volumes", "/v=vv", status=1).stderr
    for volumes, says in (("/etc=v", "its own"), ("v=/v", "path comes first"), ("/sandbox=v:ro", "must be writable")):
        assert says in world.cli("create", "--volumes", volumes, status=1).stderr


def test_rest():
    with serving() as api:
        api.run("echo saved > ~/mark")
        assert api("POST", "sandboxes/box/snapshots", {"name": "s"}).status_code == 201
        api.run("rm ~/mark")
        api.ok("POST", "sandboxes/box/snapshots/s/restore")
        assert (api.run("cat ~/mark"), api("DELETE", "snapshots/s").status_code) == ("saved\n", 409)
        assert api("POST", "snapshots/s/export", {"path": str(api.world.root / "out")}).status_code == 403
        api.ok("POST", "snapshots/s/export", {"path": "out"})
        api.ok("POST", "snapshots", {"path": "out", "name": "t"})
        assert [found["name"] for found in api.ok("GET", "snapshots")["snapshots"]] == ["s", "t"]
        api.ok("DELETE", "snapshots/t")
        assert api("DELETE", "snapshots/t").status_code == 404
        api.ok("POST", "sandboxes/box/clone", {"name": "twin"})
        assert api.run("cat ~/mark", "twin") == "saved\n"


def test_an_agent_boots_from_its_own_and_not_from_the_users(world):
    Sandbox.volume_create("v")
    with Agent.launch(world, "--toolset", "state") as agent, Sandbox.create("users") as users:
        theirs = users.snapshot_save("theirs")
        agent.sh("echo own > ~/mark")
        agent.ok("snapshot_save", name="own")
        assert [found["name"] for found in agent.ok("snapshot_list")["snapshots"]] == ["own"]
        assert agent.refused("create", snapshot=theirs.id)["reason"] == "no_snapshot"
        assert agent.refused("snapshot_delete", name=theirs.id)["reason"] == "no_snapshot"
        assert agent.refused("create", volumes={"/v": "v"})["reason"] == "forbidden"
        users.share()
        assert agent.refused("clone", sandbox="users")["reason"] == "forbidden"
        for made in (agent.ok("create", snapshot="own"), agent.ok("clone")):
            assert agent.sh("cat ~/mark", sandbox=made["id"]) == "own\n"


def test_a_disk_that_really_fills_in_the_middle_of_a_file(world):
    daemons.need("mount", root=True)
    (store := world.state / "snapshots").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4M", "none", store], check=True)
    try:
        with Sandbox.create() as box:
            box.snapshot_save("small")
            sh(box, "head -c 8M /dev/urandom > ~/large")
            assert refusal(box.snapshot_save, "large").reason == "no_space"
            assert ([found.name for found in Sandbox.snapshot_list()], shutil.disk_usage(store).used < 1 << 20) == (
                ["small"],
                True,
            )
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)


def test_root_saves_no_file_that_its_guest_cannot_read(world):
    daemons.need("bwrap", root=True)
    (theirs := world.workspace / "theirs").write_text("text")
    os.chown(theirs, 4242, 4242)
    with Sandbox.create(workspace=world.workspace) as box:
        box.snapshot_save("readable", workspace=True)
        theirs.chmod(0o600)
        assert (box.exec("cat theirs").exit_code, refusal(box.clone).reason) == (1, "permission_denied")


def test_a_guests_endless_save_gives_way_to_a_reset(world):
    world.configure(disk="900GiB")
    with Sandbox.create() as box, ThreadPoolExecutor() as threads:
        sh(box, "truncate -s 800G ~/holes")
        saving = threads.submit(box.run_code, "%sandbox snapshot save endless", timeout=None)
        eventually(lambda: list(world.state.glob("snapshots/drafts/*/*")), 60)
        box.reset()
        wait([saving])
        assert (Sandbox.snapshot_list(), sh(box, "echo ~/h*")) == ([], "/sandbox/home/h*\n")


def test_a_write_through_a_mapping_is_in_the_next_snapshot(world):
    with Sandbox.create() as box:
        box.run_code("import mmap, time; file = open('/sandbox/home/m', 'w+b', 0); file.write(b'0')")
        box.run_code("mapped = mmap.mmap(file.fileno(), 1); mapped[:] = b'1'; time.sleep(0.1)")
        box.snapshot_save("one")
        box.run_code("mapped[:] = b'2'")
        box.snapshot_save("two")
        box.snapshot_restore("two")
        assert sh(box, "cat ~/m") == "2"


def test_a_gateway_killed_once_the_volume_has_switched_leaves_the_restore_whole(world):
    faults = Faults(world)
    world.configure(keep=True)
    box = Sandbox.create(workspace=world.workspace)
    sh(box, "echo saved | tee work > ~/mark")
    box.snapshot_save("s", workspace=True)
    sh(box, "echo later | tee work > ~/mark")
    faults.on_removing_from("journals")
    assert (refusal(box.snapshot_restore, "s", workspace=True).reason, faults.has_struck()) == ("gateway_lost", True)
    eventually(lambda: not world.leftovers() and not list(world.state.glob("journals/*")), 60)
    with Sandbox.create(workspace=world.workspace) as box:
        assert sh(box, "cat work ~/mark") == "saved\nsaved\n"


def test_a_command_that_fills_a_volume_is_told_and_the_notice_goes_once_there_is_room(world):
    Sandbox.volume_create("small", capacity="2M")
    with Sandbox.create(volumes={"/v": "small"}) as box:

        def is_said():
            return any("is full" in note for note in box.status().notes)

        assert box.exec("head -c 1M /dev/zero > /v/fits").notices == []
        filling = box.exec("head -c 5M /dev/zero > /v/large")
        eventually(is_said)
        notices = filling.notices + box.exec("rm /v/large").notices
        assert ["The volume small is full" in notice for notice in notices] == [True]
        eventually(lambda: not is_said())
