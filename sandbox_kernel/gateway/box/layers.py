"""One sandbox's layers and volumes. Every method of `LayerStore` blocks."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...api.lifecycle import CreateSandbox
from ...api.paths import digest
from ...engines import BoxSpec
from ...errors import SandboxError
from ...hostfs.folders import remove_tree
from ...hostfs.safe_dir import translate_os_errors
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

log = logging.getLogger(__name__)

IMAGE = "image"
"""The purpose under which a sandbox holds a derived image in the catalog."""
_ORIGIN = "origin"
_VOLUME = "volume "
_CACHE = "cache"


@dataclass
class Layer:
    """A home folder and installed packages. A restore or a reset makes a new layer."""

    folder: Path
    base: SnapshotRecord | None = None
    """The snapshot that the layer starts from."""
    volume: VolumeRecord | None = None
    """The volume that holds the layer, or that the layer is about to replace."""
    remote_volume: VolumeRecord | None = None
    """The volume that keeps the layer as a snapshot, for an engine that cannot mount."""
    is_filled: bool = False
    """Whether the layer needs nothing more from `remote_volume`."""
    image: str | None = None
    """The image to use in place of the profile's."""
    base_image: str | None = None
    """The image that `image` was derived from by installing system packages."""
    is_whole: bool = True
    """Whether the folder holds all the files. If not, it holds only the changes to `base`."""
    is_sent: bool = False
    """Whether an engine that cannot mount has been given `base`."""
    has_namespace: bool = False
    """Whether the layer holds saved variables for the next Python kernel to load."""
    digests: DigestCache = field(default_factory=dict)
    """The digests of the files as they were last saved."""
    last_manifest: str | None = None
    """The digest of the layer's latest manifest. While the store has that, it has every file in `digests`."""

    @property
    def is_kept(self) -> bool:
        return bool(self.volume or self.remote_volume)

    @contextlib.contextmanager
    def hint_on_failure(self) -> Iterator[None]:
        """Add a hint to a failed start from a kept layer, since the same start would fail every time."""
        try:
            yield
        except SandboxError as error:
            volume = self.volume or self.remote_volume
            if not (volume and volume.kept_for and error.reason in ("guest_error", "kernel_failed", "start_timeout")):
                raise
            hint = (
                f"{error.hint} If the cause is something that was installed in this folder's sandbox, shut the "
                f"folder's kernels down and run `jupyter sandbox volume delete {volume.name}`. That deletes its "
                "packages and its home folder."
            )
            raise SandboxError(error.reason, error.message, hint) from None

    def resume_env(self, last_cell: int) -> dict[str, str]:
        """Return the environment that lets a new Python kernel continue the cell numbers and load saved variables."""
        state = {"number": min(last_cell + 1, 1_000_000), "variables": self.has_namespace}
        self.has_namespace = False
        return {RESUME_VARIABLE: json.dumps(state)} if last_cell or state["variables"] else {}


