"""TLS for inspected connections: TLS on any duplex, and the certificate authority that signs for the guest."""

import contextlib
import datetime
import functools
import os
import secrets
import ssl
import tempfile
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..policy.hosts import Host
from ..wire.aio import Duplex

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

T = TypeVar("T")

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
"""A fatal TLS alert, for a client that has sent only its hello."""

_DAY = 86400
_LEAF_DAYS = 7
_CA_DAYS = 365
_MAX_LEAVES = 256


@functools.lru_cache(16)
def client_context(roots: str | None) -> ssl.SSLContext:
    """Return a context that trusts only `roots`, or with None verifies nothing. The first call blocks."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if roots is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as curl does, for a company's intermediate CA
    for certificate in filter(str.strip, roots.split("-----BEGIN")):
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=f"-----BEGIN{certificate}")
    return context


class TlsDuplex:
    def __init__(self, inner: Duplex, context: ssl.SSLContext, server: Host | None) -> None:
        """`server` is the host to verify, or None to act as the server. Call `handshake` first."""
        self._inner = inner
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        name = None if server is None else str(server)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, name)
        self._has_ended = False
        self.close = inner.close
        self.abort = inner.abort

    async def handshake(self) -> None:
        await self._until_done(self._tls.do_handshake)

    async def read(self) -> bytes:
        try:
            parts = [await self._until_done(lambda: self._tls.read(1 << 16))]
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):  # HTTP's own framing shows whether it was cut short
            return b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while parts[-1] and self._incoming.pending:
                parts.append(self._tls.read(1 << 16))
        return b"".join(parts)

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    def end(self) -> None:
        """End the underlying stream. Nothing more is sent after this, not even TLS's own close_notify."""
        self._has_ended = True
        self._inner.end()

    async def send_close_notify(self) -> None:
        """End the TLS session. Without this, a client thinks that a reply with no length was truncated."""
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _until_done(self, step: Callable[[], T]) -> T:
        """Repeat a TLS operation, reading more from the stream each time that it needs more."""
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                await self._flush()
                data = await self._inner.read()
                if data:
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                await self._flush()
                return result

    async def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self._has_ended:
            await self._inner.write(data)


class CertificateAuthority:
    """A certificate authority for one sandbox. Only its guest trusts it, and its key stays in this process's memory.

    It has no name constraints, since a secret for any host can be set after programs have loaded their root
    certificates.
    """

    def __init__(self) -> None:
        """Make a new key and certificate. The first call imports `cryptography`, so make it in a thread."""
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization

        self._key = _new_key()
        self._name = _x509_name(f"sandbox-kernel {secrets.token_hex(4)}")
        self._leaves: dict[Host, tuple[float, ssl.SSLContext]] = {}
        builder = self._new_builder(self._name, self._key, _CA_DAYS, is_authority=True)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        self.certificate = self._sign(builder).public_bytes(serialization.Encoding.PEM).decode()

    def cached_context(self, host: Host) -> ssl.SSLContext | None:
        """Return the server context for this host, if one was created in the last day."""
        created, context = self._leaves.get(host, (0.0, None))
        return context if time.time() - created < _DAY else None

    def make_context(self, host: Host) -> ssl.SSLContext:
        """Issue a certificate for the host, and return a server context that presents it.

        Use it only for a host that the policy allows. This blocks; call it in a thread.
        """
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization

        key = _new_key()
        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        builder = self._new_builder(_x509_name(str(host)[-64:]), key, _LEAF_DAYS, is_authority=False)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        builder = builder.add_extension(x509.SubjectAlternativeName([name]), critical=False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
        )
        password = os.urandom(32).hex().encode()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # With no ticket to carry our acknowledgement, a client that uses Nagle's algorithm would wait 40 ms for it.
        context.num_tickets = 1
        # `ssl` loads a key only from a path, so the key is briefly on disk. Its password is only in memory.
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._sign(builder).public_bytes(serialization.Encoding.PEM))
            file.write(
                key.private_bytes(
                    serialization.Encoding.PEM,
                    serialization.PrivateFormat.PKCS8,
                    serialization.BestAvailableEncryption(password),
                )
            )
            file.flush()
            context.load_cert_chain(file.name, password=password)
        if len(self._leaves) >= _MAX_LEAVES:
            self._leaves.clear()
        self._leaves[host] = time.time(), context
        return context

    def _new_builder(
        self, subject: "x509.Name", key: "EllipticCurvePrivateKey", days: int, is_authority: bool
    ) -> "x509.CertificateBuilder":
        """Start a certificate, with the key identifiers and usages that Python 3.13's strict verification needs."""
        from cryptography import x509

        now = datetime.datetime.now(datetime.UTC)
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder(self._name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _sign(self, builder: "x509.CertificateBuilder") -> "x509.Certificate":
        from cryptography.hazmat.primitives import hashes

        return builder.sign(self._key, hashes.SHA256())


def _new_key() -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec

    return ec.generate_private_key(ec.SECP256R1())


def _x509_name(text: str) -> "x509.Name":
    from cryptography import x509

    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
