"""What waits for whom, and for how long."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distops

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("world")]


def test_async_op_waits_for_no_peer_in_a_backward_pass_or_a_callback(comm):
    x, y, started = torch.ones(2, requires_grad=True), torch.tensor([comm.rank + 1]), []
    x.register_hook(lambda grad: started.append(dist.all_reduce(+grad, async_op=True).get_future()))
    returned = threading.Event()

    def again(_):
        started.append(dist.all_reduce(y, async_op=True).get_future())
        returned.set()

    if comm.rank:
        comm.barrier()
    (x * (comm.rank + 1)).sum().backward()
    if comm.rank == 0:
        started[0].add_done_callback(again)
        comm.barrier()
        assert returned.wait(20)
    comm.barrier()
    if comm.rank:
        again(None)
    assert started[0].wait()[0].tolist() == [3, 3]
    assert started[1].wait()[0].tolist() == [3]


def test_a_calls_own_timeout_spares_a_receive_that_is_waited_for(comm):
    x = torch.zeros(1)
    if comm.rank:
        time.sleep(0.5)
        dist.barrier()
        dist.send(x + 7, 0)
        return
    receiver = threading.Thread(target=dist.recv, args=(x, 1))
    receiver.start()
    time.sleep(0.45)
    dist.barrier(timeout=timedelta(seconds=0.4))
    receiver.join()
    assert x.item() == 7


@pytest.mark.parametrize("call", ["allreduce", "monitored_barrier"])
def test_any_call_may_have_a_timeout_of_its_own(comm, call):
    group = dist.new_group()
    if comm.rank == 0:
        opts = dist.AllreduceOptions()
        opts.asyncOp, opts.timeout = False, timedelta(milliseconds=50)
        arguments = ([torch.ones(1)], opts) if call == "allreduce" else (opts.timeout,)
        with pytest.raises(distops.CollectiveTimeout, match=r"0\.05 s") as caught:
            getattr(group, call)(*arguments)
        assert caught.value.ranks == [1]
    comm.barrier()


def test_a_monitored_barrier_names_the_late_rank_of_an_earlier_call(comm):
    group = dist.new_group()
    if comm.rank == 0:
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        with pytest.raises(distops.CollectiveTimeout, match=r"0\.05 s") as caught:
            group.monitored_barrier(timedelta(milliseconds=50))
        assert caught.value.ranks == [1]
    comm.barrier()


def test_a_deadlock_with_ddps_backward_pass_is_named(comm):
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    with pytest.raises(RuntimeError, match="wait for each other"):
        dist.barrier() if comm.rank else model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize("joins", [False, True, "in a future"])
def test_a_signal_ends_ddps_wait_for_a_peer(comm, joins):
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    if comm.rank == 0:
        earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        joined = model.join(divide_by_initial_world_size=False, enable=joins)
        with pytest.raises(KeyboardInterrupt), joined:
            if joins == "in a future":  # as a rank does that has run out of inputs
                model.process_group.allreduce(torch.ones(1)).get_future().wait()
            model(torch.ones(2)).sum().backward()
        signal.signal(signal.SIGUSR1, earlier)
        model.process_group.abort()
    comm.barrier()
