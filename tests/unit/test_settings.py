"""Reading sandbox.toml files and merging them."""

import re
import tomllib
from types import SimpleNamespace

import pytest

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.settings_files import lookalikes, overridden
from sandbox_kernel.policy import shared_gateway
from sandbox_kernel.policy.host_resources import ALL_GPUS, Gpus
from sandbox_kernel.policy.hosts import Endpoint, parse_endpoint
from sandbox_kernel.policy.previews import PreviewSettings
from sandbox_kernel.policy.regions import Cluster, Region
from sandbox_kernel.policy.rules import Rule
from sandbox_kernel.policy.schema import MAX_FILE_BYTES, REFERENCE, parse
from sandbox_kernel.policy.secrets import SecretScope
from sandbox_kernel.policy.settings import DEFAULT_IDLE, Profile, Settings, resolve, tightened
from sandbox_kernel.policy.spawn import SpawnPolicy
from sandbox_kernel.policy.values import MAX_LIST

DEFAULT = "[profiles.default]\n"


def load(*texts, profile="default", **overrides):
    return resolve([parse(f"{n}.toml", text.encode()) for n, text in enumerate(texts)], profile, overrides)


def refusal(data):
    with pytest.raises(SandboxError) as caught:
        parse("my.toml", data if isinstance(data, bytes) else data.encode())
    assert caught.value.reason == "bad_settings"
    assert "my.toml" in caught.value.message
    return str(caught.value)


def test_the_default_is_pip_alone_and_an_empty_list_stays_empty():
    assert load() == load("") == Settings(Profile(allow_net=("@pip",)), {}, {}, None, None, {}, (), frozenset())
    assert load(DEFAULT + "allow_net = []").profile.allow_net == ()


