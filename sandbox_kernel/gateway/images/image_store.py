"""The images that one state folder has made on one engine, and their users. Everything here blocks.

An image's metadata is in its labels, so the gateway has no record that could disagree with the engine.
"""

import base64
import contextlib
import logging
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from ...api import images as i
from ...engines import OWN_IMAGE_PREFIX, BoxContext, Image, Images
from ...errors import SandboxError, suggest
from ...policy import values
from ...policy.regions import HOST_IMAGE
from ...store.snapshots.catalog import Catalog, add_use
from ...text import printable, quoted
from ..box.layers import IMAGE
from ..sandbox.sandbox import Sandbox

log = logging.getLogger(__name__)

DERIVED = f"{OWN_IMAGE_PREFIX}derived:"
FORMAT = 1

_EARLIER = f"{OWN_IMAGE_PREFIX}earlier:"
"""The name for a replaced image that a container still uses."""
_STORE_LABEL = "sandbox-kernel.store"
_METADATA_LABEL = "sandbox-kernel.about"


class ImageMetadata(msgspec.Struct, kw_only=True):
    """What is stored in an image's label."""

    format: int = FORMAT
    name: str
    kind: i.Kind
    base: str
    created: float = msgspec.field(default_factory=time.time)
    folder: str = ""
    """A digest of the workspace whose limits a derived image counts against."""
    installs: int = 0
    """How many installs there have been since `base`."""
    grown: int = 0
    """How many bytes those installs have added."""

    def encode(self) -> str:
        """Encode the metadata in Base32, since an engine may read quotes or other signs in a label as syntax."""
        return base64.b32encode(msgspec.json.encode(self)).decode().rstrip("=")

    @staticmethod
    def decode(label: str) -> "ImageMetadata | None":
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            metadata = msgspec.json.decode(base64.b32decode(label + "=" * (-len(label) % 8)), type=ImageMetadata)
            return metadata if metadata.format <= FORMAT else None
        return None


class StoredImage(NamedTuple):
    image: Image
    metadata: ImageMetadata


def new_name(text: str) -> str:
    """Check the name for a new image. Raise ValueError if it is malformed or reserved."""
    name = values.image(text)
    has_own_prefix = _canonical(name).startswith(_canonical(OWN_IMAGE_PREFIX).split(":")[0])
    if name in (HOST_IMAGE, "scratch") or "@" in name or has_own_prefix:
        raise ValueError(f"{quoted(name)} is reserved, or has a digest")
    return name


