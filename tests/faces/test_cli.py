"""`jupyter sandbox`."""

import json
import os
import subprocess

import pexpect
import pytest

from sandbox_kernel import SandboxError


@pytest.mark.usefixtures("no_forks")
def test_create_exec_list_destroy_stop(world):
    assert world.run("jupyter", "sandbox", "list").stdout == "No sandboxes.\n"
    assert world.gateways() == []
    world.cli("create", "box", "--allow-net", "A.test", "--allow-net", "b.test:22", "--memory", "1G")
    done = world.cli("exec", "box", "--", "sh", "-c", "pwd; echo err >&2; touch mine; exit 9", status=9)
    assert (done.stdout, done.stderr) == ("/workspace\n", "err\n")
    assert subprocess.check_output(["jupyter-sandbox", "exec", "box", r"printf '\377\0\033]0;x'"]) == b"\xff\0\x1b]0;x"
    assert "--timeout" in world.cli("exec", "box", "--timeout", "300ms", "sleep 60", status=124).stderr
    (box,) = world.sandboxes()
    assert (box["allow_net"], box["limits"]["memory"]["text"]) == (["a.test", "b.test:22"], "1GiB")
    assert world.cli("list").stdout.splitlines()[1].split()[:4] == ["box", "running", "default", "bubblewrap"]
    assert "a.test, b.test:22" in world.cli("status", "box").stdout

    world.cli("destroy", "box")
    world.cli("create", "box")
    assert world.cli("exec", "box", "ls").stdout == "mine\n"
    assert world.cli("gateway", "stop").stdout == "Stopped the gateway.\n"
    assert (world.gateways(), world.leftovers()) == ([], [])
    assert world.cli("gateway", "stop").stdout == "No gateway is running.\n"


@pytest.mark.slow
def test_mistakes_get_advice_and_change_nothing(world):
    world.cli("create", "box")
    (world.workspace / "file").touch()
    for arguments, status, words in [
        (["create", "box"], 1, "jupyter sandbox destroy box"),
        (["create", "../up"], 1, "is not a name"),
        (["create", "new", "--profile", "defualt"], 1, "Did you mean 'default'?"),
        (["create", "new", "--allow-net", "https://a.test/path"], 1, "write 'a.test:443'"),
        (["create", "new", "--allow-net", "localhost"], 1, "means the sandbox itself"),
        (["create", "new", "--memory", "4"], 1, "needs a unit"),
        (["create", "new", "--lifetime", "9d"], 1, "24h"),
        (["create", "new", "--workspace", "file"], 1, "it is a file"),
        (["exec", "bx\x1b[2J", "true"], 125, r"no sandbox 'bx\x1b[2J'"),
        (["bg", "box", "python", "-m", "http.server"], 2, "put -- before the command"),
        (["exec", "box", "ls", "-l"], 2, "put -- before the command"),
        (["destroy", "bx"], 1, "jupyter sandbox list"),
        (["kernelspec", "add", "--wrap", "pyton3"], 1, "Did you mean 'python3'?"),
        (["kernelspec", "add"], 1, "--replace"),
    ]:
        said = world.cli(*arguments, status=status).stderr
        assert words in said
        assert "Traceback" not in said
    assert [sandbox["name"] for sandbox in world.sandboxes()] == ["box"]


def test_a_guest_cannot_drive_the_terminal(world):
    world.cli("create", "box")
    terminal = pexpect.spawn("jupyter-sandbox", ["exec", "box", r"printf '\033[31mred\033]52;c;eA==\007'"], timeout=60)
    assert terminal.read() == b"\x1b[31mred" + rb"\x1b]52;c;eA==\x07"


@pytest.mark.parametrize("named", [False, True])
def test_the_strongest_settings_layer_wins_and_is_reported(world, named):
    weak, strong = world.root / "weak", world.settings
    weak.mkdir()
    os.environ["JUPYTER_CONFIG_PATH"] = f"{strong.parent}:{weak}"
    (weak / "sandbox.toml").write_text(
        '[profiles.default]\nimage = "weak"\nmemory = "3GiB"\nprocesses = 200\n[ceiling]\nmemory = "2GiB"\n'
    )
    world.configure('[profiles.other]\nimage = "other"\n[ceiling]\nmemory = "9GiB"', image="host", cpus=1)
    if named:
        strong = world.root / "named.toml"
        strong.write_text('[profiles.default]\nimage = "host"\n[profiles.other]\nimage = "other"\n')
        os.environ["JUPYTER_SANDBOX_CONFIG"] = str(strong)
    box = json.loads(world.cli("create", "box", "--json").stdout)
    assert (box["image"], box["origins"]["image"]) == ("host", str(strong))
    assert (box["limits"]["memory"]["text"], box["limits"]["processes"]["value"]) == ("2GiB", 200)
    assert ("cpus" in box["origins"]) is not named
    assert "Docker is not running" in world.cli("create", "other", "--profile", "other", status=1).stderr
    box = json.loads(world.cli("create", "other", "--profile", "other", "--image", "host", "--json").stdout)
    assert box["origins"]["image"] == "the request"


def test_status_does_not_ascribe_a_granted_host_to_the_settings_file(world):
    world.configure(allow_net=["written.test"])
    world.cli("create", "box")
    world.cli("net", "allow", "box", "granted.test")
    rows = [" ".join(row.split()) for row in world.cli("status", "box").stdout.splitlines() if ".test" in row]
    assert rows == [f"allow_net written.test (set in {world.settings})", "also allowed granted.test"]


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("exec box 'echo hi' > /dev/full", 1, "Error: [Errno 28] No space left on device\n"),
        ("list > /dev/full", 1, "Error: [Errno 28] No space left on device\n"),
        ("exec box 'echo hi; exit 3' >&-", 3, ""),
        ("exec -i box cat <&-", 0, ""),
    ],
)
def test_a_full_or_closed_standard_stream_causes_no_traceback(world, line, status, said):
    world.cli("create", "box")
    assert world.run("sh", "-c", f"jupyter-sandbox {line}", status=status).stderr == said


def test_a_folder_whose_name_is_not_utf8_is_named_in_the_refusal(world):
    (folder := world.workspace / os.fsdecode(b"caf\xe9")).mkdir()
    assert "caf" in world.cli("create", "box", "--workspace", ".", cwd=folder, status=1, env=world.env).stderr
    with pytest.raises(SandboxError, match=r"The path '.*caf.*' is not valid UTF-8"):
        world.kernel(cwd=folder)