def test_every_profile_key_is_read():
    text = """engine = " Docker"\nimage = "r.test:5000/team/notebook:1.2"\nruntime = "runsc"
        allow_net = ["a.test"]\ndeny_net = ["b.test"]\nmemory = "64MiB"\ncpus = 0.01\nprocesses = 64
        env = { TZ = "UTC" }\npass_env = ["LANG"]\nstart_timeout = "1m"
        unprotect = [".git/"]\noutputs = "Strict"
    """
    assert load(DEFAULT + text).profile == Profile(
        engine="docker",
        image="r.test:5000/team/notebook:1.2",
        runtime="runsc",
        allow_net=(Rule("a.test"),),
        deny_net=(Rule("b.test"),),
        memory=64 << 20,
        cpus=0.01,
        processes=64,
        env={"TZ": "UTC"},
        pass_env=("LANG",),
        start_timeout=60,
        unprotect=(".git",),
        outputs="strict",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_endings_change_nothing(encoding, newline):
    data = f'{DEFAULT}env.A = """é\nb"""\n'.replace("\n", newline).encode(encoding)
    assert parse("my.toml", data).profiles == {"default": {"env": {"A": "é\nb"}}}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            DEFAULT + "alow_net = []",
            "'profiles.default.alow_net' is not a setting.\nDid you mean 'allow_net'?",
        ),
        ("[profile.default]", "Did you mean 'profiles'?"),
        ("[gateway]\nzzz = 1", "Choose from: idle, pool, spares."),
        ("allow_net = []", "Put it under [profiles.default]."),
        ('[profiles]\nmemory = "1G"', "Put it under [profiles.default]."),
        (DEFAULT + 'ca_file = "x"', "Put it under [network]."),
        ('[profiles."../x"]', "is not a name"),
        ("profiles = 1", "must be a table"),
        ('[network.routes]\na.test = "10.0.0.1:80"', "put the name in quotes"),
        ('[network.routes]\n"a.test" = "10.0.0.1:80"', "needs a port"),
        (DEFAULT + "memory = 4GiB", "line 2"),
        (b"# \xe9", "not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(text, says):
    assert says in refusal(text)


@pytest.mark.parametrize(
    ("key", "value", "says"),
    [
        ("allow_net", '"a.test"', 'a list, as in ["a.test"]'),
        ("allow_net", "[1]", "text in quotes"),
        ("deny_net", '["*a.test"]', "'*.a.test'"),
        ("engine", '"dokcer"', "Did you mean 'docker'?"),
        ("memory", "4", 'needs a unit, as in "4GiB"'),
        ("memory", '"63MiB"', "the least is 64MiB"),
        ("start_timeout", "30", 'needs a unit, as in "30s"'),
        *(("cpus", value, "from 0.01") for value in ("0", "true", '"2"', "nan", "inf")),
        pytest.param("cpus", "9" * 400, "a number", id="cpus-beyond-a-float"),
        *(("processes", value, "whole number") for value in ("63", "4000001", "100.0")),
        *(("image", f'"{name}"', "image name") for name in ("", "a,b", "a b", "--privileged", "a/../../b")),
        ("spawn", "{ at_onse = 2 }", "Did you mean 'at_once'?"),
        ("spawn", "{ depth = 5 }", "in depth, it must be a whole number"),
        ("spawn", "{ ports = [0] }", "from 1 to 65535"),
        ("spawn", "{ ports = 80 }", "as in [8000]"),
        ("runtime", '"/bin/sh"', "is not a name"),
        ("env", '{ "A=B" = "c" }', "name of a variable"),
        ("env", r'{ A = "\u0000" }', "NUL"),
        *(("pass_env", f'["{name}"]', "control of") for name in ("JUPYTERHUB_API_TOKEN", "JUPYTER_TOKEN")),
    ],
)
def test_a_bad_value_names_its_key(key, value, says):
    error = refusal(f"{DEFAULT}{key} = {value}")
    assert f"profiles.default.{key} is wrong" in error
    assert says in error


def test_files_and_lists_are_bounded():
    assert load("#" * MAX_FILE_BYTES) == load()
    assert "larger than 1 MiB" in refusal("#" * (MAX_FILE_BYTES + 1))
    entries = '"a.test",' * MAX_LIST
    assert len(load(f"{DEFAULT}allow_net = [{entries}]").profile.allow_net) == MAX_LIST
    assert f"the limit is {MAX_LIST}" in refusal(f'{DEFAULT}allow_net = [{entries}"a.test"]')


@pytest.mark.parametrize(
    "line",
    [
        "env = " + "[" * 2000 + "]" * 2000,
        "env = " + "{a=" * 2000 + "1" + "}" * 2000,
        "engine" + ".a" * 2000 + "=1",
    ],
    ids=["lists", "tables", "dotted keys"],
)
def test_deep_nesting_gets_a_short_error(line):
    assert len(refusal(DEFAULT + line)) < 600


def test_layers_go_from_default_to_profile_to_request():
    system = """profiles.default = { cpus = 1, processes = 100, env = { A = "1", B = "1" } }
        profiles.big = { memory = "8G", allow_net = ["a.test"], deny_net = ["x.test"] }"""
    user = """profiles.default = { cpus = 2, memory = "1G", env = { B = "2" } }
        profiles.big = { allow_net = ["b.test"], deny_net = ["y.test", "x.test"] }"""
    big = load(system, user, profile="big", processes=200, deny_net=[])
    assert big.profile == Profile(
        allow_net=(Rule("b.test"),),
        deny_net=(Rule("x.test"), Rule("y.test")),
        memory=8 << 30,
        cpus=2,
        processes=200,
        env={"A": "1", "B": "2"},
    )
    assert big.origins == {
        "memory": "0.toml",
        **dict.fromkeys(("cpus", "env", "allow_net"), "1.toml"),
        **dict.fromkeys(("processes", "deny_net"), "the request"),
    }
    assert load(system, user).profile.memory == 1 << 30


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"profile": "bigg"}, "no profile 'bigg'.\nDid you mean 'big'?"),
        ({"allow_net": None}, "In the request, allow_net is wrong"),
        ({"ceiling": {}}, "In the request, 'ceiling' is not a setting"),
    ],
)
def test_a_request_is_checked_like_a_file(asked, says):
    with pytest.raises(SandboxError) as caught:
        load("[profiles.big]", **asked)
    assert says in str(caught.value)


