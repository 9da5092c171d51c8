"""Finding protected files and credential files, however large the folder is."""

import os

import pytest

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs import inotify
from sandbox_kernel.hostfs.search import FolderSearch, version_of
from sandbox_kernel.planning.protection import MAX_PROTECTED, protect
from sandbox_kernel.policy.folders import HostFolders
from tests.support.waiting import eventually


def make(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).mkdir(exist_ok=True) if name.endswith("/") else (top / name).touch()


def below(top, paths):
    return sorted(os.path.relpath(path, top) for path in paths)


def test_neither_many_folders_nor_a_full_one_hides_anything(tmp_path):
    make(tmp_path, *(f"d{number}/" for number in range(1100)), *(f"full/{number}" for number in range(2500)))
    make(tmp_path, "z/y/repo/.git/hooks/", "full/sub/.envrc", "full/prod.env", "z/.vscode/.env", "z/v/pyvenv.cfg")
    make(tmp_path, "z/v/lib/test.pem", "z/v/.env", "z/node_modules/a/.vscode/", "z/y/repo/.git/modules/m/HEAD")
    found = FolderSearch(str(tmp_path)).run()
    assert below(tmp_path, found.autorun) == ["full/sub/.envrc", "z/.vscode", "z/v", "z/y/repo/.git"]
    assert below(tmp_path, found.credentials) == [
        *("full/prod.env", "full/sub/.envrc", "z/.vscode/.env", "z/v/.env"),
        *("z/y/repo/.git/config", "z/y/repo/.git/modules/m/config"),
    ]


@pytest.mark.parametrize("is_local", [True, False], ids=["inotify", "polled"])
def test_a_quick_search_sees_each_change_and_lists_only_what_changed(tmp_path, monkeypatch, is_local):
    monkeypatch.setattr(inotify, "is_local", lambda path: is_local)
    make(tmp_path, *(f"d{number}/in/deep/" for number in range(60)))
    # A folder that is listed within a clock's tick of its last change is rightly listed once more.
    eventually(lambda: version_of(str(tmp_path)) == version_of(str(tmp_path)))
    search = FolderSearch(str(tmp_path))

    def credentials():
        return below(tmp_path, search.run(is_quick=True).credentials)

    assert credentials() == []
    make(tmp_path, "d59/in/deep/.env")
    assert credentials() == ["d59/in/deep/.env"]
    (tmp_path / "d59/in").rename(tmp_path / "d58/moved")
    make(tmp_path, "d59/in/deep/.netrc", "d57/in/.aws/")
    assert credentials() == ["d58/moved/deep/.env", "d59/in/deep/.netrc"]
    (tmp_path / "d58/moved/deep/.env").unlink()
    make(tmp_path, "d57/in/.aws/credentials")
    assert credentials() == ["d57/in/.aws/credentials", "d59/in/deep/.netrc"]

    eventually(lambda: search.is_current(search.run()))
    listed = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    make(tmp_path, "d30/in/deep/a.env")
    assert "d30/in/deep/a.env" in credentials()
    assert below(tmp_path, listed) == ["d30/in/deep"]


def test_every_hook_is_protected_by_itself_or_with_its_folder(tmp_path):
    make(tmp_path, ".git/", *(f"work/all/r{number}/.git/" for number in range(150)))
    assert len(protect(str(tmp_path), HostFolders(), (), "rw").paths) == 151

    make(tmp_path, *(f"work/all/r{number}/.git/" for number in range(MAX_PROTECTED)))
    protection = protect(str(tmp_path), HostFolders(), (), "rw")
    assert below(tmp_path, protection.paths) == [".git", "work/all"]
    assert protection.notes[0].startswith(f"All of {tmp_path}/work/all is read-only")
    with pytest.raises(SandboxError, match="too many to protect"):
        protect(f"{tmp_path}/work/all", HostFolders(), (), "rw")
    assert protect(f"{tmp_path}/work/all", HostFolders(), [".git"], "rw").paths == []
