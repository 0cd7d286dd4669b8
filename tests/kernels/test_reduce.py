"""The rules of `reduce`, on cases worked by hand. They hold the oracle to account too."""

import array
import mmap

import numpy as np
import pytest
from support import kernel_oracle
from support.kernel_inputs import DTYPES
from support.oracle import assert_same_bits, operations

import distops
from distops import ReduceOperation

NAN, INF, TINY = float("nan"), float("inf"), 2.0**-149

# dtype, operation, values, result
CASES = [
    ("int8", "sum", [120, 20], -116),
    ("uint8", "sum", [250, 10], 4),
    ("int64", "sum", [2**63 - 1, 1], -(2**63)),
    ("int8", "prod", [16, 9], -112),
    ("uint16", "prod", [65535, 65535], 1),
    ("int8", "avg", [127, 127, 126], 126),
    ("int32", "avg", [-7, 0], -3),
    ("int64", "avg", [2**63 - 1, 2**63 - 2], 2**63 - 2),
    ("int64", "avg", [-(2**63), -(2**63), 1 - 2**63], 1 - 2**63),
    ("uint64", "avg", [2**64 - 1, 2**64 - 3], 2**64 - 2),
    ("uint64", "max", [2**63, 1], 2**63),
    ("float16", "sum", [2048, 1, 1], 2050),
    ("bfloat16", "sum", [256, 1, 1], 258),
    ("float16", "sum", [60000, 60000, -60000], 60000),
    ("float16", "sum", [60000, 60000], INF),
    ("float16", "avg", [60000, 60000], 60000),
    ("float16", "avg", [2048, 1, 0], 683),
    ("float16", "prod", [1024, 1024, 2.0**-10], 1024),
    ("float32", "avg", [5, 0, 0], np.float32(5) / np.float32(3)),
    ("float32", "sum", [INF, -INF], NAN),
    ("float32", "sum", [INF, 1, 1], INF),
    ("float32", "sum", [-0.0, -0.0], -0.0),
    ("float32", "sum", [TINY, TINY], 2 * TINY),
    ("float32", "max", [0, TINY], TINY),
    ("float16", "sum", [2.0**-24, 2.0**-24], 2.0**-23),
    ("bfloat16", "sum", [2.0**-133, 2.0**-133], 2.0**-132),
    ("float32", "max", [INF, NAN, 1], NAN),
    ("float16", "max", [1, -NAN], NAN),
    ("bfloat16", "min", [-INF, NAN], NAN),
    ("float32", "max", [-0.0, 0.0, -0.0], 0.0),
    ("float64", "min", [0.0, -0.0, 0.0], -0.0),
    ("bool", "sum", [True, True], True),
    ("bool", "max", [False, True], True),
    ("bool", "prod", [True, False], False),
    ("bool", "min", [True, True], True),
    ("complex64", "prod", [1 + 2j, 3 - 1j], 5 + 5j),
    ("complex128", "avg", [1 + 2j, 2 - 1j], 1.5 + 0.5j),
]


