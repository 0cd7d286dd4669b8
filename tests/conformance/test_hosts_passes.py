"""The passes on hosts run the hierarchical transport's own sum, and not only its name."""

import pytest
from support.collectives import assert_result, reductions
from support.inputs import every_rank


@pytest.mark.only_on("fabric", "hosts")
@pytest.mark.only_these_sizes
@pytest.mark.ranks(2, 3, 4)
def test_float_sums_cross_between_first_ranks_alone_and_keep_the_rank_order(comm, site):
    counts = comm._open().network.counts
    for length in (301, 40_001):
        inputs, (_, _, before) = every_rank(comm.size, length), counts()
        for call in reductions(comm, "avg"):
            if call.name != "scan":
                assert_result(call(comm, inputs[comm.rank]), call.expect(inputs), call)
        sent = counts()[2] - before
        crosses = comm.local_rank == 0 or site.hosts == "aabb"  # which has exact_order
        assert sent >= inputs[0].nbytes if crosses else sent == 0
