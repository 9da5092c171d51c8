"""The errors that a user sees when stored files cannot be read or written."""

import contextlib
import errno
from collections.abc import Iterator

from ..errors import SandboxError
from ..text import printable


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn an OSError in the block into a SandboxError. Connection errors and timeouts pass unchanged."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "Nothing has changed. Free some space, for example with `jupyter sandbox prune`, and try again."
            raise SandboxError("no_space", f"The disk is too full: {error.strerror}.", hint) from None
        message = printable(f"Saved files cannot be read or written: {error}.")
        raise SandboxError("store_failed", message, "Check that path and its permissions.") from None
