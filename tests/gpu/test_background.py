"""Submitted GPU calls run beside their caller's stream, which waits only once it needs to."""

import queue
import threading
import time
import weakref
from concurrent import futures
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from support.rank_values import values
from support.slow_kernel import slow_kernel

import distops
from distops.comm import extension

pytestmark = pytest.mark.ranks(2)

TOTAL = values(0) + values(1)


@pytest.fixture
def stream(comm, gpu):
    """A current stream that no other waits for. NCCL has connected, and the copy is loaded."""
    with gpu.cuda.Stream(non_blocking=True) as own:
        x = gpu.asarray(values(comm.rank))
        gpu.copyto(x, comm.allreduce(x))
        comm.broadcast(x)
        comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank).get()
        yield own


@contextmanager
def late_peer(comm, gpu):
    """Give an input that on rank 1 is ready only after the block, and so holds up rank 0's call."""
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    gpu.cuda.get_current_stream().synchronize()
    if comm.rank == 0:
        yield finished
        comm.send(0, 1, tag=99)
        return
    with slow_kernel(lambda: gpu.copyto(x, finished)):
        yield x
        comm.recv(0, tag=99)


def until_enqueued(future):
    """Wait without reading the future."""
    called = threading.Event()
    future.add_done_callback(lambda done: (done.result(), called.set()))
    assert called.wait(60)


def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def poll(future):
    while not future.done():
        pass


WAYS_TO_LEARN = {
    "result": lambda comm, future: future.result(),
    "result with a limit": lambda comm, future: future.result(60),
    "exception": lambda comm, future: future.exception(),
    "done": lambda comm, future: poll(future),
    "wait": lambda comm, future: futures.wait([future]),
    "as_completed": lambda comm, future: next(futures.as_completed([future])),
    "a later call": lambda comm, future: comm.barrier(),
}


def test_the_callers_stream_waits_only_once_the_program_learns_of_the_end(comm, gpu, stream):
    for way, learn in WAYS_TO_LEARN.items():
        with late_peer(comm, gpu) as x:
            future = comm.submit(comm.allreduce, x, out=x)
            until_enqueued(future)
            assert stream.done == (comm.rank == 0), way
            learn(comm, future)
            assert not stream.done, way
        np.testing.assert_array_equal(x.get(), TOTAL, way)


def submit_transfer(comm, x):
    return comm.submit(comm.send, x, 0) if comm.rank else comm.submit(comm.recv, 1)


CALLS = {
    "collective": (lambda comm, x: comm.submit(comm.allreduce, x), TOTAL),
    "no array": (
        lambda comm, x: comm.submit(comm.broadcast, x if comm.rank else None, root=1),
        values(1),
    ),
    "transfer": (submit_transfer, values(1)),
    "method": (lambda comm, x: comm.submit(Step(comm).run, [{"x": x}]), TOTAL),
}


class Step:
    def __init__(self, comm, own=None):
        self.comm, self.own = comm, own

    def run(self, batch=None):
        return self.comm.allreduce(self.own if batch is None else batch[0]["x"])


def test_every_result_orders_the_stream_that_is_current_then(comm, gpu, stream):
    for name, (submit, expected) in CALLS.items():
        readers = [gpu.cuda.Stream(non_blocking=True) for _ in range(2)]
        with late_peer(comm, gpu) as x:
            until_enqueued(future := submit(comm, x))
            assert stream.done == (comm.rank == 0), name
            for reader in readers:
                with reader:
                    result = future.result()
                assert not reader.done, name
            assert not stream.done, name
        with readers[1]:
            if result is not None:
                np.testing.assert_array_equal(result.get(), expected, name)


def test_a_method_with_arrays_of_its_own_runs_on_the_callers_stream(comm, gpu, stream):
    reader = gpu.cuda.Stream(non_blocking=True)
    with late_peer(comm, gpu) as x:
        future = comm.submit(Step(comm, x).run)
        with reader:
            result = future.result()
        assert not (reader.done or stream.done)
    with reader:
        np.testing.assert_array_equal(result.get(), TOTAL)


def test_a_method_with_no_array_follows_the_calls_before_it(comm, gpu, stream):
    class Reader:
        def is_free(self):
            return gpu.cuda.get_current_stream().done

    with late_peer(comm, gpu) as x:
        comm.submit(comm.allreduce, x, out=x)
        was_free = comm.submit(Reader().is_free).result()
    assert not was_free


def test_a_call_follows_a_method_with_no_array(comm, gpu, stream):
    x, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    submitted, running = threading.Event(), ExitStack()

    class Writer:
        def write(self):
            submitted.wait(60)
            running.enter_context(slow_kernel(lambda: gpu.copyto(x, finished)))

    with running:
        comm.submit(Writer().write)
        future = comm.submit(comm.allreduce, x)
        submitted.set()
        with gpu.cuda.Stream(non_blocking=True) as reader:
            future.result()
        time.sleep(0.1)  # in which the call would otherwise finish
        assert not reader.done
    np.testing.assert_array_equal(future.result().get(), TOTAL)


