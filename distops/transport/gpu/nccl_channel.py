"""Enqueuing collectives on one NCCL communicator, under the watchdog's eye."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from distops import cuda
from distops.arrays import Array, address
from distops.transport.gpu.launch_order import Ticket, order_of
from distops.transport.gpu.launch_thread import LaunchThread
from distops.transport.gpu.pending import LOOK_SECONDS
from distops.transport.gpu.streams import mark
from distops.transport.gpu.watchdog import Watchdog

_Enqueue = Callable[..., None]  # whose last argument is the handle of a stream


class NcclChannel:
    """Calls go between `take_turn` and `end_turn`. The first turn starts NCCL, with `name`."""

    def __init__(
        self, watchdog: Watchdog, thread: LaunchThread, device: int, rank: int, size: int
    ) -> None:
        self._watchdog, self._thread, self._order = watchdog, thread, order_of(device)
        self.rank, self.size, self.name = rank, size, b""
        self._peers = [peer for peer in range(size) if peer != rank]
        self._comm: Any = None
        self._ticket: Ticket | None = None
        self._cuda = cuda.load().cuda
        self._connected: set[Hashable] = set()

    def draw(self) -> bytes:
        """Return the stamp that this rank proposes for the next turn."""
        self._ticket = self._watchdog.draw(self._order, self._peers)
        return self._ticket.stamp

    def take_turn(self, stamp: bytes) -> None:
        """`stamp` is the greatest of all ranks'."""
        assert self._ticket
        if not self._ticket.fix(stamp):
            while not self._ticket.await_turn(LOOK_SECONDS):
                self._watchdog.check()
        if self._comm is None:
            self._thread.run(self._ticket, self._connect)

    def end_turn(self) -> None:
        """After a failure a call may still be running, so it is the watchdog that ends the turn."""
        assert self._ticket
        self._watchdog.give_back(self._ticket)

    def call(self, method: str, src: Array, dst: Array, *arguments: int) -> None:
        """Enqueue one of NCCL's collectives on the current stream."""
        arguments = _pointer(src), _pointer(dst), *arguments
        self._launch(getattr(self._comm, method), arguments, {method}, (src, dst))

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Send and receive bytes, by peer. Both ends know each length."""
        moves = {
            (method, peer): data
            for method, pieces in (("send", sends), ("recv", receives))
            for peer, data in pieces.items()
            if data.size
        }
        if moves:
            listed = [(*path, data) for path, data in moves.items()]
            self._launch(enqueue_group, (self._comm, listed), set(moves), moves)

    def _connect(self) -> None:
        self._comm = self._watchdog.connect(self.size, self.name, self.rank, self._peers)

    def _launch(self, enqueue: _Enqueue, arguments: Any, paths: set[Any], arrays: object) -> None:
        stream = self._cuda.get_current_stream()
        if paths <= self._connected:
            self._watchdog.inside_nccl(
                self._order, False, self._enqueue, enqueue, arguments, stream
            )
        else:
            # The caller may have left, if it had to give up on this, so the arrays are kept.
            self._launch_first(partial(self._enqueue, enqueue, arguments, stream, arrays), stream)
            self._connected |= paths

    def _launch_first(self, enqueue: Callable[[], None], stream: Any) -> None:
        """NCCL's first use of a path waits for the peer, so the launch thread makes it.

        The per-thread default stream is another stream there, so events join the two.
        """
        before, after = mark(), self._cuda.Event(disable_timing=True)

        def launch() -> None:
            stream.wait_event(before)
            enqueue()
            after.record(stream)

        assert self._ticket
        self._thread.run(self._ticket, launch)
        stream.wait_event(after)

    def _enqueue(self, enqueue: _Enqueue, arguments: Any, stream: Any, keep: object = None) -> None:
        enqueue(*arguments, stream.ptr)
        self._watchdog.follow(self._order.device, stream, self._peers, keep)


def enqueue_group(comm: Any, moves: list[tuple[str, int, Array]], stream: int) -> None:
    """Make one launch of sends and receives, each a method's name, a peer and the data."""
    nccl = cuda.load_nccl()
    try:
        nccl.groupStart()  # in here, or Ctrl-C could leave this thread's later calls in the group
        for method, peer, data in moves:
            getattr(comm, method)(address(data), data.nbytes, nccl.NCCL_UINT8, peer, stream)
    finally:
        nccl.groupEnd()


def _pointer(array: Any) -> int:
    return array.data.ptr if array.size else 0
