"""What happens when a quota is used up."""

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.internet import FETCH
from tests.support.waiting import eventually

MIB = 1 << 20


def refused(name):
    with pytest.raises(SandboxError, match=f"the {name} quota is used up") as refusal:
        Sandbox.create()
    assert refusal.value.reason == "quota_exceeded"
    assert f"raise `{name}` under [quota]" in refusal.value.hint


def test_egress_is_cut_off_in_the_middle_of_a_download(world, internet):
    def fetch(size):
        return box.exec(["python", "-"], stdin=f"{FETCH}print(len(fetch('http://a.test/bytes?n={size}')))")

    server = internet.api("a.test:80")
    internet.configure('[quota]\negress = "2MiB"\nperiod = "week"', allow_net=["a.test"])
    with Sandbox.create() as box:
        assert fetch(MIB).stdout == f"{MIB}\n"
        (quota,) = Sandbox.usage().quotas
        assert (quota.name, quota.period, quota.left) == ("egress", "week", pytest.approx(MIB, abs=2000))
        cut = fetch(50 * MIB)
        assert cut.exit_code == 1
        assert "the egress quota is used up" in cut.notices[0]
        assert box.stats().received < 3 * MIB
        assert "the egress quota is used up" in fetch(1).notices[0]
        assert len(server.seen) == 2
        assert {event.details["quota"] for event in box.events(kind="limit-exceeded")} == {"egress"}
        assert [warning.reason for warning in box.health().warnings] == ["quota_exceeded"]
        refused("egress")
        assert len(Sandbox.usage().sandboxes) == 1
        internet.configure('[quota]\negress = "9MiB"', allow_net=["a.test"])
        eventually(lambda: fetch(5).stdout == "5\n", 30)


@pytest.mark.slow
def test_used_up_cpu_time_stops_a_box_and_holds_for_the_next_gateway(world):
    world.configure('[quota]\ncpu = "1500ms"')
    with Sandbox.create() as box:
        assert box.exec("echo fine").stdout == "fine\n"
        with pytest.raises(SandboxError, match="stopped because the cpu quota is used up"):
            box.exec("python -c 'while True: pass'", timeout=60)
        with pytest.raises(SandboxError, match="cannot start"):
            box.exec("true")
        assert [warning.reason for warning in box.health().warnings] == ["sandbox_lost", "quota_exceeded"]
        assert box.events(kind="limit-exceeded")[0].details["quota"] == "cpu"
    world.cli("gateway", "stop")
    refused("cpu")
    assert world.leftovers() == []
    world.configure()
    with Sandbox.create() as box:
        assert box.exec("true").exit_code == 0
