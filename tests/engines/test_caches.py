"""`caches` and the hubs' presets, with the real tools against servers of our own."""

import hashlib
import os

import pytest

from sandbox_kernel import Sandbox
from tests.support import daemons, model_hub
from tests.support.files import contents
from tests.support.internet import FETCH, Handler, Internet
from tests.support.mirrors import LockedMirror, basic, encoded
from tests.support.pool import WAS_WARM, until_warm
from tests.support.snippets import snippet
from tests.support.web import wheel


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.not_on("kubernetes", "it has no volumes")
def test_the_hosts_cache_is_read_only_and_has_no_token_and_the_layer_lasts(engine_world):
    world, hub = engine_world, engine_world.home / ".cache/huggingface/hub"
    put(hub / "m/blobs/large", "host " * 2000)
    put(hub / "m/refs/main", "one")
    (hub / "m/weights").symlink_to("blobs/large")
    put(hub.with_name("token"), "CANARY")
    put(world.home / ".conda/pkgs/urls.txt", "https://x.test/t/CANARY/a.conda")
    put(world.home / ".conda/pkgs/a.conda", "package")
    before = contents(world.home / ".cache")
    with Sandbox.create(workspace=world.workspace) as box:
        assert box.exec("ls -d /cache /cache-host; echo $HF_HUB_CACHE").stdout == "\n"

    world.configure(caches=True)
    with Sandbox.create(workspace=world.workspace) as box:
        assert box.exec("cd $HF_HUB_CACHE/m; wc -c < weights; cat $CONDA_PKGS_DIRS/a.conda").stdout == "10000\npackage"
        assert box.exec("grep -Rs CANARY /cache /cache-host; grep -Rls package /cache-host").stdout.split() == [
            "/cache-host/conda/a.conda"
        ]
        assert "Read-only" in box.exec("echo guest >> $HF_HUB_CACHE/m/blobs/large").stderr
        assert box.exec("cd $HF_HUB_CACHE/m && echo two > refs/main && echo new > blobs/new").exit_code == 0
    assert contents(world.home / ".cache") == before

    put(hub / "m/blobs/later", "later")
    with Sandbox.create(workspace=world.workspace) as box:
        assert box.exec("cd $HF_HUB_CACHE/m; cat refs/main blobs/new blobs/later").stdout == "two\nnew\nlater"


def test_the_host_follows_no_link_in_the_layer_and_shows_no_unsafe_folder(world):
    put(world.home / ".cache/torch/hub/checkpoints/a", "a")
    (outside := world.home / "outside").mkdir()
    world.configure(caches=True)
    with Sandbox.create(workspace=world.workspace) as box:
        box.exec(f"cd $TORCH_HOME/hub && rm -r checkpoints && ln -s {outside} checkpoints")
    put(world.home / ".cache/torch/hub/checkpoints/b", "b")
    put(world.home / ".cache/torch/hub/c", "c")
    put(world.home / "hf/token", "CANARY")
    put(world.workspace / "npm/_cacache/x", "x")
    os.environ.update(PIP_CACHE_DIR=str(world.home), npm_config_cache=str(world.workspace / "npm"))
    os.environ.update(HF_HOME=str(world.home / "hf"), HF_HUB_CACHE=str(world.home / "hf"))
    with Sandbox.create(workspace=world.workspace) as box:
        assert (box.exec("cat $TORCH_HOME/hub/c; ls /cache-host").stdout, os.listdir(outside)) == ("ctorch\n", [])
        notes = " ".join(box.status().notes)
    assert all(why in notes for why in ("is your home folder", "keeps your token", "sandboxed code could write"))


@pytest.mark.slow
def test_the_recipe_downloads_a_model_once(internet):
    world = internet.world
    hub = internet.api(f"{model_hub.HUB}:443", f"{model_hub.STORAGE}:443", handler=model_hub.Hub)
    os.environ.update(PYTHONPATH=str(model_hub.client()))
    cell = snippet("how-to/models-and-gpus.md", "download") + "print(len(open(path).read()))"
    internet.configure()
    assert (internet.kernel().run(cell).reply["status"], hub.seen) == ("error", [])

    put(world.home / ".cache/huggingface/token", "hf_CANARYCANARY\n")
    internet.configure(snippet("how-to/models-and-gpus.md", "token"))
    settings = snippet("how-to/models-and-gpus.md", "settings", {'gpus = "all"': ""})
    world.settings.write_text(world.settings.read_text().replace("[profiles.default]\n", settings, 1))
    for _ in range(2):
        kernel = internet.kernel()
        assert kernel.ok(cell).stdout == f"{len(model_hub.content_of('model.safetensors'))}\n"
        was_warm = kernel.value(WAS_WARM)
        until_warm()
    assert (model_hub.downloads(hub), was_warm) == (["model.safetensors"], True)
    tokens = {seen["headers"]["host"]: seen["headers"].get("authorization") for seen in hub.seen}
    assert tokens == {model_hub.HUB: "Bearer hf_CANARYCANARY", model_hub.STORAGE: None}

    # Taken for this machine's own download, it serves a folder that has never had it.
    (layer,) = world.state.glob("volumes/*/huggingface-hub")
    layer.rename(world.home / ".cache/huggingface/hub")
    (elsewhere := world.home / "elsewhere").mkdir()
    assert (internet.kernel(cwd=elsewhere).ok(cell).stdout, len(model_hub.downloads(hub))) == ("17000\n", 1)


