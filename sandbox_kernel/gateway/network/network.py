"""Keeping the gate's policy equal to the settings, the folder's grants and the sandbox's own changes."""

import asyncio
import contextlib
import json
import operator
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from ...aio import to_thread_uncancellable
from ...api.shared_gateway import RemoteEvent
from ...egress.ca import CertificateAuthority
from ...egress.gate import MAX_CONNECTIONS, Gate
from ...egress.proxy import serve_proxy, serve_tunnel
from ...egress.vault import Secret
from ...engines import Progress
from ...engines.base import RemoteBox
from ...engines.poller import POLLER, Watch, file_stamp
from ...errors import SandboxError
from ...planning import NetworkPlan, Plan, SettingsStamps, settings_stamps
from ...policy.hosts import Endpoint, Host, parse_endpoint, parse_host
from ...policy.remote_policy import RemotePolicy
from ...policy.rules import Rule, RuleEntry, RuleOverrides
from ...policy.secrets import read_scope
from ...store import saved_policy
from ...store.net_log import NetLog
from ...wire.aio import Channel, Duplex
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..relay import Execution
from ..sandbox.feature import Feature
from ..sandbox.notices import CONNECTIONS, MASKED_FILES
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from . import file_keys
from .access_requests import AccessRequests
from .channels import EgressChannels, EgressRoute
from .connection_log import ConnectionLog
from .guest_config import GuestConfigSender, GuestNetworkConfig
from .ingress import Ingress
from .observer import ConnectionObserver

_INTERVAL = 1.0
_IDLE_INTERVAL = 60.0
"""For connections on which nothing is sent."""


