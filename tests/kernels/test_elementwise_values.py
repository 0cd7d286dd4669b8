"""What each operation gives, against Python's exact integers and NumPy's floats."""

import operator

import ml_dtypes
import numpy as np
import pytest
from support.elementwise_oracle import (
    FLOAT_RULES,
    FLOATS,
    INTEGER_RULES,
    INTEGERS,
    assert_same_bits,
    by_numpy,
    every_pair,
    float_pairs,
    integer_cases,
)

from distops import elementwise

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_and_wrap(every_engine, dtype):
    a, b, expected = integer_cases(dtype)
    for op in INTEGER_RULES:
        np.testing.assert_array_equal(elementwise(a, b, op), expected[op], op, strict=True)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32"])
def test_quotients_just_short_of_a_whole_number_are_not_rounded_up(every_engine, dtype):
    top = np.iinfo(dtype).max
    b = np.geomspace(2, top, 5000).astype(dtype)
    whole = top // b
    np.testing.assert_array_equal(elementwise(whole * b - 1, b, "div"), whole - 1)
    np.testing.assert_array_equal(elementwise(whole * b, b, "div"), whole)


@pytest.mark.parametrize(
    ("a", "op", "b", "expected"),
    [
        (127, "sum", 1, -128),
        (-7, "div", 2, -3),
        (-7, "floor_div", 2, -4),
        (7, "div", 0, 0),
        (-7, "floor_div", 0, 0),
        (-128, "div", -1, -128),
        (-128, "floor_div", -1, -128),
        (2, "pow", -1, 0),
        (1, "pow", -5, 1),
        (-1, "pow", -3, -1),
        (-1, "pow", -128, 1),
        (0, "pow", -1, 0),
        (0, "pow", 0, 1),
        (3, "pow", 5, -13),
    ],
)
def test_integer_rules_by_example(a, op, b, expected):
    assert elementwise(np.int8(a), np.int8(b), op) == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_have_numpys_bits(every_engine, dtype):
    a, b = float_pairs(dtype)
    for op, rule in FLOAT_RULES.items():
        assert_same_bits(elementwise(a, b, op), by_numpy(rule, a, b), op)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_is_read_and_rounded_rightly(every_engine, dtype):
    a = np.arange(2**16, dtype=np.uint16).view(dtype)
    for b in (np.random.default_rng(3).permutation(a), np.roll(a, 1)):
        for op in ("sum", "prod", "sub", "div", "less"):
            assert_same_bits(elementwise(a, b, op), by_numpy(FLOAT_RULES[op], a, b), op)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_powers_are_within_rounding_of_numpys(every_engine, dtype):
    a, b = float_pairs(dtype)
    info = ml_dtypes.finfo(dtype)
    actual = elementwise(a, b, "pow")
    assert actual.dtype == dtype
    with np.errstate(all="ignore"):
        quiet = ~np.isnan(a) & ~np.isnan(b)  # libraries differ on 1 to a signalling NaN
        np.testing.assert_allclose(
            actual[quiet].astype(float),
            by_numpy(np.power, a, b)[quiet].astype(float),
            rtol=2 * float(info.eps),
            atol=float(info.smallest_subnormal),
        )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(every_engine, dtype):
    scattered = np.random.default_rng(4).normal(size=(30, 2)) @ [1, 1j]
    a, b = every_pair(np.array([0, 1, -1, 1j, 2, -3, 0.5, 1 + 1j, *scattered], dtype))
    for op, rule in {"sum": np.add, "sub": np.subtract, "equal": np.equal}.items():
        np.testing.assert_array_equal(elementwise(a, b, op), rule(a, b), op, strict=True)
    for op, rule in {"prod": np.multiply, "div": np.divide, "pow": np.power}.items():
        actual, expected = elementwise(a, b, op), by_numpy(rule, a, b)
        tolerance = 50 * np.finfo(dtype).eps
        np.testing.assert_allclose(actual, expected, tolerance, err_msg=op, strict=True)


def test_complex_quotients_do_not_overflow_and_whole_powers_are_exact():
    assert elementwise(3e300 + 3e300j, 1e300 + 1e300j, "div") == 3
    assert elementwise(1j, 2, "pow") == -1
    assert elementwise(1 + 1j, -2, "pow") == -0.5j


def test_logic_takes_any_byte_but_zero_as_true(every_engine):
    a, b = every_pair(np.array([0, 1, 2, 0, 128, 255, 0, 64, 7], np.uint8))
    for op, rule in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        result = elementwise(a.view(bool), b.view(bool), op)
        assert result.dtype == bool
        np.testing.assert_array_equal(result.view(np.uint8), rule(a != 0, b != 0), op)


def test_nothing_traps_even_when_numpy_is_told_to():
    x = np.array([0, 1, 6e4], np.float16)
    with np.errstate(all="raise"):
        np.testing.assert_array_equal(elementwise(x, 0, "div"), [np.nan, np.inf, np.inf])
        np.testing.assert_array_equal(elementwise(x, x, "prod"), [0, 1, np.inf])
        np.testing.assert_array_equal(elementwise(x, 1e-30, "sum"), x)
        np.testing.assert_array_equal(x + np.float16(0), x)
