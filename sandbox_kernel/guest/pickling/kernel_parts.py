"""Objects that belong to the running kernel, which are refused with a cause that a user can understand."""

from __future__ import annotations

_KERNEL = "a part of the running kernel"
_DESCRIPTIONS = {
    ("ipywidgets", "Widget"): "a widget, which is tied to the running kernel",
    ("comm", "BaseComm"): "a comm (a channel to the browser), which is tied to the running kernel",
    ("ipykernel", "Comm"): "a comm (a channel to the browser), which is tied to the running kernel",
    ("asyncio", "AbstractEventLoop"): "an event loop, which is tied to the running kernel",
    ("comm", "CommManager"): _KERNEL,
    ("IPython", "EventManager"): _KERNEL,
    ("jupyter_client", "Session"): _KERNEL,
}


def describe(kind: type) -> str | None:
    """Return what to call an object of this type if it is tied to the kernel, and otherwise None."""
    bases = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    for base in bases:
        if base in _DESCRIPTIONS:
            return _DESCRIPTIONS[base]
    packages = {package for package, _ in bases}
    is_part_of_shell = "IPython" in packages and ("traitlets", "Configurable") in bases
    return _KERNEL if is_part_of_shell or "ipykernel" in packages else None
