"""A folder that ignores letter case and Unicode normalisation, as a Mac's disk does. Linux may have no such disk."""

import os
import unicodedata

_CALLS = {"open": ("dir_fd",), "lstat": ("dir_fd",), "mkdir": ("dir_fd",), "replace": ("src_dir_fd", "dst_dir_fd")}


def ignore_case(top, monkeypatch):
    """Make the folder ignore case in this process, for the calls with which the product writes the host's files."""

    def folded(name):
        return unicodedata.normalize("NFD", name).casefold()

    def found(path, folder):
        whole = os.path.join("" if folder is None else os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))
        if not whole.startswith(f"{top}/"):
            return path
        done = str(top)
        for name in whole.removeprefix(f"{top}/").split("/"):
            listed = os.listdir(done) if os.path.isdir(done) else ()
            done += "/" + next((entry for entry in listed if folded(entry) == folded(name)), name)
        return done

    def wrapped(real, keys):
        def call(*arguments, **options):
            paths = [found(path, options.get(key)) for path, key in zip(arguments, keys, strict=False)]
            return real(*paths, *arguments[len(paths) :], **options)

        return call

    for name, keys in _CALLS.items():
        monkeypatch.setattr(os, name, wrapped(getattr(os, name), keys))
