"""The guest's /etc is written again for a new box while the old one still reads it."""

import os

from sandbox_kernel.planning import etc


def test_no_file_is_changed_in_place(tmp_path):
    etc.write(tmp_path, whole=True)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    right = {path: path.read_bytes() for path in files}
    (outdated := tmp_path / "os-release").write_bytes(b"before an upgrade")
    for path in files:
        os.utime(path, (1, 1))
    with outdated.open("rb") as held:
        etc.write(tmp_path, whole=True)
        assert held.read() == b"before an upgrade"
    assert [path for path in files if path.stat().st_mtime != 1] == [outdated]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == right
