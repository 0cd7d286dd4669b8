"""Opening, describing and closing a communicator."""

import time

import numpy as np
import pytest
from support.collectives import assert_usable, collectives

import distops

pytestmark = [pytest.mark.any_order, pytest.mark.host_only("no array moves")]


@pytest.mark.ranks(1, 3)
def test_a_communicator_knows_its_place(comm):
    assert isinstance(comm, distops.Communicator)
    assert comm.allgather(comm.rank).tolist() == list(comm.world_ranks) == list(range(comm.size))


@pytest.mark.ranks(1, 3)
def test_a_communicator_names_its_transport(comm, site):
    assert comm.transport == site.transport


@pytest.mark.ranks(1, 2)
def test_init_returns_the_same_communicator_until_it_is_closed(comm):
    assert distops.init() is comm
    with comm as entered:
        assert entered is comm
    with distops.init(timeout=30) as fresh:
        assert fresh is not comm
        assert distops.init() is fresh
        assert (fresh.rank, fresh.size, fresh.timeout) == (comm.rank, comm.size, 30)
        assert_usable(fresh)


@pytest.mark.ranks(1, 2)
def test_a_closed_communicator_refuses_every_call(comm):
    with pytest.raises(KeyError), comm:
        raise KeyError
    comm.close()
    for call in collectives(comm):
        with pytest.raises(distops.DistopsError, match="closed"):
            call(comm, np.zeros(4))
    for call in (comm.barrier, lambda: comm.allgather_object(1), lambda: comm.group([comm.rank])):
        with pytest.raises(distops.DistopsError, match="closed"):
            call()


@pytest.mark.ranks(2)
def test_the_timeout_can_be_set_to_a_positive_number(comm):
    comm.timeout = 12.5
    for value, error in ((-1, ValueError), (float("nan"), ValueError), ("soon", TypeError)):
        with pytest.raises(error, match="timeout"):
            comm.timeout = value
    assert comm.timeout == 12.5
    comm.timeout = float("inf")
    time.sleep(0.05 * comm.rank)
    assert_usable(comm)


@pytest.mark.ranks(1, 4)
def test_no_rank_leaves_a_barrier_before_the_last_arrives(comm, tmp_path):
    for late in range(comm.size):
        if comm.rank == late:
            time.sleep(0.03)
            (tmp_path / str(late)).touch()
        assert comm.barrier() is None
        assert (tmp_path / str(late)).exists()
