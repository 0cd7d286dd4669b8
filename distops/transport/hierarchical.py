"""Several hosts: float sums go through shared memory inside each, and cross the network once.

All else goes between the hosts. So does the agreement, which keeps the waiting for a late rank in
one place.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from distops._core import Fault, Presence, StandardFloatMode
from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import ReduceOperation, Reduction
from distops.errors import CollectiveTimeout, PeerLostError
from distops.transport import failures
from distops.transport.contract import Counts, Transport, abort
from distops.transport.mpi.folds import MpiFolds, halving_sum
from distops.transport.mpi.transport import Hosts, Mpi
from distops.transport.pieces import as_bytes
from distops.transport.shm.transport import SharedMemory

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


def _is_float_sum(src: Array, op: Reduction) -> bool:
    return op in (_SUM, ReduceOperation.AVG) and _wide(src.dtype) is not None


class Hierarchical:
    """A `Carrier` that holds two others: one for this host's ranks, and one for all."""

    name = "shm+mpi"
    channel = None

    def __init__(self, local: SharedMemory, between: Mpi, hosts: Hosts) -> None:
        self._local, self._between = local, between
        self.key, self.rank, self.size = between.key, between.rank, between.size
        self.local_rank, self.local_size = local.rank, local.size
        self.neighbours: Sequence[int] = between.neighbours
        self.local_peers: Sequence[int] = self.neighbours
        self.only_thread, self.short_bytes = between.only_thread, between.short_bytes
        self.exchange, self.scan = between.exchange, between.scan
        self.allgather, self.alltoall = between.allgather, between.alltoall
        self.try_send, self.probe, self.try_recv = between.try_send, between.probe, between.try_recv
        self._monitor = between.over.monitor
        self._first_ranks = [hosts.index(host) for host in dict.fromkeys(hosts)]
        self._leads = self.local_rank == 0
        is_direct = self._leads and len(self._first_ranks) <= FEW_HOSTS
        self._leaders = MpiFolds(between.over, self._first_ranks) if is_direct else None

    @property
    def timeout(self) -> float:
        return self._between.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._between.timeout = seconds

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        if _is_float_sum(src, op):
            self._sum(src, dst, op, 0)
        else:
            self._between.allreduce(src, dst, op)

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        if _is_float_sum(src, op):
            self._sum(src, dst, op, sum(counts[: self.rank]))
        else:
            self._between.reduce_scatter(src, dst, op, counts)

    def poll(self, peers: Iterable[int]) -> Mapping[int, Presence]:
        return self._between.poll(peers)

    def subgroup(self, members: Sequence[int], label: str = "") -> Transport:
        return self._between.subgroup(members, label)

    def shrink(self, is_busy: Callable[[], bool]) -> tuple[Transport, list[int]]:
        return self._between.shrink(is_busy)

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        self._between.fail(fault, ranks, error)
        abort(self._local)

    def close(self) -> None:
        self._between.close()
        self._local.close()

    def _sum(self, src: Array, dst: Array, op: Reduction, offset: int) -> None:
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
        self._local.reduce_scatter(part, total[: len(total) * self._leads], _SUM, counts)
        if self._leaders:
            self._leaders.allreduce(as_bytes(total), as_bytes(total), total.dtype, _SUM)
        elif self._leads:
            halving_sum(self._between.over, self._first_ranks, total)
        self._local.allgather(total[: len(total) * self._leads], total, counts, 0)

    @contextmanager
    def _one_failure(self) -> Iterator[None]:
        """Make a failure inside the host or between hosts break both, with one error for all."""
        try:
            yield
        except (PeerLostError, CollectiveTimeout) as error:
            abort(self._local)
            # If it was seen in shared memory, it may be a result of the leader's.
            if self._monitor.failure is None:
                time.sleep(0.1)
                self._monitor.control.collect()
                ranks = [self.local_peers[rank] for rank in error.ranks]
                lost = isinstance(error, PeerLostError)
                self._monitor.fail(
                    failures.abandoned(ranks) if lost else failures.timed_out(ranks, self.timeout)
                )
        except BaseException:
            abort(self._local)
            raise
        self._monitor.check()
