"""A process's thread that answers questions, and looks for deadlocks while the process waits.

It sleeps until a message comes or a waiting thread rings. The work is here, and not in the thread
that waits, because a signal handler may raise anywhere in that one.
"""

import math
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from distops import _core
from distops.errors import DeadlockError
from distops.waits import own, stack_signal
from distops.waits.census import ANSWER, HELD_SECONDS, QUESTION, Census, Question
from distops.waits.detector import Detector, Verdict
from distops.waits.facts import RUNNING, Facts
from distops.waits.messenger import Messenger

_VERDICT = "verdict"
_STEP_SECONDS = 0.1  # between looks at the answers, and between questions while there are suspects
_PACE_SECONDS = 0.4, 1.2  # between questions otherwise: longer where a round takes much work
_LEAD_SECONDS = 0.5  # of a wait, before rank 0 asks. Higher ranks leave it time to ask them.
_TIE_SECONDS = 0.2  # the oldest wait leads, or of those as close as this the lowest rank's
_JUST_NOW_SECONDS = 3.0
_SHARE_OF_A_CORE = 0.015
_BREAK_SECONDS = 0.3  # for all to have their verdicts, before any rank leaves its call


class Monitor:
    def __init__(self, job: str, rank: int, size: int, comms: Iterable[Any]) -> None:
        self.rank, self.size = rank, size
        self.messenger = Messenger(job, rank, size)
        self.census = Census(self.messenger)
        self.census.meet([self.messenger.address])
        # This rank's own errors, by a transport's key or by join, and when each is due.
        self.verdicts: dict[object, tuple[DeadlockError, float]] = {}
        self.wanted_at = self._pressed_at = -math.inf  # when a timeout asked for everyone's facts
        self._comms = comms
        self._orders: list[tuple[float, Callable[[], object]]] = []
        self._detector = Detector()
        self._held: dict[str, tuple[list[str], Question, float]] = {}
        self._facts: Facts | None = None
        self._warned_of: list[object] = []
        self.timed_out_at = -math.inf
        self._while_waiting: tuple[float, Any] = (
            -math.inf,
            None,
        )  # the last facts that a timeout got
        self._next_step = self._next_round = self._quiet_until = self._cpu = 0.0
        self._has_news = False
        self._stacks = -1
        self._thread, native_id = _core.start_monitor(self._run, stack_signal.SIGNAL)
        self._stacks = stack_signal.listen(native_id)

    def close_in_child(self) -> None:
        self.messenger.close()
        stack_signal.stop(self._stacks)

    def note_wait(self, now: float, waited: float) -> None:
        if now >= self._next_step and waited >= (_STEP_SECONDS if self._held else _LEAD_SECONDS):
            self.messenger.ring()

    def take_order(self, now: float) -> Callable[[], object] | None:
        """Return something that is due. A waiting thread does it, since MPI may need that one."""
        for order in self._orders.copy():
            if now >= order[0]:
                with suppress(ValueError):  # another thread has it
                    self._orders.remove(order)
                    return order[1]
        return None

    def observe(self, *, in_detail: bool) -> tuple[own.Observation, Facts]:
        while True:
            try:
                comms = list(self._comms)
                break
            except RuntimeError as error:  # another thread has just made one
                if "changed size" not in str(error):
                    raise
        seen = own.Observation(comms, self._thread, in_detail=in_detail)
        return seen, seen.facts(self.rank, self.size)

    def _run(self) -> None:
        while True:
            self.messenger.wait(None)
            stack_signal.note_gil(self._stacks)
            self._turn(self.messenger.receive())

    def _turn(self, messages: list[tuple[list[str], Any]]) -> None:
        now, asked = time.monotonic(), []
        for back, (kind, *content) in messages:
            if kind == QUESTION:
                question = Question(*content[0])
                asked.append((back, question, now))
                if question.leader and self._yields_to(*question.leader):
                    self._quiet_until = now + question.pace + _PACE_SECONDS[0]
            elif kind == ANSWER:
                self.census.take(back, *content)
                self._has_news = True
            else:
                self._obey(Verdict(*content))
        if self._pressed_at < self.wanted_at:
            self._pressed_at = self.wanted_at
            self.census.ask(at_once=True, in_detail=True)
        if now >= self._next_step and (waited := own.longest_wait()):
            asked += (each for each in self._held.values() if now < each[2] + HELD_SECONDS)
            self._held.clear()
            self._step(now, waited)
        self._answer(asked)

    def _yields_to(self, waited: float, rank: int) -> bool:
        """A rank whose waits are short would keep beginning to look, and never finish."""
        lead = waited - own.longest_wait()
        return rank != self.rank and lead > (-_TIE_SECONDS if rank < self.rank else _TIE_SECONDS)

    def _own_facts(self, *, in_detail: bool) -> tuple[own.Observation, Facts]:
        seen, facts = self.observe(in_detail=in_detail)
        before = self._facts
        version = before.version + (facts.state != before.state) if before else 0
        self._facts = facts._replace(version=version)
        return seen, self._facts

    def _answer(self, asked: list[tuple[list[str], Question, float]]) -> None:
        """A process that is not waiting answers once it is, so that it need not be asked again."""
        is_waiting, plain = False, None
        if asked and (own.longest_wait() or any(question.at_once for _, question, _ in asked)):
            _, facts = self._own_facts(in_detail=any(each[1].in_detail for each in asked))
            now, (at, earlier) = time.monotonic(), self._while_waiting
            if not facts.awaited and now - _JUST_NOW_SECONDS < at < self.timed_out_at:
                facts = facts._replace(before_timeout=(now - at, earlier))
            is_waiting, plain = facts.excuse != RUNNING, facts.encode()
            if facts.awaited and any(question.at_once for _, question, _ in asked):
                self._while_waiting = now, plain
        for back, question, at in asked:
            if is_waiting or question.at_once:
                self.census.answer(back, question, plain)
            else:
                self._held[back[-1]] = back, question, at

    def _step(self, now: float, waited: float) -> None:
        self._next_step = now + _STEP_SECONDS
        if now < self._quiet_until or waited < _LEAD_SECONDS + 0.05 * math.log2(self.rank + 1):
            return
        if self._has_news:
            self._has_news = False
            recent = self.census.facts(now - HELD_SECONDS - _PACE_SECONDS[1])
            heard = {address: self.census.heard[address] for address in recent}
            for address, verdict in self._detector.judge(heard, now):
                self.messenger.send(self.census.paths[address], (_VERDICT, *verdict))
        if self._detector.is_eager or now >= self._next_round:
            cpu, self._cpu = self._cpu, time.thread_time()
            least, most = _PACE_SECONDS
            pace = min(max(least, (self._cpu - cpu) / _SHARE_OF_A_CORE), most)
            self._next_round = now + pace - _STEP_SECONDS / 2
            in_detail = self._detector.has_suspects
            self.census.ask(
                at_once=False, in_detail=in_detail, leader=(waited, self.rank), pace=pace
            )

    def _obey(self, verdict: Verdict) -> None:
        seen, facts = self._own_facts(in_detail=False)
        if facts.version != verdict.version:
            return
        now = time.monotonic()
        if not verdict.ranks and facts.awaited not in self._warned_of:
            self._warned_of.append(facts.awaited)
            self._orders.append((now, partial(_warn, verdict.report)))
        owners = [it for it, wait in zip(seen.owners, facts.waits, strict=True) if wait.is_awaited]
        by_owner: dict[Any, set[int]] = {}
        for at, ranks in verdict.ranks.items():
            by_owner.setdefault(owners[at], set()).update(ranks)
        for owner, awaited in by_owner.items():
            is_join = isinstance(owner, own.Join)
            if (key := owner if is_join else owner.key) in self.verdicts:
                continue
            error = DeadlockError(verdict.report, sorted(awaited))
            error.held_up_by = []
            self.verdicts[key] = error, now + _BREAK_SECONDS
            if not is_join:
                weakref.finalize(owner, self.verdicts.pop, key)
                fail = partial(owner.fail, _core.Fault.DEADLOCK, error.ranks, error)
                self._orders.append((now + _BREAK_SECONDS, fail))


def _warn(report: str) -> None:
    print(f"distops: this looks like a deadlock: {report}", file=sys.stderr, flush=True)
