"""A communicator's GPU side. The ranks agree on the host, and an engine moves the data.

Each rank's device travels with the agreement, and each set of devices gets an engine on first use.
"""

import marshal
import threading
import warnings
from collections.abc import Hashable
from typing import cast
from weakref import WeakValueDictionary

from distops import cuda
from distops.transport.contract import Agreeing, Engine, Transport, share
from distops.transport.gpu.background import Background
from distops.transport.gpu.launch_thread import LaunchThread
from distops.transport.gpu.nccl import Nccl
from distops.transport.gpu.nccl_channel import NcclChannel
from distops.transport.gpu.own_streams import OwnStream
from distops.transport.gpu.sites import Site, obstacle
from distops.transport.gpu.staged import Staged
from distops.transport.gpu.watchdog import EndProcess, Watchdog


class GpuTransport:
    def __init__(self, host: Transport, exact_order: bool, end_process: EndProcess) -> None:
        self.host, self._exact_order = host, exact_order
        self.watchdog = Watchdog(host, end_process)
        self.launch_thread = LaunchThread(self.watchdog)
        # Submitted calls. The watchdog holds each for as long as there is work to wait for.
        self._unjoined: WeakValueDictionary[Hashable, Background] = WeakValueDictionary()
        self._own_streams: dict[tuple[int, bool], OwnStream] = {}
        self._lock = threading.RLock()  # of those two
        self.last_device = 0
        self._engines: dict[bytes, Engine] = {}
        self.warned = False

    def engine(self, devices: bytes, own: int) -> Engine:
        """Return the engine for the ranks' devices. All ranks call this after an agreement."""
        if devices not in self._engines:
            self._engines[devices] = self._start(own)
        return self._engines[devices]

    def own_stream(self, device: int, for_transfers: bool) -> OwnStream:
        """Transfers have a second, since they are independent of the collectives."""
        with self._lock:
            if (key := (device, for_transfers)) not in self._own_streams:
                self._own_streams[key] = OwnStream(device)
            return self._own_streams[key]

    def note_unjoined(self, key: Hashable, background: Background) -> None:
        with self._lock:
            self._unjoined[key] = background

    def unjoined(self) -> dict[Hashable, Background]:
        with self._lock:
            return dict(self._unjoined.items())

    def join_submitted(self) -> bool:
        """Order streams after the submitted collectives that have run. Return whether all are."""
        for key, background in self.unjoined().items():
            if background.join():
                with self._lock:
                    if self._unjoined.get(key) is background:
                        del self._unjoined[key]
        return not self._unjoined

    def close(self, patience: float) -> None:
        """Give the work that is enqueued `patience` seconds to finish, and free NCCL."""
        self.watchdog.close(patience)
        self.launch_thread.retire()
        if self.watchdog.is_idle():
            for own in self._own_streams.values():
                own.give_back()

    def warn_of_staging(self, reason: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"distops: {reason}", RuntimeWarning, stacklevel=2)

    def _start(self, device: int) -> Engine:
        rank, size = self.host.rank, self.host.size
        channel = NcclChannel(self.watchdog, self.launch_thread, device, rank, size)
        if size > 1:
            host = cast(Agreeing, self.host)
            sites = share(host, marshal.dumps(tuple(Site.of(device))))
            if reason := obstacle({at: Site(*marshal.loads(it)) for at, it in enumerate(sites)}):
                if rank == 0:
                    self.warn_of_staging(reason)
                self.warned = True
                return Staged(host)
            name = b"" if rank else cuda.load_nccl().get_unique_id()
            channel.name = share(host, name)[0]
        return Nccl(channel, self._exact_order)
