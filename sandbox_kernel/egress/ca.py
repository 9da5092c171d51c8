"""One sandbox's certificate authority. Only its guest trusts it, and its key never leaves this process's memory.

It has no name constraints, since a secret for any host can be set after programs have loaded their roots.
"""

import datetime
import ipaddress
import os
import secrets
import ssl
import tempfile
import time
from typing import TYPE_CHECKING

from ..policy.hosts import Host

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

_DAY = 86400
_LEAF_DAYS, _OWN_DAYS = 7, 365
_MAX_LEAVES = 256


class CertificateAuthority:
    def __init__(self) -> None:
        """Blocks the first time, to import."""
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization

        self._key = _new_key()
        self._name = _name(f"sandbox-kernel {secrets.token_hex(4)}")
        self._leaves: dict[Host, tuple[float, ssl.SSLContext]] = {}
        builder = self._begin(self._name, self._key, _OWN_DAYS, is_authority=True)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        self.certificate = self._sign(builder).public_bytes(serialization.Encoding.PEM).decode()

    def known_context(self, host: Host) -> ssl.SSLContext | None:
        made, context = self._leaves.get(host, (0.0, None))
        return context if time.time() - made < _DAY else None

    def make_context(self, host: Host) -> ssl.SSLContext:
        """Blocks. Call it only for a host that the policy has allowed."""
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization as forms

        key = _new_key()
        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(ipaddress.ip_address(host))
        builder = self._begin(_name(str(host)[-64:]), key, _LEAF_DAYS, is_authority=False)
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
        # `ssl` loads a key only from a path, so it is on disk for a moment, under a password that is not.
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._sign(builder).public_bytes(forms.Encoding.PEM))
            file.write(
                key.private_bytes(
                    forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.BestAvailableEncryption(password)
                )
            )
            file.flush()
            context.load_cert_chain(file.name, password=password)
        if len(self._leaves) >= _MAX_LEAVES:
            self._leaves.clear()
        self._leaves[host] = time.time(), context
        return context

    def _begin(
        self, subject: "x509.Name", key: "EllipticCurvePrivateKey", days: int, is_authority: bool
    ) -> "x509.CertificateBuilder":
        """With the key identifiers and usages that Python 3.13's strict verification demands."""
        from cryptography import x509

        now = datetime.datetime.now(datetime.UTC)
        usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, is_authority, False, False)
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


def _name(text: str) -> "x509.Name":
    from cryptography import x509

    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
