"""The blocks of the pages on the five interfaces, and on commands, files, children, monitoring and the pool."""

import gzip
import hashlib
import json
import os
import re
import tarfile

import pexpect
import pytest

from sandbox_kernel import Sandbox
from tests.support import daemons, pool
from tests.support.previews import wait_for_port
from tests.support.sandboxes import refusal, sh
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.web import wheel

pytestmark = pytest.mark.slow
MAKEFILE = "all:\n\t@echo built with $(CC) | tee made\ntest:\n\t@cat made\n"


def test_the_command_line(reader):
    create, execute, shell, listing, destroy = snippet("how-to/command-line.md", "first").splitlines()
    assert reader.shell(f"{create}\n{execute}").endswith("\n42\n")
    terminal = pexpect.spawn(shell, timeout=60, encoding="utf-8")
    terminal.expect(r"[$#] $")
    terminal.sendline("echo $HOME > home; exit")
    terminal.read()
    assert (terminal.wait(), (reader.folder / "home").read_text()) == (0, "/sandbox/home\n")
    (listed,) = json.loads(reader.shell(listing))
    assert (listed["name"], listed["allow_net"]) == ("demo", ["example.org"])
    reader.shell(destroy)
    assert Sandbox.list() == []


def test_a_sandbox_and_its_jobs(reader):
    reader.shell(snippet("how-to/sandboxes.md", "create"))
    box = Sandbox.connect("demo")
    status = box.status()
    assert (status.title, status.limits["memory"].value, status.allow_net) == ("A trial", 2 << 30, ["example.org"])
    assert status.expires - status.created == pytest.approx(3600, abs=60)

    start, follow, kill = snippet("how-to/sandboxes.md", "jobs").splitlines()
    reader.shell(start)
    with reader.until_ctrl_c(follow) as output:
        assert output.readline().startswith("Serving HTTP")
    wait_for_port(box, 8000)
    reader.shell(kill)
    assert box.ports().listening == []


def test_the_sdk(reader, capsys):
    daemons.need("make")
    file, data = wheel("humanize", source="def ordinal(n):\n    return f'{n}rd'")
    reader.index.pages |= {f"/{file}": data, "/simple/humanize/": f'<a href="/{file}">{file}</a>'.encode()}
    reader.python(snippet("how-to/python.md", "first"))
    reader.python(snippet("how-to/python.md", "async"))
    assert (capsys.readouterr().out.split(), Sandbox.list()) == (["3rd", "42", "one", "two"], [])

    box = Sandbox.create("demo")
    box.write_many({"log.txt": "not found\nfound\nnot found\n", "app/Makefile": MAKEFILE})
    (reader.folder / "data.csv.gz").write_bytes(gzip.compress(b"1,2\n"))
    left = reader.python(snippet("how-to/python.md", "commands"), sandbox=box)
    assert (left["result"].stdout, capsys.readouterr().out.strip()) == ("2\n", "built with clang")
    assert (box.read("data.csv"), left["job"].name) == ("1,2\n", "web")
    wait_for_port(box, 8000)


def test_magics(reader):
    daemons.need("make")
    reader.index.publish("humanize")
    for name, text in {"data/rows.csv": "", "notes.txt": "TODO\ndone\nTODO\n", "app/Makefile": MAKEFILE}.items():
        reader.write(name, text)
    notebook = reader.notebook()
    shown = notebook.ok(snippet("reference/magics.md", "line"))
    assert "rows.csv" in shown.stdout and "notes.txt" not in shown.stdout
    assert shown.of("execute_result")[0]["data"]["text/plain"] == r"('2\n', 0)"
    assert notebook.value("humanize.VERSION", "import humanize") == "1.0"
    assert notebook.ok(snippet("reference/magics.md", "cell")).stdout == "built with cc\n" * 2

    notebook.ok(snippet("how-to/transfers.md", "magic"))
    assert (reader.folder / "config.toml").read_text() == "debug = true\n"
    tables = notebook.ok(snippet("how-to/monitoring.md", "magics")).table
    assert re.search(r"^memory +[\d.]+MiB", tables, re.MULTILINE) and "packages-installed" in tables


def test_rest(reader):
    daemons.need("curl")
    server, rows = reader.world.server(), reader.write("data.csv", "a\nb\nc\n").read_text()
    script = snippet("reference/rest.md", "curl", {"http://localhost:8888/": server.url})
    printed, replies = reader.shell(script, env=os.environ | {"JUPYTER_TOKEN": server.token}), []
    server.stop()
    while printed := printed.lstrip():
        reply, end = json.JSONDecoder().raw_decode(printed)
        printed = printed[end:]
        replies.append(reply)
    created, _, counted, *live, last, _ = replies
    assert (created["name"], counted["stdout"], last["result"]["exit_code"]) == ("demo", "3 in/data.csv\n", 0)
    assert "".join(line.get("stdout", "") for line in live) == "1\n2\n3\n"
    assert (reader.folder / "copy.csv").read_text() == rows
    assert Sandbox.list() == [] and not os.path.exists(created["workspace"])


