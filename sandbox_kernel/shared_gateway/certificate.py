"""The service's own certificate, which may be renewed while it runs."""

import ssl

from ..engines.lookout import stamp
from ..errors import SandboxError


class Certificate:
    def __init__(self, cert_file: str, key_file: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = cert_file, key_file
        self._stamps = list(map(stamp, self._files))
        self._load(self.context)

    async def renew(self) -> None:
        if (now := list(map(stamp, self._files))) != self._stamps:
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # a pair that is half replaced would spoil ours
            self._load(self.context)
            self._stamps = now

    def _load(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            message = f"{' and '.join(self._files)} are not a certificate and its key: {error.strerror}."
            raise SandboxError("bad_settings", message, "Give PEM files that this user can read.") from None
