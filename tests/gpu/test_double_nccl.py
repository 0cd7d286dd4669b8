"""The double's NCCL has NCCL's arithmetic, refusals and ways of waiting."""

import importlib
import threading

import numpy as np
import pytest

pytestmark = pytest.mark.double_only


@pytest.fixture
def nccl(cupy):
    return importlib.import_module("cupy.cuda.nccl")


def join(nccl, comm):
    name = comm.broadcast(np.frombuffer(nccl.get_unique_id(), np.uint8)).tobytes()
    return nccl.NcclCommunicator(comm.size, name, comm.rank)


@pytest.fixture
def ring(cupy, nccl, comm):
    cupy.cuda.Device(comm.rank).use()
    ring = join(nccl, comm)
    yield ring
    comm.barrier()
    ring.abort()


def allreduce(cupy, ring, values, datatype, op):
    x = cupy.asarray(values)
    ring.allReduce(x.data.ptr, x.data.ptr, x.size, datatype, op, 0)
    return x.tolist()


@pytest.mark.ranks(3)
def test_its_arithmetic_breaks_the_rules_that_nccl_breaks(cupy, nccl, ring, comm):
    halves = np.full(3, [2048, 1, 1][comm.rank], np.float16)
    assert allreduce(cupy, ring, halves, nccl.NCCL_FLOAT16, nccl.NCCL_SUM) == [2050, 2048, 2048]
    floats = np.array([[np.nan, 1.0, 2.0][comm.rank]])
    assert allreduce(cupy, ring, floats, nccl.NCCL_FLOAT64, nccl.NCCL_MAX) == [2]
    integers = np.array([[-1, -1, -3][comm.rank]])
    assert allreduce(cupy, ring, integers, nccl.NCCL_INT64, nccl.NCCL_AVG) == [-1]


@pytest.mark.ranks(3)
def test_each_call_moves_the_right_bytes(cupy, nccl, ring, comm):
    rank, rows, int64 = comm.rank, np.arange(9).reshape(3, 3) ** 2, nccl.NCCL_INT64
    x, gathered, share = cupy.asarray(rows[rank]), cupy.empty((3, 3), int), cupy.empty(1, int)
    copy, total, swapped = cupy.empty(3, int), cupy.zeros(3, int), cupy.empty(3, int)
    ring.allGather(x.data.ptr, gathered.data.ptr, 3, int64, 0)
    ring.reduceScatter(x.data.ptr, share.data.ptr, 1, int64, nccl.NCCL_SUM, 0)
    ring.broadcast(x.data.ptr, copy.data.ptr, 3, int64, 1, 0)
    ring.reduce(x.data.ptr, total.data.ptr, 3, int64, nccl.NCCL_SUM, 2, 0)
    nccl.groupStart()
    for peer in range(3):
        ring.recv(swapped[peer].data.ptr, 1, int64, peer, 0)
        ring.send(x[peer].data.ptr, 1, int64, peer, 0)
    nccl.groupEnd()
    assert gathered.tolist() == rows.tolist()
    assert share.item() == rows[:, rank].sum()
    assert copy.tolist() == rows[1].tolist()
    assert total.tolist() == (rows.sum(axis=0) * (rank == 2)).tolist()
    assert swapped.tolist() == rows[:, rank].tolist()


def test_bad_calls_are_refused(cupy, nccl, ring, comm):
    x, host = cupy.zeros(4), np.zeros(4)
    with cupy.cuda.Device(7):
        elsewhere = cupy.zeros(4)
    here, double = x.data.ptr, nccl.NCCL_FLOAT64
    attempts = [
        ("invalid type", ring.allReduce, (here, here, 4, 12, 0)),
        ("invalid reduction", ring.allReduce, (here, here, 4, double, 5)),
        ("not on device", ring.allReduce, (host.ctypes.data, here, 4, double, 0)),
        ("not on device", ring.allReduce, (elsewhere.data.ptr, here, 4, double, 0)),
        ("not on device", ring.allGather, (here, here, 4, double)),
        ("overlap", ring.allReduce, (here, here + 8, 3, double, 0)),
        ("invalid root or peer", ring.send, (here, 4, double, 2)),
        ("send to self", ring.send, (here, 4, double, comm.rank)),
    ]
    for reason, call, arguments in attempts:
        with pytest.raises(nccl.NcclError, match=reason):
            call(*arguments, 0)
    ring.destroy()
    with pytest.raises(nccl.NcclError, match="NULL"):
        ring.allReduce(here, here, 4, double, 0, 0)


