"""Moving bytes over one private MPI communicator, in pieces that any MPI can count."""

import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from distops._core import digest
from distops.arrays import Array
from distops.transport.contract import Counts
from distops.transport.mpi_context import Context, Steps
from distops.transport.mpi_watch import Watch
from distops.transport.pieces import cut

PIECE_BYTES = 4 << 20
SHORT_NOTE_BYTES = 112
# Up to this many ranks, each hears every other's signature and short note in one exchange. Beyond,
# the signatures are reduced, so that a rank's bytes do not grow with the job.
FEW_RANKS = 32

# Begins the signatures of the express route. After a disagreement its ranks come back by the
# general route, so a general rank that meets one asks again.
EXPRESS = b"!"

_RECORD_TAG = 1
_RECORD = struct.Struct(f"<QQ{SHORT_NOTE_BYTES}s")  # signature, the note's length, a short note

# The kinds of MPI's collectives. A rank can stand in for those of an agreement without its data.
_KINDS = _OTHER, _WORDS, _RECORDS = range(3)


class Wire:
    def __init__(self, comm: Any, watch: Watch) -> None:
        self.comm, self.watch, self.mpi = comm, watch, watch.post.mpi
        self.context = Context(comm)
        self._collectives, self._latest_kind = 0, _OTHER  # of those that this rank has started
        self.rank, self.size = watch.rank, watch.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self._record, self._records = bytearray(_RECORD.size), bytearray(_RECORD.size * self.size)
        self._buffers = [self._record, self.mpi.BYTE], [self._records, self.mpi.BYTE]
        self._words = np.zeros(4, np.int64)
        records = memoryview(self._records)
        self._pair = (
            [records[: _RECORD.size], self.mpi.BYTE],
            [records[_RECORD.size :], self.mpi.BYTE],
        )

    def finish(self, request: Any, kind: int = _OTHER) -> None:
        self._collectives += 1
        self._latest_kind = kind
        try:
            self.watch.wait(request.Test)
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

    def agree(self, signature: bytes, note: bytes = b"") -> list[bytes] | None:
        self.watch.check()
        self.watch.exchanges += 1
        own = digest(signature) >> 2 << 1 | signature.startswith(EXPRESS)
        if self.size > FEW_RANKS:
            words = self._words
            words[:] = own, -own, own & 1, len(note)
            self.finish(self._reduce_words(), _WORDS)
            if words[0] != -words[1]:
                return self.agree(signature, note) if words[2] > own & 1 else None
            if words[3] == 0:
                return [b""] * self.size
        _RECORD.pack_into(self._record, 0, own, len(note), note)
        self._exchange_records()
        signatures, lengths, shorts = zip(*_RECORD.iter_unpack(self._records), strict=True)
        if signatures.count(own) < self.size:
            meets_express = not own & 1 and any(theirs & 1 for theirs in signatures)
            return self.agree(signature, note) if meets_express else None
        notes = [short[:length] for short, length in zip(shorts, lengths, strict=True)]
        if max(lengths) <= SHORT_NOTE_BYTES:
            return notes
        joined = np.empty(sum(lengths), np.uint8)
        self.allgather(np.frombuffer(note, np.uint8), joined, lengths)
        return [piece.tobytes() for piece in cut(joined, lengths)]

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
            self.watch.wait(receiving.Test)
            if not sending.Test():
                self.watch.wait(sending.Test)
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
                self.watch.wait(partial(self.mpi.Request.Testall, receiving + sending))
            except BaseException:
                self._leave_unfinished(sending, receiving)
                raise

    def allgather(self, src: Array, dst: Array, counts: Counts) -> None:
        pieces = cut(dst, counts)
        pieces[self.rank][:] = src
        if self.size > 2 and len(dst) <= PIECE_BYTES:
            self.finish(
                self.comm.Iallgatherv(self.mpi.IN_PLACE, [dst, list(counts), self.mpi.BYTE])
            )
        else:
            self.swap(dict.fromkeys(self.peers, src), {peer: pieces[peer] for peer in self.peers})

    def broadcast(self, data: Array, root: int) -> None:
        for at in range(0, len(data), PIECE_BYTES):
            self.finish(self.comm.Ibcast([data[at : at + PIECE_BYTES], self.mpi.BYTE], root))
