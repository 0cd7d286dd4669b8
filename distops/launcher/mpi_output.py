"""Sorting mpiexec's output back into that of its ranks.

mpiexec joins pieces of different ranks' lines as they come. But it can put a label before each
piece and each line, which is enough to take them apart again.
"""

import re
from collections.abc import Callable

from distops.launcher.events import Exited
from distops.launcher.mpi_rank import END_NOTE
from distops.launcher.mpiexec import OPEN_MPI, Mpiexec
from distops.launcher.output import STDERR, STDOUT, Sink

_LABEL = rb"\[\d+,(\d+)\]<std\w{3}>:"  # Open MPI's, which Hydra is told to imitate
_CUT_LABEL = re.compile(rb"\[(?:\d+(?:,\d*(?:\](?:<\w{0,6}(?:>:?)?)?)?)?)?\Z")
_WHOLE_NOTE = re.compile(re.escape(END_NOTE) + rb"(-?\d+)\n")


class Sorter:
    """Gives the ranks' text to `sink`, and mpiexec's own lines to `say`."""

    def __init__(self, mpiexec: Mpiexec, size: int, sink: Sink, say: Callable[[str], None]) -> None:
        gap = b" "
        if mpiexec.vendor != OPEN_MPI:
            self.options = ["-prepend-pattern", "[1,%r]<stdout>: "]
        elif int(mpiexec.version.partition(".")[0]) >= 5:
            self.options = ["--output", "tag"]
        else:
            self.options, gap = ["--tag-output"], b""
        self._label = re.compile(_LABEL + gap)
        self._size, self._sink, self._say = size, sink, say
        self._writer: dict[int, int | None] = {STDOUT: None, STDERR: None}
        self._held = {STDOUT: b"", STDERR: b""}  # what may be the start of a label
        self._own = b""  # mpiexec's unfinished line

    def take(self, _: int, stream: int, chunk: bytes) -> None:
        text, start = self._held[stream] + chunk, 0
        for label in self._label.finditer(text):
            if int(label[1]) < self._size:
                self._pass_on(stream, text[start : label.start()])
                self._writer[stream], start = int(label[1]), label.end()
        cut = _CUT_LABEL.search(text, start)
        end = cut.start() if cut else len(text)
        self._pass_on(stream, text[start:end])
        self._held[stream] = text[end:]

    def finish(self) -> None:
        for stream, text in self._held.items():
            self._pass_on(stream, text)
        if self._own:
            self._say(self._own.decode(errors="replace"))

    def _pass_on(self, stream: int, text: bytes) -> None:
        if (rank := self._writer[stream]) is not None and text:
            line, newline, text = text.partition(b"\n")
            self._sink(rank, stream, line + newline)
            if newline:
                self._writer[stream] = None
        # Open MPI ends its messages with a NUL.
        *lines, self._own = (self._own + text.replace(b"\0", b"")).split(b"\n")
        for line in filter(bytes.strip, lines):
            self._say(line.decode(errors="replace"))


class EndNotes:
    """A sink that takes out the notes of `mpi_rank.py`, however mpiexec has cut them."""

    def __init__(self, sink: Sink, on_end: Callable[[Exited], None]) -> None:
        self._sink, self._on_end = sink, on_end
        self._held: dict[tuple[int, int], bytes] = {}

    def take(self, rank: int, stream: int, piece: bytes) -> None:
        """`piece` is at most a line."""
        text = self._held.pop((rank, stream), b"") + piece
        before, mark, after = text.rpartition(END_NOTE[:1])
        tail = mark + after
        if note := _WHOLE_NOTE.fullmatch(tail):
            self._on_end(Exited(rank, int(note[1])))
            text = before
        elif mark and END_NOTE.startswith(tail.rstrip(b"-0123456789")):
            self._held[rank, stream], text = tail, before
        if text:
            self._sink(rank, stream, text)
