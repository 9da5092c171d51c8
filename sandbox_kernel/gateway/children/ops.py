"""Spawning and listing children."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from ...api import children as f
from ...api import messages as m
from ...api import network as n
from ...api.lifecycle import UNTIL_DISCONNECT, CreateSandbox, Status
from ...api.network import NET_LINK, NET_UNLINK
from ...errors import SandboxError, destroyed, suggest
from ...planning import Plan
from ...policy import spawn, values
from ...policy.access import authorize
from ...policy.rules import RuleEntry
from ...policy.values import parse_duration
from ...text import printable, quoted
from ..call import Call, argument, pair
from ..lifecycle import create_ops, ops
from ..network import env_ops
from ..network import ops as network
from ..network.network import InheritedPolicy, Network
from ..sandbox.sandbox import Sandbox
from . import tree
from .peer_links import PeerLink


async def link(call: Call, request: n.CreatePeerLink) -> n.NetChange:
    own = await call.network()
    tie = PeerLink(call.sandbox, await _target(call, request.target), request.port)
    denial = replace(own.gate.policy, linked=[tie.endpoint]).check_name(tie.endpoint)
    if denial:
        raise SandboxError(denial.reason, f"The link could not be used: {denial.message}.", denial.hint)
    call.gateway.peer_links.add(tie)
    _record(call, tie, removed=False)
    note = f"{call.sandbox.identity.name} reaches {tie.target.identity.name} at {tie.endpoint}."
    return n.NetChange(network.describe(call, own), 0, [note])


async def unlink(call: Call, request: n.RemovePeerLink) -> n.NetChange:
    own, target = await call.network(), await _target(call, request.target)
    gone, closed = call.gateway.peer_links.remove(call.sandbox, target, request.port)
    if not gone:
        port = f" on port {request.port}" if request.port else ""
        message = f"You have not linked {call.sandbox.identity.name} to {target.identity.name}{port}."
        hint = "`jupyter sandbox net status` lists the links. A family's are the `ports` of its `spawn` table."
        raise SandboxError("no_such_link", message, hint)
    for tie in gone:
        _record(call, tie, removed=True)
    return n.NetChange(network.describe(call, own), closed, [])


async def _target(call: Call, reference: str) -> Sandbox:
    target = call.gateway.find(reference)
    if target is None or authorize(call.principal, NET_LINK, target.target):
        hint = "`jupyter sandbox list` shows the running ones. Both must come from one Python environment."
        raise SandboxError("not_found", f"There is no sandbox {quoted(reference)} to link to.", hint)
    await replace(call, addressed=target).network()
    return target


def _record(call: Call, tie: PeerLink, removed: bool) -> None:
    """The target's own code can read its events, so they do not say who the source is."""
    details = {"by": call.principal.label, "target": tie.target.identity.name, "port": tie.port, "removed": removed}
    tie.source.record("linked", **details)
    tie.target.record("linked", **details)


async def spawn_one(call: Call, request: f.Spawn) -> Status:
    parent, own, families = call.sandbox, await call.network(), call.gateway.tree
    _policy(parent)
    wish, env, notes = _wish(call, request), _variables(own, request), list[str]()
    rules = None if request.allow_net is None else await _rules(own, request.allow_net, notes)
    inherited = InheritedPolicy(own, rules, None if request.secrets is None else _secrets(own, request.secrets, notes))

    # Nothing is waited for from here until the seat is reserved, so racing calls cannot pass a limit together.
    policy, plan = _policy(parent), parent.require_plan()
    image, mode = _image(policy, plan, request.image), _workspace(plan, request.workspace, notes)
    name, given = _name(call, request.name), _allot(call, policy, wish)
    create = _creation(parent, request.title, policy, given, image, mode)
    reservation = tree.ChildReservation(parent, name, given.size, inherited)

    def prepare(child: Sandbox) -> None:
        child.feature(Network).env_overrides = env

    async def set_up(inner: Call) -> None:
        child = inner.sandbox
        if not tree.has_only_its_parents_files(child):
            message = "The parent's folder or mounts changed while its child started."
            raise SandboxError("workspace_moved", message, "Try again, or leave `workspace` out.")
        for note in (*given.notes, *notes):
            child.notices.show(note, keep=True)
        reservation.began = time.time()
        if request.lifetime == UNTIL_DISCONNECT:
            call.client.tied.append(child)

    families.reserve(reservation)
    try:
        status = await parent.unless_destroyed(create_ops.start(call, create, prepare, set_up, reservation))
    except BaseException:
        families.give_up(reservation)
        raise
    size, is_clamped = given.size, bool(given.notes or notes)
    call.record("spawned", child=status.id, name=name, memory=size.memory, cpus=size.cpus, clamped=is_clamped)
    return status


