"""Figures for Prometheus, from Jupyter and from the command line."""

import sqlite3
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.client.metrics import PREFIX, SandboxCollector
from tests.support.waiting import eventually
from tests.support.world import has_ended


def ours(text):
    return {
        " ".join((sample.name.removeprefix(PREFIX), *sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith(PREFIX)
    }


def now():
    return ours(generate_latest(SandboxCollector()).decode())


def test_with_no_gateway_all_is_zero_and_nothing_is_made(world):
    found = ours(world.cli("metrics").stdout)
    assert (found["starts_total bubblewrap"], set(found.values())) == (0, {0})
    assert (world.gateways(), world.state.exists()) == ([], False)


def test_counts_of_format_1_are_read_and_another_machines_gauges_are_not(world):
    world.state.mkdir(parents=True)
    with sqlite3.connect(world.state / "metrics.sqlite") as record:
        record.executescript((Path(__file__).parents[1] / "formats/metrics-1.sql").read_text())
    assert {name: value for name, value in now().items() if value} == {"starts_total docker": 7}


@pytest.mark.slow
def test_what_is_counted_outlasts_the_gateway_and_what_is_in_use_does_not(world):
    world.configure("[ceiling]\nsandboxes = 2")
    with Sandbox.create() as cold:
        cold.exec("getent hosts one.test two.test; head -c 3000000 /dev/urandom > ~/file")
        eventually(lambda: Sandbox.info().pool.warm, 60)
        with Sandbox.create():
            with pytest.raises(SandboxError, match="the limit"):
                Sandbox.create()
            Sandbox.usage()
            eventually(lambda: now()["sandboxes running"] == 2 and now()["start_failures_total too_many"], 30)
            eventually(lambda: now()["cpu_seconds_total"] and now()["disk_bytes"] >= 3000000, 30)
            live = now()
            assert (live["gateways"], live["memory_bytes"] > 10 << 20, live["processes"] > 2) == (1, True, True)
            (gateway,) = world.gateways()
            gateway.kill()
            eventually(lambda: has_ended(gateway))
    after = now()
    counts = "starts_total bubblewrap", "pool_hits_total", "pool_misses_total", "start_failures_total too_many"
    assert [after[name] for name in counts] == [2, 1, 1, 1]
    assert after["denials_total not_allowed"] >= 2
    assert not any(value for name, value in after.items() if "_total" not in name)
    assert not any(".test" in name for name in after)

    world.cli("create", "another")
    world.cli("gateway", "stop")
    assert now()["starts_total bubblewrap"] == 3


@pytest.mark.slow
def test_jupyter_serves_them_to_its_user_and_keeps_no_gateway_up(world):
    world.set_pool('pool = 0\nidle = "1s"')  # with a pool, the server would start a gateway and keep it up
    server = world.server()
    assert server.request("GET", "metrics", headers={}, allow_redirects=False).status_code in (302, 403)

    def scraped():
        return ours(server.request("GET", "metrics").text)

    assert (scraped()["starts_total bubblewrap"], world.gateways()) == (0, [])
    server.request("DELETE", server.start_kernel().path)
    eventually(lambda: scraped()["starts_total bubblewrap"] == 1 and not world.gateways(), 30)

    (world.state / "metrics.sqlite").unlink()
    (world.state / "metrics.sqlite").write_bytes(b"damaged" * 1000)
    assert (scraped(), "kernel_currently_running" in server.request("GET", "metrics").text) == ({}, True)
    assert "doctor --fix" in world.cli("metrics", status=1).stderr
