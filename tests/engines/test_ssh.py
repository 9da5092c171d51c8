"""OpenSSH's own ssh, scp and sftp, with `jupyter sandbox ssh` as their ProxyCommand."""

import contextlib
import os
import select
import socket
import subprocess
import sys

import pexpect
import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.wire.records import PROXY_PORT
from tests.support import daemons, ports
from tests.support.ports import ECHO, GREETER, WEB
from tests.support.waiting import eventually

HOST = "Box.sandbox"
slow, once = pytest.mark.slow, pytest.mark.engines("bubblewrap")


class Client:
    """It reads only the settings that the command printed."""

    def __init__(self, world, box):
        self.world, self.box, self.folder = world, box, world.root / "client"
        self.folder.mkdir()
        self.config = self.folder / "config"
        self.config.write_text(world.cli("ssh", "--print-config").stdout + "    GlobalKnownHostsFile /dev/null\n")

    def words(self, program, *arguments):
        return [program, "-F", *map(str, (self.config, *arguments))]

    def __call__(self, *arguments, status=0, input=b"", **options):
        words = self.words(*arguments)
        done = subprocess.run(words, input=input, capture_output=True, cwd=self.folder, timeout=120, **options)
        assert status in (None, done.returncode), done.stderr
        return done

    @contextlib.contextmanager
    def holding(self, *arguments):
        """A connection that has been set up, and is killed at the end."""
        words = self.words("ssh", *arguments, HOST, "echo up; exec sleep 1234")
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as ssh:
            try:
                assert ssh.stdout.readline() == b"up\n", ssh.stderr.read()
                yield ssh
            finally:
                ssh.kill()


@pytest.fixture(scope="module")
def client(shared_world):
    daemons.need("ssh")
    with Sandbox.create("Box", workspace=shared_world.workspace, allow_net=[]) as box:
        ports.serve(box)
        yield Client(shared_world, box)


def is_running(box, command):
    return command in box.exec("cat /proc/*/cmdline").stdout.replace("\0", " ")


def unix(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(path))
    return connection


@once
def test_a_command_has_its_input_its_two_outputs_and_its_status(client):
    data, sent = os.urandom(5 << 20), "-oSetEnv=GIVEN=yes LC_ALL=xx_XX"
    done = client("ssh", sent, HOST, "cat; echo $GIVEN $LC_ALL $PWD >&2; exit 7", input=data, status=7)
    assert (done.stdout == data, done.stderr.decode()) == (True, f"yes {client.box.status().cwd}\n")


