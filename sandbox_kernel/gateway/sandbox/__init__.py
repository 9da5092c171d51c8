"""The sandbox's state machine, and the protocol by which features attach to it. It imports no feature."""
