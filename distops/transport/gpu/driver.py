"""Asking CUDA's driver about events.

CuPy's own query holds the GIL, so a driver that blocks would stop every thread, and with them the
timeout and Ctrl-C. ctypes lets go of it. CuPy also has no way to relax a thread's capture mode.
"""

import ctypes
from typing import Any

from distops import cuda

_LIBRARY = "libcuda.so.1"
_NOT_READY = 600  # CUDA_ERROR_NOT_READY
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def relax_capture_mode() -> None:
    """Keep this thread's queries from spoiling a graph that another thread is capturing."""
    mode = ctypes.pointer(ctypes.c_int(_RELAXED))
    _check(ctypes.cdll[_LIBRARY].cuThreadExchangeStreamCaptureMode(mode))


def has_passed(event: Any) -> bool:
    """Raise after a fault on the device, when the event never will."""
    status: int = ctypes.cdll[_LIBRARY].cuEventQuery(ctypes.c_void_p(event.ptr))
    if status != _NOT_READY:
        _check(status)
    return status == 0


def _check(status: int) -> None:
    if status:  # the runtime numbers its errors as the driver does
        raise cuda.load().cuda.runtime.CUDARuntimeError(status)
