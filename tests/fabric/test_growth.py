"""What is kept of a closed group lasts as long as a member may ask about it, and no longer."""

import textwrap

from fabric.jobs import job

# With these few ranks, not all are neighbours: on "aabb", 1 and 3 hear only from 0 and 2.
SPARSE = """
import gc
from distops.transport.hosts import control, monitor
monitor.FEW_RANKS = 1
comm = join()

def held():
    gc.collect()
    (own,) = (each for each in gc.get_objects() if isinstance(each, control.Control))
    tables = [*vars(own).values(), *vars(own._greeter).values()]
    entries = sum(len(each) for each in tables if isinstance(each, dict | set))
    return entries + sum(isinstance(each, monitor.Monitor) for each in gc.get_objects())
"""

ROUNDS = 12


def test_groups_that_are_closed_broken_or_shrunk_leave_nothing_behind():
    source = f"""
        def use():
            with comm.split(0, rank) as group:
                assert group.allreduce(1) == 4
                assert group.sendrecv(np.array(1), (rank + 1) % 4, (rank - 1) % 4) == 1
                comm.barrier()
                if rank:  # rank 0 is told of the failure and of the shrink after it has closed
                    try:
                        group.barrier()
                    except distops.PeerLostError as error:
                        assert error.ranks == [0]
                        with group.shrink() as rest:
                            assert rest.allreduce(1) == 3
            comm.barrier()
        use()
        before = held()
        for _ in range({ROUNDS}):
            use()
        say(held() - before)
        comm.barrier()
        """
    # The last round's messages may still be under way.
    assert max(map(int, job("aabb", SPARSE + textwrap.dedent(source)))) < ROUNDS / 2


def test_a_rank_that_closed_many_groups_ago_still_says_so():
    source = """
        group = comm.split(0, rank)
        if rank != 1:
            group.close()
        for _ in range(3):
            comm.split(0, rank).close()
        if rank == 1:
            try:
                group.recv(3)
            except distops.PeerLostError as error:
                say(error)
        comm.barrier()
        """
    assert "rank 3 closed the communicator" in job("aabb", SPARSE + textwrap.dedent(source))[1]


def test_a_failure_to_form_a_group_awaits_the_member_that_comes_late():
    source = """
        if rank == 1:
            comm.barrier()
        comm.timeout = 20 if rank else 0.1
        try:
            comm.group([0, 1])
        except distops.CollectiveTimeout as error:
            say(error.ranks)
        comm.timeout = 20
        if rank == 0:
            comm.barrier()
        comm.barrier()
        """
    assert job("ab", "comm = join()" + textwrap.dedent(source)) == ["[1]"] * 2
