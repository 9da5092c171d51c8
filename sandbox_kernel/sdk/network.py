"""SDK methods for network rules, secrets and ports."""

from collections.abc import Sequence
from typing import Literal

from ..api import network as n
from ..api import ports as p
from ..api.lifecycle import STATUS
from .base import AsyncBase, Base, blocking


class AsyncNetwork(AsyncBase):
    async def net_status(self) -> n.NetStatus:
        """Return the sandbox's current network rules, its open connections and its access requests."""
        return await self._call(n.NET_STATUS)

    async def net_log(self, limit: int = 1000) -> list[n.LogEntry]:
        """Return the latest `limit` entries of the connection log, for allowed and blocked connections."""
        return (await self._call(n.NET_LOG, limit=limit)).entries

    async def net_suggest(self) -> n.Suggestion:
        """Draft a profile from the connection log. The result's `toml` is text for sandbox.toml."""
        return await self._call(n.NET_SUGGEST)

    async def net_allow(self, *rules: str, scope: Literal["sandbox", "folder"] = "sandbox") -> n.NetChange:
        """Allow hosts, with immediate effect, and return the new status.

        - `rules`: such as `"example.org"`, `"*.example.org:8443"` or the preset `"@pip"`.
        - `scope`: `"sandbox"` for this sandbox only, or `"folder"` for all sandboxes of its folder and profile, later
          ones included.

        Raises `above_ceiling`, `above_parent`, `denied` or `locked` if a rule cannot be allowed.
        """
        return await self._call(n.NET_ALLOW, rules=rules, scope=scope)

    async def net_revoke(self, *rules: str) -> n.NetChange:
        """Take rules away from this sandbox, close their connections, and return the new status.

        A revoked rule acts as a deny rule until you allow it again.
        """
        return await self._call(n.NET_REVOKE, rules=rules)

    async def net_deny(self, *rules: str) -> n.NetChange:
        """Revoke rules as `net_revoke` does, and also remove the folder's grants of them."""
        return await self._call(n.NET_DENY, rules=rules)

    async def net_lock(self) -> n.NetChange:
        """Take the whole network away from this sandbox, and return the new status. This cannot be undone."""
        return await self._call(n.NET_LOCK)

    async def net_request(self, rule: str, reason: str = "") -> n.NetChange:
        """Ask the user to allow a rule, as the sandbox's own code can. Return the new status at once.

        `reason` is shown with the request. Raises `rejected` if the user has rejected that rule before.
        """
        return await self._call(n.NET_REQUEST, rule=rule, reason=reason)

    async def net_grant(self, rule: str, scope: Literal["once", "sandbox", "folder"] = "sandbox") -> n.NetChange:
        """Grant the request for a rule, and return the new status.

        - `rule`: the rule that was requested.
        - `scope`: `"once"` lets through the connections that are waiting, or else the next one. `"sandbox"` and
          `"folder"` are as for `net_allow`.

        Raises `no_request` if that rule was not requested.
        """
        return await self._call(n.NET_GRANT, rule=rule, scope=scope)

    async def net_reject(self, rule: str) -> n.NetChange:
        """Reject the request for a rule, and return the new status. The sandbox cannot ask for it again.

        Raises `no_request` if that rule was not requested.
        """
        return await self._call(n.NET_REJECT, rule=rule)

    async def net_grants(self, remove: Sequence[str] = ()) -> list[n.FolderGrant]:
        """Return the rules that were granted for this sandbox's folder, after removing those in `remove`."""
        folder = (await self._call(STATUS)).workspace
        return (await self._session.invoke(n.NET_GRANTS, {"folder": folder, "remove": remove})).grants

    async def net_link(self, target: str | AsyncBase | Base, port: int) -> n.NetChange:
        """Let this sandbox connect to a port of another sandbox, and return the new status.

        - `target`: the other sandbox, or its name or id.
        - `port`: a port that a server in it listens on.

        The host name to connect to is the `host` in the other sandbox's status.
        """
        return await self._call(n.NET_LINK, target=getattr(target, "id", target), port=port)

    async def net_unlink(self, target: str | AsyncBase | Base, port: int | None = None) -> n.NetChange:
        """Remove the peer link to a port of `target`, or all links to it, and close their connections.

        Returns the new status. Raises `no_such_link` if there is no such link.
        """
        return await self._call(n.NET_UNLINK, target=getattr(target, "id", target), port=port)

    async def secrets_list(self) -> list[n.SecretStatus]:
        """Return the sandbox's secrets, without their values."""
        return (await self._call(n.SECRETS_LIST)).secrets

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
        """Give the sandbox a key that it can use but not read, and return all its secrets.

        The code sees a placeholder. The real value replaces it in requests to the secret's hosts.

        - `name`: the environment variable that holds the placeholder.
        - `value`: the real key.
        - `hosts`: where the value may be sent. Without hosts, only the value of an existing secret changes.
        - `headers`: headers that may carry it, besides the usual credential headers.
        - `methods`, `paths`: send it only in requests with these methods, and at or below these paths.
        - `query`, `body`: also replace the placeholder in the URL's query, or in the request's body.
        """
        scope = {"hosts": hosts, "headers": headers, "methods": methods, "paths": paths, "query": query, "body": body}
        return (await self._call(n.SECRETS_SET, name=name, value=value, **scope)).secrets

    async def secrets_unset(self, name: str) -> list[n.SecretStatus]:
        """Remove a secret, and return those that remain. Raises `no_secret` if there is no such secret."""
        return (await self._call(n.SECRETS_UNSET, name=name)).secrets

    async def secrets_in_files(self) -> list[n.KeyStatus]:
        """Return the keys that were found in the workspace's .env files, without their values."""
        return (await self._call(n.SECRETS_LIST)).keys

    async def secrets_bind(
        self, name: str, *hosts: str, headers: Sequence[str] = (), query: bool = False, body: bool = False
    ) -> list[n.KeyStatus]:
        """Let a key from a .env file be sent to some hosts, and return all such keys.

        - `name`: the key's name in the file.
        - `hosts`: where its value may be sent. These hosts are also allowed.
        - `headers`, `query`, `body`: as for `secrets_set`.

        The choice is remembered for the folder.
        """
        scope = {"hosts": hosts, "headers": headers, "query": query, "body": body}
        return (await self._call(n.SECRETS_BIND, name=name, **scope)).keys

    async def secrets_reveal(self, name: str) -> list[n.KeyStatus]:
        """Let the sandbox's code read the real value of a key from a .env file, and return all such keys.

        The choice is remembered for the folder.
        """
        return (await self._call(n.SECRETS_REVEAL, name=name)).keys

    async def secrets_forget(self, name: str) -> list[n.KeyStatus]:
        """Undo `secrets_bind` or `secrets_reveal` for a key, and return all keys from .env files."""
        return (await self._call(n.SECRETS_FORGET, name=name)).keys

    async def ports(self) -> p.Ports:
        """Return the ports that are listening in the sandbox, its previews and its exposed ports."""
        return await self._call(p.PORTS)

    async def preview(self, port: int, *, public: bool = False, lifetime: str | None = None) -> p.Preview:
        """Give a web server in the sandbox an address that a browser can open.

        - `port`: the port that the server listens on.
        - `public`: make a URL that other people can open. It needs `public_domain` in sandbox.toml, or
          `no_public_domain` is raised.
        - `lifetime`: a time such as `"1h"`. By default the preview lasts as long as the sandbox.

        Returns the preview, with `url` for a browser and `path_url` for a program.
        """
        return await self._call(p.PREVIEW, port=port, public=public, lifetime=lifetime)

    async def unpreview(self, port: int) -> p.ClosedPort:
        """End the previews of a port, and close their connections.

        Raises `no_such_preview` if the port has none.
        """
        return await self._call(p.UNPREVIEW, port=port)

    async def expose(self, port: int, *, host_port: int | None = None) -> p.ExposedPort:
        """Forward a TCP port on this machine's 127.0.0.1 to a port in the sandbox.

        - `port`: the port on the sandbox's loopback address.
        - `host_port`: the port on this machine. The default is any free one.

        Returns the `host_port` and counts of connections. Call it again for current counts. Raises `in_use` if
        `host_port` is taken.
        """
        return await self._call(p.EXPOSE, port=port, host_port=host_port)

    async def unexpose(self, port: int) -> p.ClosedPort:
        """Stop forwarding to a port of the sandbox, and close its connections.

        Raises `no_such_port` if the port is not exposed.
        """
        return await self._call(p.UNEXPOSE, port=port)


