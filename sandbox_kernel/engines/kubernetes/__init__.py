"""The engine `kubernetes`: a pod for each box."""

from .engine import Kubernetes

__all__ = ["Kubernetes"]
