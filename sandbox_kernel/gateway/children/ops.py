"""The operations that spawn and list children, and that add and remove peer links."""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from ...api import children as api
from ...api import messages as m
from ...api import network as n
from ...api.lifecycle import UNTIL_DISCONNECT, CreateSandbox, Status
from ...api.network import NET_LINK, NET_UNLINK
from ...errors import SandboxError, destroyed, suggest
from ...planning import Plan
from ...policy import spawn, values
from ...policy.access import authorize
from ...policy.rules import RuleEntry
from ...policy.values import argument, parse_duration
from ...text import printable, quoted
from ..call import Call, pair
from ..lifecycle import create_ops, ops
from ..network import env_ops
from ..network import ops as network_ops
from ..network.network import InheritedPolicy, Network
from ..sandbox.sandbox import Sandbox
from . import tree
from .peer_links import PeerLink

log = logging.getLogger(__name__)


async def add_link(call: Call, request: n.CreatePeerLink) -> n.NetChange:
    network = await call.network()
    link = PeerLink(call.sandbox, await _find_target(call, request.target), request.port)
    denial = replace(network.gate.policy, linked=[link.endpoint]).check_name(link.endpoint)
    if denial:
        raise SandboxError(denial.reason, f"The link could not be used: {denial.message}.", denial.hint)
    call.gateway.peer_links.add(link)
    _record_link(call, link, removed=False)
    note = f"{call.sandbox.identity.name} reaches {link.target.identity.name} at {link.endpoint}."
    return n.NetChange(network_ops.describe(call, network), 0, [note])


async def remove_link(call: Call, request: n.RemovePeerLink) -> n.NetChange:
    network = await call.network()
    target = await _find_target(call, request.target)
    removed, closed = call.gateway.peer_links.remove(call.sandbox, target, request.port)
    if not removed:
        port = f" on port {request.port}" if request.port else ""
        message = f"You have not linked {call.sandbox.identity.name} to {target.identity.name}{port}."
        hint = "`jupyter sandbox net status` lists the links. Those within a family come from `ports` in `spawn`."
        raise SandboxError("no_such_link", message, hint)
    for link in removed:
        _record_link(call, link, removed=True)
    return n.NetChange(network_ops.describe(call, network), closed, [])


async def _find_target(call: Call, reference: str) -> Sandbox:
    target = call.gateway.find(reference)
    if target is None or authorize(call.principal, NET_LINK, target.target):
        hint = "`jupyter sandbox list` shows the running ones. Both must come from one Python environment."
        raise SandboxError("not_found", f"There is no sandbox {quoted(reference)} to link to.", hint)
    await replace(call, addressed=target).network()
    return target


def _record_link(call: Call, link: PeerLink, removed: bool) -> None:
    """Record the event for both ends. It does not name the source, since the target's code can read its events."""
    details = {"by": call.principal.label, "target": link.target.identity.name, "port": link.port, "removed": removed}
    link.source.record("linked", **details)
    link.target.record("linked", **details)


async def spawn_child(call: Call, request: api.Spawn) -> Status:
    """Start a child. It gets at most what its parent has; anything more is clamped, with a notice."""
    parent = call.sandbox
    network = await call.network()
    _require_policy(parent)
    wanted = _parse_size_and_lifetime(call, request)
    env = _child_env(network, request)
    notes: list[str] = []
    rules = None if request.allow_net is None else await _clamp_rules(network, request.allow_net, notes)
    secrets = None if request.secrets is None else _clamp_secrets(network, request.secrets, notes)

    # There is no await from here until the reservation, so concurrent calls cannot exceed a limit together.
    policy = _require_policy(parent)
    plan = parent.require_plan()
    image = _choose_image(policy, plan, request.image)
    mode = _clamp_workspace(plan, request.workspace, notes)
    name = _choose_name(call, request.name)
    allocation = _allocate(call, policy, wanted)
    notes = [*allocation.notes, *notes]
    create = _create_request(parent, request.title, policy, allocation, image, mode)
    size = allocation.size
    reservation = tree.ChildReservation(parent, name, size, InheritedPolicy(network, rules, secrets))

    def prepare(child: Sandbox) -> None:
        child.feature(Network).env_overrides = env

    async def set_up(inner: Call) -> None:
        child = inner.sandbox
        if not tree.has_only_its_parents_files(child):
            message = "The parent's folder or mounts changed while its child started."
            raise SandboxError("workspace_moved", message, "Try again, or leave `workspace` out.")
        for note in notes:
            child.notices.show(note, keep=True)
        reservation.began = time.time()
        if request.lifetime == UNTIL_DISCONNECT:
            call.client.tied.append(child)

    call.gateway.tree.reserve(reservation)
    try:
        status = await parent.unless_destroyed(create_ops.start(call, create, prepare, set_up, reservation))
    except BaseException:
        call.gateway.tree.cancel_reservation(reservation)
        raise
    call.record("spawned", child=status.id, name=name, memory=size.memory, cpus=size.cpus, clamped=bool(notes))
    return status


