"""How work that is pending on a GPU ends when a peer fails, or when its own rank returns."""

import sys
import time
from contextlib import nullcontext

import pytest
from support.gpu import IS_REAL, IS_THOROUGH, finished_job, run_job
from support.rank_values import values
from support.slow_kernel import slow_kernel

import distops
from benchmarks.gpu.sharing import nccl_settings
from distops.comm import extension

# Rank 1's GPU never gets to the call, so NCCL's kernel spins on rank 0's.
STUCK = """
from contextlib import nullcontext
from support.slow_kernel import slow_kernel
{call}
cupy.cuda.Device().synchronize()
with slow_kernel() if comm.rank else nullcontext():
    {call}
    comm.barrier()
    if comm.rank:
        comm.recv(0)
        {rank_1}
    else:
        assert not cupy.cuda.get_current_stream().done
        comm.send(0, 1)
        {rank_0}
        cupy.cuda.Device().synchronize()
        print("synchronised", flush=True)
open(__file__ + ".freed", "w").close()
try:
    comm.close()
except distops.DistopsError as error:
    if not comm.rank:
        print(type(error).__name__, error.ranks, cupy.arange(5).sum().get())
"""
KILL = "os.kill(os.getpid(), 9)"
CALLS = ["comm.allreduce(x)", "comm.sendrecv(x, *[1 - comm.rank] * 2)"]
CALLS += ["comm.submit(comm.allreduce, x).result()"] * IS_THOROUGH


def test_work_that_a_dead_peer_leaves_unfinished_ends_the_process(tmp_path, cupy):
    job = finished_job(tmp_path, STUCK.format(call=CALLS[0], rank_0="", rank_1=KILL))
    assert job.returncode != 0
    assert job.stdout == ""
    assert "PeerLostError: a GPU call on rank 0: rank 1 died" in job.stderr
    assert "set DISTOPS_RECOVER_GPUS=1" in job.stderr


@pytest.mark.parametrize("call", CALLS[not IS_THOROUGH :])
def test_a_rank_that_recovers_gets_its_gpu_back_after_a_death(tmp_path, cupy, recovering, call):
    body = STUCK.format(call=call, rank_0="", rank_1=KILL)
    assert run_job(tmp_path, body) == "synchronised\nPeerLostError [1] 10\n"


@pytest.mark.parametrize("call", CALLS[: None if IS_THOROUGH else 1])
def test_a_rank_that_recovers_gets_its_gpu_back_after_a_timeout(tmp_path, cupy, recovering, call):
    wait = "while not os.path.exists(__file__ + '.freed'): time.sleep(0.01)"
    body = STUCK.format(call=call, rank_0="comm.timeout = 0.2", rank_1=wait)
    assert run_job(tmp_path, body) == "synchronised\nCollectiveTimeout [] 10\n"


@pytest.mark.skipif(
    sys.version_info[:2] == (3, 12) and not IS_REAL, reason="the double's streams are threads"
)
def test_an_exit_handler_may_make_the_first_call_though_python_starts_no_thread(tmp_path, cupy):
    body = """
import atexit
start = getattr(threading, "_start_new_thread", None)

def start_as_3_12(bootstrap, arguments):
    if bootstrap.__self__.name.startswith("distops"):
        raise RuntimeError("can't create new thread at interpreter shutdown")
    start(bootstrap, arguments)

@atexit.register
def last():
    threading._start_new_thread = start_as_3_12
    print(comm.allreduce(x).get().tolist())
"""
    assert run_job(tmp_path, body) == "[3.0, 20.0]\n" * 2


def test_a_rank_of_spawn_that_returns_finishes_its_work(cupy):
    def rank(comm):
        import os
        import threading
        from contextlib import ExitStack

        import cupy

        from distops.comm import shutdown

        if cupy.cuda.runtime.getDeviceCount() < comm.size:
            os.environ.update(nccl_settings(comm.rank))
        cupy.cuda.Device(comm.device_index).use()
        x, lag = cupy.asarray(values(comm.rank)), ExitStack()
        comm.allreduce(x).get()
        if not comm.rank:
            return comm.allreduce(x).get().tolist()
        # Its GPU is further behind than a rank that fails would wait for.
        shutdown.HASTY_SECONDS = distops.transport.gpu.watchdog._GRACE_SECONDS = 0
        lag.enter_context(slow_kernel())
        comm.allreduce(x)
        threading.Timer(0.7, lag.close).start()
        return None

    assert distops.spawn(rank, 2, timeout=60) == [(values(0) + values(1)).tolist(), None]


@pytest.mark.ranks(2)
def test_a_calls_own_timeout_spares_earlier_work(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    comm.allreduce(x).get()
    with slow_kernel() if comm.rank else nullcontext():
        total = comm.allreduce(x)
        extension.with_timeout(comm, "pause", 0.01, lambda: time.sleep(0.2))
    assert total.get().tolist() == (values(0) + values(1)).tolist()
    comm.barrier()
