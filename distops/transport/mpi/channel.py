"""Moving bytes over one private MPI communicator, in pieces that any MPI can count."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from distops.arrays import Array
from distops.transport.contract import HEADER, Counts
from distops.transport.mpi.contexts import Context, Steps
from distops.transport.mpi.monitor import Monitor
from distops.transport.pieces import cut

PIECE_BYTES = 4 << 20
SHORT_BYTES = 112
# Up to this many ranks, each hears every other's header and short data in one exchange. Beyond, the
# headers are first reduced, so that where they are equal a rank's bytes do not grow with the job.
FEW_RANKS = 32

_RECORD_TAG = 1

# The kinds of MPI's collectives. A rank can stand in for those of an agreement without its data.
_KINDS = _OTHER, _WORDS, _RECORDS = range(3)


class Channel:
    def __init__(self, comm: Any, monitor: Monitor) -> None:
        self.comm, self.monitor, self.mpi = comm, monitor, monitor.control.mpi
        self.context = Context(comm)
        self._collectives, self._latest_kind = 0, _OTHER  # of those that this rank has started
        self.rank, self.size = monitor.rank, monitor.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.short_bytes = SHORT_BYTES if self.size <= FEW_RANKS else 0
        length = HEADER.size + self.short_bytes
        self._record, self._records = bytearray(length), bytearray(length * self.size)
        self._buffers = [self._record, self.mpi.BYTE], [self._records, self.mpi.BYTE]
        self._words = np.zeros((2, HEADER.size // 8), np.int64)
        records = memoryview(self._records)
        self._pair = (
            [records[:length], self.mpi.BYTE],
            [records[length:], self.mpi.BYTE],
        )

    def finish(self, request: Any, kind: int = _OTHER) -> None:
        self._collectives += 1
        self._latest_kind = kind
        try:
            self.monitor.wait(request.Test)
        except BaseException:
            self._leave_unfinished([request], [])
            raise

    def retire(self, transfers: Context) -> Steps:
        """Free this communicator and `transfers`, a duplicate, however their use has ended."""
        own = self._collectives
        words = np.array([own * len(_KINDS) + self._latest_kind, -own], np.int64)
        yield from transfers.finish(
            transfers.comm.Iallreduce(self.mpi.IN_PLACE, words, self.mpi.MAX)
        )
        (most, kind), fewest = divmod(words[0], len(_KINDS)), -words[1]
        # A collective cannot be cancelled, so a rank that never came to it makes it now.
        if most == fewest or (most == fewest + 1 and kind != _OTHER):
            if own < most:
                start = self._reduce_words if kind == _WORDS else self._gather_records
                yield from self.context.finish(start())
            yield from self.context.empty(transfers.comm)
            self.comm.Free()
        yield from transfers.empty(transfers.comm)
        transfers.comm.Free()

    def exchange(self, record: bytes) -> bytes:
        self.monitor.enter()
        self.monitor.check()
        self.monitor.exchanges += 1
        if self.size > FEW_RANKS:
            highest, lowest_inverted = self._words
            highest[:] = np.frombuffer(record, np.int64)
            lowest_inverted[:] = ~highest
            self.finish(self._reduce_words(), _WORDS)
            if np.array_equal(highest, ~lowest_inverted):
                return record * self.size
        self._record[:] = record
        self._exchange_records()
        return bytes(self._records)

    def _reduce_words(self) -> Any:
        return self.comm.Iallreduce(self.mpi.IN_PLACE, self._words, self.mpi.MAX)

    def _gather_records(self) -> Any:
        return self.comm.Iallgather(*self._buffers)

    def _leave_unfinished(self, sends: list[Any], receives: list[Any]) -> None:
        self.context.sends.setdefault("failed", []).extend(sends)
        self.context.receives.setdefault("failed", []).extend(receives)

    def _exchange_records(self) -> None:
        if self.size != 2:
            return self.finish(self._gather_records(), _RECORDS)
        # One message each way. Setting up a non-blocking collective would cost more than that.
        sending = self.context.send(self._buffers[0], self.peers[0], _RECORD_TAG)
        receiving = self.context.receive(self._pair[1 - self.rank], self.peers[0], _RECORD_TAG)
        self._pair[self.rank][0][:] = self._record
        try:
            self.monitor.wait(receiving.Test)
            if not sending.Test():
                self.monitor.wait(sending.Test)
        except BaseException:
            self._leave_unfinished([sending], [receiving])
            raise
        return None

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Send and receive bytes, by peer. Both ends know each length."""
        context = self.context
        longest = max(map(len, (*sends.values(), *receives.values())), default=0)
        for at in range(0, longest, PIECE_BYTES):
            receiving, sending = (
                [
                    start([data[at : at + PIECE_BYTES], self.mpi.BYTE], peer, 0)
                    for peer, data in transfers.items()
                    if at < len(data)
                ]
                for start, transfers in ((context.receive, receives), (context.send, sends))
            )
            try:
                self.monitor.wait(partial(self.mpi.Request.Testall, receiving + sending))
            except BaseException:
                self._leave_unfinished(sending, receiving)
                raise

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        pieces = cut(dst, counts)
        if receiver is not None and receiver != self.rank:
            return self.swap({receiver: src}, {})
        pieces[self.rank][:] = src
        if sender is not None:
            for at in range(0, len(dst), PIECE_BYTES):
                self.finish(self.comm.Ibcast([dst[at : at + PIECE_BYTES], self.mpi.BYTE], sender))
        elif receiver is None and self.size > 2 and len(dst) <= PIECE_BYTES:
            whole = [dst, list(counts), self.mpi.BYTE]
            self.finish(self.comm.Iallgatherv(self.mpi.IN_PLACE, whole))
        else:
            sends = dict.fromkeys(self.peers if receiver is None else (), src)
            self.swap(sends, {peer: pieces[peer] for peer in self.peers})
        return None
