"""Operands for elementwise, and what they must give by Python's integers and NumPy's floats."""

import math
import operator
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPARISONS = {"equal": operator.eq, "greater": operator.gt, "less": operator.lt}


def integer_power(a, b):
    if b >= 0:
        return pow(a, b, 2**64)
    return a ** (b % 2) if abs(a) == 1 else 0


INTEGER_RULES = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": max,
    "min": min,
    "sub": operator.sub,
    "div": lambda a, b: math.trunc(Fraction(a, b)) if b else 0,
    "floor_div": lambda a, b: a // b if b else 0,
    "pow": integer_power,
    **COMPARISONS,
}

FLOAT_RULES = {
    "sum": np.add,
    "prod": np.multiply,
    "max": lambda a, b: np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b)),
    "min": lambda a, b: np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b)),
    "sub": np.subtract,
    "div": np.divide,
    "floor_div": np.floor_divide,
    **COMPARISONS,
}


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


@cache
def integer_cases(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(1)
    edges = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 63, info.max - 1, info.max]
    spread = rng.integers(info.min, info.max, 40, dtype)
    spread >>= rng.integers(0, info.bits - 2, 40, dtype)
    a, b = every_pair(np.array([v for v in edges if v >= info.min] + spread.tolist(), dtype))
    expected = {}
    for op, rule in INTEGER_RULES.items():
        exact = list(map(rule, a.tolist(), b.tolist()))
        wrapped = np.array([(v - info.min) % 2**info.bits + info.min for v in exact], dtype)
        expected[op] = np.array(exact) if op in COMPARISONS else wrapped
    return a, b, expected


@cache
def float_pairs(dtype):
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(2)
    edges = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2, 3, info.max, np.inf, np.nan]
    edges = np.array(edges, dtype)
    any_bits = np.frombuffer(rng.bytes(60 * edges.itemsize), dtype)
    return every_pair(np.concatenate([edges, -edges, any_bits, rng.normal(0, 9, 61).astype(dtype)]))


def by_numpy(rule, a, b):
    """The 16-bit floats are computed in float32 and rounded once."""
    wide = np.float32 if a.itemsize == 2 else a.dtype
    with np.errstate(all="ignore"):
        result = rule(a.astype(wide), b.astype(wide))
        return result if result.dtype == bool else result.astype(a.dtype)


def assert_same_bits(actual, expected, op):
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), nan, op)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan], op)
