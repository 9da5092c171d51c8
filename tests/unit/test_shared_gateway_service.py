"""The shared gateway's decisions, and its records."""

import asyncio
import sqlite3
from collections import Counter
from datetime import date
from pathlib import Path
from unittest.mock import Mock

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.shared_gateway import SubmitAccessRequest, VolumeTarget
from sandbox_kernel.cli.admin import _as_cell
from sandbox_kernel.engines import Mount, default_engines
from sandbox_kernel.policy import shared_gateway as service
from sandbox_kernel.policy.host_resources import Gpus
from sandbox_kernel.policy.hosts import parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy
from sandbox_kernel.policy.remote_policy import read_url, shard_of
from sandbox_kernel.policy.rules import hub_rules, parse_entry
from sandbox_kernel.policy.settings import resolve, under_remote_policy
from sandbox_kernel.shared_gateway import accounts, ops, start_box
from sandbox_kernel.shared_gateway.database import ServiceDatabase
from sandbox_kernel.shared_gateway.hub import HubIdentity
from sandbox_kernel.shared_gateway.ops import ServiceCall
from sandbox_kernel.shared_gateway.service import Service
from sandbox_kernel.shared_gateway.user_policy import LoadedSettings

BASE = '[service]\ncert_file = "/c"\nkey_file = "/k"\n[profiles.default]\nimage = "guest"\n'
GROUPS = """
[profiles.large]
[profiles.gpu]
[ceiling]
memory = "8GiB"
[groups.research]
profiles = ["large", "default"]
ceiling = { memory = "64GiB" }
secrets.KEY = { from_env = "FIRST", hosts = ["a.test"] }
[groups.course]
ceiling = { memory = "1GiB" }
secrets.KEY = { from_env = "SECOND", hosts = ["a.test"] }
secrets.OTHER = { from_env = "OTHER", hosts = ["b.test"] }
"""


def parse(text):
    return service.parse("service.toml", text.encode())


@pytest.mark.parametrize(
    ("groups", "asked", "group", "profile", "memory", "secrets"),
    [
        ({"course"}, "default", "course", "default", 1, {"KEY": "SECOND", "OTHER": "OTHER"}),
        ({"course"}, "their-own", "course", "default", 1, {"KEY": "SECOND", "OTHER": "OTHER"}),
        ({"research", "elsewhere"}, "default", "research", "large", 8, {"KEY": "FIRST"}),
        ({"course", "research"}, "large", "research", "large", 8, {"KEY": "FIRST", "OTHER": "OTHER"}),
    ],
)
def test_the_first_group_that_has_the_profile_counts_and_all_lend_secrets(
    groups, asked, group, profile, memory, secrets
):
    found = parse(BASE + GROUPS)
    choice = found.choose(groups, asked)
    settings = found.resolve(choice)
    assert (choice.group, choice.profile, settings.limit_ceilings["memory"] >> 30) == (group, profile, memory)
    assert {name: secret.from_env for name, secret in settings.profile.secrets.items()} == secrets


@pytest.mark.parametrize(("groups", "asked"), [({"course"}, "large"), ({"research"}, "gpu"), ({"*"}, "default")])
def test_what_no_group_has_is_refused(groups, asked):
    with pytest.raises(SandboxError, match="your groups"):
        parse(BASE + GROUPS).choose(groups, asked)


def test_a_file_with_no_groups_gives_everybody_the_default_profile_alone():
    found = parse(BASE + "[profiles.large]")
    assert found.choose((), "default").profile == "default"
    with pytest.raises(SandboxError):
        found.choose((), "large")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[profiles.default]", "_file is not set"),
        (BASE.replace('image = "guest"', ""), "names no image"),
        (BASE.replace("[service]", "[service]\nlisten = 8443"), "service.listen is wrong"),
        (BASE.replace("[service]", "[service]\nshard = 2"), "more than service.shards"),
        (BASE.replace("[service]", "[service]\nstat = '/s'"), "Did you mean 'state'"),
        (BASE + 'engine = "bubblewrap"', 'Use "docker" or "kubernetes"'),
        (BASE + 'workspace = "ro"', "Put it in the users' sandbox.toml"),
        (BASE + 'mounts = ["~/data"]', "Give the full path"),
        (BASE + '[groups.a]\nprofiles = ["defualt"]', "Did you mean 'default'"),
        (BASE + "[groups.a]\nceiling = { memory = 4 }", r"\[groups.a\] of service.toml, ceiling.memory is wrong"),
        (BASE + '[groups.a.quota]\nstorage = "1GiB"', "groups.a.quota.storage cannot be measured"),
        (BASE + "[group.a]", "Did you mean 'groups'"),
        (BASE + '[groups.a]\nmemory = "1GiB"', r"under \[groups.a.ceiling\]"),
        ("groups = 3\n" + BASE, "groups is wrong"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, said):
    with pytest.raises(SandboxError, match=said):
        parse(text)


