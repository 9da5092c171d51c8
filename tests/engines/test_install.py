"""`install`, with the real package managers and a local mirror."""

import importlib.metadata
import importlib.util
import io
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.mirrors import LockedMirror, basic
from tests.support.sandboxes import refusal
from tests.support.web import wheel

pytestmark = pytest.mark.engines("bubblewrap")
slow = pytest.mark.slow

_OUTSIDE = dict(os.environ)


@pytest.fixture(scope="module")
def mirror(shared_world):
    """The user's settings lead every manager here."""
    world, authority = shared_world, trustme.CA()
    authority.cert_pem.write_to_path(ca := world.home / "ca.pem")
    os.environ.update(PIP_INDEX_URL="https://me:pass@mirror.test/simple", PIP_CERT=str(ca), PIP_CONFIG_FILE=os.devnull)
    (world.home / ".npmrc").write_text(f"registry=https://me:pass@mirror.test/npm/\ncafile={ca}\n")
    (world.home / ".condarc").write_text(f"channels: ['https://me:pass@mirror.test/conda']\nssl_verify: {ca}\n")
    with LockedMirror(authority, "mirror.test", basic("me:pass")) as mirror:
        mirror.route = f'[network.routes]\n"mirror.test:443" = "127.0.0.1:{mirror.port}"'
        world.configure(mirror.route)
        yield mirror


def with_tool(world, mirror, source, **options):
    """A sandbox that has a manager by the way that the error's hint gives."""
    world.configure(f'mounts = [{{ source = "{source}" }}]\n' * (not source.startswith("/usr/bin")) + mirror.route)
    try:
        return Sandbox.create(**options)
    finally:
        world.configure(mirror.route)


@pytest.mark.engines("bubblewrap", "docker-image", "kubernetes")
def test_pip_installs_for_the_running_kernel_and_for_commands_and_nowhere_else(shared_world, mirror):
    mirror.publish("mirrored")
    (shared_world.workspace / "pip.py").write_text("raise SystemExit('not pip')")
    kernel = shared_world.kernel()
    assert "ModuleNotFoundError" in str(kernel.error("import mirrored"))
    assert "Successfully installed mirrored-1.0" in kernel.ok("%sandbox install pip mirrored>=1").stdout
    assert kernel.value("mirrored.__file__", "import mirrored").startswith("/sandbox/env/")
    assert "mirrored ran" in kernel.ok("!mirrored").stdout
    assert (os.listdir(shared_world.workspace), importlib.util.find_spec("mirrored")) == (["pip.py"], None)


def test_what_cannot_work_is_refused_with_its_fix_and_runs_nothing(mirror):
    with Sandbox.create("bare", allow_net=[]) as box:
        for arguments, reason, words in [
            (("apt", "curl"), "needs_image", "need an image"),
            (("apk", "curl"), "needs_image", "need an image"),
            (("brew", "curl"), "bad_request", "brew"),
            (("pip",), "bad_request", "packages"),
            (("pip", "a", " --target=."), "bad_request", "is an option"),
            (("pip", "a @ https://me:canary@mirror.test/a.whl"), "bad_request", "secret"),
            (("pip", "mirrored"), "not_allowed", "jupyter sandbox net allow bare @pip"),
        ]:
            error = refusal(box.install, *arguments)
            assert (error.reason, words in str(error), "canary" in str(error)) == (reason, True, False)
        box.net_allow("@pip")
        box.net_revoke("@pip")
        assert refusal(box.install, "pip", "mirrored").reason == "revoked"
        box.env_set({"PATH": "/nowhere"})
        for manager in ("npm", "cargo", "conda"):
            error = refusal(box.install, manager, "mirrored")
            assert (error.reason, manager in error.message, "mount" in error.hint) == ("no_tool", True, True)
        assert box.history() == []


@slow
def test_a_failure_is_a_result_with_its_denials(shared_world, mirror):
    with Sandbox.create(env={"PIP_RETRIES": "0"}) as box:
        done = shared_world.cli("install", box.name, "pip", "absent; touch ran", status=1)
        assert ("Invalid requirement" in done.stderr, box.exec("ls").stdout) == (True, "")
        said = []
        result = box.install("pip", "https://elsewhere.test/a-1-py3-none-any.whl", on_stderr=said.append)
        assert (result.exit_code, result.stderr) == (1, "".join(said))
        assert "elsewhere.test" in result.stderr
        assert f"net allow {box.name} elsewhere.test" in result.notices[0]
        late = box.install("pip", "absent", timeout=0.01)
        assert (late.exit_code, late.timed_out) == (124, True)
        assert box.events(kind="packages-installed") == []


@slow
def test_a_local_wheel_installs_with_no_network_and_goes_with_a_reset(mirror):
    name, data = wheel("local")
    with Sandbox.create(allow_net=[]) as box:
        box.exec(f"cat > {name}", stdin=data)
        assert box.install("pip", name).exit_code == 0
        assert box.run_code("import local; local.VERSION").text == "'1.0'"
        assert [e.details for e in box.events(kind="packages-installed")] == [{"manager": "pip", "packages": [name]}]
        box.reset()
        assert box.exec("local").exit_code != 0


