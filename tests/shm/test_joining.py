import subprocess
import sys

import pytest

import distops


@pytest.mark.ranks(3)
def test_a_group_that_cannot_form_names_ranks_of_the_parent(comm):
    if comm.rank == 2:
        comm.close()
    elif comm.rank == 1:
        with pytest.raises(distops.PeerLostError, match="rank 2 left before joining") as caught:
            comm.group([2, 1])
        assert caught.value.ranks == [2]


def test_members_that_disagree_on_the_order_are_told_so(comm):
    comm.barrier()
    comm.timeout = 0.2
    with pytest.raises(distops.CollectiveTimeout, match="same order") as caught:
        comm.group([comm.rank, 1 - comm.rank])
    assert caught.value.ranks == [1 - comm.rank]
    comm.timeout = 30
    assert comm.allreduce(comm.rank + 1) == 3


def test_a_child_process_cannot_take_its_parents_place(comm):
    command = [sys.executable, "-c", "import distops; distops.init()"]
    child = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert f"which is rank {comm.rank} of the job" in child.stderr
