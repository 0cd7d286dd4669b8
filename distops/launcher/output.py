"""Carrying what ranks print."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from fcntl import F_GETPIPE_SZ, fcntl

STDOUT, STDERR = 1, 2

Sink = Callable[[int, int, bytes], None]  # takes the rank, STDOUT or STDERR, and the text

_LONGEST_LINE = 1 << 20  # a longer one is passed on in pieces


def write_text(stream: int, lines: bytes) -> None:
    """Write to the caller's streams, which may take only text, as a notebook's do."""
    if (file := sys.stdout if stream == STDOUT else sys.stderr) is not None:
        # Whatever its own encoding decodes, it can write.
        text = lines.decode(getattr(file, "encoding", None) or "utf-8", "backslashreplace")
        print(text, end="", file=file, flush=True)


class Pipe:
    """One output stream of one rank, passed on as it comes."""

    def __init__(self, descriptor: int, take: Callable[[bytes], None]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.ended = False
        self._take = take

    def read(self) -> None:
        """Pass on all that is in the pipe."""
        try:
            chunk = os.read(self.descriptor, fcntl(self.descriptor, F_GETPIPE_SZ))
        except BlockingIOError:
            return
        self.ended = not chunk
        if chunk:
            self._take(chunk)


class Lines:
    """Passes on whole lines. A carriage return ends a line too, for progress bars."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._unfinished: defaultdict[tuple[int, int], bytearray] = defaultdict(bytearray)

    def take(self, rank: int, stream: int, chunk: bytes) -> None:
        held = self._unfinished[rank, stream]
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end and len(held) >= _LONGEST_LINE:
            end = len(chunk.rstrip(bytes(range(0x80, 0xC0)))[:-1])  # before a character of UTF-8
        elif not end:
            held += chunk
            return
        self._unfinished[rank, stream] = bytearray(chunk[end:])
        self._sink(rank, stream, bytes(held) + chunk[:end])

    def finish(self, rank: int) -> None:
        """End the last lines of `rank`, so that no other's joins them."""
        for stream in (STDOUT, STDERR):
            if held := self._unfinished.pop((rank, stream), None):
                self._sink(rank, stream, bytes(held) + b"\n")
