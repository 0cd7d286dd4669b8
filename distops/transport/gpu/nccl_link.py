"""The transfers of a pair of ranks: an NCCL communicator and a stream of its own.

Only the two ranks need to be there to start it. Both directions share it, because NCCL makes one
kernel of a group's sends and receives only within a communicator.
"""

from typing import Any, NamedTuple

import numpy as np

from distops import cuda
from distops.arrays import Array
from distops.transport.gpu.nccl_channel import enqueue_group
from distops.transport.gpu.watchdog import Watchdog


class Move(NamedTuple):
    method: str  # "send" or "recv"
    data: Array
    after: Any  # an event
    keep: object  # until it is done


class Link:
    def __init__(self, watchdog: Watchdog, device: int, peer: int, is_first: bool) -> None:
        """The first of the two ranks makes NCCL's id, and the other must learn it."""
        self._watchdog, self._device, self._peer = watchdog, device, peer
        self._far_end = int(is_first)
        self.name: bytes = cuda.load_nccl().get_unique_id() if is_first else b""
        self._comm: Any = None

    def learn(self, name: bytes) -> None:
        self.name = self.name or name

    def launch(self, moves: list[Move]) -> Any:
        """Enqueue them as one group, and return the event of its end. This needs their turn."""
        if self._comm is None:
            self._connect()
        for move in moves:
            self._stream.wait_event(move.after)
        self._enqueue([(move.method, move.data) for move in moves], [move.keep for move in moves])
        return self._stream.record(cuda.load().cuda.Event(disable_timing=True))

    def _connect(self) -> None:
        cupy = cuda.load()
        self._comm = self._watchdog.connect(2, self.name, 1 - self._far_end, [self._peer])
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # A direction's first transfer waits on the host for the peer's. The ranks may group their
        # transfers differently, so they connect both directions now.
        with self._stream:
            first = cupy.empty(2, np.uint8)
        self._enqueue([("send", first[:1]), ("recv", first[1:])], first)

    def _enqueue(self, moves: list[tuple[str, Array]], keep: object) -> None:
        listed = [(method, self._far_end, data) for method, data in moves]
        enqueue_group(self._comm, listed, self._stream.ptr)
        self._watchdog.follow(self._device, self._stream, [self._peer], keep)
