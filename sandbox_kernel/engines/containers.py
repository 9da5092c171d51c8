"""What the engines that run containers have in common. A later gateway's sweep finds containers by the labels."""

GATEWAY_LABEL = "sandbox-kernel.gateway"
SANDBOX_LABEL = "sandbox-kernel.sandbox"

NO_GPUS = "NVIDIA_VISIBLE_DEVICES", "void"
"""An environment variable and its value. Without it, an image could ask NVIDIA's runtime for every GPU."""


def is_gvisor(runtime: str) -> bool:
    return "runsc" in runtime or "gvisor" in runtime
