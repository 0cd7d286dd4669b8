"""A communicator's transport for GPU arrays. The ranks agree on the host; an engine moves the data.

Each rank's device travels with the agreement, and each set of devices gets an engine on first use.
"""

import marshal
import warnings
from functools import partialmethod
from typing import Any, Protocol

from distops import cuda
from distops.arrays import Array
from distops.enums import ReduceOperation
from distops.transport.contract import Counts, Transport
from distops.transport.nccl import Nccl
from distops.transport.nccl_wire import NcclWire
from distops.transport.sites import Site, obstacle
from distops.transport.staged import Staged
from distops.transport.watchdog import Watchdog


class Engine(Protocol):
    """The exchanges of a `Transport`, after the agreement, on the current device and stream."""

    def allreduce(self, src: Array, dst: Array, op: ReduceOperation) -> None: ...

    def scan(self, src: Array, dst: Array, op: ReduceOperation, exclusive: bool) -> None: ...

    def reduce_scatter(
        self, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> None: ...

    def allgather(
        self, src: Array, dst: Array | None, counts: Counts, root: int | None
    ) -> None: ...

    def broadcast(self, src: Array | None, dst: Array, root: int) -> None: ...

    def alltoall(self, src: Array | None, sent: Counts, dst: Array, received: Counts) -> None: ...


def device_note(device: int) -> bytes:
    return b"%d" % device


class GpuTransport:
    def __init__(self, host: Transport, exact_order: bool) -> None:
        self.host, self._exact_order = host, exact_order
        self.watchdog = Watchdog(host)
        self.last_device = 0
        self._engines: dict[tuple[bytes, ...], Engine] = {}
        self.last_exchange: tuple[list[bytes], Engine | None] = [], None
        self.warned = False

    def engine(self, notes: list[bytes]) -> Engine:
        """Return the engine for the ranks' devices. All ranks call this after an agreement."""
        devices = tuple(notes)
        if devices not in self._engines:
            self._engines[devices] = self._start(int(notes[self.host.rank]))
        self.last_exchange = notes, self._engines[devices]
        return self._engines[devices]

    def warn_of_staging(self, reason: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"distops: {reason}", RuntimeWarning, stacklevel=2)

    def _exchange(self, name: str, signature: bytes, *arguments: Any) -> bool:
        notes = self.host.agree(signature, device_note(cuda.load().cuda.runtime.getDevice()))
        if notes:
            getattr(self.engine(notes), name)(*arguments)
        return bool(notes)

    allreduce = partialmethod(_exchange, "allreduce")
    scan = partialmethod(_exchange, "scan")
    reduce_scatter = partialmethod(_exchange, "reduce_scatter")
    allgather = partialmethod(_exchange, "allgather")
    broadcast = partialmethod(_exchange, "broadcast")
    alltoall = partialmethod(_exchange, "alltoall")

    def _start(self, device: int) -> Engine:
        host = self.host
        wire = NcclWire(self.watchdog, device, host.rank, host.size)
        if host.size > 1:
            notes = host.agree(b"sites", marshal.dumps(tuple(Site.of(device)))) or []
            if reason := obstacle(
                {at: Site(*marshal.loads(note)) for at, note in enumerate(notes)}
            ):
                if host.rank == 0:
                    self.warn_of_staging(reason)
                self.warned = True
                return Staged(host)
            name = b"" if host.rank else cuda.load_nccl().get_unique_id()
            wire.start((host.agree(b"NCCL's id", name) or [])[0])
        return Nccl(wire, self._exact_order)
