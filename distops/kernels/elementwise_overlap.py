"""Lets an elementwise result overwrite its operands, copying one only if no order is safe."""

import numpy as np

from distops.arrays import Array

# WriteOrder in csrc/kernels/elementwise.h.
_DESCENDING, _ANY, _ASCENDING = -1, 0, 1

_OVERLAP_EFFORT = 10_000  # deciding exactly can take exponential time


def make_safe(operands: tuple[Array, ...], out: Array) -> tuple[list[Array], int]:
    """Return the operands, or copies, and the order in which `out` must then be written."""
    safe, order = [], _ANY
    for operand in operands:
        needed = _safe_order(operand, out)
        if needed is None or {needed, order} == {_ASCENDING, _DESCENDING}:
            safe.append(_compact_copy(operand))
        else:
            safe.append(operand)
            order = order or needed
    return safe, order


def _safe_order(operand: Array, out: Array) -> int | None:
    """Return an order of writing `out` that overwrites nothing of `operand` before it is read."""
    if not _may_share_elements(operand, out):
        return _ANY
    if operand.itemsize != out.itemsize or _layout(operand, out) != _layout(out, out):
        return None
    shift = operand.ctypes.data - out.ctypes.data
    if not shift:
        return _ANY
    if not _is_nested(out):
        return None
    return _ASCENDING if shift > 0 else _DESCENDING


def _may_share_elements(operand: Array, out: Array) -> bool:
    try:
        return np.shares_memory(operand, out, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _layout(array: Array, out: Array) -> list[tuple[int, int]]:
    """Return the stride and length of each dimension that is walked to fill `out`."""
    strides = np.broadcast_to(array, out.shape).strides
    return [(stride, n) for stride, n in zip(strides, out.shape, strict=True) if n > 1]


def _is_nested(out: Array) -> bool:
    """Return whether each step along a dimension clears all the dimensions of smaller stride."""
    span = out.itemsize
    for stride, length in sorted((abs(stride), n) for stride, n in _layout(out, out)):
        if stride < span:
            return False
        span += stride * (length - 1)
    return True


def _compact_copy(operand: Array) -> Array:
    """Return a copy that leaves broadcast dimensions to be broadcast again."""
    distinct = operand[(*(slice(None if stride else 1) for stride in operand.strides), ...)]
    return np.broadcast_to(distinct.copy(), operand.shape)
