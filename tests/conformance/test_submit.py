import sys
import threading
import time
import weakref
from concurrent.futures import Future, as_completed

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import every_rank, values

from distops import CollectiveTimeout, DistopsError, MismatchError, PeerLostError
from distops.comm import extension

LONG = 300_007  # more float32 values than any transport holds on their way


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 3)
def test_collectives_keep_their_order_however_each_rank_makes_them(comm):
    own_choices, outcomes = np.random.default_rng(comm.rank).random(120), []
    for step, choice in enumerate(own_choices):
        inputs = every_rank(comm.size, [1, 300, 40_000][step % 3], "int32", step)
        method, expected = (
            (comm.allreduce, sum(inputs)) if step % 2 else (comm.allgather, np.concatenate(inputs))
        )
        x = inputs[comm.rank]
        outcomes.append((comm.submit(method, x) if choice < 0.7 else method(x), expected))
    comm.barrier()
    for outcome, expected in outcomes:
        assert_result(outcome.result(0) if isinstance(outcome, Future) else outcome, expected)


@pytest.mark.ranks(2)
def test_a_queued_call_cannot_be_cancelled_and_holds_up_no_transfer(comm):
    x = np.array([comm.rank + 1])
    if comm.rank:
        assert comm.sendrecv(5, 0, 0) == 6
        comm.barrier()
        comm.allreduce(x, "prod", out=x)
    else:
        futures = comm.submit(comm.barrier), comm.submit(comm.allreduce, x, op="prod", out=x)
        assert not any(future.cancel() or future.done() for future in futures)
        assert comm.submit(comm.sendrecv, 6, 1, 1).result() == 5
        assert futures[1].result() is x
    assert x.tolist() == [2]


@pytest.mark.ranks(1, 3)
def test_transfers_progress_whatever_their_order(comm):
    pairs = [(peer, tag) for peer in range(comm.size) for tag in range(2)]
    receives = {comm.submit(comm.recv, peer, tag=tag): (peer, tag) for peer, tag in pairs}
    assert_usable(comm)
    for peer, tag in reversed(pairs):
        comm.submit(comm.send, values(LONG, seed=(comm.rank, peer, tag)), peer, tag=tag)
    for future in as_completed(receives):
        peer, tag = receives[future]
        assert_result(future.result(), values(LONG, seed=(peer, comm.rank, tag)))


@pytest.mark.ranks(2)
def test_a_later_transfer_finishes_while_an_earlier_one_waits(comm):
    if comm.rank:
        time.sleep(0.05)
        comm.send(values(LONG), 0, tag=2)
        comm.barrier()
        comm.send(1, 0, tag=1)
    else:
        earlier, later = (comm.submit(comm.recv, 1, tag=tag) for tag in (1, 2))
        assert_result(later.result(), values(LONG))
        assert not earlier.done()
        comm.barrier()
        assert earlier.result() == 1


@pytest.mark.ranks(2)
def test_submitted_and_blocking_transfers_share_one_order(comm):
    if comm.rank:
        comm.barrier()
        comm.submit(comm.send, values(LONG), 0)
        comm.send(np.array([2]), 0)
    else:
        unfit, first = comm.submit(comm.recv, 1, out=np.zeros(1)), comm.submit(comm.recv, 1)
        comm.barrier()
        assert comm.recv(1).tolist() == [2]
        assert_result(first.result(), values(LONG))
        assert str(unfit.exception()).startswith("recv on rank 0: out has dtype float64")


