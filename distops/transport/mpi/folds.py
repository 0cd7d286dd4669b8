"""Folds of host arrays, which MPI only moves."""

from collections.abc import Sequence

import numpy as np

from distops import _core, dtypes
from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import ReduceOperation, Reduction
from distops.transport.folds import Folds
from distops.transport.mpi.channel import PIECE_BYTES, Channel
from distops.transport.pieces import as_bytes


class MpiFolds(Folds):
    def __init__(self, channel: Channel, ranks: Sequence[int]) -> None:
        super().__init__(channel, ranks, PIECE_BYTES)
        self._room = np.empty((len(ranks), self._piece), np.uint8)  # untouched until it is used

    def _fold(
        self, pieces: Sequence[Array], senders: int, dst: Array, dtype: DType, op: Reduction
    ) -> None:
        me = self._channel.rank
        sends = {rank: piece for rank, piece in zip(self._ranks, pieces, strict=True) if rank != me}
        sources = {
            rank: self._room[place, : len(dst)] for place, rank in enumerate(self._ranks[:senders])
        }
        self._channel.swap(sends, {rank: room for rank, room in sources.items() if rank != me})
        if me in sources:
            sources[me] = pieces[self._place]
        if sources:
            _core.fold(list(sources.values()), dst, dtypes.code(dtype), op)


def halving_sum(channel: Channel, ranks: Sequence[int], total: Array) -> None:
    """Sum the flat `total` over `ranks` in place: recursive halving, then doubling.

    Each element is summed on one rank, so all get the same bits. MPI's own sum would run in
    whichever thread drives MPI, and so in any float mode.
    """
    place, paired = ranks.index(channel.rank), 1 << (len(ranks).bit_length() - 1)
    if place >= paired:  # those beyond a power of two leave the work to a partner
        data = {ranks[place - paired]: as_bytes(total)}
        channel.swap(data, {})
        channel.swap({}, data)
        return
    room = np.empty_like(total)

    def add(peer: int, sent: Array, kept: Array) -> None:
        theirs = room[: len(kept)]
        channel.swap({peer: as_bytes(sent)}, {peer: as_bytes(theirs)})
        _core.fold([kept, theirs], kept, dtypes.code(total.dtype), ReduceOperation.SUM)

    partners = ranks[place + paired :: paired]  # one or none
    for partner in partners:
        add(partner, total[:0], total)
    kept, steps = total, []
    for bit in range(paired.bit_length() - 1):
        halves, side = np.array_split(kept, 2), place >> bit & 1
        peer, kept, sent = ranks[place ^ 1 << bit], halves[side], halves[1 - side]
        add(peer, sent, kept)
        steps.append((peer, as_bytes(kept), as_bytes(sent)))
    for peer, finished, missing in reversed(steps):
        channel.swap({peer: finished}, {peer: missing})
    channel.swap(dict.fromkeys(partners, as_bytes(total)), {})
