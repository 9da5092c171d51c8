"""The files and the configuration of an image that `promote` makes from a sandbox. Everything here blocks."""

import base64
import binascii
import contextlib
import io
import posixpath
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...engines import GUEST_ID, Image
from ...errors import SandboxError
from ...hostfs.safe_dir import translate_os_errors
from ...planning import Plan, environment, etc
from ...policy.folders import LAYER, within
from ...policy.secrets import PLACEHOLDER_PREFIX
from ...store.snapshots.blobs import Blobs
from ...store.snapshots.catalog import SnapshotRecord
from ...store.snapshots.manifest import Manifest
from ...text import printable
from ...wire import records
from . import tar_stream

_SCRATCH = ("home/.cache", "home/.npm", "home/.ipython", "home/.*_history", "apt", "conda-cache", "installing")
_GATEWAY_PTH = re.compile(r"env/lib/[^/]+/site-packages/~sandbox\.pth")
_PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_PREFIX).encode() + rb"[0-9a-f]{32}")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----((?:[A-Za-z0-9+/\s]|\\n){1,400})")
_AUTHORITY = re.compile(rb"\x0c\x17sandbox-kernel [0-9a-f]{8}")
"""The name of a sandbox's certificate authority in DER. It matches the authority of an earlier sandbox too."""
_OVERLAP = 128 << 10
_MAX_REPORTED = 5
_MIN_SECRET_BYTES = 12


class SecretScanner:
    """Searches a stream of bytes for what must not be in an image."""

    def __init__(self, secrets: Collection[bytes]) -> None:
        self._secrets = secrets

    def contains_secret(self, pieces: Iterable[bytes]) -> bool:
        """Return True if the pieces hold a long secret.

        Use it for a whole image, where a short one occurs by chance.
        """
        secrets = [secret for secret in self._secrets if len(secret) >= _MIN_SECRET_BYTES]
        return bool(secrets) and any(secret in data for data in _overlapping(pieces) for secret in secrets)

    def first_finding(self, pieces: Iterable[bytes]) -> str | None:
        """Name the first secret, placeholder or certificate authority in the pieces, or return None."""
        for data in _overlapping(pieces):
            if any(secret in data for secret in self._secrets):
                return "a secret"
            if _PLACEHOLDER.search(data):
                return "a secret's placeholder"
            if any(map(_AUTHORITY.search, (data, *map(_decode_base64, _CERTIFICATE.findall(data))))):
                return "a sandbox's certificate authority"
        return None


class ImageFiles:
    """The layer and the workspace of a snapshot, as the files of an image."""

    def __init__(self, blobs: Blobs, record: SnapshotRecord, plan: Plan, excluded: Sequence[str]) -> None:
        assert record.about.workspace
        workspace = plan.workspace.guest_path
        self._home_links: Mapping[str, str] = plan.box.bind["home_links"]
        self._blobs = blobs
        of_layer = [each.removeprefix(LAYER) or "*" for each in excluded if within(each, LAYER)]
        of_workspace = [each.removeprefix(f"{workspace}/") for each in excluded if not within(each, LAYER)]
        self._manifests = {
            LAYER: self._read_manifest(record.about.layer, [*_SCRATCH, *of_layer]),
            workspace: self._read_manifest(record.about.workspace, of_workspace),
        }

    def _read_manifest(self, digest: str, excluded: Sequence[str]) -> Manifest:
        is_excluded = tar_stream.matcher(excluded)
        with translate_os_errors():
            return {path: entry for path, entry in self._blobs.manifest(digest).items() if not is_excluded(path)}

    def members(self, scanner: SecretScanner) -> Iterator[bytes]:
        """Yield the members of a tar archive. If the scanner finds anything, raise SandboxError before its end."""
        found: list[str] = []
        with translate_os_errors():
            yield from tar_stream.in_chunks(piece for piece in self._pieces(scanner, found) if not found)
        if found:
            more = f", and {len(found) - _MAX_REPORTED} more" if found[_MAX_REPORTED:] else ""
            message = printable(f"No image was made, since {'; '.join(found[:_MAX_REPORTED])}{more}.")
            raise SandboxError("holds_secret", message, "Remove those files, or leave them out with `--exclude`.")

    def _pieces(self, scanner: SecretScanner, found: list[str]) -> Iterator[bytes]:
        for top, manifest in self._manifests.items():
            yield tar_stream.header(top, tarfile.DIRTYPE, 0o755, owner=GUEST_ID)
            for path, entry in manifest.items():
                name = f"{top}/{path}"
                metadata = entry.mode, entry.modified, GUEST_ID
                if secret := scanner.first_finding([f"{path}\0{entry.content}".encode(errors="surrogateescape")]):
                    found.append(f"a name in {top} holds {secret}")
                elif entry.kind == "file":
                    with open(self._blobs.object(entry.content), "rb") as file:
                        if secret := scanner.first_finding(tar_stream.content(file, entry.size)):
                            found.append(f"{name} holds {secret}")
                            continue
                        file.seek(0)
                        if top == LAYER and _GATEWAY_PTH.fullmatch(path):
                            text = _without_gateway_paths(file.read(1 << 20))
                            yield tar_stream.header(name, tarfile.REGTYPE, *metadata, size=len(text))
                            yield from tar_stream.content(io.BytesIO(text), len(text))
                        else:
                            yield tar_stream.header(name, tarfile.REGTYPE, *metadata, size=entry.size)
                            yield from tar_stream.content(file, entry.size)
                elif entry.kind == "link" and within(entry.content, records.HOME_LINKS):
                    below = entry.content.removeprefix(f"{records.HOME_LINKS}/")
                    yield from self._direct_symlinks(below, entry.modified)
                elif entry.kind == "link":
                    yield tar_stream.header(name, tarfile.SYMTYPE, *metadata, link=entry.content)
                else:
                    yield tar_stream.header(name, tarfile.DIRTYPE, *metadata)

    def _direct_symlinks(self, below: str, modified: int) -> Iterator[bytes]:
        """Yield symlinks from the home folder straight to the mounts. An ordinary container has no tree of symlinks."""
        for path, target in self._home_links.items():
            if within(path, below):
                yield tar_stream.header(f"{etc.HOME}/{path}", tarfile.SYMTYPE, 0o777, modified, GUEST_ID, link=target)


