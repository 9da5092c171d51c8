"""Cutting a pod off from the network, and proving it, before the guest's container exists.

The proof uses a canary pod of ours. First the box's pod must reach the canary and be reached by it. After the cut, both
must fail. So the silence comes from the cut, and not from a canary that was never reachable.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...text import printable
from ..base import EngineUnavailable, Progress
from . import manifests
from .api import PODS, POLICIES, ClusterApi, Json
from .exec_session import PodLost, SetupClient, SetupFailed
from .manifests import CUT_OFF, NETWORK_LABEL, PORT
from .pod import Pod, pod_addresses

log = logging.getLogger(__name__)

_CANARY_IDLE_TIMEOUT = 600

_canaries: dict[object, "CanaryPod"] = {}

_SETTLE_TIMEOUT = 10.0
"""Seconds that a network plugin may take to act on a new pod or a new label."""
_MIN_PROBE_TIMEOUT = 0.3
_KUBELET_PORT = 10250
_APPLY = "Apply deploy/kubernetes/network-policy.yaml to the namespace"
_OTHERWISE = 'set isolation = "interface" under [kubernetes] in sandbox.toml.'


class CanaryPod:
    """The pod that each new box must first reach, and then fail to reach. Starts share it until it has been idle."""

    def __init__(self, api: ClusterApi, context: manifests.PodContext) -> None:
        self.pod = Pod(api, manifests.canary_pod(context), context.cluster.pending_timeout, self._report, "listener")
        self._users: list[Progress] = []
        self._timer: asyncio.TimerHandle | None = None
        self._started = asyncio.create_task(self._start())
        self._should_end = asyncio.Event()
        self._lifetime_task = asyncio.create_task(self._delete_when_ended())

    @property
    def addresses(self) -> list[str]:
        return pod_addresses(self.pod.last_seen)

    @property
    def is_usable(self) -> bool:
        """True if the pod is starting or running, on this event loop."""
        started = self._started
        if self._should_end.is_set() or started.get_loop() is not asyncio.get_running_loop():
            return False
        if not started.done():
            return True
        return not started.cancelled() and not started.exception() and started.result().is_alive

    async def setup_client(self) -> SetupClient:
        """Wait until the canary listens, and return the client that controls it."""
        return await asyncio.shield(self._started)

    @contextlib.contextmanager
    def in_use(self, progress: Progress) -> Iterator["CanaryPod"]:
        """Keep the canary for the length of one start, and report its progress to that start."""
        if self._timer:
            self._timer.cancel()
        self._users.append(progress)
        try:
            yield self
        finally:
            self._users.remove(progress)
            if not self._users:
                is_worth_keeping = self._started.done() and self.is_usable
                delay = _CANARY_IDLE_TIMEOUT if is_worth_keeping else 0
                self._timer = asyncio.get_running_loop().call_later(delay, self.end)

    def end(self) -> None:
        """Have the pod deleted in the background."""
        self._should_end.set()

    def _report(self, text: str) -> None:
        for progress in self._users:
            progress(text)

    async def _start(self) -> SetupClient:
        await self.pod.create()
        async with contextlib.AsyncExitStack() as on_error:
            client = await self.pod.open_setup_client(manifests.PREPARE)
            on_error.push_async_callback(client.close)
            await client.call("listen", manifests.PORT)
            on_error.pop_all()
        return client

    async def _delete_when_ended(self) -> None:
        try:
            await self._should_end.wait()
        finally:
            self._started.cancel()
            (client,) = await asyncio.gather(self._started, return_exceptions=True)
            if isinstance(client, SetupClient):
                await client.close()
            await to_thread_uncancellable(self.pod.delete)
            for key in [key for key, other in _canaries.items() if other is self]:
                del _canaries[key]


def find_canary(api: ClusterApi, context: manifests.PodContext) -> CanaryPod:
    """Return the canary for this cluster, and start one if needed. Enter its `in_use` before any await."""
    key = api, context.box_context.gateway, context.cluster, context.helper_image
    if (known := _canaries.get(key)) and known.is_usable:
        return known
    if known:
        known.end()
        _canaries[known] = known  # so that `delete_canaries` finds it until it has gone
    found = _canaries[key] = CanaryPod(api, context)
    return found


def delete_canaries() -> None:
    """Delete all canary pods. This blocks."""
    for canary in list(_canaries.values()):
        canary.pod.delete()


@dataclass(frozen=True)
class _Probe:
    """One connection to try, from the pod that `origin` controls."""

    description: str
    origin: SetupClient
    address: str
    port: int = PORT

    async def is_open(self, timeout: float) -> bool:
        """Try to connect. Any answer but a plain False counts as open."""
        return await self.origin.call("reach", self.address, self.port, timeout) is not False


async def isolate(pod: Pod, box_client: SetupClient, canary: CanaryPod, takes_interface_down: bool) -> None:
    """Cut the pod off, and raise unless that is proved. `box_client` controls an init container of the pod."""
    canary_client = await canary.setup_client()
    probes = [_Probe("reaches another pod", box_client, address) for address in canary.addresses]
    probes += [_Probe("is reached by another pod", canary_client, address) for address in pod_addresses(pod.last_seen)]
    try:
        await box_client.call("listen", PORT)
        timeout = await _check_reachable(pod, probes)
        await to_thread_uncancellable(pod.api.patch, PODS, pod.name, {"metadata": {"labels": {NETWORK_LABEL: CUT_OFF}}})
        if takes_interface_down:
            await box_client.call("take_down")
        else:
            await _check_policies(pod)
        # Kubernetes lets a network plugin exempt a pod's own node.
        nodes = [entry["ip"] for entry in pod.last_seen["status"].get("hostIPs", ())]
        probes += [_Probe("reaches its node", box_client, ip, _KUBELET_PORT) for ip in nodes]
        await _wait_until_blocked(pod, probes, timeout)
        # The silence proves nothing if the canary has died meanwhile.
        if not await _Probe("", canary_client, canary.addresses[0]).is_open(_SETTLE_TIMEOUT):
            canary.end()
            raise PodLost(f"The pod {canary.pod.name}")
        log.debug("The pod %s is proved to have no network", pod.name)
    except SetupFailed as error:
        raise EngineUnavailable(
            f"The pod could not be cut off from the network: {error}.",
            'isolation = "interface" needs a runtime that lets NET_ADMIN take an interface down. Others need "policy".',
        ) from None


def policies_allowing_traffic(policies: Sequence[Json], labels: Mapping[str, str]) -> list[str]:
    """Return the names of the NetworkPolicies that allow any traffic to or from a pod with these labels.

    Policies add up, so a single one gives the pod a network.
    """
    names = []
    for policy in policies:
        spec = policy["spec"]
        has_rules = any(spec.get(direction.lower()) for direction in spec.get("policyTypes", ()))
        if has_rules and _selects(spec.get("podSelector") or {}, labels):
            names.append(policy["metadata"]["name"])
    return names


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """Return True if a label selector matches. An unknown operator counts as a match, which is the safe side."""

    def matches(term: Json) -> bool:
        has_key = term["key"] in labels
        has_value = has_key and labels[term["key"]] in (term.get("values") or ())
        known = {"In": has_value, "NotIn": not has_value, "Exists": has_key, "DoesNotExist": not has_key}
        return known.get(term["operator"], True)

    required = selector.get("matchLabels") or {}
    return required.items() <= labels.items() and all(map(matches, selector.get("matchExpressions") or ()))


async def _check_reachable(pod: Pod, probes: Sequence[_Probe]) -> float:
    """Wait until every probe connects. Return how long a later probe must wait before its silence counts."""
    deadline = time.monotonic() + _SETTLE_TIMEOUT
    while True:
        started_at = time.monotonic()
        if all(await asyncio.gather(*(probe.is_open(1.0) for probe in probes))):
            return min(max(_MIN_PROBE_TIMEOUT, 10 * (time.monotonic() - started_at)), 3.0)
        if started_at > deadline:
            raise EngineUnavailable(
                f"It cannot be proved that a pod in {pod.api.access} has no network: even before it is cut off, "
                "it and our listener do not reach each other.",
                f"{_APPLY}. It allows that one connection.",
            )


async def _check_policies(pod: Pod) -> None:
    """Refuse a policy that allows any traffic. The canary cannot show an opening to elsewhere, such as DNS."""
    policies = await asyncio.to_thread(pod.api.items, POLICIES)
    if found := policies_allowing_traffic(policies, {**pod.last_seen["metadata"]["labels"], NETWORK_LABEL: CUT_OFF}):
        raise EngineUnavailable(
            printable(f"The NetworkPolicy {found[0]}, in {pod.api.access}, would give the sandbox a network."),
            f"Keep its podSelector from matching the label {NETWORK_LABEL}={CUT_OFF}, or {_OTHERWISE}",
        )


async def _wait_until_blocked(pod: Pod, probes: Sequence[_Probe], timeout: float) -> None:
    deadline = time.monotonic() + _SETTLE_TIMEOUT
    while any(found := await asyncio.gather(*(probe.is_open(timeout) for probe in probes))):
        if time.monotonic() > deadline:
            raise EngineUnavailable(
                f"The cluster does not keep a sandbox off the network: a pod in {pod.api.access} "
                f"still {probes[found.index(True)].description}. No code was run in it.",
                f"{_APPLY}, with a network plugin that enforces it. Or {_OTHERWISE}",
            )
        await asyncio.sleep(0.1)
