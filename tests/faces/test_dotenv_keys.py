"""The keys of a .env file in a notebook: where they go, and who decides that."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.policy.credential_files import CredentialKind
from sandbox_kernel.policy.secrets import read_scope
from sandbox_kernel.store.saved_policy import CredentialChoice, KeyRecords
from tests.support.agents import Agent
from tests.support.pool import WAS_WARM, until_warm
from tests.support.waiting import eventually

OPENAI, MINE = "sk-canary-of-openai", "canary-of-my-own"
DOTENV = f'\ufeffexport OPENAI_API_KEY="{OPENAI}"\r\nMY_TOKEN={MINE} # mine\r\nMODEL=small\r\n'
LOAD = "from dotenv import load_dotenv; assert load_dotenv()"


def send(kernel, host, name):
    return kernel.ok(f"print(fetch('https://{host}/', {{'Authorization': os.environ['{name}']}}))").stdout


def test_a_well_known_key_goes_to_its_own_host_once_that_is_allowed(world, internet):
    api = internet.api("api.openai.com:443", "other.test:443")
    internet.configure(allow_net=["other.test"])
    dotenv = world.workspace / ".env"
    dotenv.write_bytes(DOTENV.encode())
    kernel = internet.kernel()
    assert kernel.ok("pass").stdout == ""
    (line,) = kernel.ok(LOAD).stdout.splitlines()
    assert "OPENAI_API_KEY for api.openai.com" in line and "is set for MY_TOKEN" in line and "secrets reveal" in line
    assert kernel.ok(f"{LOAD}; print(os.environ['MODEL'])").stdout == "small\n"
    placeholder = kernel.value("os.environ['OPENAI_API_KEY']")

    assert "Blocked" in send(kernel, "api.openai.com", "OPENAI_API_KEY")
    (sandbox,) = world.sandboxes()
    box = Sandbox.connect(sandbox["id"])
    assert [(key.name, key.state, key.blocked) for key in box.secrets_in_files()] == [
        ("OPENAI_API_KEY", "known", ["api.openai.com:443"]),
        ("MY_TOKEN", "masked", []),
    ]
    box.net_allow("api.openai.com")
    assert OPENAI not in send(kernel, "api.openai.com", "OPENAI_API_KEY")
    send(kernel, "other.test", "OPENAI_API_KEY")
    assert "bound to no host" in send(kernel, "api.openai.com", "MY_TOKEN")
    dotenv.write_text("OPENAI_API_KEY=sk-rotated\n")
    send(kernel, "api.openai.com", "OPENAI_API_KEY")
    mine = kernel.value("os.environ['MY_TOKEN']")
    assert api.header("authorization") == [OPENAI, placeholder, mine, "sk-rotated"]


def test_only_the_user_binds_or_reveals_a_key_and_the_folder_remembers(world, internet):
    api = internet.api("api.test:443")
    internet.configure()
    (world.workspace / ".env").write_text(f'MY_TOKEN={MINE}\nPEM_KEY="a\\nb"\n')
    kernel = internet.kernel()
    kernel.ok(LOAD)
    name = world.sandboxes()[0]["name"]
    box = Sandbox.connect(name)
    box.share()
    for words in ("reveal MY_TOKEN", "bind MY_TOKEN api.test"):
        assert "may not call" in kernel.run(f"%sandbox secrets {words}").stream("stderr")
    (world.workspace / "plain").touch()
    with Agent.launch(world, "--toolset", "all", "--root", world.workspace) as agent:
        assert not {"sandbox_secrets_bind", "sandbox_secrets_reveal"} & {t.name for t in agent.ask("list_tools").tools}
        assert MINE not in json.dumps(agent.ok("secrets_list", sandbox=name))
        agent.ok("upload", sandbox=name, source=str(world.workspace), target="/tmp/up")
        assert box.exec("ls -A /tmp/up").stdout == "plain\n"
    for key, host, message in (
        ("MY_TOKE", "api.test", "MY_TOKEN"),
        ("MY_TOKEN", "*", "broad"),
        ("PEM_KEY", "a.test", "line"),
    ):
        with pytest.raises(SandboxError, match=message):
            box.secrets_bind(key, host)

    assert "bound" in world.cli("secrets", "bind", name, "MY_TOKEN", "api.test").stdout
    send(kernel, "api.test", "MY_TOKEN")
    later = internet.kernel()
    later.ok(LOAD)
    send(later, "api.test", "MY_TOKEN")
    assert api.header("authorization") == [MINE, MINE]

    assert MINE not in world.cli("secrets", "reveal", name, "MY_TOKEN").stdout
    assert later.value("load_dotenv(override=True) and os.environ['MY_TOKEN']") == MINE
    world.cli("secrets", "forget", name, "MY_TOKEN")
    assert MINE not in later.value("open('.env').read()")
    assert "Blocked" in send(kernel, "api.test", "MY_TOKEN")
    assert not any(MINE.encode() in path.read_bytes() for path in world.state.rglob("*") if path.is_file())


def test_a_file_saved_between_cells_or_during_one_is_masked_for_the_next(world):
    kernel = world.kernel()
    kernel.ok("kept = 1")
    (world.workspace / ".env").write_text(f"TOKEN={MINE}\n")
    assert kernel.ok("print(open('.env').read())").stdout.count("sandbox-secret-") == 1
    assert "Its keys are hidden now" in kernel.ok(f"open('own.env', 'w').write('TOKEN={MINE}');").stdout
    assert kernel.value("open('own.env').read()[:21], kept") == ("TOKEN=sandbox-secret-", 1)

    for write in ("open('own.env', 'w')", "import dotenv; dotenv.set_key('own.env', 'A', '1')", "!echo >> own.env"):
        assert 'add "own.env" to `unprotect`' in kernel.run(write).stdout, write

    world.configure(unprotect=["own.env"])
    kernel.restart()
    kernel.ok("open('own.env', 'a').write('!')")
    assert (world.workspace / "own.env").read_text() == f"TOKEN={MINE}!"


@pytest.mark.engines("bubblewrap", "docker")
def test_a_warm_start_masks_too(engine_world):
    dotenv = engine_world.workspace / ".env"
    dotenv.write_text(f"TOKEN={MINE}\nN=1\n")
    engine_world.kernel().close()
    until_warm()
    dotenv.write_text(f"TOKEN={MINE}\nN=2\n")
    kernel = engine_world.kernel()
    assert kernel.value(WAS_WARM)
    assert "placeholders" in kernel.ok(LOAD).stdout
    assert kernel.value("os.environ['TOKEN'][:15], os.environ['N']") == ("sandbox-secret-", "2")


@pytest.mark.parametrize("mode", ["rw", "review"])
def test_a_renamed_folder_keeps_its_kernel_its_masks_and_its_choices(world, mode):
    world.configure(workspace=mode)
    (world.workspace / ".env").write_text(f"TOKEN={MINE}\nPASSWORD=shown\n")
    (world.workspace / ".pdbrc").write_text("first")
    kernel = world.kernel()
    box = Sandbox.connect(kernel.manager.kernel_id)
    box.secrets_reveal("PASSWORD")
    (world.workspace / "late.env").write_text(f"TOKEN={MINE}\n")
    (world.workspace / "draft").write_text("second")
    (world.workspace / "draft").rename(world.workspace / ".pdbrc")
    kernel.ok("!touch /tmp/same-box .Rprofile")
    look = "open('.env').read(), open('late.env').read(), os.path.exists('/tmp/same-box')"
    before = kernel.value(look)

    renamed = world.workspace.rename(world.home / "renamed")
    eventually(lambda: box.status().workspace == str(renamed))
    (said,) = kernel.ok("import time; time.sleep(0.1)").stdout.splitlines()
    assert f"is now {renamed}" in said
    assert kernel.value(look) == before and "PASSWORD=shown" in before[0] and MINE not in str(before)
    for name in (".env", "new.env"):
        (renamed / "draft").write_text(f"N=2\nTOKEN={MINE}\n")
        (renamed / "draft").rename(renamed / name)
        assert kernel.value(f"open('{name}').read()").startswith("N=2\nTOKEN=sandbox-secret-")


def test_stored_choices_open(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "keys.sqlite")) as database:
        database.executescript((Path(__file__).parents[1] / "formats/keys-1.sql").read_text())
    records = KeyRecords(tmp_path)
    folder = "/home/example/project"
    scope = read_scope({"hosts": ["api.example.org"], "query": True})
    assert records.choices(folder, "default") == {
        "MY_TOKEN": CredentialChoice(scope),
        "DB_PASSWORD": CredentialChoice(None),
    }
    assert records.files(folder) == {"conf/.env": CredentialKind.DOTENV}
    assert records.choices(folder, "other") == records.choices(f"{folder}2", "default") == {}
