"""One sandbox's network. It keeps the gate's policy in step with the settings, the grants and the sandbox's changes."""

import asyncio
import contextlib
import json
import logging
import operator
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from ...aio import to_thread_uncancellable
from ...api.shared_gateway import RemoteEvent
from ...egress.gate import MAX_CONNECTIONS, Gate
from ...egress.proxy import serve_proxy, serve_tunnel
from ...egress.tls import CertificateAuthority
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
from ...store.history import NetLog
from ...wire.aio import Channel, Duplex
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..relay import Execution
from ..sandbox.feature import Feature
from ..sandbox.notices import CONNECTIONS, MASKED_FILES
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from . import file_keys
from .channels import EgressChannels, EgressRoute
from .connection_log import ConnectionLog
from .guest_config import GuestConfigSender, GuestNetworkConfig
from .ingress import Ingress
from .observer import AccessRequests, ConnectionObserver

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_IDLE_CHECK_SECONDS = 60.0
"""How often to look for connections on which nothing is sent."""


class Network(Feature):
    """One sandbox's network. It allows nothing until it has been given a plan."""

    SERVICES = ("proxy", "tunnel", "lookup")

    plan: Plan
    rules: NetworkPlan
    """The plan's network rules, or a later reading of the same files."""

    def __init__(
        self, sandbox: Sandbox, net_log: NetLog, after_change: Callable[[], int], inherited: "InheritedPolicy | None"
    ) -> None:
        """`after_change` is called after each change of policy, and returns how many other connections that closed."""
        self._name = sandbox.identity.name
        self._kernel_id = sandbox.identity.kernel_id
        self._planner = sandbox.planner
        self._notices = sandbox.notices
        self.rule_overrides = RuleOverrides()
        self.secret_overrides: dict[str, Secret | None] = {}
        """The secrets that were set, or unset (None), while the sandbox runs. They replace those of the settings."""
        self.env_overrides: dict[str, str] = {}
        """The variables from `env set`. They are kept here because they reach the box with the placeholders."""
        self.connection_log = ConnectionLog(net_log, (sandbox.identity.id, self._name, self._kernel_id))
        self.requests = AccessRequests()
        self.observer = ConnectionObserver(sandbox, self.connection_log, self.requests)
        self._first_reads = file_keys.FirstReads(partial(sandbox.notices.show, topic=MASKED_FILES), self._name)
        self._route = EgressRoute()
        self.gate = Gate(self._route, self.observer)
        self.is_planned = False
        self.inherited = inherited
        """A child's share of its parent's policy. A child does not read the settings itself."""
        self.children: list[Network] = []
        self.ingress = Ingress()
        self._after_change = after_change
        self._peers: Mapping[Endpoint, Ingress] = {}
        self._configuring: asyncio.Task[None] | None = None
        self._relay = sandbox.relay
        self._channels = EgressChannels()
        self._sender: GuestConfigSender | None = None
        self._warm_box_sender: GuestConfigSender | None = None
        self._pending_authority: asyncio.Future[CertificateAuthority] | None = None
        self._stamps: SettingsStamps = {}
        self._problems: list[str] = []
        self._settings_lock = asyncio.Lock()
        self._save_lock = asyncio.Lock()

    @property
    def notes(self) -> list[str]:
        """The warnings about the network that the status shows."""
        of_presets = (note for preset in self.rules.in_use(self.rule_overrides) for note in preset.notes)
        ineffective = () if self.inherited else self.rules.ineffective(self.plan.settings)
        return [*ineffective, *of_presets, *self._problems, *(self._sender.notes if self._sender else ())]

    @property
    def revoked(self) -> list[RuleEntry]:
        """The rules that this sandbox or an ancestor has revoked."""
        inherited = self.inherited.parent.revoked if self.inherited else []
        return list(dict.fromkeys([*inherited, *self.rule_overrides.revoked]))

    @property
    def blocked(self) -> list[RuleEntry]:
        """The rules that would allow blocked hosts, and that have been neither requested nor decided."""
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
        async with self._settings_lock:
            if not self.is_planned:
                if not self.gate.authority:
                    self._pending_authority = asyncio.ensure_future(_make_authority())
                if self._kernel_id:
                    self.rule_overrides = await to_thread_uncancellable(
                        saved_policy.restrictions, plan.network_source.store, self._kernel_id
                    )
                if self.rule_overrides != RuleOverrides():
                    self._notices.show(
                        "This kernel gave up some or all of its network earlier. See `%sandbox net status`."
                    )
            rules = plan.network
            loaded = self.rules.presets if self.is_planned else ()  # a child may name these
            named = [*self.rule_overrides.granted, *self.rule_overrides.revoked, *loaded]
            if not self.inherited and any(isinstance(entry, str) and entry not in rules.presets for entry in named):
                rules = await to_thread_uncancellable(plan.network_source.read, plan.settings, named)
            self.plan = plan
            self.rules = rules
            self._stamps = plan.network_stamps
            self._set_problems([])
            self._route.is_remote = plan.settings.remote_policy is not None
            self.connection_log.folder = plan.workspace.path
            self.is_planned = True
            self.connection_log.changed.set()  # wakes `_watch`, since there may be other settings files to watch
            loop = asyncio.get_running_loop()
            plan.mount_plan.masked.on_change = partial(loop.call_soon_threadsafe, self._on_file_keys_changed)
            self.enforce()

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        await self._await_authority()
        connection = self.ingress.connection = box.connection
        sender = self._warm_box_sender
        self._warm_box_sender = None
        # A warm box that did not fit has been stopped, so a sender that is still connected is this box's.
        self._sender = sender if sender and sender.is_connected else GuestConfigSender(connection)
        connection.tasks.spawn(self._watch()).add_done_callback(lambda _: self._watch_reads())
        self._watch_reads()
        if isinstance(remote := connection.box, RemoteBox):
            self._route.box = remote
            self.observer.on_blocked = remote.report_blocked
            remote.on_news = partial(self._on_remote_event, connection)
            if remote.has_lost_its_files:
                self._notices.show("The shared gateway no longer had this sandbox's home folder and packages.")
        await self.configure_box()
        yield

    async def reconfigured(self, box: RunningBox) -> None:
        await self.configure_box()

    async def after_destroy(self) -> None:
        await self.flush_log()

    async def prepare_replacement(self, box: RunningBox, replacement: Replacement, undo: AsyncExitStack) -> None:
        """Send the new box the variables and files that its kernel needs in order to start."""
        await self._await_authority()
        await GuestConfigSender(box.connection).send_files(self._guest_config())

    async def _await_authority(self) -> None:
        if self._pending_authority:
            self.gate.authority = await asyncio.shield(self._pending_authority)

    async def reload_if_changed(self) -> None:
        """Apply the settings files again if they have changed."""
        if self.inherited:
            await self.inherited.parent.reload_if_changed()
        elif settings_stamps(self.plan.network_source.caller) != self._stamps:
            await self._reload_settings()

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        await self.reload_if_changed()
        self._first_reads.explain_unwatched(self.plan.mount_plan.masked)
        if not self.inherited:
            self.observer.warn_of_settings(self.plan.settings, self.rules)
        if self._configuring and not self._configuring.done():
            await asyncio.wait([self._configuring])
        if self._sender:
            await self._sender.wait_for_listeners()

    async def reload(self, presets: Iterable[RuleEntry] = ()) -> None:
        """Read the folder's grants again, and load these presets. Call `enforce` to apply the result."""
        if self.inherited:
            await self.inherited.parent.reload(presets)
            self.rules = self.inherited.rules()
            return
        async with self._settings_lock:
            wanted = (*self.rules.presets, *presets)
            self.rules = await to_thread_uncancellable(self.plan.network_source.read, self.rules.settings, wanted)

    async def update_rules(self, rule_overrides: RuleOverrides) -> int:
        """Apply the sandbox's own rules before the first await, and then store its restrictions.

        Return how many connections that closed.
        """
        earlier = self.rule_overrides
        self.rule_overrides = rule_overrides
        closed = self.enforce()
        if self._kernel_id and (earlier.locked, earlier.revoked) != (rule_overrides.locked, rule_overrides.revoked):
            async with self._save_lock:
                await to_thread_uncancellable(
                    saved_policy.save_restrictions, self.plan.network_source.store, self._kernel_id, self.rule_overrides
                )
        return closed

    def enforce(self) -> int:
        """Apply the current rules and secrets, also to descendants and peer links. Return how many connections closed.

        It never awaits, so no connection sees a policy that is half applied.
        """
        closed = self._apply_policy() + self._after_change()
        policy = self.gate.policy
        log.debug(
            "Applied %d network rules (locked: %s); %d connections closed", len(policy.allow), policy.locked, closed
        )
        return closed

    def set_peers(self, peers: Mapping[Endpoint, Ingress]) -> int:
        """Set the ports of other sandboxes that this one may reach. Return how many connections that closed."""
        if peers == self._peers:
            return 0
        self._peers = peers
        self.gate.peers = {endpoint: ingress.connect for endpoint, ingress in peers.items()}
        self.gate.policy = self.observer.policy = replace(self.gate.policy, linked=frozenset(peers))
        return self.gate.enforce()

    def _apply_policy(self) -> int:
        parent_policy = None
        if self.inherited:
            parent_policy = self.inherited.parent.gate.policy
            self.rules = self.inherited.rules()
            if parent_policy.locked:
                self.rule_overrides = replace(self.rule_overrides, locked=True)
        self._planner.latest_settings = self.rules.settings
        self._fill_vault()
        gate = self.gate
        profile = self.rules.settings.profile
        policy = self.rules.policy(self.rule_overrides, self.hosts_for_secrets(), self._name)
        policy = replace(policy, parent=parent_policy, linked=frozenset(self._peers))
        gate.policy = self.observer.policy = policy
        gate.roots = self.rules.roots
        gate.mirror_roots = self.rules.mirror_roots
        gate.inspects_all = profile.inspect_tls
        self.observer.hold_seconds = profile.ask_timeout if profile.on_deny == "ask" else 0
        self.requests.drop_decided(self.is_decided)
        self._relay.output_gate.use_policy(gate.policy)
        return gate.enforce() + sum(child._apply_policy() for child in self.children if child.is_planned)

    def _fill_vault(self) -> None:
        """Give the gate the secrets, the keys of .env files and the mirrors' logins that it may send."""
        given = self.inherited.secrets() if self.inherited else self._secrets_from_settings()
        secrets: Mapping[str, Secret | None] = {**given, **self.secret_overrides}
        keys = file_keys.for_vault(self.plan.mount_plan.masked)
        logins = [login for preset in self.rules.in_use(self.rule_overrides) for login in preset.credentials]
        if self.inherited:
            parent_vault = self.inherited.parent.gate.vault
            logins = [login for login in logins if login in parent_vault.credentials]
            if self.inherited.secret_names is None:
                keys = {**parent_vault.file_keys, **keys}
        self.gate.vault.hold({name: secret for name, secret in secrets.items() if secret}, keys)
        self.gate.vault.credentials = logins

    def hosts_for_secrets(self) -> list[Rule]:
        """List the hosts that are allowed because the user gave them a secret. A well-known key allows none."""
        chosen = (self.inherited.parent if self.inherited else self).plan.mount_plan.masked.choices
        bound = [secret for name, secret in self.gate.vault.file_keys.values() if name in chosen]
        secrets = (*self.gate.vault.secrets.values(), *bound)
        return list(dict.fromkeys(rule for secret in secrets for rule in secret.scope.hosts))

    def _on_file_keys_changed(self) -> None:
        self.enforce()
        self._watch_reads()

    def _watch_reads(self) -> None:
        """Watch the stand-ins for as long as a box has them mounted."""
        connection = self.ingress.connection
        if connection and connection.alive and not self.plan.box.synced:
            self._first_reads.watch(self.plan.mount_plan.masked)
        else:
            self._first_reads.close()

    def is_decided(self, entry: RuleEntry) -> bool:
        """Return True if the rules already allow this entry, or forbid it."""
        policy = self.gate.policy
        if isinstance(entry, str):
            return policy.locked or entry in (*self.rules.allowed(self.rule_overrides), *self.rule_overrides.revoked)
        return policy.is_decided(entry)

    async def configure_box(self) -> None:
        """Send the current network configuration to the box, and to the boxes of its descendants."""
        self._configure_children()
        await self._send_config()

    def _configure_children(self) -> None:
        """Configure the descendants' boxes in the background, so that a child cannot delay its parent."""
        for child in self.children:
            connection = child.ingress.connection
            if connection and connection.alive:
                child._configuring = connection.tasks.spawn(child._send_config())
            child._configure_children()

    async def _send_config(self) -> None:
        if self._sender:
            config = self._guest_config()
            self.ingress.tunnels = {*self.ingress.tunnels, *(port for port, _ in config.tunnels)}
            await self._sender.send(config)

    def _guest_config(self) -> GuestNetworkConfig:
        assert self.gate.authority
        own = self.env_overrides | self.gate.vault.placeholders()
        return GuestNetworkConfig.of(self.rules, self.rule_overrides, self.plan.env, self.gate.authority, own)

    async def serve(self, channel: Channel, service: str, argument: str) -> None:
        """Serve a channel that the guest has opened for one of SERVICES."""
        work = partial(serve_proxy, gate=self.gate)
        try:
            if service == "tunnel":
                work = partial(serve_tunnel, endpoint=parse_endpoint(argument), gate=self.gate)
            elif service == "lookup":
                work = partial(self._look_up, name=parse_host(argument))
        except ValueError:
            return
        if not await self._channels.serve(channel, work):
            self.observer.record("limit-exceeded", by="guest", limit="connections")
            self._notices.show(
                f"Blocked: a sandbox may have {MAX_CONNECTIONS} connections open. Close some first.", CONNECTIONS
            )

    async def flush_log(self) -> None:
        """Write the connection log. If that fails, tell the user once."""
        try:
            await self.connection_log.flush()
        except SandboxError as error:
            if error.message not in self._problems:
                self._problems.append(error.message)
                self._notices.show(f"Connections are not being recorded. {error.message} {error.hint}")

    async def _look_up(self, guest: Duplex, name: Host) -> None:
        with contextlib.suppress(OSError):
            await guest.write(json.dumps(self.observer.ports_for(name) if isinstance(name, str) else []).encode())

    def _secrets_from_settings(self) -> dict[str, Secret]:
        """Return the secrets that the settings give.

        A secret's scope follows the file. Its value came from the client, so a new source needs a restart.
        """
        planned = self.plan.settings.profile.secrets
        current = self.rules.settings.profile.secrets
        return _remote_secrets(self.rules.settings.remote_policy) | {
            name: replace(secret, scope=current[name].scope)
            for name, secret in self.plan.secrets.items()
            if name in current and replace(current[name], scope=secret.scope) == planned[name]
        }

    def _set_problems(self, lines: list[str]) -> None:
        """Show what is wrong with the settings now, and withdraw what was wrong before."""
        for text in self._problems:
            self._notices.withdraw(text)
        self._problems = lines
        for text in lines:
            self._notices.show(text)

    async def _watch(self) -> None:
        """Follow changes to the settings, write the connection log and close idle connections, until the box ends."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await POLLER.wait(
                self._settings_watches(),
                self.connection_log.changed,
                _IDLE_CHECK_SECONDS if self.gate.connections else None,
            )
            await self._reload_settings()
            await self.flush_log()
            self.gate.cut_idle()

    def _settings_watches(self) -> list[Watch]:
        if self.inherited:
            return self.inherited.parent._settings_watches()
        return [Watch((file_stamp, path), partial(operator.ne, stamp)) for path, stamp in self._stamps.items()]

    def _on_remote_event(self, connection: AgentConnection, event: RemoteEvent) -> None:
        if event.notice:
            self._notices.show(event.notice, CONNECTIONS)
        if event.has_new_terms and connection.alive and not self.inherited:
            connection.tasks.spawn(self._reload_settings(is_forced=True))

    async def _reload_settings(self, is_forced: bool = False) -> None:
        """Apply changed settings.

        A file that cannot be used may be half written, so the rules then stay as they were.
        """
        if self.inherited:
            await self.inherited.parent.reload_if_changed()
            return
        async with self._settings_lock:
            source = self.plan.network_source
            stamps = await asyncio.to_thread(settings_stamps, source.caller)
            if stamps == self._stamps and not is_forced:
                return
            log.debug("Reading the network's settings again")
            earlier = self.rules.settings
            try:
                self.rules = await to_thread_uncancellable(
                    lambda: source.read(source.load_settings(), self.rules.presets)
                )
                unread = self.rules.settings.profile.secrets.keys() - self._secrets_from_settings().keys()
                problems = [
                    f"The secret {name} has a new source. Restart the kernel to read it." for name in sorted(unread)
                ]
            except SandboxError as error:
                problems = [f"The network's rules stay as they were. {error.message} {error.hint}"]
            self._set_problems(problems)
            self._stamps = stamps
            self.enforce()
            if self.rules.settings != earlier:
                self.observer.record("rules-changed", change="settings", rules=[])
        await self.configure_box()


def _remote_secrets(policy: RemotePolicy | None) -> dict[str, Secret]:
    """Return a shared gateway's secrets. Their values are placeholders too, which only that gateway can replace."""
    offered = policy.secrets.items() if policy else ()
    return {name: Secret(read_scope(scope), value, "the shared gateway") for name, (scope, value) in offered}


async def _make_authority() -> CertificateAuthority:
    """Make a certificate authority while the box boots.

    The short sleep lets the box launch first, since the first authority's imports would delay that.
    """
    await asyncio.sleep(0.015)
    return await asyncio.to_thread(CertificateAuthority)


@dataclass(frozen=True)
class InheritedPolicy:
    """What a child gets of its parent's rules and secrets. None means all that the parent has, now or later."""

    parent: "Network"
    allow_net: Sequence[RuleEntry] | None
    secret_names: Collection[str] | None

    def rules(self) -> NetworkPlan:
        """Return the child's rules. They may allow too much, since the parent's policy also checks each connection."""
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
