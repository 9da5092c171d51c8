"""Notebooks and sandboxes on a real cluster, with no right beyond the Role that we ship."""

import base64
import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from sandbox_kernel import Sandbox
from tests.support import cluster, cluster_addons, cluster_node, daemons
from tests.support.cluster_users import Tenant
from tests.support.internet import Internet
from tests.support.pool import WAS_WARM, pool, until_warm, warm_box_ids
from tests.support.sandboxes import refusal
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.world import has_ended

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tenant(kube):
    return Tenant(kube)


@pytest.fixture(scope="module")
def home(tenant):
    with tenant.world() as world:
        yield world


@pytest.fixture
def world(home, request):
    home.workspace = home.home / request.node.name[:30]
    home.workspace.mkdir()
    home.configure()
    yield home
    home.cli("gateway", "stop", status=None)


def last_words(kernel, request):
    text = kernel.until(lambda message: "[sandbox]" in message["content"].get("text", ""), request)["content"]["text"]
    eventually(lambda: not kernel.manager.is_alive())
    return text


def the_pod(tenant):
    (pod,) = tenant.pods()
    return f"{tenant.path}/pods/{pod['metadata']['name']}"


def files_in(tenant):
    """The workspace's volume, rather than that of its .git."""
    (claim,) = tenant.claims()
    return next(path for path in tenant.folder_of(claim).glob("files-*") if not (path / "config").exists())


def unbound_claim(tenant, name, owner):
    """Returns its folder, and what binds it."""
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}}
    claim = tenant.kube.call(
        "POST", f"{tenant.path}/persistentvolumeclaims", {"metadata": {"name": name}, "spec": spec}
    )
    (folder := tenant.folder_of(claim)).mkdir(parents=True)
    os.chown(folder, *owner)
    volume = cluster_addons.volume(claim["metadata"]["uid"], folder, cluster.NODE, claim)
    return folder, lambda: tenant.kube.call("POST", "/api/v1/persistentvolumes", volume)


def shared_claim(tenant, name, owner):
    folder, bind = unbound_claim(tenant, name, owner)
    bind()
    return folder


def test_the_manuals_steps_and_its_region_of_tainted_nodes(kube, world):
    for line in snippet(
        "admin/kubernetes.md", "namespace", {"deploy/": f"{cluster.ROOT}/deploy/", "sandboxes": "manual"}
    ).splitlines():
        kube.run(*shlex.split(line))
    kube.run("kubectl", "label", "namespace", "manual", f"{cluster_addons.ENFORCING}=true")
    kube.write_kubeconfig(world.home / ".kube/manual", kube.token_of("manual", "sandbox-kernel"))
    ours = {
        "team/notebook": kube.kernel_image(),
        '"sandboxes"': '"manual"\nkubeconfig = "~/.kube/manual"',
    }
    world.settings.write_text(
        snippet("admin/kubernetes.md", "profile", ours).replace("[kubernetes]", '[kubernetes]\npending_timeout = "2s"')
    )
    kube.run("kubectl", "label", "node", cluster.NODE, "example.test/gpu=yes")
    kube.run("kubectl", "taint", "node", cluster.NODE, "gpu:NoSchedule")
    try:
        assert "taint" in refusal().message
        world.settings.write_text(snippet("admin/kubernetes.md", "profile", ours))
        with Sandbox.create(region="gpu") as box:
            assert box.exec("echo there").stdout == "there\n"
    finally:
        kube.run("kubectl", "taint", "node", cluster.NODE, "gpu:NoSchedule-")
        kube.run("kubectl", "label", "node", cluster.NODE, "example.test/gpu-")


