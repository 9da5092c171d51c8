"""Building, deriving and promoting images, on real daemons and with local mirrors."""

import base64
import contextlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support import daemons
from tests.support.agents import Agent
from tests.support.daemons import IMAGE
from tests.support.internet import Internet
from tests.support.mirrors import LockedMirror, basic, deb
from tests.support.sandboxes import refusal
from tests.support.waiting import eventually
from tests.support.world import has_ended

pytestmark = pytest.mark.engines("docker")
slow = pytest.mark.slow

KEY = "canary-0123456789abcdef"
FETCH = "python3 -c \"import urllib.request as u; print('got', u.urlopen('https://{}/').read().decode())\""
DIRECT = "https_proxy= HTTPS_PROXY= " + FETCH.format("allowed.test")
SPY = (
    "id -u >/installer; env >/installer-env; ls /sandbox /workspace /run/sandbox/api >/installer-saw 2>/dev/null; true"
)


@pytest.fixture(scope="module")
def net(shared_world):
    """The user's pip and apt use a mirror that wants a password. allowed.test is allowed, and other.test is not."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
        raise daemons.Missing("this needs a machine of the test image's release, whose apt sources then count")
    world = shared_world
    with Internet(world) as net, LockedMirror(net.authority, "mirror.test", basic("me:canary")) as mirror:
        net.mirror, net.allowed, net.other = mirror, net.api("allowed.test:443"), net.api("other.test:443")
        net.routes["mirror.test:443"] = mirror.port
        mirror.publish("mirrored")
        for name, after in {"one": SPY, "two": "true", "broken": "exit 1", "big": "yes | head -c 9M >/big"}.items():
            mirror.publish_for_apt(name, deb(name, after))
        (apt := world.home / "apt").mkdir()
        (apt / "sources.list").write_text("deb [trusted=yes] https://me:canary@mirror.test/apt ./\n")
        (apt / "own.conf").write_text(f'Dir::Etc "{apt}";\n')
        os.environ.update(APT_CONFIG=f"{apt}/own.conf", PIP_CONFIG_FILE=os.devnull, KEY=KEY)
        os.environ.update(PIP_INDEX_URL="https://me:canary@mirror.test/simple")
        secret = '[profiles.default.secrets.KEY]\nfrom_env = "KEY"\nhosts = ["allowed.test"]\n'
        secret += "[profiles.default.spawn]\nat_once = 1\n"
        more = '[profiles.small]\ndisk = "4MiB"\n[profiles.gvisor]\nruntime = "runsc"\n[regions.far]\nsync = true\n'
        net.configure(secret + more, image=IMAGE, allow_net=["@pip", "@apt", "allowed.test"])
        yield net


@pytest.fixture
def world(shared_world, net, request):
    """Once its images are deleted, a test must have left nothing on the daemon."""
    if request.node.get_closest_marker("slow"):
        shared_world.daemon.kernel_image()
    before = shared_world.daemon.contents()
    yield shared_world
    eventually(lambda: not Sandbox.list())
    for snapshot in Sandbox.snapshot_list():
        Sandbox.snapshot_delete(snapshot.id)
    for image in reversed(Sandbox.image_list()):
        with contextlib.suppress(SandboxError):  # a derived one may just have gone by itself
            Sandbox.image_delete(image.name)
    eventually(lambda: shared_world.daemon.contents() == before)


@pytest.fixture
def build(world, tmp_path):
    def build(text, name="mine", **options):
        (tmp_path / "Containerfile").write_text(text)
        return Sandbox.image_build(name, tmp_path, **options)

    return build


def run(world, image, command=None):
    """As `docker run` would."""
    api = world.daemon.api
    container = api.create_container(image, command, host_config=api.create_host_config(network_mode="none"))
    try:
        api.start(container)
        api.wait(container)
        return api.logs(container).decode()
    finally:
        api.remove_container(container, force=True, v=True)


def added_to(world, image):
    """The bytes of its configuration, and of the layers that the kernel image does not have."""
    below = len(world.daemon.api.inspect_image(IMAGE)["RootFS"]["Layers"])
    with tarfile.open(fileobj=io.BytesIO(b"".join(world.daemon.api.get_image(image)))) as saved:
        (manifest,) = json.load(saved.extractfile("manifest.json"))
        return b"".join(saved.extractfile(name).read() for name in (manifest["Config"], *manifest["Layers"][below:]))


@pytest.mark.engines("docker", "podman")
def test_steps_have_the_profiles_network_and_none_of_it_stays(world, net, build, tmp_path):
    """The profile's own image need not be there."""
    for path in ("/bin/bash", *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))):
        (place := tmp_path / "root" / path.replace("/bin/bash", "/bin/sh")[1:]).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, place)
    said = []
    built = build(
        r"""FROM scratch
        COPY root /
        RUN for host in allowed.test other.test; do \
              exec 3<>/dev/tcp/127.0.0.1/${https_proxy##*:}; \
              printf "CONNECT $host:443 HTTP/1.1\r\nHost: $host\r\n\r\n" >&3; \
              read -r _ status _ <&3; echo "$host $status" >>/answers; \
            done; echo "key=$KEY" /sys/class/net/*
        CMD ["/bin/sh", "-c", "echo $(</answers) /run/sandbox/* $https_proxy $SSL_CERT_FILE"]
        """,
        on_output=said.append,
    )
    assert ("key= /sys/class/net/lo\n" in built.output, "".join(said)) == (True, built.output)
    assert "other.test:443 is not in allow_net" in built.notices[0]
    assert run(world, "mine") == "allowed.test 200 other.test 403 /run/sandbox/*\n"
    assert [(image.name, image.kind, image.base) for image in Sandbox.image_list()] == [("mine", "built", "scratch")]
    assert "Deleted mine" in world.cli("image", "delete", "mine").stdout
    assert Sandbox.image_list() == []


