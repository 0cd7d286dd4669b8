"""Ranks launch the calls that they share in one order, and one thread at a time on a device."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.rank_values import values

import distops

pytestmark = pytest.mark.ranks(2)


def total(n):
    return values(0, n) + values(1, n)


@pytest.mark.double_only
@pytest.mark.parametrize("last_blocks", [False, True])
def test_a_threads_collectives_on_two_groups_keep_its_order(comm, gpu, rig, last_blocks):
    """The first group's queue is held up, so that its call would otherwise come second."""
    x, y = (gpu.asarray(values(comm.rank, n)) for n in (4, 8))
    with comm.group([0, 1]) as first, comm.group([0, 1]) as second, rig.watch() as watch:
        first.submit(Sleeper().sleep)
        earlier = first.submit(first.allreduce, x)
        later = second.allreduce(y) if last_blocks else second.submit(second.allreduce, y).result()
        np.testing.assert_array_equal(later.get(), total(8))
        np.testing.assert_array_equal(earlier.result().get(), total(4))
    assert [call.count for call in watch.nccl_calls] == [4, 8]


class Sleeper:
    def sleep(self):
        time.sleep(0.1)

    def wait(self, began, release):
        began.set()
        release.wait(60)


def test_a_host_call_does_not_wait_for_another_groups_gpu_call(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    with comm.group([0, 1]) as other:
        if comm.rank:
            assert other.allreduce(comm.rank) == 1
        future = comm.submit(comm.allreduce, x)
        if not comm.rank:
            assert other.allreduce(comm.rank) == 1
        np.testing.assert_array_equal(future.result().get(), total(7))


def test_ranks_that_submit_to_two_groups_in_opposite_orders_are_told(comm, gpu):
    x, groups = gpu.asarray(values(comm.rank)), [comm.group([0, 1]) for _ in range(2)]
    made = [each.submit(each.allreduce, x) for each in groups[:: 1 - 2 * comm.rank]]
    # A rank's second call may get through, once its first has failed.
    errors = comm.allgather_object([type(future.exception()) for future in made])
    assert distops.DeadlockError in errors[0] + errors[1]
    for each in groups:
        each.close()


def test_a_call_behind_one_that_never_runs_times_out(comm, gpu):
    x, release = gpu.asarray(values(comm.rank)), threading.Event()
    with comm.group([comm.rank]) as first, comm.group([comm.rank]) as second:
        first.submit(Sleeper().wait, began := threading.Event(), release)
        first.submit(first.allreduce, x)
        began.wait()
        second.timeout = 0.1
        try:
            with pytest.raises(distops.CollectiveTimeout, match=r"allreduce on.*submitted earlier"):
                second.allreduce(x)
        finally:
            release.set()


def test_threads_and_transfers_need_no_order_of_the_programs(comm, gpu):
    """On one stream and from their first calls, where any disagreement would deadlock."""
    device, peer = comm.device_index, 1 - comm.rank

    def work(group, n):
        gpu.cuda.Device(device).use()
        x = gpu.asarray(values(comm.rank, n))
        for step in range(8):
            time.sleep(0.002 * ((step + n + comm.rank) % 2))
            swap = group.submit(group.sendrecv, x, peer, peer)
            np.testing.assert_array_equal(group.allreduce(x).get(), total(n))
            np.testing.assert_array_equal(swap.result().get(), values(peer, n))

    with comm.group([0, 1]) as other, ThreadPoolExecutor() as pool:
        list(pool.map(work, (comm, other), (4, 5)))


@pytest.mark.double_only
@pytest.mark.ranks(2, 3)
def test_a_ring_shifts_on_gpus_that_run_kernels_in_launch_order(comm, gpu, rig):
    x = gpu.asarray(values(comm.rank))
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.sendrecv(x, right, left).get()
    with rig.one_queue(), rig.watch() as watch:
        for _ in range(8):
            comm.barrier()  # or a send may be arranged before its peer is in the call
            np.testing.assert_array_equal(comm.sendrecv(x, right, left).get(), values(left))
    # A helper thread may overtake the caller, and launch one of the two first.
    assert (["recv", "send"] in map(sorted, watch.launches)) == (comm.size == 2)


def test_a_sendrecv_may_be_answered_by_a_recv_and_then_a_send(comm, gpu):
    if comm.rank:
        comm.send(gpu.asarray(2 * comm.recv(0).get()), 0)
    else:
        answer = comm.sendrecv(gpu.asarray(values(0)), 1, 1)
        np.testing.assert_array_equal(answer.get(), 2 * values(0))
