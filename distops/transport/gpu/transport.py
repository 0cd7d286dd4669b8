"""A communicator's GPU side. The ranks agree on the host, and an engine moves the data.

Each rank's device travels with the agreement, and each set of devices gets an engine on first use.
"""

import marshal
import warnings
from typing import Any, cast

from distops import cuda
from distops.arrays import Kind
from distops.transport.contract import Agreeing, Engine, Transport, share
from distops.transport.gpu.nccl import Nccl
from distops.transport.gpu.nccl_channel import NcclChannel
from distops.transport.gpu.sites import Site, obstacle
from distops.transport.gpu.staged import Staged
from distops.transport.gpu.streams import Placement
from distops.transport.gpu.watchdog import Watchdog


class GpuTransport:
    def __init__(self, host: Transport, exact_order: bool) -> None:
        self.host, self._exact_order = host, exact_order
        self.watchdog = Watchdog(host)
        self.last_device = 0
        self._engines: dict[bytes, Engine] = {}
        self.warned = False

    def place(self, kind: Kind, arrays: list[tuple[Any, Kind]], hint: Any) -> Placement:
        return Placement(self, kind, arrays, hint)

    def engine(self, devices: bytes, own: int) -> Engine:
        """Return the engine for the ranks' devices. All ranks call this after an agreement."""
        if devices not in self._engines:
            self._engines[devices] = self._start(own)
        return self._engines[devices]

    def warn_of_staging(self, reason: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"distops: {reason}", RuntimeWarning, stacklevel=2)

    def _start(self, device: int) -> Engine:
        rank, size = self.host.rank, self.host.size
        channel = NcclChannel(self.watchdog, device, rank, size)
        if size > 1:
            host = cast(Agreeing, self.host)
            sites = share(host, marshal.dumps(tuple(Site.of(device))))
            if reason := obstacle({at: Site(*marshal.loads(it)) for at, it in enumerate(sites)}):
                if rank == 0:
                    self.warn_of_staging(reason)
                self.warned = True
                return Staged(host)
            name = b"" if rank else cuda.load_nccl().get_unique_id()
            channel.start(share(host, name)[0])
        return Nccl(channel, self._exact_order)
