"""Keeping the server from starting an unsandboxed kernel that the user did not choose.

A guest can write the kernel name in a notebook. So the user's own choices are recorded outside the workspace, and a
notebook that a guest may have written since then opens only on a sandboxed kernel.
"""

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
from sandbox_kernel.client.kernel import BUILT_IN, is_sandboxed
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.settings_files import is_sandbox_only
from sandbox_kernel.store.notebooks import NotebookRecords
from sandbox_kernel.store.store import Store
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import printable, quoted

After = Callable[[Any], None]
Watcher = Callable[..., After]
"""Called with a method's arguments before the method runs. It returns a function to call with the result."""

_POLL_SECONDS = 5


def refuse_other_kernels(server: Any) -> None:
    """Make the server list and start only sandboxed kernels. `allowed_kernelspecs` would only hide the rest."""
    specs = server.kernel_spec_manager
    kernels = server.kernel_manager
    get_spec = specs.get_kernel_spec
    list_specs = specs.get_all_specs
    start = kernels.start_kernel

    def get_kernel_spec(name: str, *arguments: Any, **options: Any) -> Any:
        spec = get_spec(name, *arguments, **options)
        if not is_sandboxed(spec):
            raise NoSuchKernel(name)
        return spec

    def get_all_specs() -> dict[str, Any]:
        return {name: entry for name, entry in list_specs().items() if _sandboxed_spec(server, name)}

    async def start_kernel(*, kernel_name: str | None = None, **options: Any) -> Any:
        name = kernel_name or kernels.default_kernel_name
        if not _sandboxed_spec(server, name):
            message = f"{quoted(name)} is not a sandboxed kernel, and sandbox.toml sets sandbox_only."
            raise web.HTTPError(403, f"{message} Pick Sandboxed Python.")
        # Jupyter takes any path, and its folder becomes the workspace.
        if posixpath.normpath(str(options.get("path") or "").strip("/")).split("/")[0] == "..":
            message = f"{quoted(options['path'])} is outside the server's root, and sandbox.toml sets sandbox_only."
            raise web.HTTPError(403, f"{message} Give a path with no .. in it.")
        return await ensure_async(start(kernel_name=name, **options))

    specs.get_kernel_spec = get_kernel_spec
    specs.get_all_specs = get_all_specs
    kernels.start_kernel = start_kernel
    if not _sandboxed_spec(server, kernels.default_kernel_name):
        kernels.default_kernel_name = BUILT_IN


