"""Methods for the network, secrets, and changes in review."""

from collections.abc import Sequence
from typing import Literal

from ..api import messages as m
from ..api import network as n
from ..api.files import APPLY, DIFF, DISCARD, MOUNT, Diff, ReviewResult
from ..api.lifecycle import STATUS
from ..api.network import (
    NET_ALLOW,
    NET_DENY,
    NET_GRANT,
    NET_GRANTS,
    NET_LINK,
    NET_LOCK,
    NET_LOG,
    NET_REJECT,
    NET_REQUEST,
    NET_REVOKE,
    NET_STATUS,
    NET_SUGGEST,
    NET_UNLINK,
    SECRETS_BIND,
    SECRETS_FORGET,
    SECRETS_LIST,
    SECRETS_REVEAL,
    SECRETS_SET,
    SECRETS_UNSET,
)
from .base import AsyncBase, Base, blocking


class AsyncPolicy(AsyncBase):
    async def net_status(self) -> n.NetStatus:
        """The rules as they stand, and the requests."""
        return await self._call(NET_STATUS)

    async def net_log(self, limit: int = 1000) -> list[n.LogEntry]:
        """The latest entries of the record of connections."""
        return (await self._call(NET_LOG, limit=limit)).entries

    async def net_suggest(self) -> n.Suggestion:
        """A profile drafted from the log."""
        return await self._call(NET_SUGGEST)

    async def net_allow(self, *rules: str, scope: Literal["sandbox", "folder"] = "sandbox") -> n.NetChange:
        """Allow rules at once, within the ceiling."""
        return await self._call(NET_ALLOW, rules=rules, scope=scope)

    async def net_revoke(self, *rules: str) -> n.NetChange:
        """Take rules away, and close their connections."""
        return await self._call(NET_REVOKE, rules=rules)

    async def net_deny(self, *rules: str) -> n.NetChange:
        """Revoke rules, and forget the folder's grants of them."""
        return await self._call(NET_DENY, rules=rules)

    async def net_lock(self) -> n.NetChange:
        """Take the network away for good."""
        return await self._call(NET_LOCK)

    async def net_request(self, rule: str, reason: str = "") -> n.NetChange:
        """Ask for a rule, as the sandbox's own code can."""
        return await self._call(NET_REQUEST, rule=rule, reason=reason)

    async def net_grant(self, rule: str, scope: Literal["once", "sandbox", "folder"] = "sandbox") -> n.NetChange:
        """Grant the request for a rule."""
        return await self._call(NET_GRANT, rule=rule, scope=scope)

    async def net_reject(self, rule: str) -> n.NetChange:
        """Turn down the request for a rule."""
        return await self._call(NET_REJECT, rule=rule)

    async def net_grants(self, remove: Sequence[str] = ()) -> list[n.FolderGrant]:
        """What was allowed for this sandbox's folder."""
        folder = (await self._call(STATUS)).workspace
        return (await self._session.invoke(NET_GRANTS, {"folder": folder, "remove": remove})).grants

    async def net_link(self, target: str | AsyncBase | Base, port: int) -> n.NetChange:
        """Let it reach a port of another sandbox, under the `host` of that one's status."""
        return await self._call(NET_LINK, target=getattr(target, "id", target), port=port)

    async def net_unlink(self, target: str | AsyncBase | Base, port: int | None = None) -> n.NetChange:
        """Remove that link, or all to that sandbox, and close their connections."""
        return await self._call(NET_UNLINK, target=getattr(target, "id", target), port=port)

    async def secrets_list(self) -> list[n.SecretStatus]:
        """The secrets, without their values."""
        return (await self._call(SECRETS_LIST)).secrets

    async def secrets_set(
        self,
        name: str,
        value: str,
        hosts: Sequence[str] = (),
        *,
        headers: Sequence[str] = (),
        methods: Sequence[str] = (),
        paths: Sequence[str] = (),
        query: bool = False,
        body: bool = False,
    ) -> list[n.SecretStatus]:
        """Add a secret. With no hosts, rotate one."""
        scope = {"hosts": hosts, "headers": headers, "methods": methods, "paths": paths, "query": query, "body": body}
        return (await self._call(SECRETS_SET, name=name, value=value, **scope)).secrets

    async def secrets_unset(self, name: str) -> list[n.SecretStatus]:
        """Remove a secret."""
        return (await self._call(SECRETS_UNSET, name=name)).secrets

    async def secrets_in_files(self) -> list[n.KeyStatus]:
        """The keys of the .env files, without their values."""
        return (await self._call(SECRETS_LIST)).keys

    async def secrets_bind(
        self, name: str, *hosts: str, headers: Sequence[str] = (), query: bool = False, body: bool = False
    ) -> list[n.KeyStatus]:
        """Let a key of a .env file go to these hosts. It is remembered for the folder."""
        scope = {"hosts": hosts, "headers": headers, "query": query, "body": body}
        return (await self._call(SECRETS_BIND, name=name, **scope)).keys

    async def secrets_reveal(self, name: str) -> list[n.KeyStatus]:
        """Let the code read a key of a .env file. It is remembered for the folder."""
        return (await self._call(SECRETS_REVEAL, name=name)).keys

    async def secrets_forget(self, name: str) -> list[n.KeyStatus]:
        """Undo the binding or revealing of a key."""
        return (await self._call(SECRETS_FORGET, name=name)).keys

    async def diff(self, *paths: str) -> Diff:
        """The changes that wait for review."""
        return await self._call(DIFF, paths=paths)

    async def apply(self, *paths: str, force: bool = False, as_shown: str | None = None) -> ReviewResult:
        """Write reviewed changes to the real folder. `as_shown` is a diff's token."""
        return await self._call(APPLY, paths=paths, force=force, as_shown=as_shown)

    async def discard(self, *paths: str, as_shown: str | None = None) -> ReviewResult:
        """Drop changes that wait for review."""
        return await self._call(DISCARD, paths=paths, as_shown=as_shown)

    async def mount(
        self,
        source: str | None = None,
        *,
        target: str | None = None,
        mode: Literal["ro", "rw"] = "ro",
        remove: bool = False,
    ) -> list[m.MountInfo]:
        """Share a path with this folder's sandboxes, from their next start. With none, list them."""
        fields = {"folder": (await self._call(STATUS)).workspace, "source": source, "target": target}
        return (await self._session.invoke(MOUNT, {**fields, "mode": mode, "remove": remove})).mounts


