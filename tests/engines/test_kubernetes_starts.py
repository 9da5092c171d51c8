"""Whether a pod starts, as the engine's own callers see it. The starts run side by side, since each mostly waits."""

import asyncio
import json
import sys
from dataclasses import dataclass, field, replace

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.engines import BoxContext, BoxSpec, Limits, Volume, default_engines
from sandbox_kernel.engines.kubernetes.manifests import PORT
from sandbox_kernel.policy.host_resources import ALL_GPUS, Gpus
from sandbox_kernel.policy.schema import parse
from sandbox_kernel.policy.settings import resolve
from tests.support import cluster, cluster_node
from tests.support.cluster_users import Tenant
from tests.support.waiting import eventually

engines = default_engines()
pytestmark = pytest.mark.slow

GUEST = """
import json, os, socket, sys
def reaches(*address):
    try:
        return bool(socket.create_connection(address, 0.5))
    except OSError:
        return False
own = socket.create_server(("127.0.0.1", 0))
found = [reaches(*address) for address in [own.getsockname(), *json.loads(input())]]
print(json.dumps([found, os.path.exists("/var/run/secrets"), [name for name in os.environ if "KUBE" in name]]))
print("$(HOME) $$", flush=True)
sys.stdin.read()
"""
NO_ALLOWANCE = {"metadata": {"name": "closed"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}}
TO_DNS = {
    "metadata": {"name": "dns"},
    "spec": {
        "podSelector": {"matchLabels": {"sandbox-kernel.network": "none"}},
        "policyTypes": ["Egress"],
        "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}],
    },
}
INTERFACE = 'isolation = "interface"'


@dataclass
class Start:
    tenant: Tenant
    keys: str = ""
    changes: dict = field(default_factory=dict)
    error: SandboxError | None = None
    news: list = field(default_factory=list)
    said: list | None = None
    pod: dict | None = None
    log: str | None = None

    async def run(self, folder):
        tenant = self.tenant
        kubeconfig = tenant.kube.write_kubeconfig(folder / "config", tenant.token, tenant.namespace)
        text = f'[profiles.default]\nregion = "r"\n[regions.r]\nengine = "kubernetes"\n{self.keys}'
        region = resolve([parse("sandbox.toml", text.encode())], "default", {}).region
        site = BoxContext(
            "hub", "box", folder, {"KUBECONFIG": str(kubeconfig)}, region, folder.name.encode().hex()[:16]
        )
        limits, volumes = Limits(200 << 20, 1, 100), (Volume("home", "/sandbox"),)
        spec = replace(
            BoxSpec(tenant.image, None, ("python3", "-c", GUEST), (), (), (), limits, volumes), **self.changes
        )
        try:
            box = await engines.boot("kubernetes", spec, site, (b"", b""), self.news.append)
        except SandboxError as error:
            self.error = error
            return
        try:
            self.pod = tenant.kube.get(f"{tenant.path}/pods/{box.handle}")
            listener = tenant.pods("!sandbox-kernel.sandbox")[0]["status"]["podIP"]
            targets = [(listener, PORT), (cluster_node.ADDRESS, 443)]
            for target in targets:
                tenant.kube.inside(sys.executable, "-c", f"import socket; socket.create_connection({target}, 30)")
            box.writer.write(json.dumps(targets).encode() + b"\n")
            self.said = [json.loads(await box.reader.readline()), await box.reader.readline()]
            self.log = tenant.kubectl("logs", box.handle, "--container", "sandbox")
        finally:
            await box.stop()
            engines.release_volumes(site, ())

    def containers_started(self):
        events = self.tenant.kube.items(f"{self.tenant.path}/events?fieldSelector=reason=Started")
        return {event["involvedObject"]["fieldPath"].partition("{")[2][:-1] for event in events}


