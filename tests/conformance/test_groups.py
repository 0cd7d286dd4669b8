import gc
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable, collectives
from support.inputs import every_rank

from distops import MismatchError


@pytest.mark.exact_order
@pytest.mark.ranks(4)
def test_every_collective_runs_in_the_order_given(comm):
    inputs = every_rank(comm.size, (7, 20))
    for members in ([2, 3], (3, 1), [2], [2, 0, 3], range(4), np.array([3, 2, 1, 0])):
        if comm.rank in members:
            with comm.group(members) as group:
                assert (group.rank, group.size) == (list(members).index(comm.rank), len(members))
                assert list(group.world_ranks) == list(members)
                for call in collectives(group):
                    expected = call.expect([inputs[member] for member in members])
                    assert_result(call(group, inputs[comm.rank]), expected, f"{call} {members}")
        assert_usable(comm)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(4)
def test_root_is_a_rank_of_the_group(comm):
    if comm.rank in (2, 3):
        with comm.group([2, 3]) as group:
            assert group.broadcast(comm.rank, root=0) == 2
            with pytest.raises(ValueError, match="root is 3"):
                group.broadcast(comm.rank, root=3)
            assert_usable(group)


@pytest.mark.ranks(4)
def test_the_root_of_a_reordered_group_gathers_its_own_rows_first(comm):
    rows = every_rank(comm.size, (2, 3))
    if comm.rank in (3, 1):
        with comm.group([3, 1]) as group:
            expected = np.concatenate([rows[3], rows[1]]) if comm.rank == 3 else None
            assert_result(group.gather(rows[comm.rank], root=0), expected)


@pytest.mark.ranks(4)
def test_overlapping_repeated_and_nested_groups_stay_apart(comm):
    row, column = comm.rank & 2, comm.rank & 1
    with (
        comm.group([row, row + 1]) as across,
        comm.group([row, row + 1]) as again,
        comm.group([column, column + 2]) as down,
        comm.group([3, 2, 1, 0]) as backwards,
    ):
        for step in range(20):
            assert down.allreduce(across.allreduce(step * 10**comm.rank)) == step * 1111
            assert again.allgather(comm.rank + step).tolist() == [row + step, row + step + 1]
        if backwards.rank in (0, 2):
            with backwards.group([2, 0]) as inner:
                assert list(inner.world_ranks) == inner.allgather(comm.rank).tolist() == [1, 3]


@pytest.mark.ranks(3)
def test_a_mismatch_stays_inside_its_group(comm):
    if comm.rank:
        with comm.group([1, 2]) as group:
            with pytest.raises(MismatchError):
                group.allreduce(np.zeros(comm.rank))
            assert_usable(group)
    assert_usable(comm)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_bad_members(comm):
    me = comm.rank
    for members in ([], [1 - me], [me, me], [me, 2], [me, -1]):
        with pytest.raises(ValueError, match=f"^group on rank {me}: "):
            comm.group(members)
    for members in (None, 2, [me, 0.5], "01"):
        with pytest.raises(TypeError, match=f"^group on rank {me}: "):
            comm.group(members)
    assert_usable(comm)


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("\n")
    tasks = max(len(os.listdir("/proc/self/task")), threading.active_count())
    resident = int(re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
    return np.array([len(os.listdir("/proc/self/fd")), tasks, maps, 1024 * resident])


def growth(comm, members, cycles):
    """Return what `cycles` groups add to the most plentiful kind of handle, and to the memory."""

    def cycle(times):
        for _ in range(times):
            with comm.group(members) as group:
                group.allreduce(np.ones(100))
        return resources()

    before = cycle(50)
    *handles, resident_bytes = cycle(cycles) - before
    return max(handles), resident_bytes


@pytest.mark.only_on("shm", "mpi", "fabric")
@pytest.mark.ranks(2, timeout=180)
def test_closed_groups_leave_no_handles_descriptors_threads_or_memory(comm, site):
    cycles = 5000 if site.kind == "shm" else 2500  # MPICH runs out of communicators at 2,048
    handles, resident_bytes = growth(comm, [1, 0], cycles)
    assert handles < 20
    assert resident_bytes < 200 * cycles


@pytest.mark.host_only("counts the handles of the host transport")
@pytest.mark.any_order
@pytest.mark.hosts("aba")
def test_closed_groups_across_hosts_leave_no_handles(comm):
    handles, _ = growth(comm, [2, 1, 0], 100)
    assert handles < 20


@pytest.mark.any_order
@pytest.mark.ranks(2, 3)
def test_collecting_a_group_waits_for_no_peer(comm):
    group = comm.group(range(comm.size))
    assert_usable(group)
    for rank in range(comm.size):
        if comm.rank == rank:
            group = None
            gc.collect()
        assert_usable(comm)