def test_a_mount_may_not_hold_the_services_own_files(tmp_path):
    (tmp_path / "course").mkdir()
    (file := tmp_path / "service.toml").write_text(BASE + f'mounts = ["{tmp_path}/course"]')
    assert LoadedSettings(str(file)).settings.service.listen == ("0.0.0.0", 8443)
    file.write_text(BASE + f'mounts = ["{tmp_path}"]')
    with pytest.raises(SandboxError, match="would show users"):
        LoadedSettings(str(file))


@pytest.mark.parametrize(
    "target",
    ["", "/", "//a", "/a/", "/a/../etc", "/proc/1", "/run", "/tmp", "/usr/local", "/a\n", "/srv", "/srv/c/d", "/work"],
)
def test_a_volume_has_a_plain_place_of_its_own(target):
    mounts, first = [Mount("/x", "/srv/c")], VolumeTarget(name="a", target="/work", writable=True)
    assert (
        len(start_box.checked_volumes([first, VolumeTarget(name="b", target="/tmp/ü ber", writable=True)], mounts)) == 2
    )
    with pytest.raises(SandboxError, match="cannot put a folder"):
        start_box.checked_volumes([first, VolumeTarget(name="b", target=target, writable=True)], mounts)


def test_volumes_may_not_nest_so_as_to_make_an_engine_work_for_long():
    def nested(outer, inner, depth):
        targets = [*("/a" * n for n in range(1, outer + 1)), *(f"{'/a' * depth}/{n}" for n in range(inner))]
        return start_box.checked_volumes(
            [VolumeTarget(name="a", target=target, writable=True) for target in targets], ()
        )

    assert len(nested(1, 250, 10)) == 251
    for shape, said in (((1, 1, 70), "64 parts"), ((30, 30, 60), "4,000 folders")):
        with pytest.raises(SandboxError, match=said):
            nested(*shape)


def test_a_key_that_the_ceiling_keeps_from_its_host_is_warned_of(tmp_path):
    (tmp_path / "key").write_text("value")
    secret = f'secrets.KEY = {{ from_file = "{tmp_path}/key", hosts = ["a.test"] }}\n'
    (file := tmp_path / "service.toml").write_text(f"{BASE}{secret}[groups.a]\n[groups.b.ceiling]\nallow_net = []")
    (warning,) = LoadedSettings(str(file)).warnings()
    assert warning.startswith("The group b cannot use the secret KEY")


@pytest.mark.parametrize(
    ("keys", "by_default", "most"),
    [
        ("", Gpus(), Gpus()),
        ("gpus = 1", Gpus(1), Gpus(1)),
        ("gpus = 1\n[ceiling]\ngpus = 4", Gpus(1), Gpus(4)),
        ('gpus = "all"\n[ceiling]\ngpus = 2', Gpus(2), Gpus(2)),
        ("gpus = [3, 5]\n[ceiling]\ngpus = 4", Gpus(2, (3, 5)), Gpus(2, (3, 5))),
    ],
)
def test_a_user_gets_no_more_gpus_than_are_offered(tmp_path, keys, by_default, most):
    (file := tmp_path / "service.toml").write_text(BASE + keys)
    offers = LoadedSettings(str(file))
    user_policy = offers.user_policy(offers.settings.choose((), "default"), ())
    for own, expected in (({}, by_default), ({"gpus": "all"}, most), ({"gpus": 0}, Gpus())):
        users = under_remote_policy(resolve([], "default", own), user_policy.terms("ada", "", {}, ""))
        assert user_policy.gpus(users.profile.gpus.at_most(users.max_gpus).count) == expected
    assert user_policy.gpus(1000) == most  # whatever a user's own gateway asks for


def test_shards_share_users_evenly_and_one_more_moves_only_its_own():
    users = [f"user{number}" for number in range(3000)]
    assert all(650 < count < 850 for count in Counter(shard_of(user, 4) for user in users).values())
    assert {shard_of(user, 5) for user in users if shard_of(user, 5) != shard_of(user, 4)} == {5}


@pytest.mark.parametrize(
    "url", ["http://a.test", "a.test:1", "https://a.test/path", "https://u:word@a.test", "https://a:b"]
)
def test_a_token_is_sent_only_to_a_plain_https_address(url):
    assert read_url(" https://a.test:8443/ ") == "https://a.test:8443"
    with pytest.raises(ValueError) as raised:
        read_url(url)
    assert "word" not in str(raised.value)