def test_transfers(reader):
    box = Sandbox.create("demo")
    box.write_many({"log.txt": "".join(f"{n}\n" for n in range(1, 200)), "results/score": "9", "model.bin": b"\xff\0"})
    for name in ("../data/from-home", "data/from-here", "src/main.py"):
        reader.write(name, name)
    reader.python(block := snippet("how-to/transfers.md", "python"), sandbox=box)
    assert eval(block.splitlines()[1], {"sandbox": box}).split() == [str(n) for n in range(101, 121)]
    assert sh(box, "python src/app.py; cat data/from-home app/main.py") == "hi\n../data/from-homesrc/main.py"
    assert (reader.folder / "out/score").read_text() == "9"
    box.sync_stop()
    box.rm("app", recursive=True)

    assert hashlib.sha256(b"\xff\0").hexdigest() in reader.shell(snippet("how-to/transfers.md", "commands"))
    with tarfile.open(f"{box.status().workspace}/all.tar") as archive:
        assert "./src/main.py" in archive.getnames()
    assert box.read("data/from-here") == "data/from-here"

    start, listing, stop = snippet("how-to/transfers.md", "sync").splitlines()
    reader.shell(start)
    assert box.read("app/main.py") == "src/main.py"
    reader.write("src/main.py", "edited")
    eventually(lambda: box.read("app/main.py") == "edited")
    assert str(reader.folder / "src") in reader.shell(listing)
    reader.shell(stop)
    assert (box.sync_list(), box.read("app/main.py")) == ([], "edited")


def test_children(reader):
    reader.settings(snippet("how-to/children.md", "policy"))
    notebook = reader.notebook()
    shown = notebook.ok(snippet("how-to/children.md", "magics"))
    assert "42" in shown.stdout.splitlines() and re.search(r":worker +running +host +256MiB", shown.stdout)
    assert len(Sandbox.list()) == 1 and not (reader.folder / "job.py").exists()
    said = notebook.ok("%sandbox spawn --memory 8G").stdout
    assert snippet("how-to/children.md", "clamped") in said and re.search(r"It ends in (10m0s|9m5\ds)", said)
    assert "room for 3 more at once" in notebook.ok("%sandbox children").stdout


def test_monitoring(reader, capsys):
    reader.settings(snippet("how-to/monitoring.md", "quota"))
    box = Sandbox.create("demo", workspace=reader.folder)
    health, usage, follow = snippet("how-to/monitoring.md", "commands").splitlines()
    assert re.match(r"(?s)Healthy.\n.*\ndemo +live", reader.shell(f"{health}\n{usage}"))
    with reader.until_ctrl_c(follow) as output:
        for host in ("first.test", "second.test"):
            box.exec(["python", "-c", f"import urllib.request as r; r.urlopen('http://{host}')"])
            assert json.loads(output.readline())["details"]["host"] == host

    reader.python(snippet("how-to/monitoring.md", "python"), sandbox=box, Sandbox=Sandbox)
    memory, quotas = capsys.readouterr().out.splitlines()
    assert int(memory) > 1 << 20 and "memory_hours" in quotas
    assert {quota.name: (quota.limit, quota.period) for quota in Sandbox.usage().quotas} == {
        "cpu": (36000, "month"),
        "memory_hours": (200, "month"),
        "egress": (50 << 30, "month"),
        "storage": (100 << 30, None),
    }
    reader.settings(snippet("how-to/monitoring.md", "quota", {'"100GiB"': '"1MiB"'}))
    box.write("large", bytes(2 << 20))
    eventually(lambda: box.stats().disk > 1 << 20)
    assert refusal(Sandbox.create).reason == "quota_exceeded"


def test_the_events_of_a_folder_need_no_sandbox(reader):
    for name in ("one", "two"):
        Sandbox.create(name, workspace=reader.folder).destroy()
    Sandbox.create("elsewhere")
    for where in ("--folder=.", reader.folder):
        found = reader.world.json("events", where, "--kind", "created")["events"]
        assert [event["name"] for event in found] == ["one", "two"]
    assert "Give a sandbox, or --folder" in reader.world.cli("events", status=2).stderr


def test_the_python_references_example(reader, capsys):
    reader.python(snippet("reference/sdk.md", "Sandbox"), Sandbox=Sandbox)
    assert capsys.readouterr().out.startswith("Python 3.")
    assert Sandbox.list() == []


def test_the_pool(reader):
    reader.settings(snippet("explanation/pool.md", "settings"))
    reader.world.set_pool("")
    reader.notebook().close()
    pool.until_warm()
    notebook = reader.notebook()
    assert notebook.value("['pandas' in sys.modules, 'matplotlib.pyplot' in sys.modules]") == [True, True]
    (created,) = notebook.box.events(kind=["created"])
    assert created.details["warm"]