class Policy(Base):
    net_status = blocking(AsyncPolicy.net_status)
    net_log = blocking(AsyncPolicy.net_log)
    net_suggest = blocking(AsyncPolicy.net_suggest)
    net_allow = blocking(AsyncPolicy.net_allow)
    net_revoke = blocking(AsyncPolicy.net_revoke)
    net_deny = blocking(AsyncPolicy.net_deny)
    net_lock = blocking(AsyncPolicy.net_lock)
    net_request = blocking(AsyncPolicy.net_request)
    net_grant = blocking(AsyncPolicy.net_grant)
    net_reject = blocking(AsyncPolicy.net_reject)
    net_grants = blocking(AsyncPolicy.net_grants)
    net_link = blocking(AsyncPolicy.net_link)
    net_unlink = blocking(AsyncPolicy.net_unlink)
    secrets_list = blocking(AsyncPolicy.secrets_list)
    secrets_set = blocking(AsyncPolicy.secrets_set)
    secrets_unset = blocking(AsyncPolicy.secrets_unset)
    secrets_in_files = blocking(AsyncPolicy.secrets_in_files)
    secrets_bind = blocking(AsyncPolicy.secrets_bind)
    secrets_reveal = blocking(AsyncPolicy.secrets_reveal)
    secrets_forget = blocking(AsyncPolicy.secrets_forget)
    diff = blocking(AsyncPolicy.diff)
    apply = blocking(AsyncPolicy.apply)
    discard = blocking(AsyncPolicy.discard)
    mount = blocking(AsyncPolicy.mount)