@pytest.mark.parametrize("order", [1, -1])
def test_the_strictest_ceiling_wins_in_any_order(order):
    files = [
        'ceiling = { memory = "1G", cpus = 8, allow_net = [] }',
        'ceiling = { memory = "2G", cpus = 4, processes = 99, allow_net = ["*"] }',
    ]
    settings = load(*files[::order])
    assert settings.limit_ceilings == {"memory": 1 << 30, "cpus": 4, "processes": 99}
    assert set(settings.net_ceilings) == {(), (Rule("*"),)}


def test_later_files_win_outside_profiles_and_routes_add_up():
    settings = load(
        'gateway.idle = "1m"\n[network]\nca_file = "a"\nroutes = { "a.test:1" = "x:1", "b.test:1" = "x:2" }',
        '[network]\nca_file = "b"\nroutes = { "B.test:1" = "[::1]:3" }',
    )
    assert (settings.idle, settings.ca_file) == (60, "b")
    assert settings.routes == {
        Endpoint("a.test", 1): Endpoint("x", 1),
        Endpoint("b.test", 1): parse_endpoint("[::1]:3"),
    }


def test_an_invisible_no_break_space_is_named():
    with pytest.raises(SandboxError, match="no-break spaces"):
        parse("f", '[profiles.default]\nmemory\u00a0= "4GiB"'.encode())


def test_a_spawn_policy_is_inherited_whole_or_taken_away():
    text = DEFAULT + 'spawn = { at_once = 2, memory = "128M" }\n[profiles.off]\nspawn = false\n[profiles.same]'
    policy = load(text, profile="same").profile.spawn
    assert (policy.at_once, policy.all_memory, policy.depth) == (2, 256 << 20, 1)
    assert load(text, profile="off").profile.spawn is load(DEFAULT).profile.spawn is None
    assert load(DEFAULT + "spawn = true").profile.spawn.at_once == 4


def test_gpus_are_all_or_a_count_or_a_list():
    written = {
        '" All"': Gpus(ALL_GPUS),
        "true": Gpus(ALL_GPUS),
        "false": Gpus(),
        "2": Gpus(2),
        "[3, 0, 3]": Gpus(2, (3, 0)),
    }
    assert {text: load(f"{DEFAULT}gpus = {text}").profile.gpus for text in written} == written
    assert load("[ceiling]\ngpus = 1", '[ceiling]\ngpus = "all"').max_gpus == 1
    for text in ("-1", '"2"', "1.5", "[true]", '["0"]'):
        assert "how many, as in 2" in refusal(f"{DEFAULT}gpus = {text}")


def test_caches_are_all_or_those_named():
    assert {"huggingface", "pip"} < set(load(DEFAULT + "caches = true").profile.caches)
    assert load(DEFAULT + 'caches = ["PIP", "pip"]').profile.caches == ("pip",)
    assert "huggingface" in refusal(DEFAULT + 'caches = ["hugginface"]')


def test_a_profile_that_does_not_inherit_keeps_only_the_restrictions():
    text = f"""{DEFAULT}allow_net = ["a.test"]\ndeny_net = ["b.test"]\nmemory = "1GiB"\ngpus = 1\ncaches = true
        outputs = "strict"\nworkspace = "ro"\nsecrets.KEY = {{ from_env = "KEY", hosts = ["a.test"] }}
        [profiles.bare]\ninherit = false\npass_env = ["A"]\n[profiles.heir]"""
    kept = {"allow_net": (), "deny_net": (Rule("b.test"),), "memory": 1 << 30, "outputs": "strict", "workspace": "ro"}
    assert load(text, profile="bare").profile == Profile(inherit=False, pass_env=("A",), **kept)
    assert load(text, inherit=False).profile == Profile(inherit=False, **kept)
    assert list(load(text, profile="heir").profile.secrets) == ["KEY"]
    assert "nothing to inherit" in refusal(DEFAULT + "inherit = false")


