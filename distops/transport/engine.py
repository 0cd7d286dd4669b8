"""The collectives of the core's transports on plain arrays, for joining and for staging."""

from abc import ABC, abstractmethod

from distops import dtypes
from distops._core import Channel, HostNetwork
from distops.arrays import Array
from distops.enums import Reduction
from distops.transport.contract import Counts

_ALLREDUCE, _SCAN, _REDUCE_SCATTER, _ALLGATHER, _ALLTOALL = range(5)  # as the core's Collective


class NativeEngine(ABC):
    """An `Engine`."""

    _native: Channel | HostNetwork

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        self._run(_ALLREDUCE, src, None, dst, None, op)

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        self._run(_SCAN, src, None, dst, None, op, exclusive=exclusive)

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        self._run(_REDUCE_SCATTER, src, counts, dst, None, op)

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        self._run(_ALLGATHER, src, None, dst, counts, receiver=-1 if receiver is None else receiver)

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        self._run(_ALLTOALL, src, sent, dst, received)

    def _run(
        self,
        collective: int,
        src: Array,
        sent: Counts | None,
        dst: Array,
        received: Counts | None,
        op: Reduction | None = None,
        *,
        exclusive: bool = False,
        receiver: int = -1,
    ) -> None:
        codes = None if op is None else (dtypes.code(src.dtype), op)
        arguments = src, sent, dst, received, codes, exclusive, receiver
        if not self._native.exchange(collective, *arguments):
            self._raise_failure()

    @abstractmethod
    def _raise_failure(self) -> None:
        """Raise what broke the transport, if it is broken."""
