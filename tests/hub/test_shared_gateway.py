"""The shared gateway as the manual sets it up: a real Hub starts it, on a real Docker."""

import asyncio
import csv
import json
import os
import shlex
import ssl
from types import SimpleNamespace

import pytest

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.api import shared_gateway as calls
from sandbox_kernel.egress.tls import TlsDuplex
from sandbox_kernel.engines import Volume
from sandbox_kernel.policy.hosts import parse_endpoint
from tests.support import previews
from tests.support.hub import Hub
from tests.support.internet import FETCH, Internet
from tests.support.pool import WAS_WARM
from tests.support.sandboxes import refusal
from tests.support.shared import Shared, become
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.slow

KEY = "canary-of-the-course"
HOSTS = ("api.example.test:443", "data.example.test:443", "staff.example.test:443", "archive.example.net:443")
OF_A_PRESET = "github.com:443"


@pytest.fixture(scope="module")
def school(dockerd):
    dockerd.kernel_image()
    hub = Hub()
    shared = Shared(hub, dockerd)
    (course := hub.root / "course").mkdir()
    (course / "syllabus").write_text("week 1")
    (shared.folder / "course-key").write_text(KEY)
    with Internet(SimpleNamespace(home=shared.folder / "..")) as internet:
        api = internet.api(*HOSTS, OF_A_PRESET)
        routes = "".join(f'"{name}" = "127.0.0.1:{port}"\n' for name, port in internet.routes.items())
        network = f'[network]\nca_file = "{hub.root}/ca.pem"\n[network.routes]\n{routes}'
        shared.write(settings := shared.as_in_the_manual(course) + network)
        with_docker = {'"command":': f'"environment": {{"DOCKER_HOST": "{dockerd.url}"}}, "command":'}
        hub.config = snippet("admin/shared-gateway.md", "hub", {"/etc/sandbox-kernel": shared.folder} | with_docker)
        places = {"https://sandbox.example.org:8443": shared.url, "/etc/jupyter/sandbox-ca.pem": shared.ca_file}
        hub.settings.write_text(snippet("admin/shared-gateway.md", "users", places))
        with hub:
            users = {name: hub.add_user(name, ["students"]) for name in ("ada", "bob")}
            users |= {"tess": hub.add_user("tess", ["staff"]), "head": hub.add_user("head", ["staff"], admin=True)}
            yield SimpleNamespace(hub=hub, shared=shared.wait(), api=api, settings=settings, **users)
            assert "Traceback" not in hub.log.read_text(), hub.log.read_text()


@pytest.fixture(scope="module")
def home(school):
    """With the users' file of the manual, and no way to Docker."""
    with World() as world:
        (world.root / "etc/sandbox.toml").write_text(school.hub.settings.read_text())
        yield world


@pytest.fixture
def world(home, school):
    home.configure()
    become(school.ada)
    school.api.seen.clear()
    yield home
    for sandbox in home.sandboxes():
        home.cli("destroy", sandbox["id"])


def fetch(box, url, headers="{}"):
    return box.exec(["python3", "-c", f"{FETCH}\nprint(fetch({url!r}, {headers}))"]).stdout.strip()


def admin(school, world, *words, **options):
    return world.cli("admin", *words, env={**os.environ, "JUPYTERHUB_API_TOKEN": school.head.token}, **options)


def test_a_students_notebook_uses_the_key_and_neither_it_nor_the_student_can_read_it(school, dockerd):
    ada = school.ada
    ada.write("work/given", "from the student")
    server = ada.start(notebook_dir="~/work")
    kernel = server.start_kernel()
    kernel.run(FETCH)
    echo = kernel.run("print(fetch('https://api.example.test/echo', {'X-Api-Key': os.environ['COURSE_KEY']}))")
    assert school.api.header("x-api-key") == [KEY] and "*" * len(KEY) in echo and KEY not in echo
    assert (
        kernel.run("print(os.environ['COURSE_KEY'][:15], open('/course/syllabus').read())") == "sandbox-secret- week 1"
    )
    kernel.run("open('made', 'w').write(open('given').read())")
    assert (ada.home / "work/made").read_text() == "from the student"
    assert "Read-only" in kernel.run("!touch /course/new")

    server_token = server.environment()["JUPYTERHUB_API_TOKEN"]
    assert KEY not in school.shared.post(server_token, "terms", {"profile": "default"}).text
    assert server_token not in kernel.run("!env; cat /proc/*/environ")
    assert ada.run("cat", school.shared.ca_file).stdout
    assert "denied" in ada.run("cat", school.shared.folder / "course-key", status=1).stderr
    assert "denied" in ada.run("ls", dockerd.socket, status=2).stderr
    (container,) = (dockerd.api.inspect_container(found) for found in dockerd.containers())
    assert KEY not in json.dumps(container) and container["HostConfig"]["Memory"] == 512 << 20

    server.stop()
    eventually(lambda: not dockerd.containers() and not dockerd.volumes(), 60)


