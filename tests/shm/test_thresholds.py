"""Results do not depend on the algorithm that a size selects."""

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, collectives, reductions
from support.inputs import column, contiguous, every_rank
from support.thresholds import stream_bytes, thresholds

from distops import _core


def lengths(comm, itemsize):
    """Return the lengths around each threshold, and one of several chunks and a remainder."""
    edges = [nbytes // itemsize for nbytes in thresholds(comm)]
    around = {max(edge + step, 0) for edge in edges for step in (-1, 0, 1)}
    return sorted(around | {3 * max(edges) + 37})


def check(comm, calls, dtype, all_lengths):
    pool = every_rank(comm.size, max(all_lengths) + len(all_lengths), dtype)
    # Each length starts elsewhere, so that what the last left in shared memory is wrong.
    for start, length in enumerate(all_lengths):
        inputs = [x[start : start + length] for x in pool]
        for call in calls:
            expected = call.expect(inputs)
            # Whether a peer may read in place depends on all ranks' layouts, so they take turns.
            mixed = column if (comm.rank + start) % 3 else contiguous
            for how, layout in (("contiguous", contiguous), ("mixed", mixed)):
                x, case = layout(inputs[comm.rank]), f"{call} {dtype} x{length} {how}"
                assert_result(call(comm, x), expected, case)
                if how == "contiguous" and expected is not None and expected.shape == x.shape:
                    out = x
                else:
                    out = None if expected is None else np.zeros_like(expected)
                assert_result(call(comm, x, out=out), expected, f"{case} with out")


@pytest.mark.ranks(1, 2, 3, 4, 7, timeout=180)
def test_every_collective_with_a_buffer_at_each_threshold(comm):
    check(comm, collectives(comm), "float32", lengths(comm, 4))


@pytest.mark.ranks(2, 3)
def test_allreduce_at_each_threshold_on_every_instruction_set(comm):
    streamed = stream_bytes(comm) // 4
    all_lengths = [*lengths(comm, 4), streamed - 1, streamed + 37]
    pool = every_rank(comm.size, max(all_lengths), "float32")
    total, default = oracle.fold(pool, "sum"), _core.instruction_set()
    try:
        for name in _core.instruction_sets():
            _core.use_instruction_set(name)
            for length in all_lengths:
                part = slice(len(total) - length, None)
                out = np.zeros(length + 1, "float32")[1:]  # off the cache lines
                assert_result(comm.allreduce(pool[comm.rank][part], out=out), total[part], name)
    finally:
        _core.use_instruction_set(default)


@pytest.mark.ranks(2, 3, 4, timeout=180)
def test_collectives_that_cut_with_a_piece_at_each_threshold(comm):
    names = ("reduce_scatter", "scatter", "alltoall")
    calls = [call for call in collectives(comm) if call.name in names]
    check(comm, calls, "float32", [comm.size * piece for piece in lengths(comm, 4)])


@pytest.mark.ranks(2, 3, timeout=180)
def test_other_element_widths_and_averages(comm):
    for dtype in ("int8", "float16", "complex128"):
        all_lengths = lengths(comm, np.dtype(dtype).itemsize)
        pool = every_rank(comm.size, max(all_lengths) + len(all_lengths), dtype)
        mean = oracle.fold(pool, "avg")
        for start, length in enumerate(all_lengths):
            x, expected = pool[comm.rank][start : start + length], mean[start : start + length]
            results = expected, expected if comm.rank == comm.size // 2 else None
            results += (oracle.cut(expected, comm.size)[comm.rank],)
            for call, result in zip(reductions(comm, "avg"), results, strict=True):
                assert_result(call(comm, x), result, f"{call} {dtype} x{length}")


@pytest.mark.ranks(2, 3)
def test_uneven_ranks_on_different_sides_of_a_threshold(comm):
    all_lengths = lengths(comm, 1)
    pool = every_rank(comm.size, max(all_lengths), "uint8")
    for turn in range(len(all_lengths)):
        counts = [all_lengths[(turn + 2 * rank) % len(all_lengths)] for rank in range(comm.size)]
        inputs = [x[x.size - count :] for x, count in zip(pool, counts, strict=True)]
        joined = np.concatenate(inputs)
        assert_result(comm.allgather(inputs[comm.rank]), joined, counts)
        assert_result(comm.scatter(joined, counts=counts), inputs[comm.rank], counts)
        total = comm.size * inputs[comm.rank]
        assert_result(comm.reduce_scatter(joined, counts=counts), total, counts)
