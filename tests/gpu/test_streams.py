"""Calls are ordered on the caller's stream, never wait for it, and hold their buffers."""

import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from support.rank_values import values

pytestmark = [pytest.mark.ranks(2), pytest.mark.double_only]


@contextmanager
def slow_kernel(rig, work=lambda: None):
    """Occupy the current stream until the block ends, and then do `work` on it."""
    release = threading.Event()
    rig.later(lambda: (release.wait(), work()))
    try:
        yield
    finally:
        release.set()


@pytest.mark.parametrize("submitted", [False, True])
def test_allreduce_follows_a_slow_kernel_on_the_callers_stream(comm, gpu, rig, submitted):
    with gpu.cuda.Stream(non_blocking=True) as stream, rig.watch() as watch:
        for _ in range(2):  # the general route, then the express one
            x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
            watch.syncs.clear()
            with slow_kernel(rig, lambda x=x, finished=finished: gpu.copyto(x, finished)):
                result = comm.submit(comm.allreduce, x).result() if submitted else comm.allreduce(x)
                assert watch.syncs == []
            np.testing.assert_array_equal(result.get(), values(0) + values(1))
    assert [(call.name, call.stream) for call in watch.nccl_calls] == [
        ("allReduce", stream.ptr)
    ] * 2


def test_a_transfer_is_ordered_on_both_streams(comm, gpu, rig):
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    with gpu.cuda.Stream(non_blocking=True):
        with slow_kernel(rig, lambda: gpu.copyto(x, finished)):
            if comm.rank:
                comm.submit(comm.recv, 0, out=x).result()
            else:
                comm.send(x, 1)
        if comm.rank:
            np.testing.assert_array_equal(x.get(), values(0))
        else:
            x.fill(0)


def test_no_call_synchronises(comm, gpu, rig):
    x, peer = gpu.asarray(values(comm.rank, 8)), 1 - comm.rank
    with rig.watch() as watch:
        comm.allreduce({"x": x, "loss": 1.0}, "avg")
        comm.reduce(x, "max")
        comm.scan(x, exclusive=True)
        comm.reduce_extreme(x, 0, "argmax")
        comm.sendrecv(x, peer, peer)
        for call in comm.allgather, comm.gather, comm.broadcast, comm.scatter, comm.alltoall:
            call(x)
    assert watch.syncs == []


def test_buffers_live_until_the_work_is_done_and_close_waits_for_it(comm, gpu, rig):
    inputs = [gpu.asarray(values(comm.rank)) for _ in range(2)]
    alive = [weakref.ref(x) for x in inputs]
    with slow_kernel(rig):
        results = [comm.allreduce(inputs.pop()) for _ in range(2)]
        assert all(x() is not None for x in alive)
    comm.close()
    assert gpu.cuda.get_current_stream().done
    assert [x() for x in alive] == [None, None]
    assert rig.communicators() == []
    for result in results:
        np.testing.assert_array_equal(result.get(), values(0) + values(1))


def test_two_communicators_on_two_streams_do_not_wait_for_each_other(comm, gpu, rig):
    x = gpu.asarray(values(comm.rank))
    slow, quick = (gpu.cuda.Stream(non_blocking=True) for _ in range(2))
    with comm.group([1, 0]) as other, slow:
        with slow_kernel(rig):
            first = comm.allreduce(x)
            with quick:
                np.testing.assert_array_equal(other.allreduce(x).get(), values(0) + values(1))
        np.testing.assert_array_equal(first.get(), values(0) + values(1))


def test_a_stream_chosen_with_use_stays_current(comm, gpu):
    x, peer = gpu.asarray(values(comm.rank)), 1 - comm.rank
    with gpu.cuda.Stream.null:
        stream = gpu.cuda.Stream(non_blocking=True).use()
        for _ in range(2):  # the general route, then the express one
            comm.allreduce(x, "avg")
            assert gpu.cuda.get_current_stream() == stream
        comm.sendrecv(x, peer, peer)
        assert gpu.cuda.get_current_stream() == stream


def test_a_first_call_is_ordered_on_the_per_thread_stream(comm, gpu, rig):
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    with gpu.cuda.Stream(ptds=True):
        with slow_kernel(rig, lambda: gpu.copyto(x, finished)):
            result = comm.allreduce(x)
            comm.barrier()
        np.testing.assert_array_equal(result.get(), values(0) + values(1))
