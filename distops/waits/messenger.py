"""Short messages between a job's processes, apart from all communicators. Any may be lost.

On a host each is one connection to an abstract Unix socket, between processes of one user. To other
hosts they go with a `Carrier`. Processes that share neither are reached through others.
"""

import marshal
import os
import select
import socket
import time
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from distops.system import host
from distops.system.credentials import is_same_user

_PREFIX = "distops-status"
_FORMAT = b"distops waits 1\n"  # begins a packet. Another release's `status` is not understood.
_PEER_SECONDS = 0.5  # for the other end of a connection, which may have been stopped
_BACKLOG = 4096


class Name(NamedTuple):
    """What an address tells of a process, even if it does not answer."""

    job: str
    rank: int
    size: int
    host: str

    @classmethod
    def of(cls, address: str) -> "Name":
        *_, job, rank, size, place, _ = address.split("-")
        return cls(job, int(rank), int(size), place)


class Carrier(Protocol):
    def carry(self, address: str, packet: bytes) -> bool:
        """Send `packet` in time, and tell whether it is for a process that this reaches."""

    def reaches(self, address: str) -> bool: ...

    def pump(self) -> None:
        """Move packets, if the calling thread may."""


def label(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def listening() -> set[str]:
    """Return the addresses on this host, whoever's they are."""
    with open("/proc/net/unix", errors="replace") as sockets:
        names = (line.rstrip("\n").partition(" @")[2] for line in sockets)
        return {name for name in names if _is_address(name)}


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return name.startswith(_PREFIX) and Name.of(name).size > 0
    return False


def connect(address: str) -> socket.socket | None:
    """Return None unless a process of this user listens there. Raise OSError if it is too busy."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_PEER_SECONDS)
        connection.connect(f"\0{address}")
        if is_same_user(connection):
            return connection
    except ConnectionRefusedError:
        pass
    except BaseException:
        connection.close()
        raise
    connection.close()
    return None


class Messenger:
    """One thread sends and receives. Any may `ring` and `deliver`."""

    def __init__(self, job: str = "", rank: int = 0, size: int = 0) -> None:
        """The default is for an onlooker."""
        self.host = label(host.identity())
        self.address = f"{_PREFIX}-{label(job)}-{rank}-{size}-{self.host}-{os.urandom(8).hex()}"
        self.carriers: list[Carrier] = []
        self._inbox: deque[bytes] = deque()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(_BACKLOG)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def close(self) -> None:
        self._listener.close()
        os.close(self._bell)

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def deliver(self, packet: bytes) -> None:
        self._inbox.append(packet)
        self.ring()

    def is_neighbour(self, address: str) -> bool:
        near = Name.of(address).host == self.host
        return near or any(carrier.reaches(address) for carrier in self.carriers)

    def send(self, path: Sequence[str], body: Any, back: Sequence[str] = ()) -> bool:
        """Send plain data to the last of `path`. Return False if the first has ended."""
        packet = _FORMAT + marshal.dumps((list(path[1:]), [self.address, *back], body), 2)
        if path[0] == self.address:
            self.deliver(packet)
        elif not any(carrier.carry(path[0], packet) for carrier in self.carriers):
            with suppress(OSError):
                if (connection := connect(path[0])) is None:
                    return False
                with connection:
                    connection.sendall(packet, socket.MSG_NOSIGNAL)
                    connection.shutdown(socket.SHUT_WR)  # a forked child may hold it too
        return True

    def wait(self, seconds: float | None) -> None:
        """Return once something comes, or the bell rings."""
        poller = select.poll()
        for source in (self._listener, self._bell):
            poller.register(source, select.POLLIN)
        poller.poll(None if seconds is None else seconds * 1000)

    def receive(self) -> list[tuple[list[str], Any]]:
        """Return the messages that have come, each with the path back."""
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        self._accept()
        messages = []
        while self._inbox:
            if not (packet := self._inbox.popleft()).startswith(_FORMAT):
                continue
            with suppress(EOFError):  # its sender was cut short
                path, back, body = marshal.loads(packet.removeprefix(_FORMAT))
                if path:
                    self.send(path, body, back)
                else:
                    messages.append((back, body))
        return messages

    def _accept(self) -> None:
        for _ in range(_BACKLOG):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # the program has all the descriptors that it may have
                time.sleep(_PEER_SECONDS)
                return
            with connection, suppress(OSError):
                if is_same_user(connection):
                    connection.settimeout(_PEER_SECONDS)
                    chunks = iter(partial(connection.recv, 1 << 16), b"")
                    self._inbox.append(b"".join(chunks))
