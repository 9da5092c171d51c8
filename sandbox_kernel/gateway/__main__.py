"""`serve STATE RUNTIME [HOME]`, with the listening socket as stdin; or `sweep STATE RUNTIME`.

HOME is that of the likely first caller. It only lets a question about that one's Python be asked sooner.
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
    if os.environ.pop(_DETACHED, None):
        return
    if os.fork():
        os._exit(0)
    if sys.platform == "darwin":  # its resolver and its proxy settings can crash a process that has only forked
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _DETACHED: "1"})


def _tune_heap() -> None:
    """Before any thread starts. Only glibc has these settings."""
    with contextlib.suppress(AttributeError):
        choose = ctypes.CDLL(None).mallopt
        # Or each thread would have a heap of its own, whose top cannot be given back on request.
        choose(_M_ARENA_MAX, 1)
        # Or a third of the work on each large output would go to getting new pages.
        choose(_M_MMAP_THRESHOLD, 32 << 20)
        choose(_M_TRIM_THRESHOLD, 64 << 20)


def main() -> None:
    command, state, runtime, *homes = sys.argv[1:]
    if command == "serve":
        _detach()

    sys.setswitchinterval(0.0005)  # or each turn of the loop could wait 5 ms for a thread that computes
    gc.disable()  # imports leave next to no garbage, and looking for it is a sixth of their time
    import asyncio
    import threading
    from pathlib import Path

    from ..api.paths import RuntimePaths
    from . import logs

    logs.configure()
    places = RuntimePaths(Path(state), Path(runtime))
    if command == "serve":
        from ..planning.agent_bundle import build_aside

        _tune_heap()
        built = build_aside()
        # These mostly wait for other processes, so they too cost nothing while we import.
        from ..engines import default_engines

        engines = default_engines()
        threading.Thread(target=engines.warm_up, daemon=True).start()
        from ..planning import interpreters

        for home in homes:
            threading.Thread(target=interpreters.warm_up, args=[home], daemon=True).start()
        from .daemon import serve

        work = serve(places, engines, built())
    else:
        from ..engines import default_engines
        from .box.orphans import sweep

        work = sweep(places, default_engines())
    gc.freeze()
    gc.enable()
    asyncio.run(work)


if __name__ == "__main__":
    main()
