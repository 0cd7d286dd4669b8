import numpy as np
import pytest

from distops import ReduceOperation
from distops.bench.collectives import COLLECTIVES
from distops.bench.sweep import Sweep, measure
from distops.dtypes import as_dtype

# For 3 ranks: the blocks that the size counts, and bus bandwidth over algorithm bandwidth.
RATINGS = {
    "allreduce": (1, 4 / 3),
    "broadcast": (1, 1),
    "reduce": (1, 1),
    "allgather": (3, 2 / 3),
    "gather": (3, 2 / 3),
    "reduce_scatter": (3, 2 / 3),
    "scatter": (3, 2 / 3),
    "alltoall": (3, 2 / 3),
}


def rows_of(comm, name, counts, dtype="float32", op=ReduceOperation.SUM):
    sweep = Sweep(
        COLLECTIVES[name], comm.size, counts, as_dtype(dtype), op, comm.size - 1, 1, 0, checks=2
    )
    return list(measure(comm, sweep))


def wrong(rows):
    return [(row.out_of_place.wrong, row.in_place.wrong) for row in rows]


@pytest.mark.ranks(3)
def test_every_collective_is_right_and_rated_as_in_nccl_tests(comm):
    assert RATINGS.keys() == COLLECTIVES.keys()
    for name, (blocks, bus_factor) in RATINGS.items():
        rows = rows_of(comm, name, [1, 100_001])
        assert wrong(rows) == [(0, 0)] * 2, name
        assert [row.size for row in rows] == [4 * blocks, 400_004 * blocks], name
        for row in rows:
            for result in (row.out_of_place, row.in_place):
                assert result.algbw == pytest.approx(row.size / result.time_us / 1000), name
                assert result.busbw == pytest.approx(result.algbw * bus_factor), name


@pytest.mark.ranks(3)
def test_every_operation_is_right(comm):
    for dtype in ("int8", "uint8", "int32", "uint64", "float16", "bfloat16", "float64"):
        for op in list(ReduceOperation)[:-1]:
            assert wrong(rows_of(comm, "allreduce", [500], dtype, op)) == [(0, 0)], (dtype, op)


class Faulty:
    """A communicator whose allreduce, on rank 1, leaves the last three elements unwritten."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        return getattr(self._comm, name)

    def allreduce(self, x, op, *, out):
        written = np.s_[:-3] if self.rank == 1 else np.s_[:]
        out[written] = self._comm.allreduce(x, op)[written]


@pytest.mark.ranks(2)
def test_one_ranks_wrong_elements_are_counted_on_all(comm):
    assert wrong(rows_of(Faulty(comm), "allreduce", [64])) == [(6, 6)]
