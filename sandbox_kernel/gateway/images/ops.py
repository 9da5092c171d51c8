"""The operations that build, list, delete and promote images. Only the user may call them."""

import asyncio
import contextlib
import json
import logging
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
from ...planning import host_image
from ...planning.plan import default_disk, disk_limit
from ...policy import values
from ...policy.folders import LAYER
from ...policy.regions import HOST_IMAGE
from ...policy.settings import Settings
from ...policy.values import argument
from ...text import HeadTailBuffer, TailBuffer, printable, quoted
from ..call import Call, pair
from ..commands import ops
from ..lifecycle import create_ops
from ..network.network import Network
from ..sandbox.notices import FOR_COMMANDS
from ..sandbox.sandbox import Sandbox
from ..snapshots import ops as snapshots
from . import commit
from .build import Build, BuildContext, read_recipe, reads_context
from .image_store import ImageMetadata, ImageStore, StoredImage, is_same_name, new_name

log = logging.getLogger(__name__)


async def build(call: Call, request: i.BuildImage) -> i.BuildResult:
    name = argument("image's name", new_name, request.name)
    limit = ops.seconds(request.timeout)
    build_args = argument("build_arg", values.environment, request.build_arg)
    folder, file = await asyncio.to_thread(
        lambda: (call.host_path(request.context), request.file and call.host_path(request.file))
    )
    recipe = await asyncio.to_thread(read_recipe, folder, file, request.target)
    settings, store = await _open_store(call, request)
    await to_thread_uncancellable(store.check_name, name)
    max_bytes = disk_limit(settings, await to_thread_uncancellable(default_disk, [folder]))
    needs_files = any(reads_context(step) for stage in recipe.stages for step in stage.steps)
    context = await to_thread_uncancellable(BuildContext, folder, max_bytes) if needs_files else None
    output = HeadTailBuffer(ops.MAX_OUTPUT)
    tail = TailBuffer()
    notices: list[str] = []
    sandbox: Sandbox | None = None

    async def on_output(data: bytes) -> None:
        if request.stream:
            await call.emit(m.Event(stdout=data))
        else:
            output.add(data)
            tail.add(data)

    def on_notice(text: str) -> None:
        notices.append(text)
        call.progress(f"[sandbox] {text}")

    async def network_sandbox(first: Image) -> Sandbox:
        nonlocal sandbox
        if sandbox is None:
            sandbox = await stack.enter_async_context(_network_sandbox(call, request, settings, store, first))
            stack.enter_context(sandbox.notices.listening(on_notice, *FOR_COMMANDS))
            if not store.images.shares_network(settings.profile.runtime):
                on_notice(
                    "On this runtime, steps have no network. For one, build with a profile that has no `runtime`."
                )
        return sandbox

    try:
        async with store.images.drafts() as drafts:
            work = Build(
                store.images, drafts, context, build_args, network_sandbox, max_bytes, on_output, call.progress
            )
            # The network sandbox is destroyed before the image is saved, since it may run the image being replaced.
            async with contextlib.AsyncExitStack() as stack, asyncio.timeout(limit):
                draft = await work.run(recipe)
            stored = await _save_as(
                store, drafts, draft, ImageMetadata(name=name, kind="built", base=work.base), {}, None
            )
    except TimeoutError:
        raise SandboxError("timed_out", f"The build took more than {limit:g} s.", "Raise `timeout`.") from None
    except SandboxError as error:
        if error.reason != "build_failed":
            raise
        message = "\n".join(filter(None, [error.message, tail.text()]))
        raise SandboxError(error.reason, message, " ".join(notices) or error.hint) from None
    return i.BuildResult(
        image=await to_thread_uncancellable(store.describe, stored), output=output.text(), notices=notices
    )


async def list_all(call: Call, request: i.ImageRequest) -> i.Images:
    if not (store := await _open_store_if_any(call, request)):
        return i.Images([])
    users = await to_thread_uncancellable(store.users)
    return i.Images([store.describe(stored, users) for stored in await to_thread_uncancellable(store.all)])


async def delete(call: Call, request: i.DeleteImage) -> i.Image:
    name = argument("image's name", values.image, request.name)
    if not (store := await _open_store_if_any(call, request)):
        raise SandboxError("no_image", f"No image {quoted(name)} was made here.", "No engine for images is running.")
    return await to_thread_uncancellable(store.delete, name)


