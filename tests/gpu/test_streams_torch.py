"""CUDA tensors go on PyTorch's stream. PyTorch has no double, so a small stand-in plays it."""

import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from support.rank_values import values

from distops.comm import extension

pytestmark = [pytest.mark.ranks(2), pytest.mark.double_only]


class Tensor:
    is_cuda, is_cpu, is_nested, layout = True, False, False, "strided"

    def __init__(self, array):
        self.array = array
        self.dtype, self.shape, self.itemsize = array.dtype, array.shape, array.itemsize
        self.detach = self.resolve_conj = self.resolve_neg = lambda: self
        self.is_conj = self.is_neg = lambda: False
        self.is_floating_point = lambda: array.dtype.kind == "f"
        self.is_contiguous = lambda: array.flags.c_contiguous
        self.get_device = lambda: array.device.id
        self.data_ptr = lambda: array.data.ptr
        self.device, self.users = f"cuda:{array.device.id}", []
        self.untyped_storage = lambda: self
        self.record_stream = lambda stream: self.users.append(stream.ptr)

    def set_(self, storage, start, shape, strides):
        start, steps = start * self.itemsize, [stride * self.itemsize for stride in strides]
        self.__init__(type(self.array)(shape, self.dtype, storage.array.data + start, steps))
        self.untyped_storage = lambda: storage
        return self


@pytest.fixture
def torch(gpu, monkeypatch):
    """Each thread starts on the default stream, as in PyTorch."""
    selected = threading.local()

    def as_torch(stream):
        stream.cuda_stream = stream.ptr
        return stream

    @contextmanager
    def use(stream):
        earlier, selected.stream = getattr(selected, "stream", default), as_torch(stream)
        yield stream
        selected.stream = earlier

    def current_stream(device):
        return getattr(selected, "stream", default) if device == own else default

    def empty(length, dtype, device):
        with gpu.cuda.using_allocator(), gpu.cuda.Device(int(device.removeprefix("cuda:"))):
            made.append(Tensor(gpu.empty(length, dtype)))
        return made[-1]

    def external_stream(handle, device):
        return gpu.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    made = []
    own, default = gpu.cuda.runtime.getDevice(), as_torch(gpu.cuda.Stream(null=True))
    module = SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        nn=SimpleNamespace(Parameter=Tensor),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=id)),
        to_dlpack=lambda tensor: tensor.array,
        empty=empty,
        made=made,
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda device: current_stream(device).ptr),
        uint8="uint8",
        float32="float32",
        cuda=SimpleNamespace(
            is_initialized=lambda: True,
            device=gpu.cuda.Device,
            device_count=gpu.cuda.runtime.getDeviceCount,
            current_device=gpu.cuda.runtime.getDevice,
            current_stream=current_stream,
            stream=use,
            init=lambda: None,
            ExternalStream=external_stream,
        ),
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_tensors_use_torchs_stream_in_every_call(comm, gpu, rig, torch):
    x, total = Tensor(gpu.asarray(values(comm.rank))), values(0) + values(1)
    with torch.cuda.stream(gpu.cuda.Stream(non_blocking=True)) as stream, rig.watch() as watch:
        results = [
            comm.broadcast(None if comm.rank else x),
            comm.allreduce(x),
        ]
        results += [comm.allreduce(x, "avg"), comm.allreduce(x, out=x)]
        assert [call.stream for call in watch.nccl_calls] == [stream.ptr] * 4
        results.append(comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank))
    stream.synchronize()
    expected = [values(0), total, total / 2, total, total]
    np.testing.assert_array_equal([result.array.get() for result in results], expected)


def test_a_structure_of_both_libraries_is_ordered_on_both_streams(comm, gpu, rig, torch):
    late, finished = gpu.zeros(7, "float32"), gpu.asarray(values(comm.rank))
    release = threading.Event()
    with torch.cuda.stream(gpu.cuda.Stream(non_blocking=True)) as stream:
        rig.later(lambda: (release.wait(), gpu.copyto(late, finished)), stream)
        with rig.never_wait():
            comm.allreduce([finished, Tensor(late)])
        assert not gpu.cuda.get_current_stream().done
        release.set()
        stream.synchronize()
        assert gpu.cuda.get_current_stream().done


def test_pytorch_allocates_fresh_results(comm, gpu, torch):
    x, peer = Tensor(gpu.asarray(values(comm.rank))), 1 - comm.rank
    results = [
        *comm.allreduce([x, Tensor(x.array[:3])]),
        comm.broadcast(None if comm.rank else x),
        comm.sendrecv(x, peer, peer),
    ]
    assert all(result.untyped_storage() in torch.made for result in results)
    total = values(0) + values(1)
    for result, expected in zip(results, [total, total[:3], values(0), values(peer)], strict=True):
        np.testing.assert_array_equal(result.array.get(), expected)


