"""Two ranks move their data in buffers that they swap."""

import numpy as np
import pytest
from support.collectives import assert_result, collectives
from support.inputs import layouts
from support.thresholds import stream_bytes, thresholds

import distops
from distops import _core

pytestmark = pytest.mark.ranks(2)


def values(rank, length):
    return np.arange(length, dtype="int32") * np.int32(2 * rank + 3) + np.int32(length)


def off_the_lines(length, by):
    return np.zeros(length + by, "int32")[by:]


def test_results_that_are_written_past_the_caches_on_every_instruction_set(comm):
    piece, me = stream_bytes(comm) // 4 + 37, comm.rank
    inputs = [values(rank, 2 * piece) for rank in (0, 1)]
    mine = [x[me * piece : (me + 1) * piece] for x in inputs]
    total, joined, default = mine[0] + mine[1], np.concatenate(mine), _core.instruction_set()
    try:
        for by, name in enumerate(_core.instruction_sets()):
            _core.use_instruction_set(name)
            out = comm.reduce_scatter(inputs[me], out=off_the_lines(piece, by))
            assert np.array_equal(out, total), name
            out = comm.alltoall(inputs[me], out=off_the_lines(2 * piece, by))
            assert np.array_equal(out, joined), name
    finally:
        _core.use_instruction_set(default)


@pytest.mark.parametrize("short", [0, 5, 50_001])
def test_a_streamed_piece_against_a_short_one(comm, short):
    counts = [stream_bytes(comm) // 4 + 37, short]
    inputs = [values(rank, count) for rank, count in enumerate(counts)]
    joined = np.concatenate(inputs)
    assert np.array_equal(comm.allgather(inputs[comm.rank]), joined)
    total = comm.reduce_scatter(joined * np.int32(comm.rank + 1), counts=counts)
    assert np.array_equal(total, 3 * inputs[comm.rank])


def test_a_mismatch_leaves_out_alone_and_the_buffers_in_step(comm):
    for length in (3, 100, 100_000):
        x, out = values(comm.rank, length), np.zeros(2 * length, "int32")
        with pytest.raises(distops.MismatchError):
            comm.allgather(x, out=out) if comm.rank else comm.broadcast(x)
        assert not out.any()
        joined = np.concatenate([values(rank, length) for rank in (0, 1)])
        assert np.array_equal(comm.allgather(x, out=out), joined)


def test_the_algorithms_for_more_ranks_give_the_same_on_two(comm):
    comm.close()
    _core.use_pair_algorithms(False)
    try:
        with distops.init(timeout=comm.timeout) as plain:
            # Unlike a pair, more ranks work straight on the arrays of `empty` without an `out`.
            x, before = plain.empty(_core.DIRECT_LEAST_BYTES, "int32"), _core.direct_calls()
            plain.allreduce(x)
            assert _core.direct_calls() == before + 1
            for length in (0, 3, *(nbytes // 4 + 1 for nbytes in thresholds(plain)), 700_001):
                inputs = [values(rank, length) for rank in (0, 1)]
                for call in collectives(plain):
                    for how, layout in layouts(plain):
                        result = call(plain, layout(inputs[comm.rank]))
                        assert_result(result, call.expect(inputs), f"{call} x{length} {how}")
    finally:
        _core.use_pair_algorithms(True)
