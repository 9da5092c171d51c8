"""What a user is told when stored files cannot be read or written."""

import contextlib
import errno
from collections.abc import Iterator

from ..errors import SandboxError
from ..text import printable


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "Nothing has changed. Free some space, for example with `jupyter sandbox prune`, and try again."
            raise SandboxError("no_space", f"The disk is too full: {error.strerror}.", hint) from None
        hint = "Check that path and its permissions."
        raise SandboxError(
            "store_failed", printable(f"Saved files cannot be read or written: {error}."), hint
        ) from None
