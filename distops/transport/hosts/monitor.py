"""What a communicator's members know of each other between hosts: who has left, and what failed.

A message that never comes does not say why. So the core's waits `look` here, and control messages
bring the news. A rank tells only its watchers, which are few, and they pass a failure on.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

from distops._core import Channel, Fault, HostNetwork, Presence, Wire
from distops.errors import CollectiveTimeout, PeerLostError
from distops.transport import failures
from distops.transport.contract import LeftAmong
from distops.transport.hosts.control import Control
from distops.waits import watch

Failure = PeerLostError | CollectiveTimeout

FEW_RANKS = 8  # that all watch each other

_TICK_SECONDS = 0.02
_LAST_MESSAGE_SECONDS = 0.2  # the news of a rank's end may overtake what it sent before
_EXPLANATION_SECONDS = 1.0  # for a broken connection, which is nearly always a rank's end
_ANSWER_SECONDS = 0.3
_MOST_ASKED = 16
_UNJOINED = -1  # in place of a count of exchanges


class Monitor:
    def __init__(self, control: Control, key: str, members: Sequence[int], timeout: float) -> None:
        """`members` are ranks of the control."""
        self.control, self.key, self.members, self.timeout = control, key, members, timeout
        self._ranks = {member: rank for rank, member in enumerate(members)}
        self.rank, self.size = self._ranks[control.rank], len(members)
        self.rounds_key = f"{key}/survivors"
        self.owner = ""  # the key of the transport that it serves
        self.failure: Failure | None = None
        self.says_goodbye = True
        self._number = control.number_wire()
        self._notes: dict[int, tuple[int, Any]] = {}  # with each one's number for the wire
        self._has_joined = self._is_closed = self._is_linked = False
        self._wire: Wire | None = None
        self._network: HostNetwork | None = None
        self._local: tuple[Channel, Sequence[int]] | None = None
        # How many exchanges each had made.
        self._left: dict[int, int] = {}
        self._shrinking: dict[int, int] = {}
        self._dead: set[int] = set()
        self._noticed_at: dict[object, float] = {}
        self._neighbours = {0} if self.rank else set(range(1, self.size))
        self._watchers: set[int] = set()  # beside the neighbours, those who have asked to be told
        self._watched: set[int] = set()
        control.hold()
        control.expect(self.rounds_key)  # others may begin to shrink first
        control.listen(key, self._read)

    def gather(self, note: Any, left_among: LeftAmong, waited: float = 0.0) -> list[Any]:
        """Return every member's note. Of the timeout, `waited` seconds have gone already."""
        if self.rank:
            self.tell([0], "ready", (self._number, note))
        else:
            self._notes[0] = self._number, note
        try:
            self._await_notes(left_among, time.monotonic() - waited)
        except BaseException:
            self.fail(failures.abandoned([self.rank]))
            raise
        self._has_joined = True
        if self.rank == 0:
            self.tell(range(1, self.size), "members", self._notes)
        return [self._notes[rank][1] for rank in range(self.size)]

    def absent(self) -> list[int]:
        """On the first member, return those that have not come."""
        return [rank for rank in range(1, self.size) if rank not in self._notes]

    def open_wire(self) -> Wire:
        numbers = [self._notes[rank][0] for rank in range(self.size)]
        self._wire = self.control.open_wire(self.rank, self.members, numbers)
        return self._wire

    def choose_neighbours(self, hosts: Sequence[int]) -> None:
        """A host's ranks watch its first, and the first ones those a power of two away."""
        firsts = sorted({host: rank for rank, host in reversed(list(enumerate(hosts)))}.values())
        first = firsts[own := hosts[self.rank]]
        if self.size <= FEW_RANKS:
            near = set(range(self.size))
        elif self.rank != first:
            near = {first}
        else:
            hops = (way << bit for bit in range((len(firsts) - 1).bit_length()) for way in (1, -1))
            near = {firsts[(own + hop) % len(firsts)] for hop in hops}
            near |= {rank for rank, host in enumerate(hosts) if host == own}
        self._neighbours = near - {self.rank}
        # The lower of a pair calls only if it has to wait, so that one connection serves both.
        self.control.link(self.members[rank] for rank in self._neighbours if rank < self.rank)

    def serve(self, network: HostNetwork, local: Channel | None, ranks: Sequence[int]) -> None:
        """`local` joins these `ranks`. A failure breaks both, with one error for all."""
        self._local, self._network = (local, ranks) if local else None, network
        if self.failure:
            self._stop(failures.encode(self.failure))

    def look(self, waited: float) -> None:
        """A collective has waited so long for its next message. With 0 it is about to begin."""
        self.control.pump()
        if not waited:
            return
        if not self._is_linked:
            self._is_linked = True
            self.control.link(self.members[rank] for rank in self._neighbours)
        self._notice_local_failure()
        self._notice_break()
        if error := self._hopeless(self._neighbours, waited):
            self.fail(error)
        watch.tick(waited, self.timeout)
        if waited > self.timeout and self.failure is None:
            self.fail(watch.time_out(self.timeout) or failures.timed_out([], self.timeout))

    def check(self) -> None:
        self._notice_local_failure()
        if self.failure:
            raise watch.own_error(self.owner, copy(self.failure))

    def gone(self, peers: Collection[int]) -> dict[int, Presence]:
        """Take in the control messages, and return those of `peers` that can send nothing more."""
        self.control.collect()
        self._notice_deaths()
        self._notice_break()
        found = {rank: how for rank in peers if (how := self.presence(rank)) is not None}
        awaited = [rank for rank in peers if rank not in found]
        # So many are a receive from any source, for which one that stays is enough.
        self.watch(awaited if len(awaited) <= _MOST_ASKED else awaited[:1])
        return {rank: how for rank, how in found.items() if self._has_said_all(rank)}

    def presence(self, rank: int) -> Presence | None:
        """Return how a member has gone, as far as this rank has heard."""
        if rank in self._dead and rank not in self._left:
            return Presence.DEAD
        member, control = self.members[rank], self.control
        if rank in self._left or member in control.exiting or member in control.dead:
            return Presence.CLOSED
        return Presence.SHRINKING if rank in self._shrinking else None

    def watch(self, ranks: Iterable[int]) -> None:
        """Have them say when they leave."""
        if new := set(ranks) - self._watched - {self.rank}:
            self._watched |= new
            self.control.link(self.members[rank] for rank in new)
            self.tell(new - self._neighbours, "watching")
            self._notice_deaths()

    def tell(self, ranks: Iterable[int], kind: str, content: Any = None) -> None:
        self.control.send([self.members[rank] for rank in ranks], self.key, kind, content)

    def fail(self, error: Failure) -> None:
        """Break the transport for all members, unless it is broken already."""
        self._notice_local_failure()
        self._adopt(failures.encode(error), tells_all=not self.control.outlives_a_rank)

    def hold_back(self) -> None:
        if self.failure is None and self._shrinking.get(self.rank) != self._exchanges():
            self._shrinking[self.rank] = self._exchanges()
            self.tell(self._audience(), "shrinking", self._exchanges())
        if behind := self._behind(self._shrinking):
            self.fail(failures.shrinking(behind))

    def resume(self) -> None:
        if self.rank in self._shrinking:
            self.tell(self._audience(), "resumed")
        self._shrinking.clear()

    def close(self) -> None:
        if self._is_closed or not self.control.is_running():
            return
        self._is_closed = True
        farewell = _UNJOINED
        if self._has_joined:  # another thread may be in an exchange, which it will not finish
            farewell = self._network.finished() if self._network else 0
        # For this rank's other threads.
        self.failure = self.failure or failures.lost({self.rank: Presence.CLOSED})
        if network := self._network:
            network.stop()
        self._network = None  # which holds this
        if self._wire:
            self._wire.close()
        self.control.close_wire(self._number)
        self.control.forget(self.rounds_key)
        # Where all are neighbours nobody asks. Otherwise every member must part, and so also one
        # that has shrunk, which has a wire but says no goodbye.
        if self.size > FEW_RANKS and (self.says_goodbye or self._wire):
            said = farewell if self.says_goodbye else None
            answer = partial(_answer, self.control, self.key, said)
            self.control.part(self.key, self.members, answer)
        else:
            self.control.forget(self.key)
        if self.says_goodbye:
            linked = (self._ranks[each] for each in self.control.linked() if each in self._ranks)
            self.tell(self._audience().union(linked), "left", farewell)
        self.control.flush()
        self.control.release()

    def _await_notes(self, left_among: LeftAmong, start: float) -> None:
        ticked_at, has_asked = time.monotonic(), self.rank == 0
        while True:
            self.control.collect()
            # A failure that follows the first member's answer is for the first call to raise.
            if len(self._notes) == self.size and (self.rank or not self.failure):
                return
            self.check()
            if (now := time.monotonic()) > ticked_at + _TICK_SECONDS:
                ticked_at, waited = now, now - start
                if lost := list(left_among([0] if self.rank else self.absent())):
                    self._left |= {rank: _UNJOINED for rank in lost if rank not in self._left}
                if error := self._hopeless(range(self.size), waited):
                    self.fail(error)
                watch.tick(waited, self.timeout)
                if waited > self.timeout and not has_asked:
                    has_asked = True
                    self.tell([0], "overdue")  # only it knows who is missing
                if waited > self.timeout + _ANSWER_SECONDS * bool(self.rank):
                    self.fail(failures.timed_out([0] if self.rank else self.absent(), self.timeout))
                continue
            self.control.pause(now - start)

    def _exchanges(self) -> int:
        return network.exchanges() if (network := self._network) else 0

    def _behind(self, counts: dict[int, int]) -> list[int]:
        own = self._exchanges()
        return sorted(rank for rank, theirs in counts.copy().items() if theirs < own)

    def _hopeless(self, polite: Collection[int], waited: float) -> Failure | None:
        """Return why this wait cannot end. The `polite` would have said "left" before exiting."""
        self._notice_deaths()
        left = self._left.copy()
        if lost := sorted(self._dead.copy() - left.keys()):
            return failures.cut_off(lost) if waited > _LAST_MESSAGE_SECONDS else None
        exiting = (
            self._ranks[member] for member in self._ranks.keys() & self.control.exiting.copy()
        )
        unjoined = [r for r in exiting if r in polite and r not in left and self._has_said_all(r)]
        if lost := sorted(unjoined + self._behind(left)):
            return failures.lost(dict.fromkeys(lost, Presence.CLOSED))
        return failures.shrinking(lost) if (lost := self._behind(self._shrinking)) else None

    def _has_said_all(self, rank: int) -> bool:
        now = time.monotonic()
        moved_at = network.moved_at(rank) if (network := self._network) else 0.0
        return now > max(self._noticed_at.setdefault(rank, now), moved_at) + _LAST_MESSAGE_SECONDS

    def _notice_deaths(self) -> None:
        """Only those that it would have told can be sure that a member had not left before."""
        for member in self.control.dead.copy() & self._ranks.keys():
            if (rank := self._ranks[member]) in self._neighbours or rank in self._watched:
                self._spread_death(rank)

    def _spread_death(self, rank: int) -> None:
        if not (rank in self._dead or rank in self._left or rank == self.rank):
            self._dead.add(rank)
            self.tell(self._audience() - {rank}, "dead", rank)

    def _notice_break(self) -> None:
        if not (found := self._wire and self._wire.first_break()) or self.failure:
            return
        peer, cause = found
        self.watch([peer])
        since = self._noticed_at.setdefault("break", time.monotonic())
        if self.presence(peer) is None and time.monotonic() > since + _EXPLANATION_SECONDS:
            self.fail(failures.unreachable(self.rank, peer, cause))

    def _notice_local_failure(self) -> None:
        if self.failure or not self._local:
            return
        channel, ranks = self._local
        if (failure := channel.failure()) is None:
            return
        if failure.fault is Fault.LOST and not failure.report:
            error: Failure = failures.lost(
                {ranks[r]: channel.presence(r) for r in failure.culprits}
            )
        else:
            error = failures.of(failure.fault, [ranks[r] for r in failure.culprits], failure.waited)
        report = failure.report or failures.encode(error)
        self._adopt(report, tells_all=not (self.control.outlives_a_rank or failure.report))

    def _adopt(self, report: bytes, *, tells_all: bool = False) -> None:
        if self.failure is not None or not self.control.is_running():
            return
        self.failure = failures.decode(report)
        self.control.note_failure()
        self._stop(report)
        everyone = set(range(self.size)) - {self.rank}
        kind = "failed" if self._has_joined else "not joined"  # which is kept for latecomers
        self.tell(everyone if tells_all else self._audience(), kind, report)

    def _stop(self, report: bytes) -> None:
        if local := self._local:
            local[0].fail(Fault.ABANDONED, [local[0].rank], report)
        if network := self._network:
            network.stop()

    def _audience(self) -> set[int]:
        return self._neighbours | self._watchers

    def _read(self, sender: int, kind: str, content: Any) -> None:
        if (rank := self._ranks.get(sender)) is None:
            return
        match kind:
            case "silent":
                self._notice_deaths()
            case "dead":
                self._spread_death(content)
            case "ready":
                self._notes[rank] = content
                if self.failure:
                    self.tell([rank], "failed", failures.encode(self.failure))
            case "members":
                self._notes = content
            case "overdue" if 0 in self._notes and (absent := self.absent()):
                self.fail(failures.timed_out(absent, self.timeout))
            case "left":
                self._left[rank] = content
            case "watching":
                self._watchers.add(rank)
                if self.rank in self._shrinking:
                    self.tell([rank], "shrinking", self._exchanges())
            case "shrinking":
                self._shrinking[rank] = content
            case "resumed":
                self._shrinking.pop(rank, None)
                self._noticed_at.pop(rank, None)
            case "failed" | "not joined":
                self._adopt(content)


def _answer(
    control: Control, key: str, farewell: int | None, sender: int, kind: str, content: Any
) -> None:
    """Read for a monitor that has closed."""
    if kind == "watching" and farewell is not None:
        control.send([sender], key, "left", farewell)
