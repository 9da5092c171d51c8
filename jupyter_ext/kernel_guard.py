"""Keeping the server from starting an unsandboxed kernel that the user did not choose."""

import asyncio
import base64
import inspect
import json
import logging
import os
import posixpath
from collections.abc import Callable
from typing import Any

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_core.utils import ensure_async
from tornado import web

from sandbox_kernel import client
from sandbox_kernel.client.kernel import BUILT_IN, PROVISIONER
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.settings_files import is_sandbox_only
from sandbox_kernel.store.notebooks import NotebookRecords
from sandbox_kernel.store.store import Store
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import printable, quoted

After = Callable[[Any], None]
Watcher = Callable[..., After]
"""Called with a method's arguments before it runs. What it returns is called with the result."""


def is_sandboxed(spec: Any) -> bool:
    return bool(spec.metadata.get("kernel_provisioner", {}).get("provisioner_name") == PROVISIONER)


def refuse_other_kernels(server: Any) -> None:
    """`allowed_kernelspecs` would only hide them."""
    specs, kernels = server.kernel_spec_manager, server.kernel_manager
    get_spec, list_specs, start = specs.get_kernel_spec, specs.get_all_specs, kernels.start_kernel

    def get_kernel_spec(name: str, *arguments: Any, **options: Any) -> Any:
        if not is_sandboxed(spec := get_spec(name, *arguments, **options)):
            raise NoSuchKernel(name)
        return spec

    def get_all_specs() -> dict[str, Any]:
        return {name: entry for name, entry in list_specs().items() if _sandboxed_spec(server, name)}

    async def start_kernel(*, kernel_name: str | None = None, **options: Any) -> Any:
        if not _sandboxed_spec(server, name := kernel_name or kernels.default_kernel_name):
            message = f"{quoted(name)} is not a sandboxed kernel, and sandbox.toml sets sandbox_only."
            raise web.HTTPError(403, f"{message} Pick Sandboxed Python.")
        # Jupyter takes any path, and its folder becomes the workspace.
        if posixpath.normpath(str(options.get("path") or "").strip("/")).split("/")[0] == "..":
            message = f"{quoted(options['path'])} is outside the server's root, and sandbox.toml sets sandbox_only."
            raise web.HTTPError(403, f"{message} Give a path with no .. in it.")
        return await ensure_async(start(kernel_name=name, **options))

    specs.get_kernel_spec, specs.get_all_specs, kernels.start_kernel = get_kernel_spec, get_all_specs, start_kernel
    if not _sandboxed_spec(server, kernels.default_kernel_name):
        kernels.default_kernel_name = BUILT_IN


