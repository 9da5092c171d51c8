"""The faces' way to the gateway."""

from .caller import describe_caller, surroundings
from .connection import Connection
from .gateways import call_gateway, call_sandbox, connect, list_sandboxes, stop_gateways
from .kernel import SandboxedKernel, read_config

__all__ = [
    "Connection",
    "SandboxedKernel",
    "call_gateway",
    "call_sandbox",
    "connect",
    "describe_caller",
    "list_sandboxes",
    "read_config",
    "stop_gateways",
    "surroundings",
]
