"""A .env works in the sandbox, and neither its keys nor those of other credential files can be read there."""

import os
import subprocess

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.old_systems import is_setns_refused

pytestmark = pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")

CANARY = "canary"
DOTENV = "OPENAI_API_KEY=sk-canary-1\nDB=postgres://ann:canary-2@db/x\nMODEL=small\n"
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\ncanary\n-----END PRIVATE KEY-----\n"
FILES = {
    ".env": DOTENV,
    ".env.local": "TOKEN=canary\n",
    ".env~": DOTENV,
    "env": DOTENV,
    ".secrets.toml": 'OPENAI_API_KEY = "sk-canary"\n',
    ".~prod.env": DOTENV,
    "..env.swp": "b0VIM\0canary",
    ".ipynb_checkpoints/.env-checkpoint": DOTENV,
    "deep/er/prod.env": "export SECRET='canary'\r\n",
    ".envrc": "use flake\nexport API_TOKEN=canary\n",
    ".netrc": "machine a login b password canary\n",
    ".pypirc": "[pypi]\npassword = canary\n",
    ".npmrc": "fund=false\n//registry.test/:_authToken=canary\n",
    "deep/id_ed25519": PRIVATE_KEY,
    "server.pem": PRIVATE_KEY,
    ".git/config": '[remote "origin"]\n\turl = https://ann:canary@git.test/r.git\n',
}
SEARCH = f"grep -rls {CANARY} . /workspace/ || true"


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(text.encode())


def replace(path, text):
    """As an editor saves."""
    path.with_name("saving").write_text(text)
    path.with_name("saving").replace(path)


def contents(top, names):
    return {name: (top / name).read_bytes().decode() for name in names}


def needs_covers(engine):
    if engine != "kubernetes" and (
        is_setns_refused() or engine == "gvisor" or (engine != "bubblewrap" and os.geteuid())
    ):
        pytest.skip("here only a new box can cover a file")


@pytest.mark.parametrize("mode", ["rw", "ro", "review", "copy"])
def test_no_credential_can_be_read_or_overwritten_in_any_mode(engine_world, mode):
    top = engine_world.workspace
    write(top, {**FILES, "plain.txt": CANARY, "cert.pem": "-----BEGIN CERTIFICATE-----\n"})
    (top / "link").symlink_to(".env")
    engine_world.configure(workspace=mode)
    with Sandbox.create(workspace=top) as box:
        assert box.exec(SEARCH).stdout.split() == ["./plain.txt", "/workspace/plain.txt"]
        key, database, model = box.exec("cat link").stdout.splitlines()
        assert key.startswith("OPENAI_API_KEY=sandbox-secret-")
        assert database.startswith("DB=postgres://ann:sandbox-secret-") and database.endswith("@db/x")
        assert model == "MODEL=small"
        shown = box.exec("cat .npmrc cert.pem; head -1 .envrc; grep url .git/config").stdout
        assert shown == "fund=false\n-----BEGIN CERTIFICATE-----\nuse flake\n\turl = https://git.test/r.git\n"

        attempts = "echo x >> $f; cp $f new; mv -f new $f; rm -f $f; mv $f gone"
        box.exec(f"for f in .env deep/er/prod.env .netrc; do {attempts}; done; mv deep node_modules; rm -f new gone")
        assert box.exec(SEARCH).stdout.split() == ["./plain.txt", "/workspace/plain.txt"]
        if mode == "review":
            assert not {change.path for change in box.apply().done} & FILES.keys()
    assert contents(top, FILES) == FILES


@pytest.mark.parametrize("mode", ["rw", "review"])
def test_what_the_user_saves_is_masked_and_seen_by_the_next_command(engine_world, engine, mode):
    needs_covers(engine)
    top = engine_world.workspace
    (top / "a/b").mkdir(parents=True)
    (top / "late.env").write_text("N=0\n")
    engine_world.configure(workspace=mode)
    with Sandbox.create(workspace=top) as box:
        box.bg("sleep 600")

        def rename_and_write(path, text):
            path.rename(f"{path}~")
            path.write_text(text)

        saves = [type(top).write_text, type(top).write_text, replace, rename_and_write, replace]
        for number, save in enumerate(saves, 1):
            for name in (".env", "a/b/.env", "late.env"):
                save(top / name, f"N={number}\nTOKEN={CANARY}\n")
            said = box.exec(f"{SEARCH}; grep -h N=[0-9] .env a/b/.env late.env /workspace/.env").stdout
            assert said == f"N={number}\n" * 4
        write(top, {"id_rsa": PRIVATE_KEY})
        assert box.exec(SEARCH).stdout == ""
        assert [job.state for job in box.ps()] == ["running"]