async def list_children(call: Call, request: m.Addressed) -> api.Children:
    await call.network()
    remaining = None
    if policy := tree.policy_of(call.sandbox):
        budget = call.gateway.tree.budget(call.sandbox)
        sizes = [reservation.size for reservation in budget.reservations]
        remaining = api.RemainingBudget(
            at_once=max(0, policy.at_once - len(sizes)),
            in_all=max(0, policy.in_all - budget.spawned),
            memory=max(0, policy.all_memory - sum(size.memory for size in sizes)),
            cpus=max(0, round(policy.all_cpus - sum(size.cpus for size in sizes), 6)),
            depth=max(0, policy.depth - len(tree.ancestors(call.sandbox))),
        )
    live = (child for child in call.gateway.tree.children(call.sandbox) if not child.is_ending)
    return api.Children(list(map(ops.describe, live)), remaining)


def _require_policy(parent: Sandbox) -> spawn.SpawnPolicy:
    if parent.is_ending:
        raise destroyed()
    if policy := tree.policy_of(parent):
        return policy
    profile = parent.feature(Network).plan.profile_name
    hint = f"To allow children, add `spawn = true`, or a table of limits, under [profiles.{profile}] in sandbox.toml."
    raise SandboxError("forbidden", f"The profile {profile} has no spawn policy.", hint)


def _parse_size_and_lifetime(call: Call, request: api.Spawn) -> spawn.ChildRequest:
    lifetime = request.lifetime
    if lifetime == UNTIL_DISCONNECT and not call.principal.sandbox:  # a magic's connection lasts only one call
        lifetime = None
    return spawn.ChildRequest(
        None if request.memory is None else argument("memory", values.size(spawn.LEAST_MEMORY), request.memory),
        None if request.cpus is None else argument("number of CPUs", values.cpus, request.cpus),
        None if lifetime is None else argument("lifetime", parse_duration, lifetime),
    )


def _allocate(call: Call, policy: spawn.SpawnPolicy, wanted: spawn.ChildRequest) -> spawn.Allocation:
    settings = call.sandbox.settings
    budget = call.gateway.tree.budget(call.sandbox)
    ceiling = {**settings.limit_ceilings, "lifetime": settings.max_lifetime}
    sizes = [reservation.size for reservation in budget.reservations]
    depth = len(tree.ancestors(call.sandbox)) + 1
    try:
        return spawn.allocate(policy, ceiling, wanted, sizes, budget.spawned, depth)
    except spawn.BudgetExceeded as refusal:
        log.debug("Refused a child, because of the family's limit %s", refusal.key)
        call.record("limit-exceeded", limit="spawn", key=refusal.key)
        raise


def _choose_name(call: Call, wanted: str | None) -> str:
    """Return `PARENT:NAME`. Only children's names have a colon, so a guest cannot take or discover any other name."""
    budget = call.gateway.tree.budget(call.sandbox)
    prefix = f"{call.sandbox.identity.name}:"
    taken = {reservation.name for reservation in budget.reservations}
    if wanted is None:
        names = (f"{prefix}{number}" for number in itertools.count(budget.spawned + 1))
        return next(name for name in names if name not in taken)
    name = prefix + argument("name", spawn.child_name, wanted)
    if name in taken:
        message = f"This sandbox has a child named {quoted(wanted)} already."
        raise SandboxError("name_taken", message, "Pick another name, or destroy that child.")
    return name


