"""CUDA tensors go on PyTorch's stream. PyTorch has no double, so a small stand-in plays it."""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from support.rank_values import values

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

    own, default = gpu.cuda.runtime.getDevice(), as_torch(gpu.cuda.Stream(null=True))
    module = SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        nn=SimpleNamespace(Parameter=Tensor),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=id)),
        from_dlpack=Tensor,
        to_dlpack=lambda tensor: tensor.array,
        empty_like=lambda tensor: Tensor(gpu.empty_like(tensor.array)),
        cuda=SimpleNamespace(
            is_initialized=lambda: True,
            device=gpu.cuda.Device,
            device_count=gpu.cuda.runtime.getDeviceCount,
            current_device=gpu.cuda.runtime.getDevice,
            current_stream=current_stream,
            stream=use,
        ),
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_tensors_use_torchs_stream_in_every_call(comm, gpu, rig, torch):
    x, total = Tensor(gpu.asarray(values(comm.rank))), values(0) + values(1)
    with torch.cuda.stream(gpu.cuda.Stream(non_blocking=True)) as stream, rig.watch() as watch:
        results = [
            comm.broadcast(None if comm.rank else x),
            comm.submit(comm.allreduce, x, "avg").result(),
            comm.allreduce(x),
        ]
        results += [comm.allreduce(x, "avg"), comm.allreduce(x, out=x)]
        assert [call.stream for call in watch.nccl_calls] == [stream.ptr] * 5
        results.append(comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank))
    stream.synchronize()
    expected = [values(0), total / 2, total, total / 2, total, total]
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
