"""Pickling NumPy's arrays and pandas' frames, so that they still share the memory that they shared."""

from __future__ import annotations

import array as arrays
import importlib
import math
import mmap
import operator
import os
import pickle
from typing import Any

from ..kernel import baseline
from . import blocks, importable


def reduce_array(value: Any, writer: blocks.Writer) -> Any:
    """Reduce an array to a view of its owner, a mapped file, or a number in `writer`. Refuse shared memory."""
    numpy = importlib.import_module("numpy")
    root, owner = _root_and_owner(value, numpy)
    if isinstance(owner, mmap.mmap) and getattr(root, "filename", None):
        if value is root:
            return _reduce_mapped_file(value)
        owner = root
    elif isinstance(owner, mmap.mmap) and root.flags.writeable:
        raise pickle.PicklingError("it is, or holds, mapped memory, and a copy would no longer write to that")
    elif type(owner) not in (bytes, bytearray, arrays.array):
        owner = None
    if type(value) is not numpy.ndarray:
        return _reduce_subclass(value, numpy)
    if not value.nbytes:
        return NotImplemented
    if value.dtype.hasobject:
        return _reduce_objects(value, root)
    if owner is None:
        return writer.add(value)
    return _reduce_view(value, owner, root if owner is root else numpy.frombuffer(owner, "u1"))


def _root_and_owner(value: Any, numpy: Any) -> tuple[Any, Any]:
    """Return the last array in a chain of views, and the object that lends it its memory, if any."""
    root = value
    while True:
        base = root.base
        if isinstance(base, memoryview):
            base = base.obj
        elif type(base).__name__ == "DummyArray":  # from `as_strided`
            base = base.base
        if not isinstance(base, numpy.ndarray):
            return root, base
        root = base


def _reduce_view(value: Any, owner: Any, whole: Any) -> Any:
    offset = blocks.address(value) - blocks.address(whole)
    return load_view, (owner, value.shape, value.dtype, offset, value.strides, value.flags.writeable)


def load_view(owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writeable: bool) -> Any:
    numpy = importlib.import_module("numpy")
    if dtype.kind == "T":
        view = _slice(owner, shape, offset, strides)
    else:
        view = numpy.ndarray(shape, dtype, owner, offset, strides)
    if not is_writeable:
        view.flags.writeable = False
    return view


def _slice(owner: Any, shape: Any, offset: int, strides: Any) -> Any:
    """Make a view by slicing, the only way that arrays of StringDType allow. Raise if it has another layout."""
    elements = owner.ravel("K")[offset // owner.itemsize :: min(strides, key=abs, default=0) // owner.itemsize or 1]
    for order in "CF":
        view = elements[: math.prod(shape)].reshape(shape, order=order)
        if all(found == stride or length == 1 for found, stride, length in zip(view.strides, strides, shape)):
            return view
    raise pickle.PicklingError("it is, or holds, a view with gaps of an array of StringDType")


def reduce_record(record: Any) -> Any:
    """Reduce one element of a structured array as a view of that array."""
    numpy = importlib.import_module("numpy")
    if record.dtype.hasobject or not isinstance(record.base, numpy.ndarray):
        return NotImplemented
    root, _ = _root_and_owner(record.base, numpy)
    if not root.flags.forc:
        return NotImplemented
    offset = blocks.address(numpy.frombuffer(record, "u1")) - blocks.address(root)
    return operator.getitem, (load_view(root, (), record.dtype, offset, (), record.flags.writeable), ())


def _reduce_objects(value: Any, root: Any) -> Any:
    """Reduce an array of objects so that it is made empty and filled later. Its elements can lead back to it."""
    if value is root or type(root) is not type(value):
        state = value.__reduce__()[2], value.flags.writeable
        return load_empty, (value.shape, value.dtype, blocks.order_of(value)), state, None, None, load_objects
    if not root.flags.forc:
        raise pickle.PicklingError("it is, or holds, a view of an array of objects in neither C nor Fortran order")
    reduced = _reduce_view(value, root, root)
    load_view(*reduced[1])  # it raises now for a view that it could not load
    return reduced


def load_empty(shape: Any, dtype: Any, order: str) -> Any:
    return importlib.import_module("numpy").empty(shape, dtype, order)


def load_objects(array: Any, state: Any) -> None:
    filled = load_empty(0, "u1", "C")
    filled.__setstate__(state[0])
    array.flags.writeable = True
    array[...] = filled
    array.flags.writeable = state[1]


def _reduce_subclass(value: Any, numpy: Any) -> Any:
    """Reduce a masked array, a matrix or the like to a plain array and its attributes."""
    kind = type(value)
    has_own_rule = any(
        hook in vars(base) and not base.__module__.startswith("numpy")
        for base in kind.__mro__[:-1]
        for hook in ("__reduce__", "__reduce_ex__", "__slots__")
    )
    if has_own_rule or kind.__name__ == "MaskedConstant":
        return NotImplemented
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, numpy.memmap):
        attributes.pop("_mmap", None)
    return load_subclass, (kind, numpy.ndarray.view(value, numpy.ndarray)), attributes, None, None, load_attributes


