"""Several hosts: float sums go through shared memory inside each, and cross the network once.

All else takes the general route. So does the agreement, which keeps the waiting for a late rank in
one place.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from distops._core import StandardFloatMode
from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import ReduceOperation
from distops.errors import CollectiveTimeout, PeerLostError
from distops.transport import failures
from distops.transport.contract import Counts
from distops.transport.mpi import Mpi, Setting
from distops.transport.mpi_folds import MpiFolds, halving_sum
from distops.transport.mpi_wire import Wire
from distops.transport.pieces import as_bytes
from distops.transport.rendezvous import Meeting
from distops.transport.shm import SharedMemory

# Up to here the hosts' leaders exchange shares directly. Beyond, halving takes fewer messages.
FEW_HOSTS = 8

_CHUNK_ELEMENTS = 1 << 20
_LEADER_SECONDS = 2.0  # the extra time that a leader gets to find out who is late
_SUM = ReduceOperation.SUM


@cache
def _wide(dtype: DType) -> Any:
    """Return the real dtype in which floats of `dtype` are summed, or None for other kinds."""
    if dtype.kind in "biu":
        return None
    return np.dtype("f8" if dtype.name in ("float64", "complex128") else "f4")


class Hosts(Mpi):
    name = "shm+mpi"

    def __init__(self, wire: Wire, setting: Setting, *, crowded: bool) -> None:
        super().__init__(wire, setting)
        leaders = [setting.hosts.index(host) for host in dict.fromkeys(setting.hosts)]
        self.sharers = self._neighbours
        self._first_ranks = leaders
        self._leads = self.local_rank == 0
        is_direct = self._leads and len(leaders) <= FEW_HOSTS
        self._between = MpiFolds(wire, leaders) if is_direct else None
        key = f"{self.key}/host{self._neighbours[0]}"
        meeting = Meeting(key, self.local_rank, self.local_size, self.timeout, lambda rank: False)
        self._local = SharedMemory(meeting, crowded=crowded)

    def allreduce(self, signature: bytes, src: Array, dst: Array, op: ReduceOperation) -> bool:
        if not self._is_fast(src, op):
            return super().allreduce(signature, src, dst, op)
        if agreed := self._agreed(signature):
            self._sum(src, dst, op, 0)
        return agreed

    def reduce_scatter(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> bool:
        if not self._is_fast(src, op):
            return super().reduce_scatter(signature, src, dst, op, counts)
        if agreed := self._agreed(signature):
            self._sum(src, dst, op, sum(counts[: self.rank]))
        return agreed

    def abandon(self, *, aborting: bool = False) -> None:
        super().abandon(aborting=aborting)
        self._local.abandon(aborting=aborting)

    def close(self) -> None:
        super().close()
        self._local.close()

    def _is_fast(self, src: Array, op: ReduceOperation) -> bool:
        return (
            op in (_SUM, ReduceOperation.AVG)
            and not self._rides_on_agreement(src)
            and _wide(src.dtype) is not None
        )

    def _sum(self, src: Array, dst: Array, op: ReduceOperation, offset: int) -> None:
        """Fill `dst` with the part of the sum that starts `offset` bytes in."""
        wide = _wide(src.dtype)
        stored = wide if src.dtype.kind == "c" else src.dtype  # complex numbers add by parts
        values, results = as_bytes(src).view(stored), as_bytes(dst).view(stored)
        first = offset // stored.itemsize
        direct = stored == wide and len(results) == len(values)
        room = None if direct else np.empty(min(len(values), _CHUNK_ELEMENTS), wide)
        for at in range(0, len(values), _CHUNK_ELEMENTS):
            with StandardFloatMode():
                part = values[at : at + _CHUNK_ELEMENTS].astype(wide, copy=False)
            total = results[at : at + len(part)] if room is None else room[: len(part)]
            with self._one_failure():
                self._sum_chunk(part, total)
            with StandardFloatMode(), np.errstate(all="ignore"):
                if op is not _SUM:
                    total /= self.size
                start, end = max(at, first), min(at + len(part), first + len(results))
                if room is not None and start < end:
                    results[start - first : end - first] = total[start - at : end - at]

    def _sum_chunk(self, part: Array, total: Array) -> None:
        self._local.timeout = self.timeout + _LEADER_SECONDS
        counts = [part.nbytes] + [0] * (self.local_size - 1)
        self._local.reduce_scatter(b"", part, total, _SUM, counts)
        if self._between:
            self._between.allreduce(as_bytes(total), as_bytes(total), total.dtype, _SUM)
        elif self._leads:
            halving_sum(self._wire, self._first_ranks, total)
        self._local.broadcast(b"", total if self._leads else None, total, 0)

    @contextmanager
    def _one_failure(self) -> Iterator[None]:
        """Make a failure inside the host or between hosts break both, with one error for all."""
        self._watch.answerable = self._first_ranks  # the others wait in shared memory
        try:
            yield
            self._watch.answerable = range(self.size)
        except (PeerLostError, CollectiveTimeout) as error:
            self._local.abandon()
            if self._watch.failure is None:  # seen in shared memory, perhaps as the leader's echo
                time.sleep(0.1)
                self._watch.post.collect()
                ranks = [self._neighbours[rank] for rank in error.ranks]
                lost = isinstance(error, PeerLostError)
                self._watch.fail(
                    failures.abandoned(ranks) if lost else failures.timed_out(ranks, self.timeout)
                )
        except BaseException:
            self._local.abandon()
            raise
        self._watch.check()
