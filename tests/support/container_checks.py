"""Checks that `nested.visit` runs inside a container. Each function returns what it observed."""

import asyncio
import ctypes
import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandbox_kernel import SandboxError

from .pool import WAS_WARM, until_warm
from .waiting import eventually
from .world import World

CHECKOUT = Path(__file__).parents[2]
CONFINED = {
    "files": [None, "FileNotFoundError"],
    "processes": False,
    "namespaces": -1,
    "proxy": ["hello", "failed"],
    "direct": "ConnectionRefusedError",
    "reached": ["allowed.test"],
    "enforced": [],
}
"""What `notebook_in_a_new_folder` must see, whether or not the kernel starts warm."""


def refusal():
    with World() as world:
        try:
            world.kernel()
        except SandboxError as error:
            doctor = world.json("doctor", status=1)
            return {**error.to_json(), "doctor": doctor["checks"][1]["hint"], "left": list(map(str, world.leftovers()))}
    return {"reason": "it started"}


def notebook_in_a_new_folder():
    """Run a notebook in a new folder, with a warm box waiting and one of two hosts allowed."""
    from sandbox_kernel import Sandbox

    from .internet import Internet

    with World() as world, Internet(world) as internet:
        site = internet.api("allowed.test:80", "other.test:80")
        internet.configure(allow_net=["allowed.test"])
        (world.home / "secret").write_text("private")
        (world.workspace / "data").write_text("shared")
        (envrc := world.workspace / ".envrc").write_text("first")
        Sandbox.create().destroy()
        until_warm()
        kernel = internet.kernel()
        direct = f"socket.create_connection(('127.0.0.1', {site.port}))"
        seen = {
            "warm": kernel.value(WAS_WARM),
            "files": [kernel.error(f"open({name!r})") for name in ("data", str(world.home / "secret"))],
            "processes": kernel.value("'visits' in os.popen('cat /proc/*/cmdline').read()"),
            "namespaces": kernel.value("__import__('ctypes').CDLL(None).unshare(0x10000000)"),
            "proxy": [kernel.value(f"fetch('http://{name}.test/')[:6]") for name in ("allowed", "other")],
            "name server": kernel.value("fetch('http://allowed.test/', direct=True)") == "hello",
            "direct": kernel.error(direct),
            "reached": sorted(set(site.header("host"))),
            "enforced": [
                name for name, limit in world.json("status", _only(world))["limits"].items() if limit["enforced"]
            ],
        }
        (world.root / "draft").write_text("second")
        (world.root / "draft").replace(envrc)
        if seen["warm"]:
            eventually(lambda: kernel.error("open('.envrc', 'a')") == "OSError")
        else:
            eventually(lambda: not kernel.manager.is_alive())
        return {**seen, "outlives a replaced file": kernel.manager.is_alive()}


def _only(world):
    (sandbox,) = world.sandboxes()
    return sandbox["id"]


def boxes_without(calls):
    """Report what happens to a box when a seccomp filter refuses each call, or that call with one first argument."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    import sandbox_kernel.engines  # noqa: F401  once, for all the children

    def in_a_child(call):
        with ProcessPoolExecutor(1, get_context("fork")) as child:
            return child.submit(_box_without, *call).result()

    return list(map(in_a_child, calls))


def _box_without(name, mask=0):
    from sandbox_kernel import engines
    from sandbox_kernel.engines.linux import seccomp

    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(seccomp._ALLOW)))
    action, number = ctypes.c_uint32(seccomp._ERRNO | errno.EPERM), library.seccomp_syscall_resolve_name(name.encode())
    assert library.seccomp_rule_add_array(context, action, number, 1, ctypes.byref(seccomp._masked(0, mask, mask))) == 0
    assert library.seccomp_load(context) == 0
    tops = [path for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.exists(path)]
    mounts = tuple(engines.Mount(os.path.realpath(path), path) for path in tops)
    spec = engines.BoxSpec(None, None, ("/bin/cat",), mounts, (), (), engines.Limits(1 << 30, 1, 64))

    async def start(site):
        try:
            box = await engines.default_engines().boot("bubblewrap", spec, site, (b"hello", b"hello"), print)
        except SandboxError as error:
            return error.hint
        try:
            return "attaches" if box.prepare_hot_mount() else "starts cold"
        finally:
            await box.stop()

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(start(engines.BoxContext("gateway", "box", Path(folder), {})))


def tour(earlier_notice):
    """Run the tour as in Binder's image, where the repository is the home folder and `postBuild` has run."""
    import nbformat

    with World() as world:
        shutil.copytree(CHECKOUT / "binder", world.home / "binder")
        path, prefix = world.home / "binder/tour.ipynb", world.root / "prefix"
        if earlier_notice:
            notebook = nbformat.read(path, 4)
            notebook.cells.insert(0, nbformat.v4.new_markdown_cell(earlier_notice, id="no-sandbox-here"))
            nbformat.write(notebook, path)
        os.environ.update(NB_PYTHON_PREFIX=str(prefix), REPO_DIR=str(world.home))
        subprocess.run(["binder/postBuild"], cwd=world.home, check=True)
        os.environ["JUPYTER_CONFIG_PATH"] += f":{prefix}/etc/jupyter"
        server = world.server(app="jupyterlab", root=world.home)
        content = server.request("GET", "api/contents/binder/tour.ipynb").json()["content"]
        nbformat.validate(nbformat.read(path, 4))
        session = server.open_session("binder/tour.ipynb", content["metadata"]["kernelspec"]["name"])
        seen = {
            "opens": server.request("GET", "", allow_redirects=False).headers["Location"].rstrip("?"),
            "cells": [cell["source"] for cell in content["cells"]],
            "kernels": list(server.request("GET", "api/kernelspecs").json()["kernelspecs"]),
            "terminals": server.request("GET", "api/terminals").ok,
        }
        if session.ok:
            from .jupyter import Socket

            (world.home / "README.md").touch()
            look = "import os; print(os.path.exists('tour.ipynb'), os.path.exists('../README.md'))"
            return {**seen, "printed": Socket(server, session.json()["kernel"]["id"]).run(look)}
        plain = server.open_session("binder/tour.ipynb", "python3")
        running = server.request("GET", "api/kernels").json()
        return {**seen, "error": session.json()["message"], "plain kernel": plain.ok, "running": running}
