"""Device memory: host bytes, with a register that tells them from other host bytes."""

import ctypes
import threading
import weakref
from contextlib import contextmanager

import numpy

from cupy import _devices

POISON = 0xA5  # fills new memory, since zeros would hide a missing write
_ALIGNMENT = 256
_allocations = weakref.WeakValueDictionary()
_thread = threading.local()


class Memory:
    def __init__(self, size):
        self.size, self.device_id, self.ptr = size, _devices.current(), 0
        _devices.number_on_machine(self.device_id)
        if size:
            self._bytes = numpy.full(size + _ALIGNMENT, POISON, numpy.uint8)
            self.ptr = -(-self._bytes.ctypes.data // _ALIGNMENT) * _ALIGNMENT
            _allocations[id(self)] = self


class PooledMemory(Memory):
    pass


class UnownedMemory(Memory):
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        known = find(ptr, size)
        usual = known.device_id if known else _devices.current()
        self.device_id = usual if device_id < 0 else device_id
        if not known:
            _allocations[id(self)] = self


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @property
    def device(self):
        return _devices.Device(self.device_id)


def alloc(size):
    if allocator := getattr(_thread, "allocator", None):
        return allocator(size)
    return MemoryPointer(PooledMemory(size), 0)


@contextmanager
def using_allocator(allocator=None):
    outer, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = outer


def holds(memory, address, size):
    return memory.ptr <= address and address + size <= memory.ptr + memory.size


def find(address, size):
    """The live allocation that holds this range, if any."""
    alive = (reference() for reference in _allocations.valuerefs())
    return next((memory for memory in alive if memory and holds(memory, address, size)), None)


def bytes_of(memory):
    """A NumPy view of an allocation, which keeps it alive."""
    if not memory.size:
        return numpy.empty(0, numpy.uint8)
    window = (ctypes.c_char * memory.size).from_address(memory.ptr)
    window.memory = memory
    return numpy.frombuffer(window, numpy.uint8)
