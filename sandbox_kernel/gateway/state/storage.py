"""One sandbox's layers and volumes. All of it blocks."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...api.messages import Create
from ...api.places import digest
from ...engines import BoxSpec
from ...errors import SandboxError
from ...hostfs.failures import in_words
from ...hostfs.removal import remove_tree
from ...hostfs.snapshots import Depot, Record, Room, VolumeRecord
from ...hostfs.snapshots.blobs import flush
from ...hostfs.snapshots.capture import Capture, Seen
from ...hostfs.snapshots.catalog import Use, pick
from ...policy.folders import LAYER
from ...policy.settings import Profile
from ...wire.records import RESUME_VARIABLE
from ..planning import Attached, Claimed, Workspace
from . import fitness, room

IMAGE = "image"
"""The purpose under which a sandbox holds a derived one."""
_ORIGIN, _VOLUME, _CACHE = "origin", "volume ", "cache"


@dataclass
class Layer:
    """A home folder and installed packages. A restore or a reset makes another."""

    folder: Path
    base: Record | None = None
    """The snapshot that it begins as."""
    volume: VolumeRecord | None = None
    """The one that it is, or is to become."""
    image: str | None = None
    """In the place of the profile's."""
    base_image: str | None = None
    """What that was derived from by installing."""
    is_whole: bool = True
    """If not, the folder holds only the changes to `base`."""
    is_sent: bool = False
    """Whether an engine that cannot mount has been given `base`."""
    has_variables: bool = False
    """Whether saved ones wait for the next Python kernel."""
    seen: Seen = field(default_factory=dict)
    last: str | None = None
    """The latest manifest of it. While the store has that, it has the content of all that is `seen`."""

    def resume(self, last_cell: int) -> dict[str, str]:
        """The variables for a Python kernel that is about to start."""
        before = {"number": min(last_cell + 1, 1_000_000), "variables": self.has_variables}
        self.has_variables = False
        return {RESUME_VARIABLE: json.dumps(before)} if last_cell or before["variables"] else {}