class Network(Feature):
    """One sandbox's network. It allows nothing until it has been given a plan."""

    SERVICES = ("proxy", "tunnel", "lookup")

    plan: Plan
    rules: NetworkPlan
    """The plan's, or a later reading of the same files."""

    def __init__(
        self, sandbox: Sandbox, log: NetLog, after_change: Callable[[], int], inherited: "InheritedPolicy | None"
    ) -> None:
        """`after_change` is called after each change of policy, and returns how many other connections that closed."""
        names = sandbox.identity.id, sandbox.identity.name, sandbox.identity.kernel_id
        _, self._name, self._kernel_id = names
        self._planner = sandbox.planner
        self._notices = sandbox.notices
        self.rule_overrides = RuleOverrides()
        self.secret_overrides: dict[str, Secret | None] = {}
        """Set or unset while it runs. These take the place of the settings' own."""
        self.env_overrides: dict[str, str] = {}
        """From `env set`. They are here since they reach the box with the placeholders."""
        self.connection_log, self.requests = ConnectionLog(log, names), AccessRequests()
        self.observer = ConnectionObserver(sandbox, self.connection_log, self.requests)
        self._first_reads = file_keys.FirstReads(partial(sandbox.notices.show, topic=MASKED_FILES), self._name)
        self._exit = EgressRoute()
        self.gate = Gate(self._exit, self.observer)
        self.is_planned = False
        self.inherited = inherited
        """A child's. It then reads no settings itself."""
        self.children: list[Network] = []
        self.ingress = Ingress()
        self._after_change = after_change
        self._peers: Mapping[Endpoint, Ingress] = {}
        self._passing_on: asyncio.Task[None] | None = None
        self._relay, self._lines = sandbox.relay, EgressChannels()
        self._delivery: GuestConfigSender | None = None
        self._warm_box_sender: GuestConfigSender | None = None
        self._coming_authority: asyncio.Future[CertificateAuthority] | None = None
        self._stamps: SettingsStamps = {}
        self._trouble: list[str] = []
        self._reading, self._saving = asyncio.Lock(), asyncio.Lock()

    @property
    def notes(self) -> list[str]:
        of_presets = (note for preset in self.rules.in_use(self.rule_overrides) for note in preset.notes)
        ineffective = () if self.inherited else self.rules.ineffective(self.plan.settings)
        return [*ineffective, *of_presets, *self._trouble, *(self._delivery.notes if self._delivery else ())]

    @property
    def revoked(self) -> list[RuleEntry]:
        """Here, or in an ancestor."""
        return list(
            dict.fromkeys((*(self.inherited.parent.revoked if self.inherited else ()), *self.rule_overrides.revoked))
        )

    @property
    def blocked(self) -> list[RuleEntry]:
        """What the user could allow, and has neither been asked for nor answered."""
        asked = {*self.requests.waiting, *self.requests.single_grants}
        unasked = (
            rule for rule in self.observer.blocked_rules if rule not in asked and not self.requests.is_rejected(rule)
        )
        return [rule for rule in unasked if not self.is_decided(rule)]

    def use_warm_box(
        self, authority: CertificateAuthority, placeholders: Mapping[str, str], sender: GuestConfigSender
    ) -> None:
        """Take over the certificate authority and the placeholders that a warm box has been given already."""
        self.gate.authority = authority
        self.gate.vault.reserve(placeholders)
        self._warm_box_sender = sender

    async def use_plan(self, plan: Plan) -> None:
        async with self._reading:
            if not self.is_planned:
                if not self.gate.authority:
                    self._coming_authority = asyncio.ensure_future(_make_authority())
                if self._kernel_id:
                    self.rule_overrides = await to_thread_uncancellable(
                        saved_policy.restrictions, plan.network_source.store, self._kernel_id
                    )
                if self.rule_overrides != RuleOverrides():
                    self._notices.show(
                        "This kernel gave up some or all of its network earlier. See `%sandbox net status`."
                    )
            rules = plan.network
            named = [*self._amended(), *(self.rules.presets if self.is_planned else ())]  # a child may name these
            if not self.inherited and any(isinstance(entry, str) and entry not in rules.presets for entry in named):
                rules = await to_thread_uncancellable(plan.network_source.read, plan.settings, named)
            self.plan, self.rules, self._stamps = plan, rules, plan.network_stamps
            self._set_trouble([])
            self._exit.is_remote = plan.settings.remote_policy is not None
            self.connection_log.folder, self.is_planned = plan.workspace.path, True
            self.connection_log.changed.set()  # there may be other files to watch
            loop = asyncio.get_running_loop()
            plan.mount_plan.masked.on_change = partial(loop.call_soon_threadsafe, self._follow_file_keys)
            self.enforce()

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        await self._await_authority()
        connection = self.ingress.connection = box.connection
        sender = self._warm_box_sender
        self._warm_box_sender = None
        # A warm box that did not fit has been stopped, so a sender that is still connected is this box's.
        self._delivery = sender if sender and sender.is_connected else GuestConfigSender(connection)
        connection.tasks.spawn(self._watch()).add_done_callback(lambda _: self._watch_reads())
        self._watch_reads()
        if isinstance(remote := connection.box, RemoteBox):
            self._exit.box, self.observer.on_blocked = remote, remote.report_blocked
            remote.on_news = partial(self._hear, connection)
            if remote.has_lost_its_files:
                self._notices.show("The shared gateway no longer had this sandbox's home folder and packages.")
        await self.configure_box()
        yield

    async def reconfigured(self, box: RunningBox) -> None:
        await self.configure_box()

    async def after_destroy(self) -> None:
        await self.flush_log()

    async def prepare_replacement(self, box: RunningBox, replacement: Replacement, undo: AsyncExitStack) -> None:
        """Give a box that is not yet the sandbox's what its kernel needs to start."""
        await self._await_authority()
        await GuestConfigSender(box.connection).send_files(self._parcel())

    async def _await_authority(self) -> None:
        if self._coming_authority:
            self.gate.authority = await asyncio.shield(self._coming_authority)

    async def reload_if_changed(self) -> None:
        """With the settings as they now stand."""
        if self.inherited:
            await self.inherited.parent.reload_if_changed()
        elif settings_stamps(self.plan.network_source.caller) != self._stamps:
            await self._follow_settings()

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        await self.reload_if_changed()
        self._first_reads.explain_unwatched(self.plan.mount_plan.masked)
        if not self.inherited:
            self.observer.warn_of_settings(self.plan.settings, self.rules)
        if self._passing_on and not self._passing_on.done():
            await asyncio.wait([self._passing_on])
        if self._delivery:
            await self._delivery.wait_for_listeners()

    async def reload(self, presets: Iterable[RuleEntry] = ()) -> None:
        """For the folder's grants, or for presets that are about to be named."""
        if self.inherited:
            await self.inherited.parent.reload(presets)
            self.rules = self.inherited.rules()
            return
        async with self._reading:
            wanted = (*self.rules.presets, *presets)
            self.rules = await to_thread_uncancellable(self.plan.network_source.read, self.rules.settings, wanted)

    async def update_rules(self, rule_overrides: RuleOverrides) -> int:
        """It holds before anything is waited for. Returns how many connections it closed."""
        earlier, self.rule_overrides = self.rule_overrides, rule_overrides
        closed = self.enforce()
        if self._kernel_id and (earlier.locked, earlier.revoked) != (rule_overrides.locked, rule_overrides.revoked):
            async with self._saving:
                await to_thread_uncancellable(
                    saved_policy.save_restrictions, self.plan.network_source.store, self._kernel_id, self.rule_overrides
                )
        return closed

    def enforce(self) -> int:
        """For its descendants and its links too, with nothing waited for in between."""
        return self._enforce_downwards() + self._after_change()

    def set_peers(self, peers: Mapping[Endpoint, Ingress]) -> int:
        """Returns how many connections it closed."""
        if peers == self._peers:
            return 0
        self._peers, self.gate.peers = peers, {endpoint: ingress.connect for endpoint, ingress in peers.items()}
        self.gate.policy = self.observer.policy = replace(self.gate.policy, linked=frozenset(peers))
        return self.gate.enforce()

    def _enforce_downwards(self) -> int:
        above = self.inherited.parent.gate if self.inherited else None
        if self.inherited and above:
            self.rules = self.inherited.rules()
            self.rule_overrides = replace(self.rule_overrides, locked=self.rule_overrides.locked or above.policy.locked)
        self._planner.latest_settings = self.rules.settings
        gate, profile = self.gate, self.rules.settings.profile
        given = self.inherited.secrets() if self.inherited else self._from_settings()
        secrets: Mapping[str, Secret | None] = {**given, **self.secret_overrides}
        keys = file_keys.for_vault(self.plan.mount_plan.masked)
        if self.inherited and above and self.inherited.secret_names is None:
            keys = {**above.vault.file_keys, **keys}
        gate.vault.hold({name: secret for name, secret in secrets.items() if secret}, keys)
        logins = (login for preset in self.rules.in_use(self.rule_overrides) for login in preset.credentials)
        gate.vault.credentials = [login for login in logins if not above or login in above.vault.credentials]
        policy = self.rules.policy(self.rule_overrides, self.hosts_for_secrets(), self._name)
        policy = replace(policy, parent=above.policy if above else None, linked=frozenset(self._peers))
        gate.policy = self.observer.policy = policy
        gate.roots, gate.mirror_roots = self.rules.roots, self.rules.mirror_roots
        gate.inspects_all = profile.inspect_tls
        self.observer.hold_seconds = profile.ask_timeout if profile.on_deny == "ask" else 0
        self.requests.drop_decided(self.is_decided)
        self._relay.output_gate.use_policy(gate.policy)
        return gate.enforce() + sum(child._enforce_downwards() for child in self.children if child.is_planned)

    def hosts_for_secrets(self) -> list[Rule]:
        """List the hosts that are allowed because the user gave them a secret. A well-known key allows none."""
        chosen = (self.inherited.parent if self.inherited else self).plan.mount_plan.masked.choices
        bound = [secret for name, secret in self.gate.vault.file_keys.values() if name in chosen]
        secrets = (*self.gate.vault.secrets.values(), *bound)
        return list(dict.fromkeys(rule for secret in secrets for rule in secret.scope.hosts))

    def _follow_file_keys(self) -> None:
        self.enforce()
        self._watch_reads()

    def _watch_reads(self) -> None:
        """Watch the stand-ins for as long as a box has them mounted."""
        if (connection := self.ingress.connection) and connection.alive and not self.plan.box.synced:
            self._first_reads.watch(self.plan.mount_plan.masked)
        else:
            self._first_reads.close()

    def is_decided(self, entry: RuleEntry) -> bool:
        """Whether the rules allow it already, or rule it out."""
        policy = self.gate.policy
        if isinstance(entry, str):
            return policy.locked or entry in (*self.rules.allowed(self.rule_overrides), *self.rule_overrides.revoked)
        return policy.is_decided(entry)

    async def configure_box(self) -> None:
        self._pass_on()
        await self._send()

    def _pass_on(self) -> None:
        """Not waited for, or a child could hold its parent up."""
        for child in self.children:
            if (connection := child.ingress.connection) and connection.alive:
                child._passing_on = connection.tasks.spawn(child._send())
            child._pass_on()

    async def _send(self) -> None:
        if self._delivery:
            parcel = self._parcel()
            self.ingress.tunnels = {*self.ingress.tunnels, *(port for port, _ in parcel.tunnels)}
            await self._delivery.send(parcel)

    def _parcel(self) -> GuestNetworkConfig:
        assert self.gate.authority
        own = self.env_overrides | self.gate.vault.placeholders()
        return GuestNetworkConfig.of(self.rules, self.rule_overrides, self.plan.env, self.gate.authority, own)

    async def serve(self, channel: Channel, service: str, argument: str) -> None:
        """One of SERVICES."""
        work = partial(serve_proxy, gate=self.gate)
        try:
            if service == "tunnel":
                work = partial(serve_tunnel, endpoint=parse_endpoint(argument), gate=self.gate)
            elif service == "lookup":
                work = partial(self._look_up, name=parse_host(argument))
        except ValueError:
            return
        if not await self._lines.serve(channel, work):
            self.observer.record("limit-exceeded", by="guest", limit="connections")
            self._notices.show(
                f"Blocked: a sandbox may have {MAX_CONNECTIONS} connections open. Close some first.", CONNECTIONS
            )

    async def flush_log(self) -> None:
        try:
            await self.connection_log.flush()
        except SandboxError as error:
            if error.message not in self._trouble:
                self._trouble.append(error.message)
                self._notices.show(f"Connections are not being recorded. {error.message} {error.hint}")

    async def _look_up(self, guest: Duplex, name: Host) -> None:
        with contextlib.suppress(OSError):
            await guest.write(json.dumps(self.observer.ports_for(name) if isinstance(name, str) else []).encode())

    def _from_settings(self) -> dict[str, Secret]:
        """A secret's scope follows the file. Its value came from the client, so a new source needs a restart."""
        then, now = self.plan.settings.profile.secrets, self.rules.settings.profile.secrets
        return _lent(self.rules.settings.remote_policy) | {
            name: replace(secret, scope=now[name].scope)
            for name, secret in self.plan.secrets.items()
            if name in now and replace(now[name], scope=secret.scope) == then[name]
        }

    def _set_trouble(self, lines: list[str]) -> None:
        """Tell of what is wrong with the settings now, in the place of what was."""
        for text in self._trouble:
            self._notices.withdraw(text)
        self._trouble = lines
        for text in lines:
            self._notices.show(text)

    def _amended(self) -> list[RuleEntry]:
        return [*self.rule_overrides.granted, *self.rule_overrides.revoked]

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            await POLLER.wait(
                self._alarms(), self.connection_log.changed, _IDLE_INTERVAL if self.gate.connections else None
            )
            await self._follow_settings()
            await self.flush_log()
            self.gate.cut_idle()

    def _alarms(self) -> list[Watch]:
        if self.inherited:
            return self.inherited.parent._alarms()
        return [Watch((file_stamp, path), partial(operator.ne, then)) for path, then in self._stamps.items()]

    def _hear(self, connection: AgentConnection, news: RemoteEvent) -> None:
        if news.notice:
            self._notices.show(news.notice, CONNECTIONS)
        if news.has_new_terms and connection.alive and not self.inherited:
            connection.tasks.spawn(self._follow_settings(is_forced=True))

    async def _follow_settings(self, is_forced: bool = False) -> None:
        """A file that cannot be used leaves the rules as they were. It may be half written."""
        if self.inherited:
            await self.inherited.parent.reload_if_changed()
            return
        async with self._reading:
            source = self.plan.network_source
            if (now := await asyncio.to_thread(settings_stamps, source.caller)) == self._stamps and not is_forced:
                return
            earlier = self.rules.settings
            try:
                self.rules = await to_thread_uncancellable(
                    lambda: source.read(source.load_settings(), self.rules.presets)
                )
                unread = self.rules.settings.profile.secrets.keys() - self._from_settings().keys()
                trouble = [
                    f"The secret {name} has a new source. Restart the kernel to read it." for name in sorted(unread)
                ]
            except SandboxError as error:
                trouble = [f"The network's rules stay as they were. {error.message} {error.hint}"]
            self._set_trouble(trouble)
            self._stamps = now
            self.enforce()
            if self.rules.settings != earlier:
                self.observer.record("rules-changed", change="settings", rules=[])
        await self.configure_box()


