"""Letters over MPI's non-blocking calls.

A letter begins with an envelope, which holds its label and any short data. Longer data follows in
pieces, straight from and into the arrays.
"""

from collections.abc import Callable
from typing import Any

from distops.arrays import Array
from distops.errors import DistopsError
from distops.transport import mpi_library
from distops.transport.contract import NoExpressLetters, Ranks
from distops.transport.mpi_context import Context
from distops.transport.mpi_watch import Watch
from distops.transport.mpi_wire import PIECE_BYTES
from distops.transport.pieces import as_bytes

_ENCLOSED_BYTES = 2048  # with the label, below the size at which MPI waits for the receiver
_LENGTH_BYTES = 4
_TAG = 0


class MpiMailbox:
    def __init__(self, context: Context, watch: Watch) -> None:
        """`context` carries no other messages."""
        self._context, self._watch, self._mpi = context, watch, watch.post.mpi
        self._status = self._mpi.Status()
        self._sends, self._receives = context.sends, context.receives  # by peer
        self._envelopes: dict[int, bytearray] = {}

    def send(self, dst: int, label: bytes, data: Array) -> bool:
        if dst not in self._sends:
            is_short = data.nbytes <= _ENCLOSED_BYTES
            length = len(label).to_bytes(_LENGTH_BYTES)
            envelope = length + label + (as_bytes(data).tobytes() if is_short else b"")
            self._sends[dst] = [self._context.send(envelope, dst, _TAG)]
            if not is_short:
                self._sends[dst] += self._start(self._context.send, dst, data)
        return self._is_finished(self._sends, dst)

    def open(self, src: int) -> bytes | None:
        if src not in self._receives:
            message = self._context.comm.Improbe(src, _TAG, self._status)
            if message is None:
                return None
            self._envelopes[src] = bytearray(self._status.count)
            self._receives[src] = [self._context.take(message, self._envelopes[src])]
        if not self._is_finished(self._receives, src):
            return None
        envelope = self._envelopes[src]
        end = _LENGTH_BYTES + int.from_bytes(envelope[:_LENGTH_BYTES])
        self._envelopes[src] = envelope[end:]
        return bytes(envelope[_LENGTH_BYTES:end])

    def receive(self, src: int, data: Array) -> bool:
        if data.nbytes <= _ENCLOSED_BYTES:
            as_bytes(data).data[:] = self._envelopes.pop(src)
            return True
        if src not in self._receives:
            self._receives[src] = self._start(self._context.receive, src, data)
        return self._is_finished(self._receives, src)

    def express(self, label_for: Any, room_for: Any) -> NoExpressLetters:
        return NoExpressLetters()

    def check(self) -> None:
        mpi_library.check_running()
        self._watch.check()

    def check_threads(self) -> None:
        mpi_library.check_running()
        if self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
            raise DistopsError(
                "MPI was initialised without THREAD_MULTIPLE, so no call can run in the "
                "background. Leave mpi4py.rc.thread_level at its default."
            )

    def wait(self, done: Callable[[], bool], peers: Ranks, needed: Ranks) -> None:
        awaited: list[int] = []

        def poll() -> bool:
            self._watch.check()
            if done():
                return True
            awaited[:] = [rank for rank in needed() if self._watch.has_left(rank)] or peers()
            return False

        self._watch.wait(poll, awaited)

    def _start(self, start: Callable[..., Any], peer: int, data: Array) -> list[Any]:
        flat = as_bytes(data)
        pieces = (flat[at : at + PIECE_BYTES] for at in range(0, len(flat), PIECE_BYTES))
        return [start([piece, self._mpi.BYTE], peer, _TAG) for piece in pieces]

    def _is_finished(self, requests: dict[object, list[Any]], peer: int) -> bool:
        if not self._mpi.Request.Testall(requests[peer]):
            return False
        del requests[peer]
        return True
