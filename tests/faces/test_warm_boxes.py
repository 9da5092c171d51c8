"""Which warm boxes the pool keeps, when one is not used, and what one can do before it has a sandbox."""

import json
import os
import subprocess

import psutil
import pytest

from sandbox_kernel import Sandbox
from tests.support.pool import WAS_WARM, pool, until_warm, until_warm_kernels, warm_box_ids
from tests.support.waiting import eventually

slow = pytest.mark.slow
SHOWN = """
def shown():
    'The mounts that nothing lies over, with whether each can be written.'
    found = {}
    for fields in map(str.split, open("/proc/self/mountinfo")):
        found = {path: mode for path, mode in found.items() if not f"{path}/".startswith(f"{fields[4]}/")}
        found[fields[4]] = fields[5][:2]
    return found
"""


@pytest.fixture
def library(world):
    """A folder of the host's that Python imports from."""
    (folder := world.home / "library").mkdir()
    os.environ["PYTHONPATH"] = str(folder)
    return folder


def warm_up():
    Sandbox.create().destroy()
    until_warm()


def was_warm(box):
    return box.events(kind="created")[0].details["warm"]


def refuse_attaching(library):
    """As AppArmor does. The gateway imports from the same PYTHONPATH."""
    (library / "sitecustomize.py").write_text(
        "import sys\nif 'sandbox_kernel.gateway' in sys.orig_argv:\n"
        "    from sandbox_kernel.engines.linux import namespaces\n"
        "    namespaces._HELPER = 'raise SystemExit(1)'\n"
    )


def test_a_warm_box_serves_a_folder_it_has_never_seen_unless_that_shadows_its_imports(world, library):
    (library / "heavy.py").write_text("import os; origin, key = 'library', os.environ['KEY']")
    os.environ["MY_KEY"] = "the-real-value-of-the-key"
    secret = '[profiles.default.secrets.KEY]\nfrom_env = "MY_KEY"\nhosts = ["api.example.test"]'
    world.configure(secret, preload=["heavy", "absent"])
    warm_up()
    (real := world.home / "new folder").mkdir()
    (world.home / "alias").symlink_to(real)
    kernel = world.kernel(cwd=world.home / "alias")
    assert "names absent, which cannot be imported" in kernel.ok("open('made', 'w').close()").stdout
    assert (real / "made").exists()
    assert kernel.value("sys.modules['heavy'].key == os.environ['KEY'] != 'the-real-value-of-the-key'")
    assert kernel.value(f"os.getcwd(), os.listdir('{world.home}/alias')") == (str(real), ["made"])
    assert not kernel.value(f"os.path.exists('{world.workspace}')")

    until_warm()
    (world.workspace / "heavy.py").write_text("origin = 'workspace'")
    kernel = world.kernel()
    assert pool().hits == 2
    assert not kernel.value(f"{WAS_WARM} or 'heavy' in sys.modules")


@slow
def test_a_change_of_settings_variables_or_packages_drops_the_warm_box(world, library):
    def next_warm_box(earlier):
        return eventually(lambda: pool().warm == 1 and (now := warm_box_ids(world)).isdisjoint(earlier) and now, 60)

    (library / "heavy.py").write_text("version = 1")
    os.environ["MODE"] = "one"
    world.configure(preload=["heavy"], pass_env=["MODE"])
    warm_up()
    first = warm_box_ids(world)
    world.configure(preload=["heavy"], pass_env=["MODE"], memory="1GiB")
    next_warm_box(first)
    (library / "heavy.py").write_text("version = 22")
    with Sandbox.create() as box:
        assert was_warm(box)
        assert box.stats().memory_limit == 1 << 30
        assert box.run_code("import heavy; heavy.version").text == "22"
    until_warm()
    os.environ["MODE"] = "two"
    with Sandbox.create() as box:
        assert not was_warm(box)
        assert box.exec("echo $MODE").stdout == "two\n"
    world.set_pool("pool = 0")
    eventually(world.is_clean, 30)


