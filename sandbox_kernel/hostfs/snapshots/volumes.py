"""Volumes: folders with a name, which outlast the sandboxes that use them.

A folder below `volumes/` is removed only if the catalog lists it as loose and nothing uses it. So a catalog that is
lost costs no volume its files.
"""

import os
import secrets
import time
from pathlib import Path

from ...errors import SandboxError, suggest
from ...text import printable, quoted
from ..removal import remove_tree
from ..scan import disk_use
from .catalog import Catalog, Use, VolumeRecord, add_use

MAX_VOLUMES = 1000


class Volumes:
    def __init__(self, top: Path, catalog: Catalog) -> None:
        self.top, self._catalog = top, catalog

    def used(self, volume: VolumeRecord) -> int:
        return disk_use(str(self.top / volume.place), (), 0)[0]

    def find(self, owner: str, name: str) -> VolumeRecord:
        known = {volume.name: volume for volume in self._catalog.volumes("owner = ?", owner)}
        if name not in known:
            hint = f"Create it with `jupyter sandbox volume create {printable(name, 70)}`."
            hint = f"{suggest(name, known)} {hint}" if known else hint
            raise SandboxError("no_volume", f"There is no volume {quoted(name)}.", hint)
        return known[name]

    def check_name(self, owner: str, name: str) -> None:
        names = [volume.name for volume in self._catalog.volumes("owner = ?", owner)]
        if name in names:
            raise SandboxError("name_taken", f"There is a volume named {quoted(name)} already.", "Pick another name.")
        if len(names) >= MAX_VOLUMES:
            raise SandboxError("too_many", f"There are {MAX_VOLUMES:,} volumes, which is the limit.", "Delete some.")

    def create(self, owner: str, name: str, capacity: int | None, kept_for: str | None, made: Path) -> None:
        """From a folder on the same disk, which is moved."""
        volume = VolumeRecord(name, owner, secrets.token_hex(6), capacity, time.time(), kept_for)
        self.top.mkdir(0o700, exist_ok=True)
        with self._catalog.changing() as database:
            self.check_name(owner, name)
            database.execute(
                "INSERT INTO volumes VALUES (?,?,?,?,?,?,NULL)", (*volume[:-1], kept_for and os.fsencode(kept_for))
            )
            made.rename(self.top / volume.place)

    def attach(self, owner: str, name: str, use: Use, is_for_keeping: bool = False) -> VolumeRecord:
        """One writer, or many readers. The notebooks of a folder all write the one that keeps its packages."""
        with self._catalog.changing() as database:
            volume = self.find(owner, name)
            others = self._catalog.uses("thing = ? AND sandbox != ?", volume.place, use.sandbox)
            if volume.kept_for and not is_for_keeping:
                message = printable(
                    f"The volume {name} keeps the packages of {volume.kept_for}, and cannot be attached."
                )
                raise SandboxError("bad_request", message, "Save a snapshot there, and create a volume from that.")
            if not is_for_keeping and (rivals := [other for other in others if use.writes or other.writes]):
                raise SandboxError(
                    "in_use",
                    f"{rivals[0].name} is {'writing' if rivals[0].writes else 'reading'} the volume {quoted(name)}.",
                    f'It takes one writer or many readers. Wait for that sandbox to end, or attach "{name}:ro" to all.',
                )
            add_use(database, self._of(volume.place, use))
        if not (self.top / volume.place).is_dir():
            hint = f"Run `jupyter sandbox volume delete {name}`, and create it again."
            raise SandboxError("store_failed", f"The folder of the volume {quoted(name)} has gone.", hint)
        return volume

    def reserve(self, use: Use) -> Path:
        """Where to make a folder that may take a volume's place."""
        place = secrets.token_hex(6)
        with self._catalog.changing() as database:
            add_use(database, self._of(place, use))
            database.execute("INSERT INTO loose VALUES (?)", (place,))
        return self.top / place

    def replace(self, volume: VolumeRecord, place: str, sandbox: str, since: float | None) -> bool:
        """Give it a reserved folder's content, unless another sandbox is using it, or has `since` then."""
        with self._catalog.changing() as database:
            if self._catalog.uses("thing = ? AND sandbox != ?", volume.place, sandbox) or self._catalog.volumes(
                "place = ? AND released > ?", volume.place, since
            ):
                return False
            database.execute("UPDATE volumes SET place = ? WHERE place = ?", (place, volume.place))
            database.execute("UPDATE loose SET place = ? WHERE place = ?", (volume.place, place))
        return True

    def delete(self, volume: VolumeRecord) -> None:
        with self._catalog.changing() as database:
            self._catalog.refuse_if_used(volume.place, f"The volume {quoted(volume.name)}")
            database.execute("DELETE FROM volumes WHERE place = ?", (volume.place,))
            database.execute("INSERT OR IGNORE INTO loose VALUES (?)", (volume.place,))

    def tidy(self) -> None:
        for (place,) in self._catalog.query("SELECT place FROM loose WHERE place NOT IN (SELECT thing FROM uses)"):
            remove_tree(self.top / place)
            with self._catalog.changing() as database:
                database.execute("DELETE FROM loose WHERE place = ?", (place,))

    def _of(self, place: str, use: Use) -> Use:
        return use._replace(thing=place, purpose=use.purpose or str(self.top / place))