class KernelChoices:
    """A notebook that a guest may have written opens on a sandboxed kernel, until the user changes that."""

    def __init__(self, server: Any, store: Store, marks: GuestWriteHistory) -> None:
        self._server = server
        self._root = server.root_dir
        self._marks = marks
        self._notebooks = NotebookRecords(store, marks, BUILT_IN)
        sessions = self._sessions = server.session_manager
        self._start, self._update = sessions.start_kernel_for_session, sessions.update_session
        sessions.start_kernel_for_session, sessions.update_session = self._start_kernel, self._update_session

    def add(self, contents: Any, root: str) -> None:
        self._root = root
        watchers: dict[str, Watcher] = {
            "get": lambda *_, **__: self._correct_model,
            "save": self._saving,
            "copy": self._copying,
            "rename": self._renaming,
            "delete": lambda path, *_, **__: lambda _: self._notebooks.forget(self._file(path)),
        }
        for name, watcher in watchers.items():
            setattr(contents, name, _watched(getattr(contents, name), watcher))

    def required(self, path: str) -> str | None:
        """The sandboxed kernel that a notebook opens on, or None if it may name its own."""
        try:
            return self._required(path)
        except SandboxError as error:
            raise web.HTTPError(503, printable(f"{error.message} {error.hint}")) from None

    def _required(self, path: str) -> str | None:
        """Do the same, but raise SandboxError if no record can be read."""
        kernel = self._notebooks.required(self._file(path))
        return kernel and (kernel if _sandboxed_spec(self._server, kernel) else BUILT_IN)

    def has_run_sandboxed(self, path: str) -> bool:
        return self._notebooks.has_run_sandboxed(self._file(path))

    def flush(self) -> None:
        """Store the choices that could not be stored when they were made."""
        self._notebooks.flush()

    def _required_at_worst(self, path: str) -> str | None:
        try:
            return self._required(path)
        except SandboxError:
            return BUILT_IN

    def _correct_model(self, model: dict[str, Any]) -> None:
        if model.get("type") != "notebook" or not model.get("content"):
            return
        if not isinstance(model["content"].get("metadata"), dict):
            model["content"]["metadata"] = {}
        metadata = model["content"]["metadata"]
        named = _kernel_name(metadata)
        try:
            # Even in place of another sandboxed kernel, whose profile may be looser.
            required = self._required(model["path"])
            has_run_sandboxed = bool(required) and self.has_run_sandboxed(model["path"])
        except SandboxError:  # it may well be the user's, so it is left as it is, and its start is refused
            return
        if not (required and named != required and (spec := _sandboxed_spec(self._server, required))):
            return
        # One in another language is left as it is. Its start is refused instead, with the reason.
        other = _spec(self._server, named)
        is_foreign = other and not is_sandboxed(other) and other.language.lower() != spec.language.lower()
        if not is_foreign or has_run_sandboxed:
            text = "%s names the kernel %s, but sandboxed code may have written that. It opens on %s."
            self._server.log.warning(text, quoted(model["path"]), quoted(named), required)
            metadata["kernelspec"] = {"name": required, "display_name": spec.display_name, "language": spec.language}

    def _saving(self, model: dict[str, Any], path: str = "", *_: Any, **__: Any) -> After:
        """A new notebook that comes from the browser, by New, Save As or an upload, names the user's choice."""
        is_new = not os.path.lexists(self._file(path))
        kernel = _uploaded_kernel_name(model, path) if is_new else None
        return lambda _: None if kernel is None else self._record(path, kernel)

    def _copying(self, from_path: str, *_: Any, **__: Any) -> After:
        required = self._required_at_worst(from_path)
        return lambda copy: self._record(copy["path"], required) if required and copy["type"] == "notebook" else None

    def _renaming(self, old_path: str, new_path: str, *_: Any, **__: Any) -> After:
        old = self._file(old_path)
        is_watched = os.path.isfile(old) and self._marks.windows_around(old) and old.endswith(".ipynb")
        required = self._required_at_worst(old_path)

        def after(_: object) -> None:
            self._notebooks.move(old, self._file(new_path))
            if is_watched:  # its times no longer tell who wrote it
                self._record(new_path, required or "")

        return after

    async def _start_kernel(
        self,
        session_id: str,
        path: str | None,
        name: str | None,
        type: str | None,
        kernel_name: str | None,
        **more: Any,
    ) -> Any:
        kernel = kernel_name or self._server.kernel_manager.default_kernel_name
        # JupyterLab opens a session under a made-up path in the notebook's folder, and renames it afterwards.
        paths = [path, posixpath.join(posixpath.dirname(path), name or "")] if path else []
        is_a_change = any(session["id"] == session_id for session in await self._sessions.list_sessions())
        if not (is_a_change or _sandboxed_spec(self._server, kernel)):
            for notebook in paths:
                self._refuse_if_a_guests(notebook, kernel)
        kernel_id = await self._start(session_id, path, name, type, kernel_name, **more)
        for notebook in dict.fromkeys(paths) if type == "notebook" else ():
            if os.path.isfile(self._file(notebook)):
                await asyncio.to_thread(self._record, notebook, kernel)
        return kernel_id

    def _refuse_if_a_guests(self, notebook: str, kernel: str) -> None:
        refusal = f"so it does not open on the unsandboxed kernel {quoted(kernel)}."
        try:
            is_a_guests = self._required(notebook)
        except SandboxError as error:
            message = f"It cannot be checked whether sandboxed code wrote {quoted(notebook)}, {refusal}"
            raise web.HTTPError(403, printable(f"{message} {error.message} {error.hint}")) from None
        if is_a_guests:
            hint = "Start it on Sandboxed Python. To leave the sandbox, change kernel then."
            raise web.HTTPError(403, f"Sandboxed code may have written {quoted(notebook)}, {refusal} {hint}")

    async def _update_session(self, session_id: str, **changes: Any) -> None:
        await self._update(session_id, **changes)
        session = await self._sessions.get_session(session_id=session_id)
        if session["type"] == "notebook":
            await asyncio.to_thread(self._record, session["path"], session["kernel"]["name"])

    def _record(self, path: str, kernel: str) -> None:
        self._notebooks.record(self._file(path), kernel, bool(_sandboxed_spec(self._server, kernel)))

    def _file(self, path: str) -> str:
        """By its own name, even if it is a link: a guest could point it at a notebook that is the user's."""
        folder, name = os.path.split(os.path.join(self._root, path.strip("/")))
        return os.path.join(os.path.realpath(folder), name)


def _kernel_name(metadata: Any) -> str:
    spec = metadata.get("kernelspec")
    return str(spec.get("name") or "") if isinstance(spec, dict) else ""


def _uploaded_kernel_name(model: dict[str, Any], path: str) -> str | None:
    """None if this is not a whole notebook."""
    try:
        notebook = model["content"]
        if model["type"] != "notebook":
            if not path.endswith(".ipynb") or model.get("format") != "base64" or "chunk" in model:
                return None
            notebook = json.loads(base64.b64decode(notebook))
        return _kernel_name(notebook["metadata"])
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return None


def _spec(server: Any, name: str) -> Any:
    try:
        spec = server.kernel_spec_manager.get_kernel_spec(name) if name else None
    except (KeyError, ValueError, OSError):
        return None
    if inspect.iscoroutine(spec):  # a remote gateway's, which no provisioner of ours starts
        spec.close()
        return None
    return spec


def _sandboxed_spec(server: Any, name: str) -> Any:
    spec = _spec(server, name)
    return spec if spec and is_sandboxed(spec) else None


def _watched(method: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    """A contents manager's method may or may not be a coroutine."""

    def now(*arguments: Any, **options: Any) -> Any:
        after = watcher(*arguments, **options)
        after(result := method(*arguments, **options))
        return result

    async def later(*arguments: Any, **options: Any) -> Any:
        after = watcher(*arguments, **options)
        after(result := await method(*arguments, **options))
        return result

    return later if inspect.iscoroutinefunction(method) else now


_POLL_SECONDS = 5


async def follow_sandbox_only(server: Any, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
    """Wait until a settings file sets `sandbox_only`, then refuse other kernels and say what needs a restart."""
    caller = client.base_caller()
    while not await asyncio.to_thread(is_sandbox_only, caller):
        await asyncio.sleep(_POLL_SECONDS)
    refuse_other_kernels(server)
    log.warning(
        "sandbox.toml now sets sandbox_only, so only sandboxed kernels start. "
        "Restart Jupyter to turn its terminals off and end the other kernels."
    )
