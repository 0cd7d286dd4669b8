"""elementwise on a GPU, against the oracle."""

import operator

import ml_dtypes
import numpy as np
import pytest
from support import elementwise_oracle as oracle
from support import gpu, inputs, kernel_inputs
from support.gpu_layouts import fetch, scattered, shifted
from support.oracle import assert_same_bits

from distops import elementwise

LENGTH = 5_000_003 if gpu.IS_REAL else 3003


def on_gpu(cupy, a, b, op):
    return fetch(cupy, elementwise(cupy.asarray(a), cupy.asarray(b), op))


@pytest.mark.parametrize("dtype", oracle.INTEGERS)
def test_integers_are_exact_and_wrap(cupy, dtype):
    a, b, expected = oracle.integer_cases(dtype)
    for op in oracle.INTEGER_RULES:
        assert_same_bits(on_gpu(cupy, a, b, op), expected[op], op)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_floats_have_numpys_bits(cupy, dtype):
    a, b = oracle.float_pairs(dtype)
    for op, rule in oracle.FLOAT_RULES.items():
        oracle.assert_same_bits(on_gpu(cupy, a, b, op), oracle.by_numpy(rule, a, b), op)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_is_read_and_rounded_rightly(cupy, dtype):
    a = np.arange(2**16, dtype=np.uint16).view(dtype)
    b = np.random.default_rng(3).permutation(a)
    for op in ("sum", "prod"):
        expected = oracle.by_numpy(oracle.FLOAT_RULES[op], a, b)
        oracle.assert_same_bits(on_gpu(cupy, a, b, op), expected, op)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_float_powers_are_within_rounding_of_numpys(cupy, dtype):
    a, b = oracle.float_pairs(dtype)
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        quiet = ~np.isnan(a) & ~np.isnan(b)
        np.testing.assert_allclose(
            on_gpu(cupy, a, b, "pow")[quiet].astype(float),
            oracle.by_numpy(np.power, a, b)[quiet].astype(float),
            rtol=5 * float(info.eps),  # CUDA's powf may be 4 units off
            atol=5 * float(info.smallest_subnormal),
        )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(cupy, dtype):
    spread = np.random.default_rng(4).normal(size=(30, 2)) @ [1, 1j]
    a, b = oracle.every_pair(np.array([0, 1, -1, 1j, 2, -3, 0.5, 1 + 1j, *spread], dtype))
    for op, rule in {"sum": np.add, "sub": np.subtract, "equal": np.equal}.items():
        assert_same_bits(on_gpu(cupy, a, b, op), rule(a, b), op)
    for op, rule in {"prod": np.multiply, "div": np.divide, "pow": np.power}.items():
        expected, tolerance = oracle.by_numpy(rule, a, b), 50 * np.finfo(dtype).eps
        np.testing.assert_allclose(on_gpu(cupy, a, b, op), expected, tolerance, strict=True)
    a, b = np.array([[10, 0.5], [1000, np.inf]], dtype)
    assert on_gpu(cupy, a, b, "pow").tolist() == [np.inf, 0]


def test_logic_takes_any_byte_but_zero_as_true(cupy):
    a, b = oracle.every_pair(np.array([0, 1, 2, 0, 128, 255, 0, 64, 7], np.uint8))
    for op, rule in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        assert_same_bits(on_gpu(cupy, a.view(bool), b.view(bool), op), rule(a != 0, b != 0), op)


def test_any_strides_and_broadcasting(cupy):
    rng = np.random.default_rng(5)
    for _ in range(120):
        dtype = kernel_inputs.pick(rng, ["int8", "float16", "float32", "int64"])
        op, rule = kernel_inputs.pick(rng, [("sub", np.subtract), ("less", np.less)])
        shape = kernel_inputs.random_shape(rng, 3000)
        shapes = [[n if rng.random() < 0.8 else 1 for n in shape][rng.integers(2) :] for _ in "ab"]
        a, b = (inputs.values(each, dtype, seed) for seed, each in enumerate(shapes))
        expected = np.asarray(rule(a, b))
        out, check_gaps = scattered(cupy, rng, np.zeros_like(expected))
        left, right = (scattered(cupy, rng, x)[0] for x in (a, b))
        assert elementwise(left, right, op, out=out) is out
        assert_same_bits(out.get(), expected, (dtype, op, shapes))
        check_gaps()


@pytest.mark.parametrize(
    "dtype", ["int8", "uint64", "float16", "bfloat16", "float64", "complex128"]
)
def test_a_number_on_either_side(cupy, dtype):
    x = inputs.values(LENGTH, dtype)
    three = np.array(3, dtype)
    for number in (3, three[()], three):
        assert_same_bits(elementwise(cupy.asarray(x), number, "sub").get(), x - three)
        assert_same_bits(elementwise(number, cupy.asarray(x), "sub").get(), three - x)


def test_a_number_keeps_its_side_of_a_comparison_and_its_byte_order(cupy):
    x = cupy.asarray(np.arange(4, dtype=np.int32))
    assert elementwise(x, np.array(2, ">i4"), "less").get().tolist() == [True, True, False, False]
    assert elementwise(2, x, "less").get().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda x: (x, x, x),
        lambda x: (x[1:], x[:-1], x[1:]),
        lambda x: (x[:-2], x[2:], x[1:-1]),
        lambda x: (x[::-1], x, x),
        lambda x: (x, x[7:8], x),
    ],
)
def test_out_may_overlap_the_operands(cupy, pieces):
    x = inputs.values(LENGTH, "int32")
    memory = cupy.asarray(x)
    a, b, out = pieces(memory)
    elementwise(a, b, "sum", out=out)
    a, b, out = pieces(x)
    out[...] = a + b
    assert_same_bits(memory.get(), x)


def test_unaligned_and_empty_arrays(cupy):
    x = inputs.values(50, "float64")
    out = shifted(cupy, np.zeros_like(x))
    elementwise(shifted(cupy, x), 2, "prod", out=out)
    assert_same_bits(out.view(np.uint8).get().view(x.dtype), x * 2)
    assert on_gpu(cupy, np.ones((0, 1)), np.ones(3), "less").shape == (0, 3)
