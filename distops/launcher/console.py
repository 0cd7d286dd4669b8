"""Showing the output of `distops run`: whole lines, yet live prompts and progress bars."""

import math
import os
import select
import time
from collections.abc import Callable, Iterable

from distops import outputs
from distops.launcher.output import STDERR, STDOUT
from distops.launcher.writer import RETRY_SECONDS, Writer

_PATIENCE_SECONDS = 0.05  # before an unfinished line is shown, since print() writes in pieces
_HOLD_SECONDS = 2.0  # for which an unfinished line that is showing may hold up the others
_HELD_BYTES = 8 << 20  # beyond which nothing waits for a line to end
_PIECE_BYTES = 1 << 16  # that are tagged and queued at a time


def _write_all(stream: int, text: bytes) -> None:
    while text:
        select.select([], [stream], [])  # another process may have made it non-blocking
        text = text[os.write(stream, text) :]


class _Source:
    """One stream of one rank."""

    def __init__(self, stream: int, tag: bytes, is_launchers: bool = False) -> None:
        self.stream, self.tag, self.is_launchers = stream, tag, is_launchers
        self.unshown = bytearray()
        self.whole = 0  # the bytes of `unshown` that are whole lines
        self.is_urgent = False  # `unshown` ends a line, or redraws one
        self.since = 0.0  # when the oldest of `unshown` came
        self.is_bar = False  # its current line redraws itself, so cutting it short does no harm


class _Screen:
    """A file or terminal, whose last line belongs to one source until it ends."""

    def __init__(self) -> None:
        self.writer = Writer(_write_all)
        self._held_bytes = 0
        self._waiting: dict[_Source, None] = {}  # in order of arrival
        self._owner: _Source | None = None
        self._held_since = math.inf
        self._last = b"\n"

    def add(self, source: _Source, text: bytes) -> None:
        if not source.unshown:
            source.since = time.monotonic()
        if end := text.rfind(b"\n") + 1:
            source.whole = len(source.unshown) + end
        source.is_urgent |= end > 0 or b"\r" in text
        source.unshown += text
        self._held_bytes += len(text)
        self._waiting[source] = None

    def end_line(self, source: _Source) -> None:
        if not source.unshown.endswith(b"\n") and (source.unshown or source is self._owner):
            self.add(source, b"\n")

    def show(self, hold: float = _HOLD_SECONDS) -> float:
        """Write what is due, and return the seconds until more may be."""
        now = time.monotonic()
        if (owner := self._owner) and owner.unshown:
            self._write(owner, owner.whole or len(owner.unshown))
        if self._held_bytes > _HELD_BYTES:
            self._write_whole_lines()
            while self._held_bytes > _HELD_BYTES // 2:
                longest = max(self._waiting, key=lambda source: len(source.unshown))
                self._write(longest, len(longest.unshown))
        if self._owner and not self._owner.is_bar:
            if not any(source.is_urgent for source in self._waiting):
                return math.inf
            self._held_since = min(self._held_since, now)
            if now < self._held_since + hold:
                return self._held_since + hold - now
        self._held_since = math.inf
        self._write_whole_lines()
        for source in list(self._waiting):
            if now < source.since + _PATIENCE_SECONDS:
                continue
            if not self._owner or self._owner.is_bar or source.is_urgent:
                self._write(source, len(source.unshown))
        return _PATIENCE_SECONDS if self._waiting else math.inf

    def excuse(self) -> None:
        """Start the wait for an unfinished line anew, since its rank was held up."""
        self._held_since = math.inf

    def _write_whole_lines(self) -> None:
        for source in list(self._waiting):
            if source.whole:
                self._write(source, source.whole)

    def _write(self, source: _Source, length: int) -> None:
        text = bytes(source.unshown[:length])
        del source.unshown[:length]
        self._held_bytes -= length
        source.whole, source.is_urgent = 0, b"\r" in source.unshown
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
        for start in range(0, len(text), _PIECE_BYTES):
            piece = self._tagged(source.tag, text[start : start + _PIECE_BYTES])
            self._last = piece[-1:]
            self.writer.put(source.stream, piece, is_vital=source.is_launchers)

    def _tagged(self, tag: bytes, text: bytes) -> bytes:
        if not tag:
            return text
        tagged, last = bytearray(), self._last
        for line in text.splitlines(keepends=True):
            is_start = last == b"\n" or (last == b"\r" and line != b"\n")
            tagged += tag + line if is_start and line != b"\r" else line
            last = line[-1:]
        return bytes(tagged)


