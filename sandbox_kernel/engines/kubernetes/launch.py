"""Starting a box: its claim, its pod, the proof that it has no network, and only then the guest's container."""

import asyncio
import contextlib
from dataclasses import replace

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ..base import Box, BoxContext, BoxSpec, EngineUnavailable, Progress
from . import isolation_check, kubeconfig, manifests, pvc
from .api import CLAIMS, ClusterApi, Json
from .box import PodBox
from .manifests import MAIN, NETWORK, PREPARE, PodContext
from .pod import Pod
from .pod_scripts import STDIO_BRIDGE


async def launch(spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
    if spec.image is None:
        raise EngineUnavailable(
            'A pod cannot mount this machine\'s files, which image = "host" is made of.',
            "Set `image`, in the region or the profile, to one with Python 3.9 and ipykernel, "
            "such as Jupyter's base-notebook.",
        )
    if spec.builder:
        raise EngineUnavailable("A pod is never root, so it cannot build an image.", "Have one built elsewhere.")
    api, setting = await asyncio.to_thread(_survey, spec, site, site.region.cluster.helper_image or spec.image)
    undo = contextlib.AsyncExitStack()
    try:
        return await _Launch(api, setting, spec, progress, undo).run()
    except BaseException:
        await asyncio.shield(undo.aclose())
        raise


def _survey(spec: BoxSpec, site: BoxContext, helper_image: str) -> tuple[ClusterApi, PodContext]:
    api = ClusterApi(kubeconfig.find_cluster(site.region.cluster, site.env), site.folder)
    api.credentials()
    own = None if api.access.files else kubeconfig.own_pod()
    setting = PodContext(site, helper_image, own if own and own.namespace == api.access.namespace else None)
    for name in manifests.shared_claims(spec, setting.cluster):
        if not (claim := api.get(CLAIMS, name)):
            hint = "Correct `shared_claims`. A pod can only mount a claim of its own namespace."
            raise SandboxError("bad_mount", f"There is no claim {name} in {api.access}.", hint)
        if own and "ReadWriteMany" not in claim["spec"]["accessModes"]:
            setting = replace(setting, node=own.node)
    return api, setting


class _Launch:
    def __init__(
        self, api: ClusterApi, setting: PodContext, spec: BoxSpec, progress: Progress, undo: contextlib.AsyncExitStack
    ) -> None:
        self._api, self._setting, self._spec, self._progress, self._undo = api, setting, spec, progress, undo
        self._has_new_claim = False

    async def run(self) -> Box:
        spec, setting = self._spec, self._setting
        manifest = manifests.box_pod(spec, setting)
        with isolation_check.find_canary(self._api, setting).used(self._progress) as ours:
            if spec.volumes:
                self._undo.push_async_callback(to_thread_uncancellable, self._withdraw_claim)
                await to_thread_uncancellable(self._provide_claim)
            if spec.volumes and spec.mounts:
                await self._prepare_apart()
            pod = await self._create(manifest)
            await self._first_steps(pod, ours)
        session, greeting = await pod.run(MAIN, STDIO_BRIDGE)
        self._undo.push_async_callback(session.close)
        box = await PodBox.around(pod, session, spec, greeting)
        box.has_new_volumes = self._has_new_claim
        return box

    def _provide_claim(self) -> None:
        self._has_new_claim = pvc.provide(self._api, self._setting)

    def _withdraw_claim(self) -> None:
        if self._has_new_claim:
            pvc.withdraw(self._api, self._setting.site)

    async def _create(self, manifest: Json) -> Pod:
        pod = Pod(self._api, manifest, self._setting.cluster.pending_timeout, self._progress)
        pod.on_unbound = lambda: pvc.wake_scheduler(self._api, self._setting.site, pod.name)
        self._undo.push_async_callback(to_thread_uncancellable, pod.delete)
        await pod.create()
        return pod

    async def _prepare_apart(self) -> None:
        pod = await self._create(manifests.claim_setup_pod(self._spec, self._setting))
        self._undo.push_async_callback((errands := await pod.errands(PREPARE)).close)
        await pvc.prepare(self._api, self._setting.site, self._spec.volumes, errands)
        await errands.finish()
        await errands.close()
        await to_thread_uncancellable(pod.delete)

    async def _first_steps(self, pod: Pod, ours: isolation_check.CanaryPod) -> None:
        spec, setting = self._spec, self._setting
        self._undo.push_async_callback((errands := await pod.errands(PREPARE)).close)
        if spec.volumes and not spec.mounts:
            await pvc.prepare(self._api, setting.site, spec.volumes, errands)
        if takes_interface_down := setting.cluster.isolation == "interface":
            await errands.finish()
            await errands.close()
            self._undo.push_async_callback((errands := await pod.errands(NETWORK)).close)
        await isolation_check.isolate(pod, errands, ours, takes_interface_down)
        await errands.finish()
        await errands.close()
