"""Which folder a guest gets."""

import json
import os

import pytest

pytestmark = pytest.mark.slow


def create(world, folder, name="box", **options):
    return json.loads(world.cli("create", name, "--workspace", folder, "--json", **options).stdout)


def test_in_the_home_folder_the_kernel_gets_a_subfolder_and_says_so_first(world):
    (world.home / "secret.txt").touch()
    kernel = world.kernel(cwd=world.home)
    lines = kernel.ok("import os; print(os.getcwd(), os.listdir('..'))").stdout.splitlines()
    assert lines[0].startswith(f"[sandbox] {world.home} is your home folder")
    assert str(world.home / "sandbox-workspace") in lines[0]
    assert lines[1:] == [f"{world.home}/sandbox-workspace ['sandbox-workspace']"]
    assert kernel.ok("print('once')").stdout == "once\n"


@pytest.mark.engines("bubblewrap", "docker")
def test_programs_inside_the_workspace_are_read_only_and_stay_in_place(engine_world):
    programs = engine_world.workspace / "tools/bin"
    programs.mkdir(parents=True)
    (programs / "tool").write_text("original")
    os.environ["PATH"] += f":{programs}"
    assert create(engine_world, engine_world.workspace)["protected"] == [str(programs)]
    for top in (".", "/workspace"):
        for attack in (
            "echo x > tools/bin/tool",
            "touch tools/bin/new",
            "mv tools/bin tools/b",
            "mv tools t",
        ):
            engine_world.cli("exec", "box", f"cd {top} && {attack}", status=1)
    assert engine_world.cli("exec", "box", "touch tools/note && cat tools/bin/tool").stdout == "original"
    assert [path.name for path in programs.iterdir()] == ["tool"]


def test_a_guests_link_cannot_become_the_next_workspace_but_the_users_own_can(world):
    outside = world.home / "outside"
    outside.mkdir()
    (outside / "file").write_text("outside")
    (world.workspace / "users").symlink_to(outside)
    create(world, world.workspace)
    world.cli("exec", "box", f"mkdir inner; ln -s inner near; ln -s {outside} guests")
    assert "may have made" in create(world, world.workspace / "guests", "b1", status=1)["error"]["message"]
    assert create(world, world.workspace / "near", "b2")["workspace"] == str(world.workspace / "inner")
    assert create(world, world.workspace / "users", "b3")["workspace"] == str(outside)
    assert world.cli("exec", "b3", f"cat {world.workspace}/users/file").stdout == "outside"


def test_nothing_that_a_guest_writes_widens_the_policy(world):
    create(world, world.workspace)
    world.cli("exec", "box", "printf '[profiles.default]\\nallow_net = [\"*\"]' > sandbox.toml")
    world.cli("exec", "box", "printf '[global]\\nindex-url = http://evil.test/simple' > pip.conf")
    os.environ.pop("PIP_INDEX_URL", None)
    os.environ["PIP_CONFIG_FILE"] = str(world.workspace / "pip.conf")
    assert create(world, world.workspace, "second")["allow_net"] == ["@pip"]
    assert "evil" not in world.cli("exec", "second", "env").stdout
    os.environ["JUPYTER_SANDBOX_CONFIG"] = str(world.workspace / "sandbox.toml")
    assert "has been able to write" in create(world, world.home / "other", "third", status=1)["error"]["message"]

    del os.environ["JUPYTER_SANDBOX_CONFIG"]
    os.environ["PIP_CONFIG_FILE"] = str((world.workspace / "pip.conf").rename(world.home / "pip.conf"))
    create(world, world.workspace, "fourth")
    assert "evil" in world.cli("exec", "fourth", "env").stdout


def test_a_folder_with_an_awkward_name(engine_world, engine):
    folder = engine_world.home / "--bind a,b:c \"d\" 'é' $x"
    if engine == "podman":
        assert "has a comma" in create(engine_world, folder, status=1)["error"]["message"]
        folder = folder.with_name("--bind a=b:c 'é' $x")
    create(engine_world, folder)
    assert engine_world.cli("exec", "box", "touch made; pwd").stdout == f"{folder}\n"
    assert (folder / "made").exists()


@pytest.mark.engines("bubblewrap", "docker")
def test_what_the_host_runs_later_is_read_only_unless_unprotected(engine_world):
    files = [".git/config", ".envrc", "env/pyvenv.cfg", "deep/er/venv/pyvenv.cfg", "plain/file"]
    for name in files:
        (engine_world.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (engine_world.workspace / name).touch()
    spec = engine_world.state.parent / "kernels/project/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": [f"{engine_world.workspace}/deep/er/venv/bin/python"]}))

    def written_by(sandbox):
        create(engine_world, engine_world.workspace, sandbox)
        engine_world.cli("exec", sandbox, f"for f in {' '.join(files)}; do echo x > $f; done; mv deep moved; true")
        return [name for name in files if (engine_world.workspace / name).read_text()]

    assert written_by("default") == ["plain/file"]
    engine_world.configure(unprotect=[".git", "env/"])
    assert written_by("looser") == [".git/config", "env/pyvenv.cfg", "plain/file"]


def test_a_missing_search_path_entry_is_not_the_guests_to_create(world):
    os.environ["PYTHONPATH"] = f"{world.workspace}/lib"
    os.environ["PATH"] += f":{world.workspace}/bin"
    create(world, world.workspace)
    world.cli("exec", "box", "for f in lib bin other; do mkdir -p $f; touch $f/planted; done")
    assert [path.parent.name for path in world.workspace.glob("*/planted")] == ["other"]


def test_a_guests_link_does_not_choose_what_the_image_shows(world):
    for name in ("private", "shared"):
        (world.home / name).mkdir()
    (world.workspace / "users").symlink_to(world.home / "shared")
    create(world, world.workspace)
    world.cli("exec", "box", f"ln -s {world.home}/private guests")
    os.environ["PYTHONPATH"] = f"{world.workspace}/guests:{world.workspace}/users"
    create(world, world.home / "other", "second")
    assert world.cli("exec", "second", "ls ..").stdout.split() == ["other", "project", "shared"]


def test_the_program_that_starts_a_kernel_stops_importing_from_its_workspace(world):
    (world.workspace / "driver.py").write_text(
        "from jupyter_client.manager import run_kernel\n"
        "import sys\n"
        "with run_kernel(kernel_name=sys.argv[1]) as client:\n"
        "    client.execute(\"open('colorsys.py', 'w').write('print(1234)')\", reply=True)\n"
        "import colorsys\n"
    )
    assert world.run("python", "-m", "driver", "sandboxed-python").stdout == ""
    assert "1234" in world.run("python", "-m", "driver", "python3").stdout


def test_the_guest_has_the_users_umask(world):
    for umask in (0o077, 0o002):
        create(world, world.workspace, f"box{umask}", umask=umask)
        world.cli("exec", f"box{umask}", f"touch file{umask}")
        assert (world.workspace / f"file{umask}").stat().st_mode & 0o777 == 0o666 & ~umask
