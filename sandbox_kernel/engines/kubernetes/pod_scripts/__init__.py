"""Programs that are sent to a pod as text. Each stands alone, on Python 3.9 and its standard library."""

from pathlib import Path

# Read at once, so that an upgrade cannot give a running gateway another version's.
INIT, SETUP_SERVER, STDIO_BRIDGE = (
    Path(__file__).with_name(f"{name}.py").read_text() for name in ("init", "setup_server", "stdio_bridge")
)
