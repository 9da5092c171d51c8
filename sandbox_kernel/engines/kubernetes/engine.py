"""What the gateway calls. The rest is imported only once a cluster is used, so other engines' users pay nothing."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ...policy.regions import KUBERNETES, Region
from ..base import Box, BoxContext, BoxSpec, Capabilities, Engine, Progress
from . import kubeconfig


class Kubernetes(Engine):
    name = KUBERNETES
    runs_images = True
    is_automatic = False
    may_make_images = False
    env_names = kubeconfig.VARIABLES
    _was_used = False

    def is_present(self, variables: Mapping[str, str]) -> bool:
        return kubeconfig.is_present(variables)

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        """It must not load the credentials: they may name a program, and are not yet known to be the user's own."""
        from . import api

        api.require_client()
        found = kubeconfig.find_cluster(region.cluster, variables)
        shared = () if region.sync else tuple(claim.path for claim in region.cluster.shared_claims)
        return Capabilities(False, str(found), kubeconfig.key_files(found), shared)

    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        from .launch import launch

        self._was_used = True
        return await launch(spec, site, progress)

    def discard_volumes(self, site: BoxContext, volumes: Collection[str]) -> None:
        if _has_notes(site.folder):
            from . import pvc

            pvc.discard(site, volumes)

    def release_volumes(self, site: BoxContext, spared: Collection[str]) -> list[str]:
        if not _has_notes(site.folder):
            return []
        from . import pvc

        return pvc.release(site, spared)

    def finish(self) -> None:
        if self._was_used:
            from . import api, isolation_check

            isolation_check.delete_canaries()
            api.forget_keys()

    def sweep_boxes(self, gateway: str, folder: Path) -> None:
        if _has_notes(folder):
            from . import pod

            pod.sweep_pods(folder)

    def sweep(self, gateway: str, folder: Path) -> None:
        if _has_notes(folder):
            from . import pvc

            self.sweep_boxes(gateway, folder)
            pvc.sweep(folder)


def _has_notes(folder: Path) -> bool:
    return any(folder.glob("kubernetes-*"))
