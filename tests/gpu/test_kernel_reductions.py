"""reduce, reduce_extreme and the rank fold on a GPU, against the oracles."""

import math

import numpy as np
import pytest
from support import gpu, inputs, kernel_inputs, kernel_oracle, oracle
from support.gpu_layouts import fetch, scattered, shifted
from support.oracle import assert_same_bits

import distops
from distops.kernels.cuda import fold

needs_hardware = pytest.mark.skipif(not gpu.IS_REAL, reason="too large without a GPU")

# On each side of a pack, a chain, a team and a pass, along and across the contiguous dimension.
CASES = (
    ((), None), ((1,), 0), ((7,), 0), ((4, 3), ()), ((37, 3), 1), ((37, 3), 0), ((16, 40), 0),
    ((17, 40), 0), ((5, 264), 1), ((131, 136), 0), ((2, 2049), 1), ((33_001,), 0), ((4104, 2), 0),
    ((3, 5, 8), (0, 2)), ((130, 3, 16), (0, 2)), ((2, 19, 9), 1), ((75, 8), 1), ((41, 24), 1),
    ((530, 144), 0), ((3, 5, 16), (0, 2)),
)  # fmt: skip


@pytest.mark.parametrize("dtype", kernel_inputs.DTYPES)
def test_reduce_gives_the_oracles_bits(cupy, dtype):
    rng = np.random.default_rng(kernel_inputs.DTYPES.index(dtype))
    for op in oracle.operations(dtype):
        for shape, axis in CASES:
            x = kernel_inputs.volumes(rng, shape or (1,), axis, dtype, op).reshape(shape)
            result = distops.reduce(cupy.asarray(x), op, axis)
            check(fetch(cupy, result), kernel_oracle.reduce(x, op, axis), (op, shape, axis))


def check(actual, expected, case):
    if expected.dtype.kind == "c" and "prod" in case:  # the signs of zeros depend on the order
        actual, expected = np.asarray(actual + 0), np.asarray(expected + 0)
    assert_same_bits(actual, expected, case, any_nan=True)


@pytest.mark.parametrize("seed", range(3))
def test_reduce_takes_any_axes_and_strides(cupy, seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        dtype = kernel_inputs.pick(rng, kernel_inputs.DTYPES)
        op = kernel_inputs.pick(rng, oracle.operations(dtype))
        shape = kernel_inputs.random_shape(rng, 5000)
        axis, keepdims = kernel_inputs.random_axis(rng, len(shape)), bool(rng.integers(2))
        x = kernel_inputs.volumes(rng, shape, axis, dtype, op)
        expected = kernel_oracle.reduce(x, op, axis, keepdims)
        out, check_gaps = scattered(cupy, rng, np.zeros_like(expected))
        assert (
            distops.reduce(scattered(cupy, rng, x)[0], op, axis, keepdims=keepdims, out=out) is out
        )
        check(fetch(cupy, out), expected, (dtype, op, shape, axis))
        check_gaps()


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (1, 2)])
def test_reduce_reads_a_broadcast_view(cupy, axis):
    x = inputs.values((6, 1, 9), "int32")
    result = distops.reduce(cupy.broadcast_to(cupy.asarray(x), (6, 300, 9)), "sum", axis)
    check(result.get(), kernel_oracle.reduce(np.broadcast_to(x, (6, 300, 9)), "sum", axis), [axis])


