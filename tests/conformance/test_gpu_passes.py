"""The passes on GPU arrays use the transports that they are named for."""

import pytest
from support.collectives import assert_result, collectives
from support.inputs import every_rank


@pytest.mark.double_only
@pytest.mark.only_on("nccl", "staged")
@pytest.mark.gpus_on("aba")
@pytest.mark.ranks(2)
def test_every_call_uses_nccl_unless_it_is_staged(comm, site):
    from cupy import rig

    inputs = every_rank(comm.size, (6, 2))
    for call in collectives(comm):
        with rig.watch() as watch:
            assert_result(call(comm, inputs[comm.rank]), call.expect(inputs), call)
        assert bool(watch.nccl_calls) == (site.kind == "nccl"), call
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with rig.watch() as watch:
        assert_result(comm.sendrecv(inputs[comm.rank], right, left), inputs[left])
    assert bool(watch.nccl_calls) == (site.kind == "nccl")
