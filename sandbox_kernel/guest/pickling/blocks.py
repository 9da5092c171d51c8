"""The memory of NumPy arrays, saved once however many arrays look at it, and without a copy in memory.

The pickle holds only a number for each array. Once it is written, the arrays whose addresses overlap are known, and
each such group becomes one block of bytes. The blocks follow the pickle. Then comes a table of blocks and arrays, and
last that table's position, in 8 bytes.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

_CHUNK = 1 << 20
_ALIGNMENT = 16
_MAX_COMPARED = 16

_readers: list[_Reader] = []


class _Span(NamedTuple):
    """The addresses from an array's lowest byte to just past its highest."""

    start: int
    stop: int
    number: int
    array: Any


def address(array: Any) -> int:
    """Return the address of an array's first element."""
    return int(array.__array_interface__["data"][0])


class Writer:
    """Collects arrays while they are pickled, and then writes their memory."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []

    def add(self, array: Any) -> tuple[Any, ...]:
        """Note an array that has elements and holds no Python objects. Return what to pickle in its place."""
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
        first = address(array)
        start = first + sum(reach for reach in reaches if reach < 0)
        stop = first + sum(reach for reach in reaches if reach > 0) + array.itemsize
        self._spans.append(_Span(start, stop, len(self._spans), array))
        return load_array, (len(self._spans) - 1, array.dtype)

    def write(self, file: IO[bytes], dump: Callable[[object], None]) -> None:
        """Write the blocks, and have `dump` pickle the table into the same file."""
        blocks: list[tuple[Any, ...]] = []
        arrays = {}
        for group in self._groups():
            position = file.tell()
            owner = next((span for span in group if span.array.flags.owndata and span.array.flags.forc), None)
            if len(group) == 1 and group[0].array.nbytes <= _extent(group):
                owner = group[0]
                _write_elements(file, owner)
            else:
                # Without an owner, the padding keeps the arrays as aligned as they were.
                padding = 0 if owner else group[0].start % _ALIGNMENT
                file.write(bytes(padding))
                file.write(_memory(group[0].start, _extent(group)))
            for span in group:
                array = span.array
                if span is owner:
                    view = None
                else:
                    view = array.shape, address(array) - group[0].start + padding, array.strides
                arrays[span.number] = len(blocks), view, array.flags.writeable
            if owner:
                blocks.append((position, owner.array.shape, owner.array.dtype, order_of(owner.array)))
            else:
                blocks.append((position, file.tell() - position, "u1", "C"))
        position = file.tell()
        dump((blocks, arrays))
        file.write(position.to_bytes(8, "big"))

    def _groups(self) -> Iterator[list[_Span]]:
        """Yield the groups of arrays that must share one block."""
        group: list[_Span] = []
        stop = 0
        for span in sorted(self._spans, key=lambda span: span.start):
            if span.start >= stop:
                yield from _split_if_smaller(group)
                group = []
            group.append(span)
            stop = max(stop, span.stop)
        yield from _split_if_smaller(group)


def order_of(array: Any) -> str:
    return "F" if array.flags.fnc else "C"


def _extent(group: list[_Span]) -> int:
    return max(span.stop for span in group) - group[0].start


def _split_if_smaller(group: list[_Span]) -> list[list[_Span]]:
    """Split a group whose arrays share no memory, if that saves space.

    Two columns of a deleted table have overlapping address ranges, but need not bring the whole table along.
    """
    if len(group) > 1:
        if len(group) > _MAX_COMPARED or sum(span.array.nbytes for span in group) >= _extent(group):
            return [group]
        pairs = itertools.combinations((span.array for span in group), 2)
        if any(_numpy().may_share_memory(*pair, max_work=10_000) for pair in pairs):
            return [group]
    return [[span] for span in group]


def _write_elements(file: IO[bytes], span: _Span) -> None:
    array = span.array
    if array.flags.forc:
        file.write(_memory(span.start, array.nbytes))
    else:
        size = max(1, _CHUNK // array.itemsize)
        for chunk in _numpy().nditer(array, ["external_loop", "buffered"], order="C", buffersize=size):
            file.write(chunk.tobytes())


def _memory(start: int, size: int) -> Any:
    """Return an array of bytes over the memory at this address, without copying it."""
    interface = {"version": 3, "data": (start, False), "shape": (size,), "typestr": "|u1"}
    return _numpy().asarray(types.SimpleNamespace(__array_interface__=interface))


class _Reader:
    """Loads each block on first use, and makes the arrays that look at it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._loaded: dict[int, Any] = {}
        self._table: Any = None
        self.read_only: list[Any] = []

    def array(self, number: int, dtype: Any) -> Any:
        if self._table is None:
            self._file.seek(-8, 2)
            self._file.seek(int.from_bytes(self._file.read(8), "big"))
            self._table = pickle.load(self._file)
        blocks, arrays = self._table
        block, view, is_writeable = arrays[number]
        if block not in self._loaded:
            self._loaded[block] = self._read(*blocks[block])
        array = self._loaded[block]
        if view:
            shape, offset, strides = view
            array = _numpy().ndarray(shape, dtype, array, offset, strides)
        if not is_writeable:
            self.read_only.append(array)
        return array

    def _read(self, position: int, shape: Any, dtype: Any, order: str) -> Any:
        array = _numpy().empty(shape, dtype, order)
        self._file.seek(position)
        if self._file.readinto(_memory(address(array), array.nbytes)) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError("the saved array is cut short")
        return array


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Let `load_array` read from this file while the context lasts."""
    with open(path, "rb") as file:
        _readers.append(_Reader(file))
        try:
            yield
        finally:
            # This comes last, since a read-only array can have a writable view.
            for array in _readers.pop().read_only:
                array.flags.writeable = False


def load_array(number: int, dtype: Any) -> Any:
    return _readers[-1].array(number, dtype)


def _numpy() -> Any:
    return importlib.import_module("numpy")
