"""Installs the symlink guard when papermill starts.

papermill reads its input and first writes its output before it asks for a kernel, and so before the provisioner can
guard it. By then it would have followed a symlink that the guest of an earlier run had left. But it imports every
engine's entry point first, so this module is registered as one. The engine that it exports is papermill's own.
"""

import warnings

from papermill.engines import NBClientEngine

from .errors import SandboxError, unsupported_system

__all__ = ["NBClientEngine"]

if not unsupported_system():
    from .client.batch_guard import guard_this_process

    try:
        guard_this_process()
    except SandboxError as error:  # only warn, because this run may not use a sandbox at all
        warnings.warn(f"papermill may follow symlinks that sandboxed code left. {error}", stacklevel=1)
