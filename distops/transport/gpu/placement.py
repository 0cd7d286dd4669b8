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
from distops.transport.gpu.streams import Found, Selection, gpu_leaves, is_foreign, mark, on_device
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

    def __init__(self, gpu: _Gpu, kind: Kind, arrays: Found, hint: Any) -> None:
        self._gpu, self._arrays = gpu, arrays
        self._channel: NcclChannel | None = None
        # Beside tensors the work goes on PyTorch's stream, so that PyTorch allocates their results.
        by_kind = {its: array for array, its in arrays}
        self._kind = "torch-cuda" if "torch-cuda" in by_kind else next(iter(by_kind), kind)
        if (first := by_kind.pop(self._kind, None)) is None:
            with on_device(choose_device(gpu, kind, hint, Selection())):
                first = cuda.load().empty(0)
        self.device = gpu.last_device = first.data.device_id
        self._background = this_thread.background
        if self._background:
            self._background.place(self.device, self._kind)
        else:
            free_dropped(self.device)
        self._others = [_stream_of(array, its) for its, array in by_kind.items()]
        self._selection = cuda.beside(first, self._kind)
        self._selection.__enter__()
        self._stream = cuda.load().cuda.get_current_stream()
        for other in self._others:
            self._stream.wait_event(mark(other))

    def engine(self, devices: bytes) -> Engine:
        engine = self._gpu.engine(devices, self.device)
        if isinstance(engine, Nccl) and engine.channel.size > 1:
            self._channel = engine.channel
        return engine

    def draw(self) -> bytes | None:
        """Return this rank's stamp, if the engine's calls need a turn: see launch_order.py."""
        return self._channel.draw() if self._channel else None

    def take_turn(self, stamps: list[bytes]) -> None:
        assert self._channel
        self._channel.take_turn(stamps)

    def end_turn(self) -> None:
        assert self._channel
        self._channel.end_turn()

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
                for other in self._others:
                    other.wait_event(mark())
                foreign = [array for array, kind in self._arrays if is_foreign(array, kind)]
                self._gpu.watchdog.follow(self.device, self._stream, (), foreign)
                if self._background:
                    self._background.note(self.device, self._kind, self._stream)
        finally:
            self._selection.__exit__(None, None, None)


def _parts(joined: Any, arrays: list[Any]) -> Iterator[tuple[Any, Any]]:
    end = 0
    for array in arrays:
        yield joined[end : (end := end + array.size)].reshape(array.shape), array


def _stream_of(array: Any, kind: Kind) -> Any:
    with cuda.beside(array, kind):
        return cuda.load().cuda.get_current_stream()
