"""Regions in the settings, and the daemon that each names."""

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.engines.docker.address import DaemonAddress, find_address
from sandbox_kernel.policy.regions import Region
from sandbox_kernel.policy.schema import parse
from sandbox_kernel.policy.settings import resolve

FAR = '[regions.far]\nhost = "unix:///far.sock"\nimage = "team/far"\nruntime = "runsc"\n'


def settings(text, **overrides):
    return resolve([parse("sandbox.toml", text.encode())], "default", overrides)


@pytest.mark.parametrize(
    ("profile", "overrides", "expected"),
    [
        ("", {}, ("auto", "host", None)),
        ('region = "far"', {}, ("auto", "team/far", "runsc")),
        ('engine = "bubblewrap"\nimage = "host"', {"region": "far"}, ("auto", "team/far", "runsc")),
        ('image = "mine"\nruntime = "crun"', {"region": "far"}, ("auto", "mine", "crun")),
        ('region = "far"', {"image": "host"}, ("auto", "host", "runsc")),
    ],
)
def test_a_region_gives_the_engine_and_what_the_profile_leaves_open(profile, overrides, expected):
    found = settings(f"[profiles.default]\n{profile}\n{FAR}", **overrides).profile
    assert (found.engine, found.image, found.runtime) == expected


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('hots = "unix:///a"', "Did you mean 'host'"),
        ('host = "far.test"', "neither unix"),
        ('host = "tcp://far.test"', "neither unix"),
        ('host = "tcp://far.test:2376/path"', "neither unix"),
        ('host = "tcp://me:CANARY@far.test:2376"', "the address is neither"),
        ('host = "ssh://far.test"', "ssh -N -L"),
        ('host = "tcp://far.test:2375"', "needs TLS"),
        ('host = "unix:///a"\ncert_path = "/tls"', "needs a tcp://"),
        ('host = "tcp://far.test:2376"\ncert_path = "tls"', "must begin with"),
    ],
)
def test_a_bad_region_is_refused_by_name(keys, words):
    with pytest.raises(SandboxError, match=words) as raised:
        settings(f"[regions.far]\n{keys}")
    assert "regions.far" in raised.value.message


def test_docker_host_needs_tls_unless_it_is_on_this_machine():
    def address(host, **more):
        return find_address(Region(), {"DOCKER_HOST": host, **more})

    assert address("tcp://127.0.0.1:2375") == DaemonAddress("tcp://127.0.0.1:2375")
    assert address("tcp://far.test:2376", DOCKER_CERT_PATH="/tls") == DaemonAddress("tcp://far.test:2376", "/tls")
    for host, more in (("tcp://far.test:2375", {}), ("tcp://127.0.0.1:2376", {"DOCKER_TLS_VERIFY": "1"})):
        with pytest.raises(SandboxError, match="needs TLS"):
            address(host, **more)
    assert find_address(Region(host="unix:///far.sock"), {"DOCKER_HOST": "unix:///near.sock"}).path == "/far.sock"
