"""A user's route or proxy under an administrator's ceiling."""

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.policy.schema import parse
from sandbox_kernel.policy.settings import check_routes_within_ceiling

CEILING = parse("/etc/sandbox.toml", b'[ceiling]\nallow_net = ["@pip", "*", "10.0.0.0/24"]')
NO_CEILING = parse("/etc/sandbox.toml", b'[ceiling]\nmemory = "1GiB"')


def own(line):
    return [parse("/home/sandbox.toml", f"[network]\n{line}".encode())]


@pytest.mark.parametrize(
    "line",
    [
        'routes = { "a.test:80" = "10.0.1.1:80" }',
        'routes = { "a.test:80" = "10.0.0.1:22" }',
        'routes = { "a.test:80" = "localhost:80" }',
        'proxy = "http://ada:CANARY@10.0.1.1:80"',
        'proxy_from_env = "PROXY"',
    ],
)
def test_one_that_leads_elsewhere_is_refused(line):
    with pytest.raises(SandboxError, match=rf"/home/sandbox.toml, network\.{line.split()[0]} .* /etc/") as refusal:
        check_routes_within_ceiling(own(line), [NO_CEILING, CEILING])
    assert "CANARY" not in str(refusal.value)
    check_routes_within_ceiling(own(line), [NO_CEILING])
    check_routes_within_ceiling([], [CEILING, *own(line)])


@pytest.mark.parametrize("line", ['routes = { "a.test:80" = "10.0.0.1:80" }', 'proxy = "http://10.0.0.1:443"'])
def test_one_must_be_in_every_ceiling(line):
    check_routes_within_ceiling(own(line), [CEILING])
    with pytest.raises(SandboxError, match="ceiling of /usr/"):
        check_routes_within_ceiling(own(line), [CEILING, parse("/usr/sandbox.toml", b"[ceiling]\nallow_net = []")])
