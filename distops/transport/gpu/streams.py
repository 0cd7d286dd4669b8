"""Which device and stream a call's GPU work goes on."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Protocol

from distops import cuda
from distops._core import walk
from distops.arrays import GPU_KINDS, Kind, as_array
from distops.dtypes import DType
from distops.transport.contract import Engine
from distops.transport.gpu.watchdog import Watchdog

Found = list[tuple[Any, Kind]]  # views and their kinds

_NOTHING = nullcontext()
_LARGE_BYTES = 1 << 20  # from here on, it is worth freeing finished buffers before making another


class _Gpu(Protocol):
    watchdog: Watchdog
    last_device: int

    def engine(self, devices: bytes, own: int) -> Engine: ...


def gpu_arrays(tree: Any) -> Found:
    """Return the GPU arrays in a nested argument. What is wrong with the rest is not said here."""
    found = []
    with suppress(TypeError, ValueError):
        for _, node in walk(tree, "x") if tree is not None else ():
            with suppress(TypeError, ValueError):
                found.append(as_array(node))
    return [each for each in found if each[1] in GPU_KINDS]


def mark() -> Any:
    """Return an event that passes when all that is now on the current stream is done."""
    event = cuda.load().cuda.Event(disable_timing=True)
    event.record(cuda.load().cuda.get_current_stream())
    return event


class Placement:
    """Until `leave`, work goes on the arrays' device, in order with each one's library's stream.

    With no array, the device is that of an array in `hint`, else the one that the thread has
    selected, else that of the communicator's last GPU call.
    """

    def __init__(self, gpu: _Gpu, kind: Kind, arrays: Found, hint: Any) -> None:
        self._gpu, self._arrays, self._cupy = gpu, arrays, cuda.load()
        first, kind = arrays[0] if arrays else _stand_in(gpu, kind, hint)
        self.device = gpu.last_device = first.data.device_id
        others = {its: array for array, its in arrays if its != kind}
        self._others = [_stream_of(array, its) for its, array in others.items()]
        if len(arrays) > 2 or not 0 < first.nbytes < _LARGE_BYTES:
            gpu.watchdog.make_room()
        self._selection = cuda.beside(first, kind)
        self._selection.__enter__()
        self._stream = self._cupy.cuda.get_current_stream()
        for other in self._others:
            with cuda.on_stream(other):
                event = mark()
            self._stream.wait_event(event)

    def engine(self, devices: bytes) -> Engine:
        return self._gpu.engine(devices, self.device)

    def room_for(self, arrays: list[Any], dtype: DType) -> Any:
        return self._cupy.empty(sum(array.size for array in arrays), dtype)

    def join(self, arrays: list[Any], dtype: DType) -> Any:
        joined = self.room_for(arrays, dtype)
        for part, array in _parts(joined, arrays):
            self._cupy.copyto(part, array)
        return joined

    def spread(self, joined: Any, arrays: list[Any]) -> None:
        for part, array in _parts(joined, arrays):
            self._cupy.copyto(array, part)

    def leave(self, has_succeeded: bool) -> None:
        try:
            if has_succeeded:
                for other in self._others:
                    other.wait_event(mark())
                self._gpu.watchdog.follow(self.device, self._stream, (), self._arrays)
        finally:
            self._selection.__exit__(None, None, None)


def _parts(joined: Any, arrays: list[Any]) -> Iterator[tuple[Any, Any]]:
    end = 0
    for array in arrays:
        yield joined[end : (end := end + array.size)].reshape(array.shape), array


@contextmanager
def placed(
    gpu: _Gpu, kind: Kind, arrays: Found, selection: "Selection | None", hint: Any = None
) -> Iterator[int]:
    """A `Placement` on behalf of the thread that made `selection`. It gives the device."""
    with adopted(selection):
        placement, has_succeeded = Placement(gpu, kind, arrays, hint), False
        try:
            yield placement.device
            has_succeeded = True
        finally:
            placement.leave(has_succeeded)


def _stream_of(array: Any, kind: Kind) -> Any:
    with cuda.beside(array, kind):
        return cuda.load().cuda.get_current_stream()


def _stand_in(gpu: _Gpu, kind: Kind, hint: Any) -> tuple[Any, Kind]:
    cupy = cuda.load()
    if kind == "torch-cuda":
        import torch

        selected = torch.cuda.current_device()
    else:
        selected = cupy.cuda.runtime.getDevice()
    hinted = [array.device.id for array, _ in gpu_arrays(hint)]
    # A thread that has selected nothing is on device 0.
    with cupy.cuda.Device(hinted[0] if hinted else selected or gpu.last_device):
        return cupy.empty(0), kind


class Selection(NamedTuple):
    """A thread's devices and their streams, for another thread that works on its behalf."""

    cupy: list[tuple[int, Any]]  # the current device is last
    torch: list[tuple[int, Any]]


def selection_of_this_thread() -> Selection | None:
    """Return None in a program that uses no GPU library."""
    torch = sys.modules.get("torch")
    uses_torch = torch is not None and torch.cuda.is_initialized()
    uses_cupy = "cupy" in sys.modules and cuda.device_count()
    if not (uses_cupy or uses_torch):
        return None
    selection = Selection([], [])
    if uses_cupy:
        cupy = cuda.load()
        streams = [cupy.cuda.get_current_stream(at) for at in range(cuda.device_count())]
        handles = [stream.ptr for stream in streams]
        selection.cupy.extend(_in_use(streams, handles, cupy.cuda.runtime.getDevice()))
    if torch is not None and uses_torch:
        streams = [torch.cuda.current_stream(at) for at in range(torch.cuda.device_count())]
        handles = [stream.cuda_stream for stream in streams]
        selection.torch.extend(_in_use(streams, handles, torch.cuda.current_device()))
    return selection


def call_with(selection: Selection, call: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    with adopted(selection):
        return call(*args, **named)


def adopted(selection: Selection | None) -> AbstractContextManager[Any]:
    if selection is None:
        return _NOTHING
    # distops' own threads move for good: on coming back they would make a context on GPU 0.
    if selection.cupy and threading.current_thread().name.startswith("distops "):
        device = selection.cupy[-1][0]
        if device != cuda.load().cuda.runtime.getDevice():
            cuda.load().cuda.Device(device).use()
    with ExitStack() as stack:
        for device, stream in selection.torch:
            stack.enter_context(sys.modules["torch"].cuda.device(device))
            stack.enter_context(sys.modules["torch"].cuda.stream(stream))
        for device, stream in selection.cupy:
            stack.enter_context(cuda.on_device(device))
            stack.enter_context(cuda.on_stream(stream))
        return stack.pop_all()


def _in_use(streams: list[Any], handles: Iterable[int], current: int) -> list[tuple[int, Any]]:
    """Leave out the devices with no stream of their own: selecting one would make it a context."""
    devices = [device for device, handle in enumerate(handles) if handle and device != current]
    return [(device, streams[device]) for device in (*devices, current)]
