"""What runs in a sandbox: its notebook's kernel, commands, jobs, and the kernels for `run-code`."""

from .interpreters import Interpreters
from .launch import Launch
from .notebook import Notebook
from .outcome import Outcome, cell
from .runs import Entry, Runs

__all__ = ["Entry", "Interpreters", "Launch", "Notebook", "Outcome", "Runs", "cell"]
