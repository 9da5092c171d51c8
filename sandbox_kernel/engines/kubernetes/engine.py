"""The engine's entry points. They import the rest only once a cluster is used, to keep other gateways small."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from ...policy.regions import KUBERNETES, Cluster, Region
from ..base import Box, BoxContext, BoxSpec, Capabilities, Engine, EngineUnavailable, Progress
from . import kubeconfig


class Kubernetes(Engine):
    name = KUBERNETES
    runs_images = True
    env_names = kubeconfig.ENV_NAMES
    _was_used = False

    def is_present(self, env: Mapping[str, str]) -> bool:
        with contextlib.suppress(EngineUnavailable):
            return bool(kubeconfig.find_cluster(Cluster(), env))
        return False

    def capabilities(self, region: Region, env: Mapping[str, str], folder: Path) -> Capabilities:
        """Describe the cluster without loading its credentials.

        They may name a program to run, and are not yet known to be the user's own.
        """
        from . import api

        api.require_client()
        access = kubeconfig.find_cluster(region.cluster, env)
        shared = () if region.sync else tuple(claim.path for claim in region.cluster.shared_claims)
        return Capabilities(False, str(access), kubeconfig.key_files(access), shared)

    async def start(self, spec: BoxSpec, context: BoxContext, progress: Progress) -> Box:
        from .box import launch

        self._was_used = True
        return await launch(spec, context, progress)

    def discard_volumes(self, context: BoxContext, names: Collection[str]) -> None:
        if _has_notes(context.folder):
            from . import pvc

            pvc.discard(context, names)

    def release_volumes(self, context: BoxContext, spared: Collection[str]) -> list[str]:
        if not _has_notes(context.folder):
            return []
        from . import pvc

        return pvc.release(context, spared)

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
