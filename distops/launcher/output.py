"""Carrying what ranks print, in whole lines."""

import os
import sys
from collections.abc import Callable
from fcntl import F_GETPIPE_SZ, fcntl

STDOUT, STDERR = 1, 2

Sink = Callable[[int, int, bytes], None]  # takes the rank, STDOUT or STDERR, and the text


def write_bytes(rank: int, stream: int, lines: bytes) -> None:
    """A sink that passes the bytes on unchanged."""
    file = sys.stdout if stream == STDOUT else sys.stderr
    file.buffer.write(lines)
    file.flush()


def write_text(rank: int, stream: int, lines: bytes) -> None:
    """A sink for callers whose streams may take only text, as a notebook's do."""
    file = sys.stdout if stream == STDOUT else sys.stderr
    print(lines.decode(errors="replace"), end="", file=file, flush=True)


class Pipe:
    """One output stream of one rank, passed on as it comes."""

    def __init__(self, rank: int, stream: int, descriptor: int, sink: Sink) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.ended = False
        self._capacity = fcntl(descriptor, F_GETPIPE_SZ)
        self._rank, self._stream, self._sink = rank, stream, sink

    def read(self) -> None:
        try:
            chunk = os.read(self.descriptor, self._capacity)
        except BlockingIOError:
            return
        self.ended = not chunk
        if chunk:
            self._take(chunk)

    def flush(self) -> None:
        self.read()

    def _take(self, chunk: bytes) -> None:
        self._sink(self._rank, self._stream, chunk)


class LinePipe(Pipe):
    """Passes on whole lines. A carriage return ends a line too, for progress bars."""

    def __init__(self, rank: int, stream: int, descriptor: int, sink: Sink) -> None:
        super().__init__(rank, stream, descriptor, sink)
        self._unfinished = bytearray()

    def _take(self, chunk: bytes) -> None:
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if end:
            lines = bytes(self._unfinished) + chunk[:end]
            self._unfinished = bytearray(chunk[end:])
            self._sink(self._rank, self._stream, lines)
        else:
            self._unfinished += chunk

    def flush(self) -> None:
        """Pass on everything, ending the last line so that no other rank's joins it."""
        self.read()
        if self._unfinished:
            line, self._unfinished = bytes(self._unfinished) + b"\n", bytearray()
            self._sink(self._rank, self._stream, line)
