"""The services on a box's channels, the record format, and the paths and env that host and guest agree on.

A channel's label names its service.

Opened by the gateway. Each starts with a JSON record that holds the request, and is answered by one JSON record
unless it says otherwise:
  bind          prepare the box
  finish-bind   finish preparing a warm box
  build         prepare a box that builds an image, instead of `bind`
  run           run a process: STDIN records go in; STDOUT, STDERR and a last JSON record come out.
                Closing the channel before that last record kills the process's group.
  signal        signal the group of a process that `run` started
  write         write files
  files         list, read and change files; see guest/files/service.py for its replies
  listen        start the name server and the tunnels on the box's loopback
  counters      say how often each resource limit has been hit
  ports         list what listens on the box's loopback
  kernel-ready  note a kernel's own sockets, which `ports` leaves out
  sync          list, send and change the files of a workspace that is not mounted; see guest/files/sync.py
  connect       connect to a socket inside the box; raw bytes follow the JSON reply

Opened by the guest agent, and carrying raw bytes:
  proxy             one connection to the HTTP proxy
  tunnel HOST:PORT  one connection to that endpoint
  lookup NAME       answered by the ports to open on that name's stand-in address, as JSON; no ports is a refusal
  api               one connection to the gateway's API, with the guest's rights

A record is a kind (1 byte), a length (4, big-endian) and a body.
"""

from __future__ import annotations

import json
import os
import struct

JSON, STDIN, STDOUT, STDERR, RESIZE = range(5)
WINDOW_SIZE = struct.Struct(">HH")
"""The body of RESIZE: rows and columns."""
HEADER = struct.Struct(">BI")
MAX_FROM_GUEST = 128 * 1024

RUN_FOLDER = "/run/sandbox"
BUNDLE = RUN_FOLDER + "/guest.zip"
API_SOCKET = RUN_FOLDER + "/api"
STREAM_SOCKET = RUN_FOLDER + "/stream"
"""If an engine listens on this socket, the guest agent moves the stream to it after saying that it is ready."""
CA_BUNDLE = RUN_FOLDER + "/ca.pem"
ENV_FILE = RUN_FOLDER + "/variables.json"
"""The env that can change while a kernel runs: secrets' placeholders, and package managers' settings."""
WARM_KERNEL_FOLDER = RUN_FOLDER + "/waiting"
"""A warm kernel's working directory. It stays empty."""
HOME_LINKS = RUN_FOLDER + "/home"
"""A read-only tree of symlinks that lead from paths under ~ to the mounts."""
SCRIPTS = RUN_FOLDER + "/bin"
"""Wrapper scripts that come before the host's commands on PATH, so that those commands work on the layer."""
CONDAS = ("micromamba", "mamba", "conda")
CONDA_PREFIX = "/sandbox/conda"
CONDA_SCRIPTS = CONDA_PREFIX + "/etc/conda/activate.d"
ACTIVATION_VARIABLE = "JUPYTER_SANDBOX_NOT_ACTIVATED"
"""Tells a kernel why conda's activation failed."""
DRAFT_PREFIX = ".sandbox-"
"""The start of the name of a file that is still being written. Twelve hex digits follow it."""
NAME_SERVER = "127.0.0.53"
PACKAGE = "_sandbox_guest"
"""The name of our delivered code in the guest, where another version of `sandbox_kernel` may be installed."""
GRAMMAR = "grammar.json"
STARTING_VARIABLE = "JUPYTER_SANDBOX_STARTING"
RESUME_VARIABLE = "JUPYTER_SANDBOX_RESUME"
"""JSON for a kernel that replaces another: the next cell's `number`, and whether to load the saved `variables`."""
SAVED_VARIABLES = "/sandbox/.variables"
"""The saved namespace's path in a snapshot. Until it is in one, the file's name ends in a hyphen and 12 hex digits."""
OUTPUTS_VARIABLE = "JUPYTER_SANDBOX_OUTPUTS"
"""Tells the kernel the `outputs` setting, so that it can offer what will be shown. The gateway enforces it."""
HOME_VARIABLE = "JUPYTER_SANDBOX_USER_HOME"
"""What ~ means on the host, for hints about paths."""
PROXY_PORT = 29500
"""The proxy's port in the box. The next ten are for kernels that need TCP. All are below the ephemeral range."""


def draft_name() -> str:
    """Return a new temporary name for a file that is being written."""
    return DRAFT_PREFIX + os.urandom(6).hex()


def record(kind: int, body: bytes) -> bytes:
    """Encode one record."""
    return HEADER.pack(kind, len(body)) + body


def json_record(value: object) -> bytes:
    return record(JSON, json.dumps(value).encode())
