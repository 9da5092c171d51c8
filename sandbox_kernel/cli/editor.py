"""`jupyter sandbox code`: running code-server as a job in a sandbox, and opening its preview."""

import asyncio
import html
import re
import webbrowser
from typing import Any

import click

from .. import client
from ..api import commands as c
from ..api.commands import INSTALL
from ..api.lifecycle import STATUS, Status
from ..api.operation import Operation, ReplyT
from ..api.paths import RuntimePaths
from ..api.ports import PREVIEW, Preview
from ..errors import SandboxError
from ..text import printable
from .terminal import EventPrinter, json_option, print_json, run, sandbox_argument

JOB = "code-server"
_PACKAGE = "conda-forge::code-server"
_START_SECONDS = 120
_LISTENING = re.compile(r"HTTP server listening on http://127\.0\.0\.1:([0-9]{1,5})/")
# The script's arguments are the mounted folders. It extends PATH, because conda's launcher needs the `node` beside it.
_FIND = """\
for folder; do command -v code-server >/dev/null || ! [ -x "$folder/bin/code-server" ] || PATH=$folder/bin:$PATH; done
command -v code-server >/dev/null || exit 127
"""
# It needs no password: it listens only in the sandbox, and the preview's URL is secret.
# PORT would override --bind-addr.
_START = f"""{_FIND}unset PORT
exec code-server --auth none --bind-addr 127.0.0.1:0 --disable-telemetry --disable-update-check \\
  --extensions-dir "$HOME/.local/share/code-server/extensions" .
"""


class _Editor:
    def __init__(self, session: client.Session, sandbox: Status) -> None:
        self._session = session
        self._sandbox = sandbox

    async def open(self, may_install: bool) -> Preview:
        """Start code-server unless it is running, and return a preview of its port."""
        if not any(job.name == JOB and job.state == "running" for job in (await self._call(c.PS)).runs):
            if not await self._is_installed():
                await self._install(may_install)
            try:
                await self._call(c.BG, command=self._script(_START), name=JOB)
            except SandboxError as error:
                if error.reason != "name_taken":  # another caller has just started it
                    raise
        return await self._call(PREVIEW, port=await self._wait_for_port())

    async def _is_installed(self) -> bool:
        return not (await self._call(c.EXEC, command=self._script(_FIND))).exit_code

    async def _install(self, may_install: bool) -> None:
        if not may_install:
            hint = "Add --install to get it from conda-forge, or share yours with `jupyter sandbox mount FOLDER`."
            raise SandboxError("no_tool", "The sandbox has no code-server.", hint)
        click.echo(f"Installing {_PACKAGE} in the sandbox.", err=True)
        result = await self._call(INSTALL, manager="conda", packages=[_PACKAGE])
        if result.exit_code:
            hint = _last_output("\n".join([result.stdout, result.stderr, *result.notices]))
            raise SandboxError("no_tool", f"code-server could not be installed (status {result.exit_code}).", hint)

    async def _wait_for_port(self) -> int:
        """Read code-server's port from its output. The guest may lie, but can only name one of its own ports."""
        deadline = asyncio.get_running_loop().time() + _START_SECONDS
        while True:
            log = await self._call(c.LOGS, job=JOB)
            if log.job.state != "running":
                message = f"code-server ended with status {log.job.exit_code}."
                raise SandboxError("guest_error", message, _last_output(log.output))
            if match := _LISTENING.search(log.output):
                return int(match[1])
            if asyncio.get_running_loop().time() > deadline:
                hint = f"Read `jupyter sandbox logs {self._sandbox.name} {JOB}`, then `kill` it and try again."
                raise SandboxError("timed_out", f"The job {JOB} has not said where it listens.", printable(hint))
            await asyncio.sleep(0.1)

    def _script(self, text: str) -> list[str]:
        return ["/bin/sh", "-c", text, JOB, *(mount.target for mount in self._sandbox.mounts)]

    async def _call(self, operation: Operation[Any, ReplyT], **fields: object) -> ReplyT:
        return await self._session.invoke(operation, {**fields, "sandbox": self._sandbox.id}, EventPrinter())


@click.command()
@sandbox_argument
@click.option("--install", is_flag=True, help="If the sandbox has no code-server, get it from conda-forge.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@json_option
def code(sandbox: str, install: bool, no_browser: bool, as_json: bool) -> None:
    """Edit a sandbox's workspace in the browser, with code-server.

    code-server runs inside the sandbox, as the job `code-server`.
    """

    async def work() -> Preview:
        with client.Session() as session:
            status = await session.invoke(STATUS, {"sandbox": sandbox}, EventPrinter())
            return await _Editor(session, status).open(install)

    preview = run(work(), as_json)
    if as_json:
        print_json(preview)
        return
    click.echo(preview.url)
    for note in preview.notes:
        click.echo(printable(note), err=True)
    if preview.url and not no_browser:
        _browse(preview.url)


def _browse(url: str) -> None:
    """Open a URL through a private file, because other users can read a browser's command line."""
    page = RuntimePaths.locate().runtime / "code.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    webbrowser.open(page.as_uri())


def _last_output(output: str) -> str:
    last = "\n".join(output.strip().splitlines()[-15:])
    return f"Its last output was:\n{printable(last, 2000, keep=chr(10))}" if last else "It printed nothing."
