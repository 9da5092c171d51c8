"""A user of the test cluster, with a namespace set up from deploy/kubernetes and only its Role's permissions."""

import contextlib
import secrets

from . import warm_boxes
from .cluster import ROOT
from .waiting import eventually
from .world import World

DEPLOY = ROOT / "deploy/kubernetes"


class Tenant:
    def __init__(self, kube, level="restricted", enforcing=True, files=("role.yaml", "network-policy.yaml")):
        self.kube, self.image = kube, kube.kernel_image()
        self.namespace = kube.namespace(f"user-{secrets.token_hex(4)}", level, enforcing)
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self.kubectl("apply", "--validate=false", *(f"--filename={DEPLOY / name}" for name in files))
        self.token = kube.token_of(self.namespace, "sandbox-kernel")

    def kubectl(self, *arguments, **options):
        """Run kubectl in this namespace as the administrator."""
        return self.kube.run("kubectl", "--namespace", self.namespace, *arguments, **options)

    def world(self, **profile):
        return _World(self, **{"engine": "kubernetes", "image": self.image, **profile})

    def pods(self, selector="sandbox-kernel.sandbox"):
        return self._list(f"pods?labelSelector={selector}")

    def claims(self):
        return self._list("persistentvolumeclaims?labelSelector=sandbox-kernel.sandbox")

    def _list(self, query):
        """Return the matching objects, except those that are being deleted and those of warm boxes."""
        found = warm_boxes.excluded_from(
            lambda: self.kube.items(f"{self.path}/{query}"), lambda item: item["metadata"]["name"]
        )
        return [item for item in found if not item["metadata"].get("deletionTimestamp")]

    def folder_of(self, claim):
        return self.kube.folder / "volumes" / claim["metadata"]["uid"]


class _World(World):
    def __init__(self, tenant, **profile):
        super().__init__(**profile)
        self.tenant = tenant
        self.kubeconfig = tenant.kube.write_kubeconfig(self.home / ".kube/config", tenant.token, tenant.namespace)

    def leftovers(self):
        with contextlib.suppress(AssertionError):  # a note goes a moment after what it names
            eventually(lambda: self.tenant.claims() or not self._find("sandbox-kernel-*/*/g-*/kubernetes-claim-*"), 1)
        names = [each["metadata"]["name"] for each in (*self.tenant.pods(), *self.tenant.claims())]
        return super().leftovers() + names
