"""Nothing that a callback or a signal handler does hangs a rank or pairs the wrong calls."""

import random
import signal
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import values

from distops import DistopsError, PeerLostError

pytestmark = [pytest.mark.only_on("shm", "mpi", "fabric"), pytest.mark.ranks(2)]


@pytest.mark.parametrize("how", ["blocking", "submitted"])
def test_a_callbacks_collective_keeps_the_place_at_which_it_was_added(comm, how):
    own = random.Random(comm.rank)
    for _ in range(25):
        inner = []

        def callback(_, inner=inner):
            call = (comm.allgather, 30)
            inner.append(comm.submit(*call) if how == "submitted" else call[0](30))

        first, second = comm.submit(comm.allgather, 10), comm.submit(comm.allgather, 20)
        # On each rank, neither of them may be done by now, or one, or both.
        own.choice([first.result, second.result, first.done, lambda: time.sleep(0.002), int])()
        first.add_done_callback(callback)
        last = comm.submit(comm.allgather, 40)
        own.choice([last.result, lambda last=last: wait([last], 5).done.pop(), int])()
        comm.barrier()
        third = inner[0].result() if how == "submitted" else inner[0]
        results = first.result(), second.result(), third, last.result()
        assert [each.tolist() for each in results] == [[n, n] for n in (10, 20, 30, 40)]


def test_callbacks_that_submit_and_add_callbacks_are_finished_by_close(comm):
    totals = []

    def again(done):
        totals.append(done.result())
        if len(totals) < 20:
            comm.submit(comm.allreduce, len(totals)).add_done_callback(again)

    time.sleep(0.02 * comm.rank)
    comm.submit(comm.allreduce, 0).add_done_callback(again)
    comm.close()
    assert totals == list(range(0, 40, 2))


@pytest.mark.parametrize("first", ["collective", "transfer"])
def test_a_callback_may_wait_for_later_calls(comm, first):
    for read in (
        lambda future: future.result(),
        lambda future: future.result(20),
        lambda future: wait([future], 20).done.pop().result(),
    ):
        with comm.group([0, 1]) as side:
            if comm.rank:
                side.barrier()
                comm.barrier() if first == "collective" else comm.send(0, 0)
                comm.send(comm.allreduce(2), 0, tag=1)
                continue
            got, finished = [], threading.Event()

            def callback(_, read=read, got=got, finished=finished):
                got.extend(map(read, later))  # noqa: B023
                finished.set()

            call = (comm.barrier,) if first == "collective" else (comm.recv, 1)
            comm.submit(*call).add_done_callback(callback)
            later = comm.submit(comm.allreduce, 1), comm.submit(comm.recv, 1, tag=1)
            side.barrier()
            assert finished.wait(25)
            assert got == [3, 3]


def test_a_callback_that_another_adds_waits_for_its_own_future(comm):
    seen, x = [], np.array([comm.rank + 1])
    if comm.rank:
        comm.recv(0)
        comm.barrier()
        comm.allreduce(x)
        return
    first = comm.submit(comm.barrier)
    first.add_done_callback(lambda _: second.add_done_callback(lambda _: seen.append(x.tolist())))
    second = comm.submit(comm.allreduce, x, out=x)
    comm.send(0, 1)
    comm.close()
    assert seen == [[3]]


def test_a_thousand_callbacks_may_each_send_a_reply(comm):
    requests = range(1000)
    if comm.rank == 0:
        for _ in requests:
            comm.submit(comm.recv, 1).add_done_callback(lambda done: comm.send(done.result(), 1))
    comm.barrier()
    if comm.rank:
        for number in requests:
            comm.submit(comm.send, number, 0)
        assert sorted(comm.recv(0) for _ in requests) == list(requests)
    comm.close()


def test_transfers_move_while_the_programs_own_thread_runs_a_callback(comm):
    if comm.rank:
        comm.barrier()
        time.sleep(0.03)  # until rank 0's own thread waits
        comm.send(1, 0, tag=1)
        comm.send(comm.recv(0) + 1, 0, tag=2)
        return
    got, (first, second) = [], (comm.submit(comm.recv, 1, tag=tag) for tag in (1, 2))
    first.add_done_callback(lambda _: got.append(comm.send(1, 1) or second.result(5)))
    comm.barrier()
    first.result()
    comm.close()
    assert got == [2]


def test_a_callback_that_raises_stops_nothing(comm, caplog):
    order = []
    time.sleep(0.02 * comm.rank)
    future = comm.submit(comm.barrier)
    for callback in (lambda _: order.append(1), lambda _: 1 / 0, lambda _: order.append(2)):
        future.add_done_callback(callback)
    assert_usable(comm)
    assert order == [1, 2]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