def read_files(*texts):
    return [parse(f"{n}.toml", text.encode()) for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "is_misspelt"),
    [
        *((name, True) for name in ("Default", "DEFAULTS", "defualt", "defaut")),
        *((name, False) for name in ("default2", "default-gpu", "mydefault", "fault", "result")),
    ],
)
def test_only_a_slip_of_the_pen_is_taken_for_the_default_profile(name, is_misspelt):
    assert bool(list(lookalikes(read_files(f"[profiles.{name}]\nallow_net = []"), "default"))) == is_misspelt


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("allow_net = []", "still reaches the hosts of the default profile's secrets (KEY)"),
        ("secrets = {}", "The empty `secrets`"),
        ("allow_net = []\nsecrets = {}\ninherit = false", ""),
        ('allow_net = []\nsecrets.KEY = { from_env = "OWN", hosts = ["b.test"] }', ""),
    ],
)
def test_a_restriction_that_inherited_secrets_undo_gets_a_warning(keys, says):
    files = read_files(DEFAULT + 'secrets.KEY = { from_env = "KEY", hosts = ["a.test"] }', f"[profiles.own]\n{keys}")
    warnings = list(overridden(files, "own", resolve(files, "own", {})))
    assert [says in warning for warning in warnings] == [True] * bool(says)


@pytest.mark.parametrize(
    ("loose", "strict", "key"),
    [
        ("", 'workspace = "review"', "workspace"),
        ('workspace = "copy"', 'workspace = "ro"', "workspace"),
        ("", 'outputs = "strict"', "outputs"),
        ('pass_env = ["A", "B"]', 'pass_env = ["A"]', "pass_env"),
        ('mounts = ["/data"]', "", "mounts"),
        ("", '[ceiling]\ndisk = "1GiB"', "disk"),
        ('gpus = "all"', "gpus = 1", "gpus"),
        ("", 'kernel_lifetime = "1h"', "kernel_lifetime"),
        ("", "keep = false", "keep"),
    ],
)
def test_a_key_is_tightened_one_way_only(loose, strict, key):
    assert tightened(load(DEFAULT + loose), load(DEFAULT + strict)) == [key]
    assert tightened(load(DEFAULT + strict), load(DEFAULT + loose)) == []


def test_the_strongest_files_proxy_wins_however_it_is_given():
    direct, by_name = '[network]\nproxy = "http://weak.test:3128"', '[network]\nproxy_from_env = "PROXY"'
    assert load(direct, by_name).proxy == "PROXY"
    assert str(load(by_name, direct).proxy.endpoint) == "weak.test:3128"


@pytest.mark.parametrize(
    ("heading", "defaults"),
    [
        ("profiles.NAME", Profile()),
        ("profiles.NAME.secrets.NAME", SecretScope(hosts=())),
        ("profiles.NAME.spawn", SpawnPolicy()),
        ("network", load()),
        ("gateway", SimpleNamespace(idle=DEFAULT_IDLE, pool=load().pool, spares=load().max_warm)),
        ("kubernetes", Cluster()),
        ("previews", PreviewSettings()),
        ("regions.NAME", Region()),
        ("service", shared_gateway.ServiceOptions("cert.pem", "key.pem")),
    ],
)
def test_the_reference_gives_the_real_defaults(heading, defaults):
    keys = {**REFERENCE, **shared_gateway.REFERENCE}[heading]
    literal = {name: key for name, key in keys.items() if re.fullmatch(r"`[^`]+`", key.default)}
    assert literal
    for name, key in literal.items():
        assert key(tomllib.loads(f"value = {key.default.strip('`')}")["value"]) == getattr(defaults, name), name


def test_every_key_has_a_type_a_default_and_a_sentence():
    for keys in {**REFERENCE, **shared_gateway.REFERENCE}.values():
        for name, key in keys.items():
            assert key.type, name
            assert key.default, name
            assert re.fullmatch(r"[A-Z].*\.", key.description), name
