"""The manual's steps for Helm on a real cluster, and a user's pod that calls the gateway there."""

import asyncio
import contextlib
import json
import os
import shlex
import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest
import yaml

from sandbox_kernel.egress import trust
from sandbox_kernel.wire.aio import SocketDuplex, splice
from tests.support import cluster, cluster_addons, cluster_node, daemons, nested
from tests.support.build_network import build_network, in_network_of
from tests.support.hub import Hub
from tests.support.internet import FETCH, Internet
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEY = "canary-of-the-course"
PODS = "/api/v1/namespaces/sandboxes/pods"
VALUES = yaml.safe_load((cluster.ROOT / "deploy/zero-to-jupyterhub/values.yaml").read_text())
CELL = FETCH + "print(fetch('https://api.example.test/', {'X-Api-Key': os.environ['COURSE_KEY']})); open('made', 'w')"
USER = f"""
import os, time
from jupyter_client.manager import start_new_kernel
from sandbox_kernel import Sandbox, SandboxError
os.makedirs("/tmp/home/work")
manager, client = start_new_kernel(kernel_name="sandboxed-python", cwd="/tmp/home/work", startup_timeout=200)
def run(code):
    said = []
    client.execute_interactive(code, output_hook=lambda message: said.append(message["content"].get("text", "")))
    print(["".join(said), os.listdir("/tmp/home/work")], flush=True)
run({CELL!r})
while not os.path.exists("/tmp/go-on"):
    time.sleep(0.2)
manager.restart_kernel()
client.wait_for_ready(200)
run("import os; print(os.listdir())")
box = Sandbox.connect(manager.kernel_id)
try:
    box.exec("for n in $(seq 200); do sleep 600 & done; wait", timeout=120)
except SandboxError as error:
    while not (events := box.events(kind="limit-exceeded")):
        time.sleep(0.2)
    print([error.message, events[0].details["limit"], events[0].details["value"]], flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def from_the_node(kube, port):
    """Yields an address in the cluster that leads to this port of ours."""

    async def join(*outer):
        one, other = SocketDuplex(*outer), SocketDuplex(*await asyncio.open_connection("127.0.0.1", port))
        with contextlib.closing(one), contextlib.closing(other):
            await splice(one, other)

    async def serve():
        async with await asyncio.start_server(join, sock=listener):
            await asyncio.to_thread(done.wait)

    listener, done = in_network_of(kube.pid, lambda: socket.create_server((cluster_node.ADDRESS, 0))), threading.Event()
    address = "{}:{}".format(*listener.getsockname())
    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    try:
        yield address
    finally:
        done.set()
        thread.join()


def gateway_image(kube, dockerd, folder):
    name = "localhost/sandbox-gateway:1"
    _, *command = shlex.split(snippet("admin/deploy.md", "image", {"sandbox-gateway:1": name}))
    # The base is told of this machine's package index, and of the authority that vouches for it.
    (base := folder / "base").mkdir()
    (base / "ca.pem").write_text(trust.bundle([*trust.system_files(), os.environ.get("PIP_CERT", "")]))
    index = f"PIP_INDEX_URL={url}" if (url := os.environ.get("PIP_INDEX_URL")) else ""
    lines = f"FROM {dockerd.kernel_image()}", "COPY ca.pem /", f"ENV PIP_CERT=/ca.pem {index}"
    (base / "Dockerfile").write_text("\n".join(lines))
    nested.docker(dockerd, "build", "--tag=gateway-base", base)
    with build_network(dockerd) as options:
        nested.docker(dockerd, *command, "--build-arg=BASE=gateway-base", "--force-rm", *options)
    config = dockerd.api.inspect_image(name)["Config"]
    container = dockerd.api.create_container(name)
    nested.docker(dockerd, "export", "--output", folder / "gateway.tar", container["Id"])
    dockerd.api.remove_container(container)
    return kube.load_image(name, [folder / "gateway.tar"], config["Env"], config["Cmd"])


def hub_config():
    """As that chart reads its values."""
    services = [
        {"name": name, "api_token": "made by the chart", **own} for name, own in VALUES["hub"]["services"].items()
    ]
    roles = [{"name": name, **own} for name, own in VALUES["hub"]["loadRoles"].items()]
    return f"c.JupyterHub.services.extend({services!r})\nc.JupyterHub.load_roles.extend({roles!r})\n"


def users_pod(kube, image, token, certificate, gateway):
    """With the files that those values give. The cluster has no DNS, so the gateway's name is in its hosts file."""
    files = {
        os.path.basename(own["mountPath"]): own.get("stringData") for own in VALUES["singleuser"]["extraFiles"].values()
    }
    path = f"/api/v1/namespaces/{kube.namespace('jupyterhub', 'baseline')}"
    data = {name: text or certificate for name, text in files.items()}
    kube.call("POST", f"{path}/configmaps", {"metadata": {"name": "files"}, "data": data})
    env = {"HOME": "/tmp/home", "JUPYTERHUB_API_TOKEN": token, "JUPYTERHUB_USER": "ada"}
    container = {"name": "user", "image": image, "command": ["python3", "-c", USER]}
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["volumeMounts"] = [{"name": "files", "mountPath": "/etc/jupyter"}]
    spec = {
        "containers": [container],
        "volumes": [{"name": "files", "configMap": {"name": "files"}}],
        "hostAliases": [{"ip": gateway, "hostnames": ["sandbox-gateway.sandboxes.svc"]}],
        "securityContext": {"runAsUser": 1000, "runAsGroup": 100},
        "automountServiceAccountToken": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    kube.call("POST", f"{path}/pods", {"metadata": {"name": "ada"}, "spec": spec})
    eventually(lambda: kube.get(f"{path}/pods/ada")["status"]["phase"] != "Pending", 90)
    return eventually(lambda: said_by_the_user(kube), 240)


def said_by_the_user(kube):
    return kube.run("kubectl", "--namespace=jupyterhub", "logs", "ada")


def may(kube, verb, resource, namespace):
    asked = {"verb": verb, "resource": resource, "namespace": namespace}
    review = {"spec": {"user": "system:serviceaccount:sandboxes:sandbox-kernel", "resourceAttributes": asked}}
    return kube.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]


