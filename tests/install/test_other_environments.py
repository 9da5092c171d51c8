"""A data scientist's machine: Jupyter in conda's base, on Python 3.13, and the work in an environment on 3.12."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import nbformat
import pytest

from tests.support import conda, daemons, old_systems
from tests.support.pool import WAS_WARM, until_warm, until_warm_kernels
from tests.support.snippets import snippet, unused
from tests.support.world import World

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

UID = 4242
KERNEL = "sandboxed-python-work"
FOR_THE_SUITE = ("pytest", "pytest-timeout", "trustme", "websocket-client")
SCRIPTS = "etc/conda/activate.d"


@pytest.fixture(scope="module")
def base(built_wheel):
    """An ordinary user can read it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        base = conda.create(Path(folder, "miniforge3"), "python=3.13", "conda")
        conda.create(base / "envs/work", "python=3.12", "ipykernel")
        conda.pip_install(base / "bin/python", built_wheel, *FOR_THE_SUITE)
        yield base


@pytest.fixture
def work(base):
    """What a test adds to its activation goes afterwards."""
    work = base / "envs/work"
    (work / SCRIPTS).mkdir(parents=True)
    yield work
    shutil.rmtree(work / SCRIPTS)
    (work / "conda-meta/state").unlink(missing_ok=True)


@pytest.fixture
def user(world):
    (world.home / ".condarc").write_text("channels: [conda-forge]\n")
    return world


def contents(prefix):
    """Bytecode apart, which asking a Python about itself may write."""
    paths = (path for path in prefix.rglob("*") if "__pycache__" not in path.parts and not path.is_dir())
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in paths}


def execute(world, jupyter, kernel, *cells):
    """What each cell printed."""
    metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata)
    nbformat.write(notebook, world.workspace / "in.ipynb")
    world.run(jupyter / "bin/jupyter-execute", "--output=out.ipynb", "in.ipynb")
    done = nbformat.read(world.workspace / "out.ipynb", 4)
    return ["".join(output.text for output in cell.outputs).strip() for cell in done.cells]


def test_the_recipe(user, base, work, built_wheel):
    """The project's own environment has the product too, which is its start on Python 3.12."""
    venv = user.home / "analysis/.venv"
    user.run("uv", "venv", "--python", work / "bin/python", venv)
    conda.pip_install(venv / "bin/python", built_wheel)
    os.environ["PATH"] = f"{base}/bin:/usr/bin:/bin"
    said = user.run("sh", "-ec", snippet("how-to/other-environments.md", "set-up")).stdout
    assert ("Python 3.13." in said, "'Sandboxed Python (work)'" in said, "(analysis)" in said) == (True, True, True)
    user.settings.write_text(snippet("how-to/other-environments.md", "settings"))
    before = contents(work)

    *_, where, own, hidden = execute(
        user,
        base,
        KERNEL,
        snippet("how-to/other-environments.md", "install"),
        "import sys; print(sys.base_prefix, lxml.etree.fromstring('<a/>').tag, lxml.__file__)",
        "!grep -L lent_by_sandbox /sandbox/conda/conda-meta/*.json; du -sm /sandbox/conda",
        f"!ls {base}; touch {work}/new",
    )
    assert where == f"{work} a /sandbox/conda/lib/python3.12/site-packages/lxml/__init__.py"
    *records, size, _ = own.split()
    fetched = {Path(record).name.rsplit("-", 2)[0] for record in records}
    assert "lxml" in fetched
    assert not fetched & {record.name.rsplit("-", 2)[0] for record in work.glob("conda-meta/*.json")}
    assert int(size) * 4 < int(user.run("du", "-sm", work).stdout.split()[0])
    assert (hidden.split()[:3], "Read-only" in hidden, contents(work)) == (["bin", "envs", "lib"], True, before)

    look = "import socket, ipykernel; print(socket.gethostname(), ipykernel.__file__)"
    expected = [f"sandbox {venv}/lib/python3.12/site-packages/ipykernel/__init__.py"]
    assert execute(user, base, "sandboxed-python-analysis", look) == expected
    assert execute(user, venv, "sandboxed-python", look) == expected
    assert unused("how-to/other-environments.md") == []


