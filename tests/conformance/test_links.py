"""The passes over libfabric have no way round the link, as the kernel's counters show."""

import os

import numpy as np
import pytest
from support.collectives import assert_result, collectives
from support.hosts import bytes_received
from support.inputs import every_rank

pytestmark = [pytest.mark.only_on("fabric"), pytest.mark.ranks(2, 4)]

SHARE = 1 << 18  # the least that any of these calls takes from one host to another


def crossing(comm, call):
    """Return the call's result, and the bytes that all hosts received meanwhile."""
    before = bytes_received()
    comm.barrier()
    result = call()
    comm.barrier()
    return result, comm.allreduce((bytes_received() - before) * (comm.local_rank == 0))


def check_every_call(comm, site):
    networks = comm.allgather_object(os.readlink("/proc/self/ns/net"))
    assert [*map(networks.index, networks)] == [*map(site.hosts.index, site.hosts)]
    inputs = [x.astype("float32") for x in every_rank(comm.size, comm.size * SHARE // 4, "int16")]
    x, far = inputs[comm.rank], site.hosts.index("b")
    for call in collectives(comm):
        result, crossed = crossing(comm, lambda call=call: call(comm, x))
        assert_result(result, call.expect(inputs), call)
        assert crossed >= SHARE, call

    def transfer():
        return comm.sendrecv(x, far - comm.rank, far - comm.rank) if comm.rank in (0, far) else x

    result, crossed = crossing(comm, transfer)
    assert np.array_equal(result, inputs[{0: far, far: 0}.get(comm.rank, comm.rank)])
    assert crossed >= 2 * x.nbytes
    assert crossing(comm, comm.barrier)[1] < SHARE / 10  # or anything would pass


def test_every_call_puts_its_data_on_the_link(comm, site):
    check_every_call(comm, site)


@pytest.mark.any_order
@pytest.mark.ranks(4)
def test_so_it_does_where_each_host_sums_its_own_ranks_first(comm, site):
    check_every_call(comm, site)