@pytest.mark.timeout(900)
def test_a_user_in_a_pod_gets_a_pod_and_the_key_through_the_charts_gateway(kube, dockerd, tmp_path):
    def shell(script):
        env = {"PATH": f"{cluster.TOOLS}/bin:/usr/bin:/bin", "HOME": str(tmp_path), "KUBECONFIG": str(kube.kubeconfig)}
        done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    daemons.need("openssl")
    image = gateway_image(kube, dockerd, tmp_path)
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(Hub(hub_config()))
        api = stack.enter_context(Internet(SimpleNamespace(home=tmp_path))).api("api.example.test:443")
        hub_at, api_at = (stack.enter_context(from_the_node(kube, port)) for port in (hub.hub_port, api.port))
        (tmp_path / "course-key").write_text(KEY)
        (tmp_path / "deploy").symlink_to(cluster.ROOT / "deploy")
        shell(snippet("admin/deploy.md", "namespace", {"course-key": "course-key --from-file ca.pem"}))
        shell(f"kubectl label namespace sandboxes {cluster_addons.ENFORCING}=true")
        ours = {"sandbox-gateway:1": image, "sandbox-guest:1": kube.kernel_image(), "example.org": "example.test"}
        values = yaml.safe_load(snippet("admin/deploy.md", "values", ours))
        values["hub"]["api"] = f"http://{hub_at}/hub/api"
        values["settings"] = values["settings"].replace("memory =", "processes = 128\nmemory =")
        values["settings"] += '[network]\nca_file = "/etc/sandbox-kernel/keys/ca.pem"\n'
        values["settings"] += f'routes = {{ "api.example.test:443" = "{api_at}" }}\n'
        (tmp_path / "sandbox.yaml").write_text(yaml.safe_dump(values))
        shell(snippet("admin/deploy.md", "install"))

        (gateway,) = kube.items(PODS)
        token = hub.add_user("ada", ["students"]).new_token(VALUES["hub"]["loadRoles"]["server"]["scopes"][2:])
        said = users_pod(kube, image, token, (tmp_path / "cert.pem").read_text(), gateway["status"]["podIP"])
        assert (said, api.header("x-api-key")) == (repr(["hello\n", ["made"]]) + "\n", [KEY])
        (box,) = kube.items(sandboxes := f"{PODS}?labelSelector=sandbox-kernel.sandbox")
        assert box["spec"]["containers"][0]["resources"]["limits"]["memory"] in (
            "1Gi",
            str(1 << 30),
        ) and KEY not in json.dumps(box)
        # As the cluster does when the gateway's pod is replaced, which here would change its address.
        kube.run("kubectl", "--namespace=sandboxes", "delete", "pods,pvc", "--selector=sandbox-kernel.sandbox")
        kube.run("kubectl", "--namespace=jupyterhub", "exec", "ada", "--", "touch", "/tmp/go-on")
        after, limited = eventually(lambda: (lines := said_by_the_user(kube).splitlines())[2:] and lines[1:], 240)
        assert all(words in after for words in ("its pod was deleted", "no longer had this sandbox", "\\n['made']"))
        assert "ran out of processes" in limited and limited.endswith("'processes', 128]")
        kube.call("DELETE", "/api/v1/namespaces/jupyterhub/pods/ada")
        eventually(lambda: not kube.items(sandboxes), 120)

    wanted = VALUES["hub"]["networkPolicy"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert wanted.items() <= gateway["metadata"]["labels"].items()
    rights = [("create", "pods", "sandboxes"), ("get", "secrets", "sandboxes"), ("create", "pods", "jupyterhub")]
    assert [may(kube, *each) for each in rights] == [True, False, False]
    assert kube.items("/api/v1/namespaces/sandboxes/persistentvolumeclaims?labelSelector=sandbox-kernel.sandbox")
    shell("helm uninstall --namespace sandboxes sandbox")
    eventually(lambda: not kube.items(PODS), 120)
    claims = "/api/v1/namespaces/sandboxes/persistentvolumeclaims"
    eventually(lambda: [each["metadata"]["name"] for each in kube.items(claims)] == ["sandbox-gateway"], 120)
