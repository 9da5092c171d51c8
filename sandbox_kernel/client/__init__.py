"""The faces' way to the gateway."""

from .caller import describe_caller, surroundings
from .connection import Connection, Feed, OnEvent
from .gateways import connect, connect_if_up, is_outdated, stop_gateways
from .kernel import KernelConfig, SandboxedKernel, read_config
from .screen import Screen
from .session import Session

__all__ = [
    "Connection",
    "Feed",
    "KernelConfig",
    "OnEvent",
    "SandboxedKernel",
    "Screen",
    "Session",
    "connect",
    "connect_if_up",
    "describe_caller",
    "is_outdated",
    "read_config",
    "stop_gateways",
    "surroundings",
]
