"""A cluster's settings, its credentials and what it says, with no cluster."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.engines import BoxContext, BoxSpec, Limits, Mask, Mount, Volume, default_engines
from sandbox_kernel.engines.kubernetes import isolation_check, manifests
from sandbox_kernel.engines.kubernetes.api import ClusterApi
from sandbox_kernel.engines.kubernetes.kubeconfig import find_cluster
from sandbox_kernel.engines.kubernetes.pod import removal_reason
from sandbox_kernel.engines.kubernetes.pod_scripts import setup_server
from sandbox_kernel.policy.regions import Cluster, Region, SharedClaim, Toleration
from sandbox_kernel.policy.schema import parse
from sandbox_kernel.policy.settings import resolve


def settings(*texts, **overrides):
    return resolve([parse("sandbox.toml", text.encode()) for text in texts], "default", overrides)


def kubeconfig(path, name, server="https://a.test", user=None, current=True, **cluster):
    document = {
        "clusters": [{"name": name, "cluster": {"server": server, **cluster}}],
        "users": [{"name": name, "user": user or {"token": "CANARY"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": f"of-{name}"}}],
        "current-context": name if current else "",
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))
    return str(path)


def test_a_region_has_the_sections_keys_under_its_own():
    texts = (
        '[kubernetes]\nnamespace = "class"\nstorage = "1GiB"',
        '[regions.gpu]\nstorage = "2GiB"\nnode_selector = { "a.test/gpu" = "yes" }\ntolerations = ["gpu:NoSchedule"]',
    )
    assert settings(*texts).region == Region()
    plain = Cluster(namespace="class", storage=1 << 30)
    assert settings(*texts, engine="kubernetes").region == Region("kubernetes", cluster=plain)
    found = settings(*texts, region="gpu")
    assert found.profile.engine == "kubernetes"
    assert found.region.cluster == Cluster(
        namespace="class",
        storage=2 << 30,
        node_selector=(("a.test/gpu", "yes"),),
        tolerations=(Toleration("gpu", None, "NoSchedule"),),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[kubernetes]\nnamespce = "a"', "Did you mean 'namespace'"),
        ('[kubernetes]\nnamespace = "../other"', "is not a namespace"),
        ('[kubernetes]\nkubeconfig = "config"', "must begin with /"),
        ('[kubernetes]\nisolation = "none"', "not one of the choices"),
        ('[kubernetes]\nhelper_image = "host"', "name an image"),
        ('[kubernetes]\nnode_selector = { a.b = "c" }', "in quotes"),
        ('[kubernetes]\ntolerations = ["a:Never"]', "is not a taint"),
        ('[kubernetes]\nshared_claims = [{ name = "a" }]', "a name and a full path"),
        ('[kubernetes]\nshared_claims = [{ name = "a", path = "/a", sub_path = "../b" }]', "inside the claim"),
        ('[regions.r]\nengine = "docker"\nnamespace = "a"', "`namespace` is only for"),
        ('[regions.r]\nengine = "kubernetes"\nhost = "unix:///a"', "`host` is a Docker daemon's"),
    ],
)
def test_a_bad_key_is_refused(text, words):
    with pytest.raises(SandboxError) as raised:
        settings(text)
    assert (raised.value.reason, words in raised.value.message + raised.value.hint) == ("bad_settings", True)


def test_the_cluster_is_found_as_kubectl_finds_it(tmp_path):
    usual = kubeconfig(tmp_path / ".kube/config", "usual")
    files = [kubeconfig(tmp_path / name, name, f"https://{name}.test", current=name != "a") for name in "abc"]
    at_home = {"HOME": str(tmp_path)}
    named = at_home | {"KUBECONFIG": ":".join(files)}
    assert find_cluster(Cluster(), at_home).files == usual
    assert str(find_cluster(Cluster(), named)) == "the namespace of-b at https://b.test"
    assert str(find_cluster(Cluster(context="c", namespace="n"), named)) == "the namespace n at https://c.test"
    assert find_cluster(Cluster(kubeconfig="~/c"), named).context == "c"
    (tmp_path / "broken").write_text("token: CANARY: [")
    for cluster, variables, words in (
        (Cluster(), {"HOME": str(tmp_path / "none")}, "No Kubernetes cluster is set up"),
        (Cluster(), at_home | {"KUBECONFIG": "/absent"}, "there is no such file"),
        (Cluster(), at_home | {"KUBECONFIG": "config"}, "not a full path"),
        (Cluster(context="d"), named, "has no context 'd'"),
        (Cluster(kubeconfig="~/a"), named, "has no current context"),
        (Cluster(kubeconfig="~/broken"), named, r"it is not valid YAML\.\nCorrect"),
    ):
        with pytest.raises(SandboxError, match=words):
            find_cluster(cluster, variables)


def test_all_that_a_kubeconfig_names_is_a_key_file(tmp_path):
    user = {"client-key": "../key", "tokenFile": "/token", "exec": {"command": "./login"}}
    path = kubeconfig(tmp_path / ".kube/config", "a", user=user, **{"certificate-authority": "/ca"})
    found = default_engines().capabilities("kubernetes", Region(), {"KUBECONFIG": path}, tmp_path)
    assert {*map(os.path.normpath, found.key_files)} == {
        path,
        f"{tmp_path}/key",
        "/token",
        f"{tmp_path}/.kube/login",
        "/ca",
    }


def test_a_server_must_be_verified(tmp_path):
    def headers(server, **more):
        found = find_cluster(Cluster(kubeconfig(tmp_path / "config", "a", server, **more)), {})
        return ClusterApi(found, tmp_path).credentials().headers

    assert headers("https://a.test") == headers("http://127.0.0.1:8001") == {"Authorization": "Bearer CANARY"}
    for server, more in (("http://b.test", {}), ("https://c.test", {"insecure-skip-tls-verify": True})):
        with pytest.raises(SandboxError, match="does not verify"):
            headers(server, **more)


def test_the_client_is_an_extra_that_is_imported_only_when_used(tmp_path, monkeypatch):
    script = "import sys, sandbox_kernel.gateway.daemon; print({'kubernetes', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SandboxError) as raised:
        default_engines().capabilities("kubernetes", Region(), {}, tmp_path)
    assert (raised.value.reason, "sandbox-kernel[kubernetes]" in raised.value.hint) == ("missing_extra", True)


@pytest.mark.parametrize(
    ("selector", "opens"),
    [
        ({}, True),
        ({"matchLabels": {"net": "none"}}, True),
        ({"matchLabels": {"net": "proving"}}, False),
        ({"matchExpressions": [{"key": "net", "operator": "NotIn", "values": ["none"]}]}, False),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["hub"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "Exists"}]}, False),
        ({"matchExpressions": [{"key": "net", "operator": "In", "values": ["none"]}]}, True),
    ],
)
def test_a_policy_that_selects_the_pod_and_allows_anything_is_an_opening(selector, opens):
    closed = {"podSelector": selector, "policyTypes": ["Egress"]}
    policies = [
        {"metadata": {"name": "a"}, "spec": closed},
        {"metadata": {"name": "b"}, "spec": {**closed, "egress": [{}]}},
    ]
    assert isolation_check.policies_allowing_traffic(policies, {"net": "none"}) == ["b"] * opens


def test_a_nodes_eviction_is_put_into_words_that_stay_text():
    pod = {"metadata": {}, "status": {"phase": "Running"}}
    assert removal_reason(pod) is None
    pod["status"] = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on\n\x1b[1mmemory. "}
    assert removal_reason(pod) == r"the cluster evicted its pod (The node was low on \x1b[1mmemory)"


def test_only_what_lies_in_a_shared_claim_is_mounted(tmp_path):
    def mounts(**keys):
        region = Region(cluster=Cluster(shared_claims=(SharedClaim("home", "/home/a", "users/a"),)))
        spec = {"mounts": (), "masks": (), "volumes": ()} | keys
        spec = BoxSpec("image", None, (), symlinks=(), limits=Limits(1, 1, 1), **spec)
        pod = manifests.box_pod(
            spec, manifests.PodContext(BoxContext("g", "b", tmp_path, {}, region, "s"), "image", None)
        )["spec"]
        return [tuple(mount.values()) for mount in pod["containers"][0]["volumeMounts"][3:]]

    assert mounts(
        mounts=(Mount("/home/a/w", "/w", True),), masks=(Mask("/w/.netrc", False), Mask("/w/keys", True))
    ) == [
        ("shared-0", "/w", False, "users/a/w"),
        ("etc", "/w/.netrc", True, ".empty"),
        ("empty", "/w/keys", True, ""),
    ]
    for keys in ({"mounts": (Mount("/home/ab", "/w"),)}, {"volumes": (Volume("../other", "/w"),)}):
        with pytest.raises(SandboxError, match="cannot"):
            mounts(**keys)


def test_making_and_removing_a_claims_folders_follows_no_link(tmp_path):
    claim, outside = tmp_path / "claim", tmp_path / "outside"
    for folder in (claim / "old/deep/er", claim / "kept", outside / "inner"):
        folder.mkdir(parents=True)
    for link in ("old/deep/link", "kept/link"):
        (claim / link).symlink_to(outside)
    setup_server.prepare_folders(str(claim), ["old", "absent"], ["kept/link/made", "new/a"])
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == [
        "claim/kept",
        "claim/new",
        "outside/inner",
    ]
    assert (claim / "new/a").is_dir()
