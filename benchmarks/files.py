"""A 2 GiB file up and down, with the peak memory of each process on its way; and a folder of small files."""

import contextlib
import hashlib
import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from sandbox_kernel import Sandbox

from .measure import MIB
from .rig import Rig, User

SIZE = 2048 * MIB
SMALL_FILES = 2000
MAX_GROWTH = 64 * MIB


def run(rig: Rig, rounds: int) -> list[bool]:
    return [is_met for engine, user in rig.users(pool=0) for is_met in _measure(engine, user, rounds)]


def _measure(engine: str, user: User, rounds: int) -> list[bool]:
    with user, Sandbox.create() as sandbox:
        big, back, small = (user.home / name for name in ("big", "back", "small"))
        _make_files(big, small)
        pids = {"client": os.getpid(), "gateway": user.gateways()[0].pid}

        def peaks() -> dict[str, int]:
            """Return each process's peak memory as Linux recorded it, so that no spike is missed."""
            found = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in pids.items()}
            found["agent"] = sandbox.read("/proc/self/status")
            return {name: int(status.partition("VmHWM:")[2].split()[0]) << 10 for name, status in found.items()}

        def write_bytes() -> None:
            with open(big, "rb") as file:
                sandbox.write_bytes("big", file)

        def iter_bytes() -> None:
            with open(back, "wb") as file:
                file.writelines(sandbox.iter_bytes("big"))

        def timed(name: str, work: Callable[[], object], tidy: Callable[[], object]) -> None:
            times = []
            for _ in range(rounds):
                tidy()
                started_at = time.perf_counter()
                work()
                times.append(time.perf_counter() - started_at)
            print(f"{engine:12}{name:32}{statistics.median(times):6.1f} s")

        def clear_guest() -> None:
            for name in ("big", "small"):
                sandbox.rm(name, recursive=True, missing_ok=True)

        def clear_host() -> None:
            with contextlib.suppress(FileNotFoundError):
                if back.is_dir():
                    shutil.rmtree(back)
                else:
                    back.unlink()

        for pid in pids.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
        before = peaks()
        digest = _digest(big)
        timed("2 GiB, a plain copy on the host", lambda: shutil.copyfile(big, back), clear_host)
        timed("2 GiB, upload", lambda: sandbox.upload(big), clear_guest)
        timed("2 GiB, download", lambda: sandbox.download("big", back), clear_host)
        assert _digest(back) == digest
        timed("2 GiB, write_bytes", write_bytes, clear_guest)
        timed("2 GiB, iter_bytes", iter_bytes, clear_host)
        assert _digest(back) == digest
        after = peaks()
        timed(f"{SMALL_FILES} small files, upload", lambda: sandbox.upload(small), clear_guest)
        timed(f"{SMALL_FILES} small files, download", lambda: sandbox.download("small", back), clear_host)
    met = {name: after[name] - before[name] <= MAX_GROWTH for name in after}
    for name, is_met in met.items():
        figures = f"{before[name] / MIB:.0f} MiB before, {after[name] / MIB:.0f} MiB at its peak"
        verdict = f"at most {MAX_GROWTH >> 20} more: {'met' if is_met else 'MISSED'}"
        print(f"{engine:12}{name + ' memory':32}{figures}; {verdict}")
    return list(met.values())


def _make_files(big: Path, small: Path) -> None:
    piece = os.urandom(MIB - 8)
    with open(big, "wb") as file:
        file.writelines(number.to_bytes(8) + piece for number in range(SIZE // MIB))
    for number in range(SMALL_FILES):
        folder = small / str(number // 50)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(piece[:4096])


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
