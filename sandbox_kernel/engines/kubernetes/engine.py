"""What the gateway calls. The rest is imported only once a cluster is used, so other engines' users pay nothing."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ...policy.clusters import KUBERNETES
from ...policy.regions import Region
from ..base import Box, BoxSpec, Capabilities, Engine, Progress, Site
from . import access


class Kubernetes(Engine):
    name = KUBERNETES
    runs_images = True
    is_automatic = False
    may_make_images = False
    variables = access.VARIABLES
    _was_used = False

    def is_present(self, variables: Mapping[str, str]) -> bool:
        return access.is_present(variables)

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        """It must not load the credentials: they may name a program, and are not yet known to be the user's own."""
        from . import api

        api.require_client()
        found = access.find(region.cluster, variables)
        shared = () if region.sync else tuple(claim.path for claim in region.cluster.shared_claims)
        return Capabilities(False, str(found), access.key_files(found), shared)

    async def start(self, spec: BoxSpec, site: Site, progress: Progress) -> Box:
        from .launch import launch

        self._was_used = True
        return await launch(spec, site, progress)

    def discard(self, site: Site, volumes: Collection[str]) -> None:
        if _has_notes(site.folder):
            from . import claims

            claims.discard(site, volumes)

    def release(self, site: Site, spared: Collection[str]) -> list[str]:
        if not _has_notes(site.folder):
            return []
        from . import claims

        return claims.release(site, spared)

    def finish(self) -> None:
        if self._was_used:
            from . import api, listener

            listener.delete_all()
            api.forget_keys()

    def sweep_boxes(self, gateway: str, folder: Path) -> None:
        if _has_notes(folder):
            from . import pod

            pod.sweep(folder)

    def sweep(self, gateway: str, folder: Path) -> None:
        if _has_notes(folder):
            from . import claims

            self.sweep_boxes(gateway, folder)
            claims.sweep(folder)


def _has_notes(folder: Path) -> bool:
    return any(folder.glob("kubernetes-*"))
