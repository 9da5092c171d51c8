"""An exported snapshot: importing it, unpacking it, and exporting it again.

An input is one byte that chooses a mode, and then the data. The checksum is always added here, or no mutated input
would reach the parser.

- RAW: the data is the file.
- PLAIN: the data is the content of the gzip stream.
- PARTS: the data is the head and the manifests, separated by NUL. In a manifest, "@N" stands for the digest of N bytes.
  The lengths and the files' contents are added here.
"""

import gzip
import hashlib
import io
import os
import re
import stat
import tempfile
from pathlib import Path

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.store.snapshots import archive, manifest
from sandbox_kernel.store.snapshots.blobs import BlobBatch, Blobs, StorageAllowance
from sandbox_kernel.store.snapshots.catalog import SnapshotMetadata, SnapshotRecord
from sandbox_kernel.store.snapshots.folders import unpack

RAW, PLAIN, PARTS = range(3)
FIRST_LINE = b"sandbox-kernel snapshot 1\n"
ALLOWANCE = 8 * 4096
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def seeds() -> list[bytes]:
    found = []
    for has_workspace in (False, True):
        with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
            written = _example(Path(folder), has_workspace)[:-32]
        plain = gzip.decompress(written.removeprefix(FIRST_LINE))
        stream = io.BytesIO(plain)
        parts = b"\0".join(stream.read(int.from_bytes(stream.read(8))) for _ in range(3 if has_workspace else 2))
        for size in (0, 3, 20):
            parts = parts.replace(_digest(size), b"@%d" % size)
        found += [bytes([RAW]) + written, bytes([PLAIN]) + plain, bytes([PARTS]) + parts]
    return found


def check(data: bytes) -> bool:
    if not data:
        return False
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as name:
        top = Path(name)
        blobs = Blobs(top / "store")
        try:
            record = _import(blobs, _file(data[0] % 3, data[1:]))
        except SandboxError as error:
            assert error.reason in ("bad_archive", "quota"), error
            assert error.message.isprintable()
            return False
        assert sum(path.stat().st_size for path in blobs.objects.glob("*/*")) <= ALLOWANCE
        for digest in set(record.manifests):
            _check_unpacking(blobs, blobs.manifest(digest), top / digest)
        assert set(os.listdir(top)) == {"store", *record.manifests}, "something was written outside the folder"
        again = _import(blobs, _export(blobs, record))
        assert (again.name, again.about) == (record.name, record.about), "exporting it again changes it"
    return True


def _file(mode: int, data: bytes) -> bytes:
    if mode == PARTS:
        placeholder = re.compile(rb'(?<=")@(\d{1,4})(?=")')
        sizes = dict.fromkeys(map(int, placeholder.findall(data)))
        parts = placeholder.sub(lambda match: _digest(int(match[1])), data).split(b"\0")
        data = b"".join(len(part).to_bytes(8) + part for part in parts) + b"".join(b"x" * size for size in sizes)
    if mode != RAW:
        data = FIRST_LINE + gzip.compress(data, 1, mtime=0)
    return data + hashlib.sha256(data).digest()


def _digest(size: int) -> bytes:
    return hashlib.sha256(b"x" * size).hexdigest().encode()


def _batch(blobs: Blobs, folder: Path) -> BlobBatch:
    return BlobBatch(blobs, folder, StorageAllowance(ALLOWANCE, SandboxError("quota", "The store is full.")))


def _import(blobs: Blobs, content: bytes) -> SnapshotRecord:
    with tempfile.TemporaryFile(dir=IN_MEMORY) as file:
        file.write(content)
        file.seek(0)
        reader = archive.ArchiveReader(file, "fuzz.snapshot", lambda done, total: None)
        with blobs.shared_lock(), blobs.draft() as folder:
            batch = _batch(blobs, folder)
            name, about = reader.take(batch, lambda name: None)
            batch.commit()
    return SnapshotRecord("id", name, "owner", "", None, batch.added, about)


def _export(blobs: Blobs, record: SnapshotRecord) -> bytes:
    file = io.BytesIO()
    archive.write(blobs, record, file.write, lambda done, total: None)
    return file.getvalue()


def _check_unpacking(blobs: Blobs, entries: manifest.Manifest, target: Path) -> None:
    # This comes first, so that a fault in the parser cannot make the harness itself write outside its folder.
    for path in entries:
        parts = path.split("/")
        assert not {"", ".", ".."} & set(parts), "a path leads outside the folder"
        for depth in range(1, len(parts)):
            assert entries["/".join(parts[:depth])].kind == "folder", "a path leads through a symlink"
    unpack(blobs, entries, target)
    found = [Path(folder, name) for folder, folders, files in os.walk(target) for name in (*folders, *files)]
    assert {str(path.relative_to(target)) for path in found} == set(entries)
    for path, entry in entries.items():
        mode = (target / path).lstat().st_mode
        assert not mode & (stat.S_ISUID | stat.S_ISGID)
        if entry.kind == "file":
            assert stat.S_ISREG(mode) and hashlib.sha256((target / path).read_bytes()).hexdigest() == entry.content
        elif entry.kind == "link":
            assert os.readlink(target / path) == entry.content
        else:
            assert stat.S_ISDIR(mode)


def _example(top: Path, has_workspace: bool) -> bytes:
    blobs = Blobs(top)
    with blobs.shared_lock(), blobs.draft() as folder:
        batch = _batch(blobs, folder)

        def file(size: int) -> manifest.ManifestEntry:
            return batch.add(io.BytesIO(b"x" * size).read, manifest.entry("file", 0o644, size, 1))

        layer = {
            "a": manifest.entry("folder", 0o755, 0, 1),
            "a/b": file(3),
            "a/c": manifest.entry("link", 0o777, 0, 1, "../d"),
            "d": file(0),
            "é\udcff": file(3),
        }
        about = SnapshotMetadata(
            layer=batch.add_manifest(layer),
            workspace=batch.add_manifest({"notes.txt": file(20)}) if has_workspace else None,
            created=1.0,
            source="work",
            size=0,
            files=0,
            image="host",
            base_image="host",
            python="3.12",
            machine="x86_64",
            packages={"numpy": "2.0"},
            variables=["x"],
        )
        batch.commit()
    return _export(blobs, SnapshotRecord("id", "example", "owner", "", None, 0, about))
