"""A symlink that the host recreates while a kernel runs is still the user's. A guest's is still refused."""

import os

import pytest

from sandbox_kernel.store.store import TrustedSymlinks
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def data(world):
    for name in ("data", "private"):
        (world.home / name).mkdir()
        (world.home / name / "file").write_text(name)
    return world.home / "data"


def opened(server, *links):
    return [server.request("GET", f"api/contents/{link}/file").status_code for link in links]


def until_recorded(world, count):
    eventually(lambda: len(TrustedSymlinks(world.state).all_in(str(world.workspace), "")) == count)


def test_links_that_git_or_the_user_make_again_still_open(world, data):
    def git(*arguments):
        world.run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments)

    git("init", "-b", "bare")
    git("commit", "--allow-empty", "-m", "empty")
    git("checkout", "-b", "linked")
    (world.workspace / "deep").mkdir()
    (world.workspace / "data").symlink_to(data)
    (world.workspace / "deep/relative").symlink_to("../../data")
    git("add", ".")
    git("commit", "-m", "links")
    for name in ("relinked", "touched", "renamed", "redirected"):
        (world.workspace / name).symlink_to(data)
    (world.workspace / "up").symlink_to("..")
    server = world.server()
    kernel = server.start_kernel()
    until_recorded(world, 7)

    git("checkout", "bare")
    assert server.request("POST", f"{kernel.path}/restart").ok
    git("checkout", "linked")
    world.run("ln", "-sfn", data, "relinked")
    os.lchown(world.workspace / "touched", os.getuid(), os.getgid())
    assert server.request("PATCH", "api/contents/renamed", {"path": "moved"}).ok
    own = ["data", "deep/relative", "relinked", "touched", "moved", "up/data"]
    assert opened(server, *own) == [200] * 6

    world.guest(f"ln -sfn {world.home}/private redirected; ln -s {data} copied; ln -s ../../data deep/other")
    guests = ["redirected", "copied", "deep/other"]
    git("add", *guests)
    git("commit", "-m", "all that there is")
    git("checkout", "bare")
    git("checkout", "linked")
    assert opened(server, *guests) == [403] * 3

    server.request("DELETE", kernel.path)
    server.start_kernel()
    assert opened(server, *own, *guests) == [200] * 6 + [403] * 3


def test_a_guest_cannot_bring_back_a_link_that_the_user_removed(world, data):
    for name in ("removed", "kept"):
        (world.workspace / name).symlink_to(data)
    world.guest("true")
    until_recorded(world, 2)
    (world.workspace / "removed").unlink()
    world.guest(f"ln -s {data} removed; ln -sfn {data} kept")
    assert opened(world.server(), "removed", "kept") == [403, 200]


def test_the_refusal_names_the_command_that_trusts_a_new_link(world, data):
    server = world.server()
    kernel = server.start_kernel()
    (link := world.workspace / "my data").symlink_to(data)
    command = server.request("GET", "api/contents/my data").json()["message"].split("`")[1]
    assert str(data) in world.run("sh", "-c", command).stdout
    assert opened(server, link.name) == [200]
    kernel.run(f"!ln -sfn {world.home}/private 'my data'")
    assert opened(server, link.name) == [403]
    assert "not a symlink" in world.cli("trust-link", data, status=1).stderr
