"""Running out of memory, processes, CPU and disk, on every engine."""

import os
import re

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.waiting import eventually

MAIN_ENGINES = pytest.mark.engines("bubblewrap", "docker", "kubernetes")


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")
def test_running_out_of_memory_is_explained_and_the_controls_answer(engine_world):
    engine_world.configure(memory="400M", cpus=0.9)
    kernel = engine_world.kernel()
    assert kernel.value("len(bytearray(b'x') * 50_000_000)") == 50_000_000
    request = kernel.begin("import time\nhog = []\nfor _ in range(40): hog.append(b'x' * 50_000_000); time.sleep(0.02)")
    notice = kernel.until(lambda message: "[sandbox]" in message["content"].get("text", ""), request)["content"]
    assert notice["name"] == "stdout"
    assert "ran out of memory" in notice["text"]
    assert "400MiB" in notice["text"]
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart()
    kernel.begin("while True: pass")
    assert [sandbox["state"] for sandbox in engine_world.sandboxes()] == ["running"]
    kernel.manager.shutdown_kernel(now=True)
    assert engine_world.sandboxes() == []


@pytest.mark.slow
@MAIN_ENGINES
def test_memory_taken_by_files_does_not_outlast_the_kernel_that_it_killed(engine_world):
    engine_world.configure(memory="400M")
    kernel = engine_world.kernel()
    kernel.ok(
        "import os, time, multiprocessing.shared_memory as sm; open(os.path.expanduser('~/kept'), 'w').close()\n"
        "block = sm.SharedMemory(create=True, size=200 << 20); block.buf[::4096] = bytes(51200); time.sleep(1)"
    )
    kernel.client.execute(
        "with open('/tmp/big', 'wb') as f:\n  for _ in range(300): f.write(bytes(1 << 20))\ntime.sleep(60)"
    )
    eventually(lambda: not kernel.manager.is_alive(), 30)
    kernel.restart()
    assert kernel.value("os.path.exists('/tmp/big'), os.path.exists(os.path.expanduser('~/kept'))") == (False, True)


@pytest.mark.engines("bubblewrap", "docker", "podman", "kubernetes")
def test_a_child_that_is_killed_for_memory_is_explained(engine_world):
    engine_world.configure(memory="300M")
    kernel = engine_world.kernel()
    hog = "!python -c \"import time; hog = b'x' * {}_000_000; time.sleep(1)\""
    assert kernel.ok(hog.format(20)).stdout == ""
    assert "ran out of memory and lost a process: its limit is 300MiB" in kernel.ok(hog.format(500)).stdout


@pytest.mark.engines("gvisor")
def test_too_many_processes_on_gvisor_are_explained(engine_world):
    engine_world.configure(processes=64)
    kernel = engine_world.kernel()
    assert (
        kernel.ok("import subprocess; children = [subprocess.Popen(['sleep', '600']) for _ in range(10)]").stdout == ""
    )
    request = kernel.begin("children += [subprocess.Popen(['sleep', '600']) for _ in range(600)]")
    notice = kernel.until(lambda message: "[sandbox]" in message["content"].get("text", ""), request)
    assert "ran out of processes" in notice["content"]["text"]


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "podman")
@pytest.mark.not_on("kubernetes", "there the box ends, as test_kubernetes.py sees")
def test_running_out_of_processes_is_explained_and_the_controls_answer(engine_world):
    engine_world.cli("create", "neighbour")
    engine_world.configure(processes=100)
    kernel = engine_world.kernel()
    start = "for _ in range({}): children.append(subprocess.Popen(['sleep', '600']))"
    assert kernel.ok(f"import subprocess, time; children = []\n{start.format(10)}").stdout == ""
    result = kernel.run(start.format(200))
    assert result.reply["ename"] == "BlockingIOError"
    assert "ran out of processes: its limit is 100" in result.stdout
    assert kernel.value("len(children)") < 100

    request = kernel.begin(f"while True:\n  try:\n    {start.format(1)}\n  except OSError: time.sleep(0.01)")
    assert engine_world.cli("exec", "neighbour", "echo on").stdout == "on\n"
    kernel.manager.interrupt_kernel()
    assert kernel.reply_to(request)["ename"] == "KeyboardInterrupt"
    assert "100, " in kernel.ok("%sandbox status").stdout
    refusal = engine_world.json("exec", kernel.manager.kernel_id, "true", status=125)["error"]
    assert refusal["reason"] == "sandbox_busy"


@pytest.mark.slow
@pytest.mark.engines("bubblewrap", "docker", "podman", "kubernetes")
def test_the_cpu_limit_reaches_the_box(engine_world):
    engine_world.configure(cpus=0.5)
    with Sandbox.create() as box:
        if not box.status().limits["cpus"].enforced:
            assert box.exec(["python", "-c", "import os; print(len(os.sched_getaffinity(0)))"]).stdout == "1\n"
            return
        # Being busy elsewhere can only lower this share.
        spin = "import time; a, b = time.process_time(), time.monotonic()\nwhile time.monotonic() - b < 2: pass"
        share = "print((time.process_time() - a) / (time.monotonic() - b))"
        assert float(box.exec(["python", "-c", f"{spin}\n{share}"]).stdout) < 0.6


