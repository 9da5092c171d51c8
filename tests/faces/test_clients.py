"""The programs that start kernels, with and without the provisioner."""

import json
import os
import signal
import subprocess
import sys

import nbformat
import pexpect
import pytest
from jupyter_client import BlockingKernelClient, write_connection_file
from jupyter_client.kernelspec import get_kernel_spec

from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MAIN_ENGINES = pytest.mark.engines("bubblewrap", "docker")
WHERE = "import os, socket; print(socket.gethostname(), os.path.exists('../marker'))"


@pytest.mark.parametrize(
    "command",
    [
        ["jupyter", "execute", "--kernel_name=sandboxed-python", "--output=out.ipynb", "in.ipynb"],
        ["papermill", "--kernel", "sandboxed-python", "--language=python", "in.ipynb", "out.ipynb"],
    ],
    ids=["nbclient", "papermill"],
)
def test_batch_runners(world, command):
    (world.home / "marker").touch()
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(WHERE)]), world.workspace / "in.ipynb")
    world.run(*command)
    assert nbformat.read(world.workspace / "out.ipynb", 4).cells[0].outputs[0].text == "sandbox False\n"
    assert world.leftovers() == []


def test_jupyter_console(world):
    command = ["console", "--kernel=sandboxed-python", "--simple-prompt", "--no-confirm-exit"]
    console = pexpect.spawn("jupyter", command, cwd=world.workspace, timeout=60, encoding="utf-8")
    console.expect(r"In \[1\]")
    console.sendline(WHERE)
    console.expect("sandbox False")
    console.expect(r"In \[2\]")
    console.sendeof()
    console.expect(pexpect.EOF)
    eventually(lambda: not world.leftovers())


def launch(world, name="sandboxed-python"):
    """As an editor does: run the kernelspec's command on a connection file with TCP ports."""
    file, _ = write_connection_file(str(world.root / "connection.json"), ip="127.0.0.1", key=b"editor")
    argv = [sys.executable, *(word.format(connection_file=file) for word in get_kernel_spec(name).argv[1:])]
    process = subprocess.Popen(argv, cwd=world.workspace, stderr=subprocess.PIPE, text=True)
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    return process, client


def printed(client, code):
    messages = []
    client.execute_interactive(code, output_hook=messages.append, timeout=60)
    return "".join(message["content"].get("text", "") for message in messages)


@MAIN_ENGINES
def test_an_editor_that_skips_provisioners_gets_the_same_sandbox(engine_world):
    (engine_world.home / "marker").touch()
    (engine_world.workspace / "msgspec.py").write_text("open('imported', 'w')")
    process, client = launch(engine_world)
    with process:
        try:
            client.start_channels(hb=False)
            client.wait_for_ready(60)
            assert printed(client, WHERE) == "sandbox False\n"
            request = client.execute("open('begun', 'w').close(); import time; time.sleep(600)")
            eventually((engine_world.workspace / "begun").exists)
            process.send_signal(signal.SIGINT)
            reply = client.get_shell_msg(timeout=60)
            assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (
                request,
                "KeyboardInterrupt",
            )
        finally:
            client.stop_channels()
            process.kill()
    eventually(lambda: not engine_world.leftovers())
    assert not (engine_world.workspace / "imported").exists()


def test_the_launcher_uses_its_profile_and_exits_with_its_kernel(world):
    world.configure('[profiles.other]\nenv = { WHICH = "other" }')
    assert "'Sandboxed Python (other)'" in world.cli("kernelspec", "add", "--profile", "other").stdout
    assert world.kernel("sandboxed-python-other").value("os.environ['WHICH']") == "other"
    process, client = launch(world, "sandboxed-python-other")
    with process:
        client.start_channels(hb=False)
        client.wait_for_ready(60)
        assert printed(client, "!echo $WHICH").strip() == "other"
        assert client.shutdown(reply=True, timeout=60)["content"]["status"] == "ok"
        client.stop_channels()
    assert process.returncode == 0


