"""What a guest takes from the host's pip and uv settings and certificate files, and what all presets share."""

import os
import subprocess
import tomllib

import pytest
import trustme
from pip._internal.models.index import PyPI

from sandbox_kernel.egress import presets, trust
from sandbox_kernel.egress.presets.pip import pip_files
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.policy.rules import PRESETS, Rule
from tests.support.mirrors import Machine, allowed, basic, sent

DEFAULT = {f"{PyPI.netloc}:443", f"{PyPI.file_storage_domain}:443"}
PIP_FILES = ("home/.pip/pip.conf", "home/.config/pip/pip.conf")
UV_FILE = "home/.config/uv/uv.toml"


def index(host, section="global"):
    return f"[{section}]\nindex-url = https://{host}/simple\n"


def guests_uv(preset):
    return tomllib.loads(preset.files[preset.env["XDG_CONFIG_DIRS"].split(":")[0] + "/uv/uv.toml"])


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def pip(machine):
    def read(*texts, **variables):
        for name, text in zip(PIP_FILES, texts, strict=False):
            machine.write(name, text)
        return machine.read("@pip", **variables)

    return read


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("@pip", "@huggingface", "@github")])
def test_a_tool_with_no_program_and_no_settings_allows_nothing_and_says_what_to_do(machine, name):
    preset = machine.read(name)
    assert preset == presets.Preset(notes=preset.notes[:1])
    assert preset.notes[0].startswith(f"{name} allows nothing: ")
    assert "allow_net" in preset.notes[0]


def test_a_mirror_of_hugging_face_takes_the_place_of_its_hosts(machine):
    own = machine.read("@huggingface", HF_HUB_DISABLE_XET="1", HF_TOKEN="canary")
    quiet = {"HF_XET_TELEMETRY_ENABLED": "0"}
    assert ("*.hf.co:443" in allowed(own), own.env) == (True, {"HF_HUB_DISABLE_XET": "1", **quiet})
    mirror = machine.read("@huggingface", HF_ENDPOINT="https://me:canary@models.test/hf")
    assert (allowed(mirror), mirror.env) == ({"models.test:443"}, {"HF_ENDPOINT": "https://models.test/hf", **quiet})
    assert sent(mirror, "https://models.test/hf/a") == basic("me:canary")
    with pytest.raises(SandboxError, match="HF_ENDPOINT"):
        machine.read("@huggingface", HF_ENDPOINT="models.test")


def test_pip_and_uv_are_read_without_starting_a_program(machine, pip, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **options: pytest.fail("a program was started"))
    machine.write("bin/uv", "#!/bin/sh", 0o755)
    machine.write(UV_FILE, 'index-url = "https://b.test"')
    assert allowed(pip(index("a.test"))) == {"a.test:443", "b.test:443"}


def test_files_are_listed_in_the_order_that_pip_reads_them(tmp_path):
    named = tmp_path / "named.conf"
    system = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf"]
    usual = [*system, "/h/.pip/pip.conf", "/h/.config/pip/pip.conf", "/env/pip.conf"]

    def files(**variables):
        return pip_files("/h", "/env", variables)

    assert files() == usual
    assert files(PIP_CONFIG_FILE=str(named)) == [*usual, str(named)]
    named.touch()
    assert files(PIP_CONFIG_FILE=str(named)) == [*system, "/env/pip.conf", str(named)]
    assert files(PIP_CONFIG_FILE=os.devnull) == []
    assert files(XDG_CONFIG_DIRS="/etc/xdg:relative", XDG_CONFIG_HOME="relative") == [*usual[:3], usual[4]]


@pytest.mark.parametrize(
    ("texts", "variables", "winner"),
    [
        ([index("a.test"), index("b.test")], {}, "b.test"),
        ([index("a.test", "install"), index("b.test")], {}, "a.test"),
        ([index("a.test"), index("b.test", "download")], {}, "a.test"),
        ([index("a.test", "install")], {"PIP_INDEX_URL": "https://c.test/simple"}, "c.test"),
        ([index("a.test")], {"PIP_INDEX_URL": ""}, "a.test"),
        (["\ufeff[global]\r\nIndex_URL = https://a.test/simple\r\n"], {}, "a.test"),
    ],
)
def test_the_index_that_pip_would_use_is_the_only_one_allowed(pip, texts, variables, winner):
    preset = pip(*texts, **variables)
    assert preset.rules == [Rule(winner, 443, mirror=True)]
    assert preset.env["PIP_INDEX_URL"] == f"https://{winner}/simple"


