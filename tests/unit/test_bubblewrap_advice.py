"""The advice for a refused bubblewrap, in the surroundings that no test here can start."""

import re

import pytest

from sandbox_kernel.engines.bubblewrap.diagnosis import Container, find_container, hint_for_refusal

NO_NAMESPACE = "bwrap: No permissions to create a new namespace"
NO_PROC = "bwrap: Can't mount proc on /newroot/proc: Operation not permitted"
NO_MOUNT = "bwrap: Failed to make / slave: Permission denied"
NO_RIGHTS = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"
NO_ROOM = "bwrap: Creating new namespace failed: nesting depth or /proc/sys/user/max_*_namespaces exceeded (ENOSPC)"
OURS = "sandbox-kernel-nested"


@pytest.mark.parametrize(
    ("said", "filters_calls", "masks_proc", "apparmor", "named"),
    [
        (NO_NAMESPACE, True, True, "docker-default", ["seccomp", "systempaths", "apparmor"]),
        (NO_NAMESPACE, True, False, OURS, ["seccomp"]),
        (NO_MOUNT, True, False, "docker-default", ["apparmor"]),
        (NO_MOUNT, False, True, "docker-default", ["systempaths", "apparmor"]),
        (NO_PROC, True, True, OURS, ["systempaths"]),
        (NO_RIGHTS, True, False, "", ["apparmor"]),
        (NO_ROOM, True, False, "", []),
        (NO_NAMESPACE, False, False, "", []),
    ],
)
def test_it_names_all_that_is_left_to_do_and_nothing_else(said, filters_calls, masks_proc, apparmor, named):
    advice = hint_for_refusal(said, Container(False, filters_calls, masks_proc, apparmor))
    assert re.findall(r"--security-opt (\w+)=", advice) == named
    assert ("user.max_user_namespaces" in advice) == (not named)


def test_a_pod_is_told_in_its_own_words():
    advice = hint_for_refusal(NO_PROC, Container(True, False, True, "cri-containerd.apparmor.d"))
    assert re.findall(r"seccompProfile|procMount|appArmorProfile|--\w+", advice) == ["procMount", "appArmorProfile"]


def test_another_error_is_not_blamed_on_the_container():
    said = "bwrap: Can't find source path /data/namespace/hostname: Permission denied"
    assert hint_for_refusal(said, Container(False, True, True, "docker-default")) is None


def test_reading_a_container_from_its_files(tmp_path):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    write("proc/self/status", "Seccomp:\t0\nSeccomp_filters:\t2\n")
    write("proc/self/mountinfo", "1 0 0:1 / /proc rw\n2 1 0:2 / /proc/sys/fs/binfmt_misc rw\n")
    write("proc/self/attr/current", "unconfined\n")
    assert find_container(tmp_path) is None
    write(".dockerenv", "")
    assert find_container(tmp_path) == Container(False, False, False, "")
    write("dev/termination-log", "")
    write("proc/self/status", "Seccomp:\t2\n")
    write("proc/self/mountinfo", "1 0 0:1 / /proc rw\n2 1 0:2 /null /proc/kcore rw\n")
    write("proc/self/attr/apparmor/current", "docker-default (enforce)\n")
    assert find_container(tmp_path) == Container(True, True, True, "docker-default")
