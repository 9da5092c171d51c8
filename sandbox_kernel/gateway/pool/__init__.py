"""What is started before it is wanted: boxes with a kernel in them, and a kernel for each notebook's restart."""

from .making import Maker
from .pool import Pool
from .room import Room
from .spare import Spare
from .standby import Standby

__all__ = ["Maker", "Pool", "Room", "Spare", "Standby"]
