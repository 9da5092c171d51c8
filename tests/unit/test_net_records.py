"""The bounds of the log, and the life of a request."""

import asyncio
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.gateway.network import connection_log, observer
from sandbox_kernel.gateway.network.connection_log import suggest_rules
from sandbox_kernel.policy.hosts import Endpoint
from sandbox_kernel.policy.rules import Rule
from sandbox_kernel.store import history


@pytest.fixture
def log(tmp_path):
    return history.NetLog(SimpleNamespace(state=tmp_path))


def fill(log, sandbox, lines):
    kept = connection_log.ConnectionLog(log, (sandbox, "box", None))
    for host, decision in lines:
        kept.row(None, host, 443, decision).count += 1
    asyncio.run(kept.flush())


@pytest.mark.parametrize("limit", ["MAX_PER_CELL", "MAX_ENTRIES"])
def test_a_flood_of_refusals_is_folded_and_hides_nothing(log, monkeypatch, limit):
    monkeypatch.setattr(connection_log, limit, 3)
    fill(log, "id", [*((f"h{n}.test", "blocked") for n in range(50)), ("real.test", "allowed")])
    found = [(entry.host, entry.count) for entry in log.of_sandbox("id", 100)]
    assert found == [("h0.test", 1), ("h1.test", 1), ("h2.test", 1), ("(others)", 47), ("real.test", 1)]


def test_the_oldest_entries_make_room(log, monkeypatch):
    monkeypatch.setattr(history, "MAX_NET_ENTRIES", 5)
    for sandbox in ("old", "new"):
        fill(log, sandbox, [(f"h{n}.test", "allowed") for n in range(4)])
    assert [len(log.of_sandbox(sandbox, 100)) for sandbox in ("old", "new")] == [1, 4]
    assert log.latest_id("box") == "new"


def test_a_log_of_format_1_opens(log, tmp_path):
    with sqlite3.connect(tmp_path / "network.sqlite") as database:
        database.executescript((Path(__file__).parents[1] / "formats/network-1.sql").read_text())
    (entry,) = log.of_folder("/home/example/project/below", 10)
    assert (entry.cell, entry.host, entry.received, entry.secrets) == (3, "a.test", 2000, ["KEY"])
    assert suggest_rules([entry]).allowed == ["a.test"]


@pytest.mark.parametrize("lifetime", [3600, -1])
def test_requests_and_single_grants_expire(monkeypatch, lifetime):
    waiting, rule = observer.AccessRequests(), Rule("a.test")
    waiting.add(rule, "first")
    assert waiting.add(rule, "changed").reason == "first"
    monkeypatch.setattr(observer, "LIFETIME", lifetime)
    waiting.grant_once(rule)
    assert waiting.use_single_grant(Endpoint("a.test", 443)) == (lifetime > 0)
    waiting.add(rule, "")
    if lifetime > 0:
        waiting.grant_once(rule)
    else:
        with pytest.raises(SandboxError, match="expired"):
            waiting.grant_once(rule)
