"""reduce(exact=True) on a GPU, against the fractions that the CPU is held to."""

import numpy as np
import pytest
from support import exact, kernel_inputs
from support.gpu_layouts import fetch, scattered, shifted
from support.oracle import assert_same_bits

import distops

# With one pass, two and three, along and across the contiguous dimension.
CASES = (
    ((), None), ((6, 300), 0), ((90, 3), 1), ((3, 200), 1), ((130, 5), 0), ((8200,), 0),
    ((20, 3, 9), (0, 2)),
)  # fmt: skip


@pytest.mark.parametrize("dtype", exact.DTYPES)
def test_any_axes_and_strides(cupy, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in CASES:
        op = kernel_inputs.pick(rng, ("sum", "avg"))
        x, expected = exact.volumes(rng, shape, axis, dtype, op, distinct=300)
        out, check_gaps = scattered(cupy, rng, np.zeros_like(expected))
        assert distops.reduce(scattered(cupy, rng, x)[0], op, axis, exact=True, out=out) is out
        assert_same_bits(fetch(cupy, out), expected, (op, shape))
        check_gaps()


def test_arrays_that_are_unaligned_or_overlap(cupy):
    x, expected = exact.volumes(np.random.default_rng(1), (300, 4), 1, "float64", "sum")
    out = shifted(cupy, np.zeros_like(expected))
    distops.reduce(shifted(cupy, x), axis=1, exact=True, out=out)
    assert_same_bits(fetch(cupy, out), expected)
    x = cupy.asarray(x)
    assert_same_bits(distops.reduce(x, axis=1, exact=True, out=x[::-1, 0]).get(), expected)


def test_a_thread_carries_before_a_word_overflows(cupy, monkeypatch):
    monkeypatch.setattr("distops.kernels.cuda.exact._SCRATCH_BYTES", 0)  # so one thread has all
    for dtype in ("float32", "float64"):
        x, expected = exact.carrying(dtype)
        assert_same_bits(distops.reduce(cupy.asarray(x), axis=1, exact=True).get(), expected)
