"""Work that is pending on a real GPU: its order on a stream, and its end when a peer fails."""

import numpy as np
import pytest
from support.gpu import IS_REAL, run_job
from support.rank_values import values
from support.slow_kernel import slow_kernel

import distops

pytestmark = pytest.mark.skipif(not IS_REAL, reason="the double has tests of its own for these")

CALLS = {
    "nccl's sum": lambda comm, x: comm.allreduce(x, "avg"),
    "fold": lambda comm, x: comm.allreduce(x, "max"),
    "submitted": lambda comm, x: comm.submit(comm.allreduce, x).result(),
    "allgather": lambda comm, x: comm.allgather(x),
    "sendrecv": lambda comm, x: comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank),
    "local": lambda comm, x: distops.reduce(
        distops.elementwise(x, x, "prod"), "max", keepdims=True
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_queues_behind_a_slow_kernel_and_returns(comm, gpu, call):
    expected = call(comm, values(comm.rank))
    with gpu.cuda.Stream(non_blocking=True) as stream:
        x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
        call(comm, x).get()
        with slow_kernel():
            gpu.copyto(x, finished)  # on any other stream the call would read zeros
            result = call(comm, x)
            comm.barrier()
            assert not stream.done
        np.testing.assert_array_equal(result.get(), expected)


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
try:
    comm.close()
except distops.DistopsError as error:
    if not comm.rank:
        print(type(error).__name__, error.ranks, distops.reduce(cupy.arange(5)).get())
"""
PENDING = [
    "comm.allreduce(x)",
    "comm.allreduce(x, 'max')",
    "comm.sendrecv(x, *[1 - comm.rank] * 2)",
]


@pytest.mark.parametrize("call", PENDING)
def test_a_peer_that_is_killed_frees_the_survivors_gpu(tmp_path, cupy, call):
    body = STUCK.format(call=call, rank_0="", rank_1="os.kill(os.getpid(), 9)")
    assert run_job(tmp_path, body) == "PeerLostError [1] 10\n"


@pytest.mark.parametrize("call", PENDING)
def test_a_timeout_frees_the_gpu(tmp_path, cupy, call):
    wait = "while not os.path.exists(__file__ + '.freed'): time.sleep(0.01)"
    body = STUCK.format(call=call, rank_0="comm.timeout = 1", rank_1=wait)
    body = body.replace("try:", "open(__file__ + '.freed', 'w').close()\ntry:")
    assert run_job(tmp_path, body) == "CollectiveTimeout [] 10\n"
