"""Keys that the code can use and not read."""

import base64
import json
import os
import ssl
from pathlib import Path

import nbformat
import psutil
import pytest
import trustme

from sandbox_kernel import SandboxError
from tests.support.internet import FETCH

CANARY = "canary-5b1f0c9e7a"
SECRET = '[profiles.default.secrets.KEY]\nhosts = ["api.test"]\nfrom_env = "SOURCE"\n'
BEARER = "{'Authorization': 'Bearer ' + os.environ['KEY']}"
ISSUER = """
import ssl
def issuer(host):
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host) as connection:
        return str(connection.getpeercert()['issuer'])
"""


@pytest.fixture
def api(internet):
    os.environ["SOURCE"] = CANARY
    return internet.api("api.test:443", "other.test:443")


def test_the_value_goes_only_to_its_own_host_on_verified_tls(internet, api):
    untrusted = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("forged.test").configure_cert(untrusted)
    impostors = (
        internet.api("forged.test:443", context=untrusted),
        internet.api("misnamed.test:443", context=internet.context("x.test")),
    )
    plain = internet.api("api.test:80")
    internet.configure(
        SECRET.replace('"api.test"', '"api.test", "forged.test", "misnamed.test"'),
        allow_net=["other.test", "api.test:80"],
    )
    kernel = internet.kernel()
    placeholder = kernel.value("os.environ['KEY']")
    hosts = (
        "https://api.test",
        "https://other.test",
        "http://api.test",
        "https://forged.test",
        "https://misnamed.test",
    )
    said = [kernel.ok(f"print(fetch('{host}/', {BEARER}))").stdout for host in hosts]
    assert api.header("authorization") == [f"Bearer {CANARY}", f"Bearer {placeholder}"]
    assert plain.header("authorization") == [f"Bearer {placeholder}"]
    assert [impostor.seen for impostor in impostors] == [[], []]
    assert "the connection is not HTTPS" in said[2]
    assert ["did not prove who it is" in text for text in said] == [False, False, False, True, True]
    assert kernel.value("['sandbox-kernel' in issuer(host) for host in ('api.test', 'other.test')]", ISSUER) == [
        True,
        False,
    ]

    neighbour = internet.kernel()
    neighbour.ok(f"fetch('https://api.test/', {{'Authorization': '{placeholder}'}})")
    assert api.header("authorization")[-1] == placeholder
    theirs = kernel.value("open(os.environ['SSL_CERT_FILE']).read()")
    neighbour.ok(f"{ISSUER}\nopen('/tmp/theirs', 'w').write({theirs!r}); os.environ['SSL_CERT_FILE'] = '/tmp/theirs'")
    assert neighbour.error("issuer('api.test')") == "SSLCertVerificationError"


def test_places_methods_and_paths(internet, api):
    internet.configure(SECRET + 'methods = ["POST"]\npaths = ["/v1"]')
    kernel = internet.kernel()
    key = kernel.value("os.environ['KEY']")
    kernel.ok(f"fetch('https://api.test/v1/{key}?k={key}', {{'User-Agent': '{key}', 'X-Api-Key': '{key}'}}, b'{key}')")
    assert json.dumps(api.seen[0]).count(key) == 4
    for path, data in (("/v1/x", None), ("/v2", b"x"), ("/v1/../admin", b"x"), ("/v10", b"x")):
        assert (
            "its methods or paths differ"
            in kernel.ok(f"fetch('https://api.test{path}', {{'X-Api-Key': '{key}'}}, {data})").stdout
        )
    assert api.header("x-api-key") == [CANARY, *[key] * 4]

    internet.configure(SECRET + 'headers = ["X-Own"]\nquery = true\nbody = true')
    kernel.restart()
    kernel.ok(f"{FETCH}\nfetch('https://api.test/?k={key}', {{'X-Own': '{key}'}}, b'{key}')")
    assert (api.seen[-1]["path"], api.header("x-own")[-1], api.seen[-1]["body"]) == (f"/?k={CANARY}", CANARY, CANARY)


def test_a_secret_is_set_rotated_and_unset_on_a_running_kernel(world, internet, api):
    internet.configure(allow_net=["api.test"])
    kernel = internet.kernel()
    kernel.ok("import requests; session = requests.Session(); session.get('https://api.test/')")
    assert "needs the hosts" in world.cli("secrets", "set", kernel.id, "KEY", input="x", status=1).stderr
    world.cli("secrets", "set", kernel.id, "KEY", "--host", "api.test", input="first-value\n")
    kernel.ok(f"session.headers.update({BEARER}); session.get('https://api.test/')")
    world.cli("secrets", "set", kernel.id, "KEY", "--from-env", "SOURCE")
    kernel.ok("session.get('https://api.test/')")
    assert "api.test:443" in kernel.ok("%sandbox secrets list").table
    assert world.cli("exec", kernel.id, "echo $KEY").stdout.strip() == (key := kernel.value("os.environ['KEY']"))
    world.cli("secrets", "unset", kernel.id, "KEY")
    kernel.ok("session.get('https://api.test/')")
    assert api.header("authorization") == [None, "Bearer first-value", f"Bearer {CANARY}", f"Bearer {key}"]
    assert not kernel.value("'KEY' in os.environ")


