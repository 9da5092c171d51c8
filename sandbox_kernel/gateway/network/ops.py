"""Showing and changing a running sandbox's network rules."""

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
from ...store import saved_policy
from ...store.net_log import MAX_ROWS
from ...text import printable, quoted
from ..call import Call, argument, pair
from ..children import tree
from ..children.peer_links import PeerLink
from ..ports.port_forwards import PortForwards
from .connection_log import suggest_rules
from .network import Network


async def read(call: Call, request: n.ReadLog) -> n.NetLog:
    return n.NetLog(await _entries(call, request, request.limit))


async def suggest(call: Call, request: m.HistoricalRequest) -> n.Suggestion:
    return await asyncio.to_thread(suggest_rules, await _entries(call, request, MAX_ROWS))


async def _entries(call: Call, request: m.HistoricalRequest, limit: int) -> list[n.LogEntry]:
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
    network = await call.network()
    entries = await read_entries(network, request.rules)
    of_presets = [Rule(rule.target) for rule in network.rules.expand(entries) if rule.preset]
    no_longer_revoked = [*entries, *map(parse_denial, request.rules), *of_presets]
    if asked := await _check(call, network, entries, network.rule_overrides.restoring(no_longer_revoked), ""):
        raise SandboxError("above_ceiling", *asked)
    if request.scope == "folder":
        await _remember(call, entries, keep=True)
    restored = network.rule_overrides.restoring(no_longer_revoked)
    await network.update_rules(restored if request.scope == "folder" else argument("rule", restored.granting, entries))
    _record(call, "allowed", entries)
    await network.configure_box()
    notes = [note for entry in entries if isinstance(entry, str) for note in network.rules.presets[entry].notes]
    return n.NetChange(describe(call, network), 0, notes + await asyncio.to_thread(planning.rule_warnings, entries))


async def revoke(call: Call, request: n.ChangeRules) -> n.NetChange:
    network = await call.network()
    entries = await read_entries(network, request.rules, parse_denial)
    most, policy = MAX_BY_A_GUEST if call.principal.sandbox else MAX_ENTRIES, network.gate.policy
    rule_overrides = argument("rule", partial(network.rule_overrides.revoking, most=most), entries)
    policy = replace(policy, allow=[*policy.allow, *map(rule_for, policy.linked)])
    idle = [entry for entry in entries if not any(map(policy.overlaps, network.rules.expand([entry])))]
    closed = await network.update_rules(rule_overrides)
    _record(call, "revoked", entries)
    return n.NetChange(describe(call, network), closed, [f"{entry} was not allowed before either." for entry in idle])


async def deny(call: Call, request: n.ChangeRules) -> n.NetChange:
    changed, network = await revoke(call, request), await call.network()
    denied = await read_entries(network, request.rules, parse_denial)
    granted = [grant for grant in network.rules.for_folder if _is_covered(grant, denied)]
    await _remember(call, [*denied, *granted], keep=False)
    notes = [
        f"{entry} is in the settings, so later sandboxes get it again. Take it out of allow_net to stop that."
        for entry in network.rules.settings.profile.allow_net
        if _is_covered(entry, denied)
    ]
    return n.NetChange(describe(call, network), changed.closed, changed.notes + notes)


async def lock(call: Call, request: m.Addressed) -> n.NetChange:
    network = await call.network()
    closed = await network.update_rules(replace(network.rule_overrides, locked=True))
    _record(call, "locked", [])
    notes = {
        "framed": ["Outputs with scripts are held back from now on, since the browser could carry data out for them."],
        "trusted": ['With outputs = "trusted", an output can still send data out through your browser.'],
    }
    doors = [
        f"Port {exposed.port} stays exposed to this machine's programs, until `unexpose`."
        for exposed in call.sandbox.feature(PortForwards).described()
    ]
    return n.NetChange(describe(call, network), closed, notes.get(network.plan.settings.profile.outputs, []) + doors)


