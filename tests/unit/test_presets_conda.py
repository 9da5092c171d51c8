"""What a guest takes from the host's conda, mamba or micromamba."""

import json
import os

import pytest

from sandbox_kernel.egress import presets
from sandbox_kernel.errors import SandboxError
from tests.support.mirrors import Machine, allowed, basic, sent

CONDARC = "home/.condarc"
CONSTANTS = """
DEFAULT_CHANNEL_ALIAS: Final = "https://alias.test"
DEFAULT_CHANNELS_UNIX: Final = (
    "https://main.test/one",
    "https://main.test/two",
)
"""


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def guests(preset):
    return json.loads(preset.files[preset.env["CONDARC"]])


def micromamba(machine, host, folder="bin"):
    """It logs the folder of each run, and the token that it was given."""
    answer = json.dumps({"channel_alias": f"https://{host}", "channels": ["community"]})
    return machine.write(
        f"{folder}/micromamba", f"#!/bin/sh\necho $PWD$CONDA_TOKEN >> {machine.root}/runs\necho '{answer}'", 0o755
    )


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("# nothing", "main alias"),
        ("channels: [defaults]", "main alias"),
        ("channels: [community, nodefaults]", "alias"),
        ("channels: [https://a.test/c, /local, 'file:///local']", "a"),
        ("channels: [community]\nchannel_alias: https://a.test", "a"),
        ("default_channels: [https://a.test/main]", "a"),
        ("channels: [community/label/x]\ncustom_channels: {community: 'https://a.test'}", "a"),
        ("channels: [ours]\ncustom_multichannels: {ours: ['https://a.test/c', community]}", "a alias"),
        ("channels: [ours]\nmirrored_channels: {ours: ['https://a.test', 'https://b.test']}", "a b"),
    ],
)
def test_condas_default_hosts_are_allowed_only_while_a_channel_leads_there(machine, text, hosts):
    machine.write("bin/conda", "", 0o755)
    machine.write("lib/python3.12/site-packages/conda/base/constants.py", CONSTANTS)
    machine.write(CONDARC, text)
    assert allowed(machine.read("@conda")) == {f"{host}.test:443" for host in hosts.split()}


def test_micromamba_is_asked_once_for_each_version_of_it_in_a_neutral_folder(machine, monkeypatch):
    monkeypatch.setenv("CONDA_TOKEN", "canary")
    program = micromamba(machine, "a.test")
    assert [allowed(machine.read("@conda", CONDA_TOKEN="canary")) for _ in range(2)] == [{"a.test:443"}] * 2
    micromamba(machine, "b.test")
    os.utime(program, (1, 1))
    assert allowed(machine.read("@conda")) == {"b.test:443"}
    assert (machine.root / "runs").read_text() == "/\n/\n"


def test_a_program_that_a_guest_could_have_written_or_chosen_is_not_run(machine):
    micromamba(machine, "a.test", "workspace/written")
    (machine.root / "workspace/micromamba").symlink_to(micromamba(machine, "a.test", "real"))
    for folder in ("workspace/written", "workspace"):
        assert machine.read("@conda", PATH=f"{machine.root}/{folder}").rules == []
    assert not (machine.root / "runs").exists()
    assert allowed(machine.read("@conda", PATH=f"{machine.root}/real")) == {"a.test:443"}


def test_a_program_that_fails_leaves_the_settings_in_force(machine):
    machine.write("bin/micromamba", "#!/bin/sh\nexit 1", 0o755)
    machine.write(CONDARC, "channels: [https://a.test/c, community]")
    assert allowed(machine.read("@conda")) == {"a.test:443"}


def test_lists_are_joined_and_other_values_replaced(machine):
    machine.write("home/.conda/condarc.d/a.yml", "channels: [weak]\nchannel_alias: https://old.test")
    machine.write(CONDARC, "channels: [strong]\nchannel_alias: https://a.test\nssl_verify: ~/ca.pem")
    written = machine.write("workspace/condarc", "channels: [https://guest.test]")
    preset = machine.read("@conda", CONDA_CHANNELS="one, two", CONDARC=written)
    assert guests(preset) == {
        "channels": ["one", "two", "strong", "weak"],
        "channel_alias": "https://a.test",
        "ssl_verify": "/run/sandbox/ca.pem",
    }
    assert (allowed(preset), preset.ca_files) == ({"a.test:443"}, [f"{machine.home}/ca.pem"])


def test_passwords_go_to_the_gateway_and_tokens_in_a_path_go_nowhere(machine):
    machine.write("home/.netrc", "machine b.test login me password canary2")
    machine.write(
        CONDARC,
        "channels:\n- https://me:${OURS}@a.test/c\n- https://b.test/c\n- https://c.test/t/canary3/c\n"
        "- https://me:${ABSENT}@d.test/c\nproxy_servers: {https: 'http://me:canary@p.test'}",
    )
    assert presets.mentioned_variables(["@conda"], machine.where()) == ["ABSENT", "OURS"]
    preset = machine.read("@conda", OURS="canary1")
    assert guests(preset)["channels"] == ["https://a.test/c", "https://b.test/c", "https://c.test/c"]
    found = [sent(preset, f"https://{host}.test/c/noarch/repodata.json") for host in "abc"]
    assert found == [basic("me:canary1"), basic("me:canary2"), None]
    assert "needs the variable ABSENT" in preset.notes[0]
    assert "c.test:443 are not sent" in preset.notes[1]


@pytest.mark.parametrize("text", ["channels: [https://me:canary@a.test", "channels: canary", "canary", "a: !canary b"])
def test_an_error_names_the_file_and_quotes_no_password(machine, text):
    path = machine.write(CONDARC, text)
    with pytest.raises(SandboxError, match=f"(?s){path}.*conda config") as caught:
        machine.read("@conda")
    assert "canary" not in str(caught.value)
