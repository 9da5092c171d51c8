"""The Git operations, against a real Git host that wants a token."""

import itertools
import re

import pytest

from sandbox_kernel import Sandbox
from tests.support.git import TOKEN, GitHost
from tests.support.internet import Internet
from tests.support.sandboxes import refusal

pytestmark = pytest.mark.engines("bubblewrap", "docker", "kubernetes")
one_engine = pytest.mark.engines("bubblewrap")

_numbers = itertools.count()


@pytest.fixture(scope="module")
def host(shared_world):
    with Internet(shared_world) as internet:
        host = GitHost(internet)
        internet.configure(allow_net=[])
        yield host


def secret(host, value=TOKEN):
    return {"value": value, "hosts": [host.name]}


@pytest.fixture(scope="module")
def box(host):
    with Sandbox.create(secrets={"TOKEN": secret(host), "OTHER": {"value": "other", "hosts": ["o.test"]}}) as box:
        yield box


@pytest.fixture
def app(host, box):
    """The name of a new repository, which is cloned to a folder of that name."""
    name = f"app{next(_numbers)}"
    box.git_clone(host.create(name, {"a": "1", "b": "1"}))
    return name


def test_a_change_goes_round_and_no_token_or_placeholder_is_kept(host, box):
    url = host.create("round", {"a": "1"})
    box.exec("git config --global credential.helper store")
    cloned = box.git_clone(url)
    assert (cloned.path, cloned.branch, cloned.notices) == ("/workspace/round", "main", [])
    assert cloned.commit == host.git("round", "rev-parse", "main")
    assert box.git_checkout("fix/é", create=True, path="round").branch == "fix/é"
    box.exec("cd round; rm a; head -c 2000000 /dev/urandom > big")
    message = "--amend $(touch run)\n\n# kept"
    made = box.git_commit(message, path="round")
    assert box.git_push(path="round").commit == made.commit == host.git("round", "rev-parse", "fix/é")
    assert host.git("round", "log", "-1", "--format=%an|%B", "fix/é") == f"Sandbox|{message}"
    assert host.git("round", "ls-tree", "--name-only", "fix/é") == "big"

    theirs = host.commit("round", {"c": "theirs"}, "fix/é")
    assert box.git_pull(path="round").commit == theirs
    assert box.exec("cat round/c").stdout == "theirs"
    assert host.logins[-1] == f"x-access-token:{TOKEN}"
    history = [run.command for run in box.history()]
    assert {f"git clone {url} round", "git pull origin"} <= set(history)
    events = box.events(limit=100)
    assert [(e.kind, e.details["commit"]) for e in events if e.details.get("path") == cloned.path] == [
        *(("cloned", cloned.commit), ("checked-out", cloned.commit), ("committed", made.commit)),
        *(("pushed", made.commit), ("pulled", theirs)),
    ]
    assert not re.search(f"sandbox-secret-|{TOKEN}", str([*history, *events]))
    search = f"echo $TOKEN > ~/planted; grep -rlE 'sandbox-secret-|{TOKEN}' round ~"
    assert box.exec(search).stdout == "/sandbox/home/planted\n"


@pytest.mark.slow
@one_engine
def test_a_shallow_clone_of_a_branch_can_switch_to_another_and_to_a_commit(host, box):
    url = host.create("deep", {"a": "1"})
    main, dev = host.commit("deep", {"a": "2"}), host.commit("deep", {"a": "3"}, "dev")
    cloned = box.git_clone(url.replace("//", "//oauth2@"), "-x/a b", branch="dev", shallow=True)
    assert (cloned.path, cloned.branch, cloned.commit) == ("/workspace/-x/a b", "dev", dev)
    assert host.logins[-1] == f"oauth2:{TOKEN}"
    assert box.exec("git rev-list --count --all", cwd=cloned.path).stdout == "1\n"
    assert box.git_checkout("main", path=cloned.path).commit == main
    assert refusal(box.git_checkout, "absent", path=cloned.path).reason == "git_failed"
    later = host.commit("deep", {"a": "4"})
    assert box.git_pull(path=cloned.path).commit == later
    detached = box.git_checkout(dev, path=cloned.path)
    assert (detached.branch, detached.commit) == (None, dev)
    assert "no branch is checked out" in refusal(box.git_push, path=cloned.path).message


@one_engine
def test_a_commit_takes_the_files_and_the_author_that_it_is_given(box, app):
    def latest():
        return box.exec("git show --name-only --format='%an <%ae>'", cwd=app).stdout.split("\n\n")

    assert refusal(box.git_commit, "None", path=app).reason == "nothing_to_commit"
    box.exec("echo 2 > a; git add a; echo 2 > b; touch '*' ./--all", cwd=app)
    assert refusal(box.git_commit, " \n", path=app).reason == "bad_request"
    box.git_commit("Some", path=app, files=["*", "--all"], author="Ada L <ada@example.test>")
    assert latest() == ["Ada L <ada@example.test>", "*\n--all\n"]
    box.exec("git config user.name Own; git config user.email own@example.test", cwd=app)
    box.git_commit("The rest", path=app)
    assert latest() == ["Own <own@example.test>", "a\nb\n"]


@one_engine
@pytest.mark.parametrize(("rebase", "parents"), [(False, 2), (True, 1)])
def test_a_push_that_is_behind_is_refused_until_a_pull(host, box, app, rebase, parents):
    theirs = host.commit(app, {"a": "theirs"})
    box.exec("echo ours > b", cwd=app)
    box.git_commit("Ours", path=app)
    error = refusal(box.git_push, path=app)
    assert (error.reason, "Pull" in error.hint, host.git(app, "rev-parse", "main")) == ("git_conflict", True, theirs)
    box.git_pull(path=app, rebase=rebase)
    assert box.git_push(path=app).commit == host.git(app, "rev-parse", "main")
    assert len(host.git(app, "log", "-1", "--format=%P").split()) == parents