def configuration(
    base: Image, plan: Plan, own: Mapping[str, str], command: str | list[str], cwd: str | None, ports: Sequence[str]
) -> dict[str, Any]:
    """Return the image's configuration.

    `own` holds the environment variables that were set for the sandbox. Those passed on from the user's environment are
    left out.
    """
    for volume in base.config.get("Volumes") or ():
        if any(within(volume, top) or within(top, volume) for top in (LAYER, plan.workspace.guest_path)):
            message = printable(f"The image has the VOLUME {volume}, in which files cannot be kept.")
            raise SandboxError("incompatible", message, "Use an image without it.")
    path = ":".join([*plan.path, base.env.get("PATH") or ":".join(environment.SYSTEM_PATH)])
    defaults = {
        "HOME": etc.HOME,
        "USER": etc.USER,
        "LANG": "C.UTF-8",
        "VIRTUAL_ENV": environment.ENVIRONMENT,
        "PATH": path,
    }
    env = {**base.env, **defaults, **plan.settings.profile.env, **own}
    return {
        "User": f"{GUEST_ID}:{GUEST_ID}",
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": posixpath.normpath(posixpath.join(plan.workspace.cwd, cwd or "")),
        "Entrypoint": [],
        "Cmd": ["/bin/sh", "-c", command] if isinstance(command, str) else command,
        "Healthcheck": {"Test": ["NONE"]},
        "ExposedPorts": {**(base.config.get("ExposedPorts") or {}), **{port: {} for port in ports}},
    }


def port(text: str) -> str:
    """Normalise a port to expose, such as "80" to "80/tcp". Raise ValueError if it is malformed."""
    found = re.fullmatch(r"([0-9]{1,5})(/tcp|/udp)?", text.strip().lower())
    if not (found and 0 < int(found[1]) < 65536):
        raise ValueError("it must be a number from 1 to 65535, and may end in /tcp or /udp")
    return f"{int(found[1])}{found[2] or '/tcp'}"


def _overlapping(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each piece after the end of what came before it, so that a match across two pieces is found."""
    data = b""
    for piece in pieces:
        data = data[-_OVERLAP:] + piece
        yield data


def _without_gateway_paths(paths: bytes) -> bytes:
    """Remove the lines of a .pth file that load the gateway's code, which an ordinary container lacks."""
    ours = records.BUNDLE.encode(), records.PACKAGE.encode()
    return b"".join(line for line in paths.splitlines(keepends=True) if not any(word in line for word in ours))


def _decode_base64(text: bytes) -> bytes:
    letters = re.sub(rb"\\n|\s", b"", text)
    with contextlib.suppress(binascii.Error):
        return base64.b64decode(letters[: len(letters) // 4 * 4])
    return b""