async def find_fallback_image(call: Call, request: i.FindFallbackImage) -> i.FallbackImage:
    def find() -> i.FallbackImage:
        settings, _ = load_settings(request.caller, request.profile, {}, call.gateway.write_history)
        return host_image.find_fallback_image(
            settings, request.program, request.caller, call.gateway.runtime_paths, call.gateway.engines
        )

    return await asyncio.to_thread(find)


async def promote(call: Call, request: i.Promote) -> i.Image:
    """Make an image from a sandbox's image, layer and workspace, unless they hold a secret."""
    name = argument("image's name", new_name, request.name)
    sandbox = call.sandbox
    ports = [argument("port", commit.port, text) for text in request.port]
    env = argument("env", values.environment, request.env)
    argument("command", _check_command, request.command)
    plan = sandbox.require_plan()
    if plan.settings.profile.image == HOST_IMAGE:
        raise SandboxError(
            "needs_image",
            'This sandbox runs on image = "host", which is your own machine\'s programs and cannot go into an image.',
            "Create one with `--image`, such as one from `image build`, install the packages there, and promote that.",
        )
    store = await to_thread_uncancellable(call.gateway.open_image_store, plan.box.region, plan.engine_variables)
    await to_thread_uncancellable(store.check_name, name)
    use = sandbox.layers.use(f"promote {secrets.token_hex(4)}")
    snapshot_store = call.gateway.snapshot_store
    try:
        record = await snapshots.take_snapshot(call, None, use, with_variables=False, workspace=True)
        connection = (await sandbox.ensure_running(call.progress)).connection
        base = await to_thread_uncancellable(store.images.image_of, connection.box)
        network = sandbox.feature(Network)
        forms = network.gate.vault.every_form()
        scanner = commit.SecretScanner(forms)
        may_hold_one = bool(forms and store.metadata_of(base))
        if may_hold_one and await to_thread_uncancellable(store.images.scan, base, scanner.contains_secret):
            message = f"No image was made, since the image {record.about.base_image} holds a secret."
            raise SandboxError("holds_secret", message, "List that file in .dockerignore, and build it again.")
        config = commit.configuration(base, plan, network.env_overrides | env, request.command, request.cwd, ports)
        _check_configuration(scanner, config["Env"], {key: config[key] for key in ("Cmd", "WorkingDir")})
        contents = await to_thread_uncancellable(commit.ImageFiles, snapshot_store.blobs, record, plan, request.exclude)
        metadata = ImageMetadata(name=name, kind="promoted", base=record.about.base_image)
        async with store.images.drafts() as drafts:
            stored = await _save_as(store, drafts, base, metadata, config, lambda: contents.members(scanner))
    finally:
        await to_thread_uncancellable(snapshot_store.release, use.sandbox, use.purpose)
    call.record("promoted", image=name, id=stored.image.id)
    for volume in (*(each.target for each in plan.extra_mounts), *(each.target for each in plan.volumes)):
        if volume != LAYER:
            call.progress(printable(f"{volume} is a mount or a volume, and is not in the image."))
    return await to_thread_uncancellable(store.describe, stored)


async def _save_as(
    store: ImageStore,
    drafts: engines.ImageDrafts,
    base: Image,
    metadata: ImageMetadata,
    config: dict[str, object],
    files: TarMembers | None,
) -> StoredImage:
    """Save a draft under its name, and remove the image that it replaces if nothing uses that."""
    log.debug("Saving the %s image %s", metadata.kind, metadata.name)
    try:
        await to_thread_uncancellable(store.prepare_replacement, metadata.name)
        return StoredImage(await drafts.save(base, metadata.name, store.labels(metadata), config, files), metadata)
    finally:
        with contextlib.suppress(SandboxError):
            await to_thread_uncancellable(store.reclaim, derived=False)


def _settings(call: Call, request: i.ImageRequest) -> Settings:
    overrides = {"region": argument("region", values.name, request.region)} if request.region is not None else {}
    return load_settings(request.caller, request.profile, overrides, call.gateway.write_history)[0]


