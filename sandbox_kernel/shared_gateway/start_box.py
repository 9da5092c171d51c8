"""Starting a user's box and relaying its stream.

The request is untrusted. Only its command is taken as given; the image, limits and volumes are checked or capped.
"""

import asyncio
import contextlib
import logging
import posixpath
import time
from collections.abc import Sequence

import msgspec

from ..aio import Interrupted, run_until
from ..api import shared_gateway as s
from ..api.shared_gateway import VolumeTarget
from ..engines import GUEST_ID, BoxSpec, Limits, Mount, Volume
from ..errors import SandboxError
from ..planning import etc
from ..planning.plan import require_enforcement
from ..policy.folders import within
from ..policy.settings import check_same
from ..text import quoted
from ..wire.aio import MuxConnection, SocketDuplex
from ..wire.records import RUN_FOLDER
from .accounts import renewal_hint
from .hosted_box import BoxRequest, HostedBox
from .ops import ServiceCall
from .user_policy import UserPolicy

log = logging.getLogger(__name__)

MAX_LENGTH = 1024
MAX_DEPTH = 64
MAX_FOLDERS = 4000

_ENGINE_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/var/run", RUN_FOLDER)
_IMAGE_FOLDERS = ("/bin", "/lib", "/lib64", "/sbin", "/usr")

_start_slots = asyncio.Semaphore(16)
_ETC = {name: text for name, text in etc.generated((GUEST_ID, GUEST_ID)).items() if name != "nsswitch.conf"}


def checked_volumes(requested: Sequence[VolumeTarget], mounts: Sequence[Mount]) -> tuple[Volume, ...]:
    """Return the requested volumes. Refuse a target that is malformed, or overlaps a mount or a system folder."""
    taken = (*_ENGINE_FOLDERS, *_IMAGE_FOLDERS, *(mount.target for mount in mounts))
    seen = {"/tmp"}
    folders = 0
    for target in (volume.target for volume in requested):
        is_plain = target.startswith("/") and not target.startswith("//") and posixpath.normpath(target) == target
        if not (is_plain and target.isprintable()) or target in seen:
            raise _bad_target(target, "it is not a plain, full path of its own")
        if len(target) > MAX_LENGTH or target.count("/") > MAX_DEPTH:
            raise _bad_target(target, f"a path may have {MAX_LENGTH:,} characters and {MAX_DEPTH} parts")
        # An engine makes each folder on the way from a volume to one inside it.
        folders += sum(
            target.count("/") - outer.target.count("/") for outer in requested if within(target, outer.target)
        )
        if folders > MAX_FOLDERS:
            raise _bad_target(target, f"more than {MAX_FOLDERS:,} folders would lie between the volumes")
        if other := next((path for path in taken if within(target, path) or within(path, target)), None):
            raise _bad_target(target, f"the box has {other}")
        seen.add(target)
    return tuple(Volume(volume.name, volume.target, volume.writable) for volume in requested)


def _bad_target(target: str, cause: str) -> SandboxError:
    message = f"The shared gateway cannot put a folder at {quoted(target)}: {cause}."
    return SandboxError("bad_workspace", message, "Work in another folder, such as one in your home folder.")


async def run_box(call: ServiceCall, request: s.StartBox) -> None:
    """Handle the call `box`: admit and start a box, relay its stream until it ends, and clean up."""
    service = call.service
    account = call.account
    account.starts.take()
    user_policy = service.user_policy(call.identity, request.profile)
    spec = _build_spec(user_policy, request)
    max_sandboxes = _check_capacity(call, user_policy, request.sandbox)
    is_first = service.leases.find(account.name, request.sandbox) is None
    volume_names = [volume.name for volume in spec.volumes]
    lease = service.leases.take(account.name, request.sandbox, user_policy.choice.profile, volume_names)
    hosted = HostedBox(account, lease, user_policy, BoxRequest(call.identity, call.token, request.profile, spec.limits))
    service.boxes[hosted.id] = hosted
    try:
        await service.leases.save(lease)
        if user_policy.settings.quota:
            await service.flush(batch_seconds=float("inf"))
        if exhausted := (await service.apply_quotas([hosted])).get(hosted):
            raise SandboxError(
                "quota_exceeded", f"The sandbox cannot start: {exhausted.cause}.", renewal_hint(exhausted)
            )
        # Keep only as many idle leases as the user may have sandboxes.
        for abandoned in service.leases.idle(service.leases_in_use, account.name)[:-max_sandboxes]:
            if abandoned.id not in service.leases_in_use:
                await service.leases.release(abandoned)
                account.audit("removed", abandoned.id, detail="the user had left too many volumes")
        call.upgrade()
        if await _start(call, hosted, spec, is_first):
            await hosted.relay_stream(SocketDuplex(call.reader, call.writer))
    finally:
        await asyncio.shield(_finish(call, hosted))


