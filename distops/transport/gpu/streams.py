"""The devices and streams that a thread has selected, in CuPy and in PyTorch."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from inspect import getattr_static
from threading import current_thread
from typing import Any, NamedTuple

import numpy as np

from distops import cuda
from distops.arrays import GPU_KINDS, Kind, as_array

Found = list[tuple[Any, Kind]]  # views and their kinds

_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")
_ON_HOST = {type(None), bool, int, float, str, bytes, np.ndarray}


class Leaf(NamedTuple):
    """A GPU array among a call's arguments or results."""

    value: Any  # a tensor, or a CuPy array
    kind: Kind
    device: int


def gpu_leaves(tree: Any) -> list[Leaf]:
    """Return the GPU arrays in lists, tuples and dicts. What is wrong is for the call to say."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found = []
    for node in _leaves(tree):
        if torch and isinstance(node, torch.Tensor):
            if node.is_cuda:
                found.append(Leaf(node, "torch-cuda", node.get_device()))
        elif cupy and isinstance(node, cupy.ndarray):
            found.append(Leaf(node, "cupy", node.data.device_id))
        elif any(getattr_static(node, name, None) for name in _PROTOCOLS):
            with suppress(Exception):
                view: Any
                view, kind = as_array(node)
                if kind in GPU_KINDS:
                    found.append(Leaf(view, kind, view.data.device_id))
    return found


def _leaves(tree: Any) -> Iterator[Any]:
    left, seen = [tree], set()
    while left:
        if not isinstance(node := left.pop(), list | tuple | dict):
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            items = node.values() if isinstance(node, dict) else node
            left += [item for item in items if type(item) not in _ON_HOST][::-1]


def is_foreign(array: Any, kind: Kind) -> bool:
    """Whether its memory may be reused at once. The two pools reuse it only in stream order."""
    return kind == "cupy" and not isinstance(array.data.mem, cuda.load().cuda.memory.PooledMemory)


def mark(stream: Any = None) -> Any:
    """Return an event that passes once all that is now on the stream is done."""
    event = cuda.load().cuda.Event(disable_timing=True)
    event.record(stream or cuda.load().cuda.get_current_stream())
    return event


def cuda_torch() -> Any:
    """Return PyTorch if the program uses its CUDA side, or else None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def current_stream(device: int, kind: Kind) -> Any:
    """Return the library's own object for it."""
    if kind == "torch-cuda":
        return sys.modules["torch"].cuda.current_stream(device)
    return cuda.load().cuda.get_current_stream(device)


def for_cupy(stream: Any, kind: Kind) -> Any:
    return cuda.load().cuda.Stream.from_external(stream) if kind == "torch-cuda" else stream


def settle_on(device: int) -> None:
    """Our own threads move for good: on coming back they would make a context on GPU 0."""
    cupy = cuda.load()
    if device != cupy.cuda.runtime.getDevice() and current_thread().name.startswith("distops "):
        cupy.cuda.Device(device).use()


def on_device(device: int) -> AbstractContextManager[Any]:
    settle_on(device)
    return cuda.on_device(device)


class _Selected(NamedTuple):
    device: int
    streams: list[Any]  # by device

    def in_use(self, handle: str) -> list[tuple[int, Any]]:
        """Leave out devices with no stream of their own: selecting one would make it a context."""
        others = (at for at, it in enumerate(self.streams) if getattr(it, handle))
        devices = [*(at for at in others if at != self.device), self.device]
        return [(device, self.streams[device]) for device in devices]


class Selection:
    """What this thread has selected, for another that works on its behalf. It makes no context."""

    def __init__(self) -> None:
        self._by_kind: dict[Kind, _Selected] = {}
        if sys.modules.get("cupy") and (count := cuda.device_count()):
            self._note("cupy", cuda.load().cuda.runtime.getDevice(), count)
        if torch := cuda_torch():
            self._note("torch-cuda", torch.cuda.current_device(), torch.cuda.device_count())

    def device(self, kind: Kind) -> int:
        """A thread that has selected nothing is on device 0. Both libraries ask CUDA."""
        selected = self._by_kind.get(kind) or next(iter(self._by_kind.values()), None)
        return selected.device if selected else 0

    def stream(self, device: int, kind: Kind) -> Any:
        if selected := self._by_kind.get(kind):
            return selected.streams[device]
        if kind == "torch-cuda":
            return sys.modules["torch"].cuda.default_stream(device)
        return cuda.load().cuda.Stream.null

    def adopted(self) -> AbstractContextManager[Any]:
        cupy, torch = self._by_kind.get("cupy"), self._by_kind.get("torch-cuda")
        if not (cupy or torch):
            return nullcontext()
        with ExitStack() as stack:
            for device, stream in cupy.in_use("ptr") if cupy else ():
                stack.enter_context(on_device(device))
                stack.enter_context(cuda.on_stream(stream))
            for device, stream in torch.in_use("cuda_stream") if torch else ():
                stack.enter_context(sys.modules["torch"].cuda.device(device))
                stack.enter_context(sys.modules["torch"].cuda.stream(stream))
            return stack.pop_all()

    def _note(self, kind: Kind, device: int, count: int) -> None:
        streams = [current_stream(at, kind) for at in range(count)]
        self._by_kind[kind] = _Selected(device, streams)
