"""Contiguous arrays as bytes, on the host or on a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from distops.arrays import Array


def as_bytes(array: Array) -> Array:
    if not array.nbytes:
        return np.empty(0, np.uint8)
    return array.reshape(-1).view(np.uint8)


def cut(data: Array, counts: Sequence[int]) -> list[Array]:
    return [data[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]
