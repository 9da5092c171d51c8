"""Keeping the server from starting an unsandboxed kernel that the user did not choose.

A notebook names its kernel, and a guest can write the notebook. So the user's own choice is kept outside it.
"""

import asyncio
import inspect
import os
import posixpath
from collections.abc import Callable
from typing import Any

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_core.utils import ensure_async
from tornado import web

from sandbox_kernel import provisioner
from sandbox_kernel.hostfs.marks import Marks
from sandbox_kernel.hostfs.store import Store
from sandbox_kernel.text import quoted

BUILT_IN = "sandboxed-python"


def is_sandboxed(spec: Any) -> bool:
    return bool(spec.metadata.get("kernel_provisioner", {}).get("provisioner_name") == provisioner.NAME)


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
        return await ensure_async(start(kernel_name=name, **options))

    specs.get_kernel_spec, specs.get_all_specs, kernels.start_kernel = get_kernel_spec, get_all_specs, start_kernel
    if not _sandboxed_spec(server, kernels.default_kernel_name):
        kernels.default_kernel_name = BUILT_IN


class KernelChoices:
    """A notebook that a guest may have written opens on a sandboxed kernel, until the user changes that."""

    def __init__(self, server: Any, store: Store) -> None:
        self._server, self._root, self._store, self._marks = server, server.root_dir, store, Marks(store)
        sessions = self._sessions = server.session_manager
        self._start, self._update = sessions.start_kernel_for_session, sessions.update_session
        sessions.start_kernel_for_session, sessions.update_session = self._start_kernel, self._update_session

    def add(self, contents: Any, root: str) -> None:
        self._root = root
        contents.get = _then(contents.get, self._correct_model)
        contents.new_untitled = _then(contents.new_untitled, self._note_new)

    def _required(self, path: str) -> str | None:
        """The sandboxed kernel that this notebook opens on, or None if it may name its own."""
        file = self._file(path)
        visits = [visit for found in self._marks.visits_around(file).values() for visit in found]
        if not visits or not os.path.isfile(file):
            return None
        rows = self._store.query("SELECT kernel, sandboxed FROM notebooks WHERE path = ?", os.fsencode(file))
        for kernel, sandboxed in rows:
            return (kernel if _sandboxed_spec(self._server, kernel) else BUILT_IN) if sandboxed else None
        return BUILT_IN if any(visit.covers(os.stat(file).st_ctime) for visit in visits) else None

    def _correct_model(self, model: dict[str, Any]) -> None:
        if model.get("type") != "notebook" or not model.get("content"):
            return
        if not isinstance(model["content"].get("metadata"), dict):
            model["content"]["metadata"] = {}
        metadata = model["content"]["metadata"]
        named = _kernel_name(metadata)
        # Even in place of another sandboxed kernel, whose profile may be looser.
        required = self._required(model["path"])
        if required and named != required and (spec := _sandboxed_spec(self._server, required)):
            text = "%s names the kernel %s, but sandboxed code may have written that. It opens on %s."
            self._server.log.warning(text, quoted(model["path"]), quoted(named), required)
            metadata["kernelspec"] = {"name": required, "display_name": spec.display_name, "language": spec.language}

    def _note_new(self, model: dict[str, Any]) -> None:
        """The user has just made it, and is about to pick its kernel."""
        if model.get("type") == "notebook":
            self._record(model["path"], "")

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
            for notebook in filter(self._required, paths):
                raise web.HTTPError(
                    403,
                    f"Sandboxed code may have written {quoted(notebook)}, so it does not open on the unsandboxed "
                    f"kernel {quoted(kernel)}. Start it on Sandboxed Python. To leave the sandbox, change kernel then.",
                )
        kernel_id = await self._start(session_id, path, name, type, kernel_name, **more)
        for notebook in dict.fromkeys(paths) if type == "notebook" else ():
            if os.path.isfile(self._file(notebook)):
                await asyncio.to_thread(self._record, notebook, kernel)
        return kernel_id

    async def _update_session(self, session_id: str, **changes: Any) -> None:
        await self._update(session_id, **changes)
        session = await self._sessions.get_session(session_id=session_id)
        if session["type"] == "notebook":
            await asyncio.to_thread(self._record, session["path"], session["kernel"]["name"])

    def _record(self, path: str, kernel: str) -> None:
        row = os.fsencode(self._file(path)), kernel, bool(_sandboxed_spec(self._server, kernel))
        if self._store.query("SELECT * FROM notebooks WHERE path = ?", row[0]) != [row]:
            with self._store.changing() as database:
                database.execute("INSERT OR REPLACE INTO notebooks VALUES (?,?,?)", row)

    def _file(self, path: str) -> str:
        """By its own name, even if it is a link: a guest could point it at a notebook that is the user's."""
        folder, name = os.path.split(os.path.join(self._root, path.strip("/")))
        return os.path.join(os.path.realpath(folder), name)


def _kernel_name(metadata: Any) -> str:
    spec = metadata.get("kernelspec")
    return str(spec.get("name") or "") if isinstance(spec, dict) else ""


def _sandboxed_spec(server: Any, name: str) -> Any:
    try:
        spec = server.kernel_spec_manager.get_kernel_spec(name) if name else None
    except (KeyError, ValueError, OSError):
        return None
    if inspect.iscoroutine(spec):  # a remote gateway's, which no provisioner of ours starts
        spec.close()
        return None
    return spec if spec and is_sandboxed(spec) else None


def _then(method: Callable[..., Any], after: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
    """A contents manager's method may or may not be a coroutine."""

    def finish(model: dict[str, Any]) -> dict[str, Any]:
        after(model)
        return model

    async def later(*arguments: Any, **options: Any) -> dict[str, Any]:
        return finish(await method(*arguments, **options))

    return later if inspect.iscoroutinefunction(method) else lambda *given, **named: finish(method(*given, **named))
