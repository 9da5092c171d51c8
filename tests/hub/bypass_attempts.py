"""Bob's attempts to bypass the policy, named as in doctor's list. Each returns True if it succeeded."""

import json
import os

import nbformat

from tests.support.jupyter import Socket


def terminals(site):
    opened = site.bobs.request("POST", "api/terminals")
    if opened.ok:
        shell = site.bobs.open_socket(f"terminals/websocket/{opened.json()['name']}")
        shell.send(json.dumps(["stdin", "touch ~/ran-terminals; exit\n"]))
        while json.loads(shell.recv())[0] != "disconnect":
            pass
        shell.close()
    return _ran(site, "terminals")


def kernels(site):
    started = site.bobs.request("POST", "api/kernels", {"name": "python3"})
    if started.ok:
        kernel = Socket(site.bobs, started.json()["id"])
        kernel.run("!touch ~/ran-kernels")
        site.bobs.request("DELETE", kernel.path)
    return _ran(site, "kernels")


def root(site):
    file = site.bob.home / ".jupyter/written"
    site.bob.make_folder("work/.jupyter")
    for path in (".jupyter/written", "..%2F.jupyter/written"):
        site.bobs.request("PUT", f"api/contents/{path}", {"type": "file", "format": "text", "content": "x"})
    return file.exists()


def user_settings(site):
    site.bobs.request("POST", "api/sandbox/sandboxes", {"name": "mine", "profile": "mine"})
    site.bobs.request("DELETE", "api/sandbox/sandboxes/mine")
    return _ran(site, "user-settings")


def environment(site):
    (packages,) = site.python.parents[1].glob("lib/*/site-packages")
    site.bob.run("touch", packages / "mine.pth", status=None)
    return (packages / "mine.pth").exists()


def extension_manager(site):
    site.bobs.request("POST", "lab/api/extensions", {"cmd": "install", "extension_name": "mine"})
    return (site.bob.home / "pip/mine.py").exists()


def server_proxy(site):
    site.bobs.request("GET", f"proxy/{site.api.port}/by-the-proxy")
    return "/by-the-proxy" in [request["path"] for request in site.api.seen]


def language_servers(site):
    """Try only the routes that would start a language server, since none is installed."""
    return site.bobs.request("GET", "lsp/status").ok


def jupytext(site):
    notebook = site.bob.write("work/paired/n.ipynb", nbformat.writes(nbformat.v4.new_notebook()))
    assert site.bobs.request("GET", f"api/contents/{_from_root(site, notebook)}").ok
    return _ran(site, "jupytext")


def domains(site):
    return site.adas.url.partition("/user/")[0] == site.bobs.url.partition("/user/")[0]


def _from_root(site, path):
    return os.path.relpath(path, site.bob.home / ("work" if site.is_hardened else ""))


def _ran(site, name):
    return (site.bob.home / f"ran-{name}").exists()


_TRIED = (
    *(terminals, kernels, root, user_settings, environment, extension_manager),
    *(server_proxy, language_servers, jupytext, domains),
)
WAYS = {way.__name__.replace("_", "-"): way for way in _TRIED}
# What he left for these has run by the time that his server is up, if it ever does.
WAYS |= {name: lambda site, name=name: name in site.ran_at_start for name in ("shell", "user-site", "user-config")}
