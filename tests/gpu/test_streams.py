"""Blocking calls are ordered on the caller's stream, and never wait for it."""

import weakref
from functools import partial

import numpy as np
import pytest
from support.gpu import IS_REAL
from support.rank_values import values
from support.slow_kernel import slow_kernel

import distops

pytestmark = pytest.mark.ranks(2)

CALLS = {
    "nccl's sum": lambda comm, x: comm.allreduce(x),
    "submitted": lambda comm, x: comm.submit(comm.allreduce, x).result(),
    "allgather": lambda comm, x: comm.allgather(x),
    "sendrecv": lambda comm, x: comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank),
}
if IS_REAL:  # these launch kernels, which on the double wait on the host
    CALLS |= {
        "average": lambda comm, x: comm.allreduce(x, "avg"),
        "fold": lambda comm, x: comm.allreduce(x, "max"),
        "local": lambda comm, x: distops.reduce(
            distops.elementwise(x, x, "prod"), "max", keepdims=True
        ),
    }


@pytest.mark.parametrize("kind", ["non_blocking", "ptds"])
def test_a_call_queues_behind_a_slow_kernel_and_returns(comm, gpu, kind):
    for name, call in CALLS.items():
        expected = call(comm, values(comm.rank))
        with gpu.cuda.Stream(**{kind: True}) as stream:
            x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
            gpu.copyto(gpu.empty_like(x), finished)
            call(comm, x).get()
            # On any other stream the call would read zeros.
            with slow_kernel(partial(gpu.copyto, x, finished)):
                result = call(comm, x)
                comm.barrier()
                assert not stream.done, name
            np.testing.assert_array_equal(result.get(), expected, name)


def test_a_transfer_is_ordered_on_both_streams(comm, gpu):
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    gpu.copyto(gpu.empty_like(x), comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank))
    gpu.cuda.Device().synchronize()
    with gpu.cuda.Stream(non_blocking=True):
        with slow_kernel(lambda: gpu.copyto(x, finished)):
            if comm.rank:
                comm.submit(comm.recv, 0, out=x).result()
            else:
                comm.send(x, 1)
        if comm.rank:
            np.testing.assert_array_equal(x.get(), values(0))
        else:
            x.fill(0)


@pytest.mark.double_only
def test_no_call_synchronises(comm, gpu, rig):
    x, peer = gpu.asarray(values(comm.rank, 8)), 1 - comm.rank
    with rig.watch() as watch:
        comm.allreduce({"x": x, "loss": 1.0}, "avg")
        comm.reduce(x, "max")
        comm.scan(x, exclusive=True)
        comm.reduce_extreme(x, 0, "argmax")
        comm.reduce_exact({"x": x, "loss": 1.0}, op="avg")
        comm.sendrecv(x, peer, peer)
        for call in comm.allgather, comm.gather, comm.broadcast, comm.scatter, comm.alltoall:
            call(x)
    assert watch.syncs == []


def test_only_arrays_that_no_pool_orders_are_held_and_close_waits(comm, gpu):
    x, peer = gpu.asarray(values(comm.rank)), 1 - comm.rank
    comm.sendrecv(comm.allreduce(x), peer, peer).get()
    memory = gpu.cuda.UnownedMemory(x.data.ptr, x.nbytes, x)
    foreign = gpu.ndarray(x.shape, x.dtype, gpu.cuda.MemoryPointer(memory, 0))
    arrays = [foreign, x.copy(), x.copy()]
    del foreign
    with slow_kernel():
        arrays += comm.allreduce(arrays[0]), comm.allreduce(arrays[1])
        comm.send(arrays[2], 1) if comm.rank == 0 else arrays.append(comm.recv(0))
        alive = [weakref.ref(each) for each in arrays]
        arrays.clear()
        while any(each() is not None for each in alive[1:]):  # a thread of ours is letting go
            pass
        assert alive[0]() is not None
    comm.close()
    assert alive[0]() is None


@pytest.mark.double_only
def test_two_communicators_on_two_streams_do_not_wait_for_each_other(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    slow, quick = (gpu.cuda.Stream(non_blocking=True) for _ in range(2))
    with comm.group([1, 0]) as other, slow:
        with slow_kernel():
            first = comm.allreduce(x)
            with quick:
                np.testing.assert_array_equal(other.allreduce(x).get(), values(0) + values(1))
        np.testing.assert_array_equal(first.get(), values(0) + values(1))


def test_a_stream_chosen_with_use_stays_current(comm, gpu):
    x, peer = gpu.asarray(values(comm.rank)), 1 - comm.rank
    with gpu.cuda.Stream.null:
        stream = gpu.cuda.Stream(non_blocking=True).use()
        for _ in range(2):  # NCCL's first call is made in another thread
            comm.allreduce(x, "avg")
            assert gpu.cuda.get_current_stream() == stream
        comm.sendrecv(x, peer, peer)
        assert gpu.cuda.get_current_stream() == stream


@pytest.mark.double_only
def test_a_first_call_is_ordered_on_the_per_thread_stream(comm, gpu):
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    with gpu.cuda.Stream(ptds=True):
        with slow_kernel(lambda: gpu.copyto(x, finished)):
            result = comm.allreduce(x)
            comm.barrier()
        np.testing.assert_array_equal(result.get(), values(0) + values(1))