def test_activation_runs_inside_for_every_process_and_keys_stay_out(user, base, work):
    user.configure('env.MINE = "settings"', pass_env=["LENT_TOKEN"])
    variables = ("DATA=/data/é x", "API_KEY=CANARY", "DB=postgres://me:CANARY@db.test", "LENT_TOKEN=lent", "MINE=conda")
    replacing = "https_proxy=corp.test", "PYTHONPATH=/opt/theirs"
    os.environ["PYTHONPATH"] = "/opt/ours"
    user.run(base / "bin/conda", "env", "config", "vars", "set", "--prefix", work, *variables, *replacing)
    ran = user.root / "ran"
    (work / SCRIPTS / "env_vars.sh").write_text('export OWN="$DATA:own"')
    (work / SCRIPTS / "keys.sh").write_text("export OTHER_KEY=CANARY")
    (work / SCRIPTS / "tool.sh").write_text(
        f'touch {ran}; echo noise; export ON=$(cat /etc/hostname) PATH="/opt/tool:$CONDA_PREFIX/bin:$PATH" HOME=/'
    )
    assert "can read the variables" in user.cli("kernelspec", "add", "--python", work).stdout
    show = 'echo "$OWN|$ON|$LENT_TOKEN|$MINE|$HOME|$CONDA_PREFIX|$CONDA_DEFAULT_ENV|$(command -v python)"'
    expected = f"/data/é x:own|sandbox|lent|settings|/sandbox/home|{work}|work|/sandbox/env/bin/python"

    def look(kernel):
        assert kernel.value(f"subprocess.getoutput({show!r})", "import subprocess") == expected
        assert kernel.value("'/opt/tool:' in os.environ['PATH'], '127.0.0.1' in os.environ['https_proxy']") == (1, 1)
        assert kernel.value("os.environ['PYTHONPATH']") == "/opt/theirs:/opt/ours"
        return kernel.value(WAS_WARM)

    cold = user.kernel(KERNEL)
    told = cold.ok("pass").stdout
    assert ("left out: API_KEY, DB." in told, "keys.sh is hidden" in told, "CANARY" in told) == (True, True, False)
    assert not look(cold)
    assert cold.ok("!printenv OWN").stdout.strip() == "/data/é x:own"
    assert user.cli("exec", cold.manager.kernel_id, show).stdout == f"{expected}\n"
    search = f"cat /proc/*/environ {work}/conda-meta/state {work}/{SCRIPTS}/* | grep -ac CANARY; grep -rl CANARY /run"
    assert user.cli("exec", cold.manager.kernel_id, search, status=None).stdout == "0\n"
    cold.close()

    until_warm()
    warm = user.kernel(KERNEL)
    assert look(warm)
    until_warm_kernels()
    warm.restart()
    assert look(warm)
    until_warm_kernels()
    (work / SCRIPTS / "env_vars.sh").write_text("export OWN=changed")
    warm.restart()
    assert warm.value("os.environ['OWN']") == "changed"
    assert not ran.exists()

    spec = user.state.parent / f"kernels/{KERNEL}/kernel.json"
    spec.write_text(spec.read_text().replace('"activate": true', '"activate": false'))
    assert user.kernel(KERNEL).value("[os.getenv(name) for name in ('ON', 'DATA', 'OWN')]") == ["sandbox", None, None]


def test_a_script_that_exits_is_named_and_the_kernel_runs(user, work):
    (work / SCRIPTS / "broken.sh").write_text("export HALF=done; exit 1")
    user.cli("kernelspec", "add", "--python", work)
    kernel = user.kernel(KERNEL)
    assert f"{work}/{SCRIPTS}/broken.sh ended the shell" in kernel.ok("pass").stdout
    assert kernel.value("os.getenv('HALF'), os.getenv('CONDA_PREFIX')") == (None, str(work))
    done = user.cli("exec", kernel.manager.kernel_id, "echo ran")
    assert (done.stdout, "broken.sh" in done.stderr) == ("ran\n", True)


