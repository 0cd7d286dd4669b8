"""What a reduction must give, in plain NumPy and Python ints. It uses nothing of distops."""

import functools
import operator

import numpy as np

OPERATIONS = ("sum", "prod", "max", "min", "avg")


def operations(dtype):
    """Return the operations that are defined on `dtype`."""
    undefined = {"b": ("avg",), "c": ("max", "min")}.get(np.dtype(dtype).kind, ())
    return [op for op in OPERATIONS if op not in undefined]


def fold(inputs, op="sum"):
    """Return the left fold of `inputs`, which are in rank order."""
    shape, dtype = inputs[0].shape, inputs[0].dtype.newbyteorder("=")
    rows = [x.astype(dtype).reshape(-1) for x in inputs]
    rule = {"b": _bools, "i": _integers, "u": _integers, "c": _complexes}.get(dtype.kind, _floats)
    with np.errstate(all="ignore"):
        return rule(rows, op).astype(dtype).reshape(shape)


def scan(inputs, rank, op="sum", exclusive=False):
    """Return the fold of the ranks up to `rank`."""
    if exclusive and rank == 0:
        return np.full(inputs[0].shape, _empty_value(inputs[0].dtype, op), inputs[0].dtype)
    return fold(inputs[: rank if exclusive else rank + 1], op)


def cut(x, size, axis=0, counts=None):
    """Return every rank's piece of `x`."""
    return np.array_split(x, size if counts is None else np.cumsum(counts)[:-1], axis)


def assert_same_bits(actual, expected, case="", *, any_nan=False):
    """Check type, dtype, shape and bytes. With `any_nan`, a NaN stands for every other."""
    __tracebackhide__ = True
    assert isinstance(actual, np.ndarray), f"{case}: got {actual!r}"
    assert actual.dtype == expected.dtype, f"{case}: dtype {actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{case}: shape {actual.shape}, not {expected.shape}"
    if actual.tobytes() == expected.tobytes():
        return
    got, wanted = actual.flatten(), expected.flatten()
    if got.dtype.kind == "c":
        got, wanted = got.view(got.real.dtype), wanted.view(got.real.dtype)
    wrong = got.view(f"V{got.itemsize}") != wanted.view(f"V{got.itemsize}")
    if any_nan:
        with np.errstate(invalid="ignore"):
            wrong &= (got == got) | (wanted == wanted)
    at = np.flatnonzero(wrong)
    assert not at.size, (
        f"{case}: {at.size} of {got.size} differ, first at {at[:4]}: "
        f"{got[at[:4]]!r}, not {wanted[at[:4]]!r}"
    )


def _bools(rows, op):
    return functools.reduce(np.logical_or if op in ("sum", "max") else np.logical_and, rows)


def _integers(rows, op):
    if op == "avg":
        total = sum(x.astype(object if x.itemsize == 8 else np.int64) for x in rows)
        return np.sign(total) * (abs(total) // len(rows))
    step = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op]
    return functools.reduce(step, rows)


def _floats(rows, op):
    if rows[0].itemsize == 2:
        rows = [x.astype(np.float32) for x in rows]
    step = {"prod": operator.mul, "max": _greater, "min": _lesser}.get(op, operator.add)
    result = functools.reduce(step, rows)
    return result / len(rows) if op == "avg" else result


def _greater(a, b):
    return np.where(np.isnan(a) | (a > b) | ((a == b) & np.signbit(b)), a, b)


def _lesser(a, b):
    return -_greater(-a, -b)


def _complexes(rows, op):
    # Part by part, because NumPy's own products may be fused and its quotients are scaled.
    result = np.empty_like(rows[0])
    if op == "prod":
        real, imag = rows[0].real, rows[0].imag
        for x in rows[1:]:
            real, imag = real * x.real - imag * x.imag, real * x.imag + imag * x.real
    else:
        real, imag = _floats([x.real for x in rows], op), _floats([x.imag for x in rows], op)
    result.real, result.imag = real, imag
    return result


def _empty_value(dtype, op):
    lowest, highest = -np.inf, np.inf
    if dtype.kind == "b":
        lowest, highest = False, True
    elif dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[op]
