"""What `submit` returns is a Future like any other, and no failure of one goes unseen."""

import asyncio
import gc
import time
from concurrent.futures import (
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    CancelledError,
    Future,
    ThreadPoolExecutor,
    as_completed,
    wait,
)

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import values

from distops import ANY_SOURCE, ANY_TAG, CollectiveTimeout, DistopsError, MismatchError

pytestmark = [pytest.mark.only_on("shm", "mpi", "fabric"), pytest.mark.ranks(2)]

LONG = 300_007  # more float32 values than any transport holds on their way


def test_wait_and_as_completed_take_them_beside_other_futures(comm):
    other, stock = 1 - comm.rank, Future()
    total, late = comm.submit(comm.allreduce, comm.rank + 1), comm.submit(comm.recv, other)
    assert isinstance(total, Future)
    assert wait([total, late, stock], return_when=FIRST_COMPLETED) == ({total}, {late, stock})
    failing = comm.submit(comm.allreduce, np.zeros(comm.rank + 1))
    assert wait([failing, late], return_when=FIRST_EXCEPTION) == ({failing}, {late})
    assert isinstance(failing.exception(), MismatchError)
    comm.barrier()
    comm.send(10 + comm.rank, other)
    stock.set_result(0)
    assert sorted(each.result() for each in as_completed([late, total, stock])) == [
        0,
        3,
        10 + other,
    ]


def test_wait_misses_no_call_that_ends_as_it_begins(comm):
    other = 1 - comm.rank
    for step in range(150):
        futures = comm.submit(comm.allreduce, step), comm.submit(comm.sendrecv, step, other, other)
        assert not wait(futures, 20).not_done
        assert [future.result(0) for future in futures] == [2 * step, step]


def test_asyncio_awaits_and_cancels_them(comm):
    async def main():
        other = 1 - comm.rank
        futures = comm.submit(comm.allreduce, comm.rank + 1), comm.submit(comm.recv, other)
        comm.submit(comm.send, 10 + comm.rank, other)
        assert await asyncio.gather(*map(asyncio.wrap_future, futures)) == [3, 10 + other]
        with pytest.raises(MismatchError):
            await asyncio.wrap_future(comm.submit(comm.allreduce, np.zeros(comm.rank + 1)))
        never = comm.submit(comm.recv, other)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(never), 0.01)
        await asyncio.sleep(0)
        assert never.cancelled()

    asyncio.run(main())
    comm.barrier()
    comm.close()


def test_a_call_goes_on_after_a_wait_for_it_has_timed_out(comm):
    with comm.group([0, 1]) as side:
        if comm.rank:
            side.barrier()
            comm.send(comm.allreduce(2), 0)
            return
        futures = comm.submit(comm.allreduce, 1), comm.submit(comm.recv, 1)
        for future in futures:
            for seconds in (0, 0.01):
                for read in (future.result, future.exception):
                    with pytest.raises(TimeoutError) as raised:
                        read(timeout=seconds)
                    assert not isinstance(raised.value, DistopsError)
            assert not future.done()
        side.barrier()
        assert [future.result(20) for future in futures] == [3, 3]


def test_calls_finish_while_their_caller_only_sleeps_or_polls(comm):
    other, x, out = 1 - comm.rank, np.array([comm.rank + 1]), np.zeros(1, int)
    comm.submit(comm.allreduce, x, out=x)
    comm.submit(comm.sendrecv, np.array([7]), other, other, out=out)
    while (x[0], out[0]) != (3, 7):
        time.sleep(0.001)
    for future in comm.submit(comm.allreduce, 1), comm.submit(comm.sendrecv, 2, other, other):
        while not future.done():
            pass
        assert future.result() == 2


def test_the_helper_goes_on_after_a_submit_while_it_was_at_work(comm):
    time.sleep(0.06 * comm.rank)
    first = comm.submit(comm.barrier)
    time.sleep(0.02)  # on rank 0 the helper is now inside it
    assert not wait([first, comm.submit(comm.barrier)], 5).not_done
    time.sleep(0.02)
    assert not wait([comm.submit(comm.barrier)], 5).not_done


def test_several_threads_wait_for_the_same_calls(comm):
    other, futures = 1 - comm.rank, []
    time.sleep(0.02 * comm.rank)
    for step in range(20):
        futures += comm.submit(comm.allreduce, step), comm.submit(comm.sendrecv, step, other, other)
    expected = [each for step in range(20) for each in (2 * step, step)]
    with ThreadPoolExecutor(3) as pool:
        reads = pool.map(lambda by: [f.result() for f in futures[::by]][::by], (1, -1, 1))
        assert list(reads) == [expected] * 3


