"""A call whose GPU work is off its caller's streams, and the events that join the two.

Submitted calls and all transfers are such. The work begins after what was on the caller's streams
when it made the call. Those streams wait for the work only once the program learns that it is done.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from distops import cuda
from distops.arrays import Kind
from distops.transport.gpu.own_streams import OwnStream, free_dropped
from distops.transport.gpu.streams import (
    Leaf,
    Selection,
    cuda_torch,
    current_stream,
    for_cupy,
    gpu_leaves,
    is_foreign,
    mark,
    on_device,
)
from distops.transport.gpu.watchdog import Watchdog


class _Gpu(Protocol):
    watchdog: Watchdog

    def own_stream(self, device: int, for_transfers: bool) -> OwnStream: ...

    def note_unjoined(self, key: Hashable, background: "Background") -> None: ...

    def unjoined(self) -> dict[Hashable, "Background"]: ...


class GpuSide(Protocol):
    """A communicator's, which may not have started."""

    opaque_calls: int  # that have run on their callers' streams

    @property
    def started(self) -> _Gpu | None: ...

    def transport(self) -> _Gpu: ...


class _Thread(threading.local):
    background: "Background | None" = None  # whose call or callback it is running


this_thread = _Thread()


class Held:
    """Arrays that another stream than their own is using."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self._leaves = leaves

    def release(self) -> None:
        """Their own stream is now ordered after that use, so their pools may have them."""
        self._leaves = [leaf for leaf in self._leaves if is_foreign(leaf.value, leaf.kind)]


class Background:
    def __init__(
        self,
        gpus: GpuSide,
        leaves: list[Leaf],
        *,
        is_transfer: bool = False,
        is_opaque: bool = False,
        selection: Selection | None = None,
    ) -> None:
        """With no `leaves`, the work may or may not be on a GPU, and none is touched until it is.

        An opaque call may then use arrays that only it knows, so it stays on the caller's streams.
        """
        self.selection = selection or Selection()
        self.is_on_gpu = bool(leaves)
        self._gpus, self._is_transfer = gpus, is_transfer
        self._is_opaque, self._opaque_calls = is_opaque and not leaves, gpus.opaque_calls
        self._gpu: _Gpu | None = None
        self._leaves = [] if is_transfer else leaves  # until it runs
        self._given = {id(leaf.value) for leaf in leaves}
        self._places = dict.fromkeys((leaf.device, leaf.kind) for leaf in leaves)
        self._starts: dict[int, list[tuple[Any, object]]] = {}  # by device, as `reclaim` gives
        self._ends: dict[tuple[int, Hashable], Any] = {}  # events, by device and stream
        self._held: list[weakref.ref[Held]] = []
        self._entered: ExitStack | None = None
        for device in {leaf.device for leaf in leaves}:
            # Calls ahead in the queue should not wait for what this one frees. A transfer has none,
            # and may never use its own stream.
            self._starts[device] = [] if is_transfer else self._own(device).reclaim()
            free_dropped(device)
        self._start_after(current_stream)

    def run(self, call: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        """Make a submitted call, in whichever thread."""
        with self.selection.adopted(), self._active(), ExitStack() as self._entered:
            if self._is_opaque:
                return self._run_opaque(partial(call, *args, **named))
            if self._opaque_calls != self._gpus.opaque_calls:
                self._start_after(self.selection.stream)  # which has their work only now
            for device, kind in list(self._places):
                self._entered.enter_context(self.on_own_stream(device, kind, self._leaves))
            self._leaves = []
            return call(*args, **named)

    def call_back(self, callback: Callable[[], object], result: Any) -> None:
        """Run it behind the work, without holding up a stream of the caller's."""
        with ExitStack() as stack:
            if self._ends:
                stack.enter_context(self._active())
            for device, kind in list(self._places) if self._ends else ():
                stack.enter_context(self.on_own_stream(device, kind, gpu_leaves(result)))
                self.await_ends(self._own(device).stream)
            callback()

    def place(self, device: int, kind: Kind) -> None:
        """A collective that `run` makes has found that its work goes there."""
        if self._entered and not self._is_opaque and not self._places:
            self._entered.enter_context(self.on_own_stream(device, kind, []))

    def note(self, device: int, kind: Kind, stream: Any) -> None:
        """A collective that the call or its callback makes has put its work on `stream`."""
        if stream.ptr != self._own(device).stream.ptr:
            self._cover(device, kind, stream, [])

    @contextmanager
    def on_own_stream(self, device: int, kind: Kind, leaves: list[Leaf]) -> Iterator[None]:
        """The work in the block follows the call's start. It uses `leaves`."""
        own = self._own(device)
        self._places[device, kind] = None
        with own.current():
            starts = self._starts.pop(device, None)
            for event, _ in starts or ():
                own.stream.wait_event(event)
            if starts is None:
                free_dropped(device)
            del starts
            try:
                yield
            finally:
                self._cover(device, kind, own.stream, leaves)

    def end_after(self, device: int, kind: Kind, stream: Hashable, event: Any, held: Held) -> None:
        """Count all before `event` as the call's work. `stream` names the one that it is on."""
        self._places[device, kind] = None
        self._ends[device, stream] = event
        self._held.append(weakref.ref(held))

    def await_ends(self, stream: Any) -> None:
        for event in list(self._ends.values()):
            stream.wait_event(event)

    def join(self, result: Any = None) -> bool:
        """Order this thread's current streams after the work. Return whether the caller's are.

        A program may go on using the streams that it made the call on, so those wait too, unless
        this is background work itself.
        """
        callers = self._streams(self.selection.stream) if self._ends else {}
        streams = self._streams(current_stream) if self._ends else {}
        if this_thread.background is None:
            streams |= callers
        for (device, kind, _), stream in streams.items():
            with on_device(device):
                self.await_ends(for_cupy(stream, kind))
        if streams and result is not None:
            self._lend(result, streams)
        if not callers.keys() <= streams.keys():
            return False
        for reference in self._held:
            if held := reference():
                held.release()
        return True

    def _run_opaque(self, call: Callable[[], Any]) -> Any:
        """It may be the host's alone, so it calls CUDA only if earlier calls have work on a GPU."""
        if gpu := self._gpus.started:
            for earlier in gpu.unjoined().values():
                earlier.join()
        try:
            return call()
        finally:
            self._gpus.opaque_calls += 1

    def _start_after(self, find: Callable[[int, Kind], Any]) -> None:
        for (device, kind, _), stream in self._streams(find).items():
            with on_device(device):
                self._starts[device].append((mark(for_cupy(stream, kind)), None))

    def _cover(self, device: int, kind: Kind, stream: Any, leaves: list[Leaf]) -> None:
        """Count all that is now on `stream`, of the current device, as the call's work."""
        held, gpu = Held(leaves), self._started()
        gpu.watchdog.follow(device, stream, (), (held, self))
        self.end_after(device, kind, stream.ptr, mark(stream), held)
        if not self._is_transfer:
            # Streams are in order, so the latest call from these to that stands for all.
            gpu.note_unjoined((stream.ptr, frozenset(self._streams(self.selection.stream))), self)

    def _lend(self, result: Any, streams: dict[tuple[int, Kind, int], Any]) -> None:
        """Fresh results were made on the own stream, and are now for these."""
        for leaf in gpu_leaves(result):
            own = self._own(leaf.device)
            readers = [
                stream
                for (device, kind, handle), stream in streams.items()
                if (device, kind) == (leaf.device, leaf.kind) and handle != own.stream.ptr
            ]
            if id(leaf.value) in self._given or not readers:
                continue
            if leaf.kind == "cupy":
                own.lend(leaf.value, readers)
                continue
            for reader in readers:
                leaf.value.record_stream(reader)

    def _streams(self, find: Callable[[int, Kind], Any]) -> dict[tuple[int, Kind, int], Any]:
        """Return each library's stream on each of the call's devices, by those and its handle."""
        streams = {(device, kind): find(device, kind) for device, kind in list(self._places)}
        return {(*place, for_cupy(it, place[1]).ptr): it for place, it in streams.items()}

    @contextmanager
    def _active(self) -> Iterator[None]:
        outer, this_thread.background = this_thread.background, self
        try:
            yield
        finally:
            this_thread.background, self._entered = outer, None

    def _started(self) -> _Gpu:
        self._gpu = self._gpu or self._gpus.transport()
        return self._gpu

    def _own(self, device: int) -> OwnStream:
        return self._started().own_stream(device, self._is_transfer)


def leaves_of_engine(device: int) -> list[Leaf]:
    """Stand for an engine's buffers. Its inputs decide which library's stream it uses."""
    with on_device(device):
        leaves = [Leaf(cuda.load().empty(0), "cupy", device)]
    return leaves + [Leaf(None, "torch-cuda", device)] * bool(cuda_torch())