@slow
@pytest.mark.engines("bubblewrap", "docker-image", "kubernetes")  # which has another Python, and no OpenSSH
def test_scp_copies_a_tree_in_and_out(client):
    files = {"empty": b"", "deep/er/large": os.urandom(3 << 20), "a b $(c) é": b"odd"}
    files |= {f"many/{number}": b"%d" % number for number in range(120)}
    for name, data in files.items():
        (path := client.folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    os.chmod(client.folder / "tree/empty", 0o750)
    os.utime(client.folder / "tree/empty", (1e9, 1e9))
    client("scp", "-rp", "tree", f"{HOST}:/tmp/tree")
    (empty,) = client.box.ls("/tmp/tree/empty")
    assert (empty.mode, empty.modified) == (0o750, 1e9)
    client("scp", "-r", f"{HOST}:/tmp/tree", "back")
    back = client.folder / "back"
    assert {str(path.relative_to(back)): path.read_bytes() for path in back.rglob("*") if path.is_file()} == files


@slow
@once
def test_sftp_works_on_the_sandboxs_files_and_never_the_hosts(client):
    canary = client.world.home / "canary"
    canary.write_text("CANARY")
    (client.folder / "note").write_text("first")
    (client.folder / "longer").write_text("first, and more")
    script = f"""
        mkdir d
        put -f note d/a
        reput longer d/a
        rename d/a d/b
        ln -s b d/soft
        ln d/b d/hard
        chmod 600 d/b
        put note d/c
        -rename -l d/c d/b
        rm d/c
        get d/soft through
        ls -l d
        df
        -rmdir d
        -get {canary} stolen
        ln -s {canary} lure
        -get lure stolen
        -put note lure
        -put note /usr/planted
    """
    done = client("sftp", "-b", "-", HOST, input=script.encode())
    assert client.box.exec("cd d; ls; readlink soft; stat -c '%a %h' b").stdout == "b\nhard\nsoft\nb\n600 2\n"
    assert (client.folder / "through").read_text() == "first, and more"
    assert b"-rw-------" in done.stdout and b"%Capacity" in done.stdout and b"Permission denied" in done.stderr
    assert (canary.read_text(), (client.folder / "stolen").exists()) == ("CANARY", False)
    assert not os.path.exists("/usr/planted")


@slow
@once
def test_scp_by_its_old_protocol_too_starts_in_the_workspace(client):
    (client.folder / "old").write_text("old")
    client("scp", "-O", "old", f"{HOST}:")
    client("scp", "old", f"{HOST}:~/new")
    assert client.box.exec("cat old new").stdout == "oldold"


@slow
@once
def test_a_terminal_follows_its_size_and_drops_control_strings(client):
    """Through the command itself, which starts ssh."""
    words = ["ssh", "Box", "-F", "/dev/null"]
    terminal = pexpect.spawn(
        "jupyter-sandbox", words, dimensions=(30, 100), timeout=60, env={**os.environ, "TERM": "vt220"}
    )
    with contextlib.closing(terminal):
        terminal.sendline(r"printf '\033]52;c;Q0FOQVJZ\a'; echo $TERM $(stty size)")
        terminal.expect("vt220 30 100")
        assert b"\x1b]52" not in terminal.before
        terminal.setwinsize(40, 120)
        terminal.sendline("until stty size | grep 40; do sleep 0.05; done; echo sleep$((1))ng; sleep 999")
        terminal.expect("40 120.*sleep1ng")
        eventually(lambda: is_running(client.box, "sleep 999"))
        terminal.sendintr()
        terminal.sendline("exit 9")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 9


@slow
@once
def test_with_no_terminal_a_shell_reads_its_script_and_hears_of_blocked_hosts(client):
    script = b"python -c 'import urllib.request as r; r.urlopen(\"http://blocked.test\")' 2>/dev/null; echo $?"
    done = client("ssh", "-T", HOST, input=script)
    assert done.stdout == b"1\n" and b"Blocked: blocked.test:80" in done.stderr


@once
def test_local_forwarding_and_hanging_up(client):
    paths = {port: client.folder / f"{port}.sock" for port in (ECHO, GREETER, WEB)}
    with client.holding(*(f"-L{path}:localhost:{port}" for port, path in paths.items())):
        with unix(paths[GREETER]) as greeter, unix(paths[ECHO]) as echo:
            assert greeter.recv(99) == b"220 hello\r\n"
            echo.sendall(data := os.urandom(4 << 20))
            echo.shutdown(socket.SHUT_WR)
            assert echo.makefile("rb").read() == data
        for agent, status in ((b"Mozilla/5.0", b"403"), (b"curl/8", b"200")):
            with unix(paths[WEB]) as web:
                web.sendall(b"GET / HTTP/1.1\r\nUser-Agent: %s\r\n\r\n" % agent)
                assert web.makefile("rb").read().split()[1] == status
        assert "Mozilla" not in client.box.exec("cat /tmp/heard").stdout
        assert is_running(client.box, "sleep 1234")
    eventually(lambda: not is_running(client.box, "sleep 1234"))


@slow
@once
def test_hanging_up_ends_a_command_that_has_not_read_its_input(client):
    words = client.words("ssh", HOST, "echo up; exec sleep 4321")
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as ssh:
        assert ssh.stdout.readline() == b"up\n"
        os.set_blocking(ssh.stdin.fileno(), False)
        while select.select([], [ssh.stdin], [], 0.5)[1]:
            ssh.stdin.write(bytes(65536))
        assert is_running(client.box, "sleep 4321")
        ssh.kill()
    eventually(lambda: not is_running(client.box, "sleep 4321"))


@slow
@once
def test_forwarding_leads_only_to_the_sandboxs_loopback(client):
    assert client("ssh", "-W", f"127.0.0.1:{ECHO}", HOST, input=b"there").stdout == b"there"
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        refusals = {
            f"localhost:{decoy.getsockname()[1]}": b"Nothing listens on port",
            f"localhost:{PROXY_PORT}": b"own way out",
            f"other.test:{ECHO}": b"Only the sandbox's own localhost",
        }
        for target, said in refusals.items():
            assert said in client("ssh", "-W", target, HOST, status=255).stderr
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
        free = decoy.getsockname()[1]
    holding = client.holding("-oExitOnForwardFailure=yes", f"-D127.0.0.1:{free}")
    with holding, socket.create_connection(("127.0.0.1", free), timeout=30) as socks:
        socks.sendall(b"\4\1" + GREETER.to_bytes(2) + bytes([127, 0, 0, 1, 0]))
        assert socks.makefile("rb").read(19)[8:] == b"220 hello\r\n"


@slow
@once
def test_nothing_of_the_hosts_is_forwarded(client):
    path, back = client.folder / "agent.sock", client.folder / "back.sock"
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL))
        stack.callback(agent.terminate)
        eventually(path.exists)
        for remote in (f"0:{path}", f"{back}:{path}"):
            done = client("ssh", "-oExitOnForwardFailure=yes", "-R", remote, HOST, "sleep 60", status=255)
            assert b"remote port forwarding failed" in done.stderr and not back.exists()
        env = {**os.environ, "SSH_AUTH_SOCK": str(path), "DISPLAY": ":77"}
        arguments = (
            "-A",
            "-Y",
            "-oXAuthLocation=/bin/true",
            "-oIdentityAgent=SSH_AUTH_SOCK",
            "-oPubkeyAuthentication=no",
        )
        done = client("ssh", *arguments, HOST, "echo [$SSH_AUTH_SOCK$DISPLAY]", env=env)
        assert done.stdout == b"[]\n" and b"X11 forwarding request failed" in done.stderr


@slow
@once
def test_mistakes_and_a_sandbox_that_ends(client):
    assert b"There is no sandbox" in client("ssh", "none.sandbox", "true", status=255).stderr
    assert "this is a ProxyCommand" in client.world.cli("ssh", "Box", input="", status=255).stderr
    hidden = "import sys; sys.modules['asyncssh'] = None; from sandbox_kernel.cli import main; main()"
    assert "sandbox-kernel[ssh]" in client.world.run(sys.executable, "-c", hidden, "ssh", "Box", status=255).stderr
    key = client.world.state / "ssh/host_key"
    assert key.stat().st_mode & 0o777 == 0o600 and client.box.exec(["cat", str(key)]).exit_code
    kept = key.read_bytes()
    key.write_text("damaged")
    assert f"Remove {key.parent}" in client.world.cli("ssh", "--print-config", status=255).stderr
    key.write_bytes(kept)
    with client.holding() as ssh:
        client.box.destroy()
        assert ssh.wait(30) == 125 and b"The sandbox was destroyed." in ssh.stderr.read()
