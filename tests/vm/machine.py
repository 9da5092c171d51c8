"""Debian machines with systemd, under software emulation and with no network.

Run as `machine.py NAME`, it boots one and runs NAME.py in it. Further arguments go to pytest.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zlib
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
CACHE = CHECKOUT / ".cache" / "vm"
BASE = "linux-image-cloud-amd64,udev,systemd-sysv,dbus,dbus-user-session,libpam-systemd,passwd,python3,libstdc++6"
WITH_DOCKER = "trixie", "apt,sudo,apparmor,docker.io,docker-cli", "bubblewrap apparmor-profiles"
MACHINES = {"cgroup2": ("bookworm", "bubblewrap", ""), "apparmor": WITH_DOCKER, "systemd": WITH_DOCKER}
"""The release, what is installed, and what waits in apt's cache, so that the machine can install it with no network."""
FOR_TESTS = ["jupyterhub", "pytest", "pexpect", "trustme", "websocket-client"]


def system(suite, installed, waiting):
    """The folder of a machine's files. It is built once."""
    folder = CACHE / f"{suite}-{zlib.crc32(f'{BASE} {installed} {waiting}'.encode()):08x}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            options = ["--quiet", "--variant=essential", f"--include={BASE},{installed}"]
            options += ["--dpkgopt=path-exclude=/usr/share/doc/*"]
            if waiting:
                fetch = f"apt-get install -qq --download-only --no-install-recommends {waiting}"
                options += ["--skip=cleanup/apt", f'--customize-hook=APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" {fetch}']
            subprocess.run(["mmdebstrap", *options, suite, Path(work, "tree")], check=True)
            Path(work, "tree").rename(folder)
    return folder


def install(tree):
    """Puts in /opt an environment with the checkout's code and what that needs, and the checks."""
    version = (tree / "usr/bin/python3").readlink().name.removeprefix("python")
    packages = tree / f"opt/venv/lib/python{version}/site-packages"
    command = ["uv", "pip", "install", "--quiet", "--python-version", version, "--target", packages, "--link-mode=copy"]
    name = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["name"]
    subprocess.run([*command, "--reinstall-package", name, CHECKOUT, *FOR_TESTS], check=True)
    shutil.rmtree(packages / "bin")
    shutil.move(packages / "share", tree / "opt/venv/share")
    programs = tree / "opt/venv/bin"
    programs.mkdir()
    (programs / "python").symlink_to("/usr/bin/python3")
    (tree / "opt/venv/pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    for name, module in {"jupyter": "jupyter_core.command", "jupyter-sandbox": "sandbox_kernel.cli"}.items():
        (programs / name).write_text(f"#!/opt/venv/bin/python\nfrom {module} import main\nmain()\n")
        (programs / name).chmod(0o755)
    for part in ("tests/vm", "tests/support", "deploy", "docs"):
        shutil.copytree(CHECKOUT / part, tree / "opt" / part)
    subprocess.run(["chroot", tree, "python3", "-m", "compileall", "-qq", "/opt"])


def run(name, arguments):
    """Whether the checks passed. The cached files are left as they were."""
    built = system(*MACHINES[name])
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        tree, image, swap, verdict = (Path(work, part) for part in ("tree", "root.img", "swap.img", "verdict"))
        subprocess.run(["cp", "--archive", "--link", built, tree], check=True)
        install(tree)
        (tree / "opt/arguments").write_text(shlex.join([f"tests/vm/{name}.py", *arguments]))
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", tree, image, "4G"], check=True, stdout=subprocess.DEVNULL)
        with swap.open("wb") as file:
            file.truncate(1 << 30)
        boot = "root=/dev/vda rw console=ttyS0 panic=-1 systemd.wants=multi-user.target"
        boot += ' systemd.run="/bin/sh /opt/tests/vm/inside.sh"'
        boot += " systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate"
        command = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
        command += ["-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2G"]
        command += ["-kernel", tree / "vmlinuz", "-initrd", tree / "initrd.img", "-append", boot]
        for disk in (image, swap):
            command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
        for port in (f"file:{CACHE / 'console.log'}", "stdio", f"file:{verdict}"):
            command += ["-serial", port]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=3600)
        return verdict.read_text().strip() == "0"


if __name__ == "__main__" and not run(sys.argv[1], sys.argv[2:]):
    sys.exit(f"The checks did not pass. The machine's console is in {CACHE / 'console.log'}.")
