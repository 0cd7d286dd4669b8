"""A communicator's own streams, on which its background work runs."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distops import cuda
from distops.transport.gpu.streams import cuda_torch, mark, on_device

# No stream is destroyed, since the memory pools and PyTorch's record of a tensor's users name it.
_made: list[Any] = []
_spare: defaultdict[int, list[Any]] = defaultdict(list)  # by device
_keeping: set["OwnStream"] = set()  # those that may have dropped memory


class OwnStream:
    def __init__(self, device: int) -> None:
        self.device = device
        try:
            self.stream = _spare[device].pop()
        except IndexError:
            with on_device(device):
                self.stream = cuda.load().cuda.Stream(non_blocking=True)
            _made.append(self.stream)
        self._is_given_back = False
        self._readers: dict[int, dict[int, Any]] = {}  # by an array's id, and then by handle
        self._dropped: deque[tuple[Any, dict[int, Any]]] = deque()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it, and its device, current in both libraries."""
        with ExitStack() as stack:
            stack.enter_context(on_device(self.device))
            stack.enter_context(cuda.on_stream(self.stream))
            if torch := cuda_torch():
                stream = torch.cuda.ExternalStream(self.stream.ptr, self.device)
                # PyTorch's idea of the current device may differ from CUDA's, and on leaving
                # `stream` it selects that device, which makes a context there.
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def lend(self, array: Any, readers: list[Any]) -> None:
        """Do for a CuPy array that was made on this stream what `record_stream` does for a tensor.

        Its pool would reuse the memory here as soon as the program drops it, while the streams in
        `readers` may still be reading. So the memory is kept for `reclaim`.
        """
        whole = array if array.base is None else array.base
        if id(whole) not in self._readers:
            self._readers[id(whole)] = {}
            weakref.finalize(whole, self._keep, id(whole), whole.data).atexit = False
        self._readers[id(whole)] |= {reader.ptr: reader for reader in readers}

    def reclaim(self) -> list[tuple[Any, object]]:
        """Return dropped memory, with events that this stream must wait for before it is freed."""
        found: list[tuple[Any, object]] = []
        _keeping.discard(self)
        while True:
            try:
                memory, readers = self._dropped.popleft()
            except IndexError:
                return found
            with on_device(self.device):
                found += [(mark(reader), memory) for reader in list(readers.values())]

    def give_back(self) -> None:
        """Its work is done, so another communicator may have it."""
        if not self._is_given_back:
            self._is_given_back = True
            self._dropped.clear()
            _spare[self.device].append(self.stream)

    def _keep(self, key: int, memory: Any) -> None:
        """This runs wherever the array is dropped, so it calls no CUDA."""
        readers = self._readers.pop(key, {})
        if not self._is_given_back:
            self._dropped.append((memory, readers))
            _keeping.add(self)


def free_dropped(device: int) -> None:
    """Every call does this for all communicators, since a stream's own next call may never come."""
    for own in _keeping.copy() if _keeping else ():
        if own.device == device:
            for event, _ in own.reclaim():
                own.stream.wait_event(event)
