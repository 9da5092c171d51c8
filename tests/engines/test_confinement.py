"""What a guest can see and do, on every engine."""

import os
import socket
import sys
from pathlib import Path

import pytest

from tests.support.web import Site

CANARY = "CANARY"


@pytest.fixture(scope="module")
def kernel(shared_world):
    world = shared_world
    (world.home / "secret.txt").write_text(CANARY)
    (world.workspace / "data.txt").write_text("mine")
    (world.home / ".config/pip").mkdir(parents=True)
    (world.home / ".config/pip/pip.conf").write_text(f"[global]\nextra-index-url = https://u:{CANARY}@m.test/simple\n")
    for name in ("JUPYTER_TOKEN", "JUPYTERHUB_API_TOKEN", "JPY_API_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        os.environ[name] = CANARY
    os.environ.update(PIP_INDEX_URL=f"https://u:{CANARY}@m.test/simple", PASSED="on purpose", JPY_PARENT_PID="12345")
    world.configure("env = { SET = 'here' }", pass_env=["PASSED"])
    return world.kernel()


def test_the_workspace_is_the_working_directory_and_has_three_names(kernel, shared_world):
    assert kernel.value("os.getcwd()") == str(shared_world.workspace)
    for path in (
        "data.txt",
        "/workspace/data.txt",
        f"{shared_world.workspace}/data.txt",
        "~/project/data.txt",
    ):
        assert kernel.value(f"open(os.path.expanduser({path!r})).read()") == "mine"


def test_the_rest_of_the_home_folder_is_not_there(kernel, shared_world):
    for path in (
        "../secret.txt",
        shared_world.home / "secret.txt",
        shared_world.settings,
        "/workspace/../secret.txt",
    ):
        assert kernel.error(f"open({str(path)!r})") == "FileNotFoundError"
    assert kernel.value(f"os.listdir({str(shared_world.home)!r})") == ["project"]


def test_files_that_the_guest_writes_belong_to_the_user(kernel, shared_world):
    kernel.ok("import os; os.makedirs('made'); open('made/file', 'w').write('guest'); open('data2.txt', 'w').close()")
    for name in ("made", "made/file"):
        found = (shared_world.workspace / name).stat()
        assert (found.st_uid, found.st_gid) == (os.getuid(), os.getgid())
    (shared_world.workspace / "made/file").write_text("host")
    (shared_world.workspace / "private").touch(0o600)
    assert kernel.value("open('made/file').read(), open('private', 'a').write('x')") == ("host", 1)


def test_home_and_tmp_are_writable_and_the_image_is_not(kernel):
    for path in ("~/file", "/tmp/file", "/dev/shm/file"):
        assert kernel.error(f"open(os.path.expanduser({path!r}), 'w').close()") is None
    packages = kernel.value("os.path.dirname(ipykernel.__file__)", "import os, ipykernel")
    for path in ("/file", "/usr/file", "/etc/file", "/etc/passwd", f"{packages}/file"):
        assert kernel.error(f"open({path!r}, 'a')") in ("OSError", "PermissionError"), path
    assert not Path(packages, "file").exists()


def test_the_guest_is_not_root_and_has_no_privileges(kernel, engine):
    assert kernel.value("os.getuid()") != 0
    assert kernel.value("pwd.getpwuid(os.getuid()).pw_name", "import os, pwd") == "sandbox"
    status = dict(line.split(":", 1) for line in kernel.value("open('/proc/self/status').read()").splitlines())
    assert [int(status[key], 16) for key in ("CapEff", "CapPrm", "CapBnd")] == [0, 0, 0]
    assert kernel.value("ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)", "import ctypes") == 1  # PR_GET_NO_NEW_PRIVS
    assert engine == "gvisor" or int(status["Seccomp"]) == 2


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "podman", "kubernetes")
def test_what_only_root_may_touch_stays_out_of_reach(kernel):
    assert kernel.error("open('/proc/version').read()") is None
    assert kernel.error("open('/proc/vmallocinfo').read(1)") in ("PermissionError", "FileNotFoundError")
    assert kernel.error("open('/etc/shadow')") in ("PermissionError", "FileNotFoundError")
    assert kernel.value("os.stat('/dev/null').st_uid != os.getuid()")


def test_no_token_or_password_gets_in(kernel):
    everything = kernel.value(
        "[open(p, 'rb').read() for kind in ('environ', 'cmdline') for p in glob.glob(f'/proc/[0-9]*/{kind}') "
        "if os.access(p, os.R_OK)]",
        "import glob, os",
    )
    assert b"PASSED=on purpose" in b"".join(everything)
    assert b"SET=here" in b"".join(everything)
    assert b"PIP_INDEX_URL=https://m.test/simple" in b"".join(everything)
    assert CANARY.encode() not in b"".join(everything)
    assert CANARY not in kernel.ok("!pip config list; grep -rs CANAR /run/sandbox /etc/pip.conf ~").stdout


