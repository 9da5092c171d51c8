"""Pickling file objects. An open file is refused. A closed one comes back closed, and its file is never touched."""

from __future__ import annotations

import codecs
import io
import os
import pickle
import sys
import tempfile
import types
from typing import Any

from . import classes

_WRAPPERS = (tempfile._TemporaryFileWrapper, codecs.StreamReaderWriter, codecs.StreamReader, codecs.StreamWriter)
_IN_MEMORY = (io.StringIO, io.BytesIO)
_DEFAULT_MODES: dict[type, str] = {
    io.TextIOWrapper: "rb+",
    io.BufferedRandom: "rb+",
    io.BufferedReader: "rb",
    io.BufferedWriter: "wb",
    io.FileIO: "rb",
}
_ON_DISK = tuple(_DEFAULT_MODES)
_COMPRESSION_MODULES = ("zlib", "_bz2", "_lzma", "compression.zstd")

TYPES = (io.IOBase, *_WRAPPERS)


def reduce_file(file: Any) -> Any:
    for name in ("stdout", "stderr", "stdin", "__stdout__", "__stderr__"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    if classes.is_from_notebook(classes.pickling_base(type(file))):  # it has its own way to be pickled
        return NotImplemented
    if getattr(file, "closed", False):
        return _reduce_closed(file)
    if isinstance(file, _ON_DISK + _WRAPPERS):  # cloudpickle would put the rest of a file's text in its place
        raise pickle.PicklingError("it is, or holds, an open file")
    return NotImplemented


def _reduce_closed(file: Any) -> Any:
    kind = type(file)
    if not isinstance(file, _WRAPPERS) and io.IOBase.__base__ not in kind.__mro__:  # only registered as a file
        return NotImplemented
    attributes = {
        name: None if _is_compressor(value, file) else value
        for name, value in vars(file).items()
        if not (isinstance(file, _WRAPPERS) and isinstance(value, types.FunctionType))  # methods that it has cached
    }
    state = attributes, None, None, classes.load_attributes
    base = next((base for base in _ON_DISK + _IN_MEMORY if isinstance(file, base)), None)
    if base is None:  # written in Python, as GzipFile is, so its attributes say that it is closed
        return (classes.load_allocated, (kind, object if isinstance(file, _WRAPPERS) else io.IOBase, ()), *state)
    if base in _IN_MEMORY:
        return (load_closed_buffer, (kind, base), *state)
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    mode = raw.mode if isinstance(raw, io.FileIO) else _DEFAULT_MODES[base]
    options = {"encoding": file.encoding, "errors": file.errors} if base is io.TextIOWrapper else {}
    return (load_closed_file, (kind, base, _name_of(file), mode, options), *state)


def _is_compressor(value: object, file: object) -> bool:
    """Return whether an attribute of a closed file is a compressor or its buffer, which it will not use again."""
    is_gzip_buffer = isinstance(value, io.BufferedWriter) and type(file).__module__ == "gzip"  # left open by 3.12
    return is_gzip_buffer or type(value).__module__ in _COMPRESSION_MODULES


def _name_of(file: Any) -> Any:
    try:
        return file.name
    except (AttributeError, ValueError):  # a compressed file has none, or has lost it on closing
        return None


def load_closed_buffer(kind: type, base: Any) -> Any:
    buffer = classes.load_constructed(kind, base, ())
    base.close(buffer)
    return buffer


def load_closed_file(kind: type, base: Any, name: Any, mode: str, options: dict[str, str]) -> Any:
    """Open the null device in the file's place, give it the file's name, and close it."""
    file = base.__new__(kind)
    raw = file if base is io.FileIO else io.FileIO.__new__(io.FileIO)
    io.FileIO.__init__(raw, os.devnull, mode, opener=lambda path, _: os.open(path, os.O_RDWR))
    raw.name = name
    if file is not raw:
        base.__init__(file, raw, **options)
    io.FileIO.close(raw)
    return file