class Console:
    """Takes the ranks' output in pieces of any size, and copies it to their logs."""

    def __init__(self, size: int, tagged: bool, log_dir: str | None) -> None:
        self._is_tagged, self._log_dir = tagged, log_dir
        self._has_warned = False
        self._logs: set[tuple[int, int]] = set()  # those that this job has begun
        self._screens = {STDOUT: _Screen(), STDERR: _Screen()}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._screens[STDERR] = self._screens[STDOUT]
        self.expect(range(size))

    def expect(self, ranks: range) -> None:
        """Serve these ranks. Another host's have their lines and logs from its own launcher."""
        self._ranks = ranks
        self._sources = {
            (rank, stream): _Source(stream, b"[%d] " % rank if self._is_tagged else b"")
            for rank in ranks
            for stream in self._screens
        }

    def begin_logs(self) -> None:
        """Replace the logs of an earlier job, once this one's ranks have started."""
        for rank, stream in self._sources if self._log_dir is not None else ():
            self.log(rank, stream, b"")

    def take(self, rank: int, stream: int, text: bytes) -> None:
        self.log(rank, stream, text)
        self._screens[stream].add(self._sources[rank, stream], text)

    def log(self, rank: int, stream: int, text: bytes) -> None:
        try:
            self._write_log(rank, stream, text)
        except OSError as error:  # the job matters more than a copy of its output
            if not self._has_warned:
                self._has_warned = True
                self.say(f"distops run: the logs in {self._log_dir} will be incomplete: {error}")

    def _write_log(self, rank: int, stream: int, text: bytes) -> None:
        if self._log_dir is None or rank not in self._ranks:
            return
        path = os.path.join(self._log_dir, f"rank{rank}.{'out' if stream == STDOUT else 'err'}")
        if (rank, stream) not in self._logs:
            outputs.open_output(path, outputs.LOG, "--log-dir").close()
            self._logs.add((rank, stream))
        with open(path, "ab") as log:
            log.write(text)

    @property
    def error(self) -> Exception | None:
        """Why output cannot be written, if it cannot."""
        return self._screens[STDOUT].writer.error or self._screens[STDERR].writer.error

    def next_look(self) -> float:
        """Return the seconds after which `error` may have changed."""
        is_writing = any(screen.writer.is_busy for screen in self._screens.values())
        return RETRY_SECONDS if is_writing else math.inf

    def has_room(self) -> bool:
        """Tell whether the readers keep up. If not, the ranks should be made to wait."""
        if all(screen.writer.has_room() for screen in self._screens.values()):
            return True
        for screen in self._screens.values():
            screen.excuse()
        return False

    def show(self) -> float:
        """Write what is due, and return the seconds until more may be."""
        return min(screen.show() for screen in self._screens.values())

    def give_way(self) -> None:
        """From now on, drop what a slow reader does not take."""
        for screen in self._screens.values():
            screen.writer.give_way()

    def drain(self, chore: Callable[[], object]) -> bool:
        """Wait for the readers, calling `chore` now and then. Tell whether they got everything."""
        for screen in self._screens.values():
            screen.writer.drain(chore)
        return not any(screen.writer.has_dropped for screen in self._screens.values())

    def finish(self, ranks: Iterable[int]) -> None:
        """End the last lines of `ranks`, so that no other's joins them."""
        for rank in filter(self._ranks.__contains__, ranks):
            for stream, screen in self._screens.items():
                screen.end_line(self._sources[rank, stream])
        self.show()

    def say(self, text: str) -> None:
        """Write the launcher's own words, after all the lines that are waiting."""
        for screen in self._screens.values():
            screen.show(hold=0)
        line = f"{text}\n".encode(errors="backslashreplace")
        self._screens[STDERR].add(_Source(STDERR, b"", is_launchers=True), line)
        self._screens[STDERR].show(hold=0)
