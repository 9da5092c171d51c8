"""Checking where in its box a user wants each volume."""

import posixpath
from collections.abc import Sequence

from ..api.shared import Place
from ..engines import Mount, Volume
from ..errors import SandboxError
from ..policy.folders import within
from ..text import quoted
from ..wire.records import RUN_FOLDER

MAX_LENGTH, MAX_DEPTH, MAX_FOLDERS = 1024, 64, 4000

_ENGINES_OWN = ("/dev", "/etc", "/proc", "/sys", "/var/run", RUN_FOLDER)
_IMAGES_OWN = ("/bin", "/lib", "/lib64", "/sbin", "/usr")


def volumes(places: Sequence[Place], mounts: Sequence[Mount]) -> tuple[Volume, ...]:
    taken = (*_ENGINES_OWN, *_IMAGES_OWN, *(mount.target for mount in mounts))
    seen, folders = {"/tmp"}, 0
    for target in (place.target for place in places):
        is_plain = target.startswith("/") and not target.startswith("//") and posixpath.normpath(target) == target
        if not (is_plain and target.isprintable()) or target in seen:
            raise _refusal(target, "it is not a plain, full path of its own")
        if len(target) > MAX_LENGTH or target.count("/") > MAX_DEPTH:
            raise _refusal(target, f"a path may have {MAX_LENGTH:,} characters and {MAX_DEPTH} parts")
        # An engine makes each folder on the way from a volume to one inside it.
        folders += sum(target.count("/") - each.target.count("/") for each in places if within(target, each.target))
        if folders > MAX_FOLDERS:
            raise _refusal(target, f"more than {MAX_FOLDERS:,} folders would lie between the volumes")
        if other := next((path for path in taken if within(target, path) or within(path, target)), None):
            raise _refusal(target, f"the box has {other}")
        seen.add(target)
    return tuple(Volume(place.name, place.target, place.writable) for place in places)


def _refusal(target: str, why: str) -> SandboxError:
    message = f"The shared gateway cannot put a folder at {quoted(target)}: {why}."
    return SandboxError("bad_workspace", message, "Work in another folder, such as one in your home folder.")
