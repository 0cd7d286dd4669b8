"""Holding up a stream for as long as a test needs, on a real GPU."""

from contextlib import contextmanager
from functools import cache

import cupy
import cupyx

# It gives up after about a minute, so that a test that fails leaves no GPU spinning.
SPIN = """
extern "C" __global__ void spin(const volatile int* released) {
  const long long start = clock64();
  while (!*released && clock64() - start < 100000000000LL) __nanosleep(10000);
}
"""


@cache
def _kernel():
    return cupy.RawKernel(SPIN, "spin"), cupyx.empty_pinned(1, "int32")


@contextmanager
def slow_kernel():
    """Occupy the current stream until the block ends.

    CUDA may wait for the whole GPU when it loads a kernel, so make each call once beforehand.
    """
    spin, released = _kernel()
    released[0] = 0
    spin((1,), (1,), (released.ctypes.data,))
    try:
        yield
    finally:
        released[0] = 1
        cupy.cuda.get_current_stream().synchronize()  # before the flag is used again
