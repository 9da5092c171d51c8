"""The IPython extension that every sandboxed kernel loads: the magics, hints and notices, and updates of the env."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ...errors import SandboxError
from ...magics import SandboxMagic
from ...text import printable
from ...wire import records
from .. import collector
from ..files.walk import ignore_error, walk

_TMP = "/tmp"
_MAX_ENTRIES = 5000
_QUICK_SEARCH = 0.0001
"""Seconds. A search that takes longer is repeated after a pause, a change to the folder itself, or a likely cell."""
_PAUSE_PER_SEARCH = 200
_MAY_WRITE = re.compile(r"~|[Hh]ome|HOME|^\s*[!%]", re.MULTILINE)
_FILE_CLOCK = 5
"""Linux's CLOCK_REALTIME_COARSE, by which files are stamped."""
_DOWNLOADS = ("node_modules", "nltk_data", "scikit_learn_data", "seaborn-data", "tensorflow_datasets", "gensim-data")


class EnvUpdater:
    """Keeps a running kernel's env up to date with the gateway's, as when a secret is set."""

    def __init__(self) -> None:
        self._file_stamp: tuple[int, int] | None = None
        self._applied: dict[str, str] = {}
        self.refresh(overwrite=False)

    def refresh(self, *_: object, overwrite: bool = True) -> None:
        """Apply only what the gateway has changed, so that a variable that the code set for itself stays."""
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(records.ENV_FILE)
            stamp = (status.st_ino, status.st_mtime_ns)
            if stamp == self._file_stamp:
                return
            with open(records.ENV_FILE) as file:
                current = dict(json.load(file))
            for name in self._applied.keys() - current.keys():
                os.environ.pop(name, None)
            for name, value in current.items():
                if self._applied.get(name) != value and (overwrite or name not in os.environ):
                    os.environ[name] = value
            self._file_stamp = stamp
            self._applied = current


def call(operation: str, request: dict[str, Any], on_event: Callable[[dict[str, Any]], None]) -> Any:
    """Call an operation of the gateway with the guest's rights, and return its result.

    `on_event` gets each event before the result. An interrupt closes the connection, which cancels the operation.
    """
    import http.client

    connection = http.client.HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.connect(records.API_SOCKET)
        connection.request("POST", f"/operations/{operation}", json.dumps(request))
        with connection.getresponse() as response:
            for line in response:
                event = json.loads(line)
                if "error" in event:
                    raise SandboxError(**event["error"])
                if "result" in event:
                    return event["result"]
                on_event(event)
    except (OSError, http.client.HTTPException):
        pass
    finally:
        connection.close()
    raise SandboxError("gateway_lost", "The sandbox's gateway did not answer.", "Restart the kernel.")


def _status() -> Any:
    return call("status", {}, print)


def call_from_cell(operation: str, request: dict[str, Any], on_event: Callable[[dict[str, Any]], None]) -> Any:
    """Call an operation, and save the namespace if the operation needs it.

    The gateway cannot ask this kernel to save, because the kernel is waiting for the gateway.
    """
    if operation == "install" and request.get("manager") in ("apt", "apk"):
        from ..namespace import save_after_cell

        reply = call(operation, request, on_event)
        if not reply["exit_code"]:
            save_after_cell()
        return reply
    if operation != "snapshot-save" or not request.get("variables"):
        return call(operation, request, on_event)
    from .. import namespace

    dump = os.urandom(6).hex()
    try:
        namespace.save(dump)
    except OSError as error:
        raise SandboxError("no_space", f"The variables could not be written: {error}.", "Free some space.") from None
    try:
        return call(operation, {**request, "dump": dump}, on_event)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{records.SAVED_VARIABLES}-{dump}")