def _choose_image(policy: spawn.SpawnPolicy, plan: Plan, wanted: str | None) -> str:
    choices = plan.settings.profile.image, *policy.images
    image = choices[0] if wanted is None else argument("image", values.image, wanted)
    if image not in choices:
        hint = f"{suggest(image, choices)} To allow another, add it to `images` in the profile's `spawn` table."
        raise SandboxError("forbidden", f"A child may not have the image {quoted(image)}.", hint)
    return image


def _clamp_workspace(plan: Plan, wanted: str, notes: list[str]) -> str:
    """Return the child's workspace mode, which is at most the parent's.

    If the parent has a private copy, the child gets none: the copy cannot be shared, and the real folder would be more.
    """
    most = plan.workspace.mode if plan.workspace.shared and plan.workspace.mode in ("ro", "rw") else "none"
    mode = min(wanted, most, key=("none", "ro", "rw").index)
    if mode != wanted:
        why = "is read-only" if most == "ro" else "is private to it"
        notes.append(f"Clamped: workspace is {mode} and not {wanted}, since the parent's {why}.")
    return mode


async def _clamp_rules(parent: Network, written: Sequence[str], notes: list[str]) -> list[RuleEntry]:
    """Return those of the requested rules that the parent has too."""

    def is_within(entry: RuleEntry) -> bool:
        policy = parent.gate.policy
        if isinstance(entry, str):
            return (
                entry in parent.rules.allowed(parent.rule_overrides)
                and entry not in parent.revoked
                and not policy.locked
            )
        return policy.includes(entry) and policy.check_rule(entry) is None

    entries = await network_ops.read_entries(parent, list(filter(None, written)))
    if beyond := [str(entry) for entry in entries if not is_within(entry)]:
        notes.append(printable(f"Clamped: allow_net is without {', '.join(beyond)}, which the parent does not have."))
    return [entry for entry in entries if str(entry) not in beyond]


def _clamp_secrets(parent: Network, names: Sequence[str], notes: list[str]) -> frozenset[str]:
    if beyond := [name for name in names if name and name not in parent.gate.vault.secrets]:
        notes.append(printable(f"Clamped: secrets is without {', '.join(beyond)}, which the parent does not have."))
    return frozenset(names).intersection(parent.gate.vault.secrets)


def _child_env(parent: Network, request: api.Spawn) -> dict[str, str]:
    env = parent.env_overrides | argument("variable", values.environment, request.env)
    for name in request.env.keys() & parent.gate.vault.secrets.keys():
        raise SandboxError("bad_request", f"{name} stands for a secret.", "Pick another name.")
    env_ops.check_size(env)
    return env


def _create_request(
    parent: Sandbox, title: str, policy: spawn.SpawnPolicy, allocation: spawn.Allocation, image: str, mode: str
) -> CreateSandbox:
    """Return the parent's own request, without anything that would outlast the child or that it could write to."""
    plan = parent.require_plan()
    overrides = {
        "image": image,
        "memory": f"{allocation.size.memory}B",
        "cpus": allocation.size.cpus,
        "workspace": mode,
        "workspace_root": "folder",
        "mounts": [{"source": extra.source, "target": extra.target} for extra in plan.extra_mounts],
        "volumes": {volume.target: f"{volume.name}:ro" for volume in plan.volumes if not volume.writable},
        "keep": False,
        "caches": [],
        "snapshot": "",
        "checkpoints": 0,
        # The child follows its parent's current rules. The presets are named only so that the files which hold the
        # mirrors' passwords are hidden from it too.
        "allow_net": list(parent.feature(Network).rules.presets),
    }
    if policy.processes:
        overrides["processes"] = policy.processes
    if policy.disk:
        overrides["disk"] = f"{policy.disk}B"
    return msgspec.structs.replace(
        parent.planner.request,
        caller=parent.planner.caller,
        title=title,
        lifetime=f"{max(1, math.floor(allocation.lifetime * 1000))}ms",
        **dict.fromkeys(("name", "kernel_id", "snapshot", "image")),
        workspace=None if mode == "none" else plan.workspace.path,
        overrides=parent.planner.request.overrides | overrides,
    )


HANDLERS = [
    pair(NET_LINK, add_link),
    pair(NET_UNLINK, remove_link),
    pair(api.SPAWN, spawn_child),
    pair(api.CHILDREN, list_children),
]