@pytest.mark.ranks(2)
def test_a_mismatch_names_the_line_that_submitted(comm):
    future, line = comm.submit(comm.allreduce, np.zeros(comm.rank + 1)), sys._getframe().f_lineno
    after = comm.submit(comm.allreduce, 1)
    with pytest.raises(MismatchError) as raised:
        future.result()
    assert str(raised.value).count(f"{__file__}:{line}\n") == 2
    assert after.result() == 2


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_bad_methods_raise_at_once_and_bad_arguments_in_the_future(comm):
    for method in ("allreduce", None, print, lambda: None):
        with pytest.raises(TypeError, match=f"^submit on rank {comm.rank}: method is "):
            comm.submit(method)
    with comm.group([comm.rank]) as alone, pytest.raises(ValueError, match="another communicator"):
        comm.submit(alone.barrier)
    with pytest.raises(ValueError, match="dst is 2"):
        comm.submit(comm.send, 0, 2).result()
    with pytest.raises(TypeError, match="'src'"):
        comm.submit(comm.recv).result()
    with pytest.raises(ValueError if comm.rank else MismatchError, match="root is 2"):
        comm.submit(comm.broadcast, 0, root=2 * comm.rank).result()
    assert_usable(comm)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_observers_see_the_calls_one_at_a_time_and_in_order(comm):
    seen = []

    def observer(name, first):
        seen.append(name)
        return lambda error: seen.append("done")

    extension.observe(comm, observer)
    time.sleep(0.05 * comm.rank)
    total, part = comm.submit(comm.allreduce, 1), comm.submit(comm.split, comm.rank)
    comm.barrier()
    assert seen == ["allreduce", "done", "split", "done", "barrier", "done"]
    assert (total.result(), part.result().world_ranks) == (2, [comm.rank])


@pytest.mark.ranks(2)
def test_close_waits_for_what_was_submitted_and_leaves_no_thread(comm):
    threads, other = set(threading.enumerate()), 1 - comm.rank
    time.sleep(0.1 * comm.rank)
    total = comm.submit(comm.allreduce, comm.rank + 1)
    swap = comm.submit(comm.sendrecv, values(LONG, seed=comm.rank), other, other)
    comm.close()
    assert total.result(0) == 3
    assert_result(swap.result(0), values(LONG, seed=other))
    assert set(threading.enumerate()) <= threads
    with pytest.raises(DistopsError, match=r"^submit on rank .* closed"):
        comm.submit(comm.barrier)


@pytest.mark.host_only("the arrays that it watches would not be the ones sent")
@pytest.mark.ranks(1)
def test_a_finished_transfer_lets_go_of_its_arrays_while_an_older_one_waits(comm):
    standing = comm.submit(comm.recv, 0, tag=1)
    x = np.zeros(3)
    held = weakref.ref(x)
    comm.submit(comm.recv, 0, out=x)
    comm.submit(comm.send, x, 0)
    del x
    comm.barrier()
    is_kept = held() is not None
    comm.send(5, 0, tag=1)
    assert (standing.result(), is_kept) == (5, False)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(3)
@pytest.mark.parametrize(("error", "culprit"), [(CollectiveTimeout, 1), (PeerLostError, 2)])
def test_only_the_peer_at_fault_is_blamed(comm, error, culprit):
    with comm.group(range(3)) as group:
        if comm.rank == 0:
            group.timeout = 0.2 if error is CollectiveTimeout else 30
            for future in [group.submit(group.recv, peer) for peer in (1, 2)]:
                assert (type(future.exception()), future.exception().ranks) == (error, [culprit])
        elif error is PeerLostError and comm.rank == culprit:
            group.close()
        comm.barrier()


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_an_exception_leaves_a_block_without_waiting(comm):
    group = comm.group([0, 1])
    if comm.rank:
        with group, pytest.raises(PeerLostError):
            group.recv(0)
    else:
        with pytest.raises(KeyError), group:
            futures = [group.submit(group.barrier) for _ in range(2)]
            futures += [group.submit(group.recv, 1) for _ in range(2)]
            raise KeyError
        assert [type(future.exception(0)) for future in futures] == [PeerLostError] * 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("error", [PeerLostError, CollectiveTimeout])
def test_a_failure_reaches_every_pending_call(comm, error):
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            group.timeout = 0.2 if error is CollectiveTimeout else 30
            unsendable = np.zeros(16 << 20, "uint8")  # more than the buffers of TCP take
            futures = [group.submit(group.recv, 1), group.submit(group.send, unsendable, 1)]
            futures += [group.submit(group.barrier) for _ in range(2)]
            for future in futures:
                assert (type(future.exception()), future.exception().ranks) == (error, [1])
        elif error is PeerLostError:
            group.close()
        comm.barrier()