def resume(shell: Any, number: int, variables: bool) -> None:
    """Continue from an earlier kernel: take its next cell `number`, and load its saved `variables` if asked to."""
    shell.execution_count = number
    for inputs in (shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw):
        inputs += [""] * (number - len(inputs))
    if variables:
        from .. import namespace

        try:
            notices = namespace.load()
        except Exception as error:  # IPython would only log this, and run on without the variables
            os.write(2, f"The saved variables cannot be loaded: {error!r}".encode())
            os._exit(1)
        notify_before_next_cell(shell, notices)


def with_plotly_page(data: Any) -> Any:
    """Add HTML that a frame can show to a Plotly figure. Plotly's own type needs a script in Jupyter's page."""
    try:
        figure = data["application/vnd.plotly.v1+json"]
        page = importlib.import_module("plotly.io").to_html(
            {key: figure[key] for key in ("data", "layout", "frames") if key in figure},
            config=figure.get("config"),
            full_html=False,
            default_height=figure.get("layout", {}).get("height") or 450,
            auto_play=False,
            validate=False,
        )
    except Exception:  # not a figure, or not one that we can draw, which must not fail the cell
        return data
    return {**data, "text/html": page}


def explain_failure(result: Any) -> None:
    """Print a hint under a cell that raised, or whose `!` command failed, because of the sandbox."""
    from IPython import get_ipython

    if not (result and (result.error_in_exec or get_ipython().user_ns.get("_exit_code"))):
        return
    from . import hints

    with contextlib.suppress(Exception):  # an exception's own methods can fail in any way
        error = result.error_in_exec
        hint = hints.explain(error, _status) if error else hints.explain_commands(result.info.raw_cell, _status)
        if hint:
            print(f"[sandbox] {hint}")


def conda_magic(shell: Any, name: str) -> Callable[[str], None]:
    """Return the `%conda` magic or its like. IPython's own would refuse the layer's Python, which is not conda's."""

    def magic(line: str) -> None:
        """Run conda, mamba or micromamba. What it installs goes into the sandbox, over your environment."""
        # `shell.system` would fill in {names} a second time.
        system = importlib.import_module("IPython.utils.process").system
        command = [sys.executable, "-I", "-m", f"{records.PACKAGE}.guest.conda", name]
        shell.user_ns["_exit_code"] = system(f"{shlex.join(command)} {line}")
        importlib.invalidate_caches()

    return magic


def notify_before_next_cell(shell: Any, lines: list[str]) -> None:
    """Print these notices under the next cell that runs."""

    def notify(*_: object) -> None:
        shell.events.unregister("pre_run_cell", notify)
        for line in lines:
            print(printable(f"[sandbox] {line}"))

    shell.events.register("pre_run_cell", notify)


def _grammar() -> Any:
    """Load the table of operations that came in the agent's bundle."""
    import pkgutil

    return json.loads(pkgutil.get_data(records.PACKAGE, records.GRAMMAR) or b"[]")


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__package__}.baseline")  # it must see the process before any cell runs
    collector.release()
    SandboxMagic(call_from_cell, _grammar, is_guest=True).register(shell)
    shell.events.register("pre_run_cell", EnvUpdater().refresh)
    shell.events.register("post_run_cell", explain_failure)
    _watch_home(shell.events)
    for name in records.CONDAS:
        shell.register_magic_function(conda_magic(shell, name), "line", name)
    if problem := os.environ.get(records.ACTIVATION_VARIABLE):
        notify_before_next_cell(shell, [problem])
    if os.environ.get(records.OUTPUTS_VARIABLE) == "framed":
        # Not a display hook: those hold for one thread, and widgets' callbacks run on another.
        publish = shell.display_pub.publish
        shell.display_pub.publish = lambda data, *rest, **options: publish(with_plotly_page(data), *rest, **options)
    if previous := os.environ.pop(records.RESUME_VARIABLE, None):
        resume(shell, **json.loads(previous))


def _watch_home(events: Any) -> None:
    """Watch the home folder, and /tmp if the workspace is directly below it, through IPython's `events`."""
    folders = [os.path.expanduser("~")]
    if os.path.dirname(os.getcwd()) == _TMP:
        folders.append(_TMP)
    for folder in folders:
        watcher = _HomeWatcher(folder)
        events.register("pre_run_cell", watcher.before_cell)
        events.register("post_run_cell", watcher.after_cell)


