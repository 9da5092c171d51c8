"""SDK methods for images. Those that need no sandbox are static."""

from collections.abc import Mapping, Sequence

from ..api import images as i
from .base import AsyncBase, Base, HostPath, OnText, OutputCallbacks, Timeout, blocking, blocking_static, call_once


class AsyncImages(AsyncBase):
    @staticmethod
    async def image_build(
        name: str,
        context: HostPath = ".",
        *,
        file: HostPath | None = None,
        build_arg: Mapping[str, str] | None = None,
        target: str | None = None,
        allow_net: Sequence[str] = (),
        profile: str = "default",
        region: str | None = None,
        timeout: Timeout = 3600,
        on_output: OnText | None = None,
    ) -> i.BuildResult:
        """Build an image from a Containerfile, with a profile's network rules and limits.

        - `name`: such as `"notebook"` or `"team/notebook:2"`.
        - `context`: the folder that COPY and ADD read.
        - `file`: the default is Containerfile or Dockerfile in `context`.
        - `build_arg`: values for ARG.
        - `target`: the stage to stop after.
        - `allow_net`: what the build may reach, besides the profile's list.
        - `profile`, `region`: where to build, and with which settings.
        - `timeout`: seconds, a time such as `"20m"`, or `None`.
        - `on_output`: called with each piece of the build's output as it arrives.

        Returns the image and the output. Raises `bad_containerfile` or `build_failed`. An existing image with that name
        then stays as it was.
        """
        callbacks = OutputCallbacks(on_output)
        recipe = {"context": context, "file": file, "build_arg": dict(build_arg or {}), "target": target}
        options = {"profile": profile, "region": region, "timeout": timeout, "stream": callbacks.is_live}
        result = await call_once(i.IMAGE_BUILD, callbacks, name=name, allow_net=allow_net, **recipe, **options)
        result.output = result.output or callbacks.stdout
        return result

    @staticmethod
    async def image_list(*, profile: str = "default", region: str | None = None) -> list[i.Image]:
        """Return the images that `image_build`, `promote` or an install with apt or apk made.

        `profile` and `region` say which engine to ask.
        """
        return (await call_once(i.IMAGE_LIST, profile=profile, region=region)).images

    @staticmethod
    async def image_delete(name: str, *, profile: str = "default", region: str | None = None) -> i.Image:
        """Delete an image, and return it. `profile` and `region` say which engine has it.

        Raises `no_image`, or `in_use` if a sandbox, a snapshot or a container uses it.
        """
        return await call_once(i.IMAGE_DELETE, name=name, profile=profile, region=region)

    async def promote(
        self,
        name: str,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        port: int | str | Sequence[int | str] = (),
        exclude: Sequence[str] = (),
    ) -> i.Image:
        """Make an ordinary container image from this sandbox's image, packages and workspace, and return it.

        - `name`: the new image's name, such as `"app"` or `"team/app:2"`.
        - `command`: what the image starts: a string for a shell, or a list of words.
        - `cwd`: the folder to start in. The default is the workspace.
        - `env`: environment variables, besides the sandbox's own.
        - `port`: the ports that it listens on, such as `8000` or `"53/udp"`.
        - `exclude`: files to leave out, as patterns like those in .dockerignore.

        Raises `holds_secret` if the image would contain a secret.
        """
        ports = list(map(str, [port] if isinstance(port, int | str) else port))
        return await self._call(
            i.PROMOTE, name=name, command=command, cwd=cwd, env=dict(env or {}), port=ports, exclude=exclude
        )


class Images(Base):
    image_build = blocking_static(AsyncImages.image_build)
    image_list = blocking_static(AsyncImages.image_list)
    image_delete = blocking_static(AsyncImages.image_delete)
    promote = blocking(AsyncImages.promote)