def test_a_notebook_loses_no_file_to_a_dropped_stream_or_an_eviction(world, tenant):
    (world.workspace / ".git").mkdir()
    (world.workspace / ".git/config").write_text("host")
    kernel = world.kernel()
    assert (kernel.value("open('.git/config').read()"), kernel.error("open('.git/config', 'w')")) == ("host", "OSError")
    request = kernel.begin("import time; open('/sandbox/home/installed', 'w').close(); time.sleep(600)")
    eventually(lambda: list(files_in(tenant).parent.glob("layer-*/home/installed")))
    tenant.kube.drop_connections()
    assert "its connection to the cluster was dropped. Its processes" in last_words(kernel, request)
    (files_in(tenant) / "unsynced").write_text("last words")
    kernel.restart()
    assert kernel.value("os.path.exists('/sandbox/home/installed')")
    assert (world.workspace / "unsynced").read_text() == "last words"

    request, pod = kernel.begin("import time; time.sleep(600)"), the_pod(tenant)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.rpartition("/")[2]}}
    tenant.kube.call("POST", f"{pod}/eviction", eviction)
    assert "the cluster evicted its pod (Eviction API" in last_words(kernel, request)
    kernel.close()
    assert world.leftovers() == []


def test_a_warm_pod_serves_a_folder_and_goes_through_a_restore(world, tenant):
    Sandbox.create(workspace=world.workspace).destroy()
    until_warm()
    (warm,) = warm_box_ids(world)
    hits = pool().hits
    (world.workspace / "helper.py").write_text("answer = 42")
    with Sandbox.create(workspace=world.workspace) as box:
        assert (box.id, pool().hits) == (warm, hits + 1)
        assert the_pod(tenant).rpartition("/")[2] in box.status().isolation
        assert box.run_code(f"import sys, helper; helper.answer, {WAS_WARM}").text == "(42, True)"
        box.exec("echo saved > ~/mark; echo made > made")
        box.snapshot_save("saved")
        box.exec("echo later > ~/mark")
        box.snapshot_restore("saved")
        assert box.exec("cat ~/mark made").stdout == "saved\nmade\n"
        assert box.stats().memory > 1 << 20
        forge = """echo '{"usage": 0}' > /proc/%s/fd/2"""
        assert box.exec(forge % 1).exit_code == 0
        holder = box.exec("grep -la 'readlin[e]' /proc/[0-9]*/cmdline").stdout.split("/")[2]
        assert "Permission denied" in box.exec(forge % holder).stderr
        (world.workspace / "Containerfile").write_text("FROM scratch\n")
        for call in (
            (box.install, "apt", "sl"),
            (box.promote, "app", "true"),
            (Sandbox.image_build, "app", world.workspace),
        ):
            assert "The engine kubernetes cannot build or keep images" in refusal(*call).message
    assert (world.workspace / "made").read_text() == "made\n"
    until_warm()
    (gateway,) = world.gateways()
    gateway.kill()
    eventually(lambda: has_ended(gateway) and not world.leftovers() and not tenant.pods(""), 60)


def test_a_notebook_works_under_gvisor_and_reaches_only_what_is_allowed(world):
    daemons.need("runsc")
    with Sandbox.create() as box:
        assert "gVisor" not in box.exec("dmesg").stdout
    with Internet(world) as internet:
        allowed, other = internet.api("a.test:443"), internet.api("b.test:443")
        internet.configure(runtime="gvisor", allow_net=["a.test"])
        kernel = internet.kernel()
        assert "Starting gVisor" in kernel.ok("!dmesg; echo inside > made").stdout
        assert (world.workspace / "made").read_text() == "inside\n"
        kernel.ok("[fetch(f'https://{name}.test/', direct=way) for name in 'ab' for way in (False, True)]")
        assert (len(allowed.seen), other.seen) == (2, [])
        node = f"import socket; socket.create_connection(({cluster_node.ADDRESS!r}, 443), 1)"
        assert kernel.error(node) == "TimeoutError"
        kernel.close()
    assert world.leftovers() == []


