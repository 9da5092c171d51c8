"""`doctor --fix`. Stand-ins play root's programs, so the machine is never changed; the bubblewrap is real.

scripts/test-apparmor has the real ones.
"""

import json
import os
import shutil
import sys

import pexpect
import pytest

from sandbox_kernel.cli import maintenance
from sandbox_kernel.engines.bubblewrap import diagnosis, engine
from tests.support import daemons

INSTALL = "apt-get install --yes --no-install-recommends"
SHIPPED = "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"
PROFILE = "/etc/apparmor.d/bwrap-userns-restrict"


class Machine:
    """Its PATH has no bubblewrap, and no real package manager or sudo."""

    def __init__(self, world):
        self.folder, self.log, self.real = world.root / "bin", world.root / "ran", shutil.which("bwrap")
        self.folder.mkdir()
        self.log.touch()
        os.environ["PATH"] = f"{self.folder}:{os.path.dirname(sys.executable)}"
        self.program("sudo", f'PATH={self.folder} exec "$@"')
        self.program("apt-get", f'[ "$1" = update ] && exit 100; ln -s {self.real} {self.folder}')

    def program(self, name, script):
        (self.folder / name).write_text(f'#!/bin/sh\nPATH=/usr/bin:/bin\necho {name} "$*" >>{self.log}\n{script}\n')
        (self.folder / name).chmod(0o755)

    def ran(self):
        return [line for line in self.log.read_text().splitlines() if not line.startswith("sudo")]


@pytest.fixture
def machine(world):
    if diagnosis.is_restricted():
        pytest.skip("here the fix would go on to this machine's real AppArmor")
    return Machine(world)


@pytest.mark.slow
def test_nothing_is_run_without_consent_and_with_it_the_kernel_starts(world, machine):
    def answering(answer):
        with pexpect.spawn("jupyter-sandbox doctor --fix", encoding="utf-8", timeout=120) as terminal:
            terminal.expect_exact("Run them? [y/N]")
            assert f"{INSTALL} bubblewrap" in terminal.before
            terminal.sendline(answer)
            said = terminal.read()
        return terminal.exitstatus, "will start" in said

    assert "doctor --fix" in world.cli("doctor", status=1).stdout
    assert "Add --yes" in world.cli("doctor", "--fix", input="y\n", status=1).stderr
    assert (answering(""), machine.ran()) == ((1, False), [])
    assert (answering("y"), machine.ran()) == ((0, True), ["apt-get update", f"{INSTALL} bubblewrap"])
    healthy = world.cli("doctor", "--fix", "--yes")
    assert ("skip  docker" in healthy.stdout, "FAIL" in healthy.stdout, "--fix" in healthy.stderr) == (
        True,
        False,
        False,
    )
    world.configure(engine="docker")
    broken = world.cli("doctor", "--fix", "--yes", status=1)
    assert ("FAIL  docker" in broken.stdout, "nothing here" in broken.stderr) == (True, True)
    assert len(machine.ran()) == 2


def test_sudo_is_used_where_needed_and_a_failure_ends_the_run(machine, monkeypatch, capfd):
    machine.program("first", "exit 3")
    machine.program("second", "")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert maintenance.offer_fixes([["first", "a b"], ["second"]], True)
    assert machine.log.read_text() == "sudo first a b\nfirst a b\n"
    said = capfd.readouterr().err
    assert ("    sudo first 'a b'\n    sudo second\n" in said, "status 3" in said) == (True, True)
    (machine.folder / "sudo").unlink()
    assert not maintenance.offer_fixes([["second"]], True)
    assert "Ask an administrator" in capfd.readouterr().err