async def ask(call: Call, request: n.RequestAccess) -> n.NetChange:
    network = await call.network()
    (entry,) = await read_entries(network, [request.rule])
    if asked := await _check(call, network, [entry], network.rule_overrides, printable(request.reason, 200)):
        return n.NetChange(describe(call, network), 0, [" ".join(asked)])
    if network.is_decided(entry):
        return n.NetChange(describe(call, network), 0, [f"{entry} is allowed already."])
    network.observer.file_request(entry, printable(request.reason, 200), call.principal.label)
    note = f"To grant it, run in a terminal: {network.gate.policy.command('grant', entry)}"
    return n.NetChange(describe(call, network), 0, [note])


async def grant(call: Call, request: n.GrantAccess) -> n.NetChange:
    network, entry = await call.network(), argument("rule", parse_entry, request.rule)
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
    store, folder = call.gateway.store, await asyncio.to_thread(os.path.realpath, request.folder)
    entries = [argument("rule", parse_entry, text) for text in request.remove]
    found = await asyncio.to_thread(saved_policy.all_grants, store, folder)
    for entry in entries:
        if all(rule != str(entry) for _, rule in found):
            message = printable(f"{folder} has no grant of {entry}.")
            raise SandboxError("not_found", message, "`jupyter sandbox net grants` lists them.")
    if entries:
        for profile in {profile for profile, _ in found}:
            await asyncio.to_thread(saved_policy.change_grants, store, folder, profile, entries, False)
        await _follow_grants(call, folder)
    return n.Grants(folder, [n.FolderGrant(*row) for row in found if row[1] not in map(str, entries)])


def refuse_beyond_ceiling(network: Network) -> None:
    """Refuse a new sandbox whose caller asked for a rule that a ceiling leaves nothing of."""
    settings = network.rules.settings
    asked = settings.profile.allow_net if settings.origins.get("allow_net") == REQUEST else ()
    for entry in network.rules.beyond_ceiling(asked):
        ceilings = (f"[{', '.join(map(str, ceiling))}]" for ceiling in settings.net_ceilings)
        message = f"{entry} cannot be allowed: it is outside the ceiling's allow_net, {' and '.join(ceilings)}."
        hint = "Leave it out, or ask whoever keeps [ceiling] in sandbox.toml to add it."
        raise SandboxError("above_ceiling", printable(message), hint)


def _is_covered(entry: RuleEntry, denied: Sequence[RuleEntry]) -> bool:
    """Say whether an allowing rule is one of the denied ones, or names one port of a host that is."""
    return entry in denied or (isinstance(entry, Rule) and Rule(entry.target) in denied)


async def read_entries(
    network: Network, written: Sequence[str], parse: Callable[[str], RuleEntry] = parse_entry
) -> list[RuleEntry]:
    entries = [argument("rule", parse, text) for text in written]
    if any(isinstance(entry, str) and entry not in network.rules.presets for entry in entries):
        await network.reload(entries)
    return entries


def _record(call: Call, change: str, entries: Sequence[RuleEntry]) -> None:
    call.record("rules-changed", change=change, rules=list(map(str, entries)))


async def _check(
    call: Call, network: Network, entries: Sequence[RuleEntry], rule_overrides: RuleOverrides, reason: str
) -> tuple[str, str] | None:
    """Refuses a rule that would have no effect, unless it has gone to administrators: then it returns what to say."""
    policy = replace(network.gate.policy, revoked=network.rules.expand(rule_overrides.revoked))
    for entry in entries:
        denials = [policy.check_widening(rule) for rule in network.rules.expand([entry])]
        if denials and all(denials) and (denial := denials[0]):
            settings, variables = network.rules.settings, network.plan.engine_variables
            if denial.reason == "above_ceiling" and await asyncio.to_thread(
                request_rule, settings, variables, str(entry), f"{call.principal.label}: {reason}".removesuffix(": ")
            ):
                message = f"{entry} is outside your ceiling, so the administrators have been asked."
                return message, f"Once one has granted it, run in a terminal: {policy.command('allow', entry)}"
            raise SandboxError(denial.reason, f"{entry} cannot be allowed: {denial.message}.", denial.hint)
    return None