def test_an_empty_value_in_a_later_file_clears_an_earlier_one(pip):
    extra = "[global]\nextra-index-url = "
    assert allowed(pip(extra + "https://a.test")) == {"a.test:443", *DEFAULT}
    assert allowed(pip(extra + "https://a.test", extra)) == DEFAULT


def test_the_default_index_is_allowed_only_while_pip_uses_it(pip):
    assert (allowed(pip()), pip().env, pip().files, pip().notes) == (DEFAULT, {}, {}, [])
    assert allowed(pip(index("a.test"), PIP_EXTRA_INDEX_URL=PyPI.simple_url)) == {"a.test:443", *DEFAULT}
    assert pip(PIP_INDEX_URL="file:///wheels") == presets.Preset()


@pytest.mark.parametrize(
    ("variable", "text"), [("PIP_CONFIG_FILE", index("a.test")), ("UV_CONFIG_FILE", 'index-url = "https://a.test"')]
)
def test_a_file_that_a_guest_could_have_written_is_ignored(machine, pip, variable, text):
    assert allowed(pip(**{variable: machine.write("workspace/settings", text)})) == DEFAULT
    preset = pip(**{variable: machine.write("settings", text)})
    assert "a.test:443" in allowed(preset)
    assert preset.sources == [f"{machine.root}/settings"]


def test_certificates_are_never_looked_for_in_the_working_folder(machine, pip):
    assert pip(PIP_CERT="~/ca.pem").ca_files == [f"{machine.home}/ca.pem"]
    preset = pip(PIP_CERT="ca.pem")
    assert preset.ca_files == []
    assert "ca.pem are not used" in preset.notes[0]


@pytest.mark.parametrize("port", [None, 8443])
def test_a_mirror_may_have_an_international_name(pip, port):
    assert allowed(pip(index(f"bücher.test:{port}" if port else "bücher.test"))) == {
        f"xn--bcher-kva.test:{port or 443}"
    }


def test_passwords_go_to_the_gateway_and_only_for_https(pip):
    preset = pip(
        "[global]\nindex-url = https://me:can@ary%2Fcanary@a.test/team/simple\nproxy = http://me:canary@p.test\n"
        "client-cert = /canary.pem\ndefault-timeout = 9\n"
        "find-links =\n  /wheels\n  http://me:canary@b.test:81/links\n  https://d.test/l?token=canary#canary\n",
        PIP_EXTRA_INDEX_URL="https://canary@c.test",
    )
    assert allowed(preset) == {"a.test:443", "b.test:81", "c.test:443", "d.test:443"}
    assert {name: value for name, value in preset.env.items() if name.startswith("PIP_")} == {
        "PIP_INDEX_URL": "https://a.test/team/simple",
        "PIP_EXTRA_INDEX_URL": "https://c.test",
        "PIP_FIND_LINKS": "http://b.test:81/links https://d.test/l",
        "PIP_TIMEOUT": "9",
    }
    assert [(str(it.endpoint), it.path, it.authorization, it.password) for it in preset.credentials] == [
        ("a.test:443", "/team/", basic("me:can@ary/canary"), "can@ary/canary"),
        ("c.test:443", "/", basic("canary:"), "canary"),
    ]
    assert "b.test:81 are not sent, because it does not use https" in preset.notes[0]
    assert "d.test:443 are not sent, because they are in the URL's path or query" in preset.notes[1]


