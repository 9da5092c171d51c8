"""The bounds of the record of events, quotas' arithmetic, and reading control groups."""

import asyncio
import base64
import json
import sqlite3
import time
from datetime import UTC, date, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.telemetry import SandboxUsage
from sandbox_kernel.egress import scrub
from sandbox_kernel.engines import Counters, Usage
from sandbox_kernel.engines.linux.cgroups import UsageMeter, usage_from_docker_stats
from sandbox_kernel.gateway.telemetry import recorder
from sandbox_kernel.hostfs import settings_files
from sandbox_kernel.policy import schema
from sandbox_kernel.policy.quotas import Quota
from sandbox_kernel.store import history as stored
from sandbox_kernel.store.history import EventFilter
from sandbox_kernel.views import telemetry as views


@pytest.fixture
def history(tmp_path):
    return stored.History(SimpleNamespace(state=tmp_path))


def row(id, ended=None, **used):
    usage = SandboxUsage(id=id, name=id, agent=None, created=1.0, ended=ended, **used)
    return stored.SandboxRow(usage, None, "me", [], "/folder", True)


def fill(history, sandbox, kind, count):
    history.write([row(sandbox)], [stored.EventRow(sandbox, kind, "me", n, "guest", "{}") for n in range(count)])


def kept(history, sandbox, **wanted):
    return history.read_events(EventFilter("me", sandbox=sandbox, **wanted), 1000).events


def test_a_flood_pushes_out_only_its_own_kind_and_sandbox(history, monkeypatch):
    monkeypatch.setattr(stored, "MAX_PER_KIND", 30)
    monkeypatch.setattr(stored, "MAX_EVENTS", 20)
    fill(history, "quiet", "file-read", 5)
    fill(history, "loud", "created", 1)
    fill(history, "loud", "file-read", 500)
    assert [event.time for event in kept(history, "loud")] == [0, *range(470, 500)]
    history.prune()
    assert (len(kept(history, "quiet")), len(kept(history, "loud"))) == (5, 15)


def test_old_sandboxes_make_room_but_still_count_against_a_quota(history, monkeypatch):
    monkeypatch.setattr(stored, "MAX_SANDBOXES", 2)
    now = time.time()
    for _ in range(2):  # totals, so a repeat adds nothing
        history.write([row("live", cpu_seconds=1), *(row(f"s{n}", now + n, cpu_seconds=2) for n in range(4))], [])
    history.prune()
    assert {usage.id for usage in history.sandbox_usage("me", None, None)} == {"live", "s2", "s3"}
    assert [s.used for s in history.quota_statuses("me", [Quota("cpu", 10, "month")], 0)] == [9]
    assert history.quota_statuses("another", [Quota("cpu", 10, "month")], 0)[0].left == 10


def test_a_cursor_pages_through_everything_once(history):
    fill(history, "a", "file-read", 7)
    fill(history, "b", "file-read", 3)
    seen, cursor = [], 0
    while (page := history.read_events(EventFilter("me", sandbox="a"), 3, cursor)).events:
        seen, cursor = [*seen, *(event.time for event in page.events)], page.cursor
    assert (seen, cursor) == (list(range(7)), 10)


def test_events_past_the_rate_are_counted_and_cost_no_other(history, monkeypatch):
    monkeypatch.setattr(recorder, "BURST", 10)
    monkeypatch.setattr(recorder, "PER_SECOND", 1e-9)
    taking, source = recorder.EventRecorder(history), recorder.EventSource("a", "me")
    for by in ["guest"] * 5000 + ["user"]:
        taking.add(source, "command-run", by, {})
    asyncio.run(taking.write(list))
    *runs, told = kept(history, "a")
    assert [event.by for event in runs] == ["guest"] * 10 + ["user"]
    assert (told.kind, told.details) == ("limit-exceeded", {"limit": "events", "kind": "command-run", "dropped": 4990})


def test_events_wait_while_the_record_cannot_be_written(history, tmp_path):
    (file := tmp_path / "history.sqlite").write_text("damaged" * 100)
    taking = recorder.EventRecorder(history)
    taking.add(recorder.EventSource("a", "me"), "created", "user", {})
    asyncio.run(taking.write(list))
    assert taking.write_error.reason == "store_failed"
    file.unlink()
    asyncio.run(taking.write(list))
    assert (taking.write_error, [event.kind for event in kept(history, "a")]) == (None, ["created"])


def test_details_are_small_and_printable():
    given = {"text": "\x1b[2J\udcff" + "é" * 10**6, "paths": ["\0" * 4000] * 5000, "n": 10**400, "x": float("nan")}
    encoded = recorder.EventSanitizer([]).encode(given)
    found = json.loads(encoded)
    assert len(encoded.encode()) < 2 * recorder.MAX_BYTES
    assert found["text"].startswith(r"\x1b[2J\udcff")
    assert len(found["paths"]) + found["paths_omitted"] == 5000
    plain = {"path": "a b/é.txt", "bytes": 3, "ok": True, "code": None, "runs": [1, 2]}
    assert json.loads(recorder.EventSanitizer([]).encode(plain)) == plain