@pytest.mark.parametrize(("dtype", "op", "values", "result"), CASES)
def test_worked_cases(engines, dtype, op, values, result):
    rows, expected = np.array([values] * 70, dtype), np.full(70, result, dtype)
    assert_same_bits(kernel_oracle.reduce(rows, op, 1), expected, "oracle", any_nan=True)
    for engine in engines():
        for x, axis in [(rows, 1), (rows.T.copy(), 0)]:
            assert_same_bits(distops.reduce(x, op, axis), expected, engine, any_nan=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint64"])
def test_a_long_integer_mean_never_overflows(engines, dtype):
    for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        x = np.broadcast_to(np.full(4099, limit, dtype), (4500, 4099))
        for engine in engines():
            assert distops.reduce(x, "avg") == limit, engine
            assert set(distops.reduce(x[:600], "avg", 0).tolist()) == {limit}, engine


def test_any_nonzero_byte_is_true_and_results_hold_only_0_or_1(every_engine):
    x = np.tile(np.array([[2, 4, 128, 1], [0, 128, 128, 0]], np.uint8), 40).view(bool)
    for op, expected in [("sum", [1, 1]), ("max", [1, 1]), ("prod", [1, 0]), ("min", [1, 0])]:
        assert distops.reduce(x, op, 1).view(np.uint8).tolist() == expected
        assert distops.reduce(x.T.copy(), op, 0).view(np.uint8).tolist() == expected


def empty_results(dtype):
    """Return SUM, PROD, MAX, MIN and AVG of nothing."""
    if dtype == "bool":
        return False, True, False, True, None
    if "int" in dtype:
        return 0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max, -128 if dtype == "int8" else 0
    return 0, 1, -INF, INF, NAN


@pytest.mark.parametrize("dtype", DTYPES)
def test_empty_volumes(dtype):
    x = np.empty((3, 0, 2), dtype)
    for op in operations(dtype):
        value = empty_results(dtype)[ReduceOperation[op.upper()]]
        for axis, shape in [(1, (3, 2)), ((0, 1), (2,)), (None, ()), (0, (0, 2))]:
            result = np.asarray(distops.reduce(x, op, axis))
            if "complex" in dtype and op == "avg":
                assert (result.dtype, result.shape) == (dtype, shape)
                assert np.isnan(result).all()
            else:
                assert_same_bits(result, np.full(shape, value, dtype), op, any_nan=True)


@pytest.mark.parametrize(
    ("op", "values", "scale", "result"),
    [
        ("sum", [120, 20], 0.5, 127),
        ("sum", [-120, -20], 0.5, -128),
        ("sum", [120, 120, -120], 0.1, 120),
        ("avg", [1, 2], 0.5, 2),
        ("avg", [2, 3], 0.5, 2),
        ("avg", [-1, -2], 0.5, -2),
        ("prod", [6, 10], 0.25, 15),
        ("prod", [1, 5], 0.5, 2),
        ("prod", [127] * 40, 1, 127),
        ("prod", [127] * 40 + [-1], 1, -128),
        ("prod", [127, 0], 1e38, -128),  # infinity times 0
        ("max", [-128, -5], 0.3, -5),
        ("min", [127, 5], 0.3, 5),
        ("sum", [], 0.25, 0),
        ("prod", [], 0.25, 4),
        ("prod", [], 0.001, 127),
        ("max", [], 0.25, -128),
        ("min", [], 0.25, 127),
        ("avg", [], 0.25, -128),
    ],
)
def test_quantized(op, values, scale, result):
    reduced = distops.reduce(np.array(values, np.int8), op, scale=scale)
    assert (type(reduced), reduced) == (np.int8, result)


@pytest.mark.parametrize("axis", [None, 0, -1, np.int64(1), (), (1,), (2, 0), (-1, 0, 1)], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_axis_and_result_are_numpys(axis, keepdims):
    x = np.arange(24.0).reshape(2, 3, 4)
    result, expected = (
        distops.reduce(x, axis=axis, keepdims=keepdims),
        x.sum(axis, keepdims=keepdims),
    )
    assert type(result) is type(expected)
    assert_same_bits(np.asarray(result), np.asarray(expected))
    assert not np.shares_memory(result, x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_dimension_left_gives_a_numpy_scalar(dtype):
    for x in (np.ones(1, dtype), np.ones((), dtype), np.ones((), dtype)[()]):
        result = distops.reduce(x)
        assert (type(result), result) == (np.dtype(dtype).type, 1)


def test_as_many_dimensions_as_numpy_allows():
    x = np.arange(2.0**12).reshape((2, 1, 1, 1, 1) * 12 + (1,) * 4)
    axes = (*range(0, 64, 10), 63)
    assert_same_bits(distops.reduce(x, "sum", axes), x.sum(axes))


@pytest.mark.parametrize("number", [True, -7, 2.5, 1 - 2j])
def test_a_number_gives_a_number(number):
    result = distops.reduce(number)
    assert (type(result), result) == (type(number), number)


def test_other_containers_give_numpy():
    class Exporter:
        x = np.arange(6, dtype=np.int16).reshape(2, 3)
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    assert_same_bits(distops.reduce(Exporter(), axis=0), np.array([3, 5, 7], np.int16))
    total = distops.reduce(array.array("f", [1, 2, 4]))
    assert (type(total), total) == (np.float32, 7)


@pytest.mark.parametrize("op", ["avg", "AVG", "Mean", ReduceOperation.AVG, ReduceOperation.kAVG])
def test_names_of_an_operation(op):
    assert (
        distops.reduce(np.array([1.0, 2.0]), op) == distops.reduce(x=np.array([1.5]), op=op) == 1.5
    )


def test_more_than_two_to_the_31_elements():
    row = np.random.default_rng(0).integers(90, 128, 2**16 + 1, np.int8)
    x, row_sum = np.broadcast_to(row, (2**15 + 1, len(row))), int(row.sum())
    assert distops.reduce(x).view(np.uint8) == row_sum * len(x) % 256
    assert distops.reduce(x, "avg") == row_sum // len(row)


def test_one_axis_longer_than_two_to_the_31():
    # A sum of bytes would wrap, and hide a length that had wrapped too.
    assert distops.reduce(np.broadcast_to(np.uint32(1), 2**31 + 5)) == 2**31 + 5


def test_strides_beyond_32_bits():
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 128, flags=mmap.MAP_PRIVATE), np.int8)
    x = memory.reshape(2, -1)[:, :3]  # only these pages are ever touched
    x[...] = [[1, 2, 3], [30, 20, 10]]
    assert distops.reduce(x[::-1], axis=0).tolist() == [31, 22, 13]
    assert distops.reduce(x, axis=1).tolist() == [6, 60]
    assert distops.reduce_extreme(x, 1, "argmax").tolist() == [2, 0]
