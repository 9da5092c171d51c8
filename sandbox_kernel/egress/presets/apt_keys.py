"""The keys that sign apt's sources, as text for the guest."""

import base64
import re

_BEGIN, _END = "-----BEGIN PGP PUBLIC KEY BLOCK-----", "-----END PGP PUBLIC KEY BLOCK-----"
_PUBLIC_KEY_PACKET = (b"\x98", b"\x99", b"\x9a", b"\xc6")


def armored(keyring: bytes) -> str:
    """Empty for a file that is not of public keys."""
    if keyring.startswith(_PUBLIC_KEY_PACKET):
        return f"{_BEGIN}\n\n{base64.encodebytes(keyring).decode()}{_END}\n"
    blocks = re.findall(f"{_BEGIN}.*?{_END}", keyring.decode(errors="replace"), re.DOTALL)
    return "".join(f"{block}\n" for block in blocks)
