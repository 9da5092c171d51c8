"""The stream between the gateway and the agent. Both ends share it, so it needs only Python 3.9."""