@pytest.mark.slow
@one_engine
def test_a_conflict_names_its_file_and_a_commit_settles_it(host, box, app):
    host.commit(app, {"a": "theirs"})
    box.exec("echo ours > a", cwd=app)
    box.git_commit("Ours", path=app)
    error = refusal(box.git_pull, path=app)
    assert (error.reason, "conflict in a" in error.message) == ("git_conflict", True)
    box.exec("echo both > a", cwd=app)
    box.git_commit("Both", path=app)
    box.git_push(path=app)
    assert host.git(app, "show", "main:a") == "both"


@pytest.mark.slow
@one_engine
def test_an_empty_repository_gets_its_first_commit(host, box):
    assert box.git_clone(host.create("empty")).commit is None
    assert "has no commit" in refusal(box.git_push, path="empty").message
    box.exec("touch empty/a")
    made = box.git_commit("First", path="empty")
    box.git_checkout("other", create=True, path="empty")
    assert box.git_push(path="empty", branch=made.branch).branch == made.branch
    assert host.git("empty", "branch", "--format=%(refname:short) %(objectname)") == f"{made.branch} {made.commit}"


@pytest.mark.slow
@one_engine
def test_each_step_of_getting_in_is_named(host):
    private, public = host.create("private", {"a": "1"}), host.create("public", {"a": "1"}, public=True)
    with Sandbox.create("steps") as box:
        assert f"jupyter sandbox net allow steps {host.name}" in refusal(box.git_clone, public).hint
        box.net_allow(host.name)
        assert box.git_clone(public).branch == "main"
        error = refusal(box.git_clone, private)
        assert (error.reason, f"secrets set steps GIT_TOKEN --host={host.name}" in error.hint) == (
            "git_login_failed",
            True,
        )
        box.secrets_set("A", "wrong-token", hosts=[host.name])
        assert "refused the secret A" in refusal(box.git_clone, private).hint
        box.secrets_set("B", TOKEN, hosts=[host.name])
        assert "A, B" in refusal(box.git_clone, private).hint
        assert box.exec("ls").stdout == "public\n"
        box.git_clone(private, secret="B")
        later = host.commit("private", {"a": "2"})
        assert box.git_pull(path="private").commit == later


@one_engine
def test_bad_input_is_refused_before_anything_is_run(host, box, app):
    url, seen, before = f"https://{host.name}/{app}.git", len(host.server.seen), box.history()
    for reason, words, error in [
        ("bad_request", "secrets set", refusal(box.git_clone, url.replace("//", f"//me:{TOKEN}@"), "new")),
        ("bad_request", "https", refusal(box.git_clone, "ext::touch run", "new")),
        ("bad_request", "not for that", refusal(box.git_clone, url, "new", secret="OTHER")),
        ("no_secret", "TOKEN", refusal(box.git_clone, url, "new", secret=TOKEN)),
        ("bad_request", "branch", refusal(box.git_checkout, "--orphan=x", path=app)),
        ("bad_request", "branch", refusal(box.git_push, branch="+main", path=app)),
        ("bad_request", "remote", refusal(box.git_pull, remote="--upload-pack=touch run", path=app)),
        ("git_failed", "no remote 'far'", refusal(box.git_pull, remote="far", path=app)),
        ("no_repository", "/workspace is not", refusal(box.git_commit, "Text")),
        ("no_repository", "a\\x1bb", refusal(box.git_pull, path="a\x1bb")),
    ]:
        assert (error.reason, words in str(error), TOKEN in str(error)) == (reason, True, False)
    assert (len(host.server.seen), box.history()) == (seen, before)


@one_engine
def test_a_remote_that_is_a_command_is_not_run(box, app):
    box.exec("git config protocol.ext.allow always; git remote set-url origin 'ext::touch ran'", cwd=app)
    assert "https" in refusal(box.git_pull, path=app).hint
    assert box.exec("test -e ran", cwd=app).exit_code == 1
    assert box.exec("git fetch; test -e ran", cwd=app).exit_code == 0


@pytest.mark.slow
@one_engine
def test_a_hook_that_hangs_meets_the_timeout_and_what_it_printed_is_escaped(box, app):
    box.exec(
        r"""printf '#!/bin/sh\nprintf "\\033[2J"; sleep $NAP; exit 1' > .git/hooks/pre-commit; chmod +x .git/hooks/*""",
        cwd=app,
    )
    box.env_set({"NAP": "0"})
    assert "\\x1b[2J" in refusal(box.git_commit, "Text", path=app).message
    box.env_set({"NAP": "600"})
    assert refusal(box.git_commit, "Text", path=app, timeout=0.3).reason == "timed_out"


@one_engine
def test_a_sandbox_without_git_says_so(box):
    box.env_set({"PATH": "/nowhere"})
    try:
        errors = refusal(box.git_clone, "/tmp/a"), refusal(box.git_pull)
    finally:
        box.env_unset("PATH")
    assert [error.reason for error in errors] == ["no_tool"] * 2


@pytest.mark.slow
def test_a_clone_in_its_own_workspace_outlasts_a_reset_and_the_sandbox(host):
    url = host.create("lasting", {"a": "1"})
    for step in ("first", "later"):
        with Sandbox.create("lasting", secrets={step.upper(): secret(host)}) as box:
            if step == "first":
                box.git_clone(url, ".", secret="FIRST")
                box.reset()
            box.exec(f"echo {step} > a")
            box.git_commit(step)
            box.git_push()
        assert host.git("lasting", "show", "main:a") == step