class LayerStore:
    """Makes, replaces and removes one sandbox's layers, and claims its volumes in the catalog."""

    def __init__(
        self, snapshot_store: SnapshotStore, top: Path, whose: tuple[str, str, str], agent: str | None
    ) -> None:
        """`top` is the folder for private layers. `whose` is the sandbox's owner, id and name."""
        self.snapshot_store = snapshot_store
        self.agent = agent
        self.owner, self._id, self._name = whose
        self.layer: Layer | None = None
        self.origin: SnapshotRecord | None = None
        self.origin_image: tuple[str | None, str | None] = None, None
        """The image and base image that a reset goes back to, as `origin` is the snapshot."""
        self.clone_source: SnapshotRecord | None = None
        """The snapshot that a clone starts from, whatever the settings say."""
        self.is_outdated = False
        """Whether the settings now ask for another kind of layer than the sandbox has."""
        self._applied_storage: tuple[list[str], bool] | None = None
        """The volumes at /sandbox, and whether the layer is kept, as the current layer was made."""
        self._abandoned: list[Layer] = []
        """Layers that the sandbox has given up, and that its last box may still use."""
        self._top = top
        self._numbers = itertools.count(1)

    def use(self, purpose: str, writes: bool = False) -> StorageUse:
        """Describe a claim by this sandbox. A layer's purpose is its folder, and an empty one means the volume's."""
        return StorageUse("", self._id, self._name, purpose, writes)

    def provide(
        self,
        request: CreateSandbox,
        layer: Layer | None,
        profile: Profile,
        workspace: Workspace,
        packages: str,
        can_mount: bool,
    ) -> StorageClaim:
        """Claim the layer, volumes and cache that a plan needs.

        The `snapshot` setting, and a volume at /sandbox, take effect only at the first start.
        """
        is_kept = self._should_keep(request, profile, workspace)
        if layer is None:
            if self.layer:
                self._leave_kept_layer(self.layer, is_kept, workspace)
            if self.layer is None:
                self.layer = self._first_layer(request, profile, workspace, packages, can_mount)
            layer = self.layer
        layer_volumes = [wanted.name for wanted in profile.volumes if wanted.target == LAYER]
        applied = self._applied_storage
        if applied is None or (layer.is_kept == is_kept and not applied[0] and not layer_volumes):
            self._applied_storage = layer_volumes, is_kept
        self.is_outdated = (layer_volumes, is_kept) != self._applied_storage
        attached = []
        for wanted in profile.volumes:
            if wanted.target != LAYER:
                use = self.use(f"{_VOLUME}{wanted.target} {wanted.writable}", wanted.writable)
                volume = self.snapshot_store.volumes.attach(self.owner, wanted.name, use)
                folder = self.snapshot_store.volumes.top / volume.place
                attached.append(AttachedVolume(volume.name, wanted.target, folder, wanted.writable, volume.capacity))
        if layer.volume:
            attached.append(AttachedVolume(layer.volume.name, LAYER, layer.folder, True, layer.volume.capacity))
        cache = self._attach_cache(request, profile, workspace) if profile.caches else None
        return StorageClaim(layer.folder, attached, cache)

    def detach_others(self, attached: Sequence[AttachedVolume]) -> None:
        """Release abandoned layers, and every volume but these. Call it once the boxes of earlier plans have gone."""
        while self._abandoned:
            self.discard(self._abandoned.pop())
        wanted = {(f"{_VOLUME}{each.target} {each.writable}", each.folder.name) for each in attached}
        for use in self.snapshot_store.catalog.uses("sandbox = ? AND purpose LIKE ?", self._id, f"{_VOLUME}%"):
            if (use.purpose, use.thing) not in wanted:
                self.snapshot_store.catalog.release(self._id, use.purpose, use.thing)

    def create_replacement(self, base: SnapshotRecord | None) -> Layer:
        """Make a layer to replace the current one, in its volume too. Pass the result to `adopt` or to `discard`."""
        assert self.layer
        volume = self.layer.volume
        if not volume:
            layer = self._private_layer(base)
            if remote_volume := self.layer.remote_volume:
                layer.remote_volume = remote_volume
                layer.is_filled = True
                self.snapshot_store.catalog.add_use(
                    self.use(str(layer.folder), True)._replace(thing=remote_volume.place)
                )
            return layer
        if base and volume.capacity:
            storage_limits.check_capacity(base.about.size, volume.capacity)
        folder = self.snapshot_store.volumes.reserve(self.use("", writes=True))
        layer = Layer(folder, base, volume)
        with self._discard_on_error(layer), translate_os_errors():
            if base:
                self.snapshot_store.catalog.hold(base, self.use(str(folder)))
                self.fill(layer)
            folder.mkdir(exist_ok=True)
            flush(folder, None if base else [])
        return layer

    def adopt(self, layer: Layer, since: float | None) -> bool:
        """Make a layer from `create_replacement` the current one.

        Return False if its volume was left unchanged, because another sandbox is using it or has used it after `since`.
        """
        is_replaced = True
        if layer.volume and layer.volume.place != layer.folder.name:
            is_replaced = self.snapshot_store.volumes.replace(layer.volume, layer.folder.name, self._id, since)
            layer.volume = layer.volume._replace(place=layer.folder.name) if is_replaced else None
        if not is_replaced:
            log.debug("The volume stays as it is, because another sandbox has used it")
        self.layer = layer
        return is_replaced

    def discard(self, layer: Layer) -> None:
        """Remove a layer that no box uses. Whatever cannot be removed now is removed with the sandbox."""
        if self._top in layer.folder.parents:
            remove_tree(layer.folder.parent)
        with contextlib.suppress(SandboxError):
            self.snapshot_store.release(self._id, str(layer.folder))

    def release_other_images(self) -> None:
        """Release every derived image except the current layer's."""
        for use in self.snapshot_store.catalog.uses("sandbox = ? AND purpose = ?", self._id, IMAGE):
            if self.layer and use.thing != self.layer.image:
                self.snapshot_store.catalog.release(self._id, IMAGE, use.thing)

    def forget_origin(self, image: str) -> None:
        """Make a reset go back to an empty layer on this image."""
        self.origin = None
        self.origin_image = image, None
        self.snapshot_store.release(self._id, _ORIGIN)

    def overlay_spec(self, layer: Layer, spec: BoxSpec) -> BoxSpec:
        """Return the spec with the layer mounted as an overlay on its base snapshot."""
        assert layer.base
        below = str(self.snapshot_store.tree(layer.base.about.layer))
        with translate_os_errors():
            layer.folder.with_name("work").mkdir(exist_ok=True)
        return replace(spec, mounts=tuple(replace(m, below=below) if m.target == LAYER else m for m in spec.mounts))

    def fill(self, layer: Layer) -> None:
        """Copy the base snapshot's files into the layer's folder, and keep the changes that an overlay left there."""
        assert layer.base
        if not any(layer.folder.glob("*")):
            layer.digests = self.snapshot_store.copy(layer.base.about.layer, layer.folder)
            layer.last_manifest = layer.base.about.layer
        else:
            whole = layer.folder.with_name("whole")
            self._copy(layer.folder, whole, layer.base)
            changes = layer.folder.rename(layer.folder.with_name("changes"))
            whole.rename(layer.folder)
            remove_tree(changes)
        layer.is_whole = True

    def move_layer_into(self, mounted: Path) -> bool:
        """Move the layer's volume into a folder that a warm box has mounted. Return False if that is not possible."""
        volume = self.layer and self.layer.volume
        return bool(volume and self.snapshot_store.volumes.move_into(volume, mounted, self._id))

    def _copy(self, folder: Path, target: Path, base: SnapshotRecord | None) -> None:
        """Copy a layer's folder, which a guest may be writing. With `base`, it holds only the changes to that."""
        with self.snapshot_store.batch(StorageAllowance(1 << 62, SandboxError("no_space", ""))) as batch:
            below = self.snapshot_store.blobs.manifest(base.about.layer) if base else None
            whole = batch.add_manifest(FolderCapture(batch, {}, lambda _: False, LAYER).folder(str(folder), below))
            batch.commit()
            self.snapshot_store.copy(whole, target)

    def _should_keep(self, request: CreateSandbox, profile: Profile, workspace: Workspace) -> bool:
        """Decide whether the layer outlives the sandbox.

        By default it does only if the code could leave just as much behind in the notebook's folder.
        """
        if self._top in Path(workspace.path).parents or request.snapshot:
            return False
        if profile.keep is not None:
            return profile.keep
        is_writable = workspace.shared and workspace.mode == "rw"
        return bool(request.kernel_id) and is_writable and profile.inherit and not profile.snapshot

    def _leave_kept_layer(self, layer: Layer, is_kept: bool, workspace: Workspace) -> None:
        """Give up a folder's kept layer if the sandbox is now in another folder, or may no longer write the layer."""
        volume = layer.volume or layer.remote_volume
        if not (volume and volume.kept_for):
            return
        if not self.snapshot_store.catalog.volumes(
            "place = ? AND kept_for = ?", volume.place, os.fsencode(workspace.path)
        ):
            log.debug("Leaving the kept layer %s, which belongs to another folder", volume.name)
            self._abandoned.append(layer)
            self.layer = None
        elif not is_kept and layer.remote_volume:
            layer.remote_volume = None
        elif not is_kept:
            log.debug("Copying the kept layer %s, which the sandbox may no longer write", volume.name)
            private = self._private_layer(None)
            with self._discard_on_error(private), translate_os_errors():
                self._copy(layer.folder, private.folder, None)
            self._abandoned.append(layer)
            self.layer = replace(layer, folder=private.folder, volume=None)

    def _first_layer(
        self, request: CreateSandbox, profile: Profile, workspace: Workspace, packages: str, can_mount: bool
    ) -> Layer:
        base = self.clone_source or self._find_snapshot(request, profile.snapshot, workspace)
        if base:
            compatibility.check_machine(base)
        name = next((wanted.name for wanted in profile.volumes if wanted.target == LAYER), None)
        if name:
            if base:
                hint = "Create the volume from the snapshot, and leave `snapshot` out here."
                raise SandboxError("bad_request", f"Both a snapshot and a volume are to be {LAYER}.", hint)
            layer = self._in_volume(self.snapshot_store.volumes.attach(self.owner, name, self.use("", True)))
        elif self._should_keep(request, profile, workspace):
            kind = request.profile, profile.image, packages, base and base.about.layer
            claim = self._kept_layer if can_mount else self._kept_remote_layer
            layer = claim(workspace.path, kind, base)
        else:
            layer = self._private_layer(base)
            layer.has_namespace = bool(base and base.about.variables is not None)
        if base:
            layer.base = base
            self.origin = base if base.name else None
            if self.origin:
                self.snapshot_store.catalog.hold(base, self.use(_ORIGIN))
            layer.image, layer.base_image = compatibility.image_for(base, profile.image, None, request.image is None)
            self.origin_image = (layer.image, layer.base_image) if self.origin else (layer.base_image, None)
        log.debug("The first layer is %s (kept: %s, snapshot: %s)", layer.folder, layer.is_kept, base and base.id)
        return layer

    def _find_snapshot(self, request: CreateSandbox, reference: str, workspace: Workspace) -> SnapshotRecord | None:
        """Find a snapshot by name or id. An MCP client may ask only for its own and the workspace's.

        A snapshot that the profile names is always allowed.
        """
        if not reference:
            return None
        records = self.snapshot_store.named(self.owner)
        if self.agent and request.snapshot:
            records = [record for record in records if record.agent == self.agent or record.folder == workspace.path]
        return find_snapshot(records, reference, workspace.path)

    def _attach_cache(self, request: CreateSandbox, profile: Profile, workspace: Workspace) -> Path:
        """Claim the package cache, and return its folder.

        One sandbox may run what another left there, so by default only sandboxes in the same folder share a cache.
        """
        if workspace.shared and profile.cache_scope == "folder":
            folder = workspace.path
            name = kept.name_for(_CACHE, digest(request.profile, self.agent, workspace.mode), folder)
            format_1_name = f"{_CACHE}-{digest(request.profile, self.agent, (folder, workspace.mode))}"
            self.snapshot_store.volumes.rename(self.owner, format_1_name, name)
        else:
            folder = request.caller.home
            name = f"{_CACHE}-{digest(request.profile, self.agent, profile.cache_scope)}"
        volume = self.snapshot_store.volumes.attach_kept(self.owner, name, folder, self.use(_CACHE, True))
        return self.snapshot_store.volumes.top / volume.place

    def _kept_layer(self, folder: str, kind: tuple[object, ...], base: SnapshotRecord | None) -> Layer:
        """Claim the folder's kept layer of this kind. A new one starts from `base`."""
        next(self._numbers)  # skip the first number, since a warm box may have made that folder
        volumes = self.snapshot_store.volumes
        name = kept.name_for(kept.LAYER_PREFIX, digest(*kind), folder)
        volumes.rename(self.owner, f"{kept.LAYER_PREFIX}-{digest(folder, *kind)}", name)  # as format 1 named it
        if base and not volumes.get(self.owner, name):
            try:
                self.snapshot_store.create_volume(self.owner, name, None, folder, base.about.layer)
            except SandboxError as error:
                if error.reason != "name_taken":  # "name_taken" means that another notebook has just made it
                    raise
        return self._in_volume(volumes.attach_kept(self.owner, name, folder, self.use("", True)))

    def _kept_remote_layer(self, folder: str, kind: tuple[object, ...], base: SnapshotRecord | None) -> Layer:
        """Do the work of `_kept_layer` for an engine that cannot mount."""
        name = kept.name_for(kept.LAYER_PREFIX, digest(*kind, "carried"), folder)
        layer = self._private_layer(base)
        use = self.use(str(layer.folder), True)
        layer.remote_volume = self.snapshot_store.volumes.attach_kept(self.owner, name, folder, use)
        # If the volume has a snapshot already, that includes `base`.
        layer.is_sent = self.snapshot_store.catalog.carried_by(layer.remote_volume) is not None
        return layer

    def _in_volume(self, volume: VolumeRecord) -> Layer:
        return Layer(self.snapshot_store.volumes.top / volume.place, volume=volume)

    def _private_layer(self, base: SnapshotRecord | None) -> Layer:
        layer = Layer(self._top / str(next(self._numbers)) / "files", base, is_whole=base is None)
        with self._discard_on_error(layer), translate_os_errors():
            layer.folder.mkdir(parents=True, exist_ok=True)  # a warm box may have made the first one
            if base:
                self.snapshot_store.catalog.hold(base, self.use(str(layer.folder)))
        return layer

    @contextlib.contextmanager
    def _discard_on_error(self, layer: Layer) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard(layer)
            raise
