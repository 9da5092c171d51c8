"""The monitor's state, when the event loop and a thread use it at the same time."""

from types import SimpleNamespace

from sandbox_kernel.gateway.monitor import disk, unsafe_files


def plan_exposing(*folders):
    return SimpleNamespace(
        settings=SimpleNamespace(profile=SimpleNamespace(unprotect=())),
        mount_plan=SimpleNamespace(exposed={str(folder): [] for folder in folders}),
    )


def test_alarms_are_made_while_a_walk_finds_that_every_folder_has_gone(monkeypatch):
    meter = disk.DiskMeter()
    meter._free = {1: 100, 2: 100}
    meter._disk_roots = {1: "/one", 2: "/two"}
    monkeypatch.setattr(disk, "Watch", lambda *_: setattr(meter, "_free", {}))
    assert len(meter.alarms(10)) == 2


def test_a_search_does_not_bring_back_a_folder_that_a_new_plan_has_dropped(tmp_path, monkeypatch):
    detector = unsafe_files.AutorunFileDetector()
    detector.include(plan_exposing(tmp_path / "one", tmp_path / "two"))
    search = unsafe_files.shared_search

    def search_during_a_move(top):
        detector.include(plan_exposing(tmp_path / "moved"))
        monkeypatch.setattr(unsafe_files, "shared_search", search)
        return search(top)

    monkeypatch.setattr(unsafe_files, "shared_search", search_during_a_move)
    detector.take(is_quick=True)
    (tmp_path / "two/.git").mkdir(parents=True)
    assert detector.take(is_quick=False) == []
