"""reduce(exact=True) against fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import exact, inputs, kernel_inputs, kernel_oracle
from support.float_mode import odd_float_mode
from support.oracle import assert_same_bits

import distops

OPS = ("sum", "avg")


def reduce(x, op="sum", axis=None, **options):
    return np.asarray(distops.reduce(x, op, axis, exact=True, **options))


def test_the_oracle_agrees_with_python():
    rows = exact.rows(np.random.default_rng(0), 300, 7, "float64", "sum")
    rows = rows[(np.abs(rows) < 1e300).all(axis=1)]
    assert exact.reduce(rows, "sum", 1).tolist() == list(map(math.fsum, rows))
    means = [float(sum(map(Fraction, row)) / 7) for row in rows]
    assert exact.reduce(rows, "avg", 1).tolist() == means


@pytest.mark.parametrize("dtype", exact.DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_many_short_sums(engines, dtype, op):
    rng = np.random.default_rng(0)
    for length in (1, 2, 3, 4, 6, 12, 16, 17, 33):
        rows = exact.rows(rng, 150, length, dtype, op)
        expected, columns = exact.reduce(rows, op, 1), rows.T.copy()
        for engine in engines():
            assert_same_bits(reduce(rows, op, 1), expected, (engine, length))
            assert_same_bits(reduce(columns, op, 0), expected, (engine, length))


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_axes_and_layout(engines, seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        dtype, op = kernel_inputs.pick(rng, exact.DTYPES), kernel_inputs.pick(rng, OPS)
        shape = kernel_inputs.random_shape(rng)
        axis = kernel_inputs.random_axis(rng, len(shape))
        x, expected = exact.volumes(rng, shape, axis, dtype, op, distinct=10)
        x = kernel_inputs.random_layout(rng, x)
        out = kernel_inputs.pick(rng, inputs.WRITABLE_LAYOUTS[: 4 if dtype == "bfloat16" else 6])
        for engine in engines():
            assert_same_bits(reduce(x, op, axis), expected, (engine, dtype, op, shape, axis))
        filled = reduce(x, op, axis, out=out(np.zeros_like(expected)))
        assert_same_bits(filled.astype(dtype), expected, (dtype, op, shape, axis))


@pytest.mark.parametrize(("shape", "axis"), kernel_inputs.LARGE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_that_threads_share(engines, dtype, shape, axis):
    rng = np.random.default_rng(1)
    steps = rng.integers(-(2**23), 2**23, shape) << rng.integers(0, 20, shape)
    totals = np.asarray(steps.sum(axis))
    assert np.abs(totals).max() < 2**53  # so the cast alone rounds
    x = steps.astype(dtype)
    buried = np.concatenate([x * 2**70, x, x * -(2**70)], axis or 0)
    for engine in engines():
        assert_same_bits(reduce(x, "sum", axis), totals.astype(dtype), engine)
    assert_same_bits(reduce(buried, "sum", axis), totals.astype(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("op", OPS)
def test_sums_at_the_edge_of_what_doubles_hold(engines, dtype, op):
    rng = np.random.default_rng(3)
    for length in (5, 12, 16):
        rows = exact.rows(rng, 1000, length, dtype, op, [exact.two_sizes] * 4 + [exact.swamped])
        expected, columns = exact.reduce(rows, op, 1), rows.T.copy()
        for engine in engines():
            assert_same_bits(reduce(columns, op, 0), expected, (engine, length))
            singly = np.array([reduce(row, op) for row in rows])  # whose estimates are merged
            assert_same_bits(singly, expected, (engine, length))


@pytest.mark.parametrize("dtype", exact.REAL_DTYPES)
def test_no_carry_is_lost(dtype):
    x, expected = exact.carrying(dtype)
    assert_same_bits(reduce(x, "sum", 1), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_of_more_elements_than_half_a_double_counts(dtype):
    """The count has 29 bits, and the mean is as near to a tie as a row allows."""
    rng, length, repeats = np.random.default_rng(4), 2**14 + 3, 2**14 + 1001
    for excess in (0, 1):
        lower = np.array(1 + rng.random(), dtype)
        upper = np.nextafter(lower, 2)
        row = np.where(np.arange(length) < length // 2 + excess, upper, lower)
        assert reduce(np.broadcast_to(row, (repeats, length)), "avg") == (lower, upper)[excess]


@pytest.mark.parametrize("dtype", [name for name in inputs.NUMPY_DTYPES if name[0] in "biu"])
def test_integers_are_reduced_as_ever(dtype):
    x = inputs.values((9, 70), dtype)
    for op in OPS[: 1 if dtype == "bool" else 2]:
        assert_same_bits(reduce(x, op, 0), kernel_oracle.reduce(x, op, 0))


def test_the_threads_float_mode_changes_nothing(every_engine):
    for dtype in exact.REAL_DTYPES:
        x, expected = exact.volumes(np.random.default_rng(2), (5, 60), 0, dtype, "avg", 60)
        with odd_float_mode():
            result = reduce(x, "avg", 0)
        assert_same_bits(result, expected, dtype)


def test_the_other_forms_of_call():
    x = np.array([[1e30, 1, -1e30], [2**-24, 1, 2**-24]], np.float32)
    sums = [1, 1 + 2**-23]
    assert reduce(x, "SUM", -1, keepdims=True).tolist() == [[total] for total in sums]
    assert reduce(x, distops.ReduceDescriptor(axes=[1])).tolist() == sums
    assert distops.reduce(memoryview(x), axis=1, exact=np.True_).tolist() == sums
    assert type(distops.reduce(x, exact=True)) is np.float32
    assert distops.reduce(0.1, exact=True) == 0.1
    assert_same_bits(reduce(x[:0], "sum", 0), np.zeros(3, np.float32))
    assert np.isnan(reduce(x[:0], "avg", 0)).all()
    assert reduce(x, "sum", 1, out=x[:, 0]).tolist() == sums


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (
            np.ones(3),
            {"op": "prod"},
            ValueError,
            "op is 'prod', but an exact reduction is a SUM or",
        ),
        (np.ones(3), {"op": "max"}, ValueError, "MAX and MIN never round"),
        (np.ones(3), {"exact": "yes"}, TypeError, "exact is 'yes', but it must be True or False"),
        (np.ones(3, np.int8), {"scale": 0.5}, ValueError, "scale is 0.5.*exact is True"),
        (np.ones(3, bool), {"op": "avg"}, TypeError, "bool, which has no AVG"),
    ],
)
def test_bad_arguments(x, options, error, words):
    with pytest.raises(error, match=f"^reduce: .*{words}"):
        distops.reduce(x, **{"exact": True} | options)
