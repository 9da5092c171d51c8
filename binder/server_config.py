"""Jupyter's configuration in the tour's image. `postBuild` installs it.

It opens the tour. Where no sandbox can start, no cell can run to say so. So the reason is written into the notebook,
as its first cell, and the server offers no other kernel for the tour to end up on.
"""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TOUR = "binder/tour.ipynb"
NOTICE_ID = "no-sandbox-here"
NOTICE = """\
# This host allows no sandbox, so the tour cannot run here

You can read it, but its kernel will not start, and nothing runs without a sandbox in its place.

**To run it,** clone this repository on a Linux machine and run `scripts/start`.

**If this host is yours,** `docs/admin/containers.md` has the options that its containers need.
`jupyter sandbox doctor` says:

{report}
"""
PATIENCE = 20
"""A Hub waits 30 seconds for the server to answer."""


def obstacles() -> str:
    """What `doctor` finds wrong, or nothing if a kernel will start."""
    command = [Path(sys.executable).with_name("jupyter-sandbox"), "doctor", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=PATIENCE)
    diagnosis = json.loads(done.stdout)
    failed = [] if diagnosis["ok"] else [check for check in diagnosis["checks"] if not check["ok"]]
    return "\n\n".join(f"{check['message']}\n{check.get('hint', '')}" for check in failed)


def set_notice(tour: Path, report: str) -> None:
    """Adds, replaces or removes it. An earlier run's sandbox may have left a link or a pipe in the notebook's place."""
    with open(os.open(tour, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), encoding="utf-8") as file:
        notebook = json.load(file)
    cells = [cell for cell in notebook["cells"] if cell.get("id") != NOTICE_ID]
    if report:
        source = NOTICE.format(report=textwrap.indent(report, "    "))
        cells.insert(0, {"cell_type": "markdown", "id": NOTICE_ID, "metadata": {}, "source": source})
    if cells != notebook["cells"]:
        with tempfile.NamedTemporaryFile("w", dir=tour.parent, delete=False) as draft:
            json.dump({**notebook, "cells": cells}, draft, indent=1)
        os.replace(draft.name, tour)


def refuse_other_kernels() -> None:
    folders = [str(Path(__file__).with_name("no-engine")), os.environ.get("JUPYTER_CONFIG_PATH")]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, folders))


c = get_config()  # noqa: F821
c.ServerApp.default_url = c.LabApp.default_url = c.JupyterNotebookApp.default_url = f"/lab/tree/{TOUR}"
try:
    if report := obstacles():
        print(f"No sandbox can start here.\n{report}", file=sys.stderr)
        refuse_other_kernels()
    set_notice(Path(os.environ["REPO_DIR"], TOUR), report)
except (OSError, ValueError, LookupError, subprocess.TimeoutExpired) as error:
    # A kernel that cannot start still says why.
    print(f"The tour could not be told whether a sandbox starts here: {error}", file=sys.stderr)