@pytest.mark.slow
def test_as_on_ubuntu_24_04(world, request):
    """In a mount namespace, with throwaway copies of /etc and /usr/share, and no /.dockerenv.

    The folder that holds the restriction's file also makes the kernel refuse the real bubblewrap, until it is lifted.
    """
    daemons.need("unshare", root=True)
    unshare, machine = shutil.which("unshare"), request.getfixturevalue("machine")
    (machine.folder / "bwrap").symlink_to(machine.real)
    (machine.folder / "install").symlink_to("/usr/bin/install")
    machine.program("apt-get", f"mkdir -p {os.path.dirname(SHIPPED)}; echo shipped >{SHIPPED}")
    machine.program("apparmor_parser", 'grep -q shipped "$2" && umount /proc/sys/kernel')
    script = f"""
        given=$PATH; PATH=/usr/bin:/bin:/usr/sbin:/sbin
        mount -t tmpfs none /mnt; cd /mnt; mkdir -p old mnt/etc mnt/share mnt/1 mnt/2
        for top in /*; do
            if [ -L $top ]; then cp -P $top .; elif [ -d $top -a $top != /mnt ]; then mount -m --rbind $top .$top; fi
        done
        pivot_root . old; umount --lazy old
        mount -t overlay none -o lowerdir=/etc,upperdir=/mnt/etc,workdir=/mnt/1 /etc
        mount -t overlay none -o lowerdir=/usr/share,upperdir=/mnt/share,workdir=/mnt/2 /usr/share
        mount -t tmpfs none /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        echo 65534 | tee /proc/sys/kernel/overflowuid >/proc/sys/kernel/overflowgid
        rm -rf /etc/apparmor.d {SHIPPED}; mkdir /etc/apparmor.d
        PATH=$given exec jupyter-sandbox doctor --fix --yes --json
    """
    done = world.run(unshare, "--mount", "--propagation", "private", "/bin/sh", "-ec", script)
    assert machine.ran() == ["apt-get update", f"{INSTALL} apparmor-profiles", f"apparmor_parser --replace {PROFILE}"]
    assert f"install --mode=644 {SHIPPED} {PROFILE}" in done.stderr
    assert json.loads(done.stdout)["ok"]


@pytest.fixture
def ubuntu(machine, tmp_path, monkeypatch):
    """With the restriction, and nothing installed."""
    (tmp_path / "restriction").write_text("1\n")
    (tmp_path / "profiles").mkdir()
    for name, path in {"_RESTRICTION": "restriction", "_PROFILES": "profiles", "_SHIPPED": "shipped"}.items():
        monkeypatch.setattr(diagnosis, name, tmp_path / path)
    for module in (engine, diagnosis):
        monkeypatch.setattr(module, "SYSTEM_PROGRAM", str(tmp_path / "bwrap"))
    return tmp_path


def test_only_what_is_missing_is_proposed_and_never_a_second_profile(ubuntu, machine):
    def proposed(*missing, in_a_container=False):
        return [" ".join(words) for words in diagnosis.repair_commands(str(machine.folder), missing, in_a_container)]

    assert proposed("bubblewrap", "libseccomp")[1] == f"{INSTALL} bubblewrap libseccomp2 apparmor-profiles"
    assert proposed(in_a_container=True) == []
    (ubuntu / "bwrap").touch()
    (ubuntu / "profiles/chrome").write_text("profile chrome /opt/chrome {\n  /usr/bin/bwrap ix,\n}\n")
    (ubuntu / "profiles/vendor").write_text("profile theirs /usr/bin/bwrap flags=(unconfined) {\n  userns,\n}\n")
    assert proposed() == [f"apparmor_parser --replace {ubuntu}/profiles/vendor"]
    (machine.folder / "apt-get").rename(machine.folder / "dnf")
    assert proposed("bubblewrap") == ["dnf install --assumeyes bubblewrap"]
    (machine.folder / "dnf").unlink()
    assert proposed("bubblewrap") == []


def test_condas_bubblewrap_gives_way_to_the_one_that_apparmor_allows(ubuntu, machine, world):
    (world.root / "conda-meta").mkdir()
    for place in (machine.folder, ubuntu):
        (place / "bwrap").symlink_to(machine.real)
    assert engine.find_program(str(machine.folder)) == str(ubuntu / "bwrap")
    (ubuntu / "restriction").write_text("0\n")
    assert engine.find_program(str(machine.folder)) == str(machine.folder / "bwrap")