async def children(call: Call, request: m.Addressed) -> f.Children:
    await call.network()
    families, room = call.gateway.tree, None
    if policy := tree.policy_of(call.sandbox):
        budget = families.budget(call.sandbox)
        room = f.RemainingBudget(
            at_once=max(0, policy.at_once - len(budget.reservations)),
            in_all=max(0, policy.in_all - budget.spawned),
            memory=max(0, policy.all_memory - sum(reservation.size.memory for reservation in budget.reservations)),
            cpus=max(0, round(policy.all_cpus - sum(reservation.size.cpus for reservation in budget.reservations), 6)),
            depth=max(0, policy.depth - len(tree.ancestors(call.sandbox))),
        )
    live = (child for child in families.children(call.sandbox) if not child.is_ending)
    return f.Children(list(map(ops.describe, live)), room)


def _policy(parent: Sandbox) -> spawn.SpawnPolicy:
    if parent.is_ending:
        raise destroyed()
    if policy := tree.policy_of(parent):
        return policy
    profile = parent.feature(Network).plan.profile_name
    hint = f"To allow children, add `spawn = true`, or a table of limits, under [profiles.{profile}] in sandbox.toml."
    raise SandboxError("forbidden", f"The profile {profile} has no spawn policy.", hint)


def _wish(call: Call, request: f.Spawn) -> spawn.ChildRequest:
    lifetime = request.lifetime
    if lifetime == UNTIL_DISCONNECT and not call.principal.sandbox:  # a magic's connection is for one call
        lifetime = None
    return spawn.ChildRequest(
        None if request.memory is None else argument("memory", values.size(spawn.LEAST_MEMORY), request.memory),
        None if request.cpus is None else argument("number of CPUs", values.cpus, request.cpus),
        None if lifetime is None else argument("lifetime", parse_duration, lifetime),
    )


def _allot(call: Call, policy: spawn.SpawnPolicy, wish: spawn.ChildRequest) -> spawn.Allocation:
    settings, budget = call.sandbox.settings, call.gateway.tree.budget(call.sandbox)
    ceiling = {**settings.limit_ceilings, "lifetime": settings.max_lifetime}
    depth = len(tree.ancestors(call.sandbox)) + 1
    try:
        return spawn.allocate(
            policy, ceiling, wish, [reservation.size for reservation in budget.reservations], budget.spawned, depth
        )
    except spawn.BudgetExceeded as refusal:
        call.record("limit-exceeded", limit="spawn", key=refusal.key)
        raise


def _name(call: Call, wanted: str | None) -> str:
    """No other sandbox's name has a colon, so a guest can neither take one nor find out about one."""
    budget, prefix = call.gateway.tree.budget(call.sandbox), f"{call.sandbox.identity.name}:"
    taken = {reservation.name for reservation in budget.reservations}
    if wanted is None:
        return next(
            name for number in itertools.count(budget.spawned + 1) if (name := f"{prefix}{number}") not in taken
        )
    if (name := prefix + argument("name", spawn.child_name, wanted)) in taken:
        message = f"This sandbox has a child named {quoted(wanted)} already."
        raise SandboxError("name_taken", message, "Pick another name, or destroy that child.")
    return name