def test_what_cannot_work_there_is_refused(world, tenant):
    assert "Set `image`" in refusal(image="host").hint
    world.configure(f'mounts = [{{ source = "{world.workspace}", target = "/data" }}]')
    assert "cannot see this machine's files" in refusal().message

    config = yaml.safe_load(world.kubeconfig.read_text())
    config["users"][0]["user"] = {"exec": {"apiVersion": "v1", "command": "touch", "args": [f"{world.home}/ran"]}}
    (world.workspace / "config").write_text(json.dumps(config))
    world.configure(f'[kubernetes]\nkubeconfig = "{world.workspace}/config"')
    assert "where sandboxed code can reach it" in refusal(workspace=world.workspace).message
    assert not (world.home / "ran").exists()
    shutil.move(world.workspace / "config", world.home / ".kube/plugin")
    world.configure('[kubernetes]\nkubeconfig = "~/.kube/plugin"')
    assert refusal(workspace=world.workspace).reason == "engine_unavailable"
    assert (world.home / "ran").exists()

    tenant.kube.write_kubeconfig(world.home / ".kube/wrong", "wrong", tenant.namespace)
    world.configure('[kubernetes]\nkubeconfig = "~/.kube/wrong"')
    assert "refused the credentials" in refusal().message
    assert world.leftovers() == []


IN_A_POD = """
import os, pathlib, time
from sandbox_kernel import Sandbox
os.makedirs("project/.git"); os.makedirs(".jupyter")
pathlib.Path("private").touch(0o600)
pathlib.Path(".jupyter/sandbox.toml").write_text(os.environ["SETTINGS"])
box = Sandbox.create(workspace="/home/jovyan/project")
said = box.exec("id -u; touch made .git/hook; ls /home/jovyan /var/run/secrets").stdout.split()
made, notes = os.stat("project/made").st_uid, box.status().notes
print([said, made, os.listdir("project/.git"), oct(os.stat("private").st_mode), "synced" in str(notes)], flush=True)
time.sleep(600)
"""


