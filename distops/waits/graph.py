"""Which processes can ever go on, and who holds the others up.

A process that has given no facts may do anything, so it is never stuck, and nor is a wait for it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from distops.waits.facts import COLLECTIVE, JOIN, RECEIVE, RUNNING, SEND, Facts, Place, Wait

Process = str | int  # its address, or the rank in the job of one that has given no facts


class _Need:
    """The processes that a wait needs to act, and how many of them."""

    def __init__(self, addresses: list[str], count: int) -> None:
        self.addresses, self.count = addresses, count


class Graph:
    def __init__(self, facts: Mapping[str, Facts]) -> None:
        self.facts = facts
        self._at = {
            (comm, place.rank): address
            for address, own in facts.items()
            for comm, place in own.places.items()
        }
        # Alike waits share these, which keeps the work from growing with the square of the ranks.
        self._absent: dict[Hashable, list[int]] = {}
        self._needs: dict[Hashable, _Need | None] = {}
        self._moving = self._find_moving()

    def rank(self, process: Process) -> int:
        return process if isinstance(process, int) else self.facts[process].rank

    def process(self, own: Facts, comm: int, rank: int) -> Process:
        return self._at.get((comm, rank), own.members[comm][rank])

    def address(self, comm: int, rank: int) -> str | None:
        return self._at.get((comm, rank))

    def place(self, comm: int, rank: int) -> Place | None:
        address = self._at.get((comm, rank))
        return None if address is None else self.facts[address].places[comm]

    def assume_absent(self, wait: Wait, ranks: Sequence[int]) -> None:
        """Take a transport's word for who has not come to a collective or a join."""
        self._absent[likeness(wait)] = list(ranks)

    def needed(self, own: Facts, wait: Wait) -> Sequence[int]:
        """Return the ranks of its communicator that have yet to do their part in `wait`."""
        if wait.kind == RECEIVE:
            here = own.places[wait.comm]
            return [peer for peer in wait.peers if peer != here.rank] or wait.peers
        if wait.kind == SEND:
            here, there = own.places[wait.comm], self.place(wait.comm, peer := wait.peers[0])
            return [] if there and there.arrived.get(here.rank) == here.sent[peer] else [peer]
        if (key := likeness(wait)) not in self._absent:
            self._absent[key] = [r for r in members(own, wait) if not self._has_come(r, wait)]
        return self._absent[key]

    def _has_come(self, rank: int, wait: Wait) -> bool:
        if wait.number is None:
            return True
        if (place := self.place(wait.comm, rank)) is None:
            return False
        if wait.kind == COLLECTIVE:
            # One that is still in the call before may come to this one without its program.
            return place.is_in_call or place.calls > wait.number
        theirs = self.facts[self._at[wait.comm, rank]].waits
        return any(each.kind == JOIN and each.number in (wait.number, None) for each in theirs)

    def blamed(self, own: Facts, wait: Wait) -> Sequence[int]:
        """As `needed`. Where all have come to a call, it is those that are not waiting."""
        if (ranks := self.needed(own, wait)) or wait.kind in (SEND, RECEIVE):
            return ranks
        return [
            r
            for r in members(own, wait)
            if not self.is_waiting(self.process(own, wait.comm, r), wait)
        ]

    def is_waiting(self, process: Process, wait: Wait | None = None) -> bool:
        """Tell whether its program waits, or any thread of it waits in the same call as `wait`."""
        if isinstance(process, int):
            return False
        own = self.facts[process]
        return bool(_followed(own)) or any(
            wait and (each.kind, each.comm) == (wait.kind, wait.comm) for each in own.waits
        )

    def at_work(self) -> set[str]:
        return {address for address, own in self.facts.items() if own.is_at_work}

    def waits_for(self, address: str, waits: Sequence[Wait] | None = None) -> list[Process]:
        own = self.facts[address]
        return [
            self.process(own, wait.comm, rank)
            for wait in (own.awaited if waits is None else waits)
            for rank in self.blamed(own, wait)
        ]

    def reach(self, first: Collection[Process], comm: int | None = None) -> dict[Process, bool]:
        """Follow the waits, or only those in `comm`. Tell of each that is reached if it waits."""
        reached: dict[Process, bool] = {}
        followed: set[Hashable] = set()
        unvisited = list(first)
        while unvisited:
            if (process := unvisited.pop()) in reached:
                continue
            waits = [] if isinstance(process, int) else _followed(self.facts[process])
            waits = [wait for wait in waits if comm in (None, wait.comm)]
            reached[process] = bool(waits)
            for wait in waits:
                if wait.kind == SEND or likeness(wait) not in followed:
                    followed.add(likeness(wait))
                    unvisited += self.waits_for(str(process), [wait])
        return reached

    def stuck(self, excuses: Collection[str], spared: Collection[str] = ()) -> set[str]:
        """Return those that can never go on, if `excuses` do not count and the `spared` can."""
        lacking: dict[_Need, int] = {}
        needed_by: dict[str, list[_Need]] = defaultdict(list)
        exits_by_need: dict[_Need, list[tuple[str, set[_Need]]]] = defaultdict(list)
        free: list[str] = []
        for address, own in self.facts.items():
            is_excused = own.excuse == RUNNING or (own.excuse and own.excuse not in excuses)
            if is_excused or address in spared:
                free.append(address)
                continue
            for waits in own.exits:
                needs = {need for at in waits if (need := self._need(own, own.waits[at]))}
                free += [] if needs else [address]
                for need in needs:
                    exits_by_need[need].append((address, needs))
        for need in exits_by_need:
            lacking[need] = need.count
            for address in need.addresses:
                needed_by[address].append(need)

        stuck = set(self.facts)
        while free:
            if (address := free.pop()) not in stuck:
                continue
            stuck.remove(address)
            for need in needed_by[address]:
                lacking[need] -= 1
                for waiter, needs in exits_by_need[need] if lacking[need] == 0 else ():
                    needs.remove(need)
                    free += [] if needs else [waiter]
        return stuck

    def hopeless(self, address: str, stuck: set[str]) -> list[int]:
        """Return which of its `awaited` can never end."""
        own = self.facts[address]
        needs = {at: self._need(own, wait) for at, wait in enumerate(own.awaited)}
        return [
            at
            for at, need in needs.items()
            if need and len(need.addresses) - len(stuck.intersection(need.addresses)) < need.count
        ]

    def deadlocks(self, stuck: Collection[str]) -> Iterator[list[str]]:
        """Part those that are stuck into sets that have nothing to do with each other."""
        near: dict[str | _Need, list[str | _Need]] = defaultdict(list)
        for address in stuck:
            own = self.facts[address]
            for need in filter(
                None, (self._need(own, own.waits[at]) for e in own.exits for at in e)
            ):
                for each in [address] if need in near else [address, *need.addresses]:
                    if each in stuck:
                        near[need].append(each)
                        near[each].append(need)
        seen: set[str | _Need] = set()
        for address in sorted(stuck, key=self.rank):
            part: list[str | _Need] = [] if address in seen else [address]
            seen.add(address)
            for node in part:
                part += (new := set(near[node]) - seen)
                seen |= new
            if part:
                yield sorted((each for each in part if isinstance(each, str)), key=self.rank)

    def cycle(self, stuck: set[str]) -> list[str]:
        """Return some of `stuck`, of which each waits for the next, and the last for the first."""
        path: dict[str, None] = {}
        address = min(stuck, key=self.rank)
        while address not in path:
            path[address] = None
            own = self.facts[address]
            waits = [own.awaited[at] for at in self.hopeless(address, stuck)]
            peers = (str(peer) for peer in self.waits_for(address, waits) if peer in stuck)
            address = min(peers, key=self.rank, default=address)
        cycle = list(path)[list(path).index(address) :]
        first = cycle.index(min(cycle, key=self.rank))
        return cycle[first:] + cycle[:first]

    def _need(self, own: Facts, wait: Wait) -> _Need | None:
        """Return None for a wait that may end whatever the known processes do."""
        moving = self._moving.get((wait.comm, own.places[wait.comm].rank))
        if moving and wait.kind in (SEND, RECEIVE) and not moving.isdisjoint(wait.peers):
            return None
        # A rank may stand among its own senders, since it sends only if it goes on anyway.
        ranks = wait.peers if wait.kind == RECEIVE else self.needed(own, wait)
        if ranks and (key := likeness(wait)) not in self._needs:
            known = [self._at[wait.comm, rank] for rank in ranks if (wait.comm, rank) in self._at]
            is_open = not known or (wait.kind == RECEIVE and len(known) < len(ranks))
            count = 1 if wait.kind == RECEIVE else len(known)
            self._needs[key] = None if is_open else _Need(known, count)
        return self._needs[key] if ranks else None

    def _find_moving(self) -> dict[tuple[int, int], set[int]]:
        """Pair the ranks between which a message is on its way to a receive, of any tag."""
        moving = defaultdict(set)
        for own in self.facts.values():
            for comm, here in own.places.items():
                for peer, sent in here.sent.items():
                    there = self.place(comm, peer) if peer != here.rank else None
                    if not there or there.arrived.get(here.rank) == sent:
                        continue
                    waits = self.facts[self._at[comm, peer]].waits
                    if any(
                        (w.kind, w.comm) == (RECEIVE, comm) and here.rank in w.peers for w in waits
                    ):
                        moving[comm, here.rank].add(peer)
                        moving[comm, peer].add(here.rank)
        return moving


def _followed(own: Facts) -> list[Wait]:
    """A rank whose main thread is at work is late, whatever its other threads wait for."""
    return [] if own.is_at_work else own.awaited


def likeness(wait: Wait) -> Hashable:
    """Return what is equal for waits that need the same ranks."""
    return wait.kind, wait.comm, tuple(wait.peers) if wait.kind in (SEND, RECEIVE) else wait.number


def members(own: Facts, wait: Wait) -> Sequence[int]:
    """Return the ranks of its communicator that take part in a collective or a join."""
    return wait.peers or range(len(own.members[wait.comm]))
