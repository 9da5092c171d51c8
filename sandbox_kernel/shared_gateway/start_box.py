"""Starting a user's box. Of what the request asks for, only the command and the volumes' places are taken as given."""

import asyncio
import contextlib
import posixpath
import time
from collections.abc import Sequence

import msgspec

from .. import engines
from ..aio import Interrupted, run_until
from ..api import shared_gateway as s
from ..api.shared_gateway import VolumeTarget
from ..engines import GUEST_ID, BoxSpec, Limits, Mount, Volume
from ..errors import SandboxError
from ..planning import etc
from ..planning.limits import require_enforcement
from ..policy.ceilings import check_same
from ..policy.folders import within
from ..text import quoted
from ..wire.aio import MuxConnection, SocketDuplex
from ..wire.records import RUN_FOLDER
from .accounts import renewal_hint
from .hosted_box import BoxRequest, HostedBox
from .ops import ServiceCall
from .user_policy import UserPolicy

MAX_LENGTH, MAX_DEPTH, MAX_FOLDERS = 1024, 64, 4000

_ENGINES_OWN = ("/dev", "/etc", "/proc", "/sys", "/var/run", RUN_FOLDER)
_IMAGES_OWN = ("/bin", "/lib", "/lib64", "/sbin", "/usr")


def checked_volumes(places: Sequence[VolumeTarget], mounts: Sequence[Mount]) -> tuple[Volume, ...]:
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


_starting = asyncio.Semaphore(16)
_ETC = {name: text for name, text in etc.generated((GUEST_ID, GUEST_ID)).items() if name != "nsswitch.conf"}


async def run_box(call: ServiceCall, request: s.StartBox) -> None:
    service, account = call.service, call.account
    account.starts.take()
    offer = service.offer(call.member, request.profile)
    spec = _spec(offer, request)
    most = _check_room(call, offer, request.sandbox)
    is_first = service.leases.find(account.name, request.sandbox) is None
    lease = service.leases.take(account.name, request.sandbox, offer.choice.profile, (v.name for v in spec.volumes))
    running = HostedBox(account, lease, offer, BoxRequest(call.member, call.token, request.profile, spec.limits))
    service.running[running.id] = running
    try:
        await service.leases.keep(lease)
        if offer.settings.quota:
            await service.write(gathered=float("inf"))
        if spent := (await service.ration([running])).get(running):
            raise SandboxError("quota_exceeded", f"The sandbox cannot start: {spent.cause}.", renewal_hint(spent))
        for left in service.leases.idle(service.leases_in_use, account.name)[:-most]:
            if left.id not in service.leases_in_use:
                await service.leases.release(left)
                account.note("removed", left.id, detail="the user had left too many volumes")
        call.switch()
        if await _start(call, running, spec, is_first):
            await running.carry(SocketDuplex(call.reader, call.writer))
    finally:
        await asyncio.shield(_finish(call, running))


async def join_line(call: ServiceCall, request: s.BoxIdRequest) -> None:
    running = call.service.running.get(request.box)
    if not running or running.account is not call.account or running.has_line or not call.member.is_user:
        raise SandboxError("not_found", "You have no such box at the shared gateway.", "Start the sandbox again.")
    call.switch()
    await running.serve_line(MuxConnection(call.reader, call.writer, is_caller=False))


def _spec(offer: UserPolicy, request: s.StartBox) -> BoxSpec:
    profile = offer.settings.profile
    check_same("image", request.image, profile.image, offer.choice.profile)
    return BoxSpec(
        image=profile.image,
        runtime=profile.runtime,
        command=tuple(request.command),
        mounts=offer.mounts,
        masks=(),
        symlinks=(),
        limits=offer.capped(Limits(request.memory, request.cpus, request.processes)),
        volumes=checked_volumes(request.volumes, offer.mounts),
        etc=_ETC,
        gpus=offer.gpus(request.gpus),
    )


def _check_room(call: ServiceCall, offer: UserPolicy, key: str) -> int:
    """A restore starts its new box before the old one ends, so a user may have one more for that."""
    service, most = call.service, offer.sandboxes
    own = [each.lease.key for each in service.boxes_of(call.member.name)]
    if len(own) >= most + (own.count(key) == 1):
        message = f"You have {len(own)} sandboxes at the shared gateway, and your ceiling is {most}."
        raise SandboxError("too_many", message, "Shut down a kernel that you do not need, here or on another server.")
    if len(service.running) >= service.own.sandboxes:
        message = f"The shared gateway is full: it runs {service.own.sandboxes} sandboxes."
        raise SandboxError("too_many", message, "Try again later. An administrator can raise `service.sandboxes`.")
    return most


async def _start(call: ServiceCall, running: HostedBox, spec: BoxSpec, is_first: bool) -> bool:
    def say(event: s.BoxEvent) -> None:
        if not call.writer.is_closing():
            call.writer.write(msgspec.json.encode(event) + b"\n")

    async def boot() -> None:
        site = call.service.leases.site(running.lease, running.id[:6])
        async with asyncio.timeout(profile.start_timeout), _starting:
            # The greeting is the user's gateway's to make: it has the agent of its own release.
            running.begin(await engines.boot(profile.engine, spec, site, (b"", b""), lambda t: say(s.BoxEvent(t))))

    profile = running.offer.settings.profile
    try:
        try:
            await run_until(run_until(boot(), call.reader.read(1)), running.ending.wait())
        except Interrupted:
            message = f"The sandbox was stopped as it started, because {running.cause or 'its caller had gone'}."
            raise SandboxError("start_failed", message, "Try again.") from None
        except TimeoutError:
            message = f"The shared gateway did not start the box within {profile.start_timeout:g} s."
            raise SandboxError("start_timeout", message, "Try again. It may be busy, or pulling the image.") from None
        box = running.box
        assert box
        require_enforcement(running.offer.settings, box)
    except SandboxError as error:
        running.account.note("start-failed", running.lease.id, error.reason, error.message)
        is_theirs = error.reason in ("image_missing", "engine_unavailable", "limit_not_enforced")
        hint = f"Tell an administrator of the shared gateway: {error.hint}" if is_theirs else error.hint
        say(s.BoxEvent(error=s.Failure(error.reason, error.message, hint)))
        return False
    running.account.total.starts += 1
    running.account.note("started", running.lease.id, running.offer.choice.profile, running.offer.choice.group)
    traits = box.process_rlimit, box.dies_of_processes, box.has_interface, is_first or box.has_new_volumes
    say(s.BoxEvent(box=s.BoxInfo(running.id, box.isolation, sorted(box.enforced), *traits)))
    return True


async def _finish(call: ServiceCall, running: HostedBox) -> None:
    ending = s.BoxExit(running.cause)
    try:
        with contextlib.suppress(SandboxError):
            ending = await running.stop()
    finally:
        del call.service.running[running.id]
        running.lease.used = time.time()
        running.gone.set()
        if running.box:
            running.account.note("ended", running.lease.id, detail=ending.cause or "")
        await running.say_goodbye(ending)
