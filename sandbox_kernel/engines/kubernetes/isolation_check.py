"""Cutting a pod off, and proving that it is, before the guest's container exists.

The control is the pod itself: a moment before, it must reach our listener and be reached by it. So silence afterwards
comes from the cut, and not from a listener that was never within reach.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...text import printable
from ..base import EngineUnavailable, Progress
from . import manifests
from . import pod as status
from .api import PODS, POLICIES, ClusterApi, Json
from .exec_session import PodLost, SetupClient, SetupFailed
from .manifests import CUT_OFF, NETWORK_LABEL, PORT
from .pod import Pod

_KEPT_FOR = 600

_listeners: dict[object, "CanaryPod"] = {}


class CanaryPod:
    def __init__(self, api: ClusterApi, setting: manifests.PodContext) -> None:
        self.pod = Pod(api, manifests.canary_pod(setting), setting.cluster.pending_timeout, self._tell, "listener")
        self._users: list[Progress] = []
        self._timer: asyncio.TimerHandle | None = None
        self._started = asyncio.create_task(self._start())
        self._is_over = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    @property
    def addresses(self) -> list[str]:
        return status.pod_addresses(self.pod.seen)

    @property
    def is_usable(self) -> bool:
        started = self._started
        if self._is_over.is_set() or started.get_loop() is not asyncio.get_running_loop():
            return False
        return not started.done() or (not started.cancelled() and not started.exception() and started.result().is_alive)

    async def errands(self) -> SetupClient:
        return await asyncio.shield(self._started)

    @contextlib.contextmanager
    def used(self, progress: Progress) -> Iterator["CanaryPod"]:
        if self._timer:
            self._timer.cancel()
        self._users.append(progress)
        try:
            yield self
        finally:
            self._users.remove(progress)
            if not self._users:
                is_worth_keeping = self._started.done() and self.is_usable
                self._timer = asyncio.get_running_loop().call_later(_KEPT_FOR * is_worth_keeping, self.end)

    def end(self) -> None:
        self._is_over.set()

    def _tell(self, text: str) -> None:
        for progress in self._users:
            progress(text)

    async def _start(self) -> SetupClient:
        await self.pod.create()
        async with contextlib.AsyncExitStack() as undo:
            errands = await self.pod.errands(manifests.PREPARE)
            undo.push_async_callback(errands.close)
            await errands.ask("listen", manifests.PORT)
            undo.pop_all()
        return errands

    async def _live(self) -> None:
        try:
            await self._is_over.wait()
        finally:
            self._started.cancel()
            (errands,) = await asyncio.gather(self._started, return_exceptions=True)
            if isinstance(errands, SetupClient):
                await errands.close()
            await to_thread_uncancellable(self.pod.delete)
            for key in [key for key, other in _listeners.items() if other is self]:
                del _listeners[key]


def find_canary(api: ClusterApi, setting: manifests.PodContext) -> CanaryPod:
    """Use it at once. A new one starts if need be."""
    key = api, setting.site.gateway, setting.cluster, setting.helper_image
    if (known := _listeners.get(key)) and known.is_usable:
        return known
    if known:
        known.end()
        _listeners[known] = known  # until it has gone
    found = _listeners[key] = CanaryPod(api, setting)
    return found


def delete_canaries() -> None:
    """Blocks."""
    for listener in list(_listeners.values()):
        listener.pod.delete()


_SETTLING = 10.0
"""How long a network plugin may take to act on a new pod, or on a new label."""
_LEAST_PATIENCE = 0.3
_KUBELET_PORT = 10250
_APPLY = "Apply deploy/kubernetes/network-policy.yaml to the namespace"
_OTHERWISE = 'set isolation = "interface" under [kubernetes] in sandbox.toml.'


@dataclass(frozen=True)
class _Way:
    what: str
    start: SetupClient
    address: str
    port: int = PORT

    async def is_open(self, patience: float) -> bool:
        """Anything but a plain no is a yes."""
        return await self.start.ask("reach", self.address, self.port, patience) is not False


async def isolate(pod: Pod, inside: SetupClient, listener: CanaryPod, takes_interface_down: bool) -> None:
    """Raises unless it is proved."""
    outside = await listener.errands()
    ways = [_Way("reaches another pod", inside, address) for address in listener.addresses]
    ways += [_Way("is reached by another pod", outside, address) for address in status.pod_addresses(pod.seen)]
    try:
        await inside.ask("listen", PORT)
        patience = await _control(pod, ways)
        await to_thread_uncancellable(pod.api.patch, PODS, pod.name, {"metadata": {"labels": {NETWORK_LABEL: CUT_OFF}}})
        if takes_interface_down:
            await inside.ask("take_down")
        else:
            await _check_policies(pod)
        # Kubernetes lets a network plugin exempt a pod's own node.
        nodes = [entry["ip"] for entry in pod.seen["status"].get("hostIPs", ())]
        await _until_closed(
            pod, [*ways, *(_Way("reaches its node", inside, ip, _KUBELET_PORT) for ip in nodes)], patience
        )
        if not await _Way("", outside, listener.addresses[0]).is_open(_SETTLING):
            listener.end()
            raise PodLost(f"The pod {listener.pod.name}")
    except SetupFailed as error:
        raise EngineUnavailable(
            f"The pod could not be cut off from the network: {error}.",
            'isolation = "interface" needs a runtime that lets NET_ADMIN take an interface down. Others need "policy".',
        ) from None


def policies_allowing_traffic(policies: Sequence[Json], labels: Mapping[str, str]) -> list[str]:
    """The names of those that allow anything to a pod with these labels. Policies add up, so one is enough."""
    return [
        policy["metadata"]["name"]
        for policy in policies
        if _selects((spec := policy["spec"]).get("podSelector") or {}, labels)
        and any(spec.get(way.lower()) for way in spec.get("policyTypes", ()))
    ]


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(term: Json) -> bool:
        is_there = term["key"] in labels
        is_among = is_there and labels[term["key"]] in (term.get("values") or ())
        known = {"In": is_among, "NotIn": not is_among, "Exists": is_there, "DoesNotExist": not is_there}
        return known.get(term["operator"], True)

    wanted = selector.get("matchLabels") or {}
    return wanted.items() <= labels.items() and all(map(holds, selector.get("matchExpressions") or ()))


async def _control(pod: Pod, ways: Sequence[_Way]) -> float:
    """Returns how long to wait before silence counts: many times what an answer took."""
    deadline = time.monotonic() + _SETTLING
    while True:
        began = time.monotonic()
        if all(await asyncio.gather(*(way.is_open(1.0) for way in ways))):
            return min(max(_LEAST_PATIENCE, 10 * (time.monotonic() - began)), 3.0)
        if began > deadline:
            raise EngineUnavailable(
                f"It cannot be proved that a pod in {pod.api.access} has no network: even before it is cut off, "
                "it and our listener do not reach each other.",
                f"{_APPLY}. It allows that one connection.",
            )


async def _check_policies(pod: Pod) -> None:
    """A listener cannot show an opening to somewhere else, such as the cluster's DNS."""
    policies = await asyncio.to_thread(pod.api.items, POLICIES)
    if found := policies_allowing_traffic(policies, {**pod.seen["metadata"]["labels"], NETWORK_LABEL: CUT_OFF}):
        raise EngineUnavailable(
            printable(f"The NetworkPolicy {found[0]}, in {pod.api.access}, would give the sandbox a network."),
            f"Keep its podSelector from matching the label {NETWORK_LABEL}={CUT_OFF}, or {_OTHERWISE}",
        )


async def _until_closed(pod: Pod, ways: Sequence[_Way], patience: float) -> None:
    deadline = time.monotonic() + _SETTLING
    while any(found := await asyncio.gather(*(way.is_open(patience) for way in ways))):
        if time.monotonic() > deadline:
            raise EngineUnavailable(
                f"The cluster does not keep a sandbox off the network: a pod in {pod.api.access} "
                f"still {ways[found.index(True)].what}. No code was run in it.",
                f"{_APPLY}, with a network plugin that enforces it. Or {_OTHERWISE}",
            )
        await asyncio.sleep(0.1)
