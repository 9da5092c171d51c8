"""What a spawn policy leaves for a child, who may address one, and a child's network within its parent's."""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.policy import hosts as links
from sandbox_kernel.policy import spawn
from sandbox_kernel.policy.access import Principal, Role, Target, authorize
from sandbox_kernel.policy.hosts import Endpoint, parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy
from sandbox_kernel.policy.rules import Rule, parse_entry
from sandbox_kernel.policy.spawn import ChildRequest, ChildSize, SpawnPolicy

MIB = 1 << 20
POLICY = SpawnPolicy(at_once=3, in_all=5, depth=2, total_memory=600 * MIB, total_cpus=1.5, memory=256 * MIB)
NEVER = {"snapshot-save", "snapshot-restore", "snapshot-delete", "snapshot-list", "undo", "clone", "reset", "promote"}
NEVER |= {"share", "unshare", "secrets-set"}


@pytest.mark.parametrize(
    ("wish", "held", "ceiling", "given", "says"),
    [
        (ChildRequest(), [], {}, (256, 1, 3600), []),
        (ChildRequest(64 * MIB, 0.5, 5), [], {}, (64, 0.5, 5), []),
        (
            ChildRequest(999 * MIB, 8, 7200),
            [],
            {},
            (256, 1, 3600),
            ["memory is 256MiB", "cpus is 1 and not 8", "is 3600s"],
        ),
        (
            ChildRequest(),
            [ChildSize(500 * MIB, 1.2)],
            {},
            (100, 0.3, 3600),
            ["100MiB and not 256MiB", "family has left"],
        ),
        (ChildRequest(200 * MIB), [], {"memory": 128 * MIB, "lifetime": 60}, (128, 1, 60), ["memory is 128MiB"]),
    ],
)
def test_a_wish_is_clamped_and_each_cut_is_named(wish, held, ceiling, given, says):
    found = spawn.allocate(POLICY, ceiling, wish, held, 4, 2)
    assert (found.size.memory / MIB, found.size.cpus, found.lifetime) == given
    assert [words in note for words, note in zip(says, found.notes, strict=True)] == [True] * len(says)


@pytest.mark.parametrize(
    ("held", "spawned", "depth", "key"),
    [
        ([], 0, 3, "depth"),
        ([], 5, 1, "in_all"),
        ([ChildSize(64 * MIB, 0.1)] * 3, 3, 1, "at_once"),
        ([ChildSize(550 * MIB, 0.1)], 1, 1, "total_memory"),
        ([ChildSize(64 * MIB, 0.7), ChildSize(64 * MIB, 0.8)], 2, 1, "total_cpus"),
    ],
)
def test_a_family_with_no_room_is_told_which_key_to_raise(held, spawned, depth, key):
    with pytest.raises(spawn.BudgetExceeded) as caught:
        spawn.allocate(POLICY, {}, ChildRequest(), held, spawned, depth)
    assert (caught.value.reason, f"`{key}`" in caught.value.hint) == ("spawn_limit", True)


def test_who_may_address_a_child():
    child = Target("ann", "kid", frozenset({"bot"}), parent="one")

    def allowed(role, **who):
        return {name for name, op in OPERATIONS.items() if not authorize(Principal(role, "ann", **who), op, child)}

    guests = {name for name, op in OPERATIONS.items() if op.guest}
    assert allowed(Role.USER) == OPERATIONS.keys() - NEVER
    assert allowed(Role.GUEST, sandbox="kid") == guests - NEVER
    assert allowed(Role.GUEST, sandbox="one") == (guests | {"destroy"}) - NEVER
    assert allowed(Role.AGENT, agent="bot") == {n for n, op in OPERATIONS.items() if op.guest or op.agent} - NEVER
    assert allowed(Role.GUEST, sandbox="two") == allowed(Role.AGENT, agent="other") == set()


def policy(*allow, **more):
    return NetworkPolicy(allow=list(map(parse_entry, allow)), **more)


def verdict(network, endpoint):
    denial = network.check_name(parse_endpoint(endpoint))
    return denial.reason if denial else "ok"


def test_a_child_is_within_every_ancestor():
    top = policy("a.test", "b.test", "c.test", revoked=[parse_entry("c.test")])
    low = policy("*", "10.0.0.0/8", parent=policy("*", "10.0.0.0/8", parent=top, deny=[parse_entry("b.test")]))
    assert [verdict(low, f"{name}.test:443") for name in "abcd"] == ["ok", "denied", "revoked", "above_parent"]
    assert verdict(replace(low, parent=replace(top, locked=True)), "a.test:443") == "locked"
    private = Endpoint("a.test", 443), ip_address("10.0.0.1"), ()
    assert (low.check_address(*private).reason, replace(low, parent=None).check_address(*private)) == (
        "private_address",
        None,
    )


def test_a_mirror_on_this_machine_is_refused_by_its_presets_name():
    mirror = NetworkPolicy(allow=[Rule("localhost", 8080, mirror=True, preset="@pip")])
    denial = replace(mirror, parent=policy()).check_name(Endpoint("localhost", 8080))
    assert (denial.reason, "@pip" in denial.hint) == ("above_parent", True)
    assert verdict(replace(mirror, parent=mirror), "localhost:8080") == "ok"


def test_only_a_link_opens_a_sandboxs_name_and_deny_rules_close_it():
    db = "db.sandbox.internal:80"
    linked = policy("*", linked=[parse_endpoint(db)], parent=policy())
    assert [verdict(linked, at) for at in (db, "db.sandbox.internal:443", "x.sandbox.internal:80")] == [
        *("ok", "not_linked", "not_linked")
    ]
    assert linked.ports_for("db.sandbox.internal") == {80}
    assert verdict(replace(linked, parent=policy(revoked=[parse_entry("*")])), db) == "revoked"


@pytest.mark.parametrize(("name", "host"), [("My.db", "my.db"), ("box:a:1", "1.a.box"), ("a..b", "0a1b")])
def test_every_sandbox_has_a_host_name(name, host):
    assert links.peer_host_name(name, "0a1b") == f"{host}.sandbox.internal"
