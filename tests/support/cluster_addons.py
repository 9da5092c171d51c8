"""Minimal add-ons for the test cluster: a volume provisioner, and a firewall that enforces NetworkPolicy.

The firewall acts only in namespaces with the label ENFORCING. It cuts a pod off, with real iptables rules, in each
direction for which policies select it and none has a rule. Any rule at all counts as allowing everything.
"""

import contextlib
import json
import shutil
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ENFORCING = "tests.invalid/enforcing"


class Api:
    """A client of the cluster's API server, with the administrator's token."""

    def __init__(self, folder, url):
        self.folder, self.url, self.token = folder, url, (folder / "token").read_text()
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=folder / "ca.pem"))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)

    def call(self, method, path, body=None):
        """Send a request, and return its JSON reply, or None for a 404."""
        try:
            with self._open(method, path, body, 60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            raise OSError(f"{method} {path}: {error.read().decode()}") from None

    def get(self, path):
        return self.call("GET", path)

    def items(self, path):
        return self.get(path)["items"]

    def changes(self, path):
        """Yield each watch event, starting from the server's cache. With etcd 3.4, a later start can time out."""
        while True:
            with self._open("GET", f"{path}?watch=true&resourceVersion=0", None, None) as response:
                for event in map(json.loads, response):
                    if event["type"] != "ERROR":  # as while the server is starting. The watch then ends
                        yield event["type"], event["object"]
            time.sleep(0.1)

    def is_up(self):
        with contextlib.suppress(OSError), self._open("GET", "/readyz", None, 5):
            return True
        return False

    def _open(self, method, path, body, timeout):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        return self._opener.open(urllib.request.Request(self.url + path, data, headers, method=method), timeout=timeout)


def install(api, node):
    """Create the add-ons' objects, and return the functions that must then run in threads."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    local = {"metadata": {"name": "local", "annotations": default}, "provisioner": "tests.invalid/local"}
    api.call("POST", "/apis/storage.k8s.io/v1/storageclasses", local)
    api.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "gvisor"}, "handler": "runsc"})
    return lambda: _provision(api, node), lambda: _enforce(api)


def volume(name, path, node, claim):
    """Return a PersistentVolume for a folder of the node, reserved for one claim."""
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    return {
        "metadata": {"name": name},
        "spec": {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": claim["spec"]["storageClassName"],
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        },
    }


def _provision(api, node):
    for change, claim in api.changes("/api/v1/persistentvolumeclaims"):
        path = api.folder / "volumes" / (name := claim["metadata"]["uid"])
        if change == "DELETED":
            api.call("DELETE", f"/api/v1/persistentvolumes/{name}")
            shutil.rmtree(path, ignore_errors=True)
        elif claim["spec"].get("storageClassName") == "local" and not path.exists():
            path.mkdir(parents=True)
            api.call("POST", "/api/v1/persistentvolumes", volume(name, path, node, claim))


def _enforce(api):
    seen, rules = {}, {}
    for change, pod in api.changes("/api/v1/pods"):
        about = pod["metadata"]
        state = None if change == "DELETED" else (about.get("labels", {}), _interface(about["uid"]))
        if state != seen.get(about["uid"]):
            seen[about["uid"]] = state
            wanted = _rules(api, about["namespace"], *state) if state and state[1] else []
            for flag, group in (("-A", wanted), ("-D", rules.pop(about["uid"], []))):
                for rule in group:
                    subprocess.run(["iptables", "--wait", flag, *rule, "-j", "DROP"], check=True)
            rules[about["uid"]] = wanted


def _rules(api, namespace, labels, interface):
    if ENFORCING not in api.get(f"/api/v1/namespaces/{namespace}")["metadata"]["labels"]:
        return []
    policies = [
        each["spec"] for each in api.items(f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")
    ]
    policies = [each for each in policies if each["podSelector"].get("matchLabels", {}).items() <= labels.items()]
    ways = {"Egress": [["FORWARD", "-i"], ["INPUT", "-i"]], "Ingress": [["FORWARD", "-o"]]}
    found = []
    for way, starts in ways.items():
        binding = [each for each in policies if way in each["policyTypes"]]
        if binding and not any(each.get(way.lower()) for each in binding):
            found += [[*start, interface, "-m", "conntrack", "--ctstate", "NEW"] for start in starts]
    return found


def _interface(uid):
    """Return the name of the node's end of a pod's network interface, from the network plugin's saved result."""
    for path in Path("/var/lib/cni/results").glob("pods-*"):
        for _ in range(20):  # it may be half written
            with contextlib.suppress(ValueError, FileNotFoundError):
                kept = json.loads(path.read_text())
                if ["K8S_POD_UID", uid] in kept["cniArgs"]:
                    return next(each["name"] for each in kept["result"]["interfaces"] if not each.get("sandbox"))
                break
            time.sleep(0.005)
    return None
