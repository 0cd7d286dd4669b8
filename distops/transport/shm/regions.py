"""How the ranks of one host come to share the memory of an array. See csrc/shm/region.h.

The first of them makes a memfd and leaves it at each other's abstract Unix socket. The ranks line
up between the steps, so no socket is ever waited on, and a lost peer shows as it does in any call.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from distops._core import map_region, new_memfd
from distops.arrays import Array
from distops.system.credentials import is_same_user


class RegionSetup(ExitStack):
    """One rank's steps: `prepare`, `deliver` and `attach`. Each may raise OSError."""

    def __init__(self, rank: int, local_peers: Sequence[int]) -> None:
        super().__init__()
        self._local_peers, self._part = local_peers, local_peers.index(rank)

    def prepare(self) -> bytes:
        """Return this rank's note: the region's id from the first, and an address from the rest."""
        if self._part == 0:
            self._fd = self._own(new_memfd("distops-array"))
            return os.urandom(8)
        self._listener = self.enter_context(_socket())
        self._listener.bind("")  # the kernel picks a free abstract name
        self._listener.listen()
        return bytes(self._listener.getsockname())

    def deliver(self, notes: Sequence[bytes]) -> None:
        """`notes` are those of all the communicator's ranks."""
        self._id = int.from_bytes(notes[self._local_peers[0]]) | 1
        for peer in self._local_peers[1:] if self._part == 0 else ():
            with _socket() as connection:
                connection.connect(notes[peer])
                if is_same_user(connection):
                    socket.send_fds(connection, [b"!"], [self._fd])

    def attach(self, nbytes: int) -> Array:
        """Return this rank's part of the region, as bytes."""
        fd = self._receive() if self._part else self._fd
        return map_region(fd, self._id, self._part, len(self._local_peers), nbytes)

    def _receive(self) -> int:
        while True:  # until accept() finds nobody left, and raises
            with self._listener.accept()[0] as connection:
                connection.setblocking(False)
                if is_same_user(connection):
                    for fd in socket.recv_fds(connection, 1, 1)[1]:
                        return self._own(fd)

    def _own(self, fd: int) -> int:
        self.callback(os.close, fd)
        return fd


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
