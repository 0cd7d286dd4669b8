"""Lining the ranks up before a timed call."""

import mmap
import os
from pathlib import Path


class StartingLine:
    """A barrier that belongs to no contestant, so that all start their calls equally staggered."""

    _STRIDE = 16  # counters, which keeps the ranks' own a pair of cache lines apart

    def __init__(self, path: Path, rank: int, ranks: int, crowded: bool) -> None:
        with path.open("a+b") as file:
            file.truncate(ranks * self._STRIDE * 8)
            self._arrivals = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")[:: self._STRIDE]
        self._rank = rank
        self._peers = [peer for peer in range(ranks) if peer != rank]
        self._crowded = crowded

    def wait(self) -> None:
        arrivals = self._arrivals
        arrivals[self._rank] = turn = arrivals[self._rank] + 1
        for peer in self._peers:
            while arrivals[peer] < turn:
                if self._crowded:
                    os.sched_yield()