@pytest.mark.exhaustive
def test_micromamba_alone_replaces_a_package_in_the_layer_and_a_snapshot_keeps_that(user, base, work):
    alone = user.home / "micromamba/envs/work"
    alone.parent.mkdir(parents=True)
    user.run("cp", "-al", work, alone)
    user.cli("kernelspec", "add", "--conda", "work")
    kernel = user.kernel(KERNEL)
    install = "%conda install --quiet --prefix {sys.prefix} 'packaging<25' tqdm libxml2"
    kernel.ok("import sys")
    assert 'add "@conda" to allow_net' in kernel.ok(f"%env MAMBA_REMOTE_MAX_RETRIES=0\n{install}").stdout
    user.configure(allow_net=["@conda"])
    kernel.restart()
    before = contents(alone)
    kernel.ok(f"import sys\n{install}\nassert _exit_code == 0")
    assert kernel.value("tqdm.__file__", "import tqdm").startswith("/sandbox/conda/")
    kernel.ok("%sandbox snapshot save made")
    user.cli("reset", kernel.manager.kernel_id)
    kernel.restart()
    assert kernel.error("import tqdm") == "ModuleNotFoundError"
    kernel.ok("%sandbox snapshot restore made")
    assert kernel.value("packaging.__version__", "import packaging").startswith("24.")
    assert "/sandbox/conda/etc/xml/catalog" in kernel.value("os.environ['XML_CATALOG_FILES']")
    assert kernel.value("subprocess.call(['tqdm', '--version'])", "import subprocess") == 0
    assert "its own six can still be used" in kernel.ok("!conda remove --quiet --force six").stdout
    assert kernel.value("six.__file__", "import six").startswith(str(alone))
    assert contents(alone) == before


@pytest.mark.exhaustive
def test_activation_on_docker(base, work, dockerd):
    (work / SCRIPTS / "env_vars.sh").write_text("export OWN=$CONDA_PREFIX")
    with World(dockerd, engine="docker") as world:
        world.cli("kernelspec", "add", "--python", work)
        kernel = world.kernel(KERNEL)
        assert kernel.value("os.environ['OWN']") == str(work)
        assert "ipykernel" in {p["name"] for p in json.loads(kernel.ok("!conda list --json | cat").stdout)}


AREAS = {
    "test_confinement": "not own_packages",
    "test_pool": "",
    "test_modes": "review",
    "test_snapshots": "many_boot or restore",
    "test_protection": "hooks_cannot or protected_again",
    "test_network": "only_allowed",
}


@pytest.mark.parametrize(
    "is_refused", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["helpers refused", "helpers allowed"]
)
def test_the_shared_suite_on_an_old_bubblewrap(base, checkout, is_refused, request):
    """As an ordinary user, whose mounts are then by path, and on Python 3.13."""
    daemons.need(root=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(old_systems.old_bubblewrap(), folder / "bwrap")
        options = subprocess.check_output([folder / "bwrap", "--help"], text=True)
        assert ("--ro-bind" in options, "--overlay" in options, "--bind-fd" in options) == (True, False, False)
        shutil.copytree(checkout / "tests", folder / "tests")
        shutil.copy(checkout / "pyproject.toml", folder)
        chosen = " or ".join(f"({area} and ({words or area}))" for area, words in AREAS.items())
        chosen = "not own_packages" if request.config.getoption("--exhaustive") else chosen
        arguments = ["-q", "-p", "no:cacheprovider", "--all", "-k", f"bubblewrap and ({chosen})"]
        done = subprocess.run(
            [base / "bin/python", "-m", "pytest", *arguments, *(f"tests/engines/{area}.py" for area in AREAS)],
            cwd=folder,
            env={"PATH": f"{folder}:/usr/bin:/bin", "CI": "true", "HOME": "/nonexistent"},
            user=UID,
            group=UID,
            extra_groups=[],
            preexec_fn=old_systems.refuse_setns if is_refused else None,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
