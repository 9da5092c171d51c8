"""What the set-up operations accept."""

import subprocess

import pytest

from sandbox_kernel.gateway.commands import git
from sandbox_kernel.policy import packages
from sandbox_kernel.policy.secrets import read_scope


@pytest.mark.parametrize(
    ("url", "folder"),
    [
        ("https://git.test/team/app.git", "app"),
        ("https://team@git.test:8443/team/_git/app/", "app"),
        ("http://[::1]:3000/app", "app"),
        ("file:///data/app/.git", "app"),
        ("../a:b", "a:b"),
    ],
)
def test_a_url_is_kept_as_it_is_and_names_its_folder(url, folder):
    assert (git.url(url), git.folder_for(url)) == (url, folder)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "--upload-pack=canary",
        "ext::sh -c canary",
        "fd::3",
        "git@git.test:canary.git",
        "ssh://git.test/canary",
        "https://me:canary@git.test/a",
        "https://me:canary/x@git.test/a",
        "https://me:12/canary@git.test/a",
        " https://me:canary@git.test/a",
        "https://ghp_canary00000000000000000000000000000@git.test/a",
        "https://git.test/a?token=canary",
        "https://git.test/a\ncanary",
        "https:///canary",
        "https://[canary/a",
    ],
)
def test_a_url_that_could_run_or_leak_something_is_refused_and_not_quoted(url):
    with pytest.raises(ValueError, match=r"^(?!.*canary)"):
        git.url(url)


@pytest.mark.parametrize(
    "name", ["main", "a/b", "v1.0", "é", "a@b", "a+b", "$(x)", "", "-b", "a b", "a..b", "a:b", "a.lock", "a/", "@{-1}"]
)
def test_a_name_is_allowed_if_git_allows_it(name):
    is_allowed = subprocess.run(["git", "check-ref-format", "--branch", name], cwd="/", capture_output=True)
    if is_allowed.returncode == 0:
        assert git.ref(name) == name
    else:
        with pytest.raises(ValueError, match="not a name"):
            git.ref(name)


def test_a_secret_fits_by_host_port_and_path_on_https_only():
    scopes = {
        "ALL": read_scope({"hosts": ["git.test"]}),
        "TEAM": read_scope({"hosts": ["git.test"], "paths": ["/team"]}),
        "PORT": read_scope({"hosts": ["git.test:8443"]}),
    }
    expected = {
        "https://GIT.test/team/a.git": ["ALL", "TEAM"],
        "https://git.test/teams/a.git": ["ALL"],
        "https://git.test:8443/a": ["PORT"],
        "http://git.test:443/a": [],
        "https://git.test@other.test/a": [],
        "https://[/a": [],
        "/git.test/a": [],
    }
    assert {url: git.secrets_for(url, scopes) for url in expected} == expected


@pytest.mark.parametrize("name", ["a[b]>=1,<2", "@scope/a@^1", "conda-forge::a=1", "a @ git+https://git.test/a@v1"])
def test_a_package_is_one_word_of_the_command(name):
    assert packages.install("pip", [packages.package(name)])[-1] == name


@pytest.mark.parametrize("name", ["", " ", "-e .", " --prefix=/", "a\n-r b", "https://token@files.test/a.whl"])
def test_an_option_or_a_login_is_not_a_package(name):
    with pytest.raises(ValueError, match=r"empty|option|control|login"):
        packages.package(name)
