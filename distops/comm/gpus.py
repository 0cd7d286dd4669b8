"""A communicator's GPU side, which is imported and started by its first GPU call."""

import threading
from typing import TYPE_CHECKING, Any

from distops._core import Gate
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError
from distops.transport.contract import Transport

if TYPE_CHECKING:
    from distops.transport.gpu import GpuTransport


class Gpus:
    def __init__(self, host: Transport, gate: Gate, exact_order: bool) -> None:
        self._host: Transport | None = host
        self._gate, self.exact_order = gate, exact_order
        self._lock = threading.Lock()  # a collective and a transfer may both be the first
        self.started: GpuTransport | None = None
        self.express: Any = None
        self._has_raised = False  # whether a call has said that the communicator is broken

    def transport(self) -> "GpuTransport":
        with self._lock:
            if self._host is None:
                raise DistopsError("the communicator was closed during the call.")
            if self.started is None:
                from distops.comm.gpu_express import GpuExpress
                from distops.transport.gpu import GpuTransport

                self.started = GpuTransport(self._host, self.exact_order)
                self.express = GpuExpress(self.started, self._gate)
            return self.started

    def explain(self, error: Exception) -> None:
        """The host knows only that this rank broke the communicator. Say why it did."""
        if self.started and isinstance(error, PeerLostError | CollectiveTimeout):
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
        started, self._host, self.started, self.express = self.started, None, None, None
        if started:
            started.watchdog.close(patience)
