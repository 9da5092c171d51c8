"""The faces' way to the gateway."""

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