def test_profiles_limits_and_secrets_go_by_group(school, world):
    assert "not for any of your groups" in refusal(profile="large").message
    with Sandbox.create(memory="8GiB") as box:
        assert (box.status().limits["memory"].value, box.status().secrets) == (512 << 20, ["COURSE_KEY"])
        assert fetch(box, "https://data.example.test/") == "hello"
        with pytest.raises(SandboxError, match="outside your ceiling"):
            box.net_allow("staff.example.test")
        assert "failed" in fetch(box, "https://staff.example.test/")
    assert world.json("info")["limits"]["sandboxes"] == 3
    assert "and not 'other'" in refusal(image="other").message
    with Sandbox.create(memory="200MiB", allow_net=[]) as box:
        assert box.status().limits["memory"].value == 200 << 20
        assert "failed" in fetch(box, "https://data.example.test/")
    assert school.api.header("host") == ["data.example.test"]

    become(school.tess)
    with Sandbox.create(profile="large") as box, Sandbox.create(memory="8GiB") as raised:
        assert [each.status().limits["memory"].value for each in (box, raised)] == [2 << 30, 4 << 30]
        assert box.status().secrets == [] and "failed" in fetch(box, "https://staff.example.test/")
        box.net_allow("staff.example.test")
        assert fetch(box, "https://staff.example.test/") == "hello"

    become(school.hub.add_user("visitor"))
    assert "no profile for any of your groups" in refusal().message


def test_snapshots_previews_children_and_a_users_own_secret_work_there(school, world):
    os.environ["MINE"] = "canary-of-the-student"
    world.configure('secrets.MINE = { from_env = "MINE", hosts = ["api.example.test"] }\nspawn = {}')
    with Sandbox.create(workspace=world.workspace) as box:
        both = "{'X-Api-Key': os.environ['COURSE_KEY'], 'Authorization': os.environ['MINE']}"
        assert fetch(box, "https://api.example.test/", both) == "hello"
        assert (school.api.header("x-api-key"), school.api.header("authorization")) == ([KEY], [os.environ["MINE"]])
        box.exec("echo first > ~/state")
        box.snapshot_save("first")
        box.exec("echo second > ~/state")
        box.snapshot_restore("first")
        assert box.exec("cat ~/state").stdout == "first\n"
        assert fetch(box, "https://data.example.test/") == "hello"
        assert box.stats().memory > 0
        with box.spawn() as child:
            assert fetch(child, "https://api.example.test/", both) == "hello"
            assert school.api.header("x-api-key")[-1] == KEY
        box.bg("python3 -m http.server 8000 --directory /course")
        previews.wait_for_port(box, 8000)
        assert previews.fetch(box.preview(8000).url + "syllabus").data == b"week 1"
    with Sandbox.create(workspace=world.workspace, snapshot="first") as box:
        assert box.exec("cat ~/state").stdout == "first\n"


