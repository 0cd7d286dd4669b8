"""One order for a device's NCCL launches, on which all ranks agree.

NCCL deadlocks unless ranks launch the calls that they share in the same order, across communicators
too, and it takes one thread at a time on a device. Threads and transfers give no such order.

So once all its ranks have come to a call, each draws a ticket with a stamp from its device's
logical clock. They exchange the stamps, and all fix their tickets at the greatest. A ticket's turn
comes when it is fixed and has the device's least stamp: fixing only raises a stamp, and later
tickets are drawn past it. This is Skeen's algorithm. No launch waits for a call that a peer has
yet to make.
"""

import os
import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from distops.transport.gpu.pending import LOOK_SECONDS

_CLOCK_BYTES = 8

# Enter this, and never the Condition, whose methods are Python: Ctrl-C in those leaves it held.
guard = threading.RLock()  # of all tickets
changed = threading.Condition(guard)  # notified when a turn may have come


class Ticket:
    """Waking a thread costs more than a launch, so a device's only ticket notifies nobody."""

    __slots__ = "is_awaited", "is_fixed", "order", "stamp"

    def __init__(self, order: "LaunchOrder") -> None:
        """Draw it under `guard`, and add it to the order's tickets before letting go."""
        order.clock += 1
        self.order, self.stamp = order, order.clock.to_bytes(_CLOCK_BYTES) + order.tie_break
        self.is_fixed = False
        self.is_awaited = False  # by another thread than the one that will fix it

    def fix(self, stamp: bytes) -> bool:
        """Take the greatest of the other ranks' stamps. Return whether it is the only ticket."""
        order = self.order
        with guard:
            if stamp > self.stamp:
                self.stamp = stamp
                order.clock = max(order.clock, int.from_bytes(stamp[:_CLOCK_BYTES]))
            self.is_fixed, is_only = True, len(order.tickets) == 1 and self in order.tickets
            if self.is_awaited or not is_only:
                changed.notify_all()
            return is_only

    def await_turn(self, seconds: float) -> bool:
        with guard:
            return changed.wait_for(lambda: self.order.due()[:1] == [self], seconds)

    def give_back(self) -> None:
        with guard:
            self.order.tickets.discard(self)
            if self.order.tickets:
                changed.notify_all()


class LaunchOrder:
    def __init__(self, device: int) -> None:
        self.device, self.clock, self.tie_break = device, 0, os.urandom(8)
        self.tickets: set[Ticket] = set()
        self.lock = threading.RLock()  # held inside NCCL

    def due(self) -> list[Ticket]:
        """Return the ticket whose turn it is, and those that are sure to follow it."""
        with guard:
            in_order = sorted(self.tickets, key=lambda ticket: ticket.stamp)
            return list(takewhile(lambda ticket: ticket.is_fixed, in_order))

    def run_locked(self, check: Callable[[], None], call: Callable[..., Any], *args: Any) -> Any:
        """Make NCCL calls as the device's only thread. `check` may end the wait by raising."""
        lock = self.lock
        try:
            while not (lock := self.lock).acquire(True, LOOK_SECONDS):
                check()
            return call(*args)
        finally:
            # Ctrl-C can come after any call, so none may precede this, and only the lock knows
            # whether it was acquired.
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass

    def replace_lock(self) -> None:
        """Its holder waits inside NCCL for a peer that will not come."""
        self.lock = threading.RLock()


_orders: dict[int, LaunchOrder] = {}


def order_of(device: int) -> LaunchOrder:
    return _orders.get(device) or _orders.setdefault(device, LaunchOrder(device))