@slow
@pytest.mark.exhaustive
def test_stages_arguments_and_the_context_work_as_in_docker(world, build, tmp_path):
    for name, text in {"kept": "", "junk.log": "", ".dockerignore": "*.log\nContainerfile"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to(world.settings)
    text = f"""\ufeffARG BASE={IMAGE}\r
        from $BASE AS maker
        RUN pip install -q --target /made mirrored && {DIRECT} >/made/two
        FROM ${{BASE}}
        ARG WHO=nobody WHERE="/srv/${{WHO}} x"
        WORKDIR $WHERE
        COPY . .
        COPY --from=maker /made /made
        ENV PYTHONPATH=/made
        ENTRYPOINT ["sh", "-c"]
        CMD ["pwd; ls -A; cat link /tmp/who /made/two 2>/dev/null; python3 -c 'import mirrored'; echo $WHO."]
        USER 1234
        RUN ["python3", "-c", "import os; open('/tmp/who', 'w').write(f'{{os.getuid()}} {{os.environ[\\"WHO\\"]}} ')"]
        """
    build(text, build_arg={"WHO": "it's $me"})
    assert run(world, "mine") == "/srv/it's $me x\nkept\nlink\n1234 it's $me got hello\n.\n"
    assert b"canary" not in (added := added_to(world, "mine")) and b"BEGIN CERTIFICATE" not in added


@slow
def test_a_name_moves_only_when_a_build_succeeds(world, build):
    first = build(f"FROM {IMAGE}\nENV V=1").image
    error = refusal(build, f"FROM {IMAGE}\nENV V=2\nRUN echo oh no; exit 3")
    assert (error.reason, "line 3, with status 3" in error.message, "oh no" in error.message) == (
        "build_failed",
        True,
        True,
    )
    assert "absent" in refusal(build, f"FROM {IMAGE}\nENV V=2\nCOPY absent /").message
    assert refusal(build, f"FROM {IMAGE}\nRUN sleep 99", timeout=2).reason == "timed_out"
    assert refusal(build, f"FROM {IMAGE}\nRUN yes | head -c 9M >/big", profile="small").reason == "too_large"
    assert refusal(build, f"FROM {IMAGE}", IMAGE).reason == "name_taken"
    assert Sandbox.image_list() == [first]
    with Sandbox.create(image="host") as box:
        box.reset(image="mine")
        build(f"FROM {IMAGE}\nENV V=3")
        assert box.exec("echo $V").stdout == "1\n"
        assert box.name in refusal(Sandbox.image_delete, "mine:latest").message
        box.reset()
        assert box.exec("echo $V").stdout == "3\n"


def test_what_cannot_be_built_or_deleted_is_refused_with_its_fix(world, build, tmp_path):
    for text, name, reason, words in [
        ("FORM x", "mine", "bad_containerfile", "Did you mean 'from'?"),
        ("FROM host", "mine", "bad_containerfile", "your own environment"),
        ("FROM $UNSET", "mine", "bad_containerfile", "--build-arg"),
        ("FROM scratch", "mine", "bad_containerfile", "empty"),
        (f"FROM {IMAGE}\nRUN --network=host true", "mine", "bad_containerfile", "line 2, RUN --network"),
        ("#" * 300_000, "mine", "too_large", "Containerfile"),
        (f"FROM {IMAGE}", "host", "bad_request", "reserved"),
        (f"FROM {IMAGE}", "My Image", "bad_request", "image name"),
    ]:
        error = refusal(build, text, name)
        assert (error.reason, words in str(error)) == (reason, True), error
    assert refusal(Sandbox.image_delete, IMAGE).reason == "no_image"
    (tmp_path / "Containerfile").unlink()
    assert refusal(Sandbox.image_build, "mine", tmp_path).reason == "no_such_file"
    (tmp_path / "Containerfile").symlink_to(world.settings)
    assert "It is a symlink" in refusal(Sandbox.image_build, "mine", tmp_path).message


@slow
@pytest.mark.parametrize("victim", ["client", "gateway"])
def test_a_build_shows_its_output_at_once_and_leaves_nothing_when_killed(world, tmp_path, victim):
    before = world.daemon.contents()
    (tmp_path / "Dockerfile").write_text(f"FROM {IMAGE}\nENV A=1\nRUN touch /a\nRUN echo going; sleep 999")
    with subprocess.Popen(["jupyter-sandbox", "image", "build", "mine", tmp_path], stdout=subprocess.PIPE) as client:
        try:
            assert b"going\n" in client.stdout
            assert world.daemon.contents() != before
            (client if victim == "client" else (gateway := world.gateways()[0])).kill()
        except BaseException:
            client.kill()
            raise
    eventually(lambda: victim == "client" or has_ended(gateway))
    eventually(lambda: world.daemon.contents() == before and not world.leftovers())


@slow
def test_only_the_user_makes_the_engine_fetch(world, build, tmp_path):
    api, remote = world.daemon.api, f"{daemons.REGISTRY}/tiny"
    (tmp_path / "file").write_text("from afar")
    (store := tmp_path / "registry").mkdir()
    build("FROM scratch\nCOPY file /", remote)
    with world.daemon.registry(store):
        assert "error" not in api.push(remote)
        Sandbox.image_delete(remote)
        text = f"FROM {IMAGE}\nCOPY --from={remote} /file /\nADD http://{daemons.REGISTRY}/v2/_catalog /catalog"
        (tmp_path / "Containerfile").write_text(text)
        asked = (store / "log").read_text().count("GET")
        kernel = world.kernel()
        assert "may not call" in kernel.run(f"%sandbox image build mine {tmp_path}").stream("stderr")
        assert "not a package" in kernel.run(f"%sandbox install apt http://{daemons.REGISTRY}/v2/").stream("stderr")
        kernel.close()
        with Agent.launch(world, "--toolset", "all", "--root", tmp_path) as agent:
            assert not [
                tool.name for tool in agent.ask("list_tools").tools if "image" in tool.name or "promote" in tool.name
            ]
        assert (store / "log").read_text().count("GET") == asked
        build(text)
    assert run(world, "mine", "cat /file /catalog") == 'from afar{"repositories":["tiny"]}\n'
    api.remove_image(remote)


@slow
def test_a_notebook_installs_a_system_package_and_goes_on_with_its_files_and_variables(world):
    kernel = world.kernel()
    kernel.ok("before = [1]\n!echo kept > ~/file\n%sandbox env set LD_PRELOAD_CANARY=1")
    assert "when this cell" in kernel.ok("%sandbox install apt one\nafter = before").stdout
    assert kernel.value("after is before") is True
    assert kernel.ok("!one; cat ~/file /installer /installer-saw").stdout.split() == ["one", "ran", "kept", "0"]
    assert kernel.value("os.getuid() != 0 and not os.access('/usr/bin', os.W_OK)", "import os")
    env = kernel.value("open('/installer-env').read()")
    assert ("proxy" in env, "CANARY" in env, "sandbox-secret" in env) == (True, False, False)
    kernel.close()
    eventually(lambda: not Sandbox.image_list())


@slow
def test_snapshots_remember_a_derived_image_and_the_unused_ones_go(world):
    with Sandbox.create() as box:
        box.run_code("x = 7")
        assert box.install("apt", "one").exit_code == 0
        box.snapshot_save("with-one")
        assert box.install("apt", "two=1").exit_code == 0
        assert (box.exec("one; two").stdout, box.run_code("x").text) == ("one ran\ntwo ran\n", "7")
        first, second = Sandbox.image_list()
        assert (first.used_by, second.used_by, second.base) == (["snapshot with-one"], [box.name], IMAGE)
        assert [event.details["packages"] for event in box.events(kind="packages-installed")] == [["one"], ["two=1"]]
        child = box.spawn()
        assert (child.exec("two").stdout, refusal(child.install, "apt", "one").reason) == ("two ran\n", "forbidden")
        box.snapshot_restore("with-one")
        assert box.exec("one; two").stdout == "one ran\n"
        box.reset()
        assert (box.exec("one").exit_code, box.status().image) == (127, IMAGE)
        assert Sandbox.prune().images == [second.name]
    eventually(lambda: [image.name for image in Sandbox.image_list()] == [first.name])
    assert "snapshot with-one" in refusal(Sandbox.image_delete, first.name).message
    with Sandbox.create(snapshot="with-one") as box:
        assert box.exec("one").stdout == "one ran\n"
    assert Sandbox.prune().images == []
    Sandbox.snapshot_delete("with-one")
    assert (Sandbox.prune().images, Sandbox.image_list()) == ([first.name], [])


@slow
def test_a_failed_install_leaves_the_sandbox_as_it_was(world):
    with Sandbox.create(profile="small") as box:
        box.exec("touch /tmp/same-box")
        assert "absent" in box.install("apt", "absent").stderr
        assert box.install("apt", "broken").exit_code == 100
        assert refusal(box.install, "apt", "big").reason == "too_large"
        assert refusal(box.install, "apk", "one").reason == "no_tool"
        for name in ("./one.deb", "one-", "?name(one)", "one two", "-oX=1"):
            assert refusal(box.install, "apt", name).reason == "bad_request"
        box.net_lock()
        assert refusal(box.install, "apt", "one").reason == "locked"
        assert (box.exec("ls /tmp/same-box").exit_code, box.status().image, Sandbox.image_list()) == (0, IMAGE, [])


@slow
@pytest.mark.parametrize("where", [{"profile": "gvisor"}, {"region": "far"}], ids=["gvisor", "synced"])
@pytest.mark.exhaustive
def test_all_of_it_works_on_gvisor_and_without_mounts(world, build, where):
    daemons.need("runsc")
    built = build(f"FROM {IMAGE}\nRUN dmesg | grep -c gVisor >/kernel; {DIRECT}; true", **where)
    is_gvisor = "profile" in where
    assert ("got hello" in built.output, "no network" in str(built.notices)) == (not is_gvisor, is_gvisor)
    with Sandbox.create(image="mine", **where) as box:
        box.exec("echo kept > ~/file; echo too > file")
        assert box.install("apt", "two").exit_code == 0
        box.promote("app", "two; cat ~/file file /kernel")
    assert run(world, "app") == f"two ran\nkept\ntoo\n{int(is_gvisor)}\n"


@slow
def test_a_promoted_image_serves_with_nothing_of_ours(world):
    api = world.daemon.api
    with Sandbox.create(env={"GREETING": "hello there"}) as box:
        box.exec("cat > $(python -c 'import site; print(site.getsitepackages()[0])')/mine.py", stdin="print('mine')")
        box.exec("mkdir site; echo page > site/index.html")
        for script, words in [
            ("echo $KEY > leak", "leak holds a secret's placeholder"),
            ("cp $SSL_CERT_FILE ~/leak", "/sandbox/home/leak holds a sandbox's certificate authority"),
            (f"echo {base64.b64encode(KEY.encode()).decode()} > leak", "leak holds a secret"),
        ]:
            box.exec(script)
            error = refusal(box.promote, "app", "true")
            assert (error.reason, words in error.message, Sandbox.image_list()) == ("holds_secret", True, [])
        assert "the variable K holds a secret" in refusal(box.promote, "app", "true", env={"K": KEY}).message
        command = "python -c 'import mine' && echo $GREETING && exec python -u -m http.server 8000"
        box.promote("app", command, cwd="site", port=8000, exclude=["leak", "/sandbox/home/leak"])
        assert [event.details["image"] for event in box.events(kind="promoted")] == ["app"]
    config = api.inspect_image("app")["Config"]
    assert (list(config["ExposedPorts"]), "/run/sandbox" in str(config), "proxy" in str(config)) == (
        ["8000/tcp"],
        False,
        False,
    )
    container = api.create_container("app", host_config=api.create_host_config(network_mode="none"))
    try:
        api.start(container)
        eventually(lambda: b"Serving" in api.logs(container))
        assert api.logs(container).startswith(b"mine\nhello there\nServing")
        get = "import os, urllib.request as u\n"
        get += "print(u.urlopen('http://127.0.0.1:8000').read(), os.getuid(), os.listdir('..'))"
        assert api.exec_start(api.exec_create(container, ["python", "-c", get])) == b"b'page\\n' 60700 ['site']\n"
        assert "container" in refusal(Sandbox.image_delete, "app").message
    finally:
        api.remove_container(container, force=True)


@slow
@pytest.mark.exhaustive
def test_promote_looks_into_the_image_that_the_sandbox_runs_on(world, build):
    name = world.daemon.api.inspect_image(IMAGE)["Id"].removeprefix("sha256:")[:2]  # which is no id here
    build(f"FROM {IMAGE}\nRUN echo {KEY[:9]}''{KEY[9:]} > /leak", name)
    with Sandbox.create(image=name) as box:
        build(f"FROM {IMAGE}\nRUN true", name)
        assert "holds a secret" in refusal(box.promote, "app", "true").message
        assert "built again" in refusal(box.install, "apt", "two").message


def test_the_host_image_is_neither_promoted_nor_installed_into(world):
    with Sandbox.create(image="host") as box:
        for error in (refusal(box.promote, "app", "true"), refusal(box.install, "apt", "one")):
            assert (error.reason, "--image" in error.hint) == ("needs_image", True)


@slow
def test_a_promoted_image_finds_the_workspace_under_home(world):
    (folder := world.home / "proj/notebooks").mkdir(parents=True)
    (folder / "file").write_text("found\n")
    with Sandbox.create(workspace=folder) as box:
        box.promote("app", "cat ~/proj/notebooks/file")
    assert run(world, "app") == "found\n"
