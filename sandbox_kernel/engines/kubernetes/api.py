"""Calls to the API server, with the official client's credentials and connections. Every call blocks.

Request and reply bodies are plain dictionaries. The client's typed models would cost each gateway a second and 20 MiB.
"""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from ...api.paths import digest
from ...errors import SandboxError
from ...policy.regions import needs_tls
from ...text import printable
from ..base import EngineUnavailable
from .kubeconfig import SERVICE_ACCOUNT, ClusterAccess

Json = dict[str, Any]

PODS, CLAIMS, EVENTS, POLICIES = "pods", "persistentvolumeclaims", "events", "networkpolicies"
TIMEOUT = 30
ROLE_HINT = "Bind the account to the Role in deploy/kubernetes/role.yaml, in that namespace."

_KEYS_FOLDER = "kubernetes-keys"
"""Where the client unpacks a kubeconfig's keys, inside the gateway's private folder."""
_RELOAD_AFTER = 300
_REQUIRED_PACKAGES = ("kubernetes", "aiohttp")
_clients_lock = threading.Lock()


class ApiRefused(EngineUnavailable):
    """The API server answered with an error status."""

    def __init__(self, status: int, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.status = status


@dataclass(frozen=True)
class ApiCredentials:
    """What is needed to open a connection to the API server without the official client."""

    headers: dict[str, str]
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None


@dataclass(frozen=True)
class _Client:
    configuration: Any
    pool: Any
    tls: ssl.SSLContext
    stamps: list[int]
    expires: float


_clients: dict[tuple[ClusterAccess, Path], _Client] = {}


def require_client() -> None:
    """Raise SandboxError if the `kubernetes` extra is not installed."""
    if missing := [name for name in _REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        hint = f"Run `{sys.executable} -m pip install 'sandbox-kernel[kubernetes]'`."
        raise SandboxError("missing_extra", f'engine = "kubernetes" needs the `{missing[0]}` package.', hint)


def forget_keys() -> None:
    """Drop the loaded clients, and delete the keys that they unpacked."""
    with _clients_lock:
        for _, folder in _clients:
            shutil.rmtree(folder / _KEYS_FOLDER, ignore_errors=True)
        _clients.clear()


@dataclass(frozen=True)
class ClusterApi:
    """The API of one namespace. `get`, `patch` and `delete` do not raise for an object that is missing."""

    access: ClusterAccess
    folder: Path

    def url(self, kind: str, *below: str) -> str:
        group = "apis/networking.k8s.io/v1" if kind == POLICIES else "api/v1"
        parts = (quote(part, safe="") for part in (self.access.namespace, kind, *below))
        return f"{self.access.server}/{group}/namespaces/{'/'.join(parts)}"

    def get(self, kind: str, name: str) -> Json | None:
        return self._call_if_found("GET", self.url(kind, name))

    def items(self, kind: str, **query: str) -> list[Json]:
        return list(self._call("GET", f"{self.url(kind)}?{urlencode(query)}")["items"])

    def create(self, kind: str, body: Json) -> Json:
        return self._call("POST", self.url(kind), body)

    def patch(self, kind: str, name: str, body: Json) -> Json | None:
        return self._call_if_found("PATCH", self.url(kind, name), body)

    def delete(self, kind: str, name: str) -> None:
        self._call_if_found("DELETE", self.url(kind, name))

    def credentials(self) -> ApiCredentials:
        client = self._client()
        settings = client.configuration
        return ApiCredentials(self._headers(client), client.tls, settings.tls_server_name, settings.proxy)

    def refusal(self, status: int, message: str) -> ApiRefused:
        """Build the error for a refusal, with a hint that fits the server's message."""
        if status == 401:
            hint = "Log in again, and check that `kubectl get pods` works with the same kubeconfig."
            return ApiRefused(status, printable(f"Kubernetes at {self.access.server} refused the credentials."), hint)
        hint = "Correct that in the cluster, or under [kubernetes] in sandbox.toml."
        if "PodSecurity" in message:
            hint = 'isolation = "interface" needs a namespace whose Pod Security level is `privileged`.'
        elif "quota" in message:
            hint = "End some sandboxes, lower `memory`, `cpus` or `storage`, or have the namespace's quota raised."
        elif "RuntimeClass" in message:
            hint = "`runtime` must be one of `kubectl get runtimeclass`."
        elif status == 403 and " cannot " in message:
            hint = ROLE_HINT
        return ApiRefused(status, f"Kubernetes refused, in {self.access}: {printable(message, 600).rstrip('.')}.", hint)

    def unreachable(self, error: BaseException) -> EngineUnavailable:
        cause = printable(str(error) or type(error).__name__, 300)
        return EngineUnavailable(
            f"Kubernetes at {printable(self.access.server)} cannot be reached: {cause}.",
            "Check that `kubectl get pods` works with the same kubeconfig.",
        )

    def _call_if_found(self, method: str, url: str, body: Json | None = None) -> Json | None:
        try:
            return self._call(method, url, body)
        except ApiRefused as refusal:
            if refusal.status != 404:
                raise
        return None

    def _call(self, method: str, url: str, body: Json | None = None) -> Json:
        client = self._client()
        import urllib3

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {**self._headers(client), "Content-Type": kind, "Accept": "application/json"}
        # A POST is safe to repeat too, since it names the object that it creates.
        retries = urllib3.Retry(
            4, connect=1, read=1, other=0, redirect=False, allowed_methods=None, raise_on_status=False
        )
        data = None if body is None else json.dumps(body)
        try:
            response = client.pool.request(method, url, body=data, headers=headers, timeout=TIMEOUT, retries=retries)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self.unreachable(getattr(error, "reason", None) or error) from None
        answer = None
        with contextlib.suppress(ValueError):
            answer = json.loads(response.data)
        if response.status < 300 and isinstance(answer, dict):
            return answer
        message = answer.get("message") if isinstance(answer, dict) else None
        raise self.refusal(
            response.status, str(message or f"status {response.status}, in a reply that is not from an API server")
        )

    def _headers(self, client: _Client) -> dict[str, str]:
        """Return the authorization header. The client renews a token that has expired."""
        found = client.configuration.auth_settings().get("BearerToken")
        return {"Authorization": found["value"].strip()} if found else {}

    def _client(self) -> _Client:
        """Return the cached client. Load it again if it is old or a kubeconfig has changed."""
        stamps = [os.stat(path).st_mtime_ns for path in self.access.files.split(":") if os.path.exists(path)]
        with _clients_lock:
            key = (self.access, self.folder)
            client = _clients.get(key)
            if not client or client.stamps != stamps or time.monotonic() > client.expires:
                client = _clients[key] = _load(self.access, self.folder, stamps)
        return client


def _load(access: ClusterAccess, folder: Path, stamps: list[int]) -> _Client:
    require_client()
    from kubernetes.client import Configuration, rest

    settings = Configuration(proxy="", connection_pool_maxsize=64)
    try:
        if access.files:
            _from_kubeconfig(access, folder, settings)
        else:
            _from_account(access, settings)
        tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' own authorities predate it
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except Exception as error:  # the client can raise any exception for a malformed file
        raise EngineUnavailable(
            printable(f"The credentials in {access.files or SERVICE_ACCOUNT} cannot be used: {type(error).__name__}."),
            "Check that `kubectl get pods` works with them, and that the files which they name are there.",
        ) from None
    if not (settings.verify_ssl and access.server.startswith("https://")):
        if needs_tls(f"tcp://{urlsplit(access.server).netloc}"):
            raise EngineUnavailable(
                printable(
                    f"The kubeconfig does not verify {access.server}, so anybody on the network could impersonate it."
                ),
                "Give it an https:// address and a certificate-authority, with no insecure-skip-tls-verify.",
            )
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    pool = rest.RESTClientObject(settings).pool_manager
    return _Client(settings, pool, tls, stamps, time.monotonic() + _RELOAD_AFTER)


def _from_kubeconfig(access: ClusterAccess, folder: Path, settings: Any) -> None:
    from kubernetes.config import kube_config

    merged = kube_config.KubeConfigMerger(access.files).config
    our_env = [{"name": name, "value": value} for name, value in (("HOME", access.home), ("PATH", access.programs))]
    for user in merged.value["users"]:
        if plugin := (user.value.get("user") or {}).get("exec"):  # the gateway has no such variables of its own
            plugin["env"] = [*(entry for entry in our_env if entry["value"]), *(plugin.get("env") or ())]
    keys = folder / _KEYS_FOLDER
    keys.mkdir(0o700, exist_ok=True)
    loader = kube_config.KubeConfigLoader(merged, access.context, config_base_path=None, temp_file_path=str(keys))
    loader.load_and_set(settings)
    if settings.host != access.server:  # the file has changed, and these are another server's credentials
        raise LookupError


def _from_account(access: ClusterAccess, settings: Any) -> None:
    from kubernetes.config import incluster_config

    address = urlsplit(access.server)
    env = {"KUBERNETES_SERVICE_HOST": address.hostname, "KUBERNETES_SERVICE_PORT": str(address.port)}
    loader = incluster_config.InClusterConfigLoader(
        str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt"), environ=env
    )
    loader.load_and_set(settings)


@dataclass(frozen=True)
class CleanupNote:
    """A file in the gateway's folder that records an object in the cluster, so that a sweep can delete it.

    Write the note before creating the object. Later versions read it, so its name and keys are fixed.
    """

    api: ClusterApi
    kind: str
    """"pod", "listener" (the canary pod) or "claim"."""
    name: str

    @property
    def path(self) -> Path:
        access = self.api.access
        return self.api.folder / f"kubernetes-{self.kind}-{self.name}-{digest(access.server, access.namespace)}"

    def write(self, discarded: list[str] | None = None) -> None:
        record = {"access": dataclasses.asdict(self.api.access), "name": self.name, "discarded": discarded or []}
        temporary = self.path.with_name(f".{self.path.name}")
        temporary.write_text(json.dumps(record))
        temporary.replace(self.path)

    def discarded(self) -> list[str]:
        """Return the volumes that are still to be removed from a claim."""
        with contextlib.suppress(FileNotFoundError):
            return list(json.loads(self.path.read_text())["discarded"])
        return []

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def find_notes(folder: Path, kind: str, name: str | None = None) -> Iterator[CleanupNote]:
    """Yield the notes of this kind in a gateway's folder, or only those for one name."""
    for path in list(folder.glob(f"kubernetes-{kind}-{name or '*'}-*")):
        with contextlib.suppress(FileNotFoundError):
            record = json.loads(path.read_text())
            if name in (None, record["name"]):
                yield CleanupNote(ClusterApi(ClusterAccess(**record["access"]), folder), kind, record["name"])