@pytest.mark.parametrize(("shape", "axis"), [((200_000,), 0), ((20_000, 8), 0), ((2200, 128), 0)])
def test_sums_are_as_accurate_as_pairwise_and_repeat(cupy, shape, axis):
    x = np.full(shape, 0.1, np.float32)  # every addition rounds the same way
    exact = float(np.float32(0.1)) * shape[axis]
    result = distops.reduce(cupy.asarray(x), "sum", axis).get()
    assert np.abs(result.astype(np.float64) / exact - 1).max() < 4 * 2.0**-23
    noise = cupy.asarray(inputs.values(shape))
    assert_same_bits(*(distops.reduce(noise, "sum", axis).get() for _ in range(2)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_address_changes_no_bit(cupy, dtype):
    for shape, axis in (((5003,), 0), ((9, 520), 1), ((70, 8), 1), ((70, 40), 1), ((600, 48), 0)):
        x = inputs.values(shape, dtype)
        on_a_pack = cupy.asarray(x)
        off_it = cupy.empty(x.size + 1, dtype)[1:].reshape(shape)
        off_it[...] = on_a_pack
        sums = (distops.reduce(each, "sum", axis).get() for each in (on_a_pack, off_it))
        assert_same_bits(*sums, shape)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("length", [3, 16, 29, 48, 151])
def test_rows_that_end_within_a_pack(cupy, dtype, length):
    x = kernel_inputs.volumes(np.random.default_rng(length), (40, 160), None, dtype, "max")
    part = cupy.asarray(x)[:, :length]
    for axis in (0, 1):
        expected = kernel_oracle.reduce(x[:, :length], "max", axis)
        check(distops.reduce(part, "max", axis).get(), expected, [axis])
        indices = kernel_oracle.extreme(x[:, :length], axis, False, False)[1]
        assert_same_bits(distops.reduce_extreme(part, axis, "argmin").get(), indices, axis)


@pytest.mark.parametrize("op", oracle.OPERATIONS)
def test_quantized_reduce(cupy, op):
    rng = np.random.default_rng(1)
    for shape, axis in (((300, 3), 1), ((2, 41), 0), ((300, 200) if op != "prod" else (3, 2), 0)):
        for scale in (0.5, 4.0, 2.0**-140):
            x = (inputs.values(shape, "int8", 2) >> rng.integers(0, 7, shape)).astype(np.int8)
            result = distops.reduce(cupy.asarray(x), op, axis, scale=scale)
            assert_same_bits(
                result.get(), kernel_oracle.quantized(x, op, axis, scale), (shape, scale)
            )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float32", "complex128"])
def test_empty_volumes_and_results_are_the_hosts(cupy, dtype):
    x = np.empty((3, 0), dtype)
    for op in oracle.operations(dtype):
        for axis in (0, 1):
            for scale in (None, 0.25) if dtype == "int8" else (None,):
                result = distops.reduce(cupy.asarray(x), op, axis, scale=scale)
                check(result.get(), distops.reduce(x, op, axis, scale=scale), (op, axis))


def test_descriptor(cupy):
    x = cupy.asarray(np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    assert distops.reduce(x, distops.ReduceDescriptor()).get().tolist() == [276]
    result = distops.reduce(x, distops.ReduceDescriptor("max", [0, 2], True))
    assert result.get().tolist() == [[[15], [19], [23]]]


def test_reduce_may_write_over_its_input(cupy):
    x = inputs.values((600, 600), "int32")
    on_gpu = cupy.asarray(x)
    distops.reduce(on_gpu, "sum", 1, out=on_gpu[0])
    x[0] = kernel_oracle.reduce(x, "sum", 1)
    assert_same_bits(on_gpu.get(), x)


def test_unaligned_arrays(cupy):
    x = inputs.values((5, 12), "int64")
    out = shifted(cupy, np.zeros(5, np.int64))
    distops.reduce(shifted(cupy, x), "avg", 1, out=out)
    assert_same_bits(out.view(np.uint8).get().view(np.int64), kernel_oracle.reduce(x, "avg", 1))
    assert distops.reduce_extreme(shifted(cupy, x), 1, "argmax").get().tolist() == list(x.argmax(1))


@pytest.mark.parametrize("dtype", kernel_inputs.ORDERED_DTYPES)
def test_reduce_extreme_finds_the_first(cupy, dtype):
    rng = np.random.default_rng(kernel_inputs.DTYPES.index(dtype))
    for op in ("max", "min"):
        for shape, dim in (case for case in CASES if isinstance(case[1], int)):
            x, keepdims = kernel_inputs.volumes(rng, shape, dim, dtype, op), bool(rng.integers(2))
            on_gpu = scattered(cupy, rng, x)[0] if rng.integers(2) else cupy.asarray(x)
            values, indices = kernel_oracle.extreme(x, dim, op == "max", keepdims)
            found = distops.reduce_extreme(on_gpu, dim - x.ndim, op, keepdims=keepdims)
            assert_same_bits(fetch(cupy, found[1]), indices, (op, shape, dim))
            assert_same_bits(fetch(cupy, found[0]), values, (op, shape, dim))
        found = distops.reduce_extreme(on_gpu, dim, f"arg{op}", keepdims=keepdims)
        assert_same_bits(fetch(cupy, found), indices, op)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
def test_lanes_of_one_word_are_compared_apart(cupy, dtype):
    """Each pair of edges, in every lane of a pack, and in two packs of one thread."""
    bits = [0, 1, 0x7F, 0xFF, 0x3C00, 0x7C00, 0x7C01, 0x7F80, 0x7F81, 0x7FFF]
    size = np.dtype(dtype).itemsize
    edges = np.array(bits + [each ^ 1 << 8 * size - 1 for each in bits]).astype(f"u{size}")
    pairs = np.stack(np.meshgrid(edges, edges)).reshape(2, -1).view(dtype)
    for x, axis in ((pairs, 0), (pairs.T.repeat(128, 1), 1)):
        for op in ("max", "min"):
            check(
                distops.reduce(cupy.asarray(x), op, axis).get(),
                kernel_oracle.reduce(x, op, axis),
                [op],
            )
            found = distops.reduce_extreme(cupy.asarray(x), axis, op)
            for actual, wanted in zip(
                found, kernel_oracle.extreme(x, axis, op == "max", False), strict=True
            ):
                assert_same_bits(actual.get(), wanted, (op, axis))


@pytest.mark.parametrize("dtype", kernel_inputs.DTYPES)
def test_fold_is_the_left_fold(cupy, dtype):
    for op in oracle.operations(dtype):
        for ranks, length in ((1, 9), (2, 2056), (3, 301), (5, 0), (21, 64)):
            rows = inputs.awkward(ranks, length, dtype)
            pieces = cupy.asarray(np.stack(rows))
            dst = pieces[ranks // 2] if ranks % 2 else cupy.empty(length, pieces.dtype)
            fold(pieces, dst, distops.ReduceOperation[op.upper()])
            assert_same_bits(dst.get(), oracle.fold(rows, op), (op, ranks, length), any_nan=True)


@needs_hardware
@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32"])
def test_large_reductions(cupy, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in (*kernel_inputs.LARGE, ((4096, 4096), 0), ((4096, 4096), 1)):
        for op in ("sum", "avg", "max"):
            x = kernel_inputs.volumes(rng, shape, axis, dtype, op)
            result = distops.reduce(cupy.asarray(x), op, axis).get()
            check(result, kernel_oracle.reduce(x, op, axis), (op, shape, axis))


@needs_hardware
def test_more_than_2_to_the_31_elements(cupy):
    shape = (2**16 + 3, 2**15)
    x = cupy.zeros(shape, np.uint8)
    x[-1, -2] = 7
    distops.elementwise(x, 1, "sum", out=x)
    assert distops.reduce(x, "sum").get() == (math.prod(shape) + 7) % 256
    assert distops.reduce(x, "max", 1).get()[-2:].tolist() == [1, 8]
    assert distops.reduce_extreme(x, 0, "argmax").get()[-2:].tolist() == [shape[0] - 1, 0]
