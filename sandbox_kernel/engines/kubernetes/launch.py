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
from .exec_session import SetupClient
from .manifests import MAIN, NETWORK, PREPARE, PodContext
from .pod import Pod
from .pod_scripts import STDIO_BRIDGE


async def launch(spec: BoxSpec, box_context: BoxContext, progress: Progress) -> Box:
    """As `Engine.start`."""
    if spec.image is None:
        raise EngineUnavailable(
            'A pod cannot mount this machine\'s files, which image = "host" is made of.',
            "Set `image`, in the region or the profile, to one with Python 3.9 and ipykernel, "
            "such as Jupyter's base-notebook.",
        )
    if spec.builder:
        raise EngineUnavailable("A pod is never root, so it cannot build an image.", "Have one built elsewhere.")
    helper_image = box_context.region.cluster.helper_image or spec.image
    api, context = await asyncio.to_thread(_inspect_cluster, spec, box_context, helper_image)
    on_error = contextlib.AsyncExitStack()
    try:
        return await _Launch(api, context, spec, progress, on_error).run()
    except BaseException:
        await asyncio.shield(on_error.aclose())
        raise


def _inspect_cluster(spec: BoxSpec, box_context: BoxContext, helper_image: str) -> tuple[ClusterApi, PodContext]:
    """Load the credentials and check the shared claims, before anything is created. This blocks."""
    api = ClusterApi(kubeconfig.find_cluster(box_context.region.cluster, box_context.env), box_context.folder)
    api.credentials()
    own_pod = None if api.access.files else kubeconfig.own_pod()
    owner = own_pod if own_pod and own_pod.namespace == api.access.namespace else None
    context = PodContext(box_context, helper_image, owner)
    for name in manifests.shared_claims(spec, context.cluster):
        if not (claim := api.get(CLAIMS, name)):
            hint = "Correct `shared_claims`. A pod can only mount a claim of its own namespace."
            raise SandboxError("bad_mount", f"There is no claim {name} in {api.access}.", hint)
        if own_pod and "ReadWriteMany" not in claim["spec"]["accessModes"]:
            context = replace(context, node=own_pod.node)
    return api, context


class _Launch:
    """One start. Whatever it creates is pushed on `on_error`, which the caller unwinds if the start fails."""

    def __init__(
        self,
        api: ClusterApi,
        context: PodContext,
        spec: BoxSpec,
        progress: Progress,
        on_error: contextlib.AsyncExitStack,
    ) -> None:
        self._api = api
        self._context = context
        self._spec = spec
        self._progress = progress
        self._on_error = on_error
        self._has_new_claim = False

    async def run(self) -> Box:
        spec = self._spec
        context = self._context
        manifest = manifests.box_pod(spec, context)
        with isolation_check.find_canary(self._api, context).in_use(self._progress) as canary:
            if spec.volumes:
                self._on_error.push_async_callback(to_thread_uncancellable, self._delete_new_claim)
                await to_thread_uncancellable(self._ensure_claim)
            if spec.volumes and spec.mounts:
                await self._prepare_claim_in_own_pod()
            pod = await self._create(manifest)
            await self._run_init_containers(pod, canary)
        session, greeting = await pod.run(MAIN, STDIO_BRIDGE)
        self._on_error.push_async_callback(session.close)
        box = await PodBox.create(pod, session, spec, greeting)
        box.has_new_volumes = self._has_new_claim
        return box

    def _ensure_claim(self) -> None:
        self._has_new_claim = pvc.ensure_claim(self._api, self._context)

    def _delete_new_claim(self) -> None:
        if self._has_new_claim:
            pvc.delete_new_claim(self._api, self._context.box_context)

    async def _create(self, manifest: Json) -> Pod:
        pod = Pod(self._api, manifest, self._context.cluster.pending_timeout, self._progress)
        pod.on_unbound_claim = lambda: pvc.wake_scheduler(self._api, self._context.box_context, pod.name)
        self._on_error.push_async_callback(to_thread_uncancellable, pod.delete)
        await pod.create()
        return pod

    async def _open_setup_client(self, pod: Pod, container: str) -> SetupClient:
        client = await pod.open_setup_client(container)
        self._on_error.push_async_callback(client.close)
        return client

    async def _prepare_claim_in_own_pod(self) -> None:
        pod = await self._create(manifests.claim_setup_pod(self._spec, self._context))
        client = await self._open_setup_client(pod, PREPARE)
        await pvc.prepare_volumes(self._api, self._context.box_context, self._spec.volumes, client)
        await client.finish()
        await client.close()
        await to_thread_uncancellable(pod.delete)

    async def _run_init_containers(self, pod: Pod, canary: isolation_check.CanaryPod) -> None:
        spec = self._spec
        context = self._context
        client = await self._open_setup_client(pod, PREPARE)
        if spec.volumes and not spec.mounts:
            await pvc.prepare_volumes(self._api, context.box_context, spec.volumes, client)
        takes_interface_down = context.cluster.isolation == "interface"
        if takes_interface_down:
            await client.finish()
            await client.close()
            client = await self._open_setup_client(pod, NETWORK)
        await isolation_check.isolate(pod, client, canary, takes_interface_down)
        await client.finish()
        await client.close()