@pytest.fixture(scope="module")
def starts(kube, tmp_path_factory):
    def with_policy(tenant, policy):
        kube.call("POST", f"/apis/networking.k8s.io/v1/namespaces/{tenant.namespace}/networkpolicies", policy)
        return tenant

    kube.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "other"}, "handler": "runc"})
    kube.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "absent"}, "handler": "absent"})
    one_gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})  # as a device plugin would tell it
    kube.run("kubectl", "patch", "node", cluster.NODE, "--subresource=status", "--patch", one_gpu)
    usual, unbound = Tenant(kube), Tenant(kube)
    unbound.kubectl("delete", "rolebinding", "sandbox-kernel")
    soon = 'pending_timeout = "3s"\n'
    wanted = {
        "enforced": Start(
            Tenant(kube), f'node_selector = {{ "kubernetes.io/hostname" = "{cluster.NODE}" }}', {"runtime": "other"}
        ),
        "ignored": Start(Tenant(kube, enforcing=False)),
        "interface": Start(Tenant(kube, "privileged", enforcing=False), INTERFACE, {"gpus": Gpus(1)}),
        "interface, restricted": Start(usual, INTERFACE),
        "no control": Start(with_policy(Tenant(kube, files=["role.yaml"]), NO_ALLOWANCE)),
        "opening": Start(with_policy(Tenant(kube), TO_DNS)),
        "no node": Start(usual, soon + 'node_selector = { gpu = "yes" }'),
        "no gpu": Start(usual, soon, {"gpus": Gpus(2)}),
        "which gpus": Start(usual, "", {"gpus": Gpus(ALL_GPUS)}),
        "no storage": Start(usual, soon + 'storage_class = "none"'),
        "no image": Start(usual, "", {"image": "127.0.0.1:1/absent:1"}),
        "no python": Start(usual, "", {"image": cluster_node.PAUSE}),
        "no runtime": Start(usual, "", {"runtime": "unknown"}),
        "no handler": Start(usual, soon, {"runtime": "absent"}),
        "no role": Start(unbound),
    }

    async def run_all():
        await asyncio.gather(*(start.run(tmp_path_factory.mktemp(f"{n}-")) for n, start in enumerate(wanted.values())))

    asyncio.run(run_all())
    engines.finish()
    yield wanted
    for name in ("other", "absent"):
        kube.call("DELETE", f"/apis/node.k8s.io/v1/runtimeclasses/{name}")


@pytest.mark.parametrize("name", ["enforced", "interface"])
def test_a_pod_that_is_cut_off_runs_its_command_and_reaches_only_itself(starts, name):
    start = starts[name]
    assert start.error is None
    assert start.said == [[[True, False, False], False, []], b"$(HOME) $$\n"]
    assert "sandbox" in start.containers_started()
    assert start.log == ""


def test_the_pod_has_its_limits_its_node_and_its_runtime(starts):
    spec = starts["enforced"].pod["spec"]
    assert spec["containers"][0]["resources"] == {
        "limits": {"cpu": "1", "memory": str(200 << 20)},
        "requests": {"cpu": "50m", "memory": str(200 << 20)},
    }
    assert (spec["runtimeClassName"], spec["nodeSelector"]) == ("other", {"kubernetes.io/hostname": cluster.NODE})
    assert [volume["emptyDir"]["sizeLimit"] for volume in spec["volumes"] if volume["name"] == "shm"] == ["209715200"]


def test_only_a_pod_that_asks_for_a_gpu_can_have_one(starts):
    without, given = (starts[name].pod["spec"]["containers"][0] for name in ("enforced", "interface"))
    assert (given["resources"]["limits"]["nvidia.com/gpu"], given.get("env")) == ("1", None)
    assert without["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ignored", "does not keep a sandbox off the network"),
        ("no control", "cannot be proved"),
        ("opening", "The NetworkPolicy dns"),
    ],
)
def test_without_the_proof_the_guests_container_never_starts(starts, name, words):
    start = starts[name]
    assert (start.error.reason, words in start.error.message) == ("engine_unavailable", True), start.error
    assert start.containers_started() == {"prepare"}


@pytest.mark.parametrize(
    ("name", "reason", "cause", "fix"),
    [
        ("interface, restricted", "engine_unavailable", "NET_ADMIN", "`privileged`"),
        ("no node", "start_failed", "no node can take its pod", "`region`"),
        ("no gpu", "start_failed", "nvidia.com/gpu", "`region`"),
        ("which gpus", "no_gpu", "must say how many", "gpus = 1"),
        ("no storage", "start_failed", "PersistentVolumeClaims", "[kubernetes]"),
        ("no image", "image_missing", "cannot pull the image 127.0.0.1:1/absent:1", "`pull_secrets`"),
        ("no python", "start_failed", "python3", "Python 3.9"),
        ("no runtime", "engine_unavailable", '"unknown" not found', "kubectl get runtimeclass"),
        ("no handler", "start_failed", 'no runtime for "absent"', "`runtime`"),
        ("no role", "engine_unavailable", "cannot get", "role.yaml"),
    ],
)
def test_a_pod_that_cannot_start_is_explained(starts, name, reason, cause, fix):
    error = starts[name].error
    assert (error.reason, cause in error.message, fix in error.hint) == (reason, True, True), error


def test_a_wait_is_reported_while_it_lasts(starts):
    assert "The sandbox waits, because no node can take its pod" in starts["no node"].news[0]


def test_no_start_leaves_anything(starts):
    for tenant in {start.tenant for start in starts.values()}:
        eventually(lambda tenant=tenant: not tenant.pods("") and not tenant.claims())
