"""No failure leaves a rank inside NCCL, or a GPU spinning."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gpu import finished_job, run_job
from support.rank_values import values

import distops
from distops.transport.gpu import launch_order, rendezvous, watchdog
from distops.transport.gpu.launch_thread import LaunchThread
from distops.transport.gpu.nccl_channel import NcclChannel, enqueue_group
from distops.transport.gpu.promise import Promise

pytestmark = pytest.mark.double_only


def await_no_nccl(rig):
    deadline = time.monotonic() + 20
    while rig.communicators():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.005)


@pytest.fixture
def rig(rig):
    """With no NCCL communicator left of a group that an earlier test dropped."""
    await_no_nccl(rig)
    return rig


DEATH = """
from cupy import rig
for _ in range({earlier}):
    {call}
cupy.cuda.Device().synchronize()
comm.barrier()
try:
    with rig.before_nccl(lambda name: comm.rank and name == {during!r} and os._exit(9)):
        {call}
    cupy.cuda.Device().synchronize()
    comm.close()
except distops.PeerLostError as error:
    print(error.ranks, rig.communicators() if {earlier} else [])
"""


@pytest.mark.parametrize(
    ("call", "earlier", "during"),
    [
        ("comm.allreduce(x)", 0, "init"),
        ("comm.allreduce(x)", 0, "allReduce"),
        ("comm.allreduce(x)", 1, "allReduce"),
        ("comm.send(x, 0) if comm.rank else comm.recv(1)", 0, "init"),
        ("comm.send(x, 0) if comm.rank else comm.recv(1)", 1, "send"),
    ],
)
def test_a_death_inside_nccl_frees_the_peer(tmp_path, cupy, recovering, call, earlier, during):
    assert run_job(tmp_path, DEATH.format(call=call, earlier=earlier, during=during)) == "[1] []\n"


@pytest.mark.parametrize("option", ["--keep-going", pytest.param("--mpi", marks=pytest.mark.mpi)])
def test_a_rank_that_exits_finishes_its_enqueued_work(tmp_path, cupy, option):
    body = """
from cupy import rig
if comm.rank:
    rig.later(lambda: threading.main_thread().join())
result = comm.allreduce(x)
if not comm.rank:
    print(result.get().tolist())
"""
    assert run_job(tmp_path, body, option) == "[3.0, 20.0]\n"


def test_an_exception_that_leaves_work_unfinished_ends_the_process_with_both(tmp_path, cupy):
    body = """
from cupy import rig
from distops.transport.gpu import watchdog
watchdog._GRACE_SECONDS = 0
comm.allreduce(x).get()
try:
    with comm:
        if comm.rank:
            rig.later(threading.Event().wait)
        total = comm.allreduce(x)
        if comm.rank:
            raise KeyError("the first cause")
        print(total.get())
except KeyError:
    print("going on")
"""
    job = finished_job(tmp_path, body)
    assert (job.returncode, job.stdout) == (1, "")
    assert "KeyError: 'the first cause'" in job.stderr
    assert "a GPU call on rank 0: rank 1 was interrupted" in job.stderr


def test_aborted_work_that_no_call_has_reported_fails_the_job(tmp_path, cupy, recovering):
    body = """
from cupy import rig
comm.allreduce(x).get()
if comm.rank:
    with rig.before_nccl(lambda _: os._exit(9)):
        comm.allreduce(x)
comm.allreduce(x).get()
"""
    job = finished_job(tmp_path, body)
    assert job.returncode != 0
    assert "PeerLostError: a GPU call on rank 0: rank 1 died" in job.stderr


def test_a_thread_of_the_program_that_stays_inside_nccl_ends_it(tmp_path, cupy, recovering):
    body = """
from cupy import rig
from distops.transport.gpu import watchdog
watchdog._END_SECONDS = 0
comm.allreduce(x).get()
with rig.before_nccl(lambda _: os._exit(9) if comm.rank else threading.Event().wait()):
    comm.allreduce(x)
"""
    job = finished_job(tmp_path, body)
    assert job.returncode != 0
    assert "rank 0 ends, because a call is stuck inside NCCL" in job.stderr


def test_no_context_is_made_on_a_gpu_that_the_rank_does_not_use(tmp_path, cupy):
    body = """
