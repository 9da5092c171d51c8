"""What travels on a channel. Its label names a service.

Opened by the gateway, each beginning with a JSON record that holds the request:
  bind     prepare the box; answered by one JSON record
  finish-bind   finish that, for a box that was started as a spare; answered by one JSON record
  build    instead, prepare a builder box; answered by one JSON record
  run      run a process; STDIN records in, and STDOUT, STDERR and a last JSON record out.
           Closing the channel before that last record kills the process's group.
  signal   signal the group of a process that `run` started
  write    write files; answered by one JSON record
  files    list, read and change files, as `guest/files/service.py` describes
  listen   start the name server and the tunnels on the box's loopback; answered by one JSON record
  counters say how often the limits have acted; answered by one JSON record
  ports    list what listens on the box's loopback; answered by one JSON record
  kernel-ready   note a kernel's own sockets, which `ports` leaves out; answered by one JSON record
  sync     list, send and change the files of a workspace that is not mounted; see guest/files/sync.py
  connect  join a socket inside the box; answered by one JSON record, and raw bytes from then on

Opened by the agent, and carrying raw bytes:
  proxy             one connection to the HTTP proxy
  tunnel HOST:PORT  one connection to that endpoint
  lookup NAME       answered by the ports that a stand-in for that name needs, as JSON; none refuses it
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
"""If an engine listens here, the agent takes that for the stream once it has said that it is ready."""
CA_BUNDLE = RUN_FOLDER + "/ca.pem"
ENV_FILE = RUN_FOLDER + "/variables.json"
"""Those that can change while a kernel runs: secrets' placeholders, and package managers' settings."""
WARM_KERNEL_FOLDER = RUN_FOLDER + "/waiting"
"""A spare kernel's working directory. It stays empty."""
HOME_LINKS = RUN_FOLDER + "/home"
"""A read-only tree of the links by which paths under ~ lead to the mounts."""
SCRIPTS = RUN_FOLDER + "/bin"
"""Commands that take the place of the host's on PATH, so that they work on the layer."""
CONDAS = ("micromamba", "mamba", "conda")
CONDA_PREFIX = "/sandbox/conda"
CONDA_SCRIPTS = CONDA_PREFIX + "/etc/conda/activate.d"
ACTIVATION_VARIABLE = "JUPYTER_SANDBOX_NOT_ACTIVATED"
"""Tells a kernel why conda's activation failed."""
DRAFT_PREFIX = ".sandbox-"
"""With 12 hex digits after it, the name of a file that is still being written."""
NAME_SERVER = "127.0.0.53"
PACKAGE = "_sandbox_guest"
"""The name of our delivered code in the guest, where another version of `sandbox_kernel` may be installed."""
GRAMMAR = "grammar.json"
STARTING_VARIABLE = "JUPYTER_SANDBOX_STARTING"
RESUME_VARIABLE = "JUPYTER_SANDBOX_RESUME"
"""For a kernel that follows another: as JSON, the next cell's `number`, and whether to load the `variables`."""
SAVED_VARIABLES = "/sandbox/.variables"
"""With a hyphen and 12 hex digits after it, a file that is yet to go into a snapshot under this name."""
OUTPUTS_VARIABLE = "JUPYTER_SANDBOX_OUTPUTS"
"""Tells the kernel the `outputs` setting, so that it can offer what will be shown. The gateway enforces it."""
HOME_VARIABLE = "JUPYTER_SANDBOX_USER_HOME"
"""What ~ means on the host, for hints about paths."""
PROXY_PORT = 29500
"""Below the ephemeral range, as are the ten after it, which kernels that need TCP get."""


def draft_name() -> str:
    return DRAFT_PREFIX + os.urandom(6).hex()


def record(kind: int, body: bytes) -> bytes:
    return HEADER.pack(kind, len(body)) + body


def json_record(value: object) -> bytes:
    return record(JSON, json.dumps(value).encode())
