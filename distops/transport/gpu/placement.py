"""Which device and stream a collective's GPU work goes on."""

from collections.abc import Iterator
from typing import Any, Protocol

from distops import cuda
from distops.arrays import Kind, copy, empty_on_gpu
from distops.dtypes import DType
from distops.transport.contract import Engine
from distops.transport.gpu.background import this_thread
from distops.transport.gpu.nccl import Nccl
from distops.transport.gpu.nccl_channel import NcclChannel
from distops.transport.gpu.own_streams import free_dropped
from distops.transport.gpu.streams import (
    Found,
    Selection,
    current_stream,
    gpu_leaves,
    is_foreign,
    mark,
    settle_on,
)
from distops.transport.gpu.watchdog import Watchdog


class _Gpu(Protocol):
    watchdog: Watchdog
    last_device: int

    def engine(self, devices: bytes, own: int) -> Engine: ...


def choose_device(gpu: _Gpu, kind: Kind, hint: Any, selection: Selection) -> int:
    """For a rank with no array: that of one in `hint`, else the selected one, else the last."""
    if kind == "torch-cuda":
        import torch

        torch.cuda.init()
    hinted = gpu_leaves(hint)
    return hinted[0].device if hinted else selection.device(kind) or gpu.last_device


class Placement:
    """Until `leave`, work goes on the arrays' device, in order with each one's library's stream."""

    channel: NcclChannel | None = None  # if the engine's calls need a turn: see launch_order.py
    _other: Any = None  # CuPy's stream, in a call on the arrays of both libraries

    def __init__(self, gpu: _Gpu, kind: Kind, device: int, arrays: Found, hint: Any) -> None:
        """`kind` and `device` are those of the arrays. With none, `device` is -1."""
        if device < 0:
            device = choose_device(gpu, kind, hint, Selection())
            settle_on(device)
        self._gpu, self._kind, self.device, self._arrays = gpu, kind, device, arrays
        gpu.last_device = device
        self._background = this_thread.background
        if self._background:
            self._background.place(device, kind)
        else:
            free_dropped(device)
        if kind == "torch-cuda" and any(its != kind for _, its in arrays):
            self._other = current_stream(device, "cupy")
        self._selection = cuda.selected(device, kind)
        self._selection.__enter__()
        if self._other:
            current_stream(device, "cupy").wait_event(mark(self._other))

    def engine(self, devices: bytes) -> Engine:
        engine = self._gpu.engine(devices, self.device)
        if isinstance(engine, Nccl) and engine.channel.size > 1:
            self.channel = engine.channel
        return engine

    def room_for(self, arrays: list[Any], dtype: DType) -> Any:
        return empty_on_gpu((sum(array.size for array in arrays),), dtype)

    def join(self, arrays: list[Any], dtype: DType) -> Any:
        joined = self.room_for(arrays, dtype)
        for part, array in _parts(joined, arrays):
            copy(part, array)
        return joined

    def spread(self, joined: Any, arrays: list[Any]) -> None:
        for part, array in _parts(joined, arrays):
            copy(array, part)

    def leave(self, has_succeeded: bool) -> None:
        try:
            if has_succeeded:
                if self._other:
                    self._other.wait_event(mark())
                foreign = [array for array, kind in self._arrays if is_foreign(array, kind)]
                if foreign or not self.channel:  # which follows its own launches
                    stream = current_stream(self.device, "cupy")
                    self._gpu.watchdog.follow(self.device, stream, (), foreign)
                if self._background:
                    stream = current_stream(self.device, "cupy")
                    self._background.note(self.device, self._kind, stream)
        finally:
            self._selection.__exit__(None, None, None)


def _parts(joined: Any, arrays: list[Any]) -> Iterator[tuple[Any, Any]]:
    end = 0
    for array in arrays:
        yield joined[end : (end := end + array.size)].reshape(array.shape), array
