"""What a CollectiveTimeout and the job's report say of each rank."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distops


def stay_away(comm):
    """Be outside distops until rank 0 sends a message."""
    future = comm.submit(comm.recv, 0)
    while not future.done():
        time.sleep(0.01)


def timeout_message(comm, before, late):
    """Return the error of an allreduce that the ranks in `late` miss, after `before(group)`."""
    with comm.group(range(comm.size)) as group:
        before(group)
        comm.barrier()
        group.timeout = 0.3
        message = None
        if comm.rank not in late:
            with pytest.raises(distops.CollectiveTimeout) as caught:
                group.allreduce(np.ones(3))
            assert caught.value.ranks == late
            message = str(caught.value)
        else:
            stay_away(comm)
        for rank in late if comm.rank == 0 else ():
            comm.send(0, rank)
        return comm.broadcast_object(message)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "x"), [("broadcast", np.ones(3)), ("allgather_object", "text"), ("scan", 1)]
)
def test_it_names_each_ranks_last_call(comm, name, x):
    message = timeout_message(comm, lambda group: getattr(group, name)(x), late=[1])
    assert re.search(r"ranks 0 and 2: allreduce at \S+timeouts.py:\d+, waits for rank 1", message)
    age = re.search(rf"rank 1: last entered {name}, ([\d.]+) s ago; now at {__file__}:", message)
    assert age, message
    assert 0.2 <= float(age[1]) < 30


@pytest.mark.ranks(3)
def test_it_names_every_late_rank(comm):
    message = timeout_message(comm, lambda group: None, late=[1, 2])
    assert "ranks 1 and 2 did not arrive within 0.3 s" in message
    assert message.count(": joined, and has made no call; now at ") in (1, 2)  # by their lines


@pytest.mark.ranks(3)
def test_it_blames_the_rank_that_is_outside_distops_through_other_communicators(comm):
    pair = comm.group([1, 0]) if comm.rank < 2 else None
    comm.barrier()
    if comm.rank == 0:
        pair.timeout = 0.3
        with pytest.raises(distops.CollectiveTimeout) as caught:
            pair.recv(0, tag=5)
        comm.send(0, 2)
        head, own, peer, late, _ = str(caught.value).splitlines()
        assert head == "recv on rank 1: rank 2 did not arrive within 0.3 s."
        assert own.startswith("  rank 0: recv(src=0, tag=5) on communicator A (ranks 1 and 0) at")
        assert re.fullmatch(r"  rank 1: recv\(src=2, tag=6\) on .*, waits for rank 2", peer)
        assert late.startswith(f"  rank 2: at {__file__}:")
        assert caught.value.ranks == [0]
        assert caught.value.__notes__[0].endswith("There this is rank 0.")
    elif comm.rank == 1:
        comm.recv(2, tag=6)
    else:
        stay_away(comm)
        comm.send(0, 1, tag=6)


@pytest.mark.ranks(2)
def test_a_thread_that_listens_does_not_hide_that_its_rank_is_late(comm):
    with comm.group([0, 1]) as group, ThreadPoolExecutor(1) as pool:
        listening = pool.submit(comm.recv, 1 - comm.rank, tag=1)
        group.timeout = 0.3
        if comm.rank == 0:
            with pytest.raises(distops.CollectiveTimeout) as caught:
                group.barrier()
            comm.send(0, 1)
        else:
            stay_away(comm)
        comm.send(0, 1 - comm.rank, tag=1)
        listening.result()
    if comm.rank == 0:
        assert "rank 1 did not arrive" in str(caught.value)
        assert f"; now at {__file__}:" in str(caught.value)


@pytest.mark.ranks(2)
def test_a_rank_that_has_just_timed_out_itself_is_not_called_absent(comm):
    groups = comm.group([0, 1]), comm.group([0, 1])
    groups[comm.rank].timeout = 0.3 + 0.2 * comm.rank
    with pytest.raises(distops.CollectiveTimeout, match="ranks 0 and 1 wait for each other"):
        groups[comm.rank].barrier()
    future = comm.submit(comm.sendrecv, 0, 1 - comm.rank, 1 - comm.rank)
    while not future.done():
        time.sleep(0.01)


@pytest.mark.ranks(2)
def test_it_names_the_submitted_call_that_was_late_and_not_the_one_that_it_ended(comm):
    with comm.group([0, 1]) as group:
        if comm.rank == 1:
            return stay_away(comm)
        group.timeout = 0.4
        sending = group.submit(group.send, np.ones(1 << 20), 1, tag=9)
        time.sleep(0.25)
        with pytest.raises(distops.CollectiveTimeout) as caught:
            group.barrier()
        sending.exception()
        comm.send(0, 1)
    row = r"rank 0: submitted send\(dst=1, tag=9\) at \S+, waits for rank 1, and has timed out"
    assert re.search(row, str(caught.value)), caught.value
    return None


def test_it_names_a_rank_that_has_not_joined(job):
    source = """
        if RANK == 1:
            wait_for("raised", [0])
        else:
            with telling():
                distops.init(timeout=0.3)
            mark("raised")
    """
    (error,) = job(2, source).seen[0]
    assert "rank 1: has not joined" in error["message"]


def test_the_report_shows_the_stack_of_a_sleeping_rank(job):
    source = """
        def read_the_next_batch():
            time.sleep(60)

        fail_at("between calls", 1, read_the_next_batch, timeout=0.5)
    """
    ended = job(3, source)
    report = ended.stderr.partition("distops run:")[2]
    assert ended.code == 1
    assert "rank 1 did not arrive" in report
    assert "in read_the_next_batch" in report


@pytest.mark.ranks(4)
@pytest.mark.parametrize("impatient", ["recv", "barrier"])
def test_it_blames_the_rank_at_the_end_of_a_chain_of_transfers(comm, impatient):
    with comm.group(range(4)) as group:
        group.timeout = 30 if comm.rank else 0.3
        comm.barrier()
        if comm.rank < 3:
            with pytest.raises(distops.CollectiveTimeout) as caught:
                if comm.rank == 2:
                    group.send(np.ones(1 << 20), 3)
                elif comm.rank or impatient == "recv":
                    group.recv(comm.rank + 1)
                else:
                    group.barrier()
            assert caught.value.ranks == [3]
        comm.barrier()
