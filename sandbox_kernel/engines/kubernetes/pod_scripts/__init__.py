"""Scripts that are sent to a pod as text. Each stands alone, on Python 3.9 and its standard library."""

from pathlib import Path

# Read at import, so that an upgrade cannot give a running gateway the scripts of another version.
INIT = Path(__file__).with_name("init.py").read_text()
SETUP_SERVER = Path(__file__).with_name("setup_server.py").read_text()
STDIO_BRIDGE = Path(__file__).with_name("stdio_bridge.py").read_text()
