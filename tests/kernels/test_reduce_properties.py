"""`reduce` equals the oracle on every engine, over seeded shapes, axes, layouts and values."""

import numpy as np
import pytest
from support import inputs, kernel_oracle
from support.kernel_inputs import (
    DTYPES,
    LARGE,
    edge_cases,
    pick,
    random_axis,
    random_layout,
    random_shape,
    volumes,
)
from support.oracle import OPERATIONS, assert_same_bits, operations

import distops


def check(engines, x, op, axis, keepdims=False):
    __tracebackhide__ = True
    expected, before = kernel_oracle.reduce(x, op, axis, keepdims), x.tobytes()
    for engine in engines():
        case = f"{op} of {x.dtype} {x.shape}, strides {x.strides}, axis {axis}, on {engine}"
        result = np.asarray(distops.reduce(x, op, axis, keepdims=keepdims))
        if x.dtype.kind == "c" and op == "prod":  # the sign of a zero part depends on the order
            result, expected = np.asarray(result + 0), np.asarray(expected + 0)
        assert_same_bits(result, expected, case, any_nan=True)
    assert x.tobytes() == before


@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_at_the_edges_of_the_loops(engines, dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for shape, axis in edge_cases(rng):
        for op in operations(dtype):
            check(engines, volumes(rng, shape, axis, dtype, op), op, axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_shape_axes_and_layout(engines, dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(200):
        shape, op = random_shape(rng), pick(rng, operations(dtype))
        axis = random_axis(rng, len(shape))
        x = volumes(rng, shape, axis, dtype, op)
        # Repeated float factors would overflow in some orders and not in others.
        is_fragile = op == "prod" and x.dtype.kind not in "biu"
        fixed = kernel_oracle.reduced_axes(x.ndim, axis) if is_fragile else []
        x = random_layout(rng, x, [d for d in range(x.ndim) if d not in fixed])
        check(engines, x, op, axis, keepdims=pick(rng, [False, True]))


@pytest.mark.parametrize(("shape", "axis"), [*LARGE, ((301, 5, 733), (0, 2))], ids=str)
def test_volumes_that_threads_share(engines, shape, axis):
    rng = np.random.default_rng(shape)
    for op in OPERATIONS:
        for dtype in rng.permutation([d for d in DTYPES if op in operations(d)])[:2]:
            x = volumes(rng, shape, axis, dtype, op)
            layout = pick(rng, [inputs.contiguous] * 3 + [inputs.backwards, inputs.unaligned])
            check(engines, layout(x), op, axis)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex64"])
def test_overlapping_windows_and_fields_of_records(engines, dtype):
    rng = np.random.default_rng(0)
    line = rng.integers(-9, 10, 700).astype(dtype)
    views = [np.lib.stride_tricks.sliding_window_view(line, width) for width in (3, 8, 65)]
    for padding in (1, 4):  # strides that are no multiple of the element's size
        records = np.zeros((20, 35), [("field", dtype), ("padding", "u1", padding)])
        records["field"] = line.reshape(20, 35)
        rows = np.zeros(20, [("field", dtype, 35), ("padding", "u1", padding)])
        rows["field"] = line.reshape(20, 35)
        views += [records["field"], rows["field"]]
    for x in views:
        for axis in (None, 0, 1):
            check(engines, x, "sum", axis)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "float64"])
def test_every_position_counts_once(engines, dtype):
    for length in (67, 513):
        needles = np.eye(length, dtype=dtype)
        for op, x in [("sum", needles), ("max", needles), ("min", (needles == 0).astype(dtype))]:
            for axis in (0, 1):
                check(engines, x, op, axis)


@pytest.mark.parametrize("op", OPERATIONS)
def test_quantized(engines, op):
    rng = np.random.default_rng(OPERATIONS.index(op))
    for _ in range(100):
        shape = random_shape(rng, most=12 if op == "prod" else 20_000)
        axis, spread = random_axis(rng, len(shape)), 4 if op == "prod" else pick(rng, [2, 8, 128])
        x = random_layout(rng, rng.integers(-spread, spread, shape, np.int8))
        scale = pick(rng, [2.0**-3, 0.5, 1.0, 4.0])  # powers of two keep every order exact
        expected = kernel_oracle.quantized(x, op, axis, scale)
        for engine in engines():
            result = np.asarray(distops.reduce(x, op, axis, scale=scale))
            assert_same_bits(result, expected, f"{shape}, axis {axis}, scale {scale}, on {engine}")


@pytest.mark.parametrize("scale", [0.1, 1 / 127, 3.7])
def test_quantized_at_any_scale(every_engine, scale):
    x = np.random.default_rng(0).integers(-60, 60, (7, 300), np.int8)
    for op in ("sum", "max", "min", "avg"):  # seven values have no mean near a half
        expected = kernel_oracle.quantized(x, op, 0, scale)
        assert_same_bits(distops.reduce(x, op, 0, scale=scale), expected, op)
