"""Every way in which a program can end, by the documented rules and all orders of events.

It knows nothing of how distops finds a deadlock: it runs the program until nothing can happen.
"""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.deadlocks.program import ANY, WORLD, Program, Step

Call = tuple[int, int]  # a rank, and the place of a step in its program
# For each rank, the step that it is left in and the ranks that it waits for. Empty if all finish.
Ending = tuple[tuple[int, tuple[int, ...]], ...]


class State(NamedTuple):
    begun: tuple[int, ...]  # steps, by rank
    out: frozenset[Call]  # the sends that have finished
    taken: frozenset[Call]  # the sends whose messages have been received
    served: frozenset[Call]  # the receives that have finished


def endings(program: Program) -> set[Ending]:
    none: frozenset[Call] = frozenset()
    start = State((0,) * program.size, none, none, none)
    seen, unvisited, found = {start}, [start], set()
    while unvisited:
        moment = _Moment(program, unvisited.pop())
        if not (following := set(moment.following())):
            found.add(moment.ending())
        unvisited += following - seen
        seen |= following
    return found


class _Moment:
    def __init__(self, program: Program, state: State) -> None:
        self._program, self._state = program, state
        self._calls = {
            (rank, at): step
            for rank, count in enumerate(state.begun)
            for at, step in enumerate(program.steps[rank][:count])
        }

    def following(self) -> Iterator[State]:
        state = self._state
        for rank, count in enumerate(state.begun):
            if count < len(self._program.steps[rank]) and not self._blocking(rank):
                yield state._replace(
                    begun=(*state.begun[:rank], count + 1, *state.begun[rank + 1 :])
                )
        for send, step in self._calls.items():
            if step.dst is None or send in state.taken:
                continue
            queue = [
                each
                for each, it in self._calls.items()
                if (each[0], it.comm, it.dst) == (send[0], step.comm, step.dst)
            ]
            earlier = [each for each in queue if each < send and each not in state.taken]
            readers = [
                each
                for each in self._receives(step.dst, step.comm)
                if self._calls[each].src in (send[0], ANY)
            ]
            unserved = [r for r in readers if not any(self._matches(r, each) for each in earlier)]
            if send not in state.out:
                # A long one leaves only while a receive reads its sender's messages, for any tag.
                if state.out.issuperset(earlier) and (unserved or not step.is_long):
                    yield state._replace(out=state.out | {send})
                continue
            taker = next((each for each in readers if self._matches(each, send)), None)
            if taker and taker in unserved:
                yield state._replace(taken=state.taken | {send}, served=state.served | {taker})

    def ending(self) -> Ending:
        waits = [self._blocking(rank) for rank in range(self._program.size)]
        left = tuple(
            (count - 1, tuple(sorted(peers)))
            for count, peers in zip(self._state.begun, waits, strict=True)
        )
        return left if any(waits) else ()

    def _receives(self, rank: int, comm: int) -> list[Call]:
        return [
            call
            for call, step in self._calls.items()
            if (call[0], step.comm) == (rank, comm)
            and step.src is not None
            and call not in self._state.served
        ]

    def _matches(self, receive: Call, send: Call) -> bool:
        return self._calls[receive].tag in (ANY, self._calls[send].tag)

    def _blocking(self, rank: int) -> set[int]:
        """Return the ranks that its latest step still waits for."""
        if (call := (rank, self._state.begun[rank] - 1)) not in self._calls:
            return set()
        step = self._calls[call]
        if step.call == "result":
            call = next(
                c for c, it in self._calls.items() if c[0] == rank and it.future == step.future
            )
        elif step.future is not None:
            return set()
        step, members = self._calls[call], self._program.comms[step.comm]
        if step.call == "collective":
            return self._behind(call, step.comm)
        if step.call == "group":  # it first lets the parent's submitted collectives run
            return self._behind(call, WORLD) or {
                each for each in members if not self._has_joined(each, step)
            }
        peers = {step.dst} if step.dst is not None and call not in self._state.out else set()
        if step.src is not None and call not in self._state.served:
            peers |= set(members) - {rank} if step.src == ANY else {step.src}
        return peers

    def _count(self, rank: int, comm: int, last: int | None = None) -> int:
        own = (
            step
            for (r, at), step in self._calls.items()
            if r == rank and (last is None or at <= last)
        )
        return sum((step.call, step.comm) == ("collective", comm) for step in own)

    def _behind(self, call: Call, comm: int) -> set[int]:
        """Return who has not come to the first unfinished collective up to `call`."""
        counts = {rank: self._count(rank, comm) for rank in self._program.comms[comm]}
        least = min(counts.values())
        is_over = least >= self._count(call[0], comm, call[1])
        return set() if is_over else {rank for rank in counts if counts[rank] == least}

    def _has_joined(self, rank: int, group: Step) -> bool:
        calls = (call for call, step in self._calls.items() if call[0] == rank and step == group)
        return any(not self._behind(call, WORLD) for call in calls)
