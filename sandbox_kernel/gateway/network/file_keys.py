"""The keys of a sandbox's .env files: where each may go, and the line that explains them at the first read."""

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
_MOST_NAMES = 100


def scope_of(key: Key, masked: MaskedFiles) -> SecretScope | None:
    """Return where a key's value may go, or None if the code may read it."""
    choice = masked.choices.get(key.name)
    if choice and not choice.scope:
        return None
    scope = choice.scope if choice else known_scope(key.name)
    return scope if scope and can_be_sent(key) else _NOWHERE


def can_be_sent(key: Key) -> bool:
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

    def __init__(self, tell: Callable[[str], object], sandbox: str) -> None:
        self._tell = tell
        self._sandbox = sandbox
        self._told: set[str] = set()
        self._watches: dict[str, int] = {}
        self._has_explained_keys = False

    def watch(self, masked: MaskedFiles) -> None:
        """Watch the stand-ins that have not been read yet."""
        for file in masked.needed:
            if file.path not in self._told:
                on_read = functools.partial(self._explain, file, masked)
                if (watch := _reads(asyncio.get_running_loop()).watch(file.stand_in, on_read)) is not None:
                    self._watches[file.path] = watch

    def explain_unwatched(self, masked: MaskedFiles) -> None:
        """Where no read can be seen, as on another machine, tell before the code runs."""
        for file in masked.needed:
            if file.path not in self._watches and not file.name.count(".ipynb_checkpoints/"):
                self._explain(file, masked)

    def close(self) -> None:
        while self._watches:
            _reads(asyncio.get_running_loop()).unwatch(self._watches.popitem()[1])

    def _explain(self, file: MaskedFile, masked: MaskedFiles) -> None:
        if file.path not in self._told and file.is_needed:
            self._told.add(file.path)
            if text := explanation(file, masked, self._sandbox, is_brief=self._has_explained_keys):
                self._has_explained_keys |= bool(file.keys)
                self._tell(text)


def explanation(file: MaskedFile, masked: MaskedFiles, sandbox: str, is_brief: bool) -> str | None:
    """Say in one line what the code saw instead of a file, and what the user can do. None if nothing needs saying."""
    show = f'add "{file.name.rpartition("/")[2] if file.name.startswith("/") else file.name}" to `unprotect`'
    if file.kind not in (CredentialKind.DOTENV, CredentialKind.TEMPLATE):
        what = (
            f"The logins in {file.name} are"
            if file.kind is CredentialKind.SETTINGS
            else f"{file.name} holds credentials, and is"
        )
        return f"{what} hidden from the code. To show the file as it is, {show} in sandbox.toml and restart the kernel."
    scopes = {key.name: scope for key in file.keys if (scope := scope_of(key, masked))}
    if not scopes:
        return None
    if is_brief:
        return f"In {file.name} these are placeholders too: {some_of(list(scopes), _MOST_NAMES)}."
    parts = [f"The keys in {file.name} are placeholders here, so that the code cannot read them."]
    if sent := [
        f"{name} for {str(scope.hosts[0]).removesuffix(':443')}" for name, scope in scopes.items() if scope.hosts
    ]:
        parts.append(
            f"The real value is sent only to its own host, once that is allowed: {some_of(sent, _MOST_NAMES)}."
        )
    if unbound := [name for name, scope in scopes.items() if not scope.hosts]:
        parts.append(f"No host is set for {some_of(unbound, _MOST_NAMES)}.")
    parts.append(
        "Under Keys in the Sandbox panel you can set a key's hosts, or reveal it, as a database password needs. "
        f"In a terminal, run `jupyter sandbox secrets bind {sandbox} NAME HOST` or "
        f"`jupyter sandbox secrets reveal {sandbox} NAME`."
    )
    return " ".join(parts)


class _Reads:
    """One inotify queue for all of a gateway's stand-ins, since a user may have few."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._notices = inotify.Inotify()
        self._callbacks: dict[int, Callable[[], None]] = {}
        if self._notices.descriptor >= 0:
            loop.add_reader(self._notices.descriptor, self._deliver)

    def watch(self, path: str, on_read: Callable[[], None]) -> int | None:
        watch = self._notices.watch(path, inotify.ACCESS | inotify.ONE_SHOT)
        if watch is not None:
            self._callbacks[watch] = on_read
        return watch

    def unwatch(self, watch: int) -> None:
        if self._callbacks.pop(watch, None):
            self._notices.unwatch(watch)

    def _deliver(self) -> None:
        for event in self._notices.events():
            if (on_read := self._callbacks.pop(event.watch, None)) and event.flags & inotify.ACCESS:
                on_read()


_reads = functools.lru_cache(1)(_Reads)
