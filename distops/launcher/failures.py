"""Telling the failure that ended a job from its echoes, and stopping the other ranks."""

import math
import signal
import time
from collections.abc import Iterator

from distops.launcher.ranks import GRACE_SECONDS, Event, Exited, Lost, Ranks

# How long a rank that its peers saw leave may take to exit and so give the job its code.
_SLOW_EXIT_SECONDS = 10.0


class Supervisor:
    """Follows a job to its end, and stops it after a failure or at its time limit."""

    def __init__(self, ranks: Ranks, timeout: float = math.inf) -> None:
        self.overdue: list[int] = []  # the ranks that were running at the time limit
        self._ranks = ranks
        self._deadline = time.monotonic() + timeout
        self._failed: list[int] = []
        self._lost: dict[int, list[int]] = {}
        self._stop_by = math.inf
        self._stopped_at = math.inf

    @property
    def first_failure(self) -> int | None:
        causes = [rank for rank in self._failed if rank not in self._lost]
        return next(iter(causes or self._failed), None)

    def note_loss(self, rank: int, peers: list[int]) -> None:
        """Count any failure of `rank` as an echo of the going of `peers`."""
        self._lost.setdefault(rank, []).extend(peers)

    def fail(self, rank: int) -> None:
        """Count `rank` as failed, which a non-zero exit does by itself."""
        now = time.monotonic()
        # Once signals may have been sent, an exit says nothing of the cause.
        if rank not in self._failed and now < self._stopped_at:
            self._failed.append(rank)
            self._stop_by = min(self._stop_by, now + _SLOW_EXIT_SECONDS)

    def stop(self, first: int | None = None) -> None:
        """Stop the job as `Ranks.stop` does. A signal handler may call this."""
        delay = GRACE_SECONDS if first is None else 0
        self._stopped_at = min(self._stopped_at, time.monotonic() + delay)
        self._ranks.stop(first)

    def events(self) -> Iterator[Event]:
        """Yield what happens until the last rank has exited."""
        while self._ranks.running:
            for event in self._ranks.poll(self._enforce()):
                if isinstance(event, Lost):
                    self.note_loss(event.rank, event.peers)
                elif isinstance(event, Exited) and event.status != 0:
                    self.fail(event.rank)
                yield event

    def _enforce(self) -> float:
        """Stop the job if it is time to, and return the seconds until the next look."""
        now = time.monotonic()
        if self._stopped_at < math.inf:
            return math.inf
        if self._failed:
            if now >= self._stop_by or not self._cause_is_still_leaving():
                self.stop()
        elif now >= self._deadline:
            self.overdue = sorted(self._ranks.running)
            self.stop(signal.SIGTERM)
        return (self._stop_by if self._failed else self._deadline) - now

    def _cause_is_still_leaving(self) -> bool:
        return self.first_failure in self._lost and any(
            peer in self._ranks.running for rank in self._failed for peer in self._lost[rank]
        )
