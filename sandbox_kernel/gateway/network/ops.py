"""The operations that show and change a sandbox's network rules, and that read its connection log."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ... import planning
from ...api import messages as m
from ...api import network as n
from ...api.network import (
    NET_ALLOW,
    NET_DENY,
    NET_GRANT,
    NET_GRANTS,
    NET_LOCK,
    NET_LOG,
    NET_REJECT,
    NET_REQUEST,
    NET_REVOKE,
    NET_STATUS,
    NET_SUGGEST,
)
from ...errors import SandboxError
from ...planning.remote_settings import request_rule
from ...policy.access import authorize
from ...policy.rules import (
    MAX_BY_A_GUEST,
    MAX_ENTRIES,
    Rule,
    RuleEntry,
    RuleOverrides,
    parse_denial,
    parse_entry,
    rule_for,
)
from ...policy.settings import REQUEST
from ...policy.values import argument
from ...store import saved_policy
from ...store.history import MAX_NET_ENTRIES
from ...text import printable, quoted
from ..call import Call, pair
from ..children import tree
from ..children.peer_links import PeerLink
from ..ports.port_forwards import PortForwards
from .connection_log import suggest_rules
from .network import Network
from .observer import is_covered


async def read(call: Call, request: n.ReadLog) -> n.NetLog:
    return n.NetLog(await _read_log(call, request, request.limit))


async def suggest(call: Call, request: m.HistoricalRequest) -> n.Suggestion:
    return await asyncio.to_thread(suggest_rules, await _read_log(call, request, MAX_NET_ENTRIES))


async def _read_log(call: Call, request: m.HistoricalRequest, limit: int) -> list[n.LogEntry]:
    """Read the log of the addressed sandbox, of an ended sandbox with that name, or of a folder."""
    log = call.gateway.net_log
    if sandbox := call.addressed:
        async with sandbox.long_reads:
            await sandbox.feature(Network).connection_log.flush()
            return await asyncio.to_thread(log.of_sandbox, sandbox.identity.id, limit)
    for sandbox in list(call.gateway.sandboxes.values()):
        await sandbox.feature(Network).connection_log.flush()
    if request.sandbox and (id := await asyncio.to_thread(log.latest_id, request.sandbox)):
        return await asyncio.to_thread(log.of_sandbox, id, limit)
    if request.folder:
        return await asyncio.to_thread(log.of_folder, os.path.realpath(request.folder), limit)
    raise SandboxError(
        "not_found",
        f"The log has no sandbox {quoted(request.sandbox or '')}.",
        "It may have made no connection. To name a folder instead, write it as ./NAME.",
    )


async def status(call: Call, request: m.Addressed) -> n.NetStatus:
    return describe(call, await call.network())


async def allow(call: Call, request: n.AllowRules) -> n.NetChange:
    """Allow rules for this sandbox, or for every sandbox of its folder."""
    network = await call.network()
    entries = await read_entries(network, request.rules)
    of_presets = [Rule(rule.target) for rule in network.rules.expand(entries) if rule.preset]
    no_longer_revoked = [*entries, *map(parse_denial, request.rules), *of_presets]
    if asked := await _check_ceiling(call, network, entries, network.rule_overrides.restoring(no_longer_revoked), ""):
        raise SandboxError("above_ceiling", *asked)
    if request.scope == "folder":
        await _save_grants(call, entries, keep=True)
    restored = network.rule_overrides.restoring(no_longer_revoked)
    await network.update_rules(restored if request.scope == "folder" else argument("rule", restored.granting, entries))
    _record(call, "allowed", entries)
    await network.configure_box()
    notes = [note for entry in entries if isinstance(entry, str) for note in network.rules.presets[entry].notes]
    return n.NetChange(describe(call, network), 0, notes + await asyncio.to_thread(planning.rule_warnings, entries))


async def revoke(call: Call, request: n.ChangeRules) -> n.NetChange:
    """Take rules away from this sandbox. A guest may do this too."""
    network = await call.network()
    entries = await read_entries(network, request.rules, parse_denial)
    limit = MAX_BY_A_GUEST if call.principal.sandbox else MAX_ENTRIES
    policy = network.gate.policy
    overrides = argument("rule", partial(network.rule_overrides.revoking, most=limit), entries)
    policy = replace(policy, allow=[*policy.allow, *map(rule_for, policy.linked)])
    unused = [entry for entry in entries if not any(map(policy.overlaps, network.rules.expand([entry])))]
    closed = await network.update_rules(overrides)
    _record(call, "revoked", entries)
    return n.NetChange(describe(call, network), closed, [f"{entry} was not allowed before either." for entry in unused])


async def deny(call: Call, request: n.ChangeRules) -> n.NetChange:
    """Revoke rules, and also remove the folder's grants for them."""
    changed = await revoke(call, request)
    network = await call.network()
    denied = await read_entries(network, request.rules, parse_denial)
    granted = [grant for grant in network.rules.for_folder if is_covered(grant, denied)]
    await _save_grants(call, [*denied, *granted], keep=False)
    notes = [
        f"{entry} is in the settings, so later sandboxes get it again. Take it out of allow_net to stop that."
        for entry in network.rules.settings.profile.allow_net
        if is_covered(entry, denied)
    ]
    return n.NetChange(describe(call, network), changed.closed, changed.notes + notes)