from cupy import rig
comm.submit(comm.allreduce, x).result()
comm.submit(comm.sendrecv, x, 1 - comm.rank, 1 - comm.rank).result()
comm.close()
assert rig.contexts() == [comm.rank], rig.contexts()
"""
    run_job(tmp_path, body)


@pytest.mark.ranks(1)
def test_host_calls_make_no_context(comm, cupy, rig, monkeypatch):
    monkeypatch.setattr("cupy._devices.contexts", set())
    comm.submit(comm.barrier).result()
    assert rig.contexts() == []


@pytest.mark.ranks(1)
def test_close_reports_a_fault_on_the_device(comm, gpu, rig):
    with rig.fault():
        comm.allreduce(gpu.asarray(values(0)))
        with pytest.raises(distops.PeerLostError, match="cudaErrorIllegalAddress"):
            comm.close()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["allreduce", "broadcast"])
def test_a_call_that_blocks_after_a_pause_is_watched(comm, gpu, rig, call, monkeypatch):
    """NCCL waits for its peers on the host whenever a new size makes it choose a new algorithm."""

    def is_watched():
        return any(thread.name == "distops watchdog" for thread in threading.enumerate())

    monkeypatch.setattr("distops.transport.gpu.watchdog.LINGER_SECONDS", 0)
    x, seen = gpu.asarray(values(comm.rank)), []
    getattr(comm, call)(x).get()
    while is_watched():
        time.sleep(0.01)
    with rig.before_nccl(lambda _: seen.append(is_watched())):
        getattr(comm, call)(x)
    assert seen == [True]


@pytest.fixture
def stuck(comm):
    """A function that holds up rank 1 until the test is over."""
    over = threading.Event()
    yield lambda *_: comm.rank and over.wait()
    over.set()
    for thread in threading.enumerate():
        if thread.name == "distops NCCL":  # a start that was left behind, and can now end
            thread.join(5)


@pytest.fixture
def stuck_stream(comm, gpu, rig, recovering, stuck):
    """A stream with an allreduce that rank 1's GPU never gets to."""
    x = gpu.asarray(values(comm.rank))
    with gpu.cuda.Stream(non_blocking=True) as stream:
        rig.later(stuck)
        comm.allreduce(x)
    comm.barrier()
    return stream


@pytest.mark.ranks(2)
def test_a_timeout_ends_a_synchronise(comm, rig, stuck_stream):
    if comm.rank == 0:
        comm.timeout = 0.1
        stuck_stream.synchronize()
    with pytest.raises(distops.CollectiveTimeout, match=r"close on rank.*within 0.1 s"):
        comm.close()
    assert rig.communicators() == []


@pytest.mark.ranks(2)
def test_the_timeout_ends_a_start_that_hangs(comm, gpu, rig, stuck):
    def stall(name):
        if comm.rank == 0:
            comm.timeout = 0.1
        stuck()

    with rig.before_nccl(stall), pytest.raises(distops.CollectiveTimeout):
        comm.allreduce(gpu.asarray(values(comm.rank)))


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_start_that_hangs(comm, gpu, rig, stuck):
    def stall(name):
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        stuck()

    expected = distops.PeerLostError if comm.rank else KeyboardInterrupt
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with rig.before_nccl(stall), pytest.raises(expected):
            comm.allreduce(gpu.asarray(values(comm.rank)))
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.ranks(2)
def test_an_error_in_nccl_breaks_the_communicator_for_all(comm, rig, stuck_stream):
    if comm.rank == 0:
        rig.fail_async()
        stuck_stream.synchronize()
    cause = "rank 0" if comm.rank else "NCCL_ERROR_REMOTE_ERROR"
    with pytest.raises(distops.PeerLostError, match=cause) as caught:
        comm.barrier()
    assert caught.value.ranks == [0]


@pytest.mark.ranks(2)
def test_the_timeout_holds_while_the_driver_blocks(comm, gpu, rig, recovering):
    x, release = gpu.asarray(values(comm.rank)), threading.Event()
    comm.allreduce(x).get()
    try:
        with rig.before_query(release.wait):
            comm.allreduce(x)
            comm.barrier()
            comm.timeout = 0.1
            with pytest.raises(distops.CollectiveTimeout, match="close on rank"):
                comm.close()
    finally:
        release.set()


@pytest.mark.ranks(2)
def test_watching_work_spoils_no_graph_capture(comm, gpu, rig):
    x, queried = gpu.asarray(values(comm.rank)), threading.Event()
    with rig.capturing() as capture, rig.before_query(queried.set):
        comm.allreduce(x)
        comm.close()
        assert queried.is_set()
        assert not capture.is_spoilt
        gpu.cuda.runtime.eventQuery((event := gpu.cuda.Event()).ptr)
        assert capture.is_spoilt, event


@pytest.mark.ranks(2)
def test_nccl_is_not_aborted_under_a_running_call(comm, gpu, rig, recovering):
    x, release = gpu.asarray(values(comm.rank)), threading.Event()
    comm.allreduce(x).get()
    comm.barrier()

    def stall(_):
        comm.timeout = 0.1
        release.wait(60)

    with rig.watch() as watch:
        with rig.before_nccl(stall), pytest.raises(distops.CollectiveTimeout):
            comm.broadcast(x)
        comm.close()
        assert watch.endings == []
        release.set()
        await_no_nccl(rig)
    assert watch.endings == ["abort"]