FILL = """
import itertools, os, time
for n in itertools.count():
    with open(os.path.expanduser(f'{folder}/part{{n}}'), 'wb') as file: file.write(os.urandom(1 << 20))
    time.sleep(0.02)
"""


@pytest.mark.slow
@pytest.mark.parametrize("folder", [".", "~"])
def test_running_out_of_disk_interrupts_the_cell_and_keeps_the_variables(engine_world, engine, folder):
    if engine != "kubernetes":  # where a workspace that is larger than `disk` is not sent
        (engine_world.workspace / "users").write_bytes(os.urandom(40 << 20))
    engine_world.configure(disk="20MiB")
    kernel = engine_world.kernel()
    assert kernel.ok("import time; open('fits', 'wb').write(b'x' * 10_000_000); time.sleep(0.6)").stdout == ""
    result = kernel.run(FILL.format(folder=folder))
    assert result.reply["ename"] == "KeyboardInterrupt"
    assert "ran out of disk" in result.stdout
    assert "`disk` in sandbox.toml allows 20MiB" in result.stdout
    assert 5 < kernel.value("n") < (1000 if engine == "kubernetes" else 200)  # a far home folder is measured seldom
    assert kernel.ok(f"!rm {folder}/part*; sleep 0.6").stdout == ""


def test_a_changed_disk_limit_takes_effect_on_a_restart_that_keeps_the_box(engine_world):
    def restart_with(disk):
        engine_world.configure(disk=disk)
        kernel.restart()
        assert kernel.value("os.path.exists('/tmp/same-box')", "import os")

    write = "import time; open({!r}, 'wb').write(b'x' * 30_000_000); time.sleep({})".format
    engine_world.configure(disk="20MiB")
    kernel = engine_world.kernel()
    kernel.ok("open('/tmp/same-box', 'w').close()")
    restart_with("200MiB")
    assert "ran out of disk" not in kernel.ok(write("first", 0.6)).stdout
    restart_with("40MiB")
    result = kernel.run(write("second", 60))
    assert (result.reply["ename"], re.findall(r"allows (\w+)", result.stdout)) == ("KeyboardInterrupt", ["40MiB"])


@MAIN_ENGINES
def test_one_endless_file_is_interrupted_at_the_limit(engine_world):
    engine_world.configure(disk="20MiB")
    endless = "import time\nwith open('huge', 'wb') as file:\n  while file.write(b'x' * 500_000): time.sleep(0.02)"
    result = engine_world.kernel().run(endless)
    assert result.reply["ename"] == "KeyboardInterrupt"
    assert "ran out of disk" in result.stdout


@pytest.mark.slow
@MAIN_ENGINES
@pytest.mark.parametrize("deleted", [False, True])
def test_a_writer_that_goes_on_ends_the_box_and_it_can_be_cleaned_up(engine_world, engine, deleted):
    if deleted and (engine == "kubernetes" or (engine == "docker" and os.geteuid() != 0)):
        pytest.skip("only root on its machine can see a container's open files")
    engine_world.configure(disk="10MiB")
    engine_world.cli("create", "box")
    step = "exec {fd}> f$n; head -c 1M /dev/urandom >&$fd" + "; rm f$n" * deleted
    writer = f"for n in $(seq 400); do {step}; sleep 0.02; done"
    assert "ran out of disk" in engine_world.json("exec", "box", writer, status=125)["error"]["message"]
    assert engine_world.cli("exec", "box", "sleep 0.6; rm -f f*; echo clean").stdout == "clean\n"


@pytest.mark.slow
@MAIN_ENGINES
def test_the_ceiling_can_require_enforcement(engine_world):
    limits = engine_world.json("create", "box")["limits"]
    assert (list(limits), limits["disk"]["enforced"]) == (["memory", "cpus", "processes", "disk"], False)
    engine_world.cli("destroy", "box")
    enforced = [name for name, limit in limits.items() if limit["enforced"]]
    engine_world.configure(f"[ceiling]\nrequire_enforced = {enforced}")
    engine_world.guest("true")
    engine_world.configure(f"[ceiling]\nrequire_enforced = {list(limits)}")
    with pytest.raises(SandboxError, match=f"requires {' and '.join(sorted(limits.keys() - enforced))} to be enforced"):
        engine_world.kernel()
    assert engine_world.leftovers() == []


@pytest.mark.slow
@pytest.mark.engines("bubblewrap")
def test_what_others_write_does_not_count(engine_world):
    engine_world.configure(disk="20MiB")
    kernel = engine_world.kernel()
    for n in range(3):
        (engine_world.workspace / f"users{n}").write_bytes(os.urandom(15 << 20))
        assert kernel.ok("import time; time.sleep(0.6)").stdout == ""
    assert kernel.run(FILL.format(folder=".")).reply["ename"] == "KeyboardInterrupt"
