"""A Debian machine with systemd and cgroups v2, under software emulation and with no network.

Run as a program, it boots the machine and runs checks.py in it. Arguments go to pytest.
"""

import compileall
import importlib.metadata
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
CACHE = CHECKOUT / ".cache" / "vm"
SUITES = {(3, 11): "bookworm", (3, 13): "trixie"}
"""By the Python that each has: ours must be the same, since its packages are copied in."""
PACKAGES = "linux-image-cloud-amd64,udev,systemd-sysv,dbus,dbus-user-session,libpam-systemd,passwd"
PACKAGES += ",python3,libstdc++6,bubblewrap"


def system(suite):
    """The folder of a root disk, with its kernel and initrd. It is built once."""
    folder = CACHE / f"{suite}-{zlib.crc32(PACKAGES.encode()):08x}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            tree, built = Path(work, "tree"), Path(work, "built")
            options = ["--quiet", "--variant=essential", f"--include={PACKAGES}"]
            options += ["--dpkgopt=path-exclude=/usr/share/doc/*"]
            subprocess.run(["mmdebstrap", *options, suite, tree], check=True)
            built.mkdir()
            for name in ("vmlinuz", "initrd.img"):
                shutil.copy(tree / name, built / name)
            _disk(tree, built / "root.img")
            built.rename(folder)
    return folder


def install(tree):
    """What the machine mounts at /opt: an environment with the checkout's code and what that needs, and the checks."""
    packages = tree / "venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    for distribution in _with_dependencies("sandbox-kernel", "pytest"):
        for file in distribution.files:
            if file.parts[0] != ".." and "_editable_" not in str(file) and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
    shutil.copytree(CHECKOUT / "sandbox_kernel", packages / "sandbox_kernel")
    compileall.compile_dir(packages / "sandbox_kernel", quiet=1)
    shutil.copytree(Path(__file__).parent, tree / "vm")
    programs = tree / "venv/bin"
    programs.mkdir()
    (programs / "python").symlink_to("/usr/bin/python3")
    (tree / "venv/pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    for name, module in {"jupyter": "jupyter_core.command", "jupyter-sandbox": "sandbox_kernel.cli"}.items():
        (programs / name).write_text(f"#!/opt/venv/bin/python\nfrom {module} import main\nmain()\n")
        (programs / name).chmod(0o755)


def run(folder, arguments):
    """Whether the checks passed. The cached disk is left as it was."""
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        tree, image, swap, verdict = (Path(work, name) for name in ("tree", "opt.img", "swap.img", "verdict"))
        install(tree)
        (tree / "vm/arguments").write_text(shlex.join(arguments))
        _disk(tree, image)
        with swap.open("wb") as file:
            file.truncate(1 << 30)
        boot = "root=/dev/vda rw console=ttyS0 panic=-1 systemd.wants=multi-user.target"
        boot += " systemd.run=\"/bin/sh -c 'mount /dev/vdb /opt && sh /opt/vm/inside.sh'\""
        boot += " systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate"
        command = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
        command += ["-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2G", "-snapshot"]
        command += ["-kernel", folder / "vmlinuz", "-initrd", folder / "initrd.img", "-append", boot]
        for disk in (folder / "root.img", image, swap):
            command += ["-drive", f"file={disk},format=raw,if=virtio"]
        for port in (f"file:{CACHE / 'console.log'}", "stdio", f"file:{verdict}"):
            command += ["-serial", port]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=3600)
        return verdict.read_text().strip() == "0"


def main():
    if sys.version_info[:2] not in SUITES:
        sys.exit("No Debian release has this Python. Make .venv with 3.11 or 3.13, by naming it in PYTHON.")
    if not run(system(SUITES[sys.version_info[:2]]), sys.argv[1:]):
        sys.exit(f"The checks did not pass. The machine's console is in {CACHE / 'console.log'}.")


def _with_dependencies(*names):
    found, wanted = {}, list(names)
    while wanted:
        distribution = importlib.metadata.distribution(wanted.pop())
        if distribution.name not in found:
            found[distribution.name] = distribution
            needs = map(Requirement, distribution.requires or [])
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def _disk(tree, image):
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", tree, image, "3G"], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