async def lock(call: Call, request: m.Addressed) -> n.NetChange:
    """Turn this sandbox's network off for good."""
    network = await call.network()
    closed = await network.update_rules(replace(network.rule_overrides, locked=True))
    _record(call, "locked", [])
    notes = {
        "framed": ["Outputs with scripts are held back from now on, since the browser could carry data out for them."],
        "trusted": ['With outputs = "trusted", an output can still send data out through your browser.'],
    }
    port_notes = [
        f"Port {exposed.port} stays exposed to this machine's programs, until `unexpose`."
        for exposed in call.sandbox.feature(PortForwards).described()
    ]
    return n.NetChange(
        describe(call, network), closed, notes.get(network.plan.settings.profile.outputs, []) + port_notes
    )


async def ask(call: Call, request: n.RequestAccess) -> n.NetChange:
    """File a request for a rule, for the user to grant or reject."""
    network = await call.network()
    (entry,) = await read_entries(network, [request.rule])
    reason = printable(request.reason, 200)
    if asked := await _check_ceiling(call, network, [entry], network.rule_overrides, reason):
        note = " ".join(asked)
    elif network.is_decided(entry):
        note = f"{entry} is allowed already."
    else:
        network.observer.file_request(entry, reason, call.principal.label)
        note = f"To grant it, run in a terminal: {network.gate.policy.command('grant', entry)}"
    return n.NetChange(describe(call, network), 0, [note])


async def grant(call: Call, request: n.GrantAccess) -> n.NetChange:
    network = await call.network()
    entry = argument("rule", parse_entry, request.rule)
    network.requests.find(entry)
    if request.scope != "once":
        return await allow(call, n.AllowRules(rules=[request.rule], scope=request.scope))
    if not isinstance(entry, Rule):
        raise SandboxError("bad_request", f"{entry} takes many connections.", "Grant it for the sandbox instead.")
    network.requests.grant_once(entry)
    _record(call, "allowed once", [entry])
    return n.NetChange(describe(call, network), 0, [])


async def reject(call: Call, request: n.RejectAccess) -> n.NetChange:
    network = await call.network()
    entry = argument("rule", parse_entry, request.rule)
    if entry not in network.blocked:
        network.requests.find(entry)
    network.requests.reject(entry)
    _record(call, "rejected", [entry])
    return n.NetChange(describe(call, network), 0, [])


async def grants(call: Call, request: n.ChangeGrants) -> n.Grants:
    """List a folder's grants, after removing those in `request.remove`."""
    store = call.gateway.store
    folder = await asyncio.to_thread(os.path.realpath, request.folder)
    entries = [argument("rule", parse_entry, text) for text in request.remove]
    found = await asyncio.to_thread(saved_policy.all_grants, store, folder)
    for entry in entries:
        if all(rule != str(entry) for _, rule in found):
            message = printable(f"{folder} has no grant of {entry}.")
            raise SandboxError("not_found", message, "`jupyter sandbox net grants` lists them.")
    if entries:
        for profile in {profile for profile, _ in found}:
            await asyncio.to_thread(saved_policy.change_grants, store, folder, profile, entries, False)
        await _apply_grants(call, folder)
    return n.Grants(folder, [n.FolderGrant(*row) for row in found if row[1] not in map(str, entries)])


def refuse_beyond_ceiling(network: Network) -> None:
    """Refuse a new sandbox whose caller asked for a rule that is wholly outside a ceiling."""
    settings = network.rules.settings
    asked = settings.profile.allow_net if settings.origins.get("allow_net") == REQUEST else ()
    for entry in network.rules.beyond_ceiling(asked):
        ceilings = (f"[{', '.join(map(str, ceiling))}]" for ceiling in settings.net_ceilings)
        message = f"{entry} cannot be allowed: it is outside the ceiling's allow_net, {' and '.join(ceilings)}."
        hint = "Leave it out, or ask whoever keeps [ceiling] in sandbox.toml to add it."
        raise SandboxError("above_ceiling", printable(message), hint)


async def read_entries(
    network: Network, written: Sequence[str], parse: Callable[[str], RuleEntry] = parse_entry
) -> list[RuleEntry]:
    """Parse rules, and load any presets that they name."""
    entries = [argument("rule", parse, text) for text in written]
    if any(isinstance(entry, str) and entry not in network.rules.presets for entry in entries):
        await network.reload(entries)
    return entries


def _texts(entries: Sequence[RuleEntry]) -> list[str]:
    return list(map(str, entries))


def _record(call: Call, change: str, entries: Sequence[RuleEntry]) -> None:
    call.record("rules-changed", change=change, rules=_texts(entries))


