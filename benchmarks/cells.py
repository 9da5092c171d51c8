"""Cells and a whole notebook, beside a kernel with no sandbox."""

import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.blocking.client import BlockingKernelClient
from nbclient import NotebookClient

from .contenders import PLAIN, connected, execute, managed, running, trivial_cell
from .measure import interleaved, report
from .rig import KERNEL, Rig

_LINES = 10_000
# Noise does not compress, so the file is as large as its pixels: 10 MB.
_MAKE_IMAGE = """
import io, random, PIL.Image, IPython.display
file = io.BytesIO()
PIL.Image.frombytes("RGB", (1826, 1826), random.Random(0).randbytes(1826 * 1826 * 3)).save(file, "png")
png = file.getvalue()
"""
_NOTEBOOK = [
    "import numpy as np, pandas as pd, matplotlib.pyplot as plt",
    "chance = np.random.default_rng(0)\n"
    "sales = pd.DataFrame({'shop': chance.integers(0, 20, 100_000), 'amount': chance.gamma(2, 30, 100_000)},\n"
    "                     index=pd.date_range('2020-01-01', periods=100_000, freq='15min'))\n"
    "sales.head()",
    "sales.to_csv('sales.csv')\npd.read_csv('sales.csv').describe()",
    "sales.groupby('shop').amount.agg(['count', 'mean', 'max'])",
    "sales.amount.resample('W').sum().plot();",
    "plt.hist(sales.amount, bins=50);",
]


def cells(rig: Rig, rounds: int) -> list[bool]:
    met = []
    for engine, user in rig.users(pool=1):
        with (
            user,
            running(KERNEL, user.workspace) as manager,
            connected(manager.client()) as ours,
            managed("python3", user.workspace) as plain,
        ):
            for client in (ours, plain):
                client.wait_for_ready(60)
                execute(client, _MAKE_IMAGE)
            user.wait_for_warm_kernel(str(manager.kernel_id))
            user.settle()
            for measure, cell, count, target in (
                ("trivial cell", trivial_cell, rounds * 25, 1.2),
                ("10,000 printed lines", _lines, rounds * 3, 1.2),
                ("a 10 MB image", _image, rounds, 1.5),
            ):
                times = interleaved({"ours": partial(cell, ours), "plain": partial(cell, plain)}, count)
                met.append(report(f"{measure}, {engine}", times["ours"], PLAIN, times["plain"], target))
    return met


def notebook(rig: Rig, rounds: int) -> list[bool]:
    met = []
    for engine, user in rig.users(pool=1):
        with user:
            run = partial(_notebook, user.workspace)
            run(KERNEL)
            times = interleaved({name: user.settled(partial(run, name)) for name in (KERNEL, "python3")}, rounds)
        met.append(report(f"notebook in nbclient, {engine}", times[KERNEL], PLAIN, times["python3"], 1.05))
    return met


def _lines(client: BlockingKernelClient) -> float:
    took, printed = _outputs(client, f"for number in range({_LINES}): print('This is line', number)", "stream")
    assert sum(content["text"].count("\n") for content in printed) == _LINES
    return took


def _image(client: BlockingKernelClient) -> float:
    took, (shown,) = _outputs(client, "display(IPython.display.Image(png))", "display_data")
    assert len(shown["data"]["image/png"]) > 10_000_000 * 4 / 3
    return took


def _outputs(client: BlockingKernelClient, code: str, kind: str) -> tuple[float, list[Any]]:
    messages: list[Any] = []
    started_at = time.perf_counter()
    client.execute_interactive(code, output_hook=messages.append, timeout=60)
    return time.perf_counter() - started_at, [message["content"] for message in messages if message["msg_type"] == kind]


def _notebook(folder: Path, kernel: str) -> float:
    """Time one run of the notebook, including the kernel's start and shutdown."""
    formats: Any = nbformat.v4
    book = formats.new_notebook(cells=[formats.new_code_cell(source) for source in _NOTEBOOK])
    started_at = time.perf_counter()
    NotebookClient(book, kernel_name=kernel).execute(cwd=str(folder), stderr=subprocess.DEVNULL)
    took = time.perf_counter() - started_at
    kinds = [kind for cell in book.cells for output in cell.outputs for kind in output.get("data", ())]
    assert (kinds.count("text/html"), kinds.count("image/png")) == (3, 2), kinds
    return took
