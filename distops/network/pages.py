"""Memory for weights. A matrix-vector product streams them faster from huge pages."""

import math
import mmap
from contextlib import suppress

import numpy as np

from distops.arrays import Array, Shape
from distops.dtypes import DType

HUGE_PAGE = 2 << 20


def empty_on_huge_pages(shape: Shape, dtype: DType) -> Array:
    """Return an array that starts on a huge page, if it fills one.

    NumPy asks for huge pages only from 4 MiB and does not align to them, which leaves most of a
    shard's matrices on small pages.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGE or dtype.hasobject:
        return np.empty(shape, dtype)
    room = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)  # untouched pages are free
    start = -np.frombuffer(room, np.uint8).ctypes.data % HUGE_PAGE
    # The last page is huge too where that wastes at most a fifth of the array's size.
    pages = min(math.ceil(nbytes / HUGE_PAGE), (nbytes + nbytes // 5) // HUGE_PAGE)
    with suppress(OSError):  # a kernel may be built without them
        room.madvise(mmap.MADV_HUGEPAGE, start, pages * HUGE_PAGE)
    return np.ndarray(shape, dtype, room, start)