def _lent(terms: RemotePolicy | None) -> dict[str, Secret]:
    """A shared gateway's secrets. The values here are placeholders too, which only it can replace."""
    lent = terms.secrets.items() if terms else ()
    return {name: Secret(read_scope(scope), value, "the shared gateway") for name, (scope, value) in lent}


async def _make_authority() -> CertificateAuthority:
    """While the box boots, and not before: the first one's imports would keep the gateway from launching it."""
    await asyncio.sleep(0.015)
    return await asyncio.to_thread(CertificateAuthority)


@dataclass(frozen=True)
class InheritedPolicy:
    """None is all that the parent has, now or later."""

    parent: "Network"
    allow_net: Sequence[RuleEntry] | None
    secret_names: Collection[str] | None

    def rules(self) -> NetworkPlan:
        """These may allow too much. The parent's policy has the last word on each connection."""
        rules = self.parent.rules
        allowed = rules.allowed(self.parent.rule_overrides) if self.allow_net is None else self.allow_net
        profile = replace(rules.settings.profile, allow_net=tuple(allowed))
        return replace(rules, settings=replace(rules.settings, profile=profile), for_folder=())

    def secrets(self) -> dict[str, Secret]:
        return {
            name: replace(secret, source="its parent")
            for name, secret in self.parent.gate.vault.secrets.items()
            if self.secret_names is None or name in self.secret_names
        }
