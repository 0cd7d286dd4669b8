import signal

import pytest

import distops

LOSE_IN_TURN = """
    comm = distops.init()
    for victim in VICTIMS:
        x = values(RANK)
        with telling():
            comm.allreduce(tripwire.wired(x, 0.5, die) if RANK == victim else x)
        old, comm = comm, comm.shrink()
        assert old.closed and distops.init() is comm
        assert comm.world_ranks[comm.rank] == RANK
        assert sums_rightly(comm)
        say(comm.world_ranks)
"""

# Indented as the sources that follow it are.
LOSE_RANK_1 = """
        comm = distops.init()
        if RANK == 1:
            die()
        with telling():
            comm.barrier()
"""


def memberships(job):
    lists = {rank: [x for x in seen if isinstance(x, list)] for rank, seen in job.seen.items()}
    return {rank: each for rank, each in lists.items() if each}


@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_carry_on_in_their_old_order(job, victim):
    ended = job(4, LOSE_IN_TURN, "--keep-going", VICTIMS=[victim])
    survivors = [rank for rank in range(4) if rank != victim]
    assert memberships(ended) == {rank: [survivors] for rank in survivors}
    assert ended.errors() == {rank: [("PeerLostError", [victim])] for rank in survivors}
    assert ended.code == 0


def test_an_exact_sum_keeps_its_bits_after_a_shrink(job):
    source = """
        import math
        comm, x = distops.init(), np.random.default_rng(0).standard_normal(1001)

        def is_exact():
            return bool(comm.reduce_exact(x[comm.rank :: comm.size]) == math.fsum(x))

        before = is_exact()
        if RANK == 1:
            die()
        with telling():
            comm.barrier()
        comm = comm.shrink()
        say([before, is_exact(), comm.size])
    """
    assert memberships(job(3, source, "--keep-going")) == {r: [[True, True, 2]] for r in (0, 2)}


def test_again_and_again_down_to_one_rank(job):
    ended = job(4, LOSE_IN_TURN, "--keep-going", VICTIMS=[1, 0, 3])
    assert memberships(ended)[2] == [[0, 2, 3], [2, 3], [2]]
    # An error names ranks of the communicator that raised it.
    assert [ranks for _, ranks in ended.errors()[2]] == [[1], [0], [1]]
    assert ended.code == 0


@pytest.mark.parametrize("second", [0, 2])
def test_ranks_that_die_at_any_point_of_it_are_left_out(job, second):
    # A new job for each point would be slow, so one job has many victims.
    source = """
        from contextlib import nullcontext

        while True:
            dying = tripwire.after_events(EVENTS[RANK], die) if RANK in EVENTS else nullcontext()
            with dying:
                comm = comm.shrink()
            try:
                assert sums_rightly(comm)
                break
            except distops.PeerLostError:  # one died just as its part was done
                pass
        say(comm.world_ranks)
    """
    events = {second: 0, 3: 60, 4: 200, 5: 500}
    ended = job(8, LOSE_RANK_1 + source, "--keep-going", EVENTS=events)
    survivors = [2 - second, 6, 7]
    assert memberships(ended) == {rank: [survivors] for rank in survivors}
    assert ended.code == 0


@pytest.mark.parametrize("second", [0, 2])
def test_a_rank_that_dies_while_the_new_communicator_forms_is_left_out(job, second):
    source = """
        import socket

        if RANK == SECOND:  # the first rank hands out the new segment, and the others fetch it
            socket.send_fds = socket.recv_fds = lambda *_: die()
        comm = comm.shrink()
        assert sums_rightly(comm)
        say(comm.world_ranks)
    """
    ended = job(4, LOSE_RANK_1 + source, "--keep-going", SECOND=second)
    survivors = [2 - second, 3]
    assert memberships(ended) == {rank: [survivors] for rank in survivors}
    assert ended.code == 0


def test_a_rank_that_does_not_come_makes_it_time_out(job):
    source = """
        if RANK == 2:
            wait_for("raised", [0, 3])
        else:
            comm.timeout = 0.5
            with telling():
                comm.shrink()
            mark("raised")
    """
    errors = job(4, LOSE_RANK_1 + source, "--keep-going").errors()
    assert errors[0] == errors[3] == [("PeerLostError", [1]), ("CollectiveTimeout", [2])]


def test_a_survivors_own_failure_fails_the_job(job):
    source = LOSE_IN_TURN + "    raise SystemExit(6 if RANK == 2 else 0)\n"
    assert job(3, source, "--keep-going", VICTIMS=[1]).code == 6


def test_without_keep_going_the_loss_still_ends_the_job(job):
    source = LOSE_IN_TURN + "    time.sleep(600)\n"
    assert job(2, source, VICTIMS=[1]).code == 128 + signal.SIGKILL


def test_with_no_loss_it_is_refused(comm):
    with pytest.raises(distops.DistopsError, match="no rank has been lost"):
        comm.shrink()
    assert comm.allreduce(comm.rank + 1) == 3