def _image(policy: spawn.SpawnPolicy, plan: Plan, wanted: str | None) -> str:
    choices = plan.settings.profile.image, *policy.images
    if (image := choices[0] if wanted is None else argument("image", values.image, wanted)) not in choices:
        hint = f"{suggest(image, choices)} `images`, in the profile's `spawn` table in sandbox.toml, lists the others."
        raise SandboxError("forbidden", f"A child may not have the image {quoted(image)}.", hint)
    return image


def _workspace(plan: Plan, wanted: str, notes: list[str]) -> str:
    """A private copy cannot be shared, and the real folder would be more than the parent has."""
    most = plan.workspace.mode if plan.workspace.shared and plan.workspace.mode in ("ro", "rw") else "none"
    if (mode := min(wanted, most, key=("none", "ro", "rw").index)) != wanted:
        why = "is read-only" if most == "ro" else "is private to it"
        notes.append(f"Clamped: workspace is {mode} and not {wanted}, since the parent's {why}.")
    return mode


async def _rules(parent: Network, written: Sequence[str], notes: list[str]) -> list[RuleEntry]:
    def is_within(entry: RuleEntry) -> bool:
        policy = parent.gate.policy
        if isinstance(entry, str):
            return (
                entry in parent.rules.allowed(parent.rule_overrides)
                and entry not in parent.revoked
                and not policy.locked
            )
        return policy.includes(entry) and policy.check_rule(entry) is None

    entries = await network.read_entries(parent, list(filter(None, written)))
    if beyond := [str(entry) for entry in entries if not is_within(entry)]:
        notes.append(printable(f"Clamped: allow_net is without {', '.join(beyond)}, which the parent does not have."))
    return [entry for entry in entries if str(entry) not in beyond]


def _secrets(parent: Network, names: Sequence[str], notes: list[str]) -> frozenset[str]:
    if beyond := [name for name in names if name and name not in parent.gate.vault.secrets]:
        notes.append(printable(f"Clamped: secrets is without {', '.join(beyond)}, which the parent does not have."))
    return frozenset(names).intersection(parent.gate.vault.secrets)


def _variables(parent: Network, request: f.Spawn) -> dict[str, str]:
    env = parent.env_overrides | argument("variable", values.environment, request.env)
    for name in request.env.keys() & parent.gate.vault.secrets.keys():
        raise SandboxError("bad_request", f"{name} stands for a secret.", "Pick another name.")
    env_ops.check_size(env)
    return env


def _creation(
    parent: Sandbox, title: str, policy: spawn.SpawnPolicy, given: spawn.Allocation, image: str, mode: str
) -> CreateSandbox:
    """The parent's request, less all that would outlast the child or that it could write."""
    plan = parent.require_plan()
    keys = {
        "image": image,
        "memory": f"{given.size.memory}B",
        "cpus": given.size.cpus,
        **({"processes": policy.processes} if policy.processes else {}),
        **({"disk": f"{policy.disk}B"} if policy.disk else {}),
        "workspace": mode,
        "workspace_root": "folder",
        "mounts": [{"source": extra.source, "target": extra.target} for extra in plan.extra_mounts],
        "volumes": {volume.target: f"{volume.name}:ro" for volume in plan.volumes if not volume.writable},
        "keep": False,
        "caches": [],
        "snapshot": "",
        "checkpoints": 0,
        # Its rules are its parent's, live. These only have the files with the mirrors' passwords hidden.
        "allow_net": list(parent.feature(Network).rules.presets),
    }
    return msgspec.structs.replace(
        parent.planner.request,
        caller=parent.planner.caller,
        title=title,
        lifetime=f"{max(1, math.floor(given.lifetime * 1000))}ms",
        **dict.fromkeys(("name", "kernel_id", "snapshot", "image")),
        workspace=None if mode == "none" else plan.workspace.path,
        overrides=parent.planner.request.overrides | keys,
    )


HANDLERS = [pair(NET_LINK, link), pair(NET_UNLINK, unlink), pair(f.SPAWN, spawn_one), pair(f.CHILDREN, children)]
