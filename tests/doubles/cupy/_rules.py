"""NCCL's rules for threads and for the order of launches, which it does not check itself."""

import itertools
import os
import threading
from collections import defaultdict, deque
from contextlib import contextmanager

_REMEMBERED = 64  # launches, for each pair of devices

_lock = threading.RLock()
_running = []
_launches = itertools.count()
_shared = defaultdict(lambda: deque(maxlen=_REMEMBERED))


class Running:
    """A thread that is inside NCCL."""

    def __init__(self, device, owner):
        self.thread, self.device, self.owner = threading.get_ident(), device, owner
        self.is_lost = lambda: False  # whether it waits for a peer that has gone


@contextmanager
def running(device, owner):
    """Give the call, and the other threads' calls on the device."""
    call = Running(device, owner)
    with _lock:
        others = [it for it in _running if it.device == device and it.thread != call.thread]
        _running.append(call)
    try:
        yield call, others
    finally:
        _running.remove(call)


class Launches:
    """Pairs one communicator's launches with its peers', each numbered in its own process."""

    def __init__(self, device, refuse, report):
        """On a disagreement, `report` is called once, and `refuse` of each communicator in it."""
        self._device, self._refuse, self._report = device, refuse, report
        self._own, self._theirs = defaultdict(deque), defaultdict(deque)

    def number(self):
        """Return a new launch's number, and what the peers are told of it."""
        number = next(_launches)
        return number, ((os.getpid(), self._device), number)

    def note_own(self, peer, side, number):
        self._note(self._own, peer, side, number)

    def note_theirs(self, peer, notice):
        side, launch = notice
        self._note(self._theirs, peer, side, launch)

    def _note(self, queues, peer, side, launch):
        with _lock:
            queues[peer, side].append(launch)
            if not (self._own[peer, side] and self._theirs[peer, side]):
                return
            own, (place, theirs) = (it[peer, side].popleft() for it in (self._own, self._theirs))
            earlier = _shared[self._device, place]
            crossed = {it for here, there, it in earlier if (own - here) * (theirs - there) < 0}
            earlier.append((own, theirs, self._refuse))
        if crossed:
            self._report()
            for refuse in crossed | {self._refuse}:
                refuse()