class KernelChoices:
    """Records which kernel the user chose for each notebook, and enforces that.

    A notebook that a guest may have written opens on a sandboxed kernel, until the user changes its kernel.
    """

    def __init__(self, server: Any, store: Store, write_history: GuestWriteHistory) -> None:
        self._server = server
        self._root = server.root_dir
        self._write_history = write_history
        self._notebooks = NotebookRecords(store, write_history, BUILT_IN)
        sessions = server.session_manager
        self._sessions = sessions
        self._start = sessions.start_kernel_for_session
        self._update = sessions.update_session
        sessions.start_kernel_for_session = self._start_kernel
        sessions.update_session = self._update_session

    def add(self, contents: Any, root: str) -> None:
        """Watch a contents manager, so that choices follow notebooks that are saved, copied, renamed or deleted."""
        self._root = root
        watchers: dict[str, Watcher] = {
            "get": lambda *_, **__: self._correct_model,
            "save": self._on_save,
            "copy": self._on_copy,
            "rename": self._on_rename,
            "delete": lambda path, *_, **__: lambda _: self._notebooks.forget(self._file(path)),
        }
        for name, watcher in watchers.items():
            setattr(contents, name, _with_watcher(getattr(contents, name), watcher))

    def required(self, path: str) -> str | None:
        """Return the sandboxed kernel that a notebook must open on, or None if it may name its own."""
        try:
            return self._required_or_raise(path)
        except SandboxError as error:
            raise web.HTTPError(503, printable(f"{error.message} {error.hint}")) from None

    def _required_or_raise(self, path: str) -> str | None:
        """Do as `required` does, but raise SandboxError instead of HTTPError if the store cannot be read."""
        kernel = self._notebooks.required(self._file(path))
        if kernel and not _sandboxed_spec(self._server, kernel):
            return BUILT_IN
        return kernel

    def has_run_sandboxed(self, path: str) -> bool:
        return self._notebooks.has_run_sandboxed(self._file(path))

    def flush(self) -> None:
        """Store the choices that could not be stored when they were made."""
        self._notebooks.flush()

    def _required_or_built_in(self, path: str) -> str | None:
        try:
            return self._required_or_raise(path)
        except SandboxError:
            return BUILT_IN

    def _correct_model(self, model: dict[str, Any]) -> None:
        """Put the required kernel into a notebook that is being sent to the browser."""
        if model.get("type") != "notebook" or not model.get("content"):
            return
        if not isinstance(model["content"].get("metadata"), dict):
            model["content"]["metadata"] = {}
        metadata = model["content"]["metadata"]
        named = _kernel_name(metadata)
        try:
            # This replaces even another sandboxed kernel, because its profile may be looser.
            required = self._required_or_raise(model["path"])
            has_run_sandboxed = bool(required) and self.has_run_sandboxed(model["path"])
        except SandboxError:  # the name may be the user's choice, so keep it; the kernel's start is refused instead
            return
        if not required or named == required:
            return
        spec = _sandboxed_spec(self._server, required)
        if not spec:
            return
        # A notebook in another language keeps its kernel name. Its start is refused instead, with the reason.
        other = _spec(self._server, named)
        is_foreign = other and not is_sandboxed(other) and other.language.lower() != spec.language.lower()
        if not is_foreign or has_run_sandboxed:
            text = "%s names the kernel %s, but sandboxed code may have written that. It opens on %s."
            self._server.log.warning(text, quoted(model["path"]), quoted(named), required)
            metadata["kernelspec"] = {"name": required, "display_name": spec.display_name, "language": spec.language}

    def _on_save(self, model: dict[str, Any], path: str = "", *_: Any, **__: Any) -> After:
        """Record the kernel of a new notebook from the browser (New, Save As, upload) as the user's choice."""
        is_new = not os.path.lexists(self._file(path))
        kernel = _uploaded_kernel_name(model, path) if is_new else None

        def after(_: object) -> None:
            if kernel is not None:
                self._record(path, kernel)

        return after

    def _on_copy(self, from_path: str, *_: Any, **__: Any) -> After:
        required = self._required_or_built_in(from_path)

        def after(copy: dict[str, Any]) -> None:
            if required and copy["type"] == "notebook":
                self._record(copy["path"], required)

        return after

    def _on_rename(self, old_path: str, new_path: str, *_: Any, **__: Any) -> After:
        old = self._file(old_path)
        is_watched = os.path.isfile(old) and self._write_history.windows_around(old) and old.endswith(".ipynb")
        required = self._required_or_built_in(old_path)

        def after(_: object) -> None:
            self._notebooks.move(old, self._file(new_path))
            if is_watched:  # the rename changed its ctime, which showed who wrote it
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
                self._refuse_if_guest_written(notebook, kernel)
        kernel_id = await self._start(session_id, path, name, type, kernel_name, **more)
        for notebook in dict.fromkeys(paths):
            if type == "notebook" and os.path.isfile(self._file(notebook)):
                await asyncio.to_thread(self._record, notebook, kernel)
        return kernel_id

    def _refuse_if_guest_written(self, notebook: str, kernel: str) -> None:
        refusal = f"so it does not open on the unsandboxed kernel {quoted(kernel)}."
        try:
            required = self._required_or_raise(notebook)
        except SandboxError as error:
            message = f"It cannot be checked whether sandboxed code wrote {quoted(notebook)}, {refusal}"
            raise web.HTTPError(403, printable(f"{message} {error.message} {error.hint}")) from None
        if required:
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
        """Return a notebook's absolute path, with only its folder resolved.

        If the notebook is a symlink, it is not followed: a guest could point it at a notebook of the user's.
        """
        folder, name = os.path.split(os.path.join(self._root, path.strip("/")))
        return os.path.join(os.path.realpath(folder), name)


def _kernel_name(metadata: Any) -> str:
    spec = metadata.get("kernelspec")
    return str(spec.get("name") or "") if isinstance(spec, dict) else ""


def _uploaded_kernel_name(model: dict[str, Any], path: str) -> str | None:
    """Return the kernel that a saved or uploaded notebook names, or None if it is not a whole notebook."""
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
    if inspect.iscoroutine(spec):  # it comes from a Jupyter Kernel Gateway, where our provisioner does not run
        spec.close()
        return None
    return spec


def _sandboxed_spec(server: Any, name: str) -> Any:
    spec = _spec(server, name)
    return spec if spec and is_sandboxed(spec) else None


def _with_watcher(method: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    """Wrap a contents manager's method, which may be blocking or async, with a watcher."""

    def call_blocking(*arguments: Any, **options: Any) -> Any:
        after = watcher(*arguments, **options)
        result = method(*arguments, **options)
        after(result)
        return result

    async def call_async(*arguments: Any, **options: Any) -> Any:
        after = watcher(*arguments, **options)
        result = await method(*arguments, **options)
        after(result)
        return result

    return call_async if inspect.iscoroutinefunction(method) else call_blocking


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