def test_the_guest_does_not_have_jupyters_key(kernel):
    theirs = kernel.value("get_ipython().kernel.session.key")
    assert theirs not in (b"", kernel.manager.session.key)


def test_the_hosts_processes_are_invisible(kernel):
    commands = kernel.value("[open(p).read() for p in glob.glob('/proc/[0-9]*/cmdline')]", "import glob")
    assert any("ipykernel_launcher" in command for command in commands)
    assert not any("sandbox_kernel.gateway" in command or "pytest" in command for command in commands)


def test_the_only_network_is_the_sandboxes_own_loopback(kernel, engine):
    unused = ["eth0"] * (engine == "kubernetes")  # test_kubernetes_starts.py shows that it leads nowhere
    assert kernel.value("[name for _, name in socket.if_nameindex()]", "import socket") == ["lo", *unused]
    kernel.ok("inner = socket.create_server(('127.0.0.1', 0)); socket.create_connection(inner.getsockname())")
    with Site() as site, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0sandbox-test-{site.port}")
        abstract.listen()
        assert kernel.error(f"socket.create_connection(('127.0.0.1', {site.port}))") == "ConnectionRefusedError"
        assert kernel.error(f"socket.socket(socket.AF_UNIX).connect({abstract.getsockname()!r})") is not None
        assert site.seen == []


@pytest.mark.engines("bubblewrap")
def test_the_system_call_filter(kernel, shared_world):
    kernel.ok(
        "import ctypes, errno, fcntl, os, pty, socket\n"
        "libc = ctypes.CDLL(None, use_errno=True)\n"
        "def outcome(result): return errno.errorcode[ctypes.get_errno()] if result < 0 else 'ok'\n"
        "_, terminal = pty.openpty()"
    )
    expected = {
        "libc.unshare(0x10000000)": "EPERM",
        "libc.syscall(425, 1, 0)": "EPERM",  # io_uring_setup
        "libc.syscall(435, 0, 0)": "ENOSYS",  # clone3
        "libc.ioctl(terminal, ctypes.c_ulong(0x5412), b'x')": "EPERM",  # TIOCSTI
        "libc.ioctl(terminal, ctypes.c_ulong(0x1_0000_5412), b'x')": "EPERM",
        "libc.ioctl(terminal, ctypes.c_ulong(0x5413), ctypes.create_string_buffer(8))": "ok",  # TIOCGWINSZ
        "libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0)": "ENOSYS",
        "libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0)": "ENOSYS",
        "libc.socket(socket.AF_INET6, socket.SOCK_STREAM, 0)": "ok",
        "libc.chmod(b'data.txt', 0o644)": "ok",
        "libc.chmod(b'data.txt', 0o4755)": "EPERM",
        "libc.open(b'setuid', os.O_CREAT | os.O_WRONLY, 0o4755)": "EPERM",
    }
    assert {call: kernel.value(f"outcome({call})") for call in expected} == expected
    assert (shared_world.workspace / "data.txt").stat().st_mode & 0o7777 == 0o644


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman")
@pytest.mark.not_on("kubernetes", "it has no host image")
def test_the_users_own_packages_work(kernel):
    import numpy

    assert kernel.value("numpy.__file__, float(numpy.linalg.det(numpy.eye(300)))", "import numpy") == (
        numpy.__file__,
        1,
    )
    assert kernel.value("sys.version") == sys.version
    assert kernel.ok("![[ -d . ]] && echo bash").stdout.strip() == "bash"
    result = kernel.ok("import pandas\npandas.DataFrame({'a': [1, 2]}).plot();")
    assert "image/png" in result.of("display_data")[0]["data"]


@pytest.mark.engines("docker-image", "kubernetes")
def test_a_named_image_brings_its_own_python_and_variables(kernel):
    assert kernel.value("ipykernel.__file__", "import ipykernel").startswith("/usr/lib/python3/")
    assert kernel.value("os.environ['FROM_IMAGE']") == "yes"
    assert kernel.value(f"os.path.exists({sys.prefix + '/pyvenv.cfg'!r})") is False


def test_killing_every_process_spares_the_agent(kernel):
    kernel.ok("import os, signal; os.kill(1, signal.SIGTERM); os.kill(1, signal.SIGINT)")
    assert kernel.ok("%sandbox exec echo alive").stdout == "alive\n"
