"""A communicator's collectives on buffers."""

import threading
from collections.abc import Sequence
from typing import Any

from distops.MPI.context import CommBase
from distops.MPI.declarations import Form, Verb, immediate, native, renamed
from distops.MPI.declarations import persistent_collective as persistent
from distops.MPI.ops import SUM, Op
from distops.MPI.requests import Outcome, Request
from distops.MPI.transfers import Spec, Transfers

_NOTHING = b""
_signal = renamed(Transfers.Send, "Ibarrier")
_listen = immediate(Transfers.Irecv, "Ibarrier")
_OWN_TAG: Any = ...


class _Barrier(Outcome):
    """It is made of messages, since programs abandon one, and a collective cannot be left.

    In round k a rank tells the one 2**k ahead that all of whom it has heard so far have come.
    """

    _is_collective = True

    def __init__(self, comm: Any) -> None:
        native = comm._connect("Ibarrier")
        rank, size, self._comm = native.rank, native.size, comm
        steps = [1 << k for k in range((size - 1).bit_length())]
        self._heard = [
            _listen(comm, bytearray(), (rank - k) % size, _OWN_TAG)._future for k in steps
        ]
        self._untold = [(rank + k) % size for k in steps]
        self._lock = threading.RLock()
        self._tell()
        for future in self._heard[:-1]:
            future._add_callback(self._tell)

    def _tell(self, _: object = None) -> None:
        with self._lock:
            while self._untold and all(
                future._is_done and not future._error
                for future in self._heard[: -len(self._untold)]
            ):
                _signal(self._comm, _NOTHING, self._untold.pop(0), _OWN_TAG)

    def done(self) -> bool:
        is_done = all(future.done() for future in self._heard)
        self._tell()
        return is_done

    def result(self) -> None:
        for future in self._heard:
            future.result()
            self._tell()

    def awaited(self) -> Any:
        return next((future for future in self._heard if not future._is_done), self._heard[-1])


class Collectives(CommBase):
    __slots__ = ()

    @native(Verb.BARRIER)
    def Barrier(self) -> None: ...

    @native(Verb.BCAST)
    def Bcast(self, buf: Spec, root: int = 0) -> None: ...

    @native(Verb.GATHER)
    def Gather(self, sendbuf: Spec, recvbuf: Spec, root: int = 0) -> None: ...

    @native(Verb.GATHER, Form.VECTOR)
    def Gatherv(self, sendbuf: Spec, recvbuf: Spec, root: int = 0) -> None: ...

    @native(Verb.SCATTER)
    def Scatter(self, sendbuf: Spec, recvbuf: Spec, root: int = 0) -> None: ...

    @native(Verb.SCATTER, Form.VECTOR)
    def Scatterv(self, sendbuf: Spec, recvbuf: Spec, root: int = 0) -> None: ...

    @native(Verb.ALLGATHER)
    def Allgather(self, sendbuf: Spec, recvbuf: Spec) -> None: ...

    @native(Verb.ALLGATHER, Form.VECTOR)
    def Allgatherv(self, sendbuf: Spec, recvbuf: Spec) -> None: ...

    @native(Verb.ALLTOALL)
    def Alltoall(self, sendbuf: Spec, recvbuf: Spec) -> None: ...

    @native(Verb.ALLTOALL, Form.VECTOR)
    def Alltoallv(self, sendbuf: Spec, recvbuf: Spec) -> None: ...

    @native(Verb.ALLTOALL, Form.TYPED)
    def Alltoallw(self, sendbuf: Spec, recvbuf: Spec) -> None: ...

    @native(Verb.REDUCE)
    def Reduce(self, sendbuf: Spec, recvbuf: Spec, op: Op = SUM, root: int = 0) -> None: ...

    @native(Verb.ALLREDUCE)
    def Allreduce(self, sendbuf: Spec, recvbuf: Spec, op: Op = SUM) -> None: ...

    @native(Verb.REDUCE_SCATTER_BLOCK)
    def Reduce_scatter_block(self, sendbuf: Spec, recvbuf: Spec, op: Op = SUM) -> None: ...

    @native(Verb.REDUCE_SCATTER)
    def Reduce_scatter(
        self, sendbuf: Spec, recvbuf: Spec, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> None: ...

    @native(Verb.SCAN)
    def Scan(self, sendbuf: Spec, recvbuf: Spec, op: Op = SUM) -> None: ...

    @native(Verb.EXSCAN)
    def Exscan(self, sendbuf: Spec, recvbuf: Spec, op: Op = SUM) -> None: ...

    def Ibarrier(self) -> Request:
        return Request._of(_Barrier(self._copy()))

    Barrier_init = persistent(Barrier)
    Ibcast, Bcast_init = immediate(Bcast), persistent(Bcast)
    Igather, Gather_init = immediate(Gather), persistent(Gather)
    Igatherv, Gatherv_init = immediate(Gatherv), persistent(Gatherv)
    Iscatter, Scatter_init = immediate(Scatter), persistent(Scatter)
    Iscatterv, Scatterv_init = immediate(Scatterv), persistent(Scatterv)
    Iallgather, Allgather_init = immediate(Allgather), persistent(Allgather)
    Iallgatherv, Allgatherv_init = immediate(Allgatherv), persistent(Allgatherv)
    Ialltoall, Alltoall_init = immediate(Alltoall), persistent(Alltoall)
    Ialltoallv, Alltoallv_init = immediate(Alltoallv), persistent(Alltoallv)
    Ialltoallw, Alltoallw_init = immediate(Alltoallw), persistent(Alltoallw)
    Ireduce, Reduce_init = immediate(Reduce), persistent(Reduce)
    Iallreduce, Allreduce_init = immediate(Allreduce), persistent(Allreduce)
    Ireduce_scatter_block = immediate(Reduce_scatter_block)
    Reduce_scatter_block_init = persistent(Reduce_scatter_block)
    Ireduce_scatter, Reduce_scatter_init = immediate(Reduce_scatter), persistent(Reduce_scatter)
    Iscan, Scan_init = immediate(Scan), persistent(Scan)
    Iexscan, Exscan_init = immediate(Exscan), persistent(Exscan)
    barrier = Barrier
