"""A communicator's GPU side, which is imported and started by its first GPU call."""

import threading
from typing import TYPE_CHECKING

from distops.comm import messages
from distops.errors import BROKEN, PeerLostError
from distops.transport.contract import Transport

if TYPE_CHECKING:
    from distops.transport.gpu.rendezvous import Control, Rendezvous
    from distops.transport.gpu.transport import GpuTransport

_starting = threading.RLock()  # a collective and a transfer may both be the first


class Gpus:
    started: "GpuTransport | None" = None
    _rendezvous: "Rendezvous | None" = None
    _has_raised = False  # whether a call has said that the communicator is broken

    def __init__(self, host: Transport, exact_order: bool) -> None:
        self._host: Transport | None = host
        self.exact_order = exact_order

    def transport(self) -> "GpuTransport":
        if started := self.started:
            return started
        from distops.transport.gpu.transport import GpuTransport

        with _starting:
            if self._host is None:
                raise messages.closed_during_call()
            self.started = self.started or GpuTransport(self._host, self.exact_order)
            return self.started

    def rendezvous(self, send: "Control", recv: "Control") -> "Rendezvous":
        from distops.transport.gpu.rendezvous import Rendezvous

        gpu = self.transport()
        with _starting:
            self._rendezvous = self._rendezvous or Rendezvous(gpu, send, recv)
            return self._rendezvous

    def explain(self, error: Exception) -> None:
        """The host knows only that this rank broke the communicator. Say why it did."""
        if self.started and isinstance(error, BROKEN):
            watchdog, self._has_raised = self.started.watchdog, True
            if watchdog.cause and isinstance(error, PeerLostError):
                error.args = (
                    f"{watchdog.cause}. The communicator is broken. Run with NCCL_DEBUG=WARN for "
                    "NCCL's own account.",
                )

    def finish(self) -> None:
        """Wait for the work that is enqueued. Raise if some was aborted and no call has said so."""
        if self.started:
            self.started.watchdog.close(float("inf"))
            if self.started.watchdog.cut_short and not self._has_raised:
                self.started.watchdog.check()

    def close(self, patience: float) -> None:
        started, self._host, self.started, self._rendezvous = self.started, None, None, None
        if started:
            started.watchdog.close(patience)
