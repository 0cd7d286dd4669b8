"""matrix_multiply against sums of products that use neither BLAS nor the core."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from support.inputs import LAYOUTS, NUMPY_DTYPES, WRITABLE_LAYOUTS, values
from support.matmul_oracle import exact_values, expected, operand_shapes

from distops import MatrixOperation, ReduceOperation, matrix_multiply

DTYPES = (*NUMPY_DTYPES, "bfloat16")
INTEGERS = [name for name in DTYPES if "int" in name]
HALVES = [np.float16, ml_dtypes.bfloat16]
PAIRS = list(itertools.product(["none", "transpose", "vector"], repeat=2))
# M, K and N of products that are tiny, thin, and large enough for BLAS in every dtype.
SIZES = [(2, 3, 4), (3, 70, 101), (101, 70, 2), (1, 300, 1), (21, 37, 35)]


def assert_same(actual, wanted):
    assert (actual.dtype.name, actual.shape) == (wanted.dtype.name, wanted.shape)
    np.testing.assert_array_equal(actual, wanted)


@pytest.mark.usefixtures("every_engine")
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_nine_pairs(dtype):
    for ops, size in itertools.product(PAIRS, SIZES):
        a_shape, b_shape = operand_shapes(*size, *ops)
        a, b = exact_values((2, 1, *a_shape), dtype, 1), exact_values((3, *b_shape), dtype, 2)
        assert_same(matrix_multiply(a, b, *ops), expected(a, b, *ops))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_layouts_and_outs(dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))

    def pick(options):
        return options[rng.integers(len(options))]

    def operand(batch, own, seed):
        batch = [pick([1, length, length]) for length in batch[pick([0, 0, 1, 2]) :]]
        x = exact_values((*batch, *own), dtype, seed)
        if x.size and rng.random() < 0.2:
            axis = rng.integers(x.ndim)
            x = np.broadcast_to(x.take([0], axis), x.shape)
            return x, x
        return x, pick(LAYOUTS)(x)

    for seed in range(150):
        ops, batch = pick(PAIRS), [pick([0, 1, 2, 2, 3, 3, 5, 9]) for _ in range(2)]
        size = [pick([0, 1, 1, 2, 5, 17, 32, 33, 40, 65]) for _ in range(3)]
        a_shape, b_shape = operand_shapes(*size, *ops)
        (a, given_a), (b, given_b) = (
            operand(batch, a_shape, seed),
            operand(batch, b_shape, seed + 999),
        )
        wanted = expected(a, b, *ops)
        assert_same(matrix_multiply(given_a, given_b, *ops), wanted)
        out = pick(WRITABLE_LAYOUTS)(np.ones_like(wanted))
        assert matrix_multiply(given_a, given_b, *ops, out=out) is out
        assert_same(out, wanted)
        assert_same(given_a, a)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float32"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1100, 3), (3, 1050)),
        ((13, 300), (300, 3600)),
        ((3600, 300), (300, 13)),
        ((3, 1, 400, 3), (5, 3, 200)),
        ((2, 40), (40, 9001)),
        ((9001, 40), (40, 1)),
        ((9001, 2, 4), (9001, 4, 5)),
    ],
)
def test_products_that_are_cut_into_tiles_or_tasks(dtype, a_shape, b_shape, use_engine):
    use_engine("baseline", 2)
    a, b = exact_values(a_shape, dtype, 3), exact_values(b_shape, dtype, 4)
    assert_same(matrix_multiply(a, b), expected(a, b))


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "float32"])
def test_a_batch_that_both_operands_only_repeat(dtype):
    a = np.broadcast_to(exact_values((30, 30), dtype, 5), (3, 30, 30))
    assert_same(matrix_multiply(a, a), expected(a, a))


def test_vectors_leave_no_dimension():
    a = np.array([[1, 2, 3], [4, 5, 6]], "int32")
    assert matrix_multiply(a, a[::-1], "vector", MatrixOperation.kVECTOR).tolist() == [32, 32]
    assert matrix_multiply(a, a[0], "None", 2).tolist() == [14, 32]
    dot = matrix_multiply(a[0], a[1], "vector", "vector")
    assert (type(dot), dot) == (np.int32, 32)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_of_every_magnitude_are_exact_and_wrap(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(6)
    widths = sorted({*range(1, limits.bits, 1 + limits.bits // 16), limits.bits})

    def near_limit(bits, shape):
        # One sign, so that the sums come as close to rounding as they can.
        top = min(2**bits - 1, limits.max)
        x = np.array(top, dtype) - rng.integers(0, 2, shape).astype(dtype)
        return ~x if rng.random() < 0.5 else x

    for a_bits, b_bits, k in itertools.product(widths, widths, [127, 128, 129]):
        a, b = near_limit(a_bits, (13, k)), near_limit(b_bits, (k, 13))
        assert_same(matrix_multiply(a, b), expected(a, b))
    lowest = np.full((13, 129), limits.min or limits.max, dtype)
    wrapped = (129 * int(lowest[0, 0]) ** 2 - limits.min) % 2**limits.bits + limits.min
    assert (matrix_multiply(lowest, lowest, "none", "transpose") == wrapped).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", *HALVES])
@pytest.mark.parametrize("size", SIZES)
def test_floats_are_within_the_bound_of_one_rounding_of_a_wide_sum(dtype, size):
    m, k, n = size
    a, b = values((m, k), dtype, 7), values((k, n), dtype, 8)
    wide_a, wide_b = (x.astype(complex).astype(np.clongdouble) for x in (a, b))
    wanted, magnitude = wide_a @ wide_b, abs(wide_a) @ abs(wide_b)
    rounding = float(ml_dtypes.finfo(dtype).eps)
    summing = min(rounding, 2**-23) * k
    error = abs(matrix_multiply(a, b).astype(complex) - wanted)
    assert (error <= rounding / 2 * abs(wanted) + summing * magnitude).all()


@pytest.mark.usefixtures("every_engine")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("columns", [1, 32])
def test_every_16_bit_value_is_scaled_with_one_rounding(dtype, columns):
    x = np.arange(2**16, dtype="uint16").view(dtype).reshape(-1, 1)
    factors = (1 + np.arange(columns) / 64).astype(dtype).reshape(1, -1)
    with np.errstate(all="ignore"):
        wanted = (x.astype("float32") * factors.astype("float32")).astype(dtype).astype("float32")
    np.testing.assert_array_equal(matrix_multiply(x, factors).astype("float32"), wanted)


@pytest.mark.parametrize("dtype", ["float32", "complex128", *HALVES])
@pytest.mark.parametrize("n", [3, 40])
def test_overflow_and_nan_neither_warn_nor_raise(dtype, n):
    a = np.full((n, n), ml_dtypes.finfo(dtype).max, dtype)
    a[0, 0], a[1, 1] = np.inf, 0
    b = a.copy()
    b[0, 1] = 0
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        result = matrix_multiply(a, b)
        assert np.geterr()["over"] == "raise"
    assert np.isnan(result[0, 1])
    assert not np.isfinite(result[2, 2])


@pytest.mark.parametrize("n", [2, 16])
def test_denormals_are_kept_when_the_thread_flushes_them(n):
    a = np.full((n, n), 2.0**-140, "float32")
    b, wanted = np.ones_like(a), a * np.float32(n)
    torch.set_flush_denormal(True)
    try:
        result = matrix_multiply(a, b)
    finally:
        torch.set_flush_denormal(False)
    assert result.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize("n", [3, 40])
def test_out_may_be_or_overlap_an_operand(dtype, n):
    for place in (np.s_[:n], np.s_[n:], np.s_[1 : n + 1], np.s_[::-2]):
        both = exact_values((2 * n, n), dtype, 9)
        wanted = expected(both[:n], both[n:])
        matrix_multiply(both[:n], both[n:], out=both[place])
        assert_same(both[place], wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_give_tensors(dtype):
    a = torch.arange(6).reshape(2, 3).to(dtype).requires_grad_(dtype.is_floating_point)
    wanted = torch.tensor([[5, 14], [14, 50]], dtype=dtype)
    result = matrix_multiply(a, a.T)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)
    assert not result.requires_grad
    out = torch.zeros(2, 2, dtype=dtype).T
    assert matrix_multiply(a, a, "none", "transpose", out=out) is out
    assert torch.equal(out, wanted)
    dot = matrix_multiply(a[0], a[1], "vector", "vector")
    torch.testing.assert_close(dot, wanted[0, 1], rtol=0, atol=0)


def f4(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((f4(2, 3), f4(4, 2)), ValueError, "rows of 3 meet columns of 4"),
        ((f4(2, 1), f4(4, 2)), ValueError, "rows of 1 meet columns of 4"),
        ((f4(2, 3), f4(3, 2), "transpose"), ValueError, r"\(2, 3\) \(TRANSPOSE\)"),
        ((f4(4, 2, 3), f4(5, 3, 2)), ValueError, r"\(4,\) and \(5,\) do not broadcast"),
        ((f4(3), f4(3, 2)), ValueError, r"a has shape \(3,\).*Use VECTOR"),
        ((f4(2, 3), 2.0, "none", "vector"), ValueError, r"b has shape \(\)"),
        ((f4(2, 3), np.ones((3, 2))), TypeError, "float32 and b has dtype float64"),
        ((f4(2, 2), np.full((2, 2), "x")), TypeError, "b has dtype <U1"),
        ((f4(2, 2), [[1.0]]), TypeError, "b is of type list"),
        ((f4(2, 2), f4(2, 2), "flip"), ValueError, "op_a is 'flip'"),
        ((f4(2, 2), f4(2, 2), "none", ReduceOperation.SUM), TypeError, "op_b is"),
        ((f4(2, 2), f4(2, 2), None), TypeError, "op_a is None"),
        ((f4(3, 2), f4(2, 2)), ValueError, r"out has shape \(2, 2\).*\(3, 2\)"),
        ((np.ones((2, 2)), np.ones((2, 2))), TypeError, "out has dtype float32"),
    ],
)
def test_bad_arguments_are_named_and_leave_out_alone(arguments, error, words):
    out = np.full((2, 2), 7, "float32")
    with pytest.raises(error, match=f"^matrix_multiply: .*{words}"):
        matrix_multiply(*arguments, out=out)
    assert (out == 7).all()