def test_netrc_serves_only_the_mirrors_that_it_names(machine, pip):
    text = (
        "# machine a.test login old password canary0\nmacdef init\nmachine a.test login m password canary1\n\n"
        'machine A.test\n login me\n password "canary \\"2"\nmachine b.test login me password canary3\n'
        "machine other.test login me password canary4\ndefault login me password canary5"
    )
    extra = "https://own:canary6@b.test https://c.test"
    machine.write("home/.netrc", text)
    preset = pip(index("a.test"), PIP_EXTRA_INDEX_URL=extra)
    assert [(str(it.endpoint), it.authorization) for it in preset.credentials] == [
        ("a.test:443", basic('me:canary "2')),
        ("b.test:443", basic("own:canary6")),
    ]
    assert pip(NETRC=machine.write("workspace/netrc", text)).credentials == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((PIP_FILES[0], index(host)) for host in ("me:canary@", "me:canary/x@a.test", "me:canary@[a")),
        (PIP_FILES[0], "https://me:canary@a.test"),
        (UV_FILE, "index-url = https://me:canary@a.test"),
        (UV_FILE, 'index = "https://me:canary@a.test"'),
        (UV_FILE, 'index-url = "https://me:canary@"'),
    ],
)
def test_an_error_names_the_file_and_the_fix_and_quotes_no_password(machine, name, text):
    path = machine.write(name, text)
    with pytest.raises(SandboxError) as caught:
        machine.read("@pip")
    assert path in caught.value.message
    assert caught.value.hint.startswith("Correct")
    assert "canary" not in str(caught.value)


def test_uv_gets_pips_mirrors_when_it_has_none(pip):
    more = "extra-index-url = https://b.test\nfind-links = https://c.test\ntrusted-host = c.test"
    assert guests_uv(pip(index("me:canary@a.test") + more)) == {
        "index": [{"url": "https://b.test"}, {"url": "https://a.test/simple", "default": True}],
        "find-links": ["https://c.test"],
        "allow-insecure-host": ["c.test"],
    }


def test_uv_keeps_its_own_indexes_and_borrows_only_the_default(machine, pip):
    machine.write(
        UV_FILE,
        '[[index]]\nname = "our-team"\nurl = "https://u.test/t/simple"\nexplicit = true\nauthenticate = "always"\n'
        '[[index]]\nurl = "/wheels"',
    )
    preset = pip(
        index("a.test") + "extra-index-url = https://b.test",
        UV_INDEX_OUR_TEAM_USERNAME="me",
        UV_INDEX_OUR_TEAM_PASSWORD="canary",
        UV_PUBLISH_TOKEN="canary",
    )
    assert guests_uv(preset)["index"] == [
        {"name": "our-team", "url": "https://u.test/t/simple", "explicit": True},
        {"url": "https://a.test/simple", "default": True},
    ]
    assert sent(preset, "https://u.test/t/files/a.whl") == basic("me:canary")
    assert sent(preset, "https://u.test/source") is None


def test_uvs_variables_come_before_its_users_file_and_that_before_the_systems(machine, pip):
    def hosts(**variables):
        return allowed(pip(XDG_CONFIG_DIRS=f"{machine.root}/xdg", **variables)) - DEFAULT

    machine.write("xdg/uv/uv.toml", 'index-url = "https://system.test"')
    assert hosts() == {"system.test:443"}
    machine.write(UV_FILE, '[pip]\nindex-url = "https://user.test"\nextra-index-url = ["https://extra.test"]')
    assert hosts() == {"user.test:443", "extra.test:443"}
    assert hosts(UV_DEFAULT_INDEX="https://named.test") == {"named.test:443", "extra.test:443"}
    assert hosts(UV_NO_CONFIG="1") == set()


def test_uvs_variables_reach_the_guest_without_their_passwords(pip):
    preset = pip(
        UV_INDEX="one=https://me:canary@a.test/x https://b.test", UV_FIND_LINKS="/wheels,https://c.test/l.html"
    )
    assert preset.env["UV_INDEX"] == "one=https://a.test/x https://b.test"
    assert preset.env["UV_FIND_LINKS"] == "https://c.test/l.html"
    assert sent(preset, "https://a.test/x/name/") == basic("me:canary")


def test_a_bundle_gains_each_certificate_once_and_no_private_key(tmp_path):
    authority, both, pipe = trustme.CA(), tmp_path / "both.pem", tmp_path / "pipe"
    certificate, key = authority.cert_pem.bytes(), authority.private_key_pem.bytes()
    both.write_bytes(b"# caf\xe9\n" + key + certificate + key + certificate)
    os.mkfifo(pipe)
    files = [str(path) for path in (tmp_path / "absent", tmp_path, pipe, both)]
    assert trust.bundle(files) == trust.bundle([]) + certificate.decode()