def test_no_rule_opens_the_hub_by_its_name_or_by_an_address_that_another_name_leads_to():
    variables = {
        "JUPYTERHUB_API_URL": "http://10.0.0.5:8081/hub/api",
        "JUPYTERHUB_HOST": "https://hub.test",
        "JUPYTERHUB_PUBLIC_URL": "",
    }
    allow = [parse_entry(rule) for rule in ("*", "*.test:8081", "10.0.0.0/8:8081")]
    closed, opened = NetworkPolicy(allow, hub=hub_rules(variables)), NetworkPolicy(allow)
    for endpoint in map(parse_endpoint, ("hub.test:443", "ada.hub.test:443", "10.0.0.5:8081")):
        assert ("JupyterHub itself" in closed.check_name(endpoint).message, opened.check_name(endpoint)) == (True, None)
    other = parse_endpoint("other.test:8081")
    hubs, next_door = (parse_endpoint(f"10.0.0.{n}:1").host for n in (5, 6))
    assert (closed.check_address(other, hubs, ()).reason, closed.check_address(other, next_door, ())) == (
        "denied",
        None,
    )


def test_a_flood_is_counted_together_and_hides_no_other_kind_of_entry():
    account = accounts.UserAccount("ada")
    for number in range(3 * accounts.MAX_ENTRIES_PER_HOUR):
        account.count("blocked", "box", f"{number}.test:443").count += 1
    account.count("allowed", "box", "real.test:443").count += 1
    entries = account.take_audit_entries(older_than=float("inf"))
    assert len(entries) <= 2 * accounts.MAX_ENTRIES_PER_HOUR + 2  # twice, if the hour has just turned
    assert sum(entry.count for entry in entries) == 3 * accounts.MAX_ENTRIES_PER_HOUR + 1
    assert entries[-1].subject == "real.test:443"


def test_a_rate_is_refused_past_its_limit_and_comes_back(monkeypatch):
    bucket, now = accounts.RateLimit("starts", 60), 1000
    monkeypatch.setattr(accounts.time, "monotonic", lambda: now)
    for _ in range(60):
        bucket.take()
    with pytest.raises(SandboxError, match="60 starts a minute"):
        bucket.take()
    now += 1
    bucket.take()


def test_text_in_the_audits_csv_stays_text():
    assert list(map(_as_cell, ("=A1", " @x", "a\nb", "a.test", 3))) == ["'=A1", "' @x", "a\\nb", "a.test", "3"]


def test_records_of_format_1_open_whole(tmp_path):
    with sqlite3.connect(tmp_path / "service.sqlite") as database:
        database.executescript((Path(__file__).parents[1] / "formats/service-1.sql").read_text())
    records = ServiceDatabase(tmp_path)
    (lease,), (use,), (appeal,) = records.leases(), records.usage(date(2026, 1, 1)), records.access_requests()
    (entry,) = records.audit(0, "ada", 0)
    assert (records.id, lease.user, lease.volumes) == ("0a1b2c3d", "ada", {"files-1", "layer-1"})
    assert (use.starts, use.received, appeal.state, entry.subject, entry.secrets) == (
        3,
        9,
        "granted",
        "a.test:443",
        "KEY",
    )
    assert (records.audit(0, "bob", 0), records.audit(0, None, entry.number)) == ([], [])
    records.trim_audit(entry.time + 1)
    assert records.audit(0, None, 0) == []


def test_use_is_counted_once_if_its_writing_is_cancelled(tmp_path):
    (file := tmp_path / "service.toml").write_text(BASE.replace("\n", f'\nstate = "{tmp_path}"\n', 1))
    shared = Service(str(file), LoadedSettings(str(file)), None, default_engines())
    shared.account("ada").total.starts = 1

    async def stop_in_a_round():
        writing = asyncio.create_task(shared.flush())
        await asyncio.sleep(0)
        writing.cancel()
        await shared.flush()

    asyncio.run(stop_in_a_round())
    assert [use.starts for use in shared.database.usage(date.min)] == [1]


def test_a_request_that_could_not_be_stored_is_filed_when_it_is_made_again(tmp_path, monkeypatch):
    settings = BASE.replace("\n", f'\nstate = "{tmp_path}"\n', 1) + "allow_net = []\n[ceiling]\nallow_net = []\n"
    (file := tmp_path / "service.toml").write_text(settings)
    shared = Service(str(file), LoadedSettings(str(file)), None, default_engines())
    call, request = (
        ServiceCall(shared, HubIdentity("ada", frozenset(), True, False), "", None, None),
        SubmitAccessRequest(profile="default", rule="a.test", reason=""),
    )
    with monkeypatch.context() as patch:
        patch.setattr(shared.database, "save_access_request", Mock(side_effect=OSError))
        with pytest.raises(OSError):
            asyncio.run(ops.ask(call, request))
    assert asyncio.run(ops.ask(call, request)).is_filed
    assert [appeal.rule for appeal in shared.database.access_requests()] == ["a.test"]
