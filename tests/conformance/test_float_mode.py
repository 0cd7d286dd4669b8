"""A thread that flushes denormals and rounds upward gets the bits that any other does."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, reductions
from support.float_mode import odd_float_mode

pytestmark = [
    pytest.mark.any_order,
    pytest.mark.ranks(3),
    pytest.mark.host_only("a GPU has no float mode"),
]


def denormals(rank, dtype):
    """Their sums are exact in any order, and their means are not."""
    bits = (np.arange(300) * (rank + 2) + rank) % 41
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


@pytest.mark.parametrize("odd_ranks", [{0}, {1, 2}], ids=str)
def test_sums_and_means_blocking_or_submitted(comm, odd_ranks):
    cases = []
    for dtype in ("float16", ml_dtypes.bfloat16, "float32", "float64"):
        integers = [(np.arange(300) * (rank + 2) % 251).astype(dtype) for rank in range(3)]
        for inputs in ([denormals(rank, dtype) for rank in range(3)], integers):
            calls = reductions(comm, "sum") + reductions(comm, "avg")
            cases += [(call, inputs[comm.rank], call.expect(inputs)) for call in calls]
    with odd_float_mode() if comm.rank in odd_ranks else nullcontext():
        results = [call(comm, x) for call, x, _ in cases]
        submitted = [comm.submit(getattr(comm, c.name), x, **c.options) for c, x, _ in cases]
    for (call, x, expected), result, future in zip(cases, results, submitted, strict=True):
        assert_result(result, expected, f"{call} {x.dtype}")
        assert_result(future.result(), expected, f"submitted {call} {x.dtype}")


def test_python_numbers(comm):
    tiny, big = [5e-324, 1e-323, 1.5e-323][comm.rank], 2**60 + 1
    with odd_float_mode():
        results = [
            comm.allreduce(tiny),
            comm.allreduce(big if comm.rank else 0.5, "max"),
            comm.allreduce({"mean": big}, "avg")["mean"],
            comm.allreduce(min(comm.rank, 1), "avg"),
        ]
    assert results == [3e-323, 2.0**60, 2.0**60, 2 / 3]


def test_extremes_tell_denormals_apart(comm):
    bits = np.array([[1, 2], [3, 9], [9, 4]], "uint32")
    with odd_float_mode():
        values, indices = comm.reduce_extreme(bits[comm.rank, None].view("float32"), 0, "max")
    oracle.assert_same_bits(values, np.array([9, 9], "uint32").view("float32"))
    assert indices.tolist() == [2, 1]