class ImageStore:
    """Lists, names and removes this user's images on one engine."""

    def __init__(
        self, images: Images, box_context: BoxContext, store_id: str, catalog: Catalog, sandboxes: Mapping[str, Sandbox]
    ) -> None:
        """`store_id` tells this store's images from other users'. `sandboxes` is the gateway's own table."""
        self.images = images
        self.box_context = box_context
        self._store = store_id
        self._catalog = catalog
        self._sandboxes = sandboxes

    def labels(self, metadata: ImageMetadata) -> dict[str, str]:
        return {_STORE_LABEL: self._store, _METADATA_LABEL: metadata.encode()}

    def metadata_of(self, image: Image) -> ImageMetadata | None:
        """Return an image's metadata, if it is from this store. It may be inherited from the image's base."""
        return (
            ImageMetadata.decode(image.labels.get(_METADATA_LABEL, ""))
            if image.labels.get(_STORE_LABEL) == self._store
            else None
        )

    def all(self) -> list[StoredImage]:
        found = filter(None, map(self._as_stored, self.images.with_label(_STORE_LABEL, self._store)))
        return sorted(found, key=lambda stored: stored.metadata.created)

    def describe(self, stored: StoredImage, users: Mapping[str, set[str]] | None = None) -> i.Image:
        image, metadata = stored
        used_by = sorted((self.users() if users is None else users).get(_canonical(metadata.name), ()))
        known = {key: getattr(metadata, key) for key in ("name", "kind", "created", "base")}
        return i.Image(**known, id=image.id, size=image.size, used_by=used_by)

    def users(self) -> dict[str, set[str]]:
        """Return who uses each image, by canonical name.

        Another gateway's sandbox is listed only for a derived image.
        """
        named: list[tuple[str | None, str]] = []
        for sandbox in list(self._sandboxes.values()):
            layer = sandbox.layers.layer
            plan = sandbox.plan
            own = [*sandbox.layers.origin_image, *((layer.image, layer.base_image) if layer else ())]
            named += [(name, sandbox.identity.name) for name in (*own, plan.settings.profile.image if plan else None)]
        named += [(use.thing, use.name) for use in self._catalog.uses("purpose = ?", IMAGE)]
        for record in self._catalog.snapshots("name NOT NULL OR id IN (SELECT thing FROM uses)"):
            user = f"snapshot {record.name}" if record.name else record.about.source
            named += [(record.about.image, user), (record.about.base_image, user)]
        found = defaultdict(set)
        for name, user in named:
            found[_canonical(name or "")].add(user)
        return found

    def hold(self, sandbox: Sandbox, name: str) -> list[str]:
        """Mark an image as used by a sandbox. Return all the images that the sandbox holds.

        Call it before the image exists, so that no gateway takes the image for unused.
        """
        with self._catalog.transaction() as database:
            add_use(database, sandbox.layers.use(IMAGE)._replace(thing=name))
        return [use.thing for use in self._catalog.uses("sandbox = ? AND purpose = ?", sandbox.identity.id, IMAGE)]

    def release_unused(self, sandbox: Sandbox, held: Sequence[str]) -> None:
        """Release the images in `held` that the sandbox does not run on, and remove the unused ones."""
        for name in held:
            if name != sandbox.layer.image:
                self._catalog.release(sandbox.identity.id, IMAGE, name)
        self.reclaim()

    def prepare_replacement(self, name: str) -> None:
        """Prepare for a new image of this name. The current one gets a second name, by which `reclaim` finds it."""
        if image := self.check_name(name):
            self.images.tag(image, _EARLIER + image.id[-12:])

    def check_name(self, name: str) -> Image | None:
        """Return the image with this name, if any. Raise SandboxError if it was not made here."""
        image = self.images.find(name)
        stored = self._as_stored(image) if image else None
        if image and not (stored and is_same_name(stored.metadata.name, name)):
            message = f"There is an image named {quoted(name)} already, which was not made here."
            raise SandboxError("name_taken", message, f"Pick another name, or run `docker rmi {name}`.")
        return image

    def delete(self, name: str) -> i.Image:
        self.reclaim(derived=False)
        known = {_canonical(stored.metadata.name): stored for stored in self.all()}
        stored = known.get(_canonical(name))
        if not stored:
            names = [stored.metadata.name for stored in known.values()]
            hint = suggest(name, names) if names else "Others are removed with `docker rmi`."
            raise SandboxError("no_image", f"No image {quoted(name)} was made here.", hint)
        described = self.describe(stored)
        if described.used_by:
            message = printable(f"The image {described.name} is in use by {', '.join(described.used_by[:10])}.")
            raise SandboxError("in_use", message, "Destroy those sandboxes and delete those snapshots first.")
        if self.images.is_in_use(stored.image) or not self.images.remove(described.name):
            hint = f"`docker ps --all --filter ancestor={described.name}` shows it."
            raise SandboxError("in_use", f"The image {described.name} is in use by a container.", hint)
        return described

    def reclaim(self, derived: bool = True) -> list[str]:
        """Remove the derived and the replaced images that nothing uses. Return their names."""
        # List the images before their users, since an image is held before it is made.
        found = [(image, name) for image in self.images.with_label(_STORE_LABEL, self._store) for name in image.names]
        users = self.users()
        removed = []
        for image, name in reversed(found):
            is_unused = name.startswith((_EARLIER, DERIVED) if derived else _EARLIER) and _canonical(name) not in users
            if is_unused and (image.names[1:] or not self.images.is_in_use(image)) and self.images.remove(name):
                log.debug("Removed the unused image %s", name)
                removed.append(name)
        return removed

    def _as_stored(self, image: Image) -> StoredImage | None:
        metadata = self.metadata_of(image)
        return (
            StoredImage(image, metadata)
            if metadata and _canonical(metadata.name) in map(_canonical, image.names)
            else None
        )


def is_same_name(one: str, other: str) -> bool:
    return _canonical(one) == _canonical(other)


def _canonical(name: str) -> str:
    """Return one spelling for all the ways to write an image's name."""
    name = re.sub(r"^(docker\.io/)?(library/)?", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
