"""No failure leaves a rank inside NCCL, or a GPU spinning."""

import os
import signal
import threading
import time

import pytest
from support.gpu import finished_job, run_job
from support.rank_values import values

import distops

pytestmark = pytest.mark.double_only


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
        while rig.communicators():
            time.sleep(0.01)
    assert watch.endings == ["abort"]


@pytest.mark.ranks(2)
def test_only_ranks_that_close_together_destroy_nccl(comm, gpu, rig):
    x = gpu.asarray(values(comm.rank))
    with rig.watch() as watch:
        with comm.group([0, 1]) as group:
            group.allreduce(x).get()
            if comm.rank:
                comm.recv(0)  # until the peer has closed
        if not comm.rank:
            comm.send(0, 1)
        with pytest.raises(KeyError), comm.group([0, 1]) as group:
            group.allreduce(x).get()
            raise KeyError
    assert watch.endings == ["abort" if comm.rank else "destroy", "abort"]