def load_subclass(kind: type, plain: Any) -> Any:
    numpy = importlib.import_module("numpy")
    array = numpy.ndarray.view(plain, kind)
    if isinstance(array, numpy.memmap):
        array._mmap = getattr(_root_and_owner(plain, numpy)[0], "_mmap", None)
    return array


def load_attributes(array: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(array).update(attributes)


def _reduce_mapped_file(value: Any) -> Any:
    path = os.fspath(value.filename)
    if value.mode == "c":
        raise pickle.PicklingError("it is, or holds, a copy-on-write mapped file, whose changes are only in memory")
    if not os.path.isfile(path) or importable.is_temporary(path):
        raise pickle.PicklingError("it is, or holds, a mapped file that is temporary or has been deleted")
    mode = "r" if value.mode == "r" else "r+"
    layout = value.dtype, mode, value.offset, value.shape, blocks.order_of(value)
    return load_mapped_file, (baseline.portable(path), value.offset + value.nbytes, layout, value.flags.writeable)


def load_mapped_file(path: str, size: int, layout: Any, is_writeable: bool) -> Any:
    path = baseline.absolute(path)
    if os.path.getsize(path) < size:  # NumPy would pad it with zeros
        raise EOFError(f"the mapped file {path} is shorter than it was")
    array = importlib.import_module("numpy").memmap(path, *layout)
    array.flags.writeable = is_writeable
    return array


class Sharers:
    """A stand-in for one of pandas' lists of the frames and indexes that share some memory.

    pandas copies before it writes to memory that is on such a list. Its own pickles leave the lists out, so a write to
    one restored frame would show in the others.
    """

    references: Any = None


class Frames:
    """Reduces the frames and indexes of one save, with one `Sharers` for each of pandas' lists."""

    def __init__(self) -> None:
        self._sharers: dict[int, tuple[object, Sharers]] = {}

    def reduce_frame(self, value: Any) -> Any:
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if len(reduced) < 3:
            return reduced
        make, arguments, state, *_ = reduced
        sharers = [self._sharers_of(getattr(block, "refs", None)) for block in getattr(value._mgr, "blocks", ())]
        return make, arguments, (state, sharers), None, None, load_frame_state

    def reduce_index(self, value: Any) -> Any:
        sharers = self._sharers_of(vars(value).get("_references"))
        make, arguments, *rest = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return (load_index, (make, arguments, sharers), *rest)

    def _sharers_of(self, references: object) -> Sharers | None:
        return None if references is None else self._sharers.setdefault(id(references), (references, Sharers()))[1]


def load_frame_state(frame: Any, state: Any) -> None:
    frame.__setstate__(state[0])
    for block, sharers in zip(frame._mgr.blocks, state[1]):
        if sharers and sharers.references is None:
            sharers.references = block.refs
        elif sharers:
            block.refs = sharers.references
            block.refs.add_reference(block)


def load_index(make: Any, arguments: Any, sharers: Sharers | None) -> Any:
    index = make(*arguments)
    if sharers and vars(index).get("_references") is not None:
        if sharers.references is None:
            sharers.references = index._references
        else:
            index._references = sharers.references
            index._references.add_index_reference(index)
    return index
