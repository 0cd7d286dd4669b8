"""`reduce_extreme`: cases worked by hand, then seeded ones against the oracle."""

import numpy as np
import pytest
from support import inputs, kernel_oracle
from support.kernel_inputs import (
    FLOAT_DTYPES,
    LARGE,
    ORDERED_DTYPES,
    edge_cases,
    pick,
    random_layout,
    random_shape,
    volumes,
)
from support.oracle import assert_same_bits

import distops
from distops import ReduceExtremeOperation, ReduceOperation

NAN, INF = float("nan"), float("inf")


def check(engines, x, dim, op, keepdims=False):
    __tracebackhide__ = True
    values, indices = kernel_oracle.extreme(x, dim, op == "max", keepdims)
    before = x.tobytes()
    for engine in engines():
        case = f"{op} of {x.dtype} {x.shape}, strides {x.strides}, dim {dim}, on {engine}"
        found, at = distops.reduce_extreme(x, dim, op, keepdims=keepdims)
        assert_same_bits(np.asarray(at), indices, case)
        assert_same_bits(np.asarray(found), values, case, any_nan=True)
        at = distops.reduce_extreme(x, dim, f"arg{op}", keepdims=keepdims)
        assert_same_bits(np.asarray(at), indices, f"arg{case}")
    assert x.tobytes() == before


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("values", "smallest", "largest"),
    [
        ([2, 1, 3, 1, 3], 1, 2),
        ([-0.0, 0.0], 0, 0),
        ([0.0, -0.0], 0, 0),
        ([-1, -0.0, 0.0], 0, 1),
        ([1, 0.0, -0.0], 1, 0),
        ([INF, -INF, NAN, -NAN], 2, 2),
        ([INF, -INF, -NAN, NAN], 2, 2),
        ([-INF, -INF], 0, 0),
        ([INF, INF], 0, 0),
    ],
)
def test_ties_and_nans_go_to_the_lowest_index(engines, dtype, values, smallest, largest):
    rows = np.tile(np.array(values, dtype), (40, 100))
    for op, index in [("min", smallest), ("max", largest)]:
        assert set(kernel_oracle.extreme(rows, 1, op == "max")[1]) == {index}
        check(engines, rows, 1, op)
        check(engines, rows.T.copy(), 0, op)


@pytest.mark.parametrize("dtype", ORDERED_DTYPES)
def test_lengths_at_the_edges_of_the_loops(engines, dtype):
    rng = np.random.default_rng(ORDERED_DTYPES.index(dtype))
    for shape, dim in edge_cases(rng):
        op = pick(rng, ["min", "max"])
        check(engines, volumes(rng, shape, dim, dtype, op), dim, op)


@pytest.mark.parametrize("dtype", ORDERED_DTYPES)
def test_any_shape_dim_and_layout(engines, dtype):
    rng = np.random.default_rng(ORDERED_DTYPES.index(dtype))
    for seed in range(100):
        shape, op = random_shape(rng), pick(rng, ["min", "max"])
        dim = int(rng.integers(-len(shape), len(shape)))
        if seed % 4:
            x = volumes(rng, shape, dim, dtype, op)
        else:  # NaNs with any payload, whose order as bits must not decide
            x = inputs.awkward(1, np.prod(shape), dtype, seed)[0].reshape(shape)
        check(engines, random_layout(rng, x, range(x.ndim)), dim, op, pick(rng, [False, True]))


@pytest.mark.parametrize(("shape", "dim"), LARGE, ids=str)
def test_volumes_that_threads_share(engines, shape, dim):
    rng, dim = np.random.default_rng(shape), dim or 0
    for dtype in ("int8", "float16", "float32", "int64"):
        op = pick(rng, ["min", "max"])
        layout = pick(rng, [inputs.contiguous, inputs.contiguous, inputs.backwards])
        check(engines, layout(volumes(rng, shape, dim, dtype, op)), dim, op)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float32", "float64"])
def test_every_position_can_win_a_tie(every_engine, dtype):
    x, expected = np.triu(np.ones((513, 513))).astype(dtype), np.arange(513, dtype=np.int32)
    assert_same_bits(distops.reduce_extreme(x, 1, "argmax"), expected)
    assert_same_bits(distops.reduce_extreme(x.T.copy(), 0, "argmax"), expected)


@pytest.mark.parametrize(("dtype", "winner"), [("int8", 1), ("float16", NAN), ("float32", 1)])
def test_the_first_of_two_distant_winners(engines, dtype, winner):
    for first in (255, 256, 65_535, 65_536, 600_001):
        x = np.zeros((1_100_000, 2), dtype)
        x[[first, -1], 0] = x[-1, 1] = winner
        row = x[:, 0].copy()
        for engine in engines():
            assert distops.reduce_extreme(row, 0, "argmax") == first, engine
            assert distops.reduce_extreme(x, 0, "argmax").tolist() == [first, len(x) - 1], engine


def test_all_nonzero_bytes_of_bool_tie():
    values, indices = distops.reduce_extreme(np.uint8([[0, 2, 128, 1]]).view(bool), 1, "max")
    assert (values.view(np.uint8).tolist(), indices.tolist()) == ([1], [1])


def test_forms_of_the_result():
    x = np.array([3, 9, 1], np.float16)
    result = distops.reduce_extreme(x, -1, ReduceExtremeOperation.kMAX)
    assert isinstance(result, tuple)
    assert [(type(part), part) for part in result] == [(np.float16, 9), (np.int32, 1)]
    index = distops.reduce_extreme(x=x, dim=np.int64(0), op="ArgMin", keepdims=True)
    assert_same_bits(index, np.array([2], np.int32))


def test_other_dimensions_may_be_empty():
    values, indices = distops.reduce_extreme(np.empty((0, 3), np.int8), 1, "min")
    assert_same_bits(values, np.empty(0, np.int8))
    assert_same_bits(indices, np.empty(0, np.int32))


def test_more_than_two_to_the_31_elements():
    row = np.zeros(2**16 + 1, np.int8)
    row[-1] = 1
    indices = distops.reduce_extreme(np.broadcast_to(row, (2**15 + 1, len(row))), 1, "argmax")
    assert_same_bits(indices, np.full(2**15 + 1, 2**16, np.int32))


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("x", "dim", "op", "error", "message"),
    [
        (X, 2, "max", ValueError, "dim is 2.*-2 to 1"),
        (X, -3, "max", ValueError, "dim is -3"),
        (X, None, "max", TypeError, "dim is None"),
        (X, (0, 1), "max", TypeError, r"dim is \(0, 1\)"),
        (X, True, "max", TypeError, "dim is True"),
        (np.array(1.0), 0, "max", ValueError, "0 dimensions"),
        (X[:0], 0, "argmax", ValueError, "empty|length 0"),
        (X[:0, :0], 0, "max", ValueError, "empty|length 0"),
        (np.broadcast_to(np.int8(0), 2**31 + 1), 0, "argmin", ValueError, "int32"),
        (X, 0, "sum", ValueError, "'sum'.*argmin"),
        (X, 0, ReduceOperation.MIN, TypeError, "ReduceExtremeOperation"),
        (X + 0j, 0, "argmax", TypeError, "complex64"),
        (X.astype("m8[s]"), 0, "max", TypeError, "timedelta64"),
        ([1, 2], 0, "max", TypeError, "list"),
    ],
)
def test_bad_arguments(x, dim, op, error, message):
    with pytest.raises(error, match=f"^reduce_extreme: .*({message})"):
        distops.reduce_extreme(x, dim, op)