@slow
def test_a_change_just_before_the_start_counts_too(world):
    (data := world.home / "data").mkdir()
    world.configure(processes=500)
    warm_up()
    world.configure(processes=400, mounts=[])
    with Sandbox.create(workspace=data) as box:
        assert box.stats().process_limit == 400
        assert box.exec("touch made").exit_code == 0
    assert (data / "made").exists()


@slow
@pytest.mark.parametrize("mode", ["rw", "ro", "review"])
def test_what_is_attached_is_what_a_cold_box_has_mounted(world, mode):
    """With a part of Python's path inside the workspace, which a warm box has mounted already."""
    subprocess.run(["git", "init", "-q", world.workspace / "deep/repository"], check=True)
    for folder in ("src", "data"):
        (world.workspace / folder).mkdir()
    (world.workspace / "src/own.py").write_text("answer = 42")
    os.environ["PYTHONPATH"] = str(world.workspace / "src")
    world.cli("volume", "create", "models")
    world.configure(
        'volumes = {"/models" = "models"}\nmounts = [{source = "~/project/data", mode = "ro"}]', workspace=mode
    )
    seen = []
    for is_warm in (False, True):
        with Sandbox.create(workspace=world.workspace) as box:
            assert was_warm(box) == is_warm
            places = ". src data deep deep/repository deep/repository/.git /models /workspace/src"
            writable = box.exec(f"for p in {places}; do touch $p/new && rm $p/new && echo $p; done").stdout
            result = box.run_code(f"{SHOWN}\nimport own, sys; print({WAS_WARM}); sorted(shown().items()), own.answer")
            assert result.stdout == f"{is_warm}\n"
            seen.append((writable, result.text))
        until_warm()
    assert seen[0] == seen[1]
    assert seen[1][0].split() == ([] if mode == "ro" else [".", "deep", "deep/repository"]) + ["/models"]


@slow
def test_a_restart_has_what_was_installed_or_set_since_its_warm_kernel_started(world):
    kernel = world.kernel()
    until_warm_kernels()
    with Sandbox.connect(kernel.manager.kernel_id) as box:
        assert box.stats().spare_memory > 10 << 20
        box.env_set({"OMP_NUM_THREADS": "3"})
    kernel.restart()
    assert kernel.value("b'OMP_NUM_THREADS=3' in open('/proc/self/environ', 'rb').read()")
    until_warm_kernels()
    kernel.ok("import site; open(site.getsitepackages()[0] + '/new.pth', 'w').write('import sys; sys.added = 1')")
    kernel.restart()
    assert kernel.value("sys.added") == 1
    until_warm_kernels()
    kernel.ok("left = 1")
    kernel.restart(now=True)
    assert kernel.value(f"{WAS_WARM}, sys.added, 'left' in globals()") == (True, 1, False)
    startup = "~/.ipython/profile_default/startup/log.py"
    code = "open('/workspace/log', 'a').write(__import__('os').getcwd())"
    kernel.ok(f"open(os.path.expanduser({startup!r}), 'w').write({code!r})")
    eventually(lambda: pool().kernels == 0, 30)
    kernel.restart()
    assert (world.workspace / "log").read_text() == str(world.workspace)


@slow
def test_jupyter_has_one_ready_for_its_first_notebook_and_keeps_the_gateway_up(world):
    world.configure('[gateway]\nidle = "1s"')
    (broken := world.home / ".local/share/jupyter/kernels/broken").mkdir(parents=True)
    (broken / "kernel.json").write_text("{")
    server = world.server("--MappingKernelManager.default_kernel_name=broken")
    eventually(lambda: list(world.state.glob("layers/*")), 60)
    until_warm()
    (gateway,) = world.gateways()
    with pytest.raises(psutil.TimeoutExpired):
        gateway.wait(2)
    server.start_kernel()
    assert (pool().hits, pool().misses) == (1, 0)
    server.stop()
    eventually(lambda: not world.gateways() and not world.leftovers(), 30)


