"""Starting a box at the shared gateway."""

from pathlib import Path

from ...policy.terms import REMOTE
from ..base import Box, BoxSpec, Engine, EngineUnavailable, Progress, Site


class Remote(Engine):
    name = REMOTE
    runs_images = True
    is_automatic = False
    variables = ()

    async def start(self, spec: BoxSpec, site: Site, progress: Progress) -> Box:
        raise EngineUnavailable("There is no shared gateway to ask.", "Choose another engine.")

    def sweep(self, gateway: str, folder: Path) -> None:
        """The shared gateway ends a box when its stream closes, and removes its volumes later."""
