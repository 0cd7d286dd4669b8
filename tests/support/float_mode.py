"""The float mode that a library built with fast-math, or for interval arithmetic, leaves behind."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np

# The word of glibc's fenv_t, and its bits for flushing denormals and for rounding upward.
WORD, BITS = {"x86_64": (7, 0xC040), "aarch64": (0, 0x1400000)}[platform.machine()]


def is_odd():
    tiny = np.array([3], "uint64").view("float64")
    return (tiny + tiny).view("uint64")[0] == 0 and np.ones(1)[0] + 2.0**-60 > 1


@contextmanager
def odd_float_mode():
    """Flush denormals and round upward in this thread, and in those that it starts."""
    libm, before, odd = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    odd[:] = before
    odd[WORD] |= BITS
    libm.fesetenv(odd)
    try:
        assert is_odd()
        yield
        assert is_odd(), "the mode is the program's, and must be put back"
    finally:
        libm.fesetenv(before)
