"""Float reductions that do round: as accurate as pairwise summation, and the same on any engine."""

import math

import numpy as np
import pytest
from support import inputs, kernel_oracle
from support.kernel_inputs import FLOAT_DTYPES, LARGE, edge_cases, random_layout
from support.oracle import assert_same_bits

import distops
from distops import _core

TEN_MILLION = [
    ((10**7,), 0),
    ((10**7, 2), 0),
    ((2, 10**7), 1),
    ((5 * 10**5, 20), 0),
    ((2, 10**6, 5), 1),
    ((10**4, 10**3), 0),
    ((10**4, 10**3), 1),
    ((10**6, 2, 5), (0, 2)),
]


@pytest.fixture(scope="module", params=["float32", "float16"])
def terms(request):
    """Positive, so that errors do not cancel, and small, so that float16 holds their sum."""
    uniform = np.random.default_rng(0).random(2 * 10**7, np.float32) / 256
    return uniform.astype(request.param)


def assert_as_accurate_as_pairwise(x, axis):
    __tracebackhide__ = True
    rows, shape = kernel_oracle.as_rows(x, axis)
    rows = rows.astype(np.float32, copy=False)
    exact = rows.sum(axis=1, dtype=np.float64)
    pairwise = rows.sum(axis=1)  # NumPy is pairwise along contiguous rows only
    allowed = np.max(abs(pairwise - exact) / exact) + 2 * np.finfo(np.float32).eps
    if x.dtype == np.float16:
        allowed += 2.0**-11  # the one rounding at the end
    result = np.asarray(distops.reduce(x, "sum", axis))
    assert (result.dtype, list(result.shape)) == (x.dtype, shape)
    assert np.max(abs(result.ravel() - exact) / exact) <= allowed


@pytest.mark.parametrize(("shape", "axis"), TEN_MILLION, ids=str)
def test_ten_million_values(terms, shape, axis):
    assert_as_accurate_as_pairwise(terms[: math.prod(shape)].reshape(shape), axis)


def test_ten_million_values_in_short_strided_rows(terms):
    assert_as_accurate_as_pairwise(terms.reshape(-1, 10)[::-1, :5], None)


@pytest.mark.parametrize(("shape", "axis"), TEN_MILLION, ids=str)
def test_equal_values_whose_errors_all_lean_one_way(shape, axis):
    tenth = np.float32(0.1)
    result = distops.reduce(np.full(shape, tenth), "sum", axis)
    count = math.prod(shape) // result.size
    bound = math.log2(count) * 2.0**-24  # pairwise summation's; a plain loop errs by up to 9%
    np.testing.assert_allclose(np.float64(result), count * float(tenth), rtol=bound)


def assert_same_on_every_engine(engines, x, op, axis, **options):
    __tracebackhide__ = True
    results = {e: np.asarray(distops.reduce(x, op, axis, **options)) for e in engines()}
    first, *others = results
    for engine in others:
        case = f"{op} of {x.shape}, strides {x.strides}, axis {axis}, on {engine} and {first}"
        assert_same_bits(results[engine], results[first], case)


def rounding_values(shape, dtype, op):
    x = inputs.values(shape, "complex128" if "complex" in dtype else "float64")
    return (1 + x / 1024 if op == "prod" else x).astype(dtype)


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, "complex64"])
def test_bits_do_not_depend_on_the_instruction_set(engines, dtype):
    rng = np.random.default_rng(0)
    for number, (shape, axis) in enumerate(edge_cases(rng)):
        for op in ("sum", "avg" if "complex" in dtype else "prod"):
            x = rounding_values(shape, dtype, op)
            x = x if number % 3 else random_layout(rng, x)
            assert_same_on_every_engine(engines, x, op, axis)


@pytest.mark.parametrize(("shape", "axis"), [*LARGE, ((301, 5, 733), (0, 2))], ids=str)
def test_bits_do_not_depend_on_the_threads(engines, shape, axis):
    for dtype, op in [("float32", "sum"), ("float32", "prod"), ("float64", "avg")]:
        x = rounding_values(shape, dtype, op)
        assert_same_on_every_engine(engines, x, op, axis)
    assert_same_on_every_engine(engines, np.flip(x)[..., 1:], "sum", axis)


@pytest.mark.parametrize(("shape", "axis"), LARGE, ids=str)
def test_bits_are_the_same_with_many_threads(use_engine, shape, axis):
    x, sums = inputs.values(shape), set()
    for threads in (1, 3, 7):
        use_engine(_core.instruction_set(), threads)
        sums.add(distops.reduce(x, "sum", axis).tobytes())
    assert len(sums) == 1


def test_bits_do_not_depend_on_the_address():
    x = inputs.values((67, 1031))
    for axis in (None, 0, 1):
        expected = np.asarray(distops.reduce(x, "sum", axis))
        for offset in range(1, 16):
            moved = np.empty(x.size + offset, x.dtype)[offset:].reshape(x.shape)
            moved[...] = x
            assert_same_bits(np.asarray(distops.reduce(moved, "sum", axis)), expected, offset)
