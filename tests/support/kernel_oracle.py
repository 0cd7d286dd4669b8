"""What the local reductions must give, in plain NumPy and Python ints. It uses nothing of distops.

Floats are combined in double precision and in NumPy's order, so the bits are the kernel's only
for values that every order combines exactly, such as those of `kernel_inputs.volumes`.
"""

import math

import numpy as np


def reduce(x, op="sum", axis=None, keepdims=False):
    """Return the reduction of a volume that is not empty, always as an array."""
    rows, shape = as_rows(x, axis, keepdims)
    rule = {"b": _bools, "i": _integers, "u": _integers, "c": _complexes}
    with np.errstate(all="ignore"):
        return rule.get(x.dtype.kind, _floats)(rows, op).astype(rows.dtype).reshape(shape)


def quantized(x, op, axis, scale):
    scale = np.float32(scale)
    with np.errstate(all="ignore"):
        steps = np.rint(reduce(x.astype(np.float32) * scale, op, axis) / scale)
    return np.asarray(np.where(np.isnan(steps), -128, np.clip(steps, -128, 127)), np.int8)


def extreme(x, dim, largest, keepdims=False):
    """Return the values and the indices."""
    rows, shape = as_rows(x, dim, keepdims)
    with np.errstate(invalid="ignore"):
        keys = rows if rows.dtype.kind in "biu" else rows.astype(np.float64)
    indices = keys.argmax(axis=1) if largest else keys.argmin(axis=1)
    values = rows[np.arange(len(rows)), indices]
    return values.reshape(shape), indices.astype(np.int32).reshape(shape)


def as_rows(x, axis, keepdims=False):
    """Return one row for each element of the result, in native byte order, and its shape."""
    reduced = reduced_axes(x.ndim, axis)
    kept = [d for d in range(x.ndim) if d not in reduced]
    shape = [1 if d in reduced else n for d, n in enumerate(x.shape) if keepdims or d in kept]
    native = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()
    rows = x.transpose(kept + reduced).astype(native, order="C")
    return rows.reshape(math.prod(shape), math.prod(x.shape[d] for d in reduced)), shape


def reduced_axes(ndim, axis):
    if axis is None:
        return list(range(ndim))
    return sorted(d % ndim for d in (axis if isinstance(axis, tuple) else (axis,)))


def _bools(rows, op):
    return rows.any(axis=1) if op in ("sum", "max") else rows.all(axis=1)


def _integers(rows, op):
    if op != "avg":
        step = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op]
        return step.reduce(rows, axis=1, dtype=rows.dtype)
    wide = rows.astype(f"{rows.dtype.kind}8")
    high, low = (half.sum(axis=1).astype(object) for half in (wide >> 32, wide & 0xFFFFFFFF))
    total = high * 2**32 + low
    return np.sign(total) * (abs(total) // rows.shape[1])


def _floats(rows, op):
    wide = rows.astype(np.float64)
    if op in ("max", "min"):
        return _largest(wide) if op == "max" else -_largest(-wide)
    accumulator = np.float64 if rows.itemsize == 8 else np.float32
    if op == "prod":
        return wide.prod(axis=1).astype(accumulator)
    total = wide.sum(axis=1, initial=-0.0).astype(accumulator)
    return total / accumulator(rows.shape[1]) if op == "avg" else total


def _largest(rows):
    top = rows.max(axis=1)
    has_plus_zero = ((rows == 0) & ~np.signbit(rows)).any(axis=1)
    return np.where(top == 0, np.where(has_plus_zero, 0.0, -0.0), top)


def _complexes(rows, op):
    if op == "prod":
        return rows.astype(np.complex128).prod(axis=1)
    result = np.empty(len(rows), rows.dtype)
    result.real, result.imag = _floats(rows.real, op), _floats(rows.imag, op)
    return result