@pytest.mark.ranks(2)
def test_only_ranks_that_close_together_destroy_nccl(comm, gpu, rig, monkeypatch):
    """A destroy that `close` has left behind keeps the device from other NCCL calls."""
    x = gpu.asarray(values(comm.rank))
    comm.allreduce(x).get()
    with rig.watch() as watch:
        with monkeypatch.context() as patch, comm.group([0, 1]) as group:
            group.allreduce(x).get()
            if comm.rank:
                comm.recv(0)  # until the peer has closed
            else:
                patch.setattr(watchdog, "_END_SECONDS", 0.05)
        if not comm.rank:
            while not watch.endings:
                time.sleep(0.005)
            assert not is_free(launch_order.order_of(comm.device_index).lock)
            comm.send(0, 1)
        with pytest.raises(KeyError), comm.group([0, 1]) as group:
            group.allreduce(x).get()
            raise KeyError
    assert watch.endings == ["abort" if comm.rank else "destroy", "abort"]


@pytest.mark.ranks(3)
def test_a_peer_that_has_left_does_not_abort_the_link_to_another(comm, gpu, rig, monkeypatch):
    x, line = gpu.asarray(values(comm.rank)), comm.group(range(3))
    if comm.rank:
        line.recv(comm.rank - 1).get()
    if comm.rank < 2:
        line.send(x, comm.rank + 1)
    monkeypatch.setattr(watchdog, "_END_SECONDS", 0)
    with rig.watch() as watch:
        for rank in range(3):
            if comm.rank == rank:
                line.close()
            comm.barrier()
        await_no_nccl(rig)
    assert watch.endings == [["destroy"], ["abort", "destroy"], ["abort"]][comm.rank]


@pytest.mark.ranks(2)
def test_exiting_with_0_inside_the_block_waits_for_the_work(comm, gpu, rig, monkeypatch):
    monkeypatch.setattr(type(comm)._drop, "__defaults__", (0,))  # a failing rank's patience
    monkeypatch.setenv(watchdog.RECOVER, "1")
    x = gpu.asarray(values(comm.rank))
    with pytest.raises(SystemExit), comm.group([0, 1]) as group:
        group.allreduce(x).get()
        rig.later(lambda: time.sleep(0.1))
        total = group.allreduce(x)
        sys.exit(0)
    assert total.get().tolist() == (values(0) + values(1)).tolist()


def is_free(lock):
    """For another thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: lock.acquire(timeout=0.1) and not lock.release()).result()


def interrupt_at(number):
    """Raise where Python runs signal handlers: as a function begins, and after a call of C."""
    places = itertools.count()

    def profile(frame, event, _):
        if event not in ("call", "c_return"):
            return
        while frame:  # the real CuPy is C
            if frame.f_globals["__name__"].startswith(("cupy", "weakref")):
                return
            frame = frame.f_back
        if next(places) == number:
            raise KeyboardInterrupt

    sys.setprofile(profile)


@pytest.mark.ranks(1)
def test_ctrl_c_at_any_point_of_a_launch_leaves_the_device_usable(comm, gpu):
    dog, order = watchdog.Watchdog(comm._transport, None), launch_order.order_of(0)
    channel, x = NcclChannel(dog, LaunchThread(dog), 0, 0, 1), gpu.ones(1, "float32")
    channel.name, nccl = gpu.cuda.nccl.get_unique_id(), gpu.cuda.nccl

    def launch():
        channel.take_turn(channel.draw())
        channel.call("allReduce", x, x, 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM)
        enqueue_group(None, [], 0)
        channel.end_turn()

    launch()
    for number in itertools.count():
        try:
            interrupt_at(number)
            launch()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        for ticket in list(dog._tickets):  # as it does once the communicator is broken
            dog.give_back(ticket)
        assert is_free(order.lock) and is_free(launch_order.changed), number
        assert not (order.tickets or dog._running or nccl._group.depth), number
    assert number > 20  # or the profiler saw no launch
    dog.close(0)


def test_ctrl_c_in_a_transfer_is_raised_only_where_it_came():
    def steps(awaited):
        yield awaited
        raise KeyboardInterrupt

    start, first, launched, second = (Promise() for _ in range(4))
    rendezvous._drive(steps(start), first)
    with pytest.raises(KeyboardInterrupt):
        start.finish()

    def later():
        yield launched
        yield first

    rendezvous._drive(later(), second)
    with ThreadPoolExecutor(1) as launch_thread:
        assert launch_thread.submit(launched.finish).exception() is None
    assert second.exception() is first.exception()


@pytest.mark.ranks(2)
def test_a_group_that_is_dropped_finishes_its_work_and_frees_nccl_alone(comm, gpu, rig):
    with rig.watch() as watch:
        total = comm.group([0, 1]).allreduce(gpu.asarray(values(comm.rank)))
        await_no_nccl(rig)
    assert watch.endings == ["abort"]
    assert total.get().tolist() == (values(0) + values(1)).tolist()
