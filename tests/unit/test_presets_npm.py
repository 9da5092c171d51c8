"""What a guest takes from the host's npm."""

import pytest

from sandbox_kernel.egress import presets
from sandbox_kernel.errors import SandboxError
from tests.support.mirrors import Machine, allowed, basic, encoded, sent

NPMRC = "home/.npmrc"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def install(machine, package="lib/node_modules/npm", definitions="lib/node_modules/npm/node_modules"):
    machine.write("bin/node", "", 0o755)
    (machine.root / "bin/npm").symlink_to(machine.write(f"{package}/bin/npm-cli.js", "", 0o755))
    machine.write(
        f"{definitions}/@npmcli/config/lib/definitions/definitions.js",
        "registry: new Definition('registry', {\n    default: 'https://default.test/',\n",
    )


@pytest.mark.parametrize("places", [(), ("share/nodejs/npm", "share/nodejs")])
def test_the_default_registry_is_that_of_an_npm_that_no_guest_could_have_written(machine, places):
    install(machine, *places)
    assert allowed(machine.read("@npm")) == {"default.test:443"}
    machine.guests_wrote.append(machine.root / "bin")
    assert allowed(machine.read("@npm")) == set()


def test_each_layer_of_settings_replaces_the_one_before(machine):
    install(machine)
    for host, name in (("own", "lib/node_modules/npm/npmrc"), ("global", "etc/npmrc"), ("user", NPMRC)):
        machine.write(name, f'\ufeff; ours\r\nregistry = "https://{host}.test/"\r\n[other]\r\nregistry=https://x.test')
        assert allowed(machine.read("@npm")) == {f"{host}.test:443"}
    assert allowed(machine.read("@npm", npm_config_registry="http://named.test:81")) == {"named.test:81"}
    for folder, host in (("workspace", "global"), ("elsewhere", "moved")):
        path = machine.write(f"{folder}/npmrc", "registry=https://moved.test # ours")
        assert allowed(machine.read("@npm", NPM_CONFIG_USERCONFIG=path)) == {f"{host}.test:443"}


def test_the_guest_gets_the_registries_and_the_gateway_their_logins(machine):
    machine.write(
        NPMRC,
        "registry=https://a.test/npm/\n@b:registry=https://b.test:8443/x/\n@c:registry=https://c.test\n"
        "@d:registry=http://d.test\ncafile=~/ca.pem\nkey=canary\nproxy=http://me:canary@p.test\nfund=false\n"
        "//a.test/npm/:_authToken=canary1\n//a.test/files:_authToken=canary2\n"
        f"//b.test:8443/:_auth={encoded('me:canary3')}\n//b.test/x/:_authToken=canary4\n"
        f"//c.test/:username=me\n//c.test/:_password={encoded('canary5')}\n"
        "//d.test/:_authToken=canary6\n//other.test/:_authToken=canary7\n",
    )
    preset = machine.read("@npm")
    assert allowed(preset) == {"a.test:443", "b.test:8443", "c.test:443", "d.test:80"}
    assert preset.files[preset.env["NPM_CONFIG_GLOBALCONFIG"]] == (
        "registry=https://a.test/npm/\n@b:registry=https://b.test:8443/x/\n@c:registry=https://c.test\n"
        "@d:registry=http://d.test\nfund=false\ncafile=/run/sandbox/ca.pem\n"
    )
    assert {(str(it.endpoint), it.path, it.authorization, it.password) for it in preset.credentials} == {
        ("a.test:443", "/npm/", "Bearer canary1", "canary1"),
        ("a.test:443", "/files/", "Bearer canary2", "canary2"),
        ("b.test:8443", "/", basic("me:canary3"), "canary3"),
        ("c.test:443", "/", basic("me:canary5"), "canary5"),
    }
    assert preset.ca_files == [f"{machine.home}/ca.pem"]
    assert ["d.test:80 are not sent" in note for note in preset.notes] == [True]


def test_a_login_that_names_no_registry_is_for_the_main_one(machine):
    machine.write(NPMRC, f"registry=https://a.test\n@b:registry=https://b.test\n_auth={encoded('me:canary')}")
    preset = machine.read("@npm")
    assert [sent(preset, f"https://{host}.test/x") for host in "ab"] == [basic("me:canary"), None]


def test_a_token_may_come_from_a_variable(machine):
    machine.write(NPMRC, "registry=https://a.test${MORE?}\n//a.test/:_authToken=${OUR_TOKEN}")
    assert presets.mentioned_variables(["@pip", "@npm"], machine.where()) == ["MORE", "OUR_TOKEN"]
    assert presets.mentioned_variables(["@pip"], machine.where()) == []
    assert sent(machine.read("@npm", OUR_TOKEN="canary"), "https://a.test/x") == "Bearer canary"
    for variables, why in (({}, "needs the variable OUR_TOKEN"), ({"OUR_TOKEN": "canary\r\nX: 1"}, "a header cannot")):
        preset = machine.read("@npm", **variables)
        assert preset.credentials == []
        assert why in preset.notes[0]


@pytest.mark.parametrize("text", ["registry=https://me:canary@", "registry=https://a.test\n_auth=canaryé"])
def test_an_error_names_the_file_and_quotes_no_password(machine, text):
    path = machine.write(NPMRC, text)
    with pytest.raises(SandboxError, match=f"(?s){path}.*Correct") as caught:
        machine.read("@npm")
    assert "canary" not in str(caught.value)
