"""Where a notebook's file is, and whether it belongs on a sandboxed kernel, by a record that a guest cannot write."""

import asyncio
import os

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..kernel_guard import KernelChoices
from ..served import root_of

_LONGEST = 4096


class NotebookHandler(APIHandler):
    auth_resource = "sandbox"
    _track_activity = False

    def initialize(self, choices: KernelChoices) -> None:
        self._choices = choices

    @web.authenticated
    @authorized
    async def get(self) -> None:
        path = self.get_query_argument("path", strip=False)
        if ".." in path.split("/") or "\0" in path or len(path) > _LONGEST:
            raise web.HTTPError(400, "Give the notebook's path from the server's root, with no .. in it.")
        kernel = await asyncio.to_thread(self._choices.required, path)
        has_run = bool(kernel) and await asyncio.to_thread(self._choices.has_run_sandboxed, path)
        root = root_of(self.settings["serverapp"], self.contents_manager)
        folder, name = os.path.split(os.path.join(root, path.strip("/")))
        file = os.path.join(await asyncio.to_thread(os.path.realpath, folder), name)
        self.set_header("Cache-Control", "no-store")
        self.finish({"kernel": kernel, "has_run_sandboxed": has_run, "file": file})
