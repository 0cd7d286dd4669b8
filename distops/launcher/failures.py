"""Telling the failure that ended a job from secondary ones, and stopping the other ranks."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from distops.launcher.events import (
    Aborted,
    Collapsed,
    Deserted,
    Event,
    Exited,
    Finishing,
    Late,
    Lost,
    Raised,
    Recovered,
    Vanished,
)
from distops.launcher.ranks import STEP_SECONDS, Ranks

# How long a rank that its peers saw leave may take to exit and so give the job its code.
_SLOW_EXIT_SECONDS = 10.0
_RAISED_EXIT_SECONDS = 2.0  # shorter, since its code is known and a thread may hold it for ever
_STACK_SECONDS = 0.3  # for ranks to write their stacks at the time limit
LATE_EXIT_SECONDS = 10.0  # for late ranks to end once they alone are left


class Supervisor:
    """Follows a job to its end, and stops it after a failure or at its time limit.

    With `keep_going`, a failure stops nothing while a rank that may survive it is running.
    """

    def __init__(self, ranks: Ranks, timeout: float = math.inf, keep_going: bool = False) -> None:
        self.overdue: list[int] = []  # the ranks that were running at the time limit
        self.table = ""  # of where they were then
        self.stranded: list[int] = []  # late ranks that were stopped for outlasting all others
        self.abort: Aborted | None = None
        self.deserter: Deserted | None = None
        self.collapse: Collapsed | None = None
        self.killed: list[int] = []  # the ranks that outlasted an interruption
        self.exits: dict[int, Exited] = {}  # also of those that only MPI_Finalize still holds
        self.raised: dict[int, Raised] = {}
        self.vanished: dict[int, str] = {}  # the fates of ranks whose host is out of reach
        self.late: dict[int, set[int]] = {}  # for each absent rank, those who gave up on it
        self.was_stopped: set[int] = set()  # when their stacks were asked for
        self.left_out: set[int] = set()  # by a shrink
        self.failed: list[int] = []
        self._ranks = ranks
        self._keep_going = keep_going
        self._deadline = time.monotonic() + timeout
        self._lost: dict[int, list[int]] = {}
        self._exit_by: dict[int, float] = {}  # for ranks that have raised
        self._shrinks: Counter[int] = Counter()
        self._stop_by = math.inf
        self._stopped_at = math.inf
        self._late_exit_by = math.inf
        self._kill_at = math.inf
        self._failures_before: dict[int, int] = {}  # each rank's exit

    @property
    def first_failure(self) -> int | None:
        """The rank whose failure is the job's, or None if the job has succeeded so far."""
        failed = self.failed
        if self._keep_going:
            survivors = [rank for rank in failed if not self._is_casualty(rank)]
            if not survivors and any(end.status == 0 for end in self.exits.values()):
                return None
            # What a shrink has overcome is not the cause of a later failure.
            failed = [rank for rank in failed if rank not in self.left_out] or failed
            if any(end.status == 0 for end in self.exits.values()):
                failed = survivors
        return self._cause(failed)

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at < math.inf

    @property
    def is_interrupted(self) -> bool:
        return self._kill_at < math.inf

    def _cause(self, failed: list[int]) -> int | None:
        return next(iter([rank for rank in failed if rank not in self._lost] or failed), None)

    def _is_casualty(self, rank: int) -> bool:
        was_killed = rank in self.exits and self.exits[rank].status < 0
        return was_killed or rank in self.left_out or rank == self._cause(self.failed)

    def fail(self, rank: int) -> None:
        """Count `rank` as failed, which a non-zero exit does by itself."""
        now = time.monotonic()
        # Once signals may have been sent, an exit says nothing of the cause.
        if rank not in self.failed and (now < self._stopped_at or rank in self.stranded):
            self.failed.append(rank)
            self._stop_by = min(self._stop_by, now + _SLOW_EXIT_SECONDS)

    def adopt(self, failed: Iterable[int], aborts: Iterable[Aborted | None]) -> None:
        """Take the order of failures on which several launchers have agreed, after the job."""
        ended_well = {rank for rank, end in self.exits.items() if end.status == 0}
        well = ended_well - {*self.failed, *self.raised}  # whose news reached only some of them
        self.failed = [rank for rank in dict.fromkeys(failed) if rank not in well]
        self.abort = next(filter(None, aborts), None)

    def stop(self, first: int | None = None, delay: float = 0.0) -> None:
        """Stop the job as `Ranks.stop` does."""
        self._begin_to_stop(STEP_SECONDS if first is None else 0)
        self._ranks.stop(first, delay)

    def interrupt(self, sig: int, grace: float) -> None:
        """Pass `sig` on, and kill the ranks after `grace` seconds, or at the job's time limit.

        No rank's failure shortens that, since another may be saving the job's work.
        """
        now = time.monotonic()
        self._kill_at = min(self._kill_at, now + grace, max(self._deadline, now + STEP_SECONDS))
        self._begin_to_stop(0)
        self._ranks.interrupt(sig)

    def _begin_to_stop(self, seconds: float) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic() + seconds)
        # Only now, since a stopped rank cannot write its stack without going on with its work.
        self._ranks.signal(signal.SIGCONT, self._ranks.stopped)

    def events(self, chore: Callable[[], float] = lambda: math.inf) -> Iterator[Event]:
        """Yield what happens until the last rank has exited.

        `chore` is called before each wait, and returns the seconds until it is next due.
        """
        while self._ranks.running:
            due = chore()  # first, since it may interrupt the job
            # A wait that ran out while this process was suspended has not looked at the ranks.
            for event in self._ranks.poll(min(self._enforce(), due)) or self._ranks.poll(0):
                self.record(event)
                yield event

    def record(self, event: Event) -> None:
        match event:
            case Lost(rank, peers):
                self._lost.setdefault(rank, []).extend(peers)
            case Late(rank, peers) if not (self.overdue or self.stranded):
                self._take_stacks([peer for peer in peers if peer not in self.late])
                for peer in peers:
                    self.late.setdefault(peer, set()).add(rank)
            case Recovered(rank):
                self._recover(rank)
            case Aborted() if self.abort is None and not self.overdue:
                self.abort = event
                self._stop_unless_stopping()
            case Raised(rank):
                self.raised[rank] = event
                self._exit_by[rank] = time.monotonic() + _RAISED_EXIT_SECONDS
                if event.is_secondary:
                    self._lost.setdefault(rank, [])
                self.fail(rank)
            case Vanished(rank, fate):
                self.vanished[rank] = fate
            case Exited(rank, status) | Finishing(rank, status):
                self.exits[rank] = Exited(rank, status)
                self._failures_before.setdefault(rank, len(self.failed))
                if status != 0:
                    self.fail(rank)
            case Deserted(rank) if not (
                self.deserter or rank in self.failed or self.is_interrupted
            ):
                self.deserter = event
                self.failed.insert(self._failures_before.get(rank, len(self.failed)), rank)
                self._stop_unless_stopping()
            case Collapsed() if not self.is_stopping:
                self.collapse = event
                self.stop()

    def _stop_unless_stopping(self) -> None:
        if not self.is_stopping:
            self.stop()

    def _take_stacks(self, ranks: list[int]) -> None:
        self.was_stopped -= set(ranks)
        self.was_stopped |= self._ranks.stopped & set(ranks)
        self._ranks.ask_for_stacks(ranks)

    def _recover(self, rank: int) -> None:
        self._shrinks[rank] += 1
        self.left_out.discard(rank)
        self.late.pop(rank, None)  # it came after all
        absent = {*self._lost.pop(rank, []), *self.failed}
        self.left_out |= {peer for peer in absent if self._shrinks[peer] < self._shrinks[rank]}

    def _enforce(self) -> float:
        """Stop the job if it is time to, and return the seconds until the next look."""
        now = time.monotonic()
        running = sorted(self._ranks.running - self.exits.keys() or self._ranks.running)
        if now >= self._kill_at and not self.killed:
            self.killed = running
            self._ranks.signal(signal.SIGKILL, self._ranks.running)
        if self.is_stopping:
            return math.inf if self.killed else self._kill_at - now
        deadline = self._deadline
        if self.failed and not self._keep_going:
            deadline = self._stop_by
            if now >= deadline or not self._cause_is_still_leaving(now):
                self.stop()
        elif all(self._is_given_up(rank, now) for rank in running):
            self.stop()
        elif now >= deadline:
            from distops.launcher import survey  # other jobs do without

            self.overdue, self.table = running, survey.table_of_job(self._ranks.nonce)
            self._stop_with_stacks(running)
        elif not all(self._is_left_behind(r) or self._is_given_up(r, now) for r in running):
            self._late_exit_by = math.inf
        elif now < self._late_exit_by:
            self._late_exit_by = min(self._late_exit_by, now + LATE_EXIT_SECONDS)
        else:
            self.stranded = list(filter(self._is_left_behind, running))
            self._stop_with_stacks(self.stranded)
        times = [self._late_exit_by, *self._exit_by.values()]
        return min([deadline, *(by for by in times if by > now)]) - now

    def _stop_with_stacks(self, ranks: list[int]) -> None:
        self._take_stacks(ranks)
        self.stop(signal.SIGTERM, _STACK_SECONDS)

    def _is_left_behind(self, rank: int) -> bool:
        """Tell whether a rank has exited after waiting in vain for `rank`."""
        return not self.late.get(rank, set()).isdisjoint(self.exits)

    def _cause_is_still_leaving(self, now: float) -> bool:
        cause, running = self.first_failure, self._ranks.running - self.exits.keys()
        if cause in running and now < self._exit_by.get(cause, 0):
            return True
        return cause in self._lost and any(
            peer in running for rank in self.failed for peer in self._lost[rank]
        )

    def _is_given_up(self, rank: int, now: float) -> bool:
        """Tell whether `rank` is stuck for all we know, and so is no survivor to wait for."""
        return now >= self._exit_by.get(rank, math.inf) or self.made_others_fail(rank)

    def made_others_fail(self, rank: int) -> bool:
        """Tell whether a rank has failed after waiting in vain for `rank`."""
        return not self.late.get(rank, set()).isdisjoint(self.failed)
