"""Which device and stream a call's GPU work goes on."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from distops import cuda
from distops.arrays import GPU_KINDS, Kind, as_array
from distops.comm import trees

if TYPE_CHECKING:
    from distops.transport.gpu import GpuTransport

Found = dict[str, tuple[Any, Kind]]  # views and their kinds, by the argument's name

_NOTHING = nullcontext()


def gpu_arrays(**arguments: Any) -> Found:
    """Return the GPU arrays among nested arguments. What is wrong with the rest is said later."""
    found: Found = {}
    for name, tree in arguments.items():
        for path, leaf in trees.leaves(tree, name).items() if tree is not None else ():
            with suppress(TypeError, ValueError):
                array, kind = as_array(leaf)
                if kind in GPU_KINDS:
                    found[name + path] = array, kind
    return found


def mark() -> Any:
    """Return an event that passes when all that is now on the current stream is done."""
    event = cuda.load().cuda.Event(disable_timing=True)
    event.record(cuda.load().cuda.get_current_stream())
    return event


@contextmanager
def beside_all(gpu: "GpuTransport", kind: Kind, found: Found, hint: Any = None) -> Iterator[int]:
    """Work on the arrays' device, in order with the current stream of each one's library.

    With no array, the device is that of an array in `hint`, else the one that the thread has
    selected, else that of the communicator's last GPU call.
    """
    cupy = cuda.load()
    arrays = list(found.values()) or [_stand_in(gpu, kind, hint)]
    device = arrays[0][0].device.id
    for name, (array, _) in found.items():
        if array.device.id != device:
            raise ValueError(
                f"{name} is on GPU {array.device.id}, but {next(iter(found))} is on GPU {device}. "
                "Keep a call's arrays on one GPU."
            )
    others = [_stream_of(array, its) for its, array in _other_kinds(arrays).items()]
    gpu.last_device = device
    gpu.watchdog.make_room()
    with cuda.beside(*arrays[0]):
        stream = cupy.cuda.get_current_stream()
        for other in others:
            with cuda.on_stream(other):
                event = mark()
            stream.wait_event(event)
        yield device
        for other in others:
            other.wait_event(mark())
        gpu.watchdog.follow(device, stream, (), found)


def _other_kinds(arrays: list[tuple[Any, Kind]]) -> dict[Kind, Any]:
    return {kind: array for array, kind in arrays if kind != arrays[0][1]}


def _stream_of(array: Any, kind: Kind) -> Any:
    with cuda.beside(array, kind):
        return cuda.load().cuda.get_current_stream()


def _stand_in(gpu: "GpuTransport", kind: Kind, hint: Any) -> tuple[Any, Kind]:
    cupy = cuda.load()
    if kind == "torch-cuda":
        import torch

        selected = torch.cuda.current_device()
    else:
        selected = cupy.cuda.runtime.getDevice()
    hinted = [array.device.id for array, _ in gpu_arrays(x=hint).values()]
    # A thread that has selected nothing is on device 0.
    with cupy.cuda.Device(hinted[0] if hinted else selected or gpu.last_device):
        return cupy.empty(0), kind


class Selection(NamedTuple):
    """A thread's devices and their streams, for another thread that works on its behalf."""

    cupy: list[tuple[int, Any]]  # the current device is last
    torch: list[tuple[int, Any]]

    @classmethod
    def of_this_thread(cls) -> "Selection | None":
        """Return None in a program that uses no GPU library."""
        torch = sys.modules.get("torch")
        uses_torch = torch is not None and torch.cuda.is_initialized()
        uses_cupy = "cupy" in sys.modules and cuda.device_count()
        if not (uses_cupy or uses_torch):
            return None
        selection = cls([], [])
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


def move_to(selection: Selection | None) -> None:
    """For distops' own threads: on leaving `adopted` they would make a context on GPU 0."""
    if selection is not None and selection.cupy:
        device = selection.cupy[-1][0]
        if device != cuda.load().cuda.runtime.getDevice():
            cuda.load().cuda.Device(device).use()


def adopted(selection: Selection | None) -> AbstractContextManager[Any]:
    if selection is None:
        return _NOTHING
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
