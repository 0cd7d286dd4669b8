"""The store of a job whose ranks meet through their launcher. Only other backends use it."""

import os
import socket
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch.distributed as dist

from distops import job
from distops.comm.communicator import Communicator
from distops.errors import BackendUnavailable


def create(comm: Communicator, address: str) -> Any:
    """Return a store that listens on no port so far. All ranks call this; rank 0 has `address`."""
    if comm.local_size == comm.size and (descriptor := _shared_file(comm)) is not None:
        # It opens the path for each call, and at its end, so the descriptor is never closed.
        return dist.FileStore(f"/proc/self/fd/{descriptor}", -1)
    return _LazyStore(comm, address)


def serve(store: Any) -> None:
    """A group that was written for another backend is being made, and may use `store`."""
    if isinstance(beneath := store._underlying_non_prefix_store, _LazyStore):
        beneath.is_served = True
        if beneath.rank == 0:
            beneath._connected()


def _shared_file(comm: Communicator) -> int | None:
    """Open a file that is in no folder, and so goes with the last rank however that ends."""
    descriptor, offer = None, None
    if comm.rank == 0:
        descriptor = os.memfd_create(name := f"distops-store-{job.new_nonce()}")
        os.fchmod(descriptor, 0o600)
        offer = f"/proc/{os.getpid()}/fd/{descriptor}", name
    path, name = comm.broadcast_object(offer)
    with suppress(OSError):  # ranks in containers may not see each other's processes
        if comm.rank and name in os.readlink(path):
            descriptor = os.open(path, os.O_RDWR)
    if all(comm.allgather_object(descriptor is not None)):
        return descriptor
    if descriptor is not None:
        os.close(descriptor)
    return None


def _passed_on(name: str) -> Any:
    return lambda self, *arguments: getattr(self._connected(), name)(*arguments)


class _LazyStore(dist.Store):  # type: ignore[misc]
    """A TCPStore that rank 0 starts to serve only when another backend needs it."""

    def __init__(self, comm: Communicator, address: str) -> None:
        super().__init__()
        self.rank, self.is_served, port = comm.rank, False, 0
        if comm.rank == 0:
            is_dual = socket.has_dualstack_ipv6()
            self._socket = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
            if is_dual:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            self._socket.bind(("", 0))
            port = self._socket.getsockname()[1]
        self._address, self._port = comm.broadcast_object((address, port))

    @cached_property
    def _store(self) -> Any:
        if not self.is_served:
            raise BackendUnavailable(
                f"rank {self.rank} needs PyTorch's store, which in a job of several hosts is "
                "served only once a group of another backend has been made. Set MASTER_ADDR and "
                "MASTER_PORT to have one from the start."
            )
        options: dict[str, Any] = {"timeout": self.timeout, "wait_for_workers": False}
        if self.rank == 0:
            self._socket.listen()
            options |= {"is_master": True, "master_listen_fd": self._socket.detach()}
        return dist.TCPStore(self._address, self._port, **options)

    def _connected(self) -> Any:
        self._store.set_timeout(self.timeout)  # PyTorch tells no Python store of a new one
        return self._store

    set, get, add, append = map(_passed_on, ["set", "get", "add", "append"])
    compare_set, delete_key = map(_passed_on, ["compare_set", "delete_key"])
    check, wait, num_keys, clone = map(_passed_on, ["check", "wait", "num_keys", "clone"])