async def _remember(call: Call, entries: Sequence[RuleEntry], keep: bool) -> None:
    plan = call.sandbox.feature(Network).plan
    source = plan.network_source
    if keep and plan.workspace.path.startswith(f"{plan.folders.scratch}/"):
        raise SandboxError("bad_request", "This sandbox has no folder.", "Allow it for the sandbox instead.")
    await asyncio.to_thread(saved_policy.change_grants, source.store, source.folder, source.profile, entries, keep)
    await _follow_grants(call, source.folder)


async def _follow_grants(call: Call, folder: str) -> None:
    """The folder's sandboxes on this gateway do so at once."""
    for network in [
        sandbox.feature(Network) for sandbox in call.gateway.sandboxes.values() if sandbox.feature(Network).is_planned
    ]:
        if network.plan.workspace.path == folder and not network.inherited:
            earlier = network.rules.for_folder
            await network.reload()
            network.enforce()
            if network.rules.for_folder != earlier:
                granted = list(map(str, network.rules.for_folder))
                network.observer.record("rules-changed", by=call.principal.label, change="folder", rules=granted)
            await network.configure_box()


def describe(call: Call, network: Network) -> n.NetStatus:
    def texts(entries: Sequence[RuleEntry]) -> list[str]:
        return list(map(str, entries))

    rules, rule_overrides, settings = network.rules, network.rule_overrides, network.rules.settings
    connections = Counter(str(connection.endpoint) for connection in network.gate.connections)
    blocked = network.blocked
    undecided = [*network.requests.waiting, *blocked]
    return n.NetStatus(
        sandbox=network.gate.policy.sandbox,
        locked=rule_overrides.locked,
        on_deny=settings.profile.on_deny,
        allowed=texts(settings.profile.allow_net),
        presets={name: texts(rules.expand([name])) for name in rules.allowed(rule_overrides) if isinstance(name, str)},
        granted_for_folder=texts(rules.for_folder),
        granted=texts(rule_overrides.granted),
        granted_once=texts(network.requests.single_grants),
        for_secrets=texts(network.hosts_for_secrets()),
        denied=texts(settings.profile.deny_net),
        revoked=texts(network.revoked),
        ceilings=list(map(texts, settings.net_ceilings)),
        proxy=str(rules.upstream.endpoint) if rules.upstream else None,
        open=[n.OpenConnections(host, count) for host, count in sorted(connections.items())],
        requests=[
            n.PendingRequest(rule=str(entry), reason=waiting.reason, expires=waiting.expires, held=waiting.held)
            for entry, waiting in network.requests.waiting.items()
        ],
        parent=parent.identity.name if (parent := call.sandbox.parent) else None,
        links=_links(call),
        blocked=texts(blocked),
        download_only=texts([r for r in undecided if isinstance(r, Rule) and network.gate.policy.downloads_only(r)]),
    )


def _links(call: Call) -> list[n.PeerLinkInfo]:
    def is_known(tie: PeerLink) -> bool:
        is_kin = tree.root_of(tie.source) is tree.root_of(call.sandbox)
        return is_kin or not authorize(call.principal, NET_STATUS, tie.source.target)

    return [
        n.PeerLinkInfo(
            source=tie.source.identity.name if is_known(tie) else None,
            target=tie.target.identity.name,
            host=str(tie.endpoint.host),
            port=tie.port,
            by=by,
            blocked=tie.source.feature(Network).gate.policy.check_name(tie.endpoint) is not None,
        )
        for tie, by in call.gateway.peer_links.all().items()
        if call.sandbox in (tie.source, tie.target)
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