@pytest.mark.parametrize("secret", ["sk-0123456789abcdef", "sk-" + "0123456789" * 300])
def test_no_part_of_a_secret_is_kept_wherever_the_text_is_cut(secret):
    trimmer = recorder.EventSanitizer(scrub.forms(secret))
    for at in range(recorder.MAX_TEXT - 30, recorder.MAX_TEXT):
        assert "sk-" not in trimmer.encode({"command": ("x" * at + secret)[:2000]})
    encoded = base64.b64encode(secret.encode()).decode()
    assert encoded[:12] not in trimmer.encode({"items": [encoded]})
    assert json.loads(trimmer.encode({"url": "https://me:pw@a.test/x@y"})) == {"url": "https://*****@a.test/x@y"}


def test_a_view_escapes_an_event():
    event = {"time": 0, "name": "a", "kind": "file-read", "by": "guest", "details": {"path": "<b>\x1b\u202e"}}
    table = views.events({"events": [event]})
    assert (str(table) + views.event_line(event)).replace("\n", "").isprintable()
    assert "&lt;b&gt;" in table.html()


def test_a_record_of_format_1_opens(history, tmp_path):
    with sqlite3.connect(tmp_path / "history.sqlite") as database:
        database.executescript((Path(__file__).parents[1] / "formats/history-1.sql").read_text())
    (event,) = history.read_events(EventFilter("1000", "helper", folder="/home/example/project"), 9).events
    assert (event.id, event.name, event.kind, event.details["command"]) == (7, "box", "command-run", "ls")
    (usage,) = history.sandbox_usage("1000", None, "box")
    assert (usage.cpu_seconds, usage.memory_hours, usage.received, usage.storage) == (12.5, 0.25, 2000, 4096)
    assert history.quota_statuses("1000", [Quota("cpu", 10, "month")], 0)[0].used == 0
    fill(history, "new", "created", 1)
    assert kept(history, "new")[0].id == 8


@pytest.mark.parametrize(
    ("period", "first", "following"),
    [("day", (2, 29), (3, 1)), ("week", (2, 28), (3, 6)), ("month", (2, 1), (3, 1))],
)
def test_a_period_follows_the_calendar(period, first, following):
    now = datetime(2028, 2, 29, 23, 59, tzinfo=UTC).timestamp()
    assert Quota("cpu", 1, period).days(now) == (date(2028, *first), date(2028, *following))


def test_a_users_file_cannot_loosen_the_systems_quota(tmp_path, monkeypatch):
    (tmp_path / "sandbox.toml").write_text('[quota]\ncpu = "1h"\nstorage = "1GiB"')
    (own := tmp_path / "own.toml").write_text('[quota]\ncpu = "9h"\nstorage = "9GiB"\nperiod = "day"')
    monkeypatch.setattr(settings_files, "SYSTEM_CONFIG_PATH", [str(tmp_path)])
    caller = SimpleNamespace(variables={}, settings=[str(own)], required_settings=None, python="/usr/bin/python3")
    found, _ = settings_files.load_settings(caller, "default", {}, SimpleNamespace(folder_holding=lambda path: None))
    assert set(found.quota) == {Quota("cpu", 3600, "month"), Quota("cpu", 32400, "day"), Quota("storage", 2**30, None)}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("cpu = 5", "needs a unit"),
        ("memory_hours = nan", "above 0"),
        ('memory_hours = "5"', "without quotes"),
        ('period = "weak"', "'week'"),
        ('egres = "1GiB"', "'egress'"),
    ],
)
def test_a_bad_quota_is_explained(line, said):
    with pytest.raises(SandboxError, match=said):
        schema.parse("sandbox.toml", f"[quota]\n{line}".encode())


def test_only_a_boxs_own_v2_group_is_believed(tmp_path):
    files = {
        "cpu.stat": "usage_usec 2500000\nuser_usec 1",
        "memory.current": "1000",
        "memory.stat": "anon 500\nshmem 100\nactive_file 250\ninactive_file 150",
        "memory.events": "oom 3\noom_kill 2",
        "pids.current": "7",
        "pids.events": "max 4",
    }
    (tmp_path / "cgroup.controllers").touch()
    (tmp_path / "box.scope").mkdir()
    for name, text in files.items():
        (tmp_path / "box.scope" / name).write_text(text)
    inside = SimpleNamespace(groups=lambda: [["", "/box.scope"]], usage=lambda: Usage(1.0, 20, 3))
    own, shared = UsageMeter(inside, "box", tmp_path), UsageMeter(inside, "another", tmp_path)
    assert (own.usage(), own.counters()) == (Usage(2.5, 600, 7), Counters(2, 4))
    assert (shared.usage(), shared.counters()) == (Usage(1.0, 20, 3, {"cpu", "memory", "processes"}), Counters())
    assert usage_from_docker_stats({"memory_stats": {}, "cpu_stats": {"cpu_usage": {"total_usage": 0}}}) is None
