"""The root certificates that a guest trusts, and the env that points its tools at them."""

import functools
import os
import re
import time
from collections.abc import Iterable

VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
GUEST_VARIABLES = (
    *VARIABLES,
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "DENO_CERT",
    "HTTPLIB2_CA_CERTS",
)

_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_MAX_FILE_BYTES = 4 << 20


def certificates(path: str) -> list[str]:
    """Return the file's certificates, and nothing else: a private key in the same file stays on the host."""
    if not os.path.isfile(path):
        return []
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return _CERTIFICATE.findall(file.read(_MAX_FILE_BYTES))
    except OSError:
        return []


def system_files() -> list[str]:
    """Return the path of the system's certificate bundle, in a list that is empty if there is none."""
    return [path for path in _SYSTEM_BUNDLES if os.path.isfile(path)][:1]


def bundle(files: Iterable[str]) -> str:
    """Return the distinct certificates in these files, as PEM. The result is cached until a file changes."""
    return _bundle(tuple((path, _file_version(path)) for path in files))


def _file_version(path: str) -> object:
    """Return a value that differs whenever the file may have changed."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    # A file that has just changed could change again within the same clock tick, so it is not cached.
    return (found.st_ino, found.st_ctime_ns) if time.time() - found.st_ctime > 2 else object()


@functools.lru_cache(8)
def _bundle(files: tuple[tuple[str, object], ...]) -> str:
    found = (block for path, _ in files for block in certificates(path))
    return "".join(f"{block}\n" for block in dict.fromkeys(found))
