"""One direction of a pair of ranks: an NCCL communicator and a stream of its own.

Only the two ranks need to be there to start it. With the stream, a send that is ahead of a receive
in the user's stream on both ranks cannot keep either from running.
"""

from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array, address
from distops.errors import DistopsError
from distops.transport.gpu.watchdog import Watchdog

_SENDER, _RECEIVER = 0, 1


class Link:
    def __init__(self, watchdog: Watchdog, device: int, peer: int, name: bytes, sends: bool):
        """Begin to connect, in the background."""
        self._watchdog, self._device, self._peer, self._sends = watchdog, device, peer, sends
        self._cupy = cuda.load()
        self.start = watchdog.send_on(device, [peer], lambda: self._connect(name))

    def move(self, data: Array, after: Any) -> Any:
        """Send or fill `data` once the event `after` has passed. Return the event of its end."""
        watchdog = self._watchdog
        watchdog.wait_for(self.start)
        try:
            with self._cupy.cuda.Device(self._device), watchdog.lock:
                watchdog.check()
                self._stream.wait_event(after)
                self._enqueue(data)
                watchdog.follow(self._device, self._stream, [self._peer], data)
                end = self._cupy.cuda.Event(disable_timing=True)
                end.record(self._stream)
                return end
        except DistopsError:
            raise
        except Exception as error:
            watchdog.fail(error)

    def _connect(self, name: bytes) -> None:
        self._comm = self._watchdog.connect(2, name, _SENDER if self._sends else _RECEIVER)
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        # NCCL's first transfer waits on the host for the peer's. Let that be here.
        with self._stream:
            self._first_byte = self._cupy.zeros(1, np.uint8)
        self._enqueue(self._first_byte)

    def _enqueue(self, data: Array) -> None:
        move, peer = (self._comm.send, _RECEIVER) if self._sends else (self._comm.recv, _SENDER)
        move(address(data), data.nbytes, cuda.load_nccl().NCCL_UINT8, peer, self._stream.ptr)