class Network(Base):
    net_status = blocking(AsyncNetwork.net_status)
    net_log = blocking(AsyncNetwork.net_log)
    net_suggest = blocking(AsyncNetwork.net_suggest)
    net_allow = blocking(AsyncNetwork.net_allow)
    net_revoke = blocking(AsyncNetwork.net_revoke)
    net_deny = blocking(AsyncNetwork.net_deny)
    net_lock = blocking(AsyncNetwork.net_lock)
    net_request = blocking(AsyncNetwork.net_request)
    net_grant = blocking(AsyncNetwork.net_grant)
    net_reject = blocking(AsyncNetwork.net_reject)
    net_grants = blocking(AsyncNetwork.net_grants)
    net_link = blocking(AsyncNetwork.net_link)
    net_unlink = blocking(AsyncNetwork.net_unlink)
    secrets_list = blocking(AsyncNetwork.secrets_list)
    secrets_set = blocking(AsyncNetwork.secrets_set)
    secrets_unset = blocking(AsyncNetwork.secrets_unset)
    secrets_in_files = blocking(AsyncNetwork.secrets_in_files)
    secrets_bind = blocking(AsyncNetwork.secrets_bind)
    secrets_reveal = blocking(AsyncNetwork.secrets_reveal)
    secrets_forget = blocking(AsyncNetwork.secrets_forget)
    ports = blocking(AsyncNetwork.ports)
    preview = blocking(AsyncNetwork.preview)
    unpreview = blocking(AsyncNetwork.unpreview)
    expose = blocking(AsyncNetwork.expose)
    unexpose = blocking(AsyncNetwork.unexpose)
