"""The images that one state folder has made on one engine, and who uses them. All of it blocks.

What is known of an image is in its labels, so no record of ours can disagree with the engine.
"""

import base64
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from ... import engines
from ...api import images as i
from ...api.messages import Caller
from ...api.paths import digest, machine_name
from ...engines import OWN_IMAGE_PREFIX, BoxContext, Image
from ...errors import SandboxError, suggest
from ...hostfs.settings_files import load_settings
from ...policy import values
from ...policy.regions import HOST_IMAGE, Region
from ...policy.schema import DEFAULT_PROFILE
from ...store.snapshots.catalog import add_use
from ...text import printable, quoted
from ..box.layers import IMAGE
from ..gateway import Gateway
from ..sandbox.sandbox import Sandbox

DERIVED = f"{OWN_IMAGE_PREFIX}derived:"
FORMAT = 1

_EARLIER = f"{OWN_IMAGE_PREFIX}earlier:"
"""For one whose name has gone to another, while a container still has it."""
_STORE, _ABOUT = "sandbox-kernel.store", "sandbox-kernel.about"


class ImageMetadata(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str
    kind: i.Kind
    base: str
    created: float = msgspec.field(default_factory=time.time)
    folder: str = ""
    """A digest of the workspace that a derived one counts against."""
    installs: int = 0
    grown: int = 0
    """These two are since `base`."""

    def encode(self) -> str:
        """In Base32, since an engine may take quotes or signs in a label for syntax."""
        return base64.b32encode(msgspec.json.encode(self)).decode().rstrip("=")

    @staticmethod
    def decode(label: str) -> "ImageMetadata | None":
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            about = msgspec.json.decode(base64.b32decode(label + "=" * (-len(label) % 8)), type=ImageMetadata)
            return about if about.format <= FORMAT else None
        return None


class StoredImage(NamedTuple):
    image: Image
    about: ImageMetadata


def new_name(text: str) -> str:
    """Raises ValueError."""
    name = values.image(text)
    if (
        name in (HOST_IMAGE, "scratch")
        or "@" in name
        or _plain(name).startswith(_plain(OWN_IMAGE_PREFIX).split(":")[0])
    ):
        raise ValueError(f"{quoted(name)} is reserved, or has a digest")
    return name


class ImageStore:
    def __init__(self, gateway: Gateway, region: Region, variables: Mapping[str, str]) -> None:
        self.site = BoxContext(gateway.id, "", gateway.folder, variables, region)
        self.images = gateway.engines.images(self.site)
        self._gateway, self._catalog = gateway, gateway.snapshot_store.catalog
        self._store = digest(machine_name(), str(gateway.places.state), gateway.owner)

    @classmethod
    def of(cls, gateway: Gateway, caller: Caller, region: Region) -> "ImageStore":
        return cls(gateway, region.at_home(caller.home), caller.variables)

    def labels(self, about: ImageMetadata) -> dict[str, str]:
        return {_STORE: self._store, _ABOUT: about.encode()}

    def about(self, image: Image) -> ImageMetadata | None:
        """It may be inherited from the image that this was made of."""
        return ImageMetadata.decode(image.labels.get(_ABOUT, "")) if image.labels.get(_STORE) == self._store else None

    def all(self) -> list[StoredImage]:
        found = filter(None, map(self._ours, self.images.with_label(_STORE, self._store)))
        return sorted(found, key=lambda kept: kept.about.created)

    def describe(self, kept: StoredImage, users: Mapping[str, set[str]] | None = None) -> i.Image:
        image, about = kept
        used_by = sorted((self.users() if users is None else users).get(_plain(about.name), ()))
        known = {key: getattr(about, key) for key in ("name", "kind", "created", "base")}
        return i.Image(**known, id=image.id, size=image.size, used_by=used_by)

    def users(self) -> dict[str, set[str]]:
        """By plain names. Another gateway's sandbox shows only if it has derived its image."""
        named: list[tuple[str | None, str]] = []
        for sandbox in list(self._gateway.sandboxes.values()):
            layer, plan = sandbox.layers.layer, sandbox.plan
            own = [*sandbox.layers.origin_image, *((layer.image, layer.base_image) if layer else ())]
            named += [(name, sandbox.identity.name) for name in (*own, plan.settings.profile.image if plan else None)]
        named += [(use.thing, use.name) for use in self._catalog.uses("purpose = ?", IMAGE)]
        for record in self._catalog.snapshots("name NOT NULL OR id IN (SELECT thing FROM uses)"):
            user = f"snapshot {record.name}" if record.name else record.about.source
            named += [(record.about.image, user), (record.about.base_image, user)]
        found = defaultdict(set)
        for name, user in named:
            found[_plain(name or "")].add(user)
        return found

    def hold(self, sandbox: Sandbox, name: str) -> list[str]:
        """From before it exists, so that no gateway takes it for unused. Returns all that the sandbox holds."""
        with self._catalog.transaction() as database:
            add_use(database, sandbox.layers.use(IMAGE)._replace(thing=name))
        return [use.thing for use in self._catalog.uses("sandbox = ? AND purpose = ?", sandbox.identity.id, IMAGE)]

    def settle(self, sandbox: Sandbox, held: Sequence[str]) -> None:
        """Let go of those among these that it is not on."""
        for name in held:
            if name != sandbox.layer.image:
                self._catalog.release(sandbox.identity.id, IMAGE, name)
        self.reclaim()

    def make_way(self, name: str) -> None:
        """For a new image of that name. The one that has it now gets a second name, by which `reclaim` finds it."""
        if image := self.check_name(name):
            self.images.tag(image, _EARLIER + image.id[-12:])

    def check_name(self, name: str) -> Image | None:
        image = self.images.find(name)
        if image and not ((kept := self._ours(image)) and _plain(kept.about.name) == _plain(name)):
            message = f"There is an image named {quoted(name)} already, which was not made here."
            raise SandboxError("name_taken", message, f"Pick another name, or run `docker rmi {name}`.")
        return image

    def delete(self, name: str) -> i.Image:
        self.reclaim(derived=False)
        known = {_plain(kept.about.name): kept for kept in self.all()}
        if not (kept := known.get(_plain(name))):
            names = [kept.about.name for kept in known.values()]
            hint = suggest(name, names) if names else "Others are removed with `docker rmi`."
            raise SandboxError("no_image", f"No image {quoted(name)} was made here.", hint)
        last = self.describe(kept)
        if last.used_by:
            message = printable(f"The image {last.name} is in use by {', '.join(last.used_by[:10])}.")
            raise SandboxError("in_use", message, "Destroy those sandboxes and delete those snapshots first.")
        if self.images.is_in_use(kept.image) or not self.images.remove(last.name):
            hint = f"`docker ps --all --filter ancestor={last.name}` shows it."
            raise SandboxError("in_use", f"The image {last.name} is in use by a container.", hint)
        return last

    def reclaim(self, derived: bool = True) -> list[str]:
        """Remove the derived and the replaced images that nothing uses. Returns their names."""
        # Listed before their users are, since an image is held before it is made.
        found = [(image, name) for image in self.images.with_label(_STORE, self._store) for name in image.names]
        users, removed = self.users(), []
        for image, name in reversed(found):
            is_spare = name.startswith((_EARLIER, DERIVED) if derived else _EARLIER) and _plain(name) not in users
            if is_spare and (image.names[1:] or not self.images.is_in_use(image)) and self.images.remove(name):
                removed.append(name)
        return removed

    def _ours(self, image: Image) -> StoredImage | None:
        about = self.about(image)
        return StoredImage(image, about) if about and _plain(about.name) in map(_plain, image.names) else None


def reclaim(gateway: Gateway, caller: Caller) -> list[str]:
    """`Shelf.reclaim`, on each of the caller's engines that answers."""
    settings, _ = load_settings(caller, DEFAULT_PROFILE, {}, gateway.write_history)
    removed = []
    for region in {(r.host, r.cert_path): r for r in (Region(), *settings.regions.values())}.values():
        with contextlib.suppress(engines.EngineUnavailable):
            removed += ImageStore.of(gateway, caller, region).reclaim()
    return removed


def is_same_name(one: str, other: str) -> bool:
    return _plain(one) == _plain(other)


def _plain(name: str) -> str:
    """The same for each way to write it."""
    name = re.sub(r"^(docker\.io/)?(library/)?", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
