"""`out=` of `reduce`, and what it says about bad arguments."""

import tracemalloc

import numpy as np
import pytest
from support import inputs, kernel_oracle
from support.kernel_inputs import DTYPES, pick, random_axis, random_shape, volumes
from support.oracle import assert_same_bits

import distops
from distops import ElementWiseOperation, ReduceOperation


@pytest.mark.parametrize("layout", inputs.WRITABLE_LAYOUTS)
def test_out_is_filled_and_returned(every_engine, layout):
    rng = np.random.default_rng(0)
    for dtype in inputs.NUMPY_DTYPES * 2:
        shape, keepdims = random_shape(rng), pick(rng, [False, True])
        axis = random_axis(rng, len(shape))
        x = volumes(rng, shape, axis, dtype, "sum")
        expected = kernel_oracle.reduce(x, "sum", axis, keepdims)
        out = layout(np.ones_like(expected))
        assert distops.reduce(x, "sum", axis, keepdims=keepdims, out=out) is out
        assert_same_bits(np.array(out, dtype), expected, f"{shape} {axis}", any_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_around_out_is_written(engines, dtype):
    for length in (1, 7, 33, 257):
        x = np.zeros((length, length), dtype)
        for engine in engines():
            for axis, step in [(0, 1), (1, 1), (0, 2), (1, 2)]:
                memory, expected = np.ones((2, 700), dtype)
                place = slice(64, 64 + length * step, step)
                distops.reduce(x, "sum", axis, out=memory[place])
                expected[place] = 0
                assert_same_bits(memory, expected, f"{length} {axis} {engine}")


def test_out_of_an_empty_volume_and_of_a_quantized_one():
    out = np.zeros((3, 2), np.int8)
    distops.reduce(np.empty((0, 3), np.int8), "min", 0, out=out[:, 0])
    distops.reduce(np.full((2, 3), -100, np.int8), "sum", 0, scale=0.5, out=out[:, 1])
    assert out.tolist() == [[127, -128]] * 3


@pytest.mark.parametrize("length", [5, 700])
@pytest.mark.parametrize("axis", [0, 1])
def test_out_may_overlap_the_input(every_engine, length, axis):
    for place in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[::-1, -1], np.s_[1, ::-1]):
        x = inputs.values((length, length), "int32")
        expected = x.copy()
        expected[place] = x.sum(axis, dtype=np.int32)
        distops.reduce(x, "sum", axis, out=x[place])
        assert_same_bits(x, expected, place)


def test_out_may_be_the_input():
    x = inputs.values((300, 1, 300), "int32")
    expected = x.copy()
    assert distops.reduce(x, "avg", 1, keepdims=True, out=x) is x
    assert_same_bits(x, expected)
    distops.reduce(x.T, "max", (), out=x)
    assert_same_bits(x, expected.T)


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_the_input_is_not_copied(layout):
    x, out = layout(np.ones((1500, 1500), np.float32)), np.empty(1500, np.float32)
    reduce, reduce_extreme = distops.reduce, distops.reduce_extreme
    tracemalloc.start()
    try:
        reduce(x, "sum", 0, out=out)
        reduce_extreme(x, 0, "max")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4


X = np.arange(6, dtype=np.float32).reshape(2, 3)
BYTES = X.astype(np.int8)


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (X, {"axis": 2}, ValueError, ["axis", "2", "-2 to 1"]),
        (X, {"axis": -3}, ValueError, ["axis", "-3"]),
        (X, {"axis": 2**70}, ValueError, ["axis", str(2**70)]),
        (X, {"axis": (0, 5)}, ValueError, ["axis", "5"]),
        (X, {"axis": (0, -2)}, ValueError, ["axis", "(0, -2)"]),
        (X, {"axis": 0.0}, TypeError, ["axis", "0.0"]),
        (X, {"axis": False}, TypeError, ["axis", "False"]),
        (X, {"keepdims": "no"}, TypeError, ["keepdims", "'no'"]),
        (X, {"op": "none"}, ValueError, ["NONE", "SUM"]),
        (X, {"op": ReduceOperation.NONE}, ValueError, ["NONE", "SUM"]),
        (X, {"op": "total"}, ValueError, ["'total'", "sum"]),
        (
            X,
            {"op": ElementWiseOperation.SUM},
            TypeError,
            ["ElementWiseOperation", "ReduceOperation"],
        ),
        (X, {"op": ["sum"]}, TypeError, ["['sum']"]),
        (X > 0, {"op": "avg"}, TypeError, ["bool", "AVG"]),
        (X[:0] > 0, {"op": "avg"}, TypeError, ["bool", "AVG"]),
        (X + 0j, {"op": "max"}, TypeError, ["complex64", "MAX"]),
        (X + 0j, {"op": "min"}, TypeError, ["complex64", "MIN"]),
        (X.astype("m8[s]"), {}, TypeError, ["timedelta64", "float32"]),
        (X.astype(object), {}, TypeError, ["object"]),
        (np.ma.masked_less(X, 2), {}, TypeError, ["masked"]),
        (X, {"scale": 0.5}, TypeError, ["scale", "float32", "int8"]),
        (BYTES, {"scale": 0.0}, ValueError, ["scale", "0.0"]),
        (BYTES, {"scale": -0.5}, ValueError, ["scale", "-0.5"]),
        (BYTES, {"scale": float("nan")}, ValueError, ["scale", "nan"]),
        (BYTES, {"scale": float("inf")}, ValueError, ["scale", "inf"]),
        (BYTES, {"scale": 1e-60}, ValueError, ["scale", "1e-60"]),
        (BYTES, {"scale": 1e60}, ValueError, ["scale", "1e+60"]),
        (BYTES, {"scale": "0.5"}, TypeError, ["scale", "'0.5'"]),
    ],
)
def test_a_bad_argument_is_named_and_out_is_untouched(x, options, error, words):
    out = np.ones(3, x.dtype)
    with pytest.raises(error, match=r"^reduce: ") as raised:
        distops.reduce(x, **{"axis": 0} | options, out=out)
    assert [word for word in words if word not in str(raised.value)] == []
    assert_same_bits(out.astype(np.complex64), np.ones(3, np.complex64))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.ones(2, np.float32), ValueError, r"shape \(2,\).*shape \(3,\)"),
        (np.ones((1, 3), np.float32), ValueError, r"shape \(1, 3\).*shape \(3,\)"),
        (np.ones(3, np.int32), TypeError, "int32.*float32"),
        (inputs.read_only(np.ones(3, np.float32)), ValueError, "read-only"),
        (np.ndarray(3, np.float32, np.ones(1, np.float32), strides=[0]), ValueError, "broadcast"),
        ([1, 1, 1], TypeError, "list"),
    ],
)
def test_a_bad_out_is_named_and_untouched(out, error, message):
    with pytest.raises(error, match=f"^reduce: out .*{message}"):
        distops.reduce(X, axis=0, out=out)
    assert np.all(np.equal(out, 1))


@pytest.mark.parametrize("x", [[1, 2], None, "12"])
def test_what_is_no_array_is_refused(x):
    with pytest.raises(TypeError, match=f"^reduce: x .*{type(x).__name__}"):
        distops.reduce(x)
