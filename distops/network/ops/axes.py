"""A layer's `axes`: TensorRT's bitmask, or a tuple."""

from typing import Any

import numpy as np

from distops.arguments import as_int
from distops.kernels.reduce import as_axes
from distops.network.spec import as_ints

Axes = int | tuple[int, ...]  # an integer is a bitmask


def as_mask_or_tuple(value: Any, argument: str) -> Axes:
    if np.iterable(value):
        return as_ints(value, argument)
    mask = as_int(value, argument)
    if mask < 0:
        raise ValueError(
            f"{argument} is {mask}, but an integer is a bitmask. Pass ({mask},) for that axis."
        )
    return mask


def as_axis_tuple(axes: Axes, ndim: int) -> tuple[int, ...]:
    if isinstance(axes, tuple):
        return as_axes(axes, ndim, "axes")
    if axes >> ndim:
        raise ValueError(
            f"axes is the bitmask {axes:#b}, which names axis "
            f"{axes.bit_length() - 1}, but the input has {ndim} dimensions. Pass "
            "1 << axis, or a tuple of axes."
        )
    return tuple(axis for axis in range(ndim) if axes >> axis & 1)


def show_axes(axes: Axes) -> str:
    return f"axes={bin(axes) if isinstance(axes, int) else axes}"


def default_axis(ndim: int) -> int:
    """Return TensorRT's for softmax and concatenation, which is that of the channels in NCHW."""
    return max(0, ndim - 3)
