import numpy as np
import pytest
from support.collectives import assert_result, assert_usable, collectives
from support.inputs import every_rank

from distops import MismatchError


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(4)
def test_colors_divide_the_ranks_and_keys_order_them(comm):
    for colors, keys, groups in (
        ([0, 1, 0, 1], [0, 0, 0, 0], [[0, 2], [1, 3]]),
        ([7, 7, 7, 7], [3, -1, 3, 0], [[1, 3, 0, 2]]),
        ([-5, None, 2**70, -5], [1, 0, 0, 0], [[3, 0], [2]]),
        (np.array([1, 1, 1, 0]), np.array([2, 1, 0, 0]), [[2, 1, 0], [3]]),
        ([None] * 4, [0] * 4, []),
    ):
        members = next((each for each in groups if comm.rank in each), None)
        part = comm.split(colors[comm.rank], keys[comm.rank])
        if members is None:
            assert part is None
            continue
        with part:
            assert part.world_ranks == part.allgather(comm.rank).tolist() == members
            assert part.rank == members.index(comm.rank)


@pytest.mark.ranks(4)
def test_a_part_has_every_call_and_splits_again(comm):
    inputs = every_rank(comm.size, (7, 20), "int32")
    with comm.split(0, -comm.rank) as backwards, backwards.split(backwards.rank % 2) as part:
        members = [3, 1] if comm.rank % 2 else [2, 0]
        assert part.world_ranks == members
        for call in collectives(part):
            expected = call.expect([inputs[member] for member in members])
            assert_result(call(part, inputs[comm.rank]), expected, call)
        other = 1 - part.rank
        assert part.sendrecv(comm.rank, other, other) == members[other]


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_a_bad_color_or_key_leaves_no_rank_waiting(comm):
    for name, arguments in (("color", ["red"]), ("color", [True]), ("key", [0, 0.5])):
        with pytest.raises(MismatchError if comm.rank else TypeError, match=f"{name} is "):
            comm.split(0) if comm.rank else comm.split(*arguments)
    with pytest.raises(MismatchError, match=r"split\(\)"):
        comm.split(0) if comm.rank else comm.barrier()
    assert_usable(comm)
