"""The passes on hosts run the hierarchical transport's own sum, and not only its name."""

import pytest
from support.collectives import assert_result, reductions
from support.inputs import every_rank


@pytest.mark.only_on("hosts")
@pytest.mark.only_these_sizes
@pytest.mark.ranks(2, 3, 4)
def test_float_sums_go_through_shared_memory_and_keep_the_rank_order(comm, monkeypatch):
    from distops.transport.shm.transport import SharedMemory

    real, sizes = SharedMemory.reduce_scatter, []

    def counted(local, *arguments):
        sizes.append(local.size)
        real(local, *arguments)

    monkeypatch.setattr(SharedMemory, "reduce_scatter", counted)
    inputs = every_rank(comm.size, 301)
    for call in reductions(comm, "avg"):
        assert_result(call(comm, inputs[comm.rank]), call.expect(inputs), call)
    assert sizes == [comm.local_size] * 3