def test_counts_that_differ_are_reported(cupy, nccl, ring, comm):
    with pytest.raises(nccl.NcclError, match="calls differ"):
        allreduce(cupy, ring, np.zeros(1 + comm.rank), nccl.NCCL_FLOAT64, nccl.NCCL_SUM)


def test_ranks_on_one_gpu_are_refused(nccl, comm):
    with pytest.raises(nccl.NcclError, match="Duplicate GPU"):
        join(nccl, comm)


def test_a_call_that_no_peer_joins_is_pending_until_an_abort(cupy, nccl, ring, comm):
    from cupy import rig

    assert allreduce(cupy, ring, np.ones(1), nccl.NCCL_FLOAT64, nccl.NCCL_SUM) == [2]
    if comm.rank == 0:
        x, stream = cupy.ones(1), cupy.cuda.Stream()
        with rig.watch() as watch:
            ring.allReduce(x.data.ptr, x.data.ptr, 1, nccl.NCCL_FLOAT64, 0, stream.ptr)
        assert (watch.syncs, [call.stream for call in watch.nccl_calls]) == ([], [stream.ptr])
        event = stream.record()
        ring.check_async_error()
        assert not event.done
        rig.fail_async()
        with pytest.raises(nccl.NcclError, match="REMOTE"):
            ring.check_async_error()
        threading.Thread(target=ring.abort).start()
        event.synchronize()
        assert x.item() == 1


def test_nothing_may_be_called_under_another_threads_call(cupy, nccl, ring, comm, rig):
    other, x = join(nccl, comm), cupy.ones(1)
    arguments = x.data.ptr, x.data.ptr, 1, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, 0
    inside, release = threading.Event(), threading.Event()
    with rig.before_nccl(lambda _: (inside.set(), release.wait())):
        thread = threading.Thread(target=ring.allReduce, args=arguments)
        thread.start()
        inside.wait()
    try:
        with pytest.raises(nccl.NcclError, match="two threads call NCCL at once"):
            other.allReduce(*arguments)
        for end in ring.abort, ring.destroy, other.abort:
            with pytest.raises(nccl.NcclError, match="under another thread's running call"):
                end()
    finally:
        release.set()
        thread.join()
    assert x.item() == 2
    other.abort()


@pytest.mark.parametrize("has_two_streams", [False, True])
def test_launches_in_different_orders_are_refused(cupy, nccl, ring, comm, has_two_streams):
    rings, x = [ring, join(nccl, comm)], cupy.ones(2)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def launch(order):
        for at in order:
            pointer, stream = x[at].data.ptr, streams[at * has_two_streams]
            rings[at].allReduce(pointer, pointer, 1, nccl.NCCL_FLOAT64, 0, stream.ptr)
        cupy.cuda.Device().synchronize()

    launch([0, 1])
    with pytest.raises(nccl.NcclError, match="different orders"):
        launch([comm.rank, 1 - comm.rank])
    comm.barrier()
    rings[1].abort()


def test_destroy_waits_for_the_hosts_other_ranks(cupy, nccl, ring, comm):
    if comm.rank == 0:
        (thread := threading.Thread(target=ring.destroy)).start()
        thread.join(0.1)
        assert thread.is_alive()
    comm.barrier()
    ring.destroy() if comm.rank else thread.join()