async def open_control_connection(call: ServiceCall, request: s.BoxIdRequest) -> None:
    """Handle the call `line`: serve the control connection of one of the caller's own boxes."""
    hosted = call.service.boxes.get(request.box)
    if not hosted or hosted.account is not call.account or hosted.has_control_connection or not call.identity.is_user:
        raise SandboxError("not_found", "You have no such box at the shared gateway.", "Start the sandbox again.")
    call.upgrade()
    await hosted.serve_control_connection(MuxConnection(call.reader, call.writer, is_caller=False))


def _build_spec(user_policy: UserPolicy, request: s.StartBox) -> BoxSpec:
    profile = user_policy.settings.profile
    check_same("image", request.image, profile.image, user_policy.choice.profile)
    return BoxSpec(
        image=profile.image,
        runtime=profile.runtime,
        command=tuple(request.command),
        mounts=user_policy.mounts,
        masks=(),
        symlinks=(),
        limits=user_policy.capped(Limits(request.memory, request.cpus, request.processes)),
        volumes=checked_volumes(request.volumes, user_policy.mounts),
        etc=_ETC,
        gpus=user_policy.gpus(request.gpus),
    )


def _check_capacity(call: ServiceCall, user_policy: UserPolicy, key: str) -> int:
    """Raise if the user or the service has too many boxes. Return the user's ceiling.

    A restore starts its new box before the old one ends, so a user may have one more for that.
    """
    service = call.service
    max_sandboxes = user_policy.sandboxes
    own_keys = [hosted.lease.key for hosted in service.boxes_of(call.identity.name)]
    extra_for_restore = 1 if own_keys.count(key) == 1 else 0
    if len(own_keys) >= max_sandboxes + extra_for_restore:
        message = f"You have {len(own_keys)} sandboxes at the shared gateway, and your ceiling is {max_sandboxes}."
        raise SandboxError("too_many", message, "Shut down a kernel that you do not need, here or on another server.")
    if len(service.boxes) >= service.options.sandboxes:
        message = f"The shared gateway is full: it runs {service.options.sandboxes} sandboxes."
        raise SandboxError("too_many", message, "Try again later. An administrator can raise `service.sandboxes`.")
    return max_sandboxes


async def _start(call: ServiceCall, hosted: HostedBox, spec: BoxSpec, is_first: bool) -> bool:
    """Start the box, and send the user its progress and then its description or error. Return True on success."""

    def send(event: s.BoxEvent) -> None:
        if not call.writer.is_closing():
            call.writer.write(msgspec.json.encode(event) + b"\n")

    async def boot() -> None:
        context = call.service.leases.box_context(hosted.lease, hosted.id[:6])
        async with asyncio.timeout(profile.start_timeout), _start_slots:
            # The greeting is empty: the user's gateway sends the guest agent of its own release.
            box = await call.service.engines.boot(
                profile.engine, spec, context, (b"", b""), lambda text: send(s.BoxEvent(text))
            )
            hosted.set_box(box)

    profile = hosted.user_policy.settings.profile
    try:
        try:
            # The caller sends nothing before the box has started, so a read returns only if it hangs up.
            await run_until(run_until(boot(), call.reader.read(1)), hosted.ending.wait())
        except Interrupted:
            message = f"The sandbox was stopped as it started, because {hosted.cause or 'its caller had gone'}."
            raise SandboxError("start_failed", message, "Try again.") from None
        except TimeoutError:
            message = f"The shared gateway did not start the box within {profile.start_timeout:g} s."
            raise SandboxError("start_timeout", message, "Try again. It may be busy, or pulling the image.") from None
        box = hosted.box
        assert box
        require_enforcement(hosted.user_policy.settings, box)
    except SandboxError as error:
        log.debug("The box of lease %s did not start: %r", hosted.lease.id, error.message)
        hosted.account.audit("start-failed", hosted.lease.id, error.reason, error.message)
        is_for_administrator = error.reason in ("image_missing", "engine_unavailable", "limit_not_enforced")
        hint = f"Tell an administrator of the shared gateway: {error.hint}" if is_for_administrator else error.hint
        send(s.BoxEvent(error=s.Failure(error.reason, error.message, hint)))
        return False
    log.debug("Started a box for %r on lease %s", hosted.account.name, hosted.lease.id)
    hosted.account.total.starts += 1
    hosted.account.audit("started", hosted.lease.id, hosted.user_policy.choice.profile, hosted.user_policy.choice.group)
    info = s.BoxInfo(
        id=hosted.id,
        isolation=box.isolation,
        enforced=sorted(box.enforced),
        process_rlimit=box.process_rlimit,
        dies_of_processes=box.dies_of_processes,
        has_interface=box.has_interface,
        is_first=is_first or box.has_new_volumes,
    )
    send(s.BoxEvent(box=info))
    return True


async def _finish(call: ServiceCall, hosted: HostedBox) -> None:
    """Stop the box, free its slot, and tell the user how it ended."""
    ending = s.BoxExit(hosted.cause)
    try:
        with contextlib.suppress(SandboxError):
            ending = await hosted.stop()
    finally:
        del call.service.boxes[hosted.id]
        hosted.lease.used = time.time()
        hosted.gone.set()
        if hosted.box:
            hosted.account.audit("ended", hosted.lease.id, detail=ending.cause or "")
        await hosted.report_exit(ending)