@slow
@pytest.mark.parametrize("has_uv", [True, False])
def test_an_environment_without_pip_installs_all_the_same(mirror, has_uv):
    mirror.publish("mirrored")
    with Sandbox.create() as box:
        # Without this file, the sandbox's Python has none of the user's packages.
        assert box.exec("rm /sandbox/env/lib/*/site-packages/~sandbox.pth; python -m pip").exit_code == 1
        if not has_uv:
            box.env_set({"PATH": "/sandbox/env/bin:/usr/bin:/bin"})
        done = box.install("pip", "mirrored")
        assert ("+ mirrored" in done.stderr, box.exec("mirrored").stdout) == (has_uv, "mirrored ran\n")


@slow
def test_npm_installs_for_require_and_for_commands_even_two_at_once(mirror):
    daemons.need("npm")
    for name in (names := ("one", "two")):
        mirror.publish_for_npm(name)
    with Sandbox.create(allow_net=["@npm"]) as box:
        box.exec("echo {} > package.json")
        assert "Cannot find module" in box.run_code("require('one')", language="javascript").error.value
        with ThreadPoolExecutor() as pool:
            assert [done.exit_code for done in pool.map(lambda name: box.install("npm", name), names)] == [0, 0]
        assert box.exec("node -e 'require(\"one\")' && two && ls -A && cat *").stdout.splitlines() == [
            *("one ran", "two ran", "package.json", "{}")
        ]
        box.exec("echo 'module.exports = 7' > own.cjs")
        found = box.run_code("require('one'); require('./own.cjs')", language="javascript")
        assert (found.stdout, found.text) == ("one ran\n", "7")


@slow
@pytest.mark.engines("docker-image", "kubernetes")
def test_pip_brings_javascript_to_an_image_that_has_none(mirror):
    """The wheel is packed again from the files that it installed here."""
    deno, archive = importlib.metadata.distribution("deno"), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for file in deno.files:
            name = f"deno-{deno.version}.data/scripts/deno" if file.parts[0] == ".." else str(file)
            zipped.write(file.locate(), name)
    name = f"deno-{deno.version}-py3-none-any.whl"
    mirror.pages |= {f"/{name}": archive.getvalue(), "/simple/deno/": f'<a href="/{name}">{name}</a>'.encode()}
    with Sandbox.create() as box:
        assert "install pip deno" in refusal(lambda: box.run_code("1", language="javascript")).hint
        assert box.install("pip", "deno").exit_code == 0
        assert box.run_code("6 * 7", language="javascript").text == "42"


@slow
def test_conda_installs_for_the_running_kernels_python_and_for_commands(shared_world, mirror):
    daemons.need("micromamba")
    version = "{}.{}".format(*sys.version_info)
    files = {f"lib/python{version}/site-packages/snake.py": "LEGS = 0", "bin/snake": "#!/bin/sh\necho snake ran"}
    pythons = [("python", number, {"share/python": number}, []) for number in (f"{version}.0", "3.99.0")]
    mirror.publish_for_conda(("snake", "1", files, ["python"]), *pythons)
    tool = shutil.copy(shutil.which("micromamba"), shared_world.home)
    with with_tool(shared_world, mirror, tool, allow_net=["@conda"]) as box:
        assert box.run_code("import snake").error
        done = box.install("conda", "snake")
        assert done.exit_code == 0, done
        assert box.run_code("import snake; snake.LEGS").text == "0"
        assert box.exec("snake; ls -A; cat /sandbox/conda/share/python").stdout == f"snake ran\n{version}.0"


@slow
def test_cargo_builds_a_command(shared_world, mirror):
    """From a folder of crates, since Debian's cargo is too old for a sparse index."""
    daemons.need("cargo")
    root = subprocess.check_output(["rustc", "--print", "sysroot"], env=_OUTSIDE, text=True).strip()
    files = {
        "config.toml": '[source]\ncrates-io.replace-with = "here"\nhere.directory = "/tmp/cargo/crates"',
        "crates/crab/Cargo.toml": '[package]\nname = "crab"\nversion = "1.0.0"',
        "crates/crab/.cargo-checksum.json": '{"files": {}}',
        "crates/crab/src/main.rs": 'fn main() { println!("crab ran") }',
    }
    with with_tool(
        shared_world, mirror, "/usr/bin" if root == "/usr" else root, env={"CARGO_HOME": "/tmp/cargo"}
    ) as box:
        for name, text in files.items():
            box.exec(f"mkdir -p /tmp/cargo/crates/crab/src; cat > /tmp/cargo/{name}", stdin=text)
        done = box.install("cargo", "crab@1.0.0")
        assert done.exit_code == 0, done
        assert box.exec("crab; ls -A").stdout == "crab ran\n"