def test_a_transfers_callback_may_wait_for_a_gpu_transfer(comm, gpu, stream):
    x, peer, got = gpu.asarray(values(comm.rank)), 1 - comm.rank, queue.SimpleQueue()
    first = comm.submit(comm.recv, peer, tag=1)
    first.add_done_callback(lambda _: got.put(comm.sendrecv(x, peer, peer).get()))
    comm.barrier()
    comm.send(0, peer, tag=1)
    np.testing.assert_array_equal(got.get(timeout=20), values(peer))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_callback_runs_on_a_stream_that_follows_the_call(comm, gpu, stream, is_late):
    for name, (submit, expected) in CALLS.items():
        seen = []

        def note(done, seen=seen):
            seen.append((gpu.cuda.get_current_stream(), gpu.cuda.get_current_stream().done))

        with late_peer(comm, gpu) as x:
            future = submit(comm, x)
            if is_late:
                until_enqueued(future)
            future.add_done_callback(note)
            until_enqueued(future)
            while not seen:  # another thread may still be in it
                pass
        [(its_stream, was_done)] = seen
        assert (its_stream != stream, was_done) == (True, False), name
        if (result := future.result()) is not None:
            np.testing.assert_array_equal(result.get(), expected, name)


def test_a_call_does_not_wait_for_kernels_that_come_after_its_submit(comm, gpu, stream):
    x, reader, seen = gpu.asarray(values(comm.rank)), threading.Event(), []
    if comm.rank:
        comm.recv(0)
    future = comm.submit(comm.allreduce, x, out=x)
    with slow_kernel():
        if not comm.rank:
            comm.send(0, 1)  # only now can the call run
        future.add_done_callback(lambda _: (seen.append(x.get()), reader.set()))
        assert reader.wait(60)
    np.testing.assert_array_equal(seen, [TOTAL])


def test_a_submitted_call_holds_its_input_until_the_callers_stream_follows_it(comm, gpu, stream):
    for name in ("collective", "transfer"):
        inputs = [gpu.asarray(values(comm.rank))]
        alive = weakref.ref(inputs[0])
        with late_peer(comm, gpu):
            until_enqueued(future := CALLS[name][0](comm, inputs.pop()))
            assert (alive() is None) == (name == "transfer" and comm.rank == 0), name
            future.result()
            while alive() is not None:  # the thread that ran the call is letting go
                pass


def test_a_dropped_result_is_not_reused_under_a_kernel_that_may_read_it(comm, gpu, stream):
    x, other = gpu.asarray(values(comm.rank)), gpu.cuda.Stream(non_blocking=True)
    results = [comm.submit(comm.allreduce, x).result()]
    alive = weakref.ref(results[0])
    stream.synchronize()
    with slow_kernel():
        results.clear()
        while alive() is not None:
            comm.submit(comm.barrier).result()  # the queue lets go of the finished call
        with other:
            total = comm.submit(comm.allreduce, x).result()
        time.sleep(0.1)  # in which the call would otherwise finish
        assert not other.done
        comm.barrier()
    with other:
        np.testing.assert_array_equal(total.get(), TOTAL)


@pytest.mark.double_only
def test_dropped_results_are_freed_by_a_call_on_any_stream(comm, gpu, stream):
    x, peer = gpu.asarray(values(comm.rank)), 1 - comm.rank
    results = [comm.sendrecv(x, peer, peer), comm.submit(comm.allreduce, x).result()]
    memories = [weakref.ref(result.data.mem) for result in results]
    results.clear()
    comm.barrier()  # the queue lets go of the finished call
    with comm.group([comm.rank]) as other:
        until(lambda: other.allreduce(x).size and not any(memory() for memory in memories))


def test_a_send_frees_no_dropped_result_under_a_kernel(comm, gpu, stream):
    x, other = gpu.asarray(values(comm.rank)), gpu.cuda.Stream(non_blocking=True)
    if comm.rank:
        comm.send(x, 0)
        comm.recv(0).get()
        comm.send(x, 0)
        return
    results = [comm.recv(1)]
    alive = weakref.ref(results[0])
    with slow_kernel():
        results.clear()
        until(lambda: alive() is None)
        with other:
            comm.send(x, 1)
            comm.recv(1)
        time.sleep(0.1)  # in which the transfer would otherwise finish
        assert not other.done


@pytest.mark.double_only
def test_a_finished_call_keeps_no_stream_of_its_callers(comm, gpu):
    with gpu.cuda.Stream(non_blocking=True) as stream:
        x = gpu.asarray(values(comm.rank))
        comm.submit(comm.allreduce, x, out=x).result()
    alive = weakref.ref(stream)
    del stream
    comm.submit(comm.allreduce, x, out=x).result()  # the queue lets go of the first
    until(lambda: alive() is None)


def test_submit_waits_for_no_peer_and_a_transfer_for_no_collective(comm, gpu, stream):
    x = gpu.asarray(values(comm.rank))
    if comm.rank:
        np.testing.assert_array_equal(comm.recv(0).get(), values(0))
    future = comm.submit(comm.allreduce, x)
    if not comm.rank:
        comm.send(x, 1)
    np.testing.assert_array_equal(future.result().get(), TOTAL)


def test_an_engine_for_a_gpu_runs_on_the_own_stream_whatever_its_inputs(comm, gpu, stream):
    net = distops.Network()
    given = net.add_input("x", "float32", (7,))
    net.mark_output(net.add_dist_collective(given, "all_reduce", "sum"), "total")
    engine, streams = net.build(comm, device="cuda"), []
    extension.observe(
        comm, lambda *_: streams.append(gpu.cuda.get_current_stream()) or (lambda error: None)
    )
    result = comm.submit(engine.run, {"x": values(comm.rank)}).result()
    np.testing.assert_array_equal(result["total"].get(), TOTAL)
    assert [each in (stream, gpu.cuda.Stream.null) for each in streams] == [False]