def test_a_receive_can_be_cancelled_until_it_is_matched(comm):
    if comm.rank:
        comm.barrier()
        for tag in (1, 2):
            comm.send(np.array([tag]), 0, tag=tag)
        return
    out, called = np.zeros(1, int), []
    first = comm.submit(comm.recv, ANY_SOURCE, tag=ANY_TAG, out=out)
    second = comm.submit(comm.recv, ANY_SOURCE, tag=ANY_TAG)
    first.add_done_callback(called.append)
    assert (second.src, second.tag) == (None, None)
    assert first.cancel() and first.cancel() and first.cancelled() and first.done()
    assert (called, wait([first]).done) == ([first], {first})
    for read in (first.result, first.exception):
        with pytest.raises(CancelledError):
            read()
    comm.barrier()
    assert comm.recv(1, tag=2).tolist() == [2]
    assert not second.cancel()
    assert (second.result().tolist(), second.src, second.tag, out.tolist()) == ([1], 1, 1, [0])


def test_a_cancel_that_races_with_the_message_loses_nothing(comm):
    for step in range(40):
        x = values(LONG if step % 2 else 3, seed=step)
        comm.barrier()
        if comm.rank:
            comm.send(x, 0)
            continue
        out = np.zeros_like(x)
        future = comm.submit(comm.recv, 1, out=out)
        time.sleep(step * 1e-5)
        if future.cancel():
            assert not out.any()
            comm.recv(1, out=out)
        else:
            future.result()
        assert_result(out, x, step)


def test_the_deadline_of_a_receive_starts_when_somebody_waits(comm):
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            group.timeout = 0.15
            served, unserved = (group.submit(group.recv, 1, tag=tag) for tag in (1, 2))
            time.sleep(0.25)
            assert not unserved.done()
        comm.barrier()
        if comm.rank:
            group.send(11, 0, tag=1)
        comm.barrier()
        if comm.rank == 0:
            assert served.result() == 11
            start = time.monotonic()
            assert wait([unserved], 20).done
            assert time.monotonic() - start > 0.1
            assert isinstance(unserved.exception(), CollectiveTimeout)
        comm.barrier()


def test_close_raises_the_first_failure_that_nobody_read(comm):
    x = np.zeros(comm.rank + 1)
    with pytest.raises(MismatchError, match="scan") as raised, comm.group([0, 1]) as group:
        group.submit(group.allreduce, x).exception()
        scan = group.submit(group.scan, x)
        group.barrier()
        wait([scan], return_when="FIRST_EXCEPTION")  # which looks at the error, and is no reading
        del scan
        wait([group.submit(group.send, x, 2)])
        gc.collect()
    assert "1 more failed unread" in "".join(raised.value.__notes__)
    assert group.closed
    group.close()
    comm.close()


def test_close_raises_nothing_that_the_program_has_had_or_caused(comm):
    x, seen = np.zeros(comm.rank + 1), []
    with comm.group([0, 1]) as group:
        future = group.submit(group.allreduce, x)
        future.add_done_callback(lambda done: seen.append(type(done.exception())))
        assert group.submit(group.recv, 1 - comm.rank).cancel()
    assert seen == [MismatchError]
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            group.timeout = 0.05
            group.submit(group.recv, 1)
            group.submit(group.barrier)
            with pytest.raises(CollectiveTimeout):
                group.barrier()
        comm.barrier()
    with pytest.raises(KeyError), comm.group([0, 1]) as group:
        group.submit(group.recv, 1 - comm.rank)
        raise KeyError
    assert_usable(comm)
    comm.close()


@pytest.mark.parametrize("call", ["recv", "probe", "recv_object", "barrier"])
def test_close_ends_another_threads_wait(comm, call):
    group = comm.group([0, 1])
    if comm.rank == 0:
        with ThreadPoolExecutor(1) as pool:
            listener = pool.submit(getattr(group, call), *[1] * (call != "barrier"))
            time.sleep(0.05)
            group.close()
            error = listener.exception(10)
        assert isinstance(error, DistopsError) and not isinstance(error, CollectiveTimeout)
    comm.barrier()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_unfinished_as_completed_may_be_collected_with_its_futures(comm):
    futures = [comm.submit(comm.recv, comm.rank, tag=tag) for tag in range(2)]
    comm.submit(comm.send, 1, comm.rank).result()
    circle = [as_completed(futures)]
    circle.append(circle)
    assert next(circle[0]).result() == 1
    assert futures[1].cancel()
    del futures, circle
    gc.collect()