@pytest.mark.parametrize("mode", ["rw", "review"])
def test_a_file_that_the_user_renames_stays_masked_and_readable(engine_world, engine, mode):
    needs_covers(engine)
    top = engine_world.workspace
    write(top, {".env": DOTENV})
    engine_world.configure(workspace=mode)
    with Sandbox.create(workspace=top) as box:
        for old, new in [(".env", "env.disabled"), ("env.disabled", ".env"), (".env", "put-aside")]:
            (top / old).rename(top / new)
            assert box.exec(f"{SEARCH}; grep MODEL {new}").stdout == "MODEL=small\n", new
    assert engine_world.guest(f"{SEARCH}; grep MODEL put-aside") == "MODEL=small\n"


@pytest.mark.engines("bubblewrap")
def test_the_first_file_gets_the_explanation_and_each_names_its_keys(engine_world):
    names = [f"KEY_{number}" for number in range(25)]
    write(engine_world.workspace, {f"{n}.env": "".join(f"{name}=abc\n" for name in names) for n in range(15)})
    with Sandbox.create(workspace=engine_world.workspace) as box:
        first, *later, last = box.exec("cat *.env; sleep 0.5").notices
    assert "secrets reveal" in first and ", ".join(names) in first
    assert len(later) == 11 and all(line.endswith(f"placeholders too: {', '.join(names)}.") for line in later)
    assert "More files have their keys hidden" in last


@pytest.mark.engines("gvisor")
def test_a_box_that_cannot_take_a_new_mount_is_replaced_before_it_reads_a_new_file(engine_world):
    with Sandbox.create(workspace=engine_world.workspace) as box:
        write(engine_world.workspace, {".env": DOTENV})
        assert box.exec(f"{SEARCH}; grep MODEL .env").stdout == "MODEL=small\n"


def test_the_codes_own_private_key_stays_readable(engine_world):
    with Sandbox.create(workspace=engine_world.workspace) as box:
        box.exec(f"printf %s '{PRIVATE_KEY}' > made.pem")
        box.write("given.pem", PRIVATE_KEY)
        assert box.exec("cat made.pem given.pem").stdout == PRIVATE_KEY * 2


def test_a_revealed_key_can_be_read_at_once_and_unprotect_shows_the_file(engine_world):
    top = engine_world.workspace
    write(top, {".env": DOTENV, ".git/config": FILES[".git/config"]})
    with Sandbox.create(workspace=top) as box:
        box.secrets_reveal("DB")
        assert box.exec(f"grep {CANARY} .env").stdout == "DB=postgres://ann:canary-2@db/x\n"
        box.secrets_forget("DB")
        assert box.exec(SEARCH).stdout == ""
    engine_world.configure(unprotect=[".env", ".git"])
    with Sandbox.create(workspace=top) as box:
        assert box.exec(f"echo N=1 >> .env; grep -rl {CANARY} .").stdout == "./.env\n"
    assert (top / ".env").read_text() == f"{DOTENV}N=1\n"


@pytest.mark.not_on("kubernetes", "it mounts no other folders")
def test_other_shared_folders_and_files_are_masked_too(engine_world):
    home = engine_world.home
    write(home, {"ro/.env": DOTENV, "rw/sub/.env": DOTENV, "one/.env": DOTENV, "project/inner/.env": DOTENV})
    shares = [("ro", "ro"), ("rw", "rw"), ("one/.env", "rw")]
    mounts = [f'{{ source = "~/{name}", target = "/m/{name[:2]}", mode = "{mode}" }}' for name, mode in shares]
    engine_world.configure(f'mounts = [{", ".join(mounts)}, "~/project/inner"]')
    with Sandbox.create(workspace=engine_world.workspace) as box:
        shown = box.exec("cat /m/ro/.env /m/rw/sub/.env /m/on inner/.env").stdout
    assert (shown.count("MODEL=small"), shown.count(CANARY)) == (4, 0)


