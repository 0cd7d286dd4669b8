"""Groups are cheap: they have no thread, and later ones use the segments of closed ones."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import every_rank, values

from distops import CollectiveTimeout, MismatchError, PeerLostError


def count(kind):
    return len(os.listdir(f"/proc/self/{kind}"))


def mapped_bytes():
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:distops", Path("/proc/self/maps").read_text(), re.M)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def assert_fresh(group, seed):
    assert group.probe(wait=False) is None
    inputs = every_rank(group.size, 5001, "int32", seed)
    assert_result(group.allreduce(inputs[group.rank]), sum(inputs), seed)
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    assert_result(group.sendrecv(inputs[group.rank], right, left), inputs[left], seed)


@pytest.mark.ranks(2)
def test_open_groups_hold_no_thread_or_descriptor_and_stay_apart(comm):
    comm.split(0).close()
    threads, descriptors = count("task"), count("fd")
    with ExitStack() as stack:
        groups = [stack.enter_context(comm.split(0)) for _ in range(150)]
        assert count("task") <= threads
        assert count("fd") <= descriptors
        for number, group in enumerate(groups):
            group.send(number, 1 - comm.rank)
        assert [group.recv(1 - comm.rank) for group in groups] == list(range(150))


@pytest.mark.ranks(2, 3)
@pytest.mark.filterwarnings("ignore:close on rank")
def test_a_new_group_sees_nothing_of_a_closed_one(comm):
    for turn in range(20):
        with comm.split(0, key=comm.rank * (turn % 3 - 1)) as group:
            assert group.timeout == comm.timeout
            assert_fresh(group, turn)
            group.barrier()
            for peer in range(group.size):
                group.send(values(turn * 50), peer)  # never received
            if turn % 2:
                with pytest.raises(MismatchError):
                    group.allreduce(np.zeros(group.rank + 1))
            group.barrier()
            group.timeout = 7


@pytest.mark.ranks(2)
@pytest.mark.parametrize("keeper", [0, 1])
def test_a_member_that_keeps_a_group_sees_nothing_of_later_ones(comm, keeper):
    kept, other = comm.split(0), 1 - comm.rank
    if comm.rank != keeper:
        kept.send(-1, other)
        kept.close()
    for turn in range(10):
        with comm.split(0) as group:
            assert_fresh(group, turn)
    with comm.split(0) as group:
        group.send(5, other)
        if comm.rank == keeper:
            assert kept.recv(other) == -1
            with pytest.raises(PeerLostError):
                kept.recv(other)
            kept.close()
        assert group.recv(other) == 5
        assert_usable(group)


@pytest.mark.ranks(2)
def test_a_broken_group_leaves_no_trace_in_later_ones(comm):
    for turn in range(6):
        with comm.split(0) as group:
            assert_fresh(group, turn)
            if comm.rank == turn % 2:
                group.timeout = 0.01
                with pytest.raises(CollectiveTimeout):  # each stops half-way
                    x = np.ones(300_007)
                    group.send(x, 1 - comm.rank) if turn % 3 else group.allreduce(x)
            comm.barrier()


@pytest.mark.ranks(3)
def test_groups_of_any_members_closed_in_any_order(comm):
    shared, own, mine = random.Random(0), random.Random(comm.rank), []
    for turn in range(120):
        members = shared.sample(range(3), shared.randrange(1, 4))
        if comm.rank in members:
            mine.append(comm.group(members))
            assert_fresh(mine[-1], turn)
        while len(mine) > own.randrange(6):
            mine.pop(own.randrange(len(mine))).close()


@pytest.mark.ranks(2)
def test_a_group_outlives_the_one_that_it_was_made_from(comm):
    group = comm.split(0)
    for turn in range(20):
        with group:
            group = group.split(0, key=-group.rank)
        assert_fresh(group, turn)


@pytest.mark.ranks(2)
def test_threads_make_and_close_groups_at_once(comm):
    def churn(parent, thread):
        for turn in range(40):
            with parent.split(0) as group:
                assert_fresh(group, 100 * thread + turn)

    parents = [comm.split(0, key=thread * -comm.rank) for thread in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, parents, range(3)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ending", ["closed", "dropped", "broken"])
def test_mappings_and_descriptors_do_not_grow(comm, ending):
    def cycle(times):
        for _ in range(times):
            group = comm.split(0)
            assert group.submit(group.allreduce, 1).result() == 2
            if ending == "closed":
                group.close()
            elif ending == "broken":
                with pytest.raises(KeyError), group:
                    group.submit(group.recv, 1 - comm.rank)
                    raise KeyError
            del group
            comm.barrier()
        return np.array([mapped_bytes(), count("fd"), count("task")])

    before = cycle(30)
    assert (cycle(150) <= 2 * before + 4).all()
