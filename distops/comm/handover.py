"""Sends and receives of GPU arrays. Notices in the host's mailbox arrange what NCCL then moves.

NCCL has no tags, and its kernels spin until the peer's run. So nothing is enqueued until both ranks
are there. The sender makes an offer, which has its place among the pair's letters. The answer is

    accept   the receive is enqueued, so enqueue the send;
    connect  start a link with this NCCL id, and then offer again;
    stage    NCCL cannot join us, so send the data itself through the mailbox.
"""

import marshal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array
from distops.comm.call import encode
from distops.comm.letters import NOTICE, Letter, Transfer, read_label
from distops.comm.streams import mark
from distops.transport import staged
from distops.transport.contract import Mailbox
from distops.transport.gpu import GpuTransport
from distops.transport.nccl_link import Link
from distops.transport.sites import Site, obstacle

_NO_DATA = np.empty(0, np.uint8)


@dataclass
class _Offer:
    transfer: Transfer
    connecting: Link | None = None
    is_taken: bool = False


class Handover:
    """`Transfers` calls this under its lock."""

    def __init__(self, gpu: GpuTransport, mailbox: Mailbox) -> None:
        self._gpu, self._mailbox = gpu, mailbox
        self.offers: dict[int, _Offer] = {}  # by receiver
        self.outbox: dict[int, deque[tuple[bytes, Array]]] = {}
        self._links: dict[tuple[bool, int, int, int], Link] = {}
        self._site = cache(Site.of)

    def flush(self, dst: int) -> bool:
        """Return whether all that was posted to `dst` has left."""
        queue = self.outbox.get(dst)
        while queue and self._mailbox.send(dst, *queue[0]):
            queue.popleft()
        if not queue:
            self.outbox.pop(dst, None)
        return not queue

    def push(self, dst: int, transfer: Transfer) -> bool:
        """Move a send along, and return whether it is enqueued."""
        offer = self.offers.get(dst)
        if offer is None or (offer.connecting and offer.connecting.start.done):
            self.offers[dst] = offer = _Offer(transfer)
            if transfer.data.size:
                self._post(dst, "offer", transfer.label, tuple(self._site(_device(transfer))))
            else:
                self._stage(dst, offer)
        self._gpu.watchdog.check()
        if self.flush(dst) and offer.is_taken:
            del self.offers[dst]
            return True
        return False

    def read(
        self, src: int, notice: bytes, taker_of: Callable[[bytes], tuple[Transfer, bool]]
    ) -> tuple[bytes, Letter] | None:
        """Act on a notice. Return the label and the letter, if one is now on its way.

        `taker_of(label)` gives a transfer that waits for `src`, and whether the letter is for it.
        """
        what, *details = marshal.loads(notice[len(NOTICE) :])
        if what == "offer":
            label, site = details
            letter = self._answer(src, label, Site(*site), *taker_of(label))
            return letter and (label, letter)
        offer = self.offers[src]
        transfer, device = offer.transfer, _device(offer.transfer)
        if what == "stage":
            self._gpu.warned = True  # by the receiver
            self._stage(src, offer)
        elif what == "connect":
            offer.connecting = self._connect(True, src, device, *details)
        else:
            link = self._links[True, src, device, details[0]]
            transfer.sent = link.move(transfer.data, transfer.filled)
            offer.is_taken = True
        return None

    def _answer(
        self, src: int, label: bytes, theirs: Site, transfer: Transfer, is_taker: bool
    ) -> Letter | None:
        _, layout = read_label(label)
        with transfer.receiving(layout.kind) as device:
            if reason := obstacle({src: theirs, self._gpu.host.rank: self._site(device)}):
                self._gpu.warn_of_staging(reason)
                self._post(src, "stage")
            elif link := self._links.get((False, src, device, theirs.device)):
                room = transfer.gpu_room_for(layout) if is_taker else layout.empty()
                letter = Letter(room, layout.kind, link.move(room, mark()))
                self._post(src, "accept", device)
                return letter
            else:
                name = cuda.load_nccl().get_unique_id()
                self._connect(False, src, device, theirs.device, name)
                self._post(src, "connect", device, name)
        return None

    def _connect(self, sends: bool, peer: int, device: int, theirs: int, name: bytes) -> Link:
        link = Link(self._gpu.watchdog, device, peer, name, sends)
        self._links[sends, peer, device, theirs] = link
        return link

    def _stage(self, dst: int, offer: _Offer) -> None:
        with offer.transfer.sending():
            letter = offer.transfer.label, staged.download(offer.transfer.data)
        self.outbox.setdefault(dst, deque()).append(letter)
        offer.is_taken = True

    def _post(self, dst: int, *notice: Any) -> None:
        self.outbox.setdefault(dst, deque()).append((NOTICE + encode(notice), _NO_DATA))


def _device(transfer: Transfer) -> int:
    data: Any = transfer.data
    return int(data.device.id)