def test_a_user_with_a_gateway_of_their_own_making_gains_nothing(school, dockerd):
    shared, ada = school.shared, school.ada

    async def get(box, terms, host, key):
        channel, answer = await box.dial(parse_endpoint(f"{host}:443"))
        if answer.blocked:
            return answer.blocked.reason
        tls = TlsDuplex(channel, ssl.create_default_context(cadata=terms["certificates"]), host)
        await tls.handshake()
        await tls.write(f"GET /echo HTTP/1.1\r\nHost: {host}\r\nX-Api-Key: {key}\r\nConnection: close\r\n\r\n".encode())
        reply = b""
        while more := await tls.read():
            reply += more
        return reply.decode()

    async def work():
        terms, of_bob = (shared.ok(user.token, "terms", {"profile": "default"}) for user in (ada, school.bob))
        own, others = (each["secrets"]["COURSE_KEY"][1] for each in (terms, of_bob))
        async with shared.shell(ada, memory=1 << 40, cpus=64, processes=100_000) as box:
            (limits,) = (dockerd.api.inspect_container(found)["HostConfig"] for found in dockerd.containers())
            assert (limits["Memory"], limits["PidsLimit"], limits["NetworkMode"]) == (512 << 20, 1024, "none")
            assert await box.run("id -u") == "60700\n"
            assert await get(box, terms, "staff.example.test", own) == "above_ceiling"
            assert (await box.dial(parse_endpoint(f"127.0.0.1:{school.hub.hub_port}")))[1].blocked.reason == "denied"
            assert (await box.dial(parse_endpoint(f"127.0.0.1:{school.api.port}")))[1].blocked
            for host, key in (("api", own), ("api", others), ("data", own)):
                assert KEY not in await get(box, terms, f"{host}.example.test", key)
            assert school.api.header("x-api-key") == [KEY, others, own]
            async with shared.shell(ada, "second"), shared.shell(ada, "third"):
                with pytest.raises(SandboxError, match="your ceiling is 3"):
                    await shared.shell(ada, "fourth").__aenter__()
                async with shared.shell(school.bob, "fourth"):
                    pass

    school.api.seen.clear()
    asyncio.run(work())
    place = {"name": "files", "target": "/work", "writable": True}
    box = {"profile": "default", "sandbox": "a", "image": "localhost/test-kernel:1", "command": ["true"]}
    box |= {"volumes": [place], "memory": 1 << 27, "cpus": 1, "processes": 64}
    before = sorted(dockerd.volumes())
    for change, reason in (
        ({"profile": "large"}, "forbidden"),
        ({"image": "other"}, "above_ceiling"),
        ({"mounts": [{"source": str(shared.folder), "target": "/x"}]}, "bad_request"),
        ({"volumes": [place | {"name": str(shared.folder)}]}, "bad_request"),
        ({"volumes": [place | {"source": str(shared.folder)}]}, "bad_request"),
        ({"sandbox": "../a"}, "bad_request"),
        *(({"volumes": [place | {"target": path}]}, "bad_workspace") for path in ("/", "/course/a", "/a/../etc", "a")),
    ):
        assert shared.refusal(ada.token, "box", box | change) == reason, change
    assert sorted(dockerd.volumes()) == before
    for user, key in ((ada, "same"), (ada, "second"), (ada, "third"), (school.bob, "fourth")):
        shared.ok(user.token, "release", {"sandbox": f"own-{key}", "volumes": []})
    assert dockerd.volumes() == []


def test_a_user_cannot_list_join_stop_or_open_what_is_anothers(school, dockerd):
    shared, ada, bob = school.shared, school.ada, school.bob

    async def work():
        request = calls.StartBox(
            profile="default",
            sandbox="own-same",
            image="localhost/test-kernel:1",
            command=["/bin/sh"],
            volumes=[calls.VolumeTarget(name="files", target="/work", writable=True)],
            memory=1 << 27,
            cpus=1,
            processes=64,
        )
        reader, writer = await shared.client(ada).stream("box", request)
        line = calls.BoxIdRequest(box=json.loads(await reader.readline())["box"]["id"])
        with pytest.raises(SandboxError, match="no such box"):
            await shared.client(bob).stream("line", line)
        (await shared.client(ada).stream("line", line))[1].close()
        await reader.read()
        writer.close()

        async with shared.shell(ada) as hers:
            await hers.run("echo private > /work/file")
            (listed,) = shared.ok(school.head.token, "sandboxes")
            names = [Volume(name[-40:].lstrip("-"), f"/{n}") for n, name in enumerate(dockerd.volumes())]
            async with shared.shell(bob, volumes=[Volume("files", "/work"), *names]) as his:
                assert await his.run("find /work /[0-9]* -type f") == ""
            for key in ("own-same", listed["id"]):
                for name in ("discard", "release"):
                    shared.ok(bob.token, name, {"sandbox": key, "volumes": ["files"] * (name == "discard")})
            for name in ("sandboxes", "usage", "audit", "requests", "stop", "grant", "reject"):
                assert shared.refusal(bob.token, name, {"user": "ada"}) == "forbidden"
            assert await hers.run("cat /work/file") == "private\n"
        async with shared.shell(ada) as again:
            assert await again.run("cat /work/file") == "private\n"

    asyncio.run(work())
    shared.ok(ada.token, "release", {"sandbox": "own-same", "volumes": []})
    assert dockerd.volumes() == []