def test_a_gateway_in_a_pod_uses_its_account_shares_its_claim_and_owns_what_it_makes(kube):
    tenant = Tenant(kube, "privileged")  # for the gateway's pod, which is given this machine's Python
    shared_claim(tenant, "home", (1000, 100))
    settings = f"""
        profiles.default = {{ engine = "kubernetes", image = "{tenant.image}" }}
        gateway.pool = 0  # this test lists the pods, and cannot read that gateway's store to tell a warm one
    """ + snippet("admin/kubernetes.md", "claim", {"claim-alice": "home"})
    ours = {f"ours-{n}": path for n, path in enumerate({str(cluster.ROOT), sys.prefix, sys.base_prefix} - {"/usr"})}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in ours.items()]
    volumes += [{"name": "root", "emptyDir": {}}, {"name": "home", "persistentVolumeClaim": {"claimName": "home"}}]
    mounts = [{"name": name, "mountPath": path, "readOnly": True} for name, path in ours.items()]
    container = {
        "name": "jupyter",
        "image": tenant.image,
        "command": [sys.executable, "-c", IN_A_POD],
        "workingDir": "/home/jovyan",
        "env": [{"name": "HOME", "value": "/home/jovyan"}, {"name": "SETTINGS", "value": settings}],
        "volumeMounts": [
            *mounts,
            {"name": "root", "mountPath": "/root"},
            {"name": "home", "mountPath": "/home/jovyan"},
        ],
    }
    spec = {
        "containers": [container],
        "volumes": volumes,
        "serviceAccountName": "sandbox-kernel",
        "securityContext": {"runAsUser": 1000, "runAsGroup": 100},
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    owner = kube.call("POST", f"{tenant.path}/pods", {"metadata": {"name": "jupyter"}, "spec": spec})
    eventually(lambda: kube.get(f"{tenant.path}/pods/jupyter")["status"]["phase"] != "Pending", 90)
    said = eventually(lambda: tenant.kubectl("logs", "jupyter"), 180)
    assert said == f"{[['1000', '/home/jovyan:', 'project'], 1000, [], '0o100600', False]}\n"
    made = [*tenant.pods("sandbox-kernel.gateway"), *tenant.claims()]
    assert [each["metadata"]["ownerReferences"][0]["uid"] for each in made] == [owner["metadata"]["uid"]] * 3
    assert cluster.NODE in str(tenant.pods()[0]["spec"]["affinity"]["nodeAffinity"])
    kube.call("DELETE", f"{tenant.path}/pods/jupyter")
    eventually(lambda: not tenant.pods("") and not tenant.claims(), 90)


def test_a_shared_claim_is_mounted_with_its_protected_files_and_only_if_it_is_the_same_folder(world, tenant):
    folder = shared_claim(tenant, "shared", (0, 0)) / "alice"
    shared_claim(tenant, "another", (1000, 100))
    (project := folder / "project").mkdir(parents=True)
    (project / "a/.git").mkdir(parents=True)
    (folder / "data").mkdir()
    for name in ("project/.envrc", "project/a/.git/config", "project/notes", "data/table", "private"):
        (folder / name).write_text("host")
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 1000, 100)
    data = f'mounts = [{{ source = "{folder}/data", target = "/data" }}]\n'
    claims = f'[kubernetes]\nshared_claims = [{{{{ name = "{{}}", path = "{folder}", sub_path = "alice" }}}}]'
    world.configure(data + claims.format("shared"))
    with Sandbox.create(workspace=project) as box:
        box.exec(
            "mv a b; for file in .envrc a/.git/config notes /data/table ../private ~/mark; do echo guest > $file; done"
        )
        written = {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}
        assert written == {".envrc": "host", "config": "host", "notes": "guest\n", "table": "host", "private": "host"}
        box.snapshot_save("shared")
        box.exec("rm ~/mark")
        box.snapshot_restore("shared")
        assert box.exec("cat ~/mark /data/table").stdout == "guest\nhost"
        (project / "saving").write_text("edited")
        os.chown(project / "saving", 1000, 100)
        (project / "saving").replace(project / ".envrc")
        assert box.exec("echo guest > .envrc; cat .envrc").stdout == "edited"
    world.configure(claims.format("absent"))
    assert "There is no claim absent" in refusal(workspace=project).message
    world.configure(claims.format("another"))
    assert refusal(workspace=project).reason == "workspace_moved"
    assert world.leftovers() == []


def test_a_bound_claim_is_touched_while_the_scheduler_holds_its_pod_for_an_unbound_one(world, tenant):
    """A scheduler cannot be made to miss a binding. Here it says the same of a second claim, and truly."""
    folder, bind = unbound_claim(tenant, "late", (1000, 100))
    world.configure(f'[kubernetes]\nshared_claims = [{{ name = "late", path = "{folder}" }}]')
    with ThreadPoolExecutor() as aside:
        starting = aside.submit(Sandbox.create, workspace=folder)
        try:
            eventually(lambda: any("sandbox-kernel.awaited-by" in json.dumps(claim) for claim in tenant.claims()), 45)
        finally:
            bind()
        with starting.result() as box:
            box.exec("echo guest > mark")
    assert (folder / "mark").read_text() == "guest\n"


def test_a_pod_that_runs_out_of_memory_or_processes_or_is_deleted_says_so(world, tenant):
    with Sandbox.create(memory="200M") as box:
        # Nothing else is then left for the limit to take.
        hog = "for n in $(seq 40); do head -c 10M /dev/zero > /tmp/$n; done; sleep 600"
        lost = refusal(box.exec, f"(while :; do {hog}; done) & sleep 600", timeout=120)
        assert "ran out of memory (`memory` in sandbox.toml is 200MiB)" in lost.message
    world.configure(processes=64)
    with Sandbox.create() as box:
        assert box.exec("for n in $(seq 10); do sleep 1 & done; wait").exit_code == 0
        lost = refusal(box.exec, "for n in $(seq 100); do sleep 600 & done; wait")
        assert "ran out of processes (`processes` in sandbox.toml is 64)" in lost.message
        box.exec("true")
        tenant.kube.call("DELETE", the_pod(tenant))
        assert "its pod was deleted" in refusal(box.exec, "sleep 600").message