class Step:
    def run(self, comm, torch, x):
        return comm.allreduce(x), torch.cuda.current_stream(x.get_device()).ptr


def test_a_submitted_call_has_the_own_stream_in_pytorch_too(comm, gpu, rig, torch):
    x, finished = Tensor(gpu.zeros(7, "float32")), gpu.asarray(values(comm.rank))
    release, seen, called = threading.Event(), [], threading.Event()
    caller, reader = (gpu.cuda.Stream(non_blocking=True) for _ in range(2))
    rig.later(lambda: (release.wait(), gpu.copyto(x.array, finished)), caller)
    with torch.cuda.stream(caller), rig.watch() as watch:
        future = comm.submit(Step().run, comm, torch, x)
        future.add_done_callback(
            lambda _: (seen.append(torch.cuda.current_stream(x.get_device()).ptr), called.set())
        )
        called.wait()
    with torch.cuda.stream(reader):
        result, own = future.result()
    assert (reader.done, gpu.cuda.get_current_stream().done) == (False, True)
    release.set()
    assert [watch.nccl_calls[0].stream, *seen] == [own] * 2
    assert own not in (caller.ptr, 0)
    assert (sorted(result.users), x.users) == ([caller.ptr, reader.ptr], [])
    np.testing.assert_array_equal(result.array.get(reader), values(0) + values(1))


def test_a_callback_makes_no_context_though_cupy_came_after_the_submit(
    comm, gpu, rig, torch, monkeypatch
):
    """PyTorch goes back to a device with no context only in its mind, until a stream is set."""
    mind, use = threading.local(), torch.cuda.stream

    def current():
        return getattr(mind, "device", gpu.cuda.runtime.getDevice())

    @contextmanager
    def device(index):
        earlier, mind.device = current(), gpu.cuda.Device(index).use().id
        yield
        mind.device = earlier

    @contextmanager
    def stream(chosen):
        earlier = current()
        with use(chosen):
            yield
        gpu.cuda.Device(earlier).use()

    class Late:
        def run(self, x):
            added.wait(60)

    x, added, called = Tensor(gpu.ones(1, "float32")), threading.Event(), threading.Event()
    torch.cuda.device, torch.cuda.stream = device, stream
    monkeypatch.setattr("cupy._devices.contexts", {comm.device_index})
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "cupy")
        future = comm.submit(Late().run, x)
    future.add_done_callback(lambda _: None)
    future.add_done_callback(lambda _: called.set())
    added.set()
    assert called.wait(60)
    assert rig.contexts() == [comm.device_index]


@pytest.fixture
def in_place():
    """Imported with the real PyTorch, so a test names this before the stand-in."""
    return import_module("distops.torch.in_place")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("call", ["all_gather", "gather", "scatter", "all_to_all_single"])
def test_the_backends_moves_are_one_launch(comm, in_place, gpu, torch, monkeypatch, call):
    def rows(rank):
        return np.stack([values(3 * rank + to) for to in range(3)])

    comm.allreduce(gpu.ones(1))
    nccl, launches, rank = gpu.cuda.nccl, [], comm.rank
    end = nccl.groupEnd
    monkeypatch.setattr(nccl, "groupEnd", lambda: (launches.append(nccl._group.depth), end()))
    x, out = gpu.asarray(rows(rank)), gpu.zeros_like(gpu.asarray(rows(rank)))
    sent, received = ([Tensor(each[at]) for at in range(3)] for each in (x, out))
    expected, root, nobody = np.stack([rows(src)[rank] for src in range(3)]), 1, [None] * 3
    if call == "all_gather":
        job = in_place.swap_blocks, sent[:1] * 3, received
        expected = np.stack([rows(src)[0] for src in range(3)])
    elif call == "gather":
        to_root = [None, sent[root], None]
        job = in_place.swap_blocks, to_root, received if rank == root else nobody, root
        expected *= rank == root
    elif call == "scatter":
        from_root = [None, received[root], None]
        job = in_place.swap_blocks, sent if rank == root else nobody, from_root, root
        expected[[0, 2]] = 0
    else:
        job = in_place.swap_rows, Tensor(x), [1] * 3, Tensor(out), [1] * 3
    extension.run(comm, call, *job)
    np.testing.assert_array_equal(out.get(), expected)
    assert launches.count(1) == 1
