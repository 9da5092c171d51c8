"""papermill imports this as it starts, to find an engine. The one that it finds is its own.

It reads its input and first writes its output before it asks for a kernel, and so before the provisioner can
guard it. By then it would have followed a link that the guest of an earlier run had left.
"""

import warnings

from papermill.engines import NBClientEngine

from .errors import SandboxError, unsupported_system

__all__ = ["NBClientEngine"]

if not unsupported_system():
    from .client.batch_guard import guard_this_process

    try:
        guard_this_process()
    except SandboxError as error:  # it may be about to run something that has nothing to do with sandboxes
        warnings.warn(f"papermill is not kept from following links that sandboxed code left. {error}", stacklevel=1)