async def _check_ceiling(
    call: Call, network: Network, entries: Sequence[RuleEntry], overrides: RuleOverrides, reason: str
) -> tuple[str, str] | None:
    """Raise SandboxError for a rule that would have no effect.

    If the rule has been sent to a shared gateway's administrators instead, return a message and a hint that say so.
    """
    policy = replace(network.gate.policy, revoked=network.rules.expand(overrides.revoked))
    for entry in entries:
        denials = [policy.check_widening(rule) for rule in network.rules.expand([entry])]
        if denials and all(denials) and (denial := denials[0]):
            settings = network.rules.settings
            variables = network.plan.engine_variables
            if denial.reason == "above_ceiling" and await asyncio.to_thread(
                request_rule, settings, variables, str(entry), f"{call.principal.label}: {reason}".removesuffix(": ")
            ):
                message = f"{entry} is outside your ceiling, so the administrators have been asked."
                return message, f"Once one has granted it, run in a terminal: {policy.command('allow', entry)}"
            raise SandboxError(denial.reason, f"{entry} cannot be allowed: {denial.message}.", denial.hint)
    return None


async def _save_grants(call: Call, entries: Sequence[RuleEntry], keep: bool) -> None:
    plan = call.sandbox.feature(Network).plan
    source = plan.network_source
    if keep and plan.workspace.path.startswith(f"{plan.folders.scratch}/"):
        raise SandboxError("bad_request", "This sandbox has no folder.", "Allow it for the sandbox instead.")
    await asyncio.to_thread(saved_policy.change_grants, source.store, source.folder, source.profile, entries, keep)
    await _apply_grants(call, source.folder)


async def _apply_grants(call: Call, folder: str) -> None:
    """Apply a folder's changed grants at once to its sandboxes on this gateway."""
    for network in [
        sandbox.feature(Network) for sandbox in call.gateway.sandboxes.values() if sandbox.feature(Network).is_planned
    ]:
        if network.plan.workspace.path == folder and not network.inherited:
            earlier = network.rules.for_folder
            await network.reload()
            network.enforce()
            if network.rules.for_folder != earlier:
                granted = _texts(network.rules.for_folder)
                network.observer.record("rules-changed", by=call.principal.label, change="folder", rules=granted)
            await network.configure_box()


def describe(call: Call, network: Network) -> n.NetStatus:
    rules = network.rules
    overrides = network.rule_overrides
    settings = rules.settings
    connections = Counter(str(connection.endpoint) for connection in network.gate.connections)
    blocked = network.blocked
    undecided = [*network.requests.waiting, *blocked]
    return n.NetStatus(
        sandbox=network.gate.policy.sandbox,
        locked=overrides.locked,
        on_deny=settings.profile.on_deny,
        allowed=_texts(settings.profile.allow_net),
        presets={name: _texts(rules.expand([name])) for name in rules.allowed(overrides) if isinstance(name, str)},
        granted_for_folder=_texts(rules.for_folder),
        granted=_texts(overrides.granted),
        granted_once=_texts(network.requests.single_grants),
        for_secrets=_texts(network.hosts_for_secrets()),
        denied=_texts(settings.profile.deny_net),
        revoked=_texts(network.revoked),
        ceilings=list(map(_texts, settings.net_ceilings)),
        proxy=str(rules.upstream.endpoint) if rules.upstream else None,
        open=[n.OpenConnections(host, count) for host, count in sorted(connections.items())],
        requests=[
            n.PendingRequest(rule=str(entry), reason=waiting.reason, expires=waiting.expires, held=waiting.held)
            for entry, waiting in network.requests.waiting.items()
        ],
        parent=parent.identity.name if (parent := call.sandbox.parent) else None,
        links=_peer_links(call),
        blocked=_texts(blocked),
        download_only=_texts([r for r in undecided if isinstance(r, Rule) and network.gate.policy.downloads_only(r)]),
    )


def _peer_links(call: Call) -> list[n.PeerLinkInfo]:
    """List the peer links to and from the sandbox. A source is named only if the caller may know of it."""

    def is_known(peer_link: PeerLink) -> bool:
        is_same_tree = tree.root_of(peer_link.source) is tree.root_of(call.sandbox)
        return is_same_tree or not authorize(call.principal, NET_STATUS, peer_link.source.target)

    return [
        n.PeerLinkInfo(
            source=peer_link.source.identity.name if is_known(peer_link) else None,
            target=peer_link.target.identity.name,
            host=str(peer_link.endpoint.host),
            port=peer_link.port,
            by=by,
            blocked=peer_link.source.feature(Network).gate.policy.check_name(peer_link.endpoint) is not None,
        )
        for peer_link, by in call.gateway.peer_links.all().items()
        if call.sandbox in (peer_link.source, peer_link.target)
    ]


HANDLERS = [
    pair(NET_LOG, read),
    pair(NET_SUGGEST, suggest),
    pair(NET_STATUS, status),
    pair(NET_REQUEST, ask),
    pair(NET_GRANT, grant),
    pair(NET_REJECT, reject),
    pair(NET_GRANTS, grants),
    pair(NET_ALLOW, allow),
    pair(NET_DENY, deny),
    pair(NET_REVOKE, revoke),
    pair(NET_LOCK, lock),
]
