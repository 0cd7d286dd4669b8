"""Messages between the launcher and ranks that run our own code: a length, then the bytes."""

import os
import selectors
import socket
import sys
from collections import deque

from distops import mpi4py_alias

DESCRIPTOR = 3  # where a rank finds its end

_HEADER_BYTES = 8
_READ_BYTES = 1 << 18
_READS = 64  # at a time: more than a socket holds, yet a busy writer does not keep its reader


def command_for(module: str, under_mpi: bool = False) -> list[str]:
    """Return the command that calls `main()` of `module`, with this process's import path."""
    start = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {module} as m"
    has_alias = not under_mpi and mpi4py_alias.is_wanted(os.environ)
    path = mpi4py_alias.import_path(map(str, sys.path), has_alias)
    return [sys.executable, "-c", f"{start}; m.main()", *path]


def _header(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES)


class RankEnd:
    """A rank's end, which blocks."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=DESCRIPTOR)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._reader = self._socket.makefile("rb")

    def send(self, message: bytes) -> None:
        self._socket.sendall(_header(message))
        if message:
            self._socket.sendall(message)

    def receive(self) -> bytes:
        return self._reader.read(int.from_bytes(self._reader.read(_HEADER_BYTES)))

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


class LauncherEnd:
    """The launcher's end, which never blocks: a rank may freeze in mid-message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self.unsent: deque[memoryview] = deque()
        self._received = bytearray()

    @property
    def awaited(self) -> int:
        """The selector's events after which to call `exchange`."""
        if self.ended:
            return 0
        return selectors.EVENT_READ | (selectors.EVENT_WRITE if self.unsent else 0)

    def send(self, message: bytes) -> None:
        if not self.ended:
            self.unsent += memoryview(_header(message)), memoryview(message)
            self._write()

    def exchange(self) -> list[bytearray]:
        """Send what there is room for, and return the messages that have arrived whole."""
        self._write()
        self._read()
        messages: list[bytearray] = []
        while True:
            end = _HEADER_BYTES + int.from_bytes(self._received[:_HEADER_BYTES])
            if len(self._received) < end:
                return messages
            messages.append(self._received[_HEADER_BYTES:end])
            del self._received[:end]

    def _write(self) -> None:
        try:
            while self.unsent:
                sent = self.socket.send(self.unsent[0], socket.MSG_NOSIGNAL)
                if rest := self.unsent.popleft()[sent:]:
                    self.unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:  # the other end has gone, as reading will show
            self.unsent.clear()

    def _read(self) -> None:
        try:
            for _ in range(_READS):
                self._received += (chunk := self.socket.recv(_READ_BYTES))
                if not chunk:
                    self.ended = True
                    return
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