class _HomeWatcher:
    """Tells the user, once, that a file saved under `~` is not in their own home folder.

    The same goes for `../r.csv` from a workspace directly below /tmp, since the sandbox has a /tmp of its own.
    The folder is searched after a cell, so it does not matter which program wrote the file.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._since = 0
        self._has_notified = False
        self._folder_mtime = 0
        self._last_search = 0.0
        self._search_cost = 0.0

    def before_cell(self, *_: object) -> None:
        self._since = self._since or time.clock_gettime_ns(_FILE_CLOCK)

    def after_cell(self, result: Any) -> None:
        """Print the notice if it is due. Code from `run_code` has no history, and its output is left as it is."""
        if self._has_notified or not (self._since and result and result.info.store_history):
            return
        with contextlib.suppress(OSError, SandboxError):
            if self._is_search_due(result.info.raw_cell) and (path := self._timed_search()):
                print(printable(f"[sandbox] {_notice_about(path, self._folder, _status())}"))
                self._has_notified = True

    def _is_search_due(self, code: str) -> bool:
        """Return True if a search is cheap, or this cell is likely to have written to the folder.

        Searching a large folder after every cell would slow short cells.
        """
        before = self._folder_mtime
        self._folder_mtime = os.stat(self._folder).st_mtime_ns
        is_cheap = self._search_cost < max(_QUICK_SEARCH, (time.monotonic() - self._last_search) / _PAUSE_PER_SEARCH)
        return is_cheap or self._folder_mtime != before or _MAY_WRITE.search(code) is not None

    def _timed_search(self) -> str | None:
        start = time.thread_time()
        path = _find_new_file(self._folder, self._since)
        self._search_cost = time.thread_time() - start
        self._last_search = time.monotonic()
        return path


def _find_new_file(top: str, since: int) -> str | None:
    """Return an ordinary file below `top` that was written or put there after `since`, in nanoseconds.

    The search is breadth first, follows no symlink, and skips hidden files, caches and mounted folders.
    In /tmp it skips all folders, and the names that `tempfile` and `mktemp` make.
    """

    def is_skipped(entry: os.DirEntry[str]) -> bool:
        return entry.name.startswith(".") or (top == _TMP and (entry.name.startswith("tmp") or entry.is_dir()))

    def enter(folder: os.DirEntry[str]) -> bool:
        return not (is_skipped(folder) or _is_cache(folder) or os.path.ismount(folder.path))

    for entry in itertools.islice(walk(top, iter, enter, ignore_error), _MAX_ENTRIES):
        with contextlib.suppress(OSError):
            if not is_skipped(entry) and entry.is_file(follow_symlinks=False) and entry.stat().st_ctime_ns >= since:
                return entry.path
    return None


def _is_cache(folder: os.DirEntry[str]) -> bool:
    return "cache" in folder.name.lower() or folder.name in _DOWNLOADS or os.path.exists(f"{folder.path}/CACHEDIR.TAG")


def _notice_about(path: str, folder: str, status: dict[str, Any]) -> str:
    """Return the notice that says where a file is, how long it lasts, and how to fetch it."""
    from ...views.formatting import shell_command  # this imports every view, which a kernel's start must not wait for

    if folder == _TMP:
        place = f"{path} is in the sandbox's own /tmp"
    else:
        place = f"~/{os.path.relpath(path, folder)} is in the sandbox's home folder"
    is_kept = status["kept"] and folder != _TMP
    fate = "It is kept for this folder until a reset or a restore" if is_kept else "It is deleted with the sandbox"
    fetch = shell_command(["jupyter", "sandbox", "download", status["name"], path])
    return f"{place}, not in yours. {fate}. To fetch it, run `{fetch}` in a terminal while this kernel runs."