def test_each_client_brings_its_own_value_from_its_own_source(world, internet, api):
    (world.home / "key").write_text("from-a-file\r\n")
    others = """
    [profiles.default.secrets]
    FILE = { hosts = ["api.test"], from_file = "~/key" }
    COMMAND = { hosts = ["api.test"], from_command = ["sh", "-c", "echo command-$SOURCE"] }
    KEY = { hosts = ["api.test"], from_env = "SOURCE" }
    """
    internet.configure(others)
    for name in ("one", "two"):
        world.cli("create", name, env={**world.env, "SOURCE": f"value-{name}"})
    assert len(world.gateways()) == 1
    for name in ("one", "two"):
        code = "fetch('https://api.test/', {'X-Api-Key': os.path.expandvars('$KEY $FILE $COMMAND')})"
        world.cli("exec", name, "--", "python", "-c", FETCH + code)
    assert api.header("x-api-key") == [f"value-{name} from-a-file command-value-{name}" for name in ("one", "two")]


def test_a_secret_that_cannot_be_fetched_stops_the_start(world, api):
    source = "from_command = \"sh -c 'echo $SOURCE; echo $SOURCE >&2; exit 3'\""
    world.configure(SECRET.replace('from_env = "SOURCE"', source))
    with pytest.raises(SandboxError, match="exited with status 3") as caught:
        world.kernel()
    assert (CANARY in str(caught.value), world.leftovers()) == (False, [])


@pytest.mark.parametrize("source", ['from_env = "UNSET"', 'from_command = "false"'])
def test_doctor_blames_a_secret_that_cannot_be_fetched_and_not_the_gateway(world, source):
    world.configure(SECRET.replace('from_env = "SOURCE"', source))
    report = world.cli("doctor", status=1).stdout
    assert "FAIL  secret      The secret KEY comes from" in report
    assert "FAIL  gateway" not in report


def test_doctor_blames_the_settings_once_for_a_secrets_missing_file(world):
    world.configure(SECRET.replace('from_env = "SOURCE"', 'from_file = "~/missing.key"'))
    report = world.cli("doctor", status=1).stdout
    assert "FAIL  settings    The secret KEY, from a file, cannot be used" in report
    assert report.count("FAIL") == 1


@pytest.mark.slow
def test_a_canary_search_finds_the_value_nowhere(world, internet, api):
    internet.configure(SECRET)
    use = f"""
import requests
for path in ('echo', 'gzip'):
    for login in ({{'headers': {BEARER}}}, {{'auth': ('user', os.environ['KEY'])}}):
        reply = requests.get(f'https://api.test/{{path}}', **login)
        print(reply.headers, reply.json(), file=open('replies', 'a'))
print(open('replies').read())
!cat /proc/*/environ /proc/*/cmdline; find /run/sandbox ~ /tmp /etc/hosts -xdev -type f ! -name '*.zip' | xargs cat
"""
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(FETCH + use)]), world.workspace / "n.ipynb"
    )
    world.run("jupyter", "execute", "--kernel_name=sandboxed-python", "--inplace", "n.ipynb")
    kernel = internet.kernel()
    seen = kernel.ok(use).stdout
    basic = base64.b64encode(f"user:{CANARY}".encode()).decode()
    assert api.header("authorization") == [f"Bearer {CANARY}", f"Basic {basic}"] * 4
    assert ("Bearer ****" in seen, "KEY=sandbox-secret-" in seen, "PRIVATE KEY" in seen) == (True, True, False)

    commands = ["status"], ["net", "status"], ["net", "log"], ["net", "suggest"], ["secrets", "list"]
    texts = [seen, *(world.cli(*command, kernel.id, "--json").stdout for command in commands)]
    files = [path for path in world.root.rglob("*") if path.is_file()]
    assert {"n.ipynb", "network.sqlite", "store.sqlite", "replies"} <= {path.name for path in files}
    texts += [path.read_bytes().decode("latin-1") for path in files]
    (gateway,) = world.gateways()
    for process in (gateway, *psutil.Process(gateway.pid).children(recursive=True)):
        texts += [Path(f"/proc/{process.pid}/{part}").read_text(errors="replace") for part in ("environ", "cmdline")]
    assert [text[:200] for text in texts if CANARY in text or basic in text] == []


def test_an_edit_of_a_secret_holds_at_once(internet, api):
    internet.configure(SECRET, allow_net=["api.test"])
    kernel = internet.kernel()
    key = kernel.value("os.environ['KEY']")
    for text in (SECRET + 'methods = ["POST"]', SECRET, "", SECRET.replace("SOURCE", "OTHER")):
        internet.configure(text, allow_net=["api.test"])
        said = kernel.ok(f"fetch('https://api.test/', {{'X-Api-Key': '{key}'}})").stdout
    assert (api.header("x-api-key"), "Restart the kernel" in said) == ([key, CANARY, key, key], True)


def test_a_mirrors_ca_does_not_vouch_for_a_secrets_host(world, internet, api):
    mirrors, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    mirrors.cert_pem.write_to_path(world.home / "npm.pem")
    mirrors.issue_cert("npm.test", "forged.test").configure_cert(context)
    (world.home / ".npmrc").write_text(
        f"registry=https://npm.test/\ncafile={world.home}/npm.pem\n//npm.test/:_authToken=token"
    )
    site = internet.api("npm.test:443", "forged.test:443", context=context)
    internet.configure(SECRET.replace("api.test", "forged.test"), allow_net=["@npm"])
    internet.kernel().ok(f"fetch('https://forged.test/', {BEARER}); fetch('https://npm.test/')")
    assert site.header("authorization") == ["Bearer token"]
