"""What a gateway has in a cluster, written in its folder before it is made. That is how a sweep finds it again."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...api.places import digest
from .access import Access
from .api import Api


@dataclass(frozen=True)
class Note:
    api: Api
    kind: str
    """A word of its own for each sort of thing."""
    name: str

    @property
    def path(self) -> Path:
        access = self.api.access
        return self.api.folder / f"kubernetes-{self.kind}-{self.name}-{digest(access.server, access.namespace)}"

    def write(self, discarded: list[str] | None = None) -> None:
        about = {"access": dataclasses.asdict(self.api.access), "name": self.name, "discarded": discarded or []}
        (draft := self.path.with_name(f".{self.path.name}")).write_text(json.dumps(about))
        draft.replace(self.path)

    def discarded(self) -> list[str]:
        """Of a claim: the volumes that are still to be removed from it."""
        with contextlib.suppress(FileNotFoundError):
            return list(json.loads(self.path.read_text())["discarded"])
        return []

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def find(folder: Path, kind: str, name: str | None = None) -> Iterator[Note]:
    for path in list(folder.glob(f"kubernetes-{kind}-{name or '*'}-*")):
        with contextlib.suppress(FileNotFoundError):
            about = json.loads(path.read_text())
            if name in (None, about["name"]):
                yield Note(Api(Access(**about["access"]), folder), kind, about["name"])
