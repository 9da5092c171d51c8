"""Cutting a pod off, and proving that it is, before the guest's container exists.

The control is the pod itself: a moment before, it must reach our listener and be reached by it. So silence afterwards
comes from the cut, and not from a listener that was never within reach.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...text import printable
from ..base import EngineUnavailable
from . import status
from .api import PODS, POLICIES, Json
from .errands import Errands, Failed, Lost
from .listener import Listener
from .manifests import CUT_OFF, NETWORK_LABEL, PORT
from .pod import Pod

_SETTLING = 10.0
"""How long a network plugin may take to act on a new pod, or on a new label."""
_LEAST_PATIENCE = 0.3
_KUBELET_PORT = 10250
_APPLY = "Apply deploy/kubernetes/network-policy.yaml to the namespace"
_OTHERWISE = 'set isolation = "interface" under [kubernetes] in sandbox.toml.'


@dataclass(frozen=True)
class _Way:
    what: str
    start: Errands
    address: str
    port: int = PORT

    async def is_open(self, patience: float) -> bool:
        """Anything but a plain no is a yes."""
        return await self.start.ask("reach", self.address, self.port, patience) is not False


async def cut_off(pod: Pod, inside: Errands, listener: Listener, takes_interface_down: bool) -> None:
    """Raises unless it is proved."""
    outside = await listener.errands()
    ways = [_Way("reaches another pod", inside, address) for address in listener.addresses]
    ways += [_Way("is reached by another pod", outside, address) for address in status.addresses(pod.seen)]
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
            raise Lost(f"The pod {listener.pod.name}")
    except Failed as error:
        raise EngineUnavailable(
            f"The pod could not be cut off from the network: {error}.",
            'isolation = "interface" needs a runtime that lets NET_ADMIN take an interface down. Others need "policy".',
        ) from None


def openings(policies: Sequence[Json], labels: Mapping[str, str]) -> list[str]:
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
    if found := openings(policies, {**pod.seen["metadata"]["labels"], NETWORK_LABEL: CUT_OFF}):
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
