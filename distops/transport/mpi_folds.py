"""Rank-order folds of host arrays, which MPI moves."""

from collections.abc import Sequence

import numpy as np

from distops import _core, dtypes
from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import ReduceOperation
from distops.transport.folds import Folds
from distops.transport.mpi_wire import PIECE_BYTES, Wire


class MpiFolds(Folds):
    def __init__(self, wire: Wire, ranks: Sequence[int]) -> None:
        super().__init__(wire, ranks, PIECE_BYTES)
        self._room = np.empty((len(ranks), self._piece), np.uint8)  # untouched until it is used

    def _fold(
        self, pieces: Sequence[Array], senders: int, dst: Array, dtype: DType, op: ReduceOperation
    ) -> None:
        me = self._wire.rank
        sends = {rank: piece for rank, piece in zip(self._ranks, pieces, strict=True) if rank != me}
        sources = {
            rank: self._room[place, : len(dst)] for place, rank in enumerate(self._ranks[:senders])
        }
        self._wire.swap(sends, {rank: room for rank, room in sources.items() if rank != me})
        if me in sources:
            sources[me] = pieces[self._place]
        if sources:
            _core.fold(list(sources.values()), dst, dtypes.code(dtype), op)
