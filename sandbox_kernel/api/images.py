"""Building images, and making one of a sandbox."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .commands import Command
from .messages import Addressed, Caller, HostPath, Program, Request, Text, Timeout
from .operation import PRIVATE, Operation

Kind = Literal["built", "derived", "promoted"]

FALLBACK_IMAGE_PREFIX = "localhost/sandboxed-python:"
"""How the names of images begin that `kernelspec add` has built from a Python environment. No registry has these."""
BUILD_OVERRIDES: dict[str, object] = {
    "mounts": [],
    "volumes": {},
    "snapshot": "",
    "keep": False,
    "caches": [],
    "gpus": 0,
}
"""What to override of a profile, for a sandbox that only serves a build."""
FAILED_STEP_HINT = "Correct that step."
"""The hint for a step that failed by itself. Whoever generated the steps gives another."""


class Image(Struct, kw_only=True):
    name: str
    id: str
    kind: Kind
    """By `image build`, by `install` with apt or apk, or by `promote`."""
    created: float
    size: int
    """With what it shares with others."""
    base: str
    """The image that it began as."""
    used_by: list[str] = []
    """Sandboxes, and snapshots as `snapshot NAME`."""


class Images(Struct):
    images: list[Image]


class ImageRequest(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    """A profile in sandbox.toml, which says where the images are."""
    region: Text | None = None
    """A place that sandbox.toml names, instead of the profile's."""


class BuildImage(ImageRequest, kw_only=True):
    name: Text
    """Such as notebook or team/notebook:2."""
    context: HostPath = "."
    """The folder that COPY and ADD read."""
    file: HostPath | None = None
    """By default, Containerfile or Dockerfile in that folder."""
    build_arg: dict[str, str] = {}
    """Values for ARG."""
    target: Text | None = None
    """The stage to stop after."""
    allow_net: list[Text] = []
    """What the steps may reach besides the profile's list."""
    timeout: Timeout = 3600.0
    """Seconds, or a time such as 20m."""
    stream: bool = False


class BuildResult(Struct, kw_only=True):
    image: Image
    output: str
    """What the steps printed, unless it was streamed."""
    notices: list[str]
    """About the connections that were refused meanwhile."""


class FindFallbackImage(Request, kw_only=True):
    caller: Caller
    profile: Text
    program: Program | None


class FallbackImage(Struct, kw_only=True):
    """The image that takes the place of `host` for one Python."""

    name: str
    python: str
    is_needed: bool
    """Whether the profile's image is `host`, and no engine here can run that."""


class DeleteImage(ImageRequest, kw_only=True):
    name: Text


class Promote(Addressed, kw_only=True):
    name: Text
    """The image's, such as app or team/app:2."""
    command: Command
    """What it starts. Text goes to a shell. A list of words is run as it is."""
    cwd: Text | None = None
    """A folder in the sandbox. The workspace by default."""
    env: dict[str, str] = {}
    """Variables, besides the sandbox's own."""
    port: Annotated[list[Text], Meta(max_length=100)] = []
    """One that it listens on, such as 8000 or 53/udp."""
    exclude: Annotated[list[Text], Meta(max_length=1000)] = []
    """A pattern as in .dockerignore: from the top of the workspace, or beginning with /sandbox."""


IMAGE_BUILD = Operation(
    "image-build", BuildImage, BuildResult, "Build an image from a Containerfile.", positional=("name", "context")
)
IMAGE_LIST = Operation("image-list", ImageRequest, Images, "List the images that were made here.", reads=True)
IMAGE_DELETE = Operation(
    "image-delete", DeleteImage, Image, "Delete an image that was made here.", positional=("name",)
)
STAND_IN = Operation(
    "stand-in", FindFallbackImage, FallbackImage, "Name the image that stands in for `host`.", faces=PRIVATE
)
PROMOTE = Operation(
    "promote",
    Promote,
    Image,
    "Make an ordinary image of a sandbox, its workspace and a command.",
    positional=("name",),
    text="command",
)
