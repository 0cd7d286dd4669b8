"""Views of raw memory, and addresses."""

import operator
from typing import Any, NoReturn, SupportsIndex, overload

import numpy as np

from distops import _core
from distops.MPI.constants import BOTTOM, BUFFER_AUTOMATIC, IN_PLACE
from distops.MPI.errors import ERR_ARG, ERR_BASE, ERR_NO_MEM, Exception, at_least
from distops.MPI.handles import as_int, expect
from distops.MPI.info import INFO_NULL, Info

__all__ = ["Aint_add", "Aint_diff", "Alloc_mem", "Free_mem", "Get_address", "buffer", "memory"]


class buffer(_core.Memory):
    """The bytes of a contiguous buffer, of a DLPack object, or at an address."""

    format, itemsize = "B", 1
    _export: object = None  # while this lives, `obj` cannot move its memory

    def __init__(self, *source: Any) -> None:
        super().__init__(0, 0, False, None)
        if source:
            (self.obj,) = source
            if self.obj is None:
                raise TypeError("buffer: None has no memory. Call buffer() for an empty one.")
            self.address, self.nbytes, self.readonly, self._export = _core.memory_of(
                self.obj, False
            )

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> "buffer":
        return buffer((np.zeros if clear else np.empty)(_length(nbytes, "allocate"), np.uint8))

    @staticmethod
    def frombuffer(obj: Any, readonly: bool = False) -> "buffer":
        view = buffer(obj)
        if view.readonly and not readonly:
            raise BufferError(
                f"buffer.frombuffer: this {type(obj).__name__} is not writable. Pass readonly=True."
            )
        view.readonly = bool(readonly)
        return view

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> "buffer":
        view = buffer()
        view.address, view.nbytes = operator.index(address), _length(nbytes, "fromaddress")
        if view.nbytes and not view.address:
            raise ValueError(f"buffer.fromaddress: address is 0, where no {nbytes} bytes can lie.")
        view.readonly = bool(readonly)
        return view

    def cast(self, format: Any, shape: Any = ...) -> memoryview:
        return self._view().cast(format) if shape is ... else self._view().cast(format, shape)

    def tobytes(self, order: str | None = None) -> bytes:
        return self._view().tobytes()  # one dimension has the same bytes in every order

    def toreadonly(self) -> "buffer":
        view = self[:]
        view.readonly = True
        return view

    def release(self) -> None:
        self.address, self.nbytes, self.readonly, self._export, self.obj = 0, 0, False, None, None

    def __len__(self) -> int:
        return self.nbytes

    @overload
    def __getitem__(self, item: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, item: slice) -> "buffer": ...
    def __getitem__(self, item: SupportsIndex | slice) -> "int | buffer":
        if not isinstance(item, slice):
            return self._view()[operator.index(item)]
        span = range(self.nbytes)[item]
        if span.step != 1:
            raise IndexError(f"A buffer has no slices of step {span.step}. Slice its memoryview.")
        view = buffer.fromaddress(self.address + span.start, len(span), self.readonly)
        view.obj, view._export = self.obj, self._export
        return view

    def __setitem__(self, item: SupportsIndex | slice, value: Any) -> None:
        if self.readonly:
            raise TypeError("The buffer is read-only. Write to a copy, such as bytearray(buffer).")
        if not isinstance(item, slice):
            self._view()[operator.index(item)] = value
        elif isinstance(value, int | np.integer):
            np.asarray(self[item]._view()).fill(value)
        else:
            target, source = self[item], buffer(value)
            if len(target) != len(source):
                raise ValueError(f"A slice of {len(target)} bytes cannot take {len(source)}.")
            target._view()[:] = source._view()

    def __delitem__(self, item: object) -> NoReturn:
        raise NotImplementedError("A buffer cannot change its length. Take a slice of it.")

    def _view(self) -> memoryview:
        return memoryview(self)  # type: ignore[arg-type, unused-ignore]


memory = buffer


def _length(nbytes: int, call: str) -> int:
    if (nbytes := as_int(nbytes)) < 0:
        raise ValueError(f"buffer.{call}: nbytes is {nbytes}. Pass 0 or more.")
    return nbytes


_allocated: dict[int, object] = {}  # by address, which may be all that the program keeps


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    """Return memory that lasts until `Free_mem`."""
    expect(Info, info, "Alloc_mem")
    try:
        mem = buffer.allocate(at_least(0, size, "Alloc_mem", "size", ERR_ARG))
    except MemoryError:
        raise Exception(ERR_NO_MEM, f"Alloc_mem: {size} bytes are not to be had.") from None
    _allocated[mem.address] = mem.obj
    return mem


def Free_mem(mem: Any) -> None:
    address = Get_address(mem)
    if address and _allocated.pop(address, None) is None:
        raise Exception(ERR_BASE, "Free_mem: this memory is not from Alloc_mem, or was freed.")
    if isinstance(mem, buffer):
        mem.release()


def Get_address(location: Any) -> int:
    if location is None or any(location is known for known in (BOTTOM, IN_PLACE, BUFFER_AUTOMATIC)):
        return int(location or 0)
    return buffer(location).address


def Aint_add(base: int, disp: int) -> int:
    return operator.index(base) + operator.index(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return operator.index(addr1) - operator.index(addr2)
