"""Building images, and making one of a sandbox. The methods that need no sandbox are static."""

import builtins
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
        """Build from a Containerfile, with the profile's network and limits. If it fails, the name stays as it was."""
        listener = OutputCallbacks(on_output)
        recipe = {"context": context, "file": file, "build_arg": dict(build_arg or {}), "target": target}
        how = {"profile": profile, "region": region, "timeout": timeout, "stream": listener.is_live}
        built = await call_once(i.IMAGE_BUILD, listener, name=name, allow_net=allow_net, **recipe, **how)
        built.output = built.output or listener.stdout
        return built

    @staticmethod
    async def image_list(*, profile: str = "default", region: str | None = None) -> builtins.list[i.Image]:
        """Those that were built, derived or promoted here."""
        return (await call_once(i.IMAGE_LIST, profile=profile, region=region)).images

    @staticmethod
    async def image_delete(name: str, *, profile: str = "default", region: str | None = None) -> i.Image:
        """Delete one that no sandbox, snapshot or container uses."""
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
        """Make an ordinary image of its image, packages and workspace, which starts the command."""
        ports = list(map(str, [port] if isinstance(port, int | str) else port))
        return await self._call(
            i.PROMOTE, name=name, command=command, cwd=cwd, env=dict(env or {}), port=ports, exclude=exclude
        )


class Images(Base):
    image_build = staticmethod(blocking_static(AsyncImages.image_build))
    image_list = staticmethod(blocking_static(AsyncImages.image_list))
    image_delete = staticmethod(blocking_static(AsyncImages.image_delete))
    promote = blocking(AsyncImages.promote)
