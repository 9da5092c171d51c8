"""The files and the configuration of a promoted image. All of it blocks."""

import base64
import binascii
import contextlib
import io
import posixpath
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...egress.vault import PLACEHOLDER_PREFIX
from ...engines import GUEST_ID, Image
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...planning import Plan, environment, etc
from ...policy.folders import LAYER, within
from ...store.snapshots.blobs import Blobs
from ...store.snapshots.catalog import SnapshotRecord
from ...store.snapshots.manifest import Manifest
from ...text import printable
from ...wire import records
from . import tar_stream

_SCRATCH = ("home/.cache", "home/.npm", "home/.ipython", "home/.*_history", "apt", "conda-cache", "installing")
_OUR_PATHS = re.compile(r"env/lib/[^/]+/site-packages/~sandbox\.pth")
_PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_PREFIX).encode() + rb"[0-9a-f]{32}")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----((?:[A-Za-z0-9+/\s]|\\n){1,400})")
_AUTHORITY = re.compile(rb"\x0c\x17sandbox-kernel [0-9a-f]{8}")
"""As the issuer, in DER. So an earlier sandbox's is known too."""
_OVERLAP = 128 << 10
_NAMED = 5
_LEAST_TELLING = 12


class SecretScanner:
    def __init__(self, secrets: Collection[bytes]) -> None:
        self._secrets = secrets

    def finds_a_value(self, pieces: Iterable[bytes]) -> bool:
        """For a whole system's files, among which a short secret would be found by chance."""
        data, secrets = b"", [secret for secret in self._secrets if len(secret) >= _LEAST_TELLING]
        for piece in pieces if secrets else ():
            data = data[-_OVERLAP:] + piece
            if any(secret in data for secret in secrets):
                return True
        return False

    def finds(self, pieces: Iterable[bytes]) -> str | None:
        """What they hold that must not be in an image."""
        data = b""
        for piece in pieces:
            data = data[-_OVERLAP:] + piece
            if any(secret in data for secret in self._secrets):
                return "a secret"
            if _PLACEHOLDER.search(data):
                return "a secret's placeholder"
            if any(map(_AUTHORITY.search, (data, *map(_decoded, _CERTIFICATE.findall(data))))):
                return "a sandbox's certificate authority"
        return None


class Contents:
    def __init__(self, blobs: Blobs, record: SnapshotRecord, plan: Plan, excluded: Sequence[str]) -> None:
        assert record.about.workspace
        workspace = plan.workspace.guest_path
        self._home_links: Mapping[str, str] = plan.box.bind["home_links"]
        self._blobs = blobs
        of_layer = [each.removeprefix(LAYER) or "*" for each in excluded if within(each, LAYER)]
        of_workspace = [each.removeprefix(f"{workspace}/") for each in excluded if not within(each, LAYER)]
        parts = (LAYER, record.about.layer, [*_SCRATCH, *of_layer]), (workspace, record.about.workspace, of_workspace)
        self._tops: dict[str, Manifest] = {}
        for top, digest, patterns in parts:
            is_left_out = tar_stream.matcher(patterns)
            with translate_os_errors():
                self._tops[top] = {path: it for path, it in blobs.manifest(digest).items() if not is_left_out(path)}

    def members(self, sieve: SecretScanner) -> Iterator[bytes]:
        """Raises, before the archive's end, if the sieve has found anything."""
        found: list[str] = []
        with translate_os_errors():
            yield from tar_stream.gathered(piece for piece in self._pieces(sieve, found) if not found)
        if found:
            more = f", and {len(found) - _NAMED} more" if found[_NAMED:] else ""
            message = printable(f"No image was made, since {'; '.join(found[:_NAMED])}{more}.")
            raise SandboxError("holds_secret", message, "Remove those files, or leave them out with `--exclude`.")

    def _pieces(self, sieve: SecretScanner, found: list[str]) -> Iterator[bytes]:
        for top, manifest in self._tops.items():
            yield tar_stream.header(top, tarfile.DIRTYPE, 0o755, owner=GUEST_ID)
            for path, entry in manifest.items():
                full, same = f"{top}/{path}", (entry.mode, entry.modified, GUEST_ID)
                what = sieve.finds([f"{path}\0{entry.content}".encode(errors="surrogateescape")])
                if what:
                    full = f"a name in {top}"
                elif entry.kind == "file":
                    with open(self._blobs.object(entry.content), "rb") as file:
                        what = sieve.finds(tar_stream.content(file, entry.size))
                        file.seek(0)
                        own = _without_ours(file.read(1 << 20)) if top == LAYER and _OUR_PATHS.fullmatch(path) else None
                        size = entry.size if own is None else len(own)
                        yield tar_stream.header(full, tarfile.REGTYPE, *same, size=size)
                        yield from tar_stream.content(file if own is None else io.BytesIO(own), size)
                elif entry.kind == "link" and within(entry.content, records.HOME_LINKS):
                    yield from self._direct_links(entry.content.removeprefix(f"{records.HOME_LINKS}/"), same[1])
                elif entry.kind == "link":
                    yield tar_stream.header(full, tarfile.SYMTYPE, *same, link=entry.content)
                else:
                    yield tar_stream.header(full, tarfile.DIRTYPE, *same)
                found += [f"{full} holds {what}"] if what else []

    def _direct_links(self, below: str, modified: int) -> Iterator[bytes]:
        """Yield links from the home folder straight to the mounts. An ordinary container has no tree of links."""
        for path, target in self._home_links.items():
            if within(path, below):
                yield tar_stream.header(f"{etc.HOME}/{path}", tarfile.SYMTYPE, 0o777, modified, GUEST_ID, link=target)


def configuration(
    base: Image, plan: Plan, own: Mapping[str, str], command: str | list[str], cwd: str | None, ports: Sequence[str]
) -> dict[str, Any]:
    """`own` are the variables that were set for it. Those that were passed on from the user's own are left out."""
    for volume in base.config.get("Volumes") or ():
        if any(within(volume, top) or within(top, volume) for top in (LAYER, plan.workspace.guest_path)):
            message = printable(f"The image has the VOLUME {volume}, in which files cannot be kept.")
            raise SandboxError("incompatible", message, "Use an image without it.")
    path = ":".join([*plan.path, base.env.get("PATH") or ":".join(environment.SYSTEM_PATH)])
    usual = {
        "HOME": etc.HOME,
        "USER": etc.USER,
        "LANG": "C.UTF-8",
        "VIRTUAL_ENV": environment.ENVIRONMENT,
        "PATH": path,
    }
    env = {**base.env, **usual, **plan.settings.profile.env, **own}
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
    """Raises ValueError."""
    if not ((found := re.fullmatch(r"([0-9]{1,5})(/tcp|/udp)?", text.strip().lower())) and 0 < int(found[1]) < 65536):
        raise ValueError("it must be a number from 1 to 65535, and may end in /tcp or /udp")
    return f"{int(found[1])}{found[2] or '/tcp'}"


def _without_ours(paths: bytes) -> bytes:
    """The code that the gateway delivers is not there in an ordinary container."""
    ours = records.BUNDLE.encode(), records.PACKAGE.encode()
    return b"".join(line for line in paths.splitlines(keepends=True) if not any(word in line for word in ours))


def _decoded(text: bytes) -> bytes:
    letters = re.sub(rb"\\n|\s", b"", text)
    with contextlib.suppress(binascii.Error):
        return base64.b64decode(letters[: len(letters) // 4 * 4])
    return b""
