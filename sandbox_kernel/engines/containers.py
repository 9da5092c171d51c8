GATEWAY_LABEL = "sandbox-kernel.gateway"

SANDBOX_LABEL = "sandbox-kernel.sandbox"

NO_GPUS = "NVIDIA_VISIBLE_DEVICES", "void"
"""Where NVIDIA's runtime is the default, an image that sets this variable to `all` would get every GPU."""


def is_gvisor(runtime: str) -> bool:
    return "runsc" in runtime or "gvisor" in runtime
