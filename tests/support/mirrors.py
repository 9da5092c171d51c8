"""Helpers for the presets' tests: a machine's settings in a temporary folder, and mirrors that need a password."""

import base64
import hashlib
import http.server
import io
import json
import os
import tarfile
from urllib.parse import urlsplit

from sandbox_kernel.egress import presets
from sandbox_kernel.policy.folders import within

from .web import Site


class Machine:
    """A machine in a folder, with `bin` as its PATH. Only its own files outside `workspace` are trusted."""

    def __init__(self, root):
        self.root = root.resolve()
        self.home = self.root / "home"
        self.guests_wrote = [self.root / "workspace"]

    def write(self, name, content, mode=0o644):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        return str(path)

    def trusted(self, path):
        real = os.path.realpath(path)
        return within(real, str(self.root)) and not any(within(real, str(top)) for top in self.guests_wrote)

    def where(self, **variables):
        variables = {"PATH": f"{self.root}/bin", **variables}
        return presets.PresetContext(str(self.home), f"{self.root}/env", variables, self.trusted)

    def read(self, name, **variables):
        """Read a preset, and check that no secret gets out. The tests put `canary` in every secret."""
        return without_secrets(presets.read(name, self.where(**variables)))


def without_secrets(preset):
    assert "canary" not in repr(preset)
    for credential in preset.credentials:
        assert credential.authorization.rpartition(" ")[2] not in repr(preset)
    return preset


def allowed(preset):
    return {str(rule) for rule in preset.rules}


def sent(preset, url):
    """Return the Authorization header that a preset has for an https URL."""
    parts = urlsplit(url)
    endpoint = f"{parts.hostname}:{parts.port or 443}"
    fitting = [it for it in preset.credentials if str(it.endpoint) == endpoint and parts.path.startswith(it.path)]
    return max(fitting, key=lambda it: len(it.path)).authorization if fitting else None


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def basic(pair):
    return f"Basic {encoded(pair)}"


def tarball(files, compression="gz"):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=f"w:{compression}") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755 if text.startswith("#!") else 0o644
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


def deb(name, after="true"):
    """Build a Debian package with one command of the same name. Root runs the script `after` once it is unpacked."""
    fields = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: Test <t@example.test>\nDescription: test\n"
    parts = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": tarball({"./control": fields, "./postinst": f"#!/bin/sh\n{after}\n"}),
        "data.tar.gz": tarball({f"./usr/bin/{name}": f"#!/bin/sh\necho {name} ran"}),
    }
    return b"!<arch>\n" + b"".join(
        f"{part:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
        for part, data in parts.items()
    )


class LockedMirror(Site):
    """A mirror that answers 401 unless the Authorization header is `authorization`. `seen` records every request."""

    def __init__(self, authority, host, authorization):
        super().__init__(authority.issue_cert(host))
        self.RequestHandlerClass = _Handler
        self.host = host
        self.authorization = authorization
        self.address = f"{host}:{self.port}" if host == "localhost" else host

    def publish_for_npm(self, name):
        manifest = {"name": name, "version": "1.0.0", "bin": {name: "index.js"}}
        source = f"#!/usr/bin/env node\nconsole.log('{name} ran')"
        data = tarball({"package/package.json": json.dumps(manifest), "package/index.js": source})
        path = f"/npm/{name}/-/{name}-1.0.0.tgz"
        dist = {"tarball": f"https://{self.address}{path}", "shasum": hashlib.sha1(data).hexdigest()}
        versions = {"1.0.0": {**manifest, "dist": dist}}
        self.pages[path] = data
        self.pages[f"/npm/{name}"] = json.dumps(
            {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        ).encode()

    def publish_for_conda(self, *packages):
        """Publish a channel at /conda. Each package is a name, a version, its files and its dependencies."""
        listed = {}
        for name, version, files, depends in packages:
            index = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends}
            data = tarball({**files, "info/index.json": json.dumps(index), "info/files": "\n".join(files)}, "bz2")
            self.pages[f"/conda/noarch/{name}-{version}-0.tar.bz2"] = data
            digest = hashlib.sha256(data).hexdigest()
            listed[f"{name}-{version}-0.tar.bz2"] = {**index, "size": len(data), "sha256": digest}
        self.pages["/conda/noarch/repodata.json"] = json.dumps({"packages": listed}).encode()

    def publish_for_apt(self, name, data):
        self.pages[f"/apt/{name}.deb"] = data
        self.pages["/apt/./Packages"] = self.pages["/apt/Packages"] = (
            self.pages.get("/apt/Packages", b"")
            + (
                f"Package: {name}\nVersion: 1\nArchitecture: all\nFilename: {name}.deb\n"
                f"Size: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n\n"
            ).encode()
        )


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        body = self.server.pages.get(self.path)
        status = 404 if body is None else 200
        if self.headers.get_all("Authorization") != [self.server.authorization]:
            status, body = 401, None
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
