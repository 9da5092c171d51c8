"""The keys in a sandbox's .env files: where each may be sent, and the notice that explains them when first read."""

import asyncio
import functools
from collections.abc import Callable

from ...egress.vault import Secret
from ...hostfs import inotify
from ...planning.masking import MaskedFile, MaskedFiles
from ...policy.credential_files import CredentialKind
from ...policy.dotenv import Key
from ...policy.secrets import SecretScope, known_scope, read_value
from ...text import some_of

_NOWHERE = SecretScope(())
_MAX_NAMES = 100


def scope_of(key: Key, masked: MaskedFiles) -> SecretScope | None:
    """Return where a key's value may go, or None if the code may read it."""
    choice = masked.choices.get(key.name)
    if choice and not choice.scope:
        return None
    scope = choice.scope if choice else known_scope(key.name)
    return scope if scope and can_be_sent(key) else _NOWHERE


def can_be_sent(key: Key) -> bool:
    """Return True if the key's value can be put into an HTTP request."""
    try:
        read_value(key.value)
    except ValueError:
        return False
    return True


def for_vault(masked: MaskedFiles) -> dict[str, tuple[str, Secret]]:
    """List the keys that are not revealed, by placeholder."""
    return {
        key.placeholder: (key.name, Secret(scope, key.value.strip(), file.name))
        for file in masked.needed
        for key in file.keys
        if (scope := scope_of(key, masked))
    }


class FirstReads:
    """Tells the user about each masked file once, when the code first reads it."""

    def __init__(self, notify: Callable[[str], object], sandbox: str) -> None:
        self._notify = notify
        self._sandbox = sandbox
        self._explained: set[str] = set()
        self._watches: dict[str, int] = {}
        self._has_explained_keys = False

    def watch(self, masked: MaskedFiles) -> None:
        """Watch the stand-ins that have not been read yet."""
        for file in masked.needed:
            if file.path not in self._explained:
                on_read = functools.partial(self._explain, file, masked)
                if (watch := _read_watcher(asyncio.get_running_loop()).watch(file.stand_in, on_read)) is not None:
                    self._watches[file.path] = watch

    def explain_unwatched(self, masked: MaskedFiles) -> None:
        """Explain the files whose reads cannot be watched, as on another machine. Call it before the code runs."""
        for file in masked.needed:
            if file.path not in self._watches and ".ipynb_checkpoints/" not in file.name:
                self._explain(file, masked)

    def close(self) -> None:
        while self._watches:
            _read_watcher(asyncio.get_running_loop()).unwatch(self._watches.popitem()[1])

    def _explain(self, file: MaskedFile, masked: MaskedFiles) -> None:
        if file.path not in self._explained and file.is_needed:
            self._explained.add(file.path)
            if text := explanation(file, masked, self._sandbox, is_brief=self._has_explained_keys):
                self._has_explained_keys |= bool(file.keys)
                self._notify(text)


def explanation(file: MaskedFile, masked: MaskedFiles, sandbox: str, is_brief: bool) -> str | None:
    """Return one line on what the code saw in place of a file and what the user can do, or None if none is needed."""
    if file.kind not in (CredentialKind.DOTENV, CredentialKind.TEMPLATE):
        entry = file.name.rpartition("/")[2] if file.name.startswith("/") else file.name
        hint = f'To show the file as it is, add "{entry}" to `unprotect` in sandbox.toml and restart the kernel.'
        if file.kind is CredentialKind.SETTINGS:
            return f"The logins in {file.name} are hidden from the code. {hint}"
        return f"{file.name} holds credentials, and is hidden from the code. {hint}"
    scopes = {key.name: scope for key in file.keys if (scope := scope_of(key, masked))}
    if not scopes:
        return None
    if is_brief:
        return f"In {file.name} these are placeholders too: {some_of(list(scopes), _MAX_NAMES)}."
    parts = [f"The keys in {file.name} are placeholders here, so that the code cannot read them."]
    sent = [f"{name} for {str(scope.hosts[0]).removesuffix(':443')}" for name, scope in scopes.items() if scope.hosts]
    if sent:
        parts.append(f"The real value is sent only to its own host, once that is allowed: {some_of(sent, _MAX_NAMES)}.")
    if unbound := [name for name, scope in scopes.items() if not scope.hosts]:
        parts.append(f"No host is set for {some_of(unbound, _MAX_NAMES)}.")
    parts.append(
        "Under Keys in the Sandbox panel you can set a key's hosts, or reveal it, as a database password needs. "
        f"In a terminal, run `jupyter sandbox secrets bind {sandbox} NAME HOST` or "
        f"`jupyter sandbox secrets reveal {sandbox} NAME`."
    )
    return " ".join(parts)


class _ReadWatcher:
    """One inotify queue for all of a gateway's stand-ins, since a user may have only a few queues."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._inotify = inotify.Inotify()
        self._callbacks: dict[int, Callable[[], None]] = {}
        if self._inotify.descriptor >= 0:
            loop.add_reader(self._inotify.descriptor, self._dispatch)

    def watch(self, path: str, on_read: Callable[[], None]) -> int | None:
        watch = self._inotify.watch(path, inotify.ACCESS | inotify.ONE_SHOT)
        if watch is not None:
            self._callbacks[watch] = on_read
        return watch

    def unwatch(self, watch: int) -> None:
        if self._callbacks.pop(watch, None):
            self._inotify.unwatch(watch)

    def _dispatch(self) -> None:
        for event in self._inotify.events():
            if (on_read := self._callbacks.pop(event.watch, None)) and event.flags & inotify.ACCESS:
                on_read()


_read_watcher = functools.lru_cache(1)(_ReadWatcher)