async def _open_store(call: Call, request: i.ImageRequest) -> tuple[Settings, ImageStore]:
    settings = await asyncio.to_thread(_settings, call, request)
    region = settings.region.at_home(request.caller.home)
    return settings, await to_thread_uncancellable(call.gateway.open_image_store, region, request.caller.variables)


async def _open_store_if_any(call: Call, request: i.ImageRequest) -> ImageStore | None:
    """Return None if this machine has no engine for images. Raise if an engine should have answered, and did not."""
    try:
        return (await _open_store(call, request))[1]
    except engines.EngineUnavailable:
        found = await asyncio.to_thread(call.gateway.engines.list_engines, request.caller.variables)
        usual = call.gateway.engines.names_to_check("auto")
        is_here = any(is_present and runs_images and name in usual for name, is_present, runs_images in found)
        if is_here or (await asyncio.to_thread(_settings, call, request)).region.host:
            raise
    return None


@contextlib.asynccontextmanager
async def _network_sandbox(
    call: Call, request: i.BuildImage, settings: Settings, store: ImageStore, first: Image
) -> AsyncIterator[Sandbox]:
    """Run a sandbox of the profile, with no files, whose loopback the build's steps share.

    That way the profile's rules, the connection log and the quotas apply to the steps.
    """
    box_context = store.box_context
    images = store.images
    profile = settings.profile
    capabilities = await to_thread_uncancellable(
        call.gateway.engines.capabilities, images.engine, box_context.region, box_context.env, box_context.folder
    )
    overrides: dict[str, object] = {**i.BUILD_OVERRIDES, "workspace": "none"}
    overrides |= {"engine": images.engine, "runtime": profile.runtime or images.default_runtime}
    # The profile's own image may be the one that is being built.
    overrides["image"] = (
        HOST_IMAGE
        if capabilities.mount
        else await to_thread_uncancellable(_image_with_python, call, request, settings, store, first)
    )
    if request.allow_net:
        overrides["allow_net"] = [*map(str, profile.allow_net), *request.allow_net]
    if request.region:
        overrides["region"] = request.region
    # No step has a placeholder, so the secrets' values are not fetched.
    caller = msgspec.structs.replace(request.caller, secrets={name: secrets.token_hex(16) for name in profile.secrets})
    title = f"The network for building {request.name}"[:200]
    create = CreateSandbox(
        caller=caller, title=title, profile=request.profile, lifetime=UNTIL_DISCONNECT, overrides=overrides
    )
    sandbox = call.gateway.sandboxes[(await create_ops.start(call, create)).id]
    try:
        yield sandbox
    finally:
        await call.gateway.destroy(sandbox)


def _image_with_python(call: Call, request: i.BuildImage, settings: Settings, store: ImageStore, first: Image) -> str:
    """Choose the network sandbox's image, for an engine that cannot run `host`. Blocks.

    The last resort is the image of the first step.
    """
    name = settings.profile.image
    if name == HOST_IMAGE:
        name = host_image.find_fallback_image(
            settings, None, request.caller, call.gateway.runtime_paths, call.gateway.engines
        ).name
    is_not_built_yet = name.startswith(i.FALLBACK_IMAGE_PREFIX) or is_same_name(name, request.name)
    return first.id.removeprefix("sha256:") if is_not_built_yet and not store.images.find(name) else name


def _check_command(command: str | list[str]) -> None:
    first, *_ = map(values.text, [command] if isinstance(command, str) else command)
    if not first.strip():
        raise ValueError("it is empty")


def _check_configuration(scanner: commit.SecretScanner, env: list[str], rest: object) -> None:
    texts = {f"the variable {entry.partition('=')[0]}": entry for entry in env} | {"the command": json.dumps(rest)}
    for place, text in texts.items():
        if what := scanner.first_finding([text.encode()]):
            hint = "Take it out, and give it to the container when that starts."
            raise SandboxError("holds_secret", f"No image was made, since {place} holds {what}.", hint)


HANDLERS = [
    pair(i.IMAGE_BUILD, build),
    pair(i.IMAGE_LIST, list_all),
    pair(i.IMAGE_DELETE, delete),
    pair(i.FALLBACK_IMAGE, find_fallback_image),
    pair(i.PROMOTE, promote),
]
