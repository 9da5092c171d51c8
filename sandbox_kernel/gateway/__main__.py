"""`serve STATE RUNTIME`, with the listening socket as stdin; or `sweep STATE RUNTIME`."""

import os
import sys


def main() -> None:
    command, state, runtime = sys.argv[1:]
    if command == "serve" and os.fork():
        os._exit(0)

    import asyncio
    import logging
    from pathlib import Path

    from ..api.places import Places

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    places = Places(Path(state), Path(runtime))
    if command == "serve":
        from .daemon import serve

        asyncio.run(serve(places))
    else:
        from .sweep import sweep

        asyncio.run(sweep(places))


if __name__ == "__main__":
    main()