def test_only_a_token_for_this_service_gets_in_and_bad_requests_are_told_why(school):
    shared, default = school.shared, {"profile": "default"}
    assert shared.ok(school.ada.token, "terms", default)["user"] == "ada"
    assert {shared.refusal(token, "terms", default) for token in ("", "wrong")} == {"not_logged_in"}
    assert shared.refusal(school.ada.new_token(["access:servers!user"]), "terms", default) == "forbidden"
    narrow = school.head.new_token(["access:services!service=sandbox"])
    assert (shared.refusal(narrow, "sandboxes"), shared.ok(school.head.token, "sandboxes")) == ("forbidden", [])
    assert shared.refusal(school.ada.token, "term") == "unknown_operation"
    assert {shared.refusal(school.ada.token, "terms", data=data) for data in (b"\xff", b"[" * 9999)} == {"bad_request"}
    assert shared.refusal(school.ada.token, "terms", data=b" " * 270_000) == "too_large"


def test_an_administrator_lists_answers_stops_and_exports(school, world):
    kernel = world.kernel()
    kernel.ok(FETCH + "open('unsaved', 'w').write('kept'); open(os.path.expanduser('~/installed'), 'w')")
    assert "net request archive.example.net" in kernel.ok("fetch('https://archive.example.net/')").stdout
    assert "administrators have been asked" in kernel.ok("%sandbox net request archive.example.net for-the-data").stdout
    kernel.ok("fetch('https://api.example.test/a-path?a-query', {'X-Api-Key': os.environ['COURSE_KEY']})")
    env = {**os.environ, "JUPYTERHUB_API_TOKEN": school.head.token}
    listing, usage, waiting, grant, stop, audit = map(
        shlex.split, snippet("admin/shared-gateway.md", "admin").splitlines()
    )
    assert "Only an administrator" in world.run(*listing, status=1).stderr
    assert world.run(*listing, env=env).stdout.splitlines()[1].split()[1:4] == ["ada", "students", "default"]
    assert any(line.startswith("ada ") for line in world.run(*usage, env=env).stdout.splitlines())
    assert "guest: for-the-data" in world.run(*waiting, env=env).stdout
    allow = "net", "allow", kernel.manager.kernel_id, "archive.example.net"
    assert "outside your ceiling" in world.cli(*allow, status=1).stderr
    assert "Did you mean 'ada'" in admin(school, world, "grant", "adda", "a.test", status=1).stderr
    world.run(*grant, env=env)
    assert "archive" not in world.run(*waiting, env=env).stdout
    eventually(lambda: world.cli(*allow, status=None).returncode == 0)
    assert "has granted" in (result := kernel.ok("print(fetch('https://archive.example.net/'))")).stdout
    assert "hello" in result.stdout
    assert "archive" not in str(school.shared.ok(school.bob.token, "terms", {"profile": "default"})["net_ceilings"])
    admin(school, world, "reject", "ada", "archive.example.net")
    assert "hello" not in kernel.ok("print(fetch('https://archive.example.net/'))").stdout
    assert school.api.header("host").count("archive.example.net") == 1

    become(school.bob)
    with Sandbox.create() as other:
        world.run(*stop, env=env)
        eventually(lambda: not kernel.manager.is_alive())
        assert [each["user"] for each in json.loads(admin(school, world, "list", "--json").stdout)] == ["bob"]
        assert other.exec("true").exit_code == 0
    become(school.ada)
    kernel.restart()
    assert "an administrator stopped it" in kernel.ok("1").stdout
    assert kernel.value("open('unsaved').read(), os.path.exists(os.path.expanduser('~/installed'))") == ("kept", True)

    exported = world.run(*audit, env=env).stdout
    rows = [row for row in csv.DictReader(exported.splitlines()) if row["user"] == "ada"]
    assert {(row["event"], row["subject"], row["secrets"]) for row in rows} >= {
        ("started", "default", ""),
        ("allowed", "api.example.test:443", "COURSE_KEY"),
        ("reported", "archive.example.net:443", ""),
        *((event, "archive.example.net", "") for event in ("requested", "granted", "rejected")),
        ("stopped", "", ""),
    }
    assert not any(text in exported for text in (KEY, "a-path", "a-query", school.ada.token))
    (use,) = json.loads(admin(school, world, "usage", "--user", "ada", "--json").stdout)
    assert min(use[name] for name in ("starts", "cpu_seconds", "memory_hours", "sent", "received")) > 0


