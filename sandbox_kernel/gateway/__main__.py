"""The gateway's entry point: `serve STATE RUNTIME [HOME]`, or `sweep STATE RUNTIME`.

`serve` takes its listening socket as standard input. HOME is the home folder of the likely first caller, so that its
Python can be probed early. `sweep` cleans up after a gateway that was killed. Imports come late here, so that the slow
parts of a start run beside them.
"""

import contextlib
import ctypes
import gc
import os
import sys

_DETACHED = "SANDBOX_KERNEL_DETACHED"
# Options of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def _detach() -> None:
    """Continue in a child process, so that the client that started the gateway is not its parent."""
    if os.environ.pop(_DETACHED, None):
        return
    if os.fork():
        os._exit(0)
    if sys.platform == "darwin":  # its resolver and proxy lookups can crash a process that forked without exec
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _DETACHED: "1"})


def _tune_heap() -> None:
    """Set glibc's malloc options. Call this before any thread starts. Other C libraries are left as they are."""
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        # With one heap for all threads, `heap.py` can give all free pages back.
        mallopt(_M_ARENA_MAX, 1)
        # Reusing freed pages saves about a third of the CPU time of a large transfer.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def main() -> None:
    command, state, runtime, *homes = sys.argv[1:]
    if command == "serve":
        _detach()

    sys.setswitchinterval(0.0005)  # by default, each turn of the loop can wait 5 ms for a busy thread
    gc.disable()  # imports leave almost no garbage, and searching for it takes a sixth of their time
    import asyncio
    import threading
    from pathlib import Path

    from ..api.paths import RuntimePaths
    from . import logs

    logs.configure()
    runtime_paths = RuntimePaths(Path(state), Path(runtime))
    if command == "serve":
        from ..planning.agent_bundle import build_aside

        _tune_heap()
        built = build_aside()
        # These threads mostly wait for other processes, so they do not slow the imports down.
        from ..engines import default_engines

        engines = default_engines()
        threading.Thread(target=engines.warm_up, daemon=True).start()
        from ..planning import interpreters

        for home in homes:
            threading.Thread(target=interpreters.warm_up, args=[home], daemon=True).start()
        from .daemon import serve

        work = serve(runtime_paths, engines, built())
    else:
        from ..engines import default_engines
        from .box.orphans import sweep

        work = sweep(runtime_paths, default_engines())
    gc.freeze()  # a full collection would otherwise spend about 40 ms on the imported modules
    gc.enable()
    asyncio.run(work)


if __name__ == "__main__":
    main()
