"""What runs in a sandbox besides its notebook: commands, jobs and kernels for `run-code`."""

from .interpreters import Interpreters
from .notebook import Launch, Notebook
from .outcome import Outcome
from .runs import Entry, Runs

__all__ = ["Entry", "Interpreters", "Launch", "Notebook", "Outcome", "Runs"]
