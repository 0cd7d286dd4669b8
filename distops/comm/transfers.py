"""Matching receives to sends, above a mailbox that knows only the order of each pair's letters.

Every thread that waits moves all of the communicator's transfers along. A letter that comes ahead
of the one that is wanted is held in memory, so that no tag can block another.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from distops.comm.gpus import Gpus
from distops.comm.letters import (
    NOTICE,
    Letter,
    Transfer,
    fresh_room,
    host_room,
    read_label,
    write_label,
)
from distops.transport.contract import Mailbox, Transport

if TYPE_CHECKING:
    from distops.comm.handover import Handover

_NO_DATA = np.empty(0, np.uint8)


class Transfers:
    def __init__(self, transport: Transport, mailbox: Mailbox, gpus: Gpus) -> None:
        self.gpus = gpus
        self._handover: Handover | None = None
        self._half_sent: set[int] = set()  # the peers to whom a host letter is under way
        self._transport, self._mailbox = transport, mailbox
        self._rank, self.size = transport.rank, transport.size
        self.check_threads = self._mailbox.check_threads
        self._express = self._mailbox.express(write_label, fresh_room)
        self._lock = threading.Lock()
        # None of these keeps an empty entry. A pair and tag is never both wanted and held.
        self._leaving: dict[int, deque[Transfer]] = {}
        self._wanted: dict[int, dict[int, deque[Transfer]]] = {}  # by source, then by tag
        self._held: dict[tuple[int, int], deque[Letter]] = {}
        self._arriving: dict[int, tuple[int, Letter]] = {}
        self._sequels: deque[Callable[[], None]] = deque()

    def run(self, call: str, x: Any, dst: Any, src: Any, tag: Any, out: Any) -> Any:
        if self._express.send(x, dst, src, tag):
            if src is None:
                return out
            dst = None
        if dst is None and (result := self._express.recv(src, tag, out)) is not NotImplemented:
            return result
        transfer = Transfer(self.size, self.gpus, x, dst, src, tag, out)
        self.start(transfer)
        if not transfer.is_done():
            self.wait(call, transfer)
        return transfer.result()

    def start(self, transfer: Transfer) -> None:
        self._mailbox.check()
        try:
            with self._lock:
                self._express.allowed = False
                self._enqueue(transfer)
            self._advance()
        except BaseException:
            self._transport.abandon()
            raise

    def wait(self, call: str, transfer: Transfer) -> None:
        def done() -> bool:
            self._advance()
            if transfer.undecided:
                self._transport.look_out(transfer.candidates)
            return transfer.is_done()

        try:
            self._transport.enter(call)
            self._mailbox.wait(done, transfer.peers, self._needed)
        except BaseException:
            self._transport.abandon()
            raise

    def _needed(self) -> list[int]:
        """Return the ranks that any transfer waits for. A receive from any rank needs none."""
        with self._lock:
            sources = {
                src
                for src, by_tag in self._wanted.items()
                if any(not each.undecided for takers in by_tag.values() for each in takers)
            }
            return sorted(self._leaving.keys() | sources)

    def _enqueue(self, transfer: Transfer) -> None:
        if transfer.undecided:
            holder = next((src for src, tag in self._held if tag == transfer.tag), None)
            if holder is None:
                transfer.candidates = [rank for rank in range(self.size) if rank != self._rank]
                for rank in transfer.candidates:
                    self._want(rank, transfer)
                return
            self._decide(transfer, holder)
        dst, src, tag = transfer.dst, transfer.src, transfer.tag
        if dst == self._rank:
            self._deliver(dst, tag, transfer.to_self())
            transfer.dst = None
        elif dst is not None:
            self._leaving.setdefault(dst, deque()).append(transfer)
        if src is None:
            self._note_progress(transfer)
        elif held := self._held.get((src, tag)):
            if self._offer(transfer, held[0]):
                _pop(self._held, (src, tag))
        else:
            self._want(src, transfer)

    def _want(self, src: int, transfer: Transfer) -> None:
        self._wanted.setdefault(src, {}).setdefault(transfer.tag, deque()).append(transfer)

    def _decide(self, transfer: Transfer, src: int) -> None:
        """Turn a receive from any rank into one from `src`, before anything is written for it."""
        if not transfer.undecided:
            return
        transfer.src = transfer.undecided.rank = src
        transfer.undecided = None
        for other in set(transfer.candidates) - {src}:
            by_tag = self._wanted[other]
            by_tag[transfer.tag].remove(transfer)
            if not by_tag[transfer.tag]:
                del by_tag[transfer.tag]
            if not by_tag:
                del self._wanted[other]

    def _advance(self) -> None:
        with self._lock:
            for dst in tuple(self._leaving):
                self._send_to(dst)
            for src in tuple(self._wanted):
                if src != self._rank:
                    self._receive_from(src)
            if self._handover:
                self._advance_handover(self._handover)
            self._express.allowed = not (
                self._leaving or self._wanted or self._held or self._arriving
            )
        # Outside the lock, since a future's callbacks may start transfers.
        while self._sequels:
            try:
                sequel = self._sequels.popleft()
            except IndexError:  # another thread took it
                return
            sequel()

    def _advance_handover(self, handover: "Handover") -> None:
        for peer in {*handover.offers, *handover.outbox}:
            self._receive_from(peer)
            self._send_to(peer)
            self._receive_from(peer)  # a letter may have waited only for its answer to leave

    def _send_to(self, dst: int) -> None:
        if self._handover and dst not in self._half_sent and not self._handover.flush(dst):
            return
        while queue := self._leaving.get(dst):
            transfer = queue[0]
            if transfer.from_gpu:
                if not self._open_handover().push(dst, transfer):
                    return
            elif self._mailbox.send(dst, transfer.label, transfer.data):
                self._half_sent.discard(dst)
            else:
                self._half_sent.add(dst)
                return
            _pop(self._leaving, dst)
            transfer.dst = None
            self._note_progress(transfer)
            if self._handover and not self._handover.flush(dst):
                return

    def _receive_from(self, src: int) -> None:
        while src in self._wanted or (self._handover and self._is_expected(self._handover, src)):
            if src in self._arriving:
                tag, letter = self._arriving.pop(src)
            elif not (label := self._mailbox.open(src)):
                return
            elif label.startswith(NOTICE):
                self._read_notice(src, label)
                continue
            else:
                tag, layout = read_label(label)
                takers = self._wanted.get(src, {}).get(tag)
                if takers:
                    self._decide(takers[0], src)
                room = takers[0].room_for(layout) if takers else host_room(layout)
                letter = Letter(room, layout.kind)
            if letter.filled:  # NCCL brings it, once the sender has heard that it is accepted
                has_come = src not in self._open_handover().outbox
            else:
                has_come = self._mailbox.receive(src, letter.data)
            if not has_come:
                self._arriving[src] = tag, letter
                return
            self._deliver(src, tag, letter)

    def _is_expected(self, handover: "Handover", src: int) -> bool:
        return src in handover.offers or src in self._arriving

    def _read_notice(self, src: int, notice: bytes) -> None:
        self._mailbox.receive(src, _NO_DATA)
        if coming := self._open_handover().read(src, notice, partial(self._taker_of, src)):
            self._arriving[src] = read_label(coming[0])[0], coming[1]

    def _taker_of(self, src: int, label: bytes) -> tuple[Transfer, bool]:
        by_tag = self._wanted.get(src, {})
        if takers := by_tag.get(read_label(label)[0]):
            return takers[0], True
        return (next(iter(by_tag.values())) if by_tag else self._leaving[src])[0], False

    def _open_handover(self) -> "Handover":
        if self._handover is None:
            from distops.comm.handover import Handover

            self._handover = Handover(self.gpus.transport(), self._mailbox)
        return self._handover

    def _deliver(self, src: int, tag: int, letter: Letter) -> None:
        by_tag = self._wanted.get(src, {})
        while tag in by_tag:
            transfer = _pop(by_tag, tag)
            self._decide(transfer, src)
            if not by_tag:
                del self._wanted[src]
            if self._offer(transfer, letter):
                return
        self._held.setdefault((src, tag), deque()).append(letter)

    def _offer(self, transfer: Transfer, letter: Letter) -> bool:
        taken = transfer.take(letter)
        transfer.src = None
        self._note_progress(transfer)
        return taken

    def _note_progress(self, transfer: Transfer) -> None:
        if transfer.then and transfer.is_done():
            self._sequels.append(transfer.then)


def _pop(queues: dict[Any, deque[Any]], key: Any) -> Any:
    queue = queues[key]
    if len(queue) == 1:
        del queues[key]
    return queue.popleft()
