"""`comm.empty` works on every transport. tests/shm/test_regions.py has the rest."""

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable, collectives
from support.inputs import every_rank

import distops

pytestmark = pytest.mark.host_only("its arrays are on the host")

LENGTH = 30_012


@pytest.mark.ranks(1, 2)
def test_collectives_on_its_arrays(comm):
    inputs = every_rank(comm.size, LENGTH)
    x, room = comm.empty(LENGTH, "float32"), comm.empty(LENGTH * comm.size, "float32")
    x[:] = inputs[comm.rank]
    for call in collectives(comm):
        expected = call.expect(inputs)
        out = None if expected is None else room[: len(expected)]
        assert_result(call(comm, x, out=out), expected, call)
    assert_result(x, inputs[comm.rank])


@pytest.mark.hosts("abab", "aaab")
@pytest.mark.any_order
def test_the_ranks_of_each_host_share_it(comm):
    x = comm.empty(LENGTH, "float32")
    assert (x.base is not None) == (comm.local_size > 1)
    x[:] = np.arange(LENGTH) * (comm.rank + 1)
    assert_result(comm.allreduce(x, out=x), np.arange(LENGTH, dtype="float32") * 10)


def test_ranks_that_ask_for_different_arrays(comm):
    with pytest.raises(distops.MismatchError, match=r"rank 1: empty\(shape=\(9001,\), dtype=int8"):
        comm.empty(9000 + comm.rank, "int8")
    with pytest.raises(distops.MismatchError, match="dtype=float32"):
        comm.empty(LENGTH, ["int32", "float32"][comm.rank])
    assert_usable(comm)


def test_too_much_is_a_memory_error_on_every_rank(comm):
    for shape in (1 << 42, (1 << 40, 1 << 40)):
        with pytest.raises(MemoryError, match=f"empty on rank {comm.rank}: no room .* available"):
            comm.empty(shape, "float32")
    assert_usable(comm)