def test_github_covers_its_download_hosts_and_not_its_users_pages(internet):
    names = ("github.com", "codeload.github.com", "release-assets.githubusercontent.com", "someone.github.io")
    internet.api(*(f"{name}:443" for name in names))
    internet.configure(allow_net=["@github"])
    with Sandbox.create() as box:
        said = box.exec(["python", "-c", f"{FETCH}\nfor name in {names}: print(fetch('https://' + name)[:6])"]).stdout
    assert said.split() == ["hello", "hello", "hello", "failed"]


class Index(Handler):
    WHEEL = wheel("mirrored", source="main()\n" + "#" * 9000)

    def do_HEAD(self):
        self.reply(b"")

    def answer(self, body):
        name, data = self.WHEEL
        if self.path.endswith(name):
            return self.reply(data, {"Cache-Control": "max-age=999999, immutable", "ETag": '"1"'})
        page = f'<a href="/{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
        return self.reply(page.encode(), {"Content-Type": "text/html"})


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pip", "uv", "npm", "conda"])
def test_a_package_that_the_host_has_downloaded_is_not_downloaded_again(world, tool):
    with Internet(world) as internet:
        mirror = internet.enter_context(LockedMirror(internet.authority, "localhost", basic("me:word")))
        url, ca = f"https://me:word@{mirror.address}", str(world.home / "ca.pem")
        if tool in ("pip", "uv"):
            mirror = internet.api("unused:443", context=internet.context("localhost"), handler=Index)
            index = f"https://localhost:{mirror.port}/simple"
            os.environ.update(PIP_INDEX_URL=index, UV_DEFAULT_INDEX=index, PIP_CERT=ca, SSL_CERT_FILE=ca)
            command = f"{'uv ' * (tool == 'uv')}pip install --target $T mirrored && python $T/mirrored.py"
        elif tool == "npm":
            daemons.need("npm")
            mirror.publish_for_npm("mirrored")
            login = f"//{mirror.address}/:_auth={encoded('me:word')}"
            put(
                world.home / ".npmrc",
                f"registry=https://{mirror.address}/npm/\n{login}\ncafile={ca}\naudit=false\nupdate-notifier=false",
            )
            command = "npm install --prefix $T mirrored && $T/node_modules/.bin/mirrored"
        else:
            daemons.need("micromamba")
            mirror.publish_for_conda(("mirrored", "1", {"bin/mirrored": "#!/bin/sh\necho it ran"}, []))
            mirror.pages |= {path.replace("/noarch", ""): data for path, data in mirror.pages.items()}
            put(world.home / ".condarc", f"channels: ['{url}/conda']\nssl_verify: {ca}")
            os.environ["MAMBA_ROOT_PREFIX"] = str(world.home / "mamba")
            command = "micromamba create -y -p $T mirrored && $T/bin/mirrored"

        def fetched():
            return sum(str(seen).count(ending) for seen in mirror.seen for ending in (".whl", ".tgz", ".bz2"))

        world.run("sh", "-c", f"T={world.root}/target; {command}")
        for caches in ([tool], []):
            before = fetched()
            world.configure(allow_net=["@" + tool.replace("uv", "pip")], caches=caches)
            with Sandbox.create() as box:
                done = box.exec(f"T=/tmp/target; {command}", timeout=120)
                assert box.exec(f"grep -Rl -e me:word -e {encoded('me:word')} /cache-host").stdout == ""
            assert (done.stdout.endswith(" ran\n"), fetched() > before) == (True, not caches), done


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_real_model(world):
    os.environ.update(PYTHONPATH=str(model_hub.client()), HF_HUB_DISABLE_XET="1")
    world.configure(allow_net=["@huggingface"], caches=True)
    kernel = world.kernel()
    kernel.ok(snippet("how-to/models-and-gpus.md", "download"))
    assert kernel.value("os.path.getsize(path)") > 40e6