@pytest.mark.parametrize("runner", ["helper", "caller"])
def test_sys_exit_in_a_callback_reaches_the_program_and_hangs_no_rank(comm, runner):
    with comm.group([0, 1]) as side, suppress(PeerLostError):
        group = comm.group([0, 1])
        if comm.rank:
            side.barrier()
            group.barrier()
            assert group.allreduce(1) == 2
            return
        called = threading.Event()
        group.submit(group.barrier).add_done_callback(lambda _: (called.set(), sys.exit(3)))
        side.barrier()
        assert runner == "caller" or called.wait(20)
        with pytest.raises(SystemExit, match="3"), group:
            assert group.allreduce(1) == 2


def test_a_callback_may_close_its_communicator(comm):
    for transfers in (False, True):
        group, closed, other = comm.group([0, 1]), threading.Event(), 1 - comm.rank
        time.sleep(0.02 * comm.rank)
        call = (group.sendrecv, 1, other, other) if transfers else (group.barrier,)
        future, later = group.submit(*call), group.submit(group.allreduce, 1)
        future.add_done_callback(
            lambda _, group=group, closed=closed: (group.close(), closed.set())
        )
        assert closed.wait(20)
        assert (group.closed, later.result(0)) == (True, 2)


@contextmanager
def signalled(handler, every=0.02):
    """Call `handler` at intervals, until it returns without a DistopsError."""
    is_due = True

    def handle(*_):
        nonlocal is_due
        if is_due:
            is_due = False
            try:
                handler()
            except DistopsError as error:
                assert "signal handler" in str(error)  # it came while the thread was inside MPI
                is_due = True

    usual = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, every, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


@pytest.mark.parametrize("during", ["recv", "barrier"])
def test_a_signal_handler_may_send(comm, during):
    if comm.rank:
        assert_result(comm.recv(0, tag=5), values(300_007))
        comm.send(1, 0) if during == "recv" else comm.barrier()
    else:
        with signalled(lambda: comm.send(values(300_007), 1, tag=5)):
            comm.recv(1) if during == "recv" else comm.barrier()
    assert_usable(comm)


def test_a_signal_handler_may_make_a_collective_during_a_transfer(comm):
    if comm.rank:
        comm.send(comm.allreduce(2), 0)
    else:
        totals = []
        with signalled(lambda: totals.append(comm.allreduce(1))):
            assert [comm.recv(1)] == totals == [3]


@pytest.mark.parametrize("submitted", [False, True])
def test_a_signal_handlers_collective_during_another_is_never_paired_with_it(comm, submitted):
    with comm.group([0, 1]) as side:
        if comm.rank:
            side.recv(0)
            assert comm.allreduce(2) == 3
        else:

            def handler():
                with pytest.raises(DistopsError, match="set a flag"):
                    comm.allreduce(1000)
                side.send(0, 1)

            with signalled(handler):
                assert (
                    comm.submit(comm.allreduce, 1).result() if submitted else comm.allreduce(1)
                ) == 3
    assert_usable(comm)


@pytest.mark.parametrize("during", ["recv", "barrier"])
def test_a_signal_handler_may_close(comm, during):
    group = comm.group([0, 1])
    if comm.rank == 0:
        with signalled(group.close), pytest.raises(DistopsError):
            group.recv(1) if during == "recv" else group.barrier()
        assert group.closed
    else:
        with pytest.raises(PeerLostError):
            group.recv(0)
    assert_usable(comm)


def test_signal_handlers_that_send_at_any_moment_of_busy_transfers_lose_nothing(comm):
    other, sent, is_inside = 1 - comm.rank, [], False
    inputs = [values(300_007, seed=rank) for rank in range(2)]

    def handle(*_):
        nonlocal is_inside
        if not is_inside:
            is_inside = True
            with suppress(DistopsError):
                comm.send(len(sent), other, tag=5)
                sent.append(len(sent))
            is_inside = False

    usual = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.002)
    try:
        for _ in range(60):
            future = comm.submit(comm.sendrecv, inputs[comm.rank], other, other)
            assert_result(comm.sendrecv(inputs[comm.rank], other, other, tag=1), inputs[other])
            assert_result(future.result(), inputs[other])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    theirs = comm.sendrecv(len(sent), other, other)
    assert theirs > 0
    assert [comm.recv(other, tag=5) for _ in range(theirs)] == list(range(theirs))
