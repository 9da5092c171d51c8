"""docs/how-to/docker-desktop.md, on a Linux that passes for a Mac or for WSL."""

import asyncio
import json
import os
import re
import subprocess
import sys

import nbformat
import psutil
import pytest

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.engines.docker import address
from sandbox_kernel.engines.docker import daemon as docker_daemon
from sandbox_kernel.policy.regions import Region
from tests.support import daemons, laptop
from tests.support.internet import Internet
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.slow

ADD = "jupyter sandbox kernelspec add"
SOURCES = "rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] http://apt.test/apt ./' >/etc/apt/sources.list"
EQUIPPED = "localhost/equipped:1"
FETCH = "import urllib.request as u; u.urlopen('http://other.test/', timeout=20)"


@pytest.fixture(scope="module")
def desktop():
    with laptop.desktop_dockerd() as daemon:
        daemon.kernel_image()
        daemon.derive(laptop.BASE, SOURCES)
        daemon.derive(EQUIPPED, f"{SOURCES}; for name in git node npm cc c++; do ln -s echo /usr/bin/$name; done")
        yield daemon


@pytest.fixture
def world(desktop):
    with World(desktop) as world, Internet(world) as net, laptop.Mirror() as mirror:
        world.net, world.mirror, world.other = net, mirror, net.api("other.test:80")
        net.routes |= dict.fromkeys(("apt.test:80", "index.test:80"), mirror.port)
        net.configure("[profiles.offline]\nallow_net = []")
        os.environ.update(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL="http://index.test/simple")
        os.environ.update(PIP_TRUSTED_HOST="index.test", JUPYTER_DATA_DIR=str(world.state.parent))
        laptop.use_context(desktop)
        yield world


def sh(world, script, status=0):
    done = world.run("sh", "-ec", script, status=status)
    return done.stdout + done.stderr


