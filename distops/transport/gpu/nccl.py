"""The collectives over NCCL, on the current stream.

NCCL's MAX and MIN ignore NaN, its 16-bit sums round at each step, its AVG scales first, and it
lacks several dtypes. So it does only the sums of float32 and float64. For all else it moves bytes.
"""

from collections.abc import Sequence

import numpy as np

from distops import cuda
from distops.arrays import Array, address
from distops.dtypes import DType
from distops.enums import ReduceOperation, Reduction
from distops.kernels import cuda as kernels
from distops.kernels.elementwise import elementwise
from distops.transport.contract import Counts
from distops.transport.folds import Folds
from distops.transport.gpu.nccl_channel import NcclChannel
from distops.transport.pieces import as_bytes, cut

SCRATCH_BYTES = 64 << 20

_SUMMED = {"float32": "NCCL_FLOAT32", "float64": "NCCL_FLOAT64"}
_AVG = ReduceOperation.AVG


class Nccl:
    """An `Engine`. With one rank it only copies, and needs no NCCL."""

    def __init__(self, channel: NcclChannel, exact_order: bool) -> None:
        self.channel, self._rank, self._size = channel, channel.rank, channel.size
        self._folds = _GpuFolds(channel)
        self._nccl = nccl = cuda.load_nccl()
        # NCCL's codes for each dtype and operation that it may do the adding of.
        self._sums: dict[tuple[DType, Reduction], tuple[int, int]] = {
            (np.dtype(dtype), op): (getattr(nccl, name), nccl.NCCL_SUM)
            for dtype, name in _SUMMED.items()
            for op in (ReduceOperation.SUM, _AVG)
            if channel.size > 1 and not exact_order
        }

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        if src.size and (codes := self._sums.get((src.dtype, op))):
            self.channel.call("allReduce", src, dst, src.size, *codes)
            self._finish_sum(dst, op)
        else:
            self._folds.allreduce(as_bytes(src), as_bytes(dst), src.dtype, op)

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        self._folds.scan(as_bytes(src), as_bytes(dst), src.dtype, op, exclusive)

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        codes = self._sums.get((src.dtype, op)) if src.size else None
        if codes and len(set(counts)) == 1:
            self.channel.call("reduceScatter", src, dst, dst.size, *codes)
        elif codes and src.nbytes in counts:
            self.channel.call("reduce", src, dst, src.size, *codes, counts.index(src.nbytes))
        else:
            self._folds.reduce_scatter(cut(as_bytes(src), counts), as_bytes(dst), src.dtype, op)
            return
        self._finish_sum(dst, op)

    def _finish_sum(self, total: Array, op: Reduction) -> None:
        if op is _AVG and total.size:
            # CuPy's own division flushes denormals.
            elementwise(total, self._size, "div", out=total)

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        if sender is not None:
            self._broadcast(src, dst, sender)
            return
        if receiver is None and len(set(counts)) == 1 < self._size and src.size:
            self.channel.call("allGather", src, dst, src.nbytes, self._nccl.NCCL_UINT8)
            return
        data = as_bytes(src)
        pieces = [data if receiver in (None, rank) else data[:0] for rank in range(self._size)]
        self._swap(pieces, cut(as_bytes(dst), counts))

    def _broadcast(self, src: Array, dst: Array, root: int) -> None:
        data = src if self._rank == root else dst
        if self._size == 1:
            _copy(as_bytes(dst), as_bytes(src))
        elif dst.size:
            self.channel.call("broadcast", data, dst, dst.nbytes, self._nccl.NCCL_UINT8, root)

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        self._swap(cut(as_bytes(src), sent), cut(as_bytes(dst), received))

    def _swap(self, pieces: Sequence[Array], rooms: Sequence[Array]) -> None:
        sends, receives = dict(enumerate(pieces)), dict(enumerate(rooms))
        _copy(receives.pop(self._rank), sends.pop(self._rank))
        self.channel.swap(sends, receives)


def _copy(dst: Array, src: Array) -> None:
    if dst.size and address(dst) != address(src):
        cuda.load().copyto(dst, src)


class _GpuFolds(Folds):
    def __init__(self, channel: NcclChannel) -> None:
        super().__init__(channel, range(channel.size), SCRATCH_BYTES)

    def _fold(
        self, pieces: Sequence[Array], senders: int, dst: Array, dtype: DType, op: Reduction
    ) -> None:
        me, sends = self._place, dict(enumerate(pieces))
        own = sends.pop(me)
        if not (senders and dst.size):
            self._channel.swap(sends, {})
            return
        rows = cuda.load().empty((senders, dst.size), np.uint8)  # reused only in stream order
        if me < senders:
            _copy(rows[me], own)
        self._channel.swap(sends, {rank: rows[rank] for rank in range(senders) if rank != me})
        kernels.fold(rows.view(dtype), dst.view(dtype), op)
