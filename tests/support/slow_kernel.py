"""Holding up a stream for as long as a test needs, on a real GPU or on the double."""

import importlib
import threading
from contextlib import contextmanager
from functools import cache

import cupy
import cupyx
from support.gpu import IS_REAL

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
def slow_kernel(then=lambda: None):
    """Occupy the current stream until the block ends. The work of `then` is next on the stream.

    CUDA may wait for the whole GPU when it loads a kernel, so make each call once beforehand. The
    double's array operations wait on the host, so it takes none on that stream within the block.
    """
    stream = cupy.cuda.get_current_stream()
    if IS_REAL:
        spin, released = _kernel()
        released[0] = 0
        spin((1,), (1,), (released.ctypes.data,))
        then()
    else:
        release = threading.Event()
        importlib.import_module("cupy.rig").later(lambda: (release.wait(60), then()))
    try:
        yield
    finally:
        released.fill(1) if IS_REAL else release.set()
        stream.synchronize()  # before the flag is used again
