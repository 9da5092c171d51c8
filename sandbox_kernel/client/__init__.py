"""The client that every face uses to reach a gateway.

`Session` calls any operation, on whichever gateway has the sandbox. `SandboxedKernel` drives a kernel in a sandbox of
its own. Both start this environment's gateway when they need it, and raise SandboxError for every failure.
"""

from .caller import base_caller, describe_caller
from .connection import Connection, Feed, OnEvent
from .gateways import connect, connect_if_up, is_outdated, stop_gateways
from .kernel import KernelConfig, SandboxedKernel, read_config
from .session import Session
from .terminal_filter import TerminalFilter

__all__ = [
    "Connection",
    "Feed",
    "KernelConfig",
    "OnEvent",
    "SandboxedKernel",
    "Session",
    "TerminalFilter",
    "base_caller",
    "connect",
    "connect_if_up",
    "describe_caller",
    "is_outdated",
    "read_config",
    "stop_gateways",
]