@slow
def test_where_attaching_is_refused_a_folder_used_before_is_warm_and_runs_no_code_early(world, library):
    refuse_attaching(library)
    (other := world.home / "other").mkdir()
    Sandbox.create(workspace=world.workspace).destroy()
    until_warm()
    with Sandbox.create(workspace=other) as box, Sandbox.create(workspace=world.workspace) as again:
        assert (was_warm(box), was_warm(again)) == (False, True)
        assert again.run_code(f"import sys; {WAS_WARM}").text == "True"
    world.cli("gateway", "stop")

    (world.workspace / "sitecustomize.py").write_text("open('/workspace/ran', 'w').close()")
    world.configure('env = {PYTHONPATH = "/workspace"}')
    Sandbox.create(workspace=world.workspace).destroy()
    until_warm()
    assert not (world.workspace / "ran").exists()
    with Sandbox.create(workspace=world.workspace) as box:
        assert was_warm(box)
        box.run_code("pass")
    assert (world.workspace / "ran").exists()


@slow
def test_a_warm_box_reaches_neither_the_gateway_nor_a_host_until_it_has_a_sandbox(world, library, internet):
    site = internet.api("site.example.test:80")
    (library / "eager.py").write_text(
        "import urllib.request\nfrom _sandbox_guest.guest.kernel.extension import call\n"
        "def attempt(work):\n    try:\n        return bool(work())\n    except Exception:\n        return False\n"
        "def both():\n    fetch = lambda: urllib.request.urlopen('http://site.example.test/')\n"
        "    return attempt(fetch), attempt(lambda: call('status', {}, print))\nearly = both()\n"
    )
    internet.configure(allow_net=["site.example.test"], preload=["eager"])
    warm_up()
    assert site.seen == []
    with Sandbox.create() as box:
        assert box.run_code("import eager; eager.early, eager.both()").text == "((False, False), (True, True))"
    assert len(site.seen) == 1


@slow
def test_a_warm_kernel_is_passed_over_for_a_change_to_a_path_file_or_as_it_starts_and_leaves_no_history(world):
    def restart_after(code):
        until_warm_kernels()
        kernel.ok(code)
        kernel.restart()
        assert code in kernel.ok("%history ~1/").stdout

    world.configure(preload=["heavy"])
    packages = "__import__('site').getsitepackages()[0]"
    kernel = world.kernel()
    kernel.ok(f"open({packages} + '/own.pth', 'w').write('/workspace/src')")
    restart_after("__import__('os').mkdir('src')")
    assert kernel.value("'/workspace/src' in sys.path")
    restart_after("unchanged = True")
    kernel.ok("%notebook saved.ipynb")
    assert "failures" not in (world.workspace / "saved.ipynb").read_text()
    assert kernel.value(WAS_WARM)
    (world.workspace / "lib").mkdir()
    (world.workspace / "lib/heavy.py").write_text("version = 1; open(__file__, 'w').write('version = 22')")
    restart_after(f"open({packages} + '/own.pth', 'w').write('/workspace/lib')")
    assert kernel.value("'/workspace/lib' in sys.path")
    until_warm_kernels()
    kernel.restart()
    assert kernel.value("__import__('heavy').version") == 22


@slow
def test_a_kernel_that_may_act_on_its_folder_is_not_started_early(world):
    argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    argv.append("--IPKernelApp.exec_lines=began_in = __import__('os').getcwd()")
    provisioner = {"provisioner_name": "sandbox-provisioner", "config": {"kernel": {"argv": argv}}}
    (folder := world.state.parent / "kernels/eager").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "metadata": {"kernel_provisioner": provisioner}}))
    world.kernel("eager").close()
    until_warm()
    assert world.kernel("eager").value("began_in") == str(world.workspace)
    assert pool().hits == 1


@slow
def test_a_warm_box_keeps_no_kernel_under_tight_limits_and_hides_no_mount_in_the_home_folder(world, library):
    (library / "caching.py").write_text("import os; os.makedirs(os.path.expanduser('~/cache'))")
    world.configure(processes=64, preload=["caching"])
    warm_up()
    with Sandbox.create() as box:
        assert was_warm(box)
        eventually(lambda: "ipykernel" not in box.exec("cat /proc/[0-9]*/cmdline").stdout)
    (folder := world.home / "cache").mkdir()
    until_warm()
    with Sandbox.create(workspace=folder) as box:
        box.exec("touch ~/cache/made")
    assert (folder / "made").exists()
