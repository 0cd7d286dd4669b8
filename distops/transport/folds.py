"""Reductions in which MPI or NCCL only moves the data, and our kernel folds it in rank order.

MPI's reductions differ by build, saturate small integers, lose NaNs and have no bfloat16.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import Reduction

_ALIGNMENT = 64  # a multiple of every element's size
_SMALL_BYTES = 32 << 10  # in all, up to which one exchange of everything beats two of shares


class Swaps(Protocol):
    rank: int

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None: ...


class Folds(ABC):
    """Takes arrays of bytes. `ranks` are those that take part, in the order of the fold."""

    def __init__(self, channel: Swaps, ranks: Sequence[int], scratch_bytes: int) -> None:
        self._channel, self._ranks, self._place = channel, ranks, ranks.index(channel.rank)
        self._piece = max(scratch_bytes // len(ranks) // _ALIGNMENT, 1) * _ALIGNMENT

    def allreduce(self, src: Array, dst: Array, dtype: DType, op: Reduction) -> None:
        size = len(self._ranks)
        if len(src) * size <= _SMALL_BYTES:
            return self._fold([src] * size, size, dst, dtype, op)
        for start in range(0, len(src), self._piece * size):
            length = min(len(src) - start, self._piece * size)
            share = -(-length // (size * _ALIGNMENT)) * _ALIGNMENT
            spans = [slice(start + at, start + at + share) for at in range(0, share * size, share)]
            mine = dst[spans[self._place]]
            self._fold([src[span] for span in spans], size, mine, dtype, op)
            theirs = {rank: dst[span] for rank, span in zip(self._ranks, spans, strict=True)}
            del theirs[self._channel.rank]
            self._channel.swap(dict.fromkeys(theirs, mine), theirs)
        return None

    def reduce_scatter(
        self, pieces: Sequence[Array], dst: Array, dtype: DType, op: Reduction
    ) -> None:
        for at in range(0, max(map(len, pieces)), self._piece):
            span = slice(at, at + self._piece)
            self._fold([piece[span] for piece in pieces], len(pieces), dst[span], dtype, op)

    def scan(self, src: Array, dst: Array, dtype: DType, op: Reduction, exclusive: bool) -> None:
        for at in range(0, len(src), self._piece):
            span = slice(at, at + self._piece)
            pieces = [
                src[span if place >= self._place else slice(0)] for place in range(len(self._ranks))
            ]
            self._fold(pieces, self._place + (not exclusive), dst[span], dtype, op)

    @abstractmethod
    def _fold(
        self, pieces: Sequence[Array], senders: int, dst: Array, dtype: DType, op: Reduction
    ) -> None:
        """Send each rank its piece, and fold what the first `senders` send here."""
