"""Showing the output of `distops run`: whole lines, yet live prompts and progress bars."""

import math
import os
import sys
import time
from collections.abc import Iterable
from typing import BinaryIO

from distops.launcher.output import STDERR, STDOUT

_PATIENCE_SECONDS = 0.05  # before an unfinished line is shown, since print() writes in pieces
_HOLD_SECONDS = 2.0  # for which an unfinished line that is showing may hold up the others


class _Source:
    """One stream of one rank."""

    def __init__(self, file: BinaryIO, tag: bytes) -> None:
        self.file, self.tag = file, tag
        self.unshown = bytearray()
        self.since = 0.0  # when the oldest of `unshown` came
        self.is_bar = False  # its current line redraws itself, so cutting it short does no harm

    def is_urgent(self) -> bool:
        return b"\n" in self.unshown or b"\r" in self.unshown


class _Screen:
    """A file or terminal, whose last line belongs to one source until it ends."""

    def __init__(self) -> None:
        self._waiting: dict[_Source, None] = {}  # in order of arrival
        self._owner: _Source | None = None
        self._held_since = math.inf
        self._last = b"\n"

    def add(self, source: _Source, text: bytes) -> None:
        if not source.unshown:
            source.since = time.monotonic()
        source.unshown += text
        self._waiting[source] = None

    def end_line(self, source: _Source) -> None:
        if not source.unshown.endswith(b"\n") and (source.unshown or source is self._owner):
            self.add(source, b"\n")

    def show(self, hold: float = _HOLD_SECONDS) -> float:
        """Write what is due, and return the seconds until more may be."""
        now = time.monotonic()
        if (owner := self._owner) and owner.unshown:
            self._write(owner, owner.unshown.rfind(b"\n") + 1 or len(owner.unshown))
        if self._owner and not self._owner.is_bar:
            if not any(source.is_urgent() for source in self._waiting):
                return math.inf
            self._held_since = min(self._held_since, now)
            if now < self._held_since + hold:
                return self._held_since + hold - now
        self._held_since = math.inf
        for source in list(self._waiting):
            if end := source.unshown.rfind(b"\n") + 1:
                self._write(source, end)
        for source in list(self._waiting):
            if now < source.since + _PATIENCE_SECONDS:
                continue
            if not self._owner or self._owner.is_bar or source.is_urgent():
                self._write(source, len(source.unshown))
        return _PATIENCE_SECONDS if self._waiting else math.inf

    def _write(self, source: _Source, length: int) -> None:
        text = bytes(source.unshown[:length])
        del source.unshown[:length]
        source.since = time.monotonic()
        if not source.unshown:
            del self._waiting[source]
        _, newline, line = text.rpartition(b"\n")
        source.is_bar = b"\r" in line or (source.is_bar and not newline)
        if (owner := self._owner) and owner is not source:
            # Bars draw over one another, as they would with no launcher.
            self._emit(owner, b"\r" if owner.is_bar and source.is_bar and not newline else b"\n")
        self._emit(source, text)
        self._owner = source if line else None

    def _emit(self, source: _Source, text: bytes) -> None:
        for piece in text.splitlines(keepends=True) if source.tag else [text]:
            is_start = self._last == b"\n" or (self._last == b"\r" and piece != b"\n")
            source.file.write(source.tag + piece if is_start and piece != b"\r" else piece)
            self._last = piece[-1:]
        source.file.flush()


class Console:
    """Takes the ranks' output in pieces of any size, and copies it to their logs."""

    def __init__(self, size: int, tagged: bool, log_dir: str | None) -> None:
        self._log_dir = log_dir
        self._has_warned = False
        files = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
        self._screens = {STDOUT: _Screen(), STDERR: _Screen()}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._screens[STDERR] = self._screens[STDOUT]
        self._sources = {
            (rank, stream): _Source(file, b"[%d] " % rank if tagged else b"")
            for rank in range(size)
            for stream, file in files.items()
        }
        if log_dir is not None:
            os.makedirs(log_dir, exist_ok=True)
        for rank, stream in self._sources:
            self._write_log(rank, stream, b"", "wb")

    def take(self, rank: int, stream: int, text: bytes) -> None:
        self.log(rank, stream, text)
        self._screens[stream].add(self._sources[rank, stream], text)

    def log(self, rank: int, stream: int, text: bytes) -> None:
        try:
            self._write_log(rank, stream, text, "ab")
        except OSError as error:  # the job matters more than a copy of its output
            if not self._has_warned:
                self._has_warned = True
                self.say(f"distops run: the logs in {self._log_dir} will be incomplete: {error}")

    def _write_log(self, rank: int, stream: int, text: bytes, mode: str) -> None:
        if self._log_dir is not None:
            name = f"rank{rank}.{'out' if stream == STDOUT else 'err'}"
            with open(os.path.join(self._log_dir, name), mode) as log:
                log.write(text)

    def show(self) -> float:
        """Write what is due, and return the seconds until more may be."""
        return min(screen.show() for screen in self._screens.values())

    def finish(self, ranks: Iterable[int]) -> None:
        """End the last lines of `ranks`, so that no other's joins them."""
        for rank in ranks:
            for stream, screen in self._screens.items():
                screen.end_line(self._sources[rank, stream])
        self.show()

    def say(self, text: str) -> None:
        """Write the launcher's own words, after all the lines that are waiting."""
        for screen in self._screens.values():
            screen.show(hold=0)
        line = f"{text}\n".encode(errors="backslashreplace")
        self._screens[STDERR].add(_Source(sys.stderr.buffer, b""), line)
        self._screens[STDERR].show(hold=0)
