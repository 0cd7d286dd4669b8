"""Broadcasting, strides, byte order, alignment, and results that overwrite their operands."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from distops import elementwise

DTYPES = ["int8", "uint16", "float16", ml_dtypes.bfloat16, "float32", "int64", "complex128"]
LENGTHS = [1, 2, 3, 5, 8, 17, 64, 65, 130, 300, 1025, 4099, 20_000]


def numbers(rng, shape, dtype):
    values = rng.integers(0, 120, shape)
    return np.asarray(values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def random_shape(rng):
    shape = []
    for _ in range(rng.integers(0, 6)):
        shape.append(int(rng.choice([n for n in LENGTHS if n * math.prod(shape) <= 200_000])))
    return tuple(rng.permutation(shape).astype(int).tolist())


def broadcast_part(rng, shape):
    if rng.random() < 0.4:
        return shape
    return tuple(n if rng.random() < 0.6 else 1 for n in shape[rng.integers(0, 2) :])


def in_random_layout(rng, values):
    """Return an array equal to `values` that may be permuted, gapped, swapped and unaligned."""
    if rng.random() < 0.3:
        return values.copy()
    ndim, dtype = values.ndim, values.dtype
    if rng.random() < 0.2 and dtype != ml_dtypes.bfloat16:
        dtype = dtype.newbyteorder()
    order = rng.permutation(ndim) if rng.random() < 0.5 else np.arange(ndim)
    steps = rng.choice([1, -1, 2], ndim, p=[0.7, 0.15, 0.15])
    room = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = int(rng.random() < 0.2)
    memory = np.zeros(math.prod(room) * dtype.itemsize + offset, np.uint8)
    whole = memory[offset:].view(dtype).reshape(room)
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_and_layouts(every_engine, dtype):
    name, threads = every_engine
    rng = np.random.default_rng([DTYPES.index(dtype), threads, *name.encode()])
    for _ in range(30):
        shape = random_shape(rng)
        a, b = (numbers(rng, broadcast_part(rng, shape), dtype) for _ in "ab")
        op, rule = ("sub", np.subtract) if rng.random() < 0.7 else ("equal", np.equal)
        expected = np.asarray(rule(a, b))
        left, right = in_random_layout(rng, a), in_random_layout(rng, b)
        left.flags.writeable = right.flags.writeable = False
        result = elementwise(left, right, op)
        assert result.dtype == expected.dtype
        assert np.array_equal(result, expected)

        out = in_random_layout(rng, np.zeros_like(expected))
        assert elementwise(left, right, op, out=out) is out
        assert np.array_equal(out, expected)
        out[...] = 0
        assert out.base is None or not out.base.any(), "wrote between the elements of out"
        assert np.array_equal(left, a)
        assert np.array_equal(right, b)


@pytest.mark.parametrize("dtype", ["int8", "float16", ml_dtypes.bfloat16, "float32"])
def test_every_short_length_and_offset(every_engine, dtype):
    a, b = numbers(np.random.default_rng(0), (2, 150), dtype)
    for n in range(140):
        start = n % 7
        part, out = slice(start, start + n), np.zeros_like(a)
        elementwise(a[part], b[part], "sub", out=out[part])
        assert np.array_equal(out, np.pad((a - b)[part], (start, 150 - start - n)))


@pytest.mark.parametrize(("dtype", "offset"), [("int8", 3), ("float32", 4), ("complex128", 8)])
def test_calls_larger_than_the_caches(every_engine, dtype, offset):
    row = numbers(np.random.default_rng(0), 4099, dtype)
    a = np.resize(row[:-2], (5200 // row.itemsize, row.size))
    assert np.array_equal(elementwise(a, row, "equal"), a == row)
    out = np.zeros(a.nbytes + offset, np.uint8)[offset:].view(dtype).reshape(a.shape)
    assert np.array_equal(elementwise(a, row, "sub", out=out), a - row)


@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [((), (), ()), ((0,), (), (0,)), ((3, 1), (0,), (3, 0)), ((1,) * 64, (2,), (1,) * 63 + (2,))],
)
def test_shapes_at_the_limits(a, b, shape):
    result = elementwise(np.full(a, 5), np.full(b, 3), "sub")
    assert type(result) is np.ndarray
    assert result.shape == shape
    assert result.ravel().tolist() == [2] * math.prod(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [64, 257, 1030, 20_000])
def test_rows_that_repeat_one_element(every_engine, dtype, length):
    rng = np.random.default_rng(length)
    x, column = numbers(rng, (2, 7, length), dtype), numbers(rng, (7, 1), dtype)
    assert np.array_equal(elementwise(x, column, "sub"), x - column)
    assert np.array_equal(elementwise(column, x, "equal"), column == x)
    wide = np.broadcast_to(column, x.shape)
    assert np.array_equal(elementwise(wide, column[::-1], "sub"), wide - column[::-1])


def test_many_short_dimensions(every_engine):
    rng = np.random.default_rng(0)
    a, b = numbers(rng, (2, 1) * 9, "int32"), numbers(rng, (1, 2) * 9, "int32")
    assert np.array_equal(elementwise(a, b, "sub"), a - b)


# Each gives a, b and out from one square array.
NEED_NO_WHOLE_COPY = {
    "out is a": lambda x: (x, x[0].copy(), x),
    "out is both": lambda x: (x.T, x.T, x.T),
    "a is ahead": lambda x: (x.ravel()[1:], x.ravel()[:-1], x.ravel()[:-1]),
    "a is behind": lambda x: (x.ravel()[:-1], x.ravel()[1:], x.ravel()[1:]),
    "rows behind": lambda x: (x[:-9, :-1], x[:-9, 1:], x[9:, 1:]),
    "reversed and ahead": lambda x: (x[:0:-1, ::-2], x[-2::-1, ::-2], x[-2::-1, ::-2]),
    "transposed and behind": lambda x: (x.T[:-1], x.T[1:], x.T[1:]),
    "interleaved": lambda x: (x[:, 0:-2:3], x[:, 2::3], x[:, 1:-1:3]),
    "b is a row of out": lambda x: (x, x[1], x),
    "b is a broadcast column of out": lambda x: (x, np.broadcast_to(x[:, :1], x.shape), x),
    "b is an element of out": lambda x: (x, x[0, 1, ...], x),
}
NEED_A_COPY = {
    "ahead and behind": lambda x: (x[:-2], x[2:], x[1:-1]),
    "transposed": lambda x: (x, x.T, x),
    "reversed": lambda x: (x[::-1], x, x),
}


@pytest.mark.parametrize("case", NEED_NO_WHOLE_COPY | NEED_A_COPY)
def test_out_may_overlap_the_operands(every_engine, case):
    for side in (12, 420):
        x = np.random.default_rng(0).random((side, side))
        a, b, out = (NEED_NO_WHOLE_COPY | NEED_A_COPY)[case](x)
        expected = a * b
        elementwise(a, b, "prod", out=out)
        assert np.array_equal(out, expected)


def test_a_comparison_may_overwrite_its_wider_operand(every_engine):
    x = np.random.default_rng(0).random(100_000)
    expected, out = x > 0.5, x.view(bool)[-x.size :]
    assert np.array_equal(elementwise(x, 0.5, "greater", out=out), expected)


@pytest.mark.parametrize("case", NEED_NO_WHOLE_COPY)
def test_overlap_does_not_cost_a_whole_copy(case):
    a, b, out = NEED_NO_WHOLE_COPY[case](np.ones((1500, 1500)))
    tracemalloc.start()
    try:
        elementwise(a, b, "prod", out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20 < out.nbytes
