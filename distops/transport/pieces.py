"""Contiguous arrays as bytes, on the host or on a GPU."""

from itertools import accumulate

import numpy as np

from distops.arrays import Array
from distops.transport.contract import Counts


def as_bytes(array: Array | None) -> Array:
    if array is None or not array.nbytes:
        return np.empty(0, np.uint8)
    return array.reshape(-1).view(np.uint8)


def cut(data: Array, counts: Counts) -> list[Array]:
    return [data[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]