def test_what_a_reset_discards_is_removed_from_the_claim(world, tenant):
    with Sandbox.create() as box:
        box.exec("mkdir -p ~/a/b; ln -s /claim ~/a/link; touch ~/a/b/old work; chmod 0 ~/a/b ~/a")
        folder = files_in(tenant).parent
        box.reset()
        assert (box.exec("ls ~; ls").stdout, len(list(folder.rglob("old")))) == ("work\n", 1)
        box.reset(wipe=True)
        assert (box.exec("ls ~; ls").stdout, list(folder.rglob("old")), list(folder.rglob("work"))) == ("", [], [])


def test_work_that_cannot_be_fetched_keeps_its_claim(world, tenant):
    box = Sandbox.create("cut-off", workspace=world.workspace)
    files = files_in(tenant)
    quota = {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}}
    tenant.kube.call("POST", f"{tenant.path}/resourcequotas", quota)
    try:
        eventually(lambda: tenant.kube.get(f"{tenant.path}/resourcequotas/none")["status"].get("used"), 60)
        tenant.kube.call("DELETE", the_pod(tenant))
        eventually(lambda: box.status().state == "stopped", 60)
        assert "quota" in refusal(box.exec, "true").hint
        said = world.cli("destroy", "cut-off")
    finally:
        tenant.kube.call("DELETE", f"{tenant.path}/resourcequotas/none")
    (claim,) = tenant.claims()
    world.cli("gateway", "stop")
    assert f"the folder {files.name} of the claim {claim['metadata']['name']}" in said.stdout + said.stderr
    assert (tenant.claims(), "sandbox-kernel.gateway" in claim["metadata"]["labels"]) == ([claim], False)
    tenant.kube.call("DELETE", f"{tenant.path}/persistentvolumeclaims/{claim['metadata']['name']}")


def test_a_credential_plugin_has_the_users_home_and_path(world, tenant):
    reply = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": tenant.token},
    }
    (world.home / ".kube/reply").write_text(json.dumps(reply))
    config = yaml.safe_load(world.kubeconfig.read_text())
    plugin = {"apiVersion": reply["apiVersion"], "command": "sh", "args": ["-c", "cat $HOME/.kube/reply"]}
    config["users"][0]["user"] = {"exec": plugin}
    (world.home / ".kube/plugin").write_text(json.dumps(config))
    world.configure('[kubernetes]\nkubeconfig = "~/.kube/plugin"')
    with Sandbox.create() as box:
        assert box.exec("echo ran").stdout == "ran\n"


def test_a_client_certificate_works_and_its_unpacked_key_does_not_outlast_the_gateway(world, tenant):
    tenant.kubectl("create", "rolebinding", "certified", "--role=sandbox-kernel", f"--user={cluster_node.CERTIFIED}")
    config, both = yaml.safe_load(world.kubeconfig.read_text()), (tenant.kube.folder / "client.pem").read_bytes()
    config["users"][0]["user"] = dict.fromkeys(
        ("client-certificate-data", "client-key-data"), base64.b64encode(both).decode()
    )
    (world.home / ".kube/certified").write_text(json.dumps(config))
    world.configure('[kubernetes]\nkubeconfig = "~/.kube/certified"')
    with Sandbox.create() as box:
        assert box.exec("echo ran").stdout == "ran\n"
        (key,) = (path for path in world.root.glob("*/*/g-*/kubernetes-keys/*") if path.read_bytes() == both)
    world.cli("gateway", "stop")
    eventually(lambda: not key.exists() and not tenant.pods(""))