@pytest.mark.engines("bubblewrap")
def test_git_works_without_its_token(engine_world):
    top = engine_world.workspace
    script = "git init -q; git remote add origin https://ann:canary@git.test/r.git; echo 1 > a; git add a; "
    script += "git config http.extraheader 'Authorization: Basic canary'; "
    script += "git -c user.name=A -c user.email=a@b.test commit -qm one"
    subprocess.run(["sh", "-ec", script], cwd=top, check=True)
    with Sandbox.create(workspace=top) as box:
        done = box.exec(f"git status --short && git log --format=%s && git remote get-url origin; {SEARCH}")
        assert (done.stdout, done.stderr) == ("one\nhttps://git.test/r.git\n", "")
        assert any("The logins in .git/config are hidden" in notice for notice in done.notices)
        subprocess.run(["git", "config", "core.abbrev", "9"], cwd=top, check=True)
        assert box.exec(f"git config core.abbrev; {SEARCH}").stdout == "9\n"


@pytest.mark.engines("bubblewrap")
def test_links_lead_to_no_key_and_to_no_file_outside(engine_world):
    top = engine_world.workspace
    write(top, {"conf/dev.txt": DOTENV, "a.env": DOTENV, "../outside.env": "OUTSIDE=1\nTOKEN=canary\n"})
    (top / ".env").symlink_to("conf/dev.txt")
    (top / "hard.txt").hardlink_to(top / "a.env")
    with Sandbox.create(workspace=top) as box:
        assert box.exec(f"{SEARCH}; grep -h MODEL .env hard.txt").stdout == "MODEL=small\n" * 2
        box.exec("rm .env; ln -s conf/dev.txt .env.example; ln -s ../outside.env b.env")
        assert box.exec("cat b.env").stdout == ""
        assert {key.file for key in box.secrets_in_files()} == {"conf/dev.txt", "a.env", "hard.txt"}
    assert engine_world.guest(SEARCH) == ""


@pytest.mark.engines("bubblewrap")
def test_code_cannot_take_a_file_out_of_the_next_search(engine_world):
    top = engine_world.workspace
    write(top, {"early/in/.env": DOTENV})
    with Sandbox.create(workspace=top) as box:
        write(top, {"late/.env": DOTENV})
        assert box.exec("touch early/pyvenv.cfg && mv late node_modules").exit_code == 0
    assert engine_world.guest(f"{SEARCH}; cat early/in/.env node_modules/.env | grep MODEL") == "MODEL=small\n" * 2


@pytest.mark.engines("bubblewrap")
def test_snapshots_clones_and_downloads_neither_carry_nor_overwrite_keys(engine_world):
    top = engine_world.workspace
    write(top, {".env": DOTENV, "plain.txt": CANARY})
    with Sandbox.create(workspace=top) as box:
        box.snapshot_save("before", workspace=True)
        with box.clone() as clone:
            assert clone.exec(f"grep -rl {CANARY} .").stdout == "./plain.txt\n"
        newer = {".env": "TOKEN=canary-newer\n", "new.env": DOTENV}
        write(top, {**newer, "plain.txt": "changed"})
        box.snapshot_restore("before", workspace=True)
        with pytest.raises(SandboxError, match="holds your credentials"):
            box.download(".env", top / ".env")
        with pytest.raises(SandboxError, match="holds credentials"):
            box.write(".env", "TOKEN=other\n")
    assert contents(top, [*newer, "plain.txt"]) == {**newer, "plain.txt": CANARY}


@pytest.mark.engines("bubblewrap")
def test_a_review_shows_no_key_in_its_diff_or_after_a_discard(engine_world):
    top = engine_world.workspace
    engine_world.configure(workspace="review")
    with Sandbox.create(workspace=top) as box:
        box.exec("echo MINE=1 > .env")
        write(top, {".env": DOTENV})
        assert box.exec("cat .env").stdout == "MINE=1\n"
        patch = box.diff().patch
        assert "-MODEL=small" in patch and CANARY not in patch
        box.discard()
        assert box.exec(f"{SEARCH}; grep MODEL .env").stdout == "MODEL=small\n"
        assert box.diff().changes == []
    assert (top / ".env").read_text() == DOTENV


@pytest.mark.engines("bubblewrap")
@pytest.mark.parametrize("count", [301, 1001])
def test_too_many_credential_files_are_refused_until_they_are_unprotected(engine_world, count):
    write(engine_world.workspace, {f"vectors/{number}.pem": PRIVATE_KEY for number in range(count)})
    with pytest.raises(SandboxError, match=r"(?s)files with credentials.*`unprotect`"):
        Sandbox.create(workspace=engine_world.workspace)
    engine_world.configure(unprotect=["vectors"])
    assert engine_world.guest("cat vectors/0.pem") == PRIVATE_KEY
