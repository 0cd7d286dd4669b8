"""The two functions of CUDA's driver that are reached through ctypes, and graph capture."""

import ctypes
import threading
from types import SimpleNamespace

from cupy import _streams

_RELAXED = 2
_CAPTURE_UNSUPPORTED = 900
_thread = threading.local()
captures = []  # of rig.capturing
hooks = []  # of rig.before_query


def query(handle):
    """Unless its thread is relaxed, a query spoils any thread's capture in the global mode."""
    for hook in list(hooks):
        hook()
    if captures and getattr(_thread, "mode", 0) != _RELAXED:
        for capture in captures:
            capture.is_spoilt = True
        return _CAPTURE_UNSUPPORTED
    return _streams.events[handle]._status()


def _exchange_mode(mode):
    _thread.mode, mode[0] = mode[0], getattr(_thread, "mode", 0)
    return 0


# ctypes keeps the libraries that it has loaded as attributes, and looks there first.
setattr(
    ctypes.cdll,
    "libcuda.so.1",
    SimpleNamespace(
        cuEventQuery=lambda event: query(event.value),
        cuThreadExchangeStreamCaptureMode=_exchange_mode,
    ),
)