def execute(world, kernel, *cells, status=0):
    """By the active environment's nbclient. Returns what the cells printed, or else the error."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, path := world.workspace / "n.ipynb")
    done = world.run("jupyter-execute", "--inplace", f"--kernel_name={kernel}", path, status=status)
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.outputs]
    return done.stderr if status else "".join(output.get("text", "") for output in outputs)


def skipped(said):
    rows = said.partition("\nSkipped ")[2].partition("\nBuilt ")[0].splitlines()
    return dict(re.split(r"\s{2,}", row.strip(), maxsplit=1) for row in rows if row.startswith("  "))


def fill(mac, mirror):
    for name in ("plain", "needy", "tagged", "newer", "source", "broken", "for_mac", "mine"):
        mac.install(name, {"newer": "2.0", "tagged": "1.0+cpu"}.get(name, "1.0"))
    mac.install("appnope", "0.1.4")
    mac.install("for_mac", about="Classifier: Operating System :: MacOS\n")
    mac.install("mine", direct_url={"url": "file:///Users/me/mine", "dir_info": {"editable": True}})
    mac.install("wheeled", direct_url={"url": "file:///Users/me/wheeled.whl", "archive_info": {}})
    mac.install("forked", direct_url={"url": "https://me:canary@git.test/forked", "vcs_info": {}})
    for name in ("by_conda", "condas_own"):
        mac.install(name, INSTALLER="conda\n", direct_url={"url": "file:///work", "dir_info": {}})
    mac.install("odd", "1; touch odd \x1b[2J")
    (mac.folder / "conda-meta").mkdir()
    for name, depends in {"ffmpeg": ["zlib >=1"], "zlib": []}.items():
        record = {"name": name, "version": "7.1", "depends": depends, "files": [f"bin/{name}"]}
        (mac.folder / f"conda-meta/{name}.json").write_text(json.dumps(record))
    for name in ("plain", "tagged", "newer", "by_conda", "linux_helper", "mine"):
        mirror.offer(name)
    mirror.offer("plain", "2.0")
    mirror.offer("needy", needs=['linux_helper; sys_platform == "linux"', "newer", "mine"])
    mirror.offer("newer", "2.0", platform="macosx_11_0_arm64")
    mirror.offer_source("source", "")
    mirror.offer_source("broken", FETCH)


def test_a_mac_from_the_first_command(world, desktop):
    mac = laptop.Environment(world.home / "env", is_a_mac=True)
    mac.activate()
    fill(mac, world.mirror)
    (world.workspace / ".git").mkdir()
    (world.workspace / "in.txt").write_text("given")
    server = world.server(python=mac.python)
    assert ADD in sh(world, "jupyter sandbox doctor", status=1)
    assert ADD in server.open_session().text

    said = sh(world, snippet("how-to/docker-desktop.md", "build"))
    listed = skipped(said)
    for row in snippet("how-to/docker-desktop.md", "skipped").splitlines():
        package, why = re.split(r"\s{2,}", row, maxsplit=1)
        assert listed.pop(package) == why
    assert {package: why.split()[-1] for package, why in listed.items()} == {
        "broken 1.0": "install",
        "condas-own 1.0": "it",
        "for-mac 1.0": "Windows",
        r"odd 1; touch odd \x1b[2J": "read",
        "tagged 1.0+cpu": "1.0)",
        "wheeled 1.0": "machine",
    }
    assert ("Installed 4 packages" in said, "will start" in said, "canary" in said) == (True, True, False)
    assert ("Blocked: other.test" in said, world.other.seen) == (True, [])
    assert not [path for path in world.mirror.seen if "mine" in path or "forked" in path or "odd" in path]

    kernels = server.request("GET", "api/kernelspecs").json()["kernelspecs"]
    assert kernels["sandboxed-python"]["spec"]["display_name"] == "Sandboxed Python"
    kernel = server.start_kernel()
    imports = "import os, sys, plain, needy, source, by_conda, linux_helper"
    assert kernel.run(f"{imports}; print(sys.platform, plain.VERSION, open('in.txt').read())") == "linux 1.0 given"
    assert kernel.run("!git; node; npm; cc").split()[::2] == ["git", "nodejs", "npm", "build-essential"]
    assert kernel.run("open('.git/config', 'w')").startswith("OSError")
    assert kernel.run(f"open('out.txt', 'w').write('made'); os.listdir('{world.home}/env')").startswith("FileNotF")
    assert server.request("GET", "api/contents/out.txt").json()["content"] == "made"
    assert ("Blocked: other.test" in kernel.run(FETCH), world.other.seen) == (True, [])
    assert "plain-2.0" in kernel.run("%pip install --upgrade plain")
    assert server.request("PUT", "api/contents/saved.txt", {"type": "file", "format": "text", "content": "saved"}).ok
    kernel.run("%sandbox snapshot save one --variables --workspace")
    kernel.run("del plain; os.remove('out.txt')")
    kernel.run("%sandbox snapshot restore one")
    assert kernel.run("print(plain.VERSION, open('saved.txt').read())") == "2.0 saved"
    assert "bold" in json.dumps(
        kernel.until_state("idle", kernel.send("from IPython.display import HTML; HTML('<b>bo' + 'ld</b>')"))
    )

    containers = [desktop.api.inspect_container(found) for found in desktop.containers()]
    assert {mount["Type"] for found in containers for mount in found["Mounts"]} == {"volume"}
    assert {found["HostConfig"]["Memory"] for found in containers} == {laptop.VM_MEMORY // 2}
    limits = world.json("status", kernel.id)["limits"]
    assert (limits["memory"]["value"], limits["cpus"]["value"]) == (laptop.VM_MEMORY // 2, 1)
    assert sh(world, f"jupyter sandbox exec -i {kernel.id} cat < in.txt") == "given"
    (gateway,) = world.gateways()
    seen = (mac.packages / "seen").read_text()
    assert all(f"\n{process.pid} " in f"\n{seen}" for process in (gateway, server.process))
    assert gateway.rlimit(psutil.RLIMIT_NOFILE)[0] == 10240

    # A review, with a folder that the code has locked. And an editor, which runs the kernelspec's command itself.
    world.net.configure('[profiles.review]\nworkspace = "review"')
    review = "jupyter sandbox create r --profile review --workspace .; jupyter sandbox exec r 'echo new > new'"
    assert "+new" in sh(world, f"{review}; jupyter sandbox destroy r; jupyter sandbox diff .; jupyter sandbox apply .")
    assert (world.workspace / "new").read_text() == "new\n"
    (spec := world.state.parent / "kernels/editor").mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({**kernels["sandboxed-python"]["spec"], "metadata": {}}))
    assert execute(world, "editor", "import plain; print(plain.VERSION)") == "2.0\n", "the folder has kept it"

    server.stop()
    gateway.kill()
    eventually(lambda: not world.leftovers() and not desktop.volumes(), 60)
    # By now the Mac has another host name.
    assert len(json.loads(sh(world, "jupyter sandbox image list --json"))["images"]) == 1


def test_wsl_with_another_environment_a_profile_and_a_refresh(world, desktop):
    """The system is Linux, but Docker Desktop is its only engine."""
    work = laptop.Environment(world.home / "envs/work", has_jupyter=False)
    (work.packages / "ipykernel.py").touch()
    (programs := world.root / "bin").mkdir()
    for name in ("sh", "rm"):
        (programs / name).symlink_to(f"/bin/{name}")
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{programs}"
    work.install("plain")
    for version in ("1.0", "2.0"):
        world.mirror.offer("plain", version)
    assert ADD in world.cli("create", "box", status=1).stderr
    assert "`docker pull localhost:1/none`" in sh(world, f"{ADD} --base-image localhost:1/none", status=1)
    assert "is not a Python package" in sh(world, f"{ADD} --wrap {shell_kernel(world)}", status=1)

    add = snippet("how-to/docker-desktop.md", "another").strip()
    said = sh(world, f"{add} --base-image {EQUIPPED}")
    assert ("'Sandboxed Python (work) (offline)'" in said, "Skipped" in said, "apt-get" in said) == (True, False, False)
    kernel = world.kernel("sandboxed-python-work-offline")
    assert kernel.value("plain.VERSION", "import plain") == "1.0"
    assert "Blocked: index.test" in kernel.run(FETCH.replace("other", "index")).stdout
    kernel.close()

    (first,) = Sandbox.image_list()
    work.install("plain", "2.0")
    world.net.configure("[profiles.offline]\nallow_net = []\n[ceiling]\nallow_net = []")
    assert "cannot reach the package index" in sh(world, f"{add} --base-image {EQUIPPED}", status=1)
    assert Sandbox.image_list() == [first]
    world.net.configure("[profiles.offline]\nallow_net = []")
    world.cli("gateway", "stop")  # which ends the warm box, so that no container uses the first image
    assert "runs on it" in sh(world, f"{add} --base-image {EQUIPPED}")
    assert world.kernel("sandboxed-python-work-offline").value("plain.VERSION", "import plain") == "2.0"
    assert first.id not in desktop.contents()[2]


def test_the_manuals_images(world, desktop):
    """With no image yet for the sandbox that gives a build its network."""
    (world.workspace / "Containerfile").write_text(f"FROM {laptop.BASE}\nRUN echo built > /built\n")
    ours = {"@apt": "apt.test", "graphviz": "git", "-p 8000:8000": "--detach --network none --name app"}
    sh(world, snippet("how-to/images.md", "tour", ours))
    fetch = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:8000').status)"
    ask = ["docker", "exec", "app", "sh", "-c", f'cat /built; git; python3 -c "{fetch}"']
    eventually(lambda: world.run(*ask, status=None).stdout == "built\ngit ran\n200\n")
    desktop.api.remove_container("app", force=True)


def test_data_from_elsewhere_is_mounted_if_it_is_only_read(world, desktop):
    for name in ("data", "project/inner", "tools"):
        (world.home / name).mkdir()
        (world.home / name / "table.csv").write_text("1,2")
    (world.home / "tools/pip.conf").write_text("[global]\nextra-index-url = https://me:canary@index.test/simple")
    os.environ["PIP_CONFIG_FILE"] = str(world.home / "tools/pip.conf")
    sh(world, snippet("how-to/docker-desktop.md", "data"))
    with Sandbox.create(image=daemons.IMAGE, workspace=world.workspace) as box:
        done = box.exec("cp ~/data/table.csv .; touch ~/data/new")
        assert ("Read-only" in done.stderr, (world.workspace / "table.csv").read_text()) == (True, "1,2")
        (container,) = map(desktop.api.inspect_container, desktop.containers())
        assert [(each["Source"], each["RW"]) for each in container["Mounts"] if each["Type"] == "bind"] == [
            (f"{world.home}/data", False)
        ]
    for source, mode, why in (
        ("data", "rw", "read-only"),
        ("project/inner", "ro", "inside"),
        ("tools", "ro", "hidden"),
    ):
        world.configure(f'mounts = [{{ source = "~/{source}", target = "/data", mode = "{mode}" }}]')
        with pytest.raises(SandboxError, match=f"virtual machine: .*{why}"):
            Sandbox.create(image=daemons.IMAGE, workspace=world.workspace)


def test_a_pull_goes_on_without_desktops_helper_for_logins(world, desktop):
    config = world.home / ".docker/config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "credsStore": "not-installed"}))
    daemon = docker_daemon.connect(address.find_address(Region(), os.environ))
    with pytest.raises(SandboxError, match="connection refused"), pytest.warns(match="not-installed"):
        asyncio.run(daemon.ensure_image("127.0.0.1:1/none", print))


def shell_kernel(world):
    (folder := world.state.parent / "kernels/shell").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": ["sh"], "display_name": "sh", "language": "sh"}))
    return folder.name


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_real_tools_and_packages_in_an_image_that_linux_asks_for(dockerd):
    """From the machine's own package sources, with a package that must be compiled."""
    daemons.need("bwrap", "uv")
    with World(dockerd, allow_net=["@pip", "@apt"]) as world:
        work = laptop.Environment(world.home / "work", has_jupyter=False)
        world.run("uv", "pip", "install", "--python", work.python, "ipykernel", "numpy", "appnope", "crcmod==1.7")
        add = ["kernelspec", "add", "--python", work.folder, "--build-image", "--base-image", dockerd.kernel_image()]
        said = subprocess.run(["jupyter-sandbox", *add], capture_output=True, text=True)
        assert (said.returncode, [row.split()[0] for row in skipped(said.stdout)]) == (0, ["appnope"]), said
        kernel = world.kernel("sandboxed-python-work-image")
        theirs = world.run(work.python, "-c", "import ipykernel as i, numpy as n; print(i.__version__, n.__version__)")
        assert (
            kernel.ok("import crcmod, ipykernel as i, numpy as n; print(i.__version__, n.__version__)").stdout
            == theirs.stdout
        )
        # Node would colour a number, and a new .git in the workspace would bring a notice.
        tools = "cd /tmp; echo 'int main(){return 7;}' >a.c; cc a.c; ./a.out; echo $?"
        tools += "; node -p 'String(6*7)'; git init -q r; ls -A r"
        assert kernel.ok(f"!{tools}").stdout.split() == ["7", "42", ".git"]
        assert Sandbox.connect(kernel.manager.kernel_id).status().image.startswith("localhost/sandboxed-python:")
        assert world.kernel().value("sys.base_prefix") == sys.base_prefix
        kernel.close()
        Sandbox.image_delete(Sandbox.image_list()[0].name)


def test_a_dotenv_is_synced_masked_and_a_mount_that_holds_one_is_refused(world, desktop):
    for folder in (world.workspace, world.home / "data"):
        folder.mkdir(exist_ok=True)
        (folder / ".env").write_text("TOKEN=canary\n")
    world.configure(image=desktop.kernel_image())
    assert world.guest("cat .env").startswith("TOKEN=sandbox-secret-")
    world.configure('mounts = ["~/data"]', image=desktop.kernel_image())
    assert "data/.env could not be hidden" in world.cli("create", "box", status=1).stderr