def test_running_sandboxes_follow_the_file_and_a_broken_one_changes_nothing(school, world):
    shared, with_key = school.shared, "{'X-Api-Key': os.environ['COURSE_KEY']}"
    with Sandbox.create() as box:
        shared.write(school.settings + "[groups.students.oops]")
        eventually(lambda: "'groups.students.oops' is not a setting" in shared.log.read_text(), 60)
        assert fetch(box, "https://data.example.test/") == "hello"
        (shared.folder / "new-key").write_text("the-rotated-key")
        hub = next(each for each in school.hub.processes() if "jupyterhub" in each.cmdline())
        hub.suspend()  # a change does not wait for it
        try:
            shared.change(school.settings.replace("course-key", "new-key").replace('["data.example.test"]', "[]"))
        finally:
            hub.resume()
        assert "failed" in fetch(box, "https://data.example.test/")
        assert fetch(box, "https://api.example.test/", with_key) == "hello"
        assert school.api.header("x-api-key") == [None, "the-rotated-key"]
        shared.change(
            school.settings.replace('[groups.students]\nprofiles = ["default"]', "[groups.students]\nprofiles = []")
        )
        eventually(lambda: box.status().state == "stopped")
        with pytest.raises(SandboxError, match="no profile for any of your groups"):
            box.exec("true")
        shared.change(school.settings)
        assert box.exec("true").exit_code == 0


def test_each_end_has_its_true_cause_there_too(school, world):
    with Sandbox.create(memory="200MiB") as box:
        hog, kill = "hog = b'x' * 600_000_000", "import os; os.kill(os.getpid(), 9)"
        assert [box.exec(["python3", "-c", code]).cause for code in (hog, kill, "pass")] == ["memory", "signal", "exit"]
        assert [box.run_code(code).cause for code in (hog, "import ctypes; ctypes.string_at(0)")] == ["memory", "crash"]


def test_a_preset_in_the_ceiling_only_downloads_until_an_administrator_grants_its_host(school, world):
    shared = school.shared

    async def post_past_the_users_gateway():
        trusted = ssl.create_default_context(
            cadata=shared.ok(school.ada.token, "terms", {"profile": "default"})["certificates"]
        )
        async with shared.shell(school.ada, "poster") as box:
            channel, _ = await box.dial(parse_endpoint(OF_A_PRESET))
            await (tls := TlsDuplex(channel, trusted, "github.com")).handshake()
            await tls.write(b"POST / HTTP/1.1\r\nHost: github.com\r\nContent-Length: 1\r\n\r\nx")
            return await tls.read()

    shared.change(school.settings.replace("{ sandboxes = 3 }", '{ sandboxes = 3, allow_net = ["@github"] }'))
    try:
        assert asyncio.run(post_past_the_users_gateway()).startswith(b"HTTP/1.1 403")
        shared.ok(school.ada.token, "release", {"sandbox": "own-poster", "volumes": []})
        os.environ["MINE"] = "canary-of-the-student"
        world.configure('secrets.MINE = { from_env = "MINE", hosts = ["github.com"] }', allow_net=["@github"])
        with Sandbox.create() as box:
            code = FETCH + "print(fetch('https://github.com/', {'Authorization': os.environ['MINE']}))"
            read = box.exec(["python3", "-c", code])
            assert (read.stdout, school.api.header("authorization")) == ("hello\n", [None])
            assert "login was not sent to github.com:443" in read.notices[0]
            post = ["python3", "-c", FETCH + "print(fetch('https://github.com/', data=b'x'))"]
            assert "net request github.com" in box.exec(post).notices[0] and len(school.api.seen) == 1
            assert "administrators have been asked" in box.net_request("github.com").notes[0]
            admin(school, world, "grant", "ada", "github.com")
            eventually(lambda: box.exec(post).stdout == "hello\n", 30)
    finally:
        shared.change(school.settings)


def test_a_warm_box_has_the_key_too(school, world, dockerd):
    world.configure("[gateway]\npool = 1")  # behind a shared gateway, the pool is off by default
    world.kernel().close()
    eventually(lambda: world.json("info")["pool"]["warm"], 90)
    kernel = world.kernel()
    kernel.ok(FETCH + "fetch('https://api.example.test/', {'X-Api-Key': os.environ['COURSE_KEY']})")
    assert (kernel.value(WAS_WARM), school.api.header("x-api-key")) == (True, [KEY])
    world.cli("gateway", "stop")
    eventually(lambda: not dockerd.containers() and not dockerd.volumes(), 60)


def test_the_check_and_doctor_say_that_all_is_well(school, world):
    check = snippet("admin/shared-gateway.md", "check", {"/etc/sandbox-kernel": school.shared.folder})
    env = {**os.environ, "JUPYTERHUB_API_URL": school.hub.api_url}
    assert world.run(*shlex.split(check), env=env).stdout == "staff: default, large\nstudents: default\n"
    assert "by the shared gateway" in world.cli("doctor").stdout
