"""What a guest takes from the host's apt and apk."""

import base64

import pytest

from sandbox_kernel.egress.presets import apk
from sandbox_kernel.errors import SandboxError
from tests.support.mirrors import Machine, allowed, basic, sent, without_secrets

GUEST = "/run/sandbox/apt"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def read_apt(machine):
    return machine.read("@apt", APT_CONFIG=machine.write("apt.conf", f'Dir "{machine.root}";'))


def read_apk(machine, **variables):
    return without_secrets(apk.read(machine.where(**variables), str(machine.root)))


def test_apts_sources_are_read_in_each_of_their_forms(machine):
    machine.write(
        "etc/apt/sources.list",
        "# deb http://off.test/ s main\r\ndeb [ arch=amd64 ] http://a.test/d s main # ours\r\n"
        "deb cdrom:[Disc 1]/ s main\ndeb file:/local ./\n",
    )
    mirrors = machine.write("mirrors.txt", "# ours\nhttps://me:canary@d.test/d\tpriority:1\nfile:/local\n")
    machine.write(
        "etc/apt/sources.list.d/b.sources",
        "Types: deb\n# ours\nURIs: https://b.test/d\n https://c.test:8443/d\nSuites: s\n\n\n"
        "Types: deb\nURIs: https://off.test\nEnabled: no\n\n"
        f"Types: deb\nURIs: mirror+file://{mirrors}\nSuites: s\n",
    )
    machine.write("etc/apt/sources.list.d/old.list.save", "deb http://off.test/ s main")
    (machine.root / "etc/apt/sources.list.d/guest.list").symlink_to(
        machine.write("workspace/l", "deb http://g.test s m")
    )
    preset = read_apt(machine)
    assert allowed(preset) == {"a.test:80", "b.test:443", "c.test:8443", "d.test:443"}
    assert preset.files[f"{GUEST}/sources.list"] == "deb [ arch=amd64 ] http://a.test/d s main\n"
    first, second = preset.files[f"{GUEST}/sources.list.d/host.sources"].split("\n\n")
    assert first == "types: deb\nuris: https://b.test/d https://c.test:8443/d\nsuites: s"
    assert preset.files[second.split("mirror+file:")[1].split()[0]] == "https://d.test/d\tpriority:1\n"
    assert f'Dir::Etc "{GUEST}";' in preset.files[preset.env["APT_CONFIG"]]


def test_apts_logins_are_matched_by_scheme_host_port_and_path(machine):
    urls = ["https://a.test/one", "https://a.test/two", "https://b.test:8443", "https://c.test", "http://d.test"]
    machine.write("etc/apt/sources.list", "".join(f"deb {url} s main\n" for url in urls))
    machine.write("etc/apt/auth.conf", "machine a.test/one/ login me password canary1")
    machine.write(
        "etc/apt/auth.conf.d/more.conf",
        "machine b.test:443 login me password canary2\nmachine b.test login me password canary3\n"
        "machine http://c.test login me password canary4\nmachine http://d.test login me password canary5",
    )
    preset = read_apt(machine)
    assert [sent(preset, f"{url}/x") for url in urls[:4]] == [basic("me:canary1"), None, basic("me:canary3"), None]
    assert len(preset.credentials) == 2
    assert ["d.test:80 are not sent" in note for note in preset.notes] == [True]


def test_apt_conf_moves_files_and_names_certificates(machine):
    machine.write("etc/apt/sources.list", "deb https://old.test s main")
    machine.write("etc/apt/ours.list", "deb https://a.test s main")
    machine.write(
        "etc/apt/apt.conf.d/10ours",
        f'// "ours\n/* Dir "/x"; */ Acquire {{ https::a.test {{ CaInfo "{machine.root}/ca.pem"; }}; }};\n'
        'Hooks { "one"; "two // }"; };\nDir::Etc::SourceList "ours.list"; # ours',
    )
    machine.write("etc/apt/apt.conf.d/20old.bak", 'Dir::Etc::SourceList "sources.list";')
    preset = read_apt(machine)
    assert (allowed(preset), preset.ca_files) == ({"a.test:443"}, [f"{machine.root}/ca.pem"])


def test_the_guest_gets_the_public_keys_that_sign_apts_sources_and_no_other_file(machine):
    public, secret = machine.write("public.gpg", b"\x99key"), machine.write("secret.gpg", b"\x95canary")
    machine.write("etc/apt/sources.list", f"deb [signed-by={public},{secret}] https://a.test s main")
    machine.write("etc/apt/trusted.gpg.d/all.gpg", b"\xc6all")
    files = read_apt(machine).files
    copy, other = files[f"{GUEST}/sources.list"].split("=")[1].split("]")[0].split(",")
    assert base64.b64decode(files[copy].split("\n")[2]) == b"\x99key"
    assert other == secret
    assert sorted(path.split("/")[4] for path in files if path.endswith(".asc")) == ["keyrings", "trusted.gpg.d"]


def test_apks_repositories_keep_their_tags_and_lose_their_passwords(machine):
    machine.write("etc/apk/repositories", "# ours\nhttps://me:canary1@a.test/main\n@edge http://b.test/e\n/local\n")
    machine.write("etc/apk/arch", "riscv64\n")
    machine.write("lib/apk/repositories.d/more.list", "https://hidden.test")
    machine.write(
        "etc/apk/repositories.d/more.list",
        "set host=c.test\nset -default host=off.test\nv3 https://${host}/${APK_ARCH} main\nndx https://d.test/x/i.adb",
    )
    certificates = machine.write("etc/apk/ca.pem", "")
    machine.write("home/.netrc", "machine c.test login me password canary2")
    preset = read_apk(machine, HTTP_AUTH="basic:*:me:canary3")
    assert allowed(preset) == {"a.test:443", "b.test:80", "c.test:443", "d.test:443"}
    assert preset.files[preset.files[preset.env["APK_CONFIG"]].split()[1]] == (
        "https://a.test/main\n@edge http://b.test/e\nv3 https://c.test/riscv64 main\nndx https://d.test/x/i.adb\n"
    )
    found = [sent(preset, f"https://{place}/p.apk") for place in ("a.test/main", "c.test/riscv64", "d.test/x")]
    assert found == [basic(f"me:canary{n}") for n in (1, 2, 3)]
    assert preset.ca_files == [certificates]
    machine.guests_wrote.append(machine.root / "etc")
    assert allowed(read_apk(machine)) == {"hidden.test:443"}


@pytest.mark.parametrize(
    ("read", "name", "text"),
    [
        (read_apt, "apt/sources.list", "deb https://me:canary@a.test"),
        (read_apt, "apt/sources.list", "deb https://me:canary@ s main"),
        (read_apt, "apt/sources.list.d/a.sources", "deb https://me:canary@a.test s main"),
        (read_apt, "apt/apt.conf", 'Acquire::http::Proxy "http://me:canary@p.test;'),
        (read_apt, "apt/apt.conf", 'Acquire::http::Proxy "http://me:canary@p.test"'),
        (read_apk, "apk/repositories", "@edge"),
        (read_apk, "apk/repositories", "https://me:canary@${host}/"),
    ],
)
def test_an_error_names_the_file_and_quotes_no_password(machine, read, name, text):
    path = machine.write(f"etc/{name}", text)
    with pytest.raises(SandboxError, match=f"(?s){path}.*Correct") as caught:
        read(machine)
    assert "canary" not in str(caught.value)