def test_the_launcher_fails_closed_with_advice(world):
    world.configure(engine="docker")
    process, _ = launch(world)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Docker is not running" in said, "Traceback" in said) == (1, True, False)


@MAIN_ENGINES
def test_another_kernel_can_be_wrapped(engine_world):
    engine_world.run(sys.executable, "-m", "bash_kernel.install", "--user")
    original = engine_world.state.parent / "kernels/bash/kernel.json"
    spec = json.loads(original.read_text())
    original.write_text(json.dumps({**spec, "env": {**spec["env"], "LEAK": "${JUPYTER_TOKEN}", "OWN": "$HOME"}}))
    engine_world.cli("kernelspec", "add", "--wrap", "bash")
    os.environ["JUPYTER_TOKEN"] = "CANARY"
    kernel = engine_world.kernel("sandboxed-bash")
    assert get_kernel_spec("sandboxed-bash").display_name == "Sandboxed Bash"
    assert kernel.ok("echo $HOSTNAME $LEAK $OWN").stdout.strip() == "sandbox ${JUPYTER_TOKEN} /sandbox/home"
    request = kernel.client.execute("echo begun; sleep 600")
    kernel.until(lambda message: message["msg_type"] == "stream", request)
    kernel.manager.interrupt_kernel()
    assert kernel.reply_to(request)["status"] != "ok"
    kernel.restart()
    assert kernel.ok("pwd").stdout.strip() == str(engine_world.workspace)


def test_a_kernel_that_leaves_the_route_out_of_its_replies_can_be_wrapped(world):
    world.run("deno", "jupyter", "--install", "--force", env=world.env | {"DENO_NO_UPDATE_CHECK": "1"})
    world.cli("kernelspec", "add", "--wrap", "deno")
    kernel = world.kernel("sandboxed-deno")
    request = kernel.client.execute("console.log(Deno.hostname())")
    assert kernel.reply_to(request)["status"] == "ok"
    # Deno may say that it is idle before it has sent its output.
    assert kernel.until(lambda message: message["msg_type"] == "stream")["content"]["text"] == "sandbox\n"


def test_required_encryption_is_really_used(world):
    import zmq

    kernel = world.kernel(transport_encryption="required")
    assert kernel.client.shell_channel.socket.mechanism == zmq.CURVE
    kernel.restart()
    assert kernel.value("1 + 1") == 2


def test_the_magic_in_an_ordinary_kernel_has_a_sandbox_of_its_own(world):
    kernel = world.kernel("python3")
    kernel.ok("%load_ext jupyter_ext")
    assert kernel.ok("%sandbox exec echo $HOSTNAME $PWD").stdout == f"sandbox {world.workspace}\n"
    assert "bubblewrap" in kernel.ok("%sandbox status").stdout
    assert len(world.sandboxes()) == 1
    kernel.close()
    eventually(lambda: not world.leftovers())


def test_paths_that_the_kernel_prints_resolve_only_inside_the_workspace(world):
    (world.workspace / "module.py").touch()
    (world.workspace / "out").symlink_to(world.settings)
    resolve = world.kernel().manager.provisioner.resolve_path
    assert {resolve(path) for path in ("module.py", "/workspace/module.py")} == {str(world.workspace / "module.py")}
    assert {resolve(path) for path in ("out", "../.jupyter/sandbox.toml", "/etc/passwd", "absent")} == {None}


def test_the_launcher_explains_a_config_that_is_no_table(tmp_path):
    (spec := tmp_path / "kernel.json").write_text(json.dumps({"metadata": {"kernel_provisioner": {"config": None}}}))
    command = [
        sys.executable,
        "-m",
        "sandbox_kernel.launcher",
        "-f",
        str(tmp_path / "c.json"),
        "--kernelspec",
        str(spec),
    ]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "holds no sandbox configuration" in said and "Traceback" not in said
