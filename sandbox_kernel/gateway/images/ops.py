"""Building, listing and deleting images, and making one of a sandbox. These are the user's alone."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator

import msgspec

from ... import engines
from ...aio import to_thread_uncancellable
from ...api import images as i
from ...api import messages as m
from ...api.lifecycle import UNTIL_DISCONNECT, CreateSandbox
from ...engines import Image, TarMembers
from ...errors import SandboxError
from ...hostfs.settings_files import load_settings
from ...planning import host_image as stand_in
from ...planning import limits
from ...policy import values
from ...policy.folders import LAYER
from ...policy.regions import HOST_IMAGE
from ...policy.settings import Settings
from ...text import HeadTailBuffer, TailBuffer, printable, quoted
from ..call import Call, argument, pair
from ..commands import ops
from ..lifecycle import create_ops
from ..network.network import Network
from ..sandbox.notices import ABOUT_CODE
from ..sandbox.sandbox import Sandbox
from ..snapshots import ops as snapshots
from . import commit
from .build import Build, reads_context
from .context import BuildContext, read_recipe
from .image_store import ImageMetadata, ImageStore, StoredImage, is_same_name, new_name


async def build(call: Call, request: i.BuildImage) -> i.BuildResult:
    name, limit = argument("image's name", new_name, request.name), ops.seconds(request.timeout)
    given = argument("build_arg", values.environment, request.build_arg)
    folder, file = await asyncio.to_thread(
        lambda: (call.host_path(request.context), request.file and call.host_path(request.file))
    )
    recipe = await asyncio.to_thread(read_recipe, folder, file, request.target)
    settings, shelf = await _shelf(call, request)
    await to_thread_uncancellable(shelf.check_name, name)
    room = limits.disk_limit(settings, await to_thread_uncancellable(limits.default_disk, [folder]))
    needs_files = any(reads_context(step) for stage in recipe.stages for step in stage.steps)
    context = await to_thread_uncancellable(BuildContext, folder, room) if needs_files else None
    output, tail, notices, doors = HeadTailBuffer(ops.MAX_OUTPUT), TailBuffer(), list[str](), list[Sandbox]()

    async def on_output(data: bytes) -> None:
        if request.stream:
            await call.emit(m.Event(stdout=data))
        else:
            output.add(data)
            tail.add(data)

    def on_notice(text: str) -> None:
        notices.append(text)
        call.progress(f"[sandbox] {text}")

    async def door(first: Image) -> Sandbox:
        if not doors:
            doors.append(await stack.enter_async_context(_door(call, request, settings, shelf, first)))
            stack.enter_context(doors[0].notices.listening(on_notice, *ABOUT_CODE))
            if not shelf.images.shares_network(settings.profile.runtime):
                on_notice(
                    "On this runtime, steps have no network. For one, build with a profile that has no `runtime`."
                )
        return doors[0]

    try:
        async with shelf.images.drafts() as drafts:
            work = Build(shelf.images, drafts, context, given, door, room, on_output, call.progress)
            # The door goes first, since it may run the image that is to be replaced.
            async with contextlib.AsyncExitStack() as stack, asyncio.timeout(limit):
                draft = await work.run(recipe)
            kept = await _name(shelf, drafts, draft, ImageMetadata(name=name, kind="built", base=work.base), {}, None)
    except TimeoutError:
        raise SandboxError("timed_out", f"The build took more than {limit:g} s.", "Raise `timeout`.") from None
    except SandboxError as error:
        if error.reason != "build_failed":
            raise
        message = "\n".join(filter(None, [error.message, tail.text()]))
        raise SandboxError(error.reason, message, " ".join(notices) or error.hint) from None
    return i.BuildResult(
        image=await to_thread_uncancellable(shelf.describe, kept), output=output.text(), notices=notices
    )


async def list_all(call: Call, request: i.ImageRequest) -> i.Images:
    if not (shelf := await _shelf_if_any(call, request)):
        return i.Images([])
    users = await to_thread_uncancellable(shelf.users)
    return i.Images([shelf.describe(kept, users) for kept in await to_thread_uncancellable(shelf.all)])


async def delete(call: Call, request: i.DeleteImage) -> i.Image:
    name = argument("image's name", values.image, request.name)
    if not (shelf := await _shelf_if_any(call, request)):
        raise SandboxError("no_image", f"No image {quoted(name)} was made here.", "No engine for images is running.")
    return await to_thread_uncancellable(shelf.delete, name)


async def find_stand_in(call: Call, request: i.FindFallbackImage) -> i.FallbackImage:
    def find() -> i.FallbackImage:
        settings, _ = load_settings(request.caller, request.profile, {}, call.gateway.write_history)
        return stand_in.find_fallback_image(
            settings, request.program, request.caller, call.gateway.places, call.gateway.engines
        )

    return await asyncio.to_thread(find)


async def promote(call: Call, request: i.Promote) -> i.Image:
    name, sandbox = argument("image's name", new_name, request.name), call.sandbox
    ports = [argument("port", commit.port, text) for text in request.port]
    env = argument("env", values.environment, request.env)
    argument("command", _check_command, request.command)
    if (plan := sandbox.require_plan()).settings.profile.image == HOST_IMAGE:
        raise SandboxError(
            "needs_image",
            'This sandbox runs on image = "host", which is your own machine\'s programs and cannot go into an image.',
            "Create one with `--image`, such as one from `image build`, install the packages there, and promote that.",
        )
    shelf = await to_thread_uncancellable(ImageStore, call.gateway, plan.box.region, plan.engine_variables)
    await to_thread_uncancellable(shelf.check_name, name)
    use, snapshot_store = sandbox.layers.use(f"promote {secrets.token_hex(4)}"), call.gateway.snapshot_store
    try:
        record = await snapshots.take(call, None, use, False, True)
        connection = (await sandbox.ensure_running(call.progress)).connection
        base, forms = (
            await to_thread_uncancellable(shelf.images.image_of, connection.box),
            sandbox.feature(Network).gate.vault.every_form(),
        )
        sieve = commit.SecretScanner(forms)
        may_hold_one = bool(forms and shelf.about(base))
        if may_hold_one and await to_thread_uncancellable(shelf.images.scan, base, sieve.finds_a_value):
            message = f"No image was made, since the image {record.about.base_image} holds a secret."
            raise SandboxError("holds_secret", message, "List that file in .dockerignore, and build it again.")
        own = sandbox.feature(Network).own_variables | env
        config = commit.configuration(base, plan, own, request.command, request.cwd, ports)
        _check_configuration(sieve, config["Env"], {key: config[key] for key in ("Cmd", "WorkingDir")})
        contents = await to_thread_uncancellable(commit.Contents, snapshot_store.blobs, record, plan, request.exclude)
        about = ImageMetadata(name=name, kind="promoted", base=record.about.base_image)
        async with shelf.images.drafts() as drafts:
            kept = await _name(shelf, drafts, base, about, config, lambda: contents.members(sieve))
    finally:
        await to_thread_uncancellable(snapshot_store.release, use.sandbox, use.purpose)
    call.record("promoted", image=name, id=kept.image.id)
    for volume in (*(each.target for each in plan.extra_mounts), *(each.target for each in plan.volumes)):
        if volume != LAYER:
            call.progress(printable(f"{volume} is a mount or a volume, and is not in the image."))
    return await to_thread_uncancellable(shelf.describe, kept)


async def _name(
    shelf: ImageStore,
    drafts: engines.ImageDrafts,
    base: Image,
    about: ImageMetadata,
    config: dict[str, object],
    files: TarMembers | None,
) -> StoredImage:
    try:
        await to_thread_uncancellable(shelf.make_way, about.name)
        return StoredImage(await drafts.save(base, about.name, shelf.labels(about), config, files), about)
    finally:
        with contextlib.suppress(SandboxError):
            await to_thread_uncancellable(shelf.reclaim, derived=False)


def _settings(call: Call, request: i.ImageRequest) -> Settings:
    overrides = {"region": argument("region", values.name, request.region)} if request.region is not None else {}
    return load_settings(request.caller, request.profile, overrides, call.gateway.write_history)[0]


async def _shelf(call: Call, request: i.ImageRequest) -> tuple[Settings, ImageStore]:
    settings = await asyncio.to_thread(_settings, call, request)
    return settings, await to_thread_uncancellable(ImageStore.of, call.gateway, request.caller, settings.region)


async def _shelf_if_any(call: Call, request: i.ImageRequest) -> ImageStore | None:
    """With no engine for images there are none. One that should have answered is an error."""
    try:
        return (await _shelf(call, request))[1]
    except engines.EngineUnavailable:
        found = await asyncio.to_thread(call.gateway.engines.list_engines, request.caller.variables)
        usual = call.gateway.engines.names_to_check("auto")
        is_here = any(is_present and runs_images and name in usual for name, is_present, runs_images in found)
        if is_here or (await asyncio.to_thread(_settings, call, request)).region.host:
            raise
    return None


@contextlib.asynccontextmanager
async def _door(
    call: Call, request: i.BuildImage, settings: Settings, shelf: ImageStore, first: Image
) -> AsyncIterator[Sandbox]:
    """A sandbox of the profile with no files, whose loopback the steps share. So its rules, log and quotas apply."""
    site, images, profile = shelf.site, shelf.images, settings.profile
    can = await to_thread_uncancellable(
        call.gateway.engines.capabilities, images.engine, site.region, site.env, site.folder
    )
    keys: dict[str, object] = {**i.BUILD_OVERRIDES, "workspace": "none"}
    keys |= {"engine": images.engine, "runtime": profile.runtime or images.default_runtime}
    # The profile's may be the one that is being built.
    keys["image"] = (
        HOST_IMAGE if can.mount else await to_thread_uncancellable(_with_python, call, request, settings, shelf, first)
    )
    keys |= {"allow_net": [*map(str, profile.allow_net), *request.allow_net]} if request.allow_net else {}
    keys |= {"region": request.region} if request.region else {}
    # No step has a placeholder, so the secrets' values are not fetched.
    caller = msgspec.structs.replace(request.caller, secrets={name: secrets.token_hex(16) for name in profile.secrets})
    title = f"The network for building {request.name}"[:200]
    create = CreateSandbox(
        caller=caller, title=title, profile=request.profile, lifetime=UNTIL_DISCONNECT, overrides=keys
    )
    sandbox = call.gateway.sandboxes[(await create_ops.start(call, create)).id]
    try:
        yield sandbox
    finally:
        await call.gateway.destroy(sandbox)


def _with_python(call: Call, request: i.BuildImage, settings: Settings, shelf: ImageStore, first: Image) -> str:
    """Blocks. An image for the door, where `host` cannot be one. The last resort is that of the first step."""
    name = settings.profile.image
    if name == HOST_IMAGE:
        name = stand_in.find_fallback_image(
            settings, None, request.caller, call.gateway.places, call.gateway.engines
        ).name
    is_to_come = name.startswith(i.FALLBACK_IMAGE_PREFIX) or is_same_name(name, request.name)
    return first.id.removeprefix("sha256:") if is_to_come and not shelf.images.find(name) else name


def _check_command(command: str | list[str]) -> None:
    first, *_ = map(values.text, [command] if isinstance(command, str) else command)
    if not first.strip():
        raise ValueError("it is empty")


def _check_configuration(sieve: commit.SecretScanner, env: list[str], rest: object) -> None:
    texts = {f"the variable {entry.partition('=')[0]}": entry for entry in env} | {"the command": json.dumps(rest)}
    for place, text in texts.items():
        if what := sieve.finds([text.encode()]):
            hint = "Take it out, and give it to the container when that starts."
            raise SandboxError("holds_secret", f"No image was made, since {place} holds {what}.", hint)


HANDLERS = [
    pair(i.IMAGE_BUILD, build),
    pair(i.IMAGE_LIST, list_all),
    pair(i.IMAGE_DELETE, delete),
    pair(i.STAND_IN, find_stand_in),
    pair(i.PROMOTE, promote),
]
