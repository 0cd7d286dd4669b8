import threading

import numpy as np
import pytest
from support.collectives import assert_usable

from distops import MismatchError

pytestmark = [pytest.mark.any_order, pytest.mark.host_only("pickles are never on a GPU")]


def objects(rank):
    noise = np.random.default_rng(rank).bytes(1_500_000 * (rank % 3))
    return [None, f"é{rank}", {"rank": rank, "set": {rank, None}}, range(rank), noise]


@pytest.mark.ranks(1, 2, 3, 4)
def test_objects_of_any_type_and_size(comm):
    for everyone in zip(*map(objects, range(comm.size)), strict=True):
        assert comm.allgather_object(everyone[comm.rank]) == list(everyone)
        assert comm.broadcast_object(everyone[comm.rank]) == everyone[0]
        for root in range(comm.size):
            assert comm.broadcast_object(everyone[comm.rank], root=root) == everyone[root]


@pytest.mark.ranks(2)
def test_only_the_roots_object_is_pickled(comm):
    assert comm.broadcast_object(threading.Lock() if comm.rank else "text") == "text"


@pytest.mark.ranks(2)
def test_an_object_that_cannot_be_pickled_is_a_bad_argument(comm):
    obj = threading.Lock() if comm.rank == 0 else 1
    for call in (comm.allgather_object, comm.broadcast_object):
        with pytest.raises(TypeError if comm.rank == 0 else MismatchError, match="pickle"):
            call(obj)
        assert_usable(comm)


@pytest.mark.ranks(2)
def test_a_bad_root(comm):
    with pytest.raises(ValueError if comm.rank else MismatchError, match="root is 2"):
        comm.broadcast_object(1, root=2 * comm.rank)
    assert_usable(comm)
