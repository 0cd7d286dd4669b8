"""matrix_multiply on a GPU, against the oracle."""

import itertools

import numpy as np
import pytest
from support import gpu, kernel_inputs
from support.gpu_layouts import fetch, scattered, shifted
from support.matmul_oracle import exact_values, expected, operand_shapes

from distops import matrix_multiply

PAIRS = list(itertools.product(["none", "transpose", "vector"], repeat=2))
SIZES = [(1, 30, 1), (5, 19, 7), (2, 0, 3), (0, 2, 3), *[(130, 257, 67)] * gpu.IS_REAL]


def assert_same(actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("dtype", kernel_inputs.DTYPES)
def test_all_nine_pairs(cupy, dtype):
    for ops, size, batches in itertools.product(PAIRS, SIZES, [((), ()), ((2, 1), (3,))]):
        shapes = [
            (*batch, *own) for batch, own in zip(batches, operand_shapes(*size, *ops), strict=True)
        ]
        a, b = (exact_values(shape, dtype, seed) for seed, shape in enumerate(shapes))
        result = matrix_multiply(cupy.asarray(a), cupy.asarray(b), *ops)
        assert_same(fetch(cupy, result), expected(a, b, *ops))


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float32", "complex128"])
def test_strides_alignment_and_out(cupy, dtype):
    rng = np.random.default_rng(0)
    a, b = exact_values((3, 6, 6), dtype, 1), exact_values((6, 6), dtype, 2)
    out, check_gaps = scattered(cupy, rng, a)
    assert matrix_multiply(out, scattered(cupy, rng, b)[0], out=out) is out
    assert_same(out.get(), expected(a, b))
    check_gaps()
    assert_same(matrix_multiply(shifted(cupy, a), shifted(cupy, b)).get(), expected(a, b))


@pytest.mark.parametrize(("dtype", "tiny"), [("bfloat16", 2.0**-130), ("float32", 2.0**-140)])
def test_denormals_are_kept(cupy, dtype, tiny):
    for rows in (1, 2):
        a, b = np.full((rows, 3), tiny, dtype), np.ones((3, rows), dtype)
        assert_same(matrix_multiply(cupy.asarray(a), cupy.asarray(b)).get(), expected(a, b))


def test_float32_keeps_the_bits_that_tf32_drops(cupy):
    a = np.full((256, 256), 1 + 2.0**-20, np.float32)
    assert_same(matrix_multiply(cupy.asarray(a), cupy.asarray(np.eye(256, dtype=a.dtype))).get(), a)


def test_more_integer_rows_than_a_grid_has_blocks_for(cupy):
    a = np.random.default_rng(0).integers(-128, 128, (128 * 65535 + 1, 1), np.int8)
    b = np.array([[3, -5]], np.int8)
    result = matrix_multiply(cupy.asarray(a), cupy.asarray(b))
    assert result.flags.c_contiguous
    assert np.array_equal(result.get(), a * b)


def test_a_product_too_large_to_index_is_refused(cupy):
    row = cupy.asarray(np.ones((1, 50_000), np.int8))
    with pytest.raises(ValueError, match=r"index of 2500000000.*Multiply them in parts"):
        matrix_multiply(row, row, "transpose")
