"""What runs in a sandbox besides its notebook: commands, jobs and kernels for `run-code`."""

from .interpreters import Interpreters
from .launch import Launch
from .notebook import Notebook
from .outcome import Outcome, cell, first
from .runs import Entry, Runs

__all__ = ["Entry", "Interpreters", "Launch", "Notebook", "Outcome", "Runs", "cell", "first"]
