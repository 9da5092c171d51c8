"""The faces' way to the gateway."""

from .caller import describe_caller, surroundings
from .connection import Connection, Feed, OnEvent
from .gateways import connect, stop_gateways
from .kernel import SandboxedKernel, read_config
from .screen import Screen
from .session import Session

__all__ = [
    "Connection",
    "Feed",
    "OnEvent",
    "SandboxedKernel",
    "Screen",
    "Session",
    "connect",
    "describe_caller",
    "read_config",
    "stop_gateways",
    "surroundings",
]
