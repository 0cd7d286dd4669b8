"""Messages over MPI's non-blocking calls.

The first part holds the envelope and any short data. Longer data follows in pieces, straight from
and into the arrays.
"""

from collections.abc import Callable
from typing import Any

from distops.arrays import Array
from distops.transport.mpi.channel import PIECE_BYTES
from distops.transport.mpi.contexts import Context

_ENCLOSED_BYTES = 2048  # with the envelope, below the size at which MPI waits for the receiver
_LENGTH_BYTES = 4
_TAG = 0


class MpiMailbox:
    def __init__(self, context: Context, mpi: Any) -> None:
        """`context` carries no other messages."""
        self._context, self._mpi = context, mpi
        self._status = self._mpi.Status()
        self._sends, self._receives = context.sends, context.receives  # by peer
        self._envelopes: dict[int, bytearray] = {}

    def try_send(self, dst: int, envelope: bytes, data: Array) -> int:
        if dst not in self._sends:
            is_short = data.nbytes <= _ENCLOSED_BYTES
            length = len(envelope).to_bytes(_LENGTH_BYTES)
            first = length + envelope + (data.tobytes() if is_short else b"")
            self._sends[dst] = [self._context.send(first, dst, _TAG)]
            if not is_short:
                self._sends[dst] += self._start(self._context.send, dst, data)
        return self._unfinished(self._sends, dst)

    def probe(self, src: int) -> bytes | None:
        if src not in self._receives:
            message = self._context.comm.Improbe(src, _TAG, self._status)
            if message is None:
                return None
            self._envelopes[src] = bytearray(self._status.count)
            self._receives[src] = [self._context.take(message, self._envelopes[src])]
        if self._unfinished(self._receives, src):
            return None
        envelope = self._envelopes[src]
        end = _LENGTH_BYTES + int.from_bytes(envelope[:_LENGTH_BYTES])
        self._envelopes[src] = envelope[end:]
        return bytes(envelope[_LENGTH_BYTES:end])

    def try_recv(self, src: int, data: Array) -> int:
        if data.nbytes <= _ENCLOSED_BYTES:
            data.data[:] = self._envelopes.pop(src)
            return 0
        if src not in self._receives:
            self._receives[src] = self._start(self._context.receive, src, data)
        return self._unfinished(self._receives, src)

    def _start(self, start: Callable[..., Any], peer: int, data: Array) -> list[Any]:
        pieces = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        return [start([piece, self._mpi.BYTE], peer, _TAG) for piece in pieces]

    def _unfinished(self, requests: dict[object, list[Any]], peer: int) -> int:
        parts = requests[peer]
        while parts and parts[0].Test():
            del parts[0]
        if not parts:
            del requests[peer]
        return len(parts)
