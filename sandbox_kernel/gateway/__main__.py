"""`serve STATE RUNTIME`, with the listening socket as stdin; or `sweep STATE RUNTIME`."""

import gc
import os
import sys


def main() -> None:
    command, state, runtime = sys.argv[1:]
    if command == "serve" and os.fork():
        os._exit(0)

    gc.disable()  # imports leave next to no garbage, and looking for it is a sixth of their time
    import asyncio
    import logging
    from pathlib import Path

    from ..api.places import Places

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    places = Places(Path(state), Path(runtime))
    if command == "serve":
        from .bundle import build_aside

        built = build_aside()
        from .daemon import serve

        work = serve(places, built())
    else:
        from .sweep import sweep

        work = sweep(places)
    gc.freeze()
    gc.enable()
    asyncio.run(work)


if __name__ == "__main__":
    main()
