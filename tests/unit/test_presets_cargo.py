"""What a guest takes from the host's cargo."""

import json
import tomllib

import pytest

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.policy.rules import Rule
from tests.support.mirrors import Machine, allowed, sent

CONFIG = "home/.cargo/config.toml"
PROGRAM = b"\x7fELF\0sparse+sparse+https://index.default.test/next string"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def guests(preset):
    return tomllib.loads(preset.files[preset.env["CARGO_HOME"] + "/config.toml"])


def remember(machine, host, downloads):
    machine.write(f"home/.cargo/registry/index/{host}-0123abcd/config.json", json.dumps({"dl": downloads}))


@pytest.mark.parametrize("place", ["bin", "home/.rustup/toolchains/stable/bin"])
def test_the_default_index_is_that_of_a_cargo_that_no_guest_could_have_written(machine, place):
    machine.write("bin/cargo", "rustup's stand-in", 0o755)
    machine.write(f"{place}/cargo", PROGRAM, 0o755)
    machine.write("home/.cargo/credentials.toml", '[registry]\ntoken = "canary"')
    preset = machine.read("@cargo")
    assert (allowed(preset), preset.credentials) == ({"index.default.test:443"}, [])
    assert "may keep its crates on another host" in preset.notes[0]
    machine.guests_wrote.append(machine.root / place)
    assert machine.read("@cargo").rules == []


@pytest.mark.parametrize(
    ("downloads", "more"),
    [
        ("https://files.test/crates/{crate}/{version}", [Rule("files.test", 443)]),
        ("https://a.test:8443/crates", [Rule("a.test", 8443, mirror=True)]),
        ("http://localhost:8888/", []),
        ("http://10.0.0.1/", []),
    ],
)
def test_an_index_may_name_a_host_for_its_crates_but_opens_no_other_private_one(machine, downloads, more):
    remember(machine, "a.test", downloads)
    remember(machine, "a.test-other.test", "https://unrelated.test")
    preset = machine.read(
        "@cargo", CARGO_REGISTRIES_A_INDEX="sparse+https://a.test/", CARGO_REGISTRIES_A_TOKEN="canary"
    )
    assert preset.rules == [Rule("a.test", 443, mirror=True), *more]
    assert [str(it.endpoint) for it in preset.credentials] == ["a.test:443"]


@pytest.mark.parametrize(
    "last", ['[source.b]\nregistry = "sparse+https://a.test/"', '[registries.b]\nindex = "sparse+https://a.test/"']
)
def test_a_replacement_takes_the_place_of_the_default(machine, last):
    machine.write("bin/cargo", PROGRAM, 0o755)
    machine.write(CONFIG, f'source.crates-io.replace-with = "a"\nsource.a.replace-with = "b"\n{last}')
    preset = machine.read("@cargo")
    assert allowed(preset) == {"a.test:443"}
    assert guests(preset)["source"]["crates-io"] == {"replace-with": "b"}
    assert "sparse+https://a.test/" in str(guests(preset))


def test_the_gateway_gets_the_token_and_the_guest_a_stand_in(machine):
    machine.write(
        CONFIG,
        'http.cainfo = "ca.pem"\nregistry.default = "our-team"\n[registries]\n'
        'our-team = { index = "sparse+https://a.test/team/index/", token = "canary0" }\n'
        'by-git = { index = "https://me:canary@g.test/index.git" }\nlocal = { index = "file:///index" }',
    )
    machine.write("home/.cargo/credentials.toml", '[registries.our-team]\ntoken = "Bearer canary1"')
    preset = machine.read("@cargo")
    assert guests(preset)["registries"] == {
        "our-team": {"index": "sparse+https://a.test/team/index/", "token": "added-by-the-sandbox"},
        "by-git": {"index": "https://g.test/index.git"},
    }
    assert guests(preset)["registry"]["default"] == "our-team"
    assert [sent(preset, f"https://a.test/{path}") for path in ("team/crates/x", "source")] == ["Bearer canary1", None]
    assert preset.credentials[0].password == "canary1"
    assert preset.ca_files == [f"{machine.home}/ca.pem"]
    assert any("g.test:443 are not sent" in note for note in preset.notes)
    assert sent(preset, "https://g.test/index.git/info/refs") is None
    assert sent(machine.read("@cargo", CARGO_REGISTRIES_OUR_TEAM_TOKEN="canary2"), "https://a.test/team/") == "canary2"


@pytest.mark.parametrize(
    "text", ["token = canary", 'registries = "canary"', 'source.crates-io.replace-with = "crates-io"']
)
def test_an_error_names_the_file_and_quotes_no_password(machine, text):
    path = machine.write(CONFIG, text)
    with pytest.raises(SandboxError, match=f"(?s){path}.*Correct") as caught:
        machine.read("@cargo")
    assert "canary" not in str(caught.value)