class Storage:
    def __init__(self, depot: Depot, top: Path, whose: tuple[str, str, str], agent: str | None) -> None:
        """`top` is for its layers. `whose` are its owner, its id and its name."""
        self.depot, self.agent = depot, agent
        self.owner, self._id, self._name = whose
        self.layer: Layer | None = None
        self.origin: Record | None = None
        self.origin_image: tuple[str | None, str | None] = None, None
        """What a reset goes back to."""
        self.first: Record | None = None
        """For a clone: what it starts from, whatever the settings say."""
        self.is_outdated = False
        """Whether the settings now ask for another kind of layer than it has."""
        self._lasting: object = None
        self._top = top
        self._numbers = itertools.count(1)

    def use(self, purpose: str, writes: bool = False) -> Use:
        """A layer's purpose is its folder's path. For a volume, none stands for that."""
        return Use("", self._id, self._name, purpose, writes)

    def provide(
        self, request: Create, layer: Layer | None, profile: Profile, space: Workspace, packages: str
    ) -> Claimed:
        """`snapshot`, `keep` and a volume as the layer count only at the first start."""
        if layer is None:
            layer = self.layer = self.layer or self._first_layer(request, profile, space, packages)
        lasting = profile.keep, [wanted.name for wanted in profile.volumes if wanted.target == LAYER]
        self._lasting = self._lasting or lasting
        self.is_outdated = lasting != self._lasting
        attached = []
        for wanted in profile.volumes:
            if wanted.target != LAYER:
                use = self.use(f"{_VOLUME}{wanted.target} {wanted.writable}", wanted.writable)
                volume = self.depot.volumes.attach(self.owner, wanted.name, use)
                folder = self.depot.volumes.top / volume.place
                attached.append(Attached(volume.name, wanted.target, folder, wanted.writable, volume.capacity))
        if layer.volume:
            attached.append(Attached(layer.volume.name, LAYER, layer.folder, True, layer.volume.capacity))
        return Claimed(layer.folder, attached, self._cache(request, profile, space) if profile.caches else None)

    def detach_others(self, attached: Sequence[Attached]) -> None:
        """Call it once the boxes of earlier plans have gone."""
        kept = {(f"{_VOLUME}{each.target} {each.writable}", each.folder.name) for each in attached}
        for use in self.depot.catalog.uses("sandbox = ? AND purpose LIKE ?", self._id, f"{_VOLUME}%"):
            if (use.purpose, use.thing) not in kept:
                self.depot.catalog.release(self._id, use.purpose, use.thing)

    def successor(self, base: Record | None) -> Layer:
        """One that is to take the present one's place, in its volume too. Pass it to `adopt` or to `discard`."""
        assert self.layer
        if not (volume := self.layer.volume):
            return self._private(base)
        if base and volume.capacity and (why := room.overfills(base.about.size, volume.capacity)):
            raise why
        folder = self.depot.volumes.reserve(self.use("", writes=True))
        layer = Layer(folder, base, volume)
        with self._unless_discarded(layer), in_words():
            if base:
                self.depot.catalog.hold(base, self.use(str(folder)))
                self.fill(layer)
            folder.mkdir(exist_ok=True)
            flush(folder, None if base else [])
        return layer

    def adopt(self, layer: Layer, since: float | None) -> bool:
        """False if its volume stays as it is, because another sandbox is using it, or has `since` then."""
        is_as_asked = True
        if layer.volume and layer.volume.place != layer.folder.name:
            is_as_asked = self.depot.volumes.replace(layer.volume, layer.folder.name, self._id, since)
            layer.volume = layer.volume._replace(place=layer.folder.name) if is_as_asked else None
        self.layer = layer
        return is_as_asked

    def discard(self, layer: Layer) -> None:
        """No box may have it. What cannot be removed now goes with the sandbox."""
        if self._top in layer.folder.parents:
            remove_tree(layer.folder.parent)
        with contextlib.suppress(SandboxError):
            self.depot.release(self._id, str(layer.folder))

    def let_go_of_images(self) -> None:
        """Of all but the one that it is on."""
        for use in self.depot.catalog.uses("sandbox = ? AND purpose = ?", self._id, IMAGE):
            if self.layer and use.thing != self.layer.image:
                self.depot.catalog.release(self._id, IMAGE, use.thing)

    def forget_origin(self, image: str) -> None:
        self.origin, self.origin_image = None, (image, None)
        self.depot.release(self._id, _ORIGIN)

    def over_base(self, layer: Layer, spec: BoxSpec) -> BoxSpec:
        assert layer.base
        below = str(self.depot.tree(layer.base.about.layer))
        with in_words():
            layer.folder.with_name("work").mkdir(exist_ok=True)
        return replace(spec, mounts=tuple(replace(m, below=below) if m.target == LAYER else m for m in spec.mounts))

    def fill(self, layer: Layer) -> None:
        """Give the folder all of its base's files, under the changes that an overlay has left there."""
        assert layer.base
        if not any(layer.folder.glob("*")):
            layer.seen, layer.last = self.depot.copy(layer.base.about.layer, layer.folder), layer.base.about.layer
        else:
            with self.depot.batch(Room(1 << 62, SandboxError("no_space", ""))) as batch:
                below = self.depot.blobs.manifest(layer.base.about.layer)
                whole = batch.add_manifest(Capture(batch, {}, lambda _: False, LAYER).folder(str(layer.folder), below))
                batch.commit()
                self.depot.copy(whole, made := layer.folder.with_name("whole"))
                changes = layer.folder.rename(layer.folder.with_name("changes"))
                made.rename(layer.folder)
            remove_tree(changes)
        layer.is_whole = True

    def _first_layer(self, request: Create, profile: Profile, space: Workspace, packages: str) -> Layer:
        base = self.first or self._named(request, profile.snapshot, space)
        if base:
            fitness.check_machine(base)
        if name := next((wanted.name for wanted in profile.volumes if wanted.target == LAYER), None):
            if base:
                hint = "Create the volume from the snapshot, and leave `snapshot` out here."
                raise SandboxError("bad_request", f"Both a snapshot and a volume are to be {LAYER}.", hint)
            layer = self._in_volume(name, False)
        elif profile.keep and self._top not in Path(space.path).parents and not request.snapshot:
            name = f"kept-{digest(space.path, request.profile, profile.image, packages, base and base.about.layer)}"
            self._keep(name, space.path, base)
            layer = self._in_volume(name, True)
        else:
            layer = self._private(base)
            layer.has_variables = bool(base and base.about.variables is not None)
        if base:
            layer.base, self.origin = base, base if base.name else None
            if self.origin:
                self.depot.catalog.hold(base, self.use(_ORIGIN))
            layer.image, layer.base_image = fitness.image_for(base, profile.image, None, request.image is None)
            self.origin_image = (layer.image, layer.base_image) if self.origin else (layer.base_image, None)
        return layer

    def _named(self, request: Create, reference: str, space: Workspace) -> Record | None:
        """An agent has its own and the workspace's, and whichever its profile names."""
        if not reference:
            return None
        records = self.depot.named(self.owner)
        if self.agent and request.snapshot:
            records = [record for record in records if record.agent == self.agent or record.folder == space.path]
        return pick(records, reference, space.path)

    def _cache(self, request: Create, profile: Profile, space: Workspace) -> Path:
        """What one sandbox leaves there the next may run, so by default only those share it that share a folder."""
        is_for_folder = space.shared and profile.cache_scope == "folder"
        scope = (space.path, space.mode) if is_for_folder else profile.cache_scope
        name = f"cache-{digest(request.profile, self.agent, scope)}"
        self._keep(name, space.path if is_for_folder else request.caller.home, None)
        return self.depot.volumes.top / self.depot.volumes.attach(self.owner, name, self.use(_CACHE, True), True).place

    def _keep(self, name: str, folder: str, base: Record | None) -> None:
        if self.depot.catalog.volumes("owner = ? AND name = ?", self.owner, name):
            return
        try:
            self.depot.create_volume(self.owner, name, None, folder, base.about.layer if base else None)
        except SandboxError as error:
            if error.reason != "name_taken":  # or else another notebook was quicker
                raise

    def _in_volume(self, name: str, is_for_keeping: bool) -> Layer:
        volume = self.depot.volumes.attach(self.owner, name, self.use("", True), is_for_keeping)
        return Layer(self.depot.volumes.top / volume.place, volume=volume)

    def _private(self, base: Record | None) -> Layer:
        layer = Layer(self._top / str(next(self._numbers)) / "files", base, is_whole=base is None)
        with self._unless_discarded(layer), in_words():
            layer.folder.mkdir(parents=True, exist_ok=True)  # a spare box has made the first
            if base:
                self.depot.catalog.hold(base, self.use(str(layer.folder)))
        return layer

    def _unless_discarded(self, layer: Layer) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda failure, *_: self.discard(layer) if failure else None)
        return stack
