"""One sandbox's layers and volumes. All of it blocks."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...api.lifecycle import CreateSandbox
from ...api.paths import digest
from ...engines import BoxSpec
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...hostfs.removal import remove_tree
from ...planning import AttachedVolume, StorageClaim, Workspace
from ...policy.folders import LAYER
from ...policy.settings import Profile
from ...store.snapshots import kept
from ...store.snapshots.blobs import StorageAllowance, flush
from ...store.snapshots.catalog import SnapshotRecord, StorageUse, VolumeRecord, find_snapshot
from ...store.snapshots.folders import DigestCache, FolderCapture
from ...store.snapshots.store import SnapshotStore
from ...wire.records import RESUME_VARIABLE
from . import compatibility, storage_limits

IMAGE = "image"
"""The purpose under which a sandbox holds a derived one."""
_ORIGIN, _VOLUME, _CACHE = "origin", "volume ", "cache"


@dataclass
class Layer:
    """A home folder and installed packages. A restore or a reset makes another."""

    folder: Path
    base: SnapshotRecord | None = None
    """The snapshot that it begins as."""
    volume: VolumeRecord | None = None
    """The one that it is, or is to become."""
    carried_in: VolumeRecord | None = None
    """The one that keeps it as a snapshot, where the engine cannot mount."""
    is_filled: bool = False
    """Whether it is to get nothing more from there."""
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
    seen: DigestCache = field(default_factory=dict)
    last: str | None = None
    """The latest manifest of it. While the store has that, it has the content of all that is `seen`."""

    @property
    def is_kept(self) -> bool:
        return bool(self.volume or self.carried_in)

    @contextlib.contextmanager
    def as_suspect(self) -> Iterator[None]:
        """If what runs from a kept layer fails to start, name the way out, since it would fail every time."""
        try:
            yield
        except SandboxError as error:
            volume = self.volume or self.carried_in
            if not (volume and volume.kept_for and error.reason in ("guest_error", "kernel_failed", "start_timeout")):
                raise
            hint = (
                f"{error.hint} If the cause is something that was installed in this folder's sandbox, shut the "
                f"folder's kernels down and run `jupyter sandbox volume delete {volume.name}`. That deletes its "
                "packages and its home folder."
            )
            raise SandboxError(error.reason, error.message, hint) from None

    def resume(self, last_cell: int) -> dict[str, str]:
        """The variables for a Python kernel that is about to start."""
        before = {"number": min(last_cell + 1, 1_000_000), "variables": self.has_variables}
        self.has_variables = False
        return {RESUME_VARIABLE: json.dumps(before)} if last_cell or before["variables"] else {}


class LayerStore:
    def __init__(self, depot: SnapshotStore, top: Path, whose: tuple[str, str, str], agent: str | None) -> None:
        """`top` is for its layers. `whose` are its owner, its id and its name."""
        self.depot, self.agent = depot, agent
        self.owner, self._id, self._name = whose
        self.layer: Layer | None = None
        self.origin: SnapshotRecord | None = None
        self.origin_image: tuple[str | None, str | None] = None, None
        """What a reset goes back to."""
        self.first: SnapshotRecord | None = None
        """For a clone: what it starts from, whatever the settings say."""
        self.is_outdated = False
        """Whether the settings now ask for another kind of layer than it has."""
        self._lasting: tuple[list[str], bool] | None = None
        self._left: list[Layer] = []
        """Layers that it has given up, and that its last box may still have."""
        self._top = top
        self._numbers = itertools.count(1)

    def use(self, purpose: str, writes: bool = False) -> StorageUse:
        """A layer's purpose is its folder's path. For a volume, none stands for that."""
        return StorageUse("", self._id, self._name, purpose, writes)

    def provide(
        self,
        request: CreateSandbox,
        layer: Layer | None,
        profile: Profile,
        space: Workspace,
        packages: str,
        can_mount: bool,
    ) -> StorageClaim:
        """Claim what a plan needs. `snapshot` and a volume as the layer count only at the first start."""
        is_kept = self._is_to_keep(request, profile, space)
        if layer is None:
            if self.layer:
                self._leave_kept_layer(self.layer, is_kept, space)
            layer = self.layer = self.layer or self._first_layer(request, profile, space, packages, can_mount)
        lasting = [wanted.name for wanted in profile.volumes if wanted.target == LAYER], is_kept
        if self._lasting is None or (layer.is_kept == is_kept and not self._lasting[0] and not lasting[0]):
            self._lasting = lasting
        self.is_outdated = lasting != self._lasting
        attached = []
        for wanted in profile.volumes:
            if wanted.target != LAYER:
                use = self.use(f"{_VOLUME}{wanted.target} {wanted.writable}", wanted.writable)
                volume = self.depot.volumes.attach(self.owner, wanted.name, use)
                folder = self.depot.volumes.top / volume.place
                attached.append(AttachedVolume(volume.name, wanted.target, folder, wanted.writable, volume.capacity))
        if layer.volume:
            attached.append(AttachedVolume(layer.volume.name, LAYER, layer.folder, True, layer.volume.capacity))
        return StorageClaim(layer.folder, attached, self._cache(request, profile, space) if profile.caches else None)

    def detach_others(self, attached: Sequence[AttachedVolume]) -> None:
        """Call it once the boxes of earlier plans have gone."""
        while self._left:
            self.discard(self._left.pop())
        wanted = {(f"{_VOLUME}{each.target} {each.writable}", each.folder.name) for each in attached}
        for use in self.depot.catalog.uses("sandbox = ? AND purpose LIKE ?", self._id, f"{_VOLUME}%"):
            if (use.purpose, use.thing) not in wanted:
                self.depot.catalog.release(self._id, use.purpose, use.thing)

    def successor(self, base: SnapshotRecord | None) -> Layer:
        """One that is to take the present one's place, in its volume too. Pass it to `adopt` or to `discard`."""
        assert self.layer
        if not (volume := self.layer.volume):
            layer = self._private(base)
            if carried_in := self.layer.carried_in:
                layer.carried_in, layer.is_filled = carried_in, True
                self.depot.catalog.add_use(self.use(str(layer.folder), True)._replace(thing=carried_in.place))
            return layer
        if base and volume.capacity and (why := storage_limits.overfills(base.about.size, volume.capacity)):
            raise why
        folder = self.depot.volumes.reserve(self.use("", writes=True))
        layer = Layer(folder, base, volume)
        with self._unless_discarded(layer), translate_os_errors():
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
        with translate_os_errors():
            layer.folder.with_name("work").mkdir(exist_ok=True)
        return replace(spec, mounts=tuple(replace(m, below=below) if m.target == LAYER else m for m in spec.mounts))

    def fill(self, layer: Layer) -> None:
        """Give the folder all of its base's files, under the changes that an overlay has left there."""
        assert layer.base
        if not any(layer.folder.glob("*")):
            layer.seen, layer.last = self.depot.copy(layer.base.about.layer, layer.folder), layer.base.about.layer
        else:
            self._copy(layer.folder, made := layer.folder.with_name("whole"), layer.base)
            changes = layer.folder.rename(layer.folder.with_name("changes"))
            made.rename(layer.folder)
            remove_tree(changes)
        layer.is_whole = True

    def move_layer_into(self, mounted: Path) -> bool:
        """Have the layer's files show in a folder that a spare box has mounted. Return False if they cannot."""
        volume = self.layer and self.layer.volume
        return bool(volume and self.depot.volumes.move_into(volume, mounted, self._id))

    def _copy(self, folder: Path, target: Path, base: SnapshotRecord | None) -> None:
        """Copy a layer's folder, which a guest may be writing. With `base`, it holds only the changes to that."""
        with self.depot.batch(StorageAllowance(1 << 62, SandboxError("no_space", ""))) as batch:
            below = self.depot.blobs.manifest(base.about.layer) if base else None
            whole = batch.add_manifest(FolderCapture(batch, {}, lambda _: False, LAYER).folder(str(folder), below))
            batch.commit()
            self.depot.copy(whole, target)

    def _is_to_keep(self, request: CreateSandbox, profile: Profile, space: Workspace) -> bool:
        """By default, keep the layer only where the code could leave as much in the notebook's folder."""
        if self._top in Path(space.path).parents or request.snapshot:
            return False
        if profile.keep is not None:
            return profile.keep
        is_writable = space.shared and space.mode == "rw"
        return bool(request.kernel_id) and is_writable and profile.inherit and not profile.snapshot

    def _leave_kept_layer(self, layer: Layer, is_kept: bool, space: Workspace) -> None:
        """Give up a folder's kept layer once the sandbox is in another folder, or is no longer to write it."""
        volume = layer.volume or layer.carried_in
        if not (volume and volume.kept_for):
            return
        if not self.depot.catalog.volumes("place = ? AND kept_for = ?", volume.place, os.fsencode(space.path)):
            self._left.append(layer)
            self.layer = None
        elif not is_kept and layer.carried_in:
            layer.carried_in = None
        elif not is_kept:
            own = self._private(None)
            with self._unless_discarded(own), translate_os_errors():
                self._copy(layer.folder, own.folder, None)
            self._left.append(layer)
            self.layer = replace(layer, folder=own.folder, volume=None)

    def _first_layer(
        self, request: CreateSandbox, profile: Profile, space: Workspace, packages: str, can_mount: bool
    ) -> Layer:
        base = self.first or self._named(request, profile.snapshot, space)
        if base:
            compatibility.check_machine(base)
        if name := next((wanted.name for wanted in profile.volumes if wanted.target == LAYER), None):
            if base:
                hint = "Create the volume from the snapshot, and leave `snapshot` out here."
                raise SandboxError("bad_request", f"Both a snapshot and a volume are to be {LAYER}.", hint)
            layer = self._in_volume(self.depot.volumes.attach(self.owner, name, self.use("", True)))
        elif self._is_to_keep(request, profile, space):
            kind = request.profile, profile.image, packages, base and base.about.layer
            layer = self._kept_layer(space.path, kind, base) if can_mount else self._carried(space.path, kind, base)
        else:
            layer = self._private(base)
            layer.has_variables = bool(base and base.about.variables is not None)
        if base:
            layer.base, self.origin = base, base if base.name else None
            if self.origin:
                self.depot.catalog.hold(base, self.use(_ORIGIN))
            layer.image, layer.base_image = compatibility.image_for(base, profile.image, None, request.image is None)
            self.origin_image = (layer.image, layer.base_image) if self.origin else (layer.base_image, None)
        return layer

    def _named(self, request: CreateSandbox, reference: str, space: Workspace) -> SnapshotRecord | None:
        """An agent has its own and the workspace's, and whichever its profile names."""
        if not reference:
            return None
        records = self.depot.named(self.owner)
        if self.agent and request.snapshot:
            records = [record for record in records if record.agent == self.agent or record.folder == space.path]
        return find_snapshot(records, reference, space.path)

    def _cache(self, request: CreateSandbox, profile: Profile, space: Workspace) -> Path:
        """What one sandbox leaves there the next may run, so by default only those share it that share a folder."""
        if space.shared and profile.cache_scope == "folder":
            folder = space.path
            name = kept.name_for(_CACHE, digest(request.profile, self.agent, space.mode), folder)
            first_name = f"{_CACHE}-{digest(request.profile, self.agent, (folder, space.mode))}"
            self.depot.volumes.rename(self.owner, first_name, name)
        else:
            folder = request.caller.home
            name = f"{_CACHE}-{digest(request.profile, self.agent, profile.cache_scope)}"
        volume = self.depot.volumes.attach_kept(self.owner, name, folder, self.use(_CACHE, True))
        return self.depot.volumes.top / volume.place

    def _kept_layer(self, folder: str, kind: tuple[object, ...], base: SnapshotRecord | None) -> Layer:
        """Claim the folder's layer of this kind. If it has none yet, that begins as `base`."""
        next(self._numbers)  # a spare box has made that folder
        volumes, name = self.depot.volumes, kept.name_for(kept.LAYER_PREFIX, digest(*kind), folder)
        volumes.rename(self.owner, f"{kept.LAYER_PREFIX}-{digest(folder, *kind)}", name)  # as format 1 named it
        if base and not volumes.get(self.owner, name):
            try:
                self.depot.create_volume(self.owner, name, None, folder, base.about.layer)
            except SandboxError as error:
                if error.reason != "name_taken":  # or else another notebook was quicker
                    raise
        return self._in_volume(volumes.attach_kept(self.owner, name, folder, self.use("", True)))

    def _carried(self, folder: str, kind: tuple[object, ...], base: SnapshotRecord | None) -> Layer:
        """As `_kept_layer`, for an engine that cannot mount."""
        name = kept.name_for(kept.LAYER_PREFIX, digest(*kind, "carried"), folder)
        layer = self._private(base)
        use = self.use(str(layer.folder), True)
        layer.carried_in = self.depot.volumes.attach_kept(self.owner, name, folder, use)
        layer.is_sent = self.depot.catalog.carried_by(layer.carried_in) is not None  # which then has `base` in it
        return layer

    def _in_volume(self, volume: VolumeRecord) -> Layer:
        return Layer(self.depot.volumes.top / volume.place, volume=volume)

    def _private(self, base: SnapshotRecord | None) -> Layer:
        layer = Layer(self._top / str(next(self._numbers)) / "files", base, is_whole=base is None)
        with self._unless_discarded(layer), translate_os_errors():
            layer.folder.mkdir(parents=True, exist_ok=True)  # a spare box has made the first
            if base:
                self.depot.catalog.hold(base, self.use(str(layer.folder)))
        return layer

    def _unless_discarded(self, layer: Layer) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda failure, *_: self.discard(layer) if failure else None)
        return stack
