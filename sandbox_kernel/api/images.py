"""The operations that build images, and that make an image from a sandbox."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .commands import Command
from .messages import Addressed, Caller, HostPath, Program, Request, Text, Timeout
from .operation import PRIVATE, Operation

Kind = Literal["built", "derived", "promoted"]

FALLBACK_IMAGE_PREFIX = "localhost/sandboxed-python:"
"""The start of the name of each image that `kernelspec add` builds from a Python environment. No registry has them."""
BUILD_OVERRIDES: dict[str, object] = {
    "mounts": [],
    "volumes": {},
    "snapshot": "",
    "keep": False,
    "caches": [],
    "gpus": 0,
}
"""The profile keys to override for a sandbox that only runs a build."""
FAILED_STEP_HINT = "Correct that step."
"""The hint for a build step that failed by itself. A client that generated the steps replaces it with its own."""


class Image(Struct, kw_only=True):
    """An image that was made on this gateway's engine."""

    name: str
    id: str
    kind: Kind
    """How the image was made: `built` by `image build`, `derived` by an apt or apk install, or `promoted` by
    `promote`."""
    created: float
    size: int
    """The size in bytes, including what is shared with other images."""
    base: str
    """The image that this one was made from."""
    used_by: list[str] = []
    """The sandboxes that use the image, and the snapshots, each as `snapshot NAME`."""


class Images(Struct):
    images: list[Image]


class ImageRequest(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    """The profile in sandbox.toml whose engine holds the images."""
    region: Text | None = None
    """The region in sandbox.toml to use instead of the profile's."""


class BuildImage(ImageRequest, kw_only=True):
    name: Text
    """The image's name, such as notebook or team/notebook:2."""
    context: HostPath = "."
    """The folder that COPY and ADD read."""
    file: HostPath | None = None
    """The Containerfile. The default is Containerfile or Dockerfile in the context folder."""
    build_arg: dict[str, str] = {}
    """The values for ARG instructions."""
    target: Text | None = None
    """The stage to stop after. The default is the last one."""
    allow_net: list[Text] = []
    """Network rules for the build's steps, in addition to the profile's list."""
    timeout: Timeout = 3600.0
    """The time limit, in seconds or as a time such as 20m."""
    stream: bool = False


class BuildResult(Struct, kw_only=True):
    image: Image
    output: str
    """What the steps printed, unless it was streamed."""
    notices: list[str]
    """Messages about the connections that were refused during the build."""


class FindFallbackImage(Request, kw_only=True):
    caller: Caller
    profile: Text
    program: Program | None


class FallbackImage(Struct, kw_only=True):
    """The image that replaces `host` for one Python, where no engine can run `host`."""

    name: str
    python: str
    is_needed: bool
    """True if the profile's image is `host`, and no engine here can run that."""


class DeleteImage(ImageRequest, kw_only=True):
    name: Text
    """The image's name."""


class Promote(Addressed, kw_only=True):
    name: Text
    """The image's name, such as app or team/app:2."""
    command: Command
    """The command that the image starts. Text goes to a shell, and a list of words is run directly."""
    cwd: Text | None = None
    """The folder in the sandbox that the command starts in. The default is the workspace."""
    env: dict[str, str] = {}
    """Environment variables to add to the sandbox's own."""
    port: Annotated[list[Text], Meta(max_length=100)] = []
    """The ports that the command listens on, such as 8000 or 53/udp."""
    exclude: Annotated[list[Text], Meta(max_length=1000)] = []
    """Patterns of files to leave out, as in .dockerignore. Each is relative to the top of the workspace, or begins
    with /sandbox."""


IMAGE_BUILD = Operation(
    "image-build", BuildImage, BuildResult, "Build an image from a Containerfile.", positional=("name", "context")
)
IMAGE_LIST = Operation(
    "image-list", ImageRequest, Images, "List the images that were built, derived or promoted.", reads=True
)
IMAGE_DELETE = Operation(
    "image-delete", DeleteImage, Image, "Delete an image that `image list` shows.", positional=("name",)
)
FALLBACK_IMAGE = Operation(
    "fallback-image", FindFallbackImage, FallbackImage, "Name the fallback image for `host`.", faces=PRIVATE
)
PROMOTE = Operation(
    "promote",
    Promote,
    Image,
    "Make an ordinary image of a sandbox, its workspace and a command.",
    positional=("name",),
    text="command",
)
