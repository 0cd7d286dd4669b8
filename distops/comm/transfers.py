"""Matching receives to sends, above a mailbox that knows only the order of each pair's letters.

Every thread that waits moves all of the communicator's transfers along. A letter that comes ahead
of the one that is wanted is held in memory, so that no tag can block another.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from distops.comm.letters import Letter, Transfer, fresh_room, read_label, write_label
from distops.transport.contract import Transport


class Transfers:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._mailbox = transport, transport.mailbox()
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
        transfer = Transfer(self.size, x, dst, src, tag, out)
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
            return transfer.is_done()

        try:
            self._transport.enter(call)
            self._mailbox.wait(done, transfer.peers, self._needed)
        except BaseException:
            self._transport.abandon()
            raise

    def _needed(self) -> list[int]:
        """Return the ranks that any transfer waits for."""
        with self._lock:
            return sorted(self._leaving.keys() | self._wanted.keys())

    def _enqueue(self, transfer: Transfer) -> None:
        dst, src, tag = transfer.dst, transfer.src, transfer.tag
        if dst == self._rank:
            self._deliver(dst, tag, Letter(transfer.data.copy(), transfer.kind))
            transfer.dst = None
        elif dst is not None:
            self._leaving.setdefault(dst, deque()).append(transfer)
        if src is None:
            self._note_progress(transfer)
        elif held := self._held.get((src, tag)):
            if self._offer(transfer, held[0]):
                _pop(self._held, (src, tag))
        else:
            self._wanted.setdefault(src, {}).setdefault(tag, deque()).append(transfer)

    def _advance(self) -> None:
        with self._lock:
            for dst in tuple(self._leaving):
                self._send_to(dst)
            for src in tuple(self._wanted):
                if src != self._rank:
                    self._receive_from(src)
            self._express.allowed = not (self._leaving or self._wanted or self._held)
        # Outside the lock, since a future's callbacks may start transfers.
        while self._sequels:
            try:
                sequel = self._sequels.popleft()
            except IndexError:  # another thread took it
                return
            sequel()

    def _send_to(self, dst: int) -> None:
        queue = self._leaving[dst]
        while queue and self._mailbox.send(dst, queue[0].label, queue[0].data):
            transfer = _pop(self._leaving, dst)
            transfer.dst = None
            self._note_progress(transfer)

    def _receive_from(self, src: int) -> None:
        while src in self._wanted:
            if src in self._arriving:
                tag, letter = self._arriving.pop(src)
            elif label := self._mailbox.open(src):
                tag, layout = read_label(label)
                takers = self._wanted[src].get(tag)
                room = (
                    takers[0].room_for(layout) if takers else np.empty(layout.shape, layout.dtype)
                )
                letter = Letter(room, layout.kind)
            else:
                return
            if not self._mailbox.receive(src, letter.data):
                self._arriving[src] = tag, letter
                return
            self._deliver(src, tag, letter)

    def _deliver(self, src: int, tag: int, letter: Letter) -> None:
        by_tag = self._wanted.get(src, {})
        while tag in by_tag:
            transfer = _pop(by_tag, tag)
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
