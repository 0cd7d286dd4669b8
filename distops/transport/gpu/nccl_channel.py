"""Enqueuing on one NCCL communicator, under the watchdog's eye."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from distops import cuda
from distops.arrays import Array, address
from distops.errors import DistopsError
from distops.transport.gpu.watchdog import Watchdog


class NcclChannel:
    def __init__(self, watchdog: Watchdog, device: int, rank: int, size: int) -> None:
        self.watchdog, self.device, self.rank, self.size = watchdog, device, rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.comm: Any = None
        self._connected: set[Hashable] = set()
        self._cupy = cuda.load()

    def start(self, name: bytes) -> None:
        def connect() -> None:
            self.comm = self.watchdog.connect(self.size, name, self.rank)

        self._on_errand(connect)

    def call(self, method: str, src: Array, dst: Array, *arguments: int) -> None:
        """Enqueue one of NCCL's collectives on the current stream."""
        enqueue = partial(getattr(self.comm, method), _pointer(src), _pointer(dst), *arguments)
        self._launch(enqueue, {method}, (src, dst))

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Send and receive bytes, by peer. Both ends know each length."""
        moves = {
            (method, peer): data
            for method, pieces in (("send", sends), ("recv", receives))
            for peer, data in pieces.items()
            if data.size
        }
        nccl = cuda.load_nccl()

        def enqueue(stream: int) -> None:
            nccl.groupStart()
            try:
                for (method, peer), data in moves.items():
                    move = getattr(self.comm, method)
                    move(address(data), data.size, nccl.NCCL_UINT8, peer, stream)
            finally:
                nccl.groupEnd()

        if moves:
            self._launch(enqueue, set(moves), moves)

    def hold(self, arrays: object) -> None:
        """Keep `arrays` alive until what is now on the current stream is done."""
        self.watchdog.follow(self.device, self._cupy.cuda.get_current_stream(), (), arrays)

    def has_called(self, method: str) -> bool:
        return method in self._connected

    def _launch(self, enqueue: Callable[[int], None], paths: set[Any], keep: object) -> None:
        stream, watchdog = self._cupy.cuda.get_current_stream(), self.watchdog

        def launch() -> None:
            with watchdog.lock:
                watchdog.before_call(self.device)
                enqueue(stream.ptr)
                watchdog.follow(self.device, stream, self.peers, keep)

        if not paths <= self._connected:  # NCCL's first use of a path waits for the peer
            self._launch_on_errand(launch, stream)
            self._connected |= paths
            return
        try:
            launch()
        except DistopsError:
            raise
        except Exception as error:
            watchdog.fail(error)

    def _launch_on_errand(self, launch: Callable[[], None], stream: Any) -> None:
        """The per-thread default stream is another stream there, so events join the two."""
        before, after = (self._cupy.cuda.Event(disable_timing=True) for _ in range(2))

        def in_order() -> None:
            stream.wait_event(before)
            launch()
            after.record(stream)

        before.record(stream)
        self._on_errand(in_order)
        stream.wait_event(after)

    def _on_errand(self, work: Callable[[], None]) -> None:
        self.watchdog.wait_for(self.watchdog.send_on(self.device, self.peers, work))


def _pointer(array: Array) -> int:
    return address(array) if array.size else 0
