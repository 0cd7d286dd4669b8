"""As in CuPy, `nccl` is here only once it has been imported."""

from cupy._devices import Device
from cupy._memory import MemoryPointer, UnownedMemory, alloc, using_allocator
from cupy._rawkernel import nvrtc
from cupy._streams import Event, ExternalStream, Stream, get_current_stream, get_elapsed_time
from cupy.cuda import memory, runtime

__all__ = [
    "Device",
    "Event",
    "ExternalStream",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "alloc",
    "get_current_stream",
    "get_device_id",
    "get_elapsed_time",
    "memory",
    "nvrtc",
    "runtime",
    "using_allocator",
]


def get_device_id():
    return runtime.getDevice()
