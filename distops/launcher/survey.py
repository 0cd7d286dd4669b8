"""Where each rank of a running job is, as an onlooker finds it."""

import time
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from textwrap import indent

from distops.launcher import stacks
from distops.system.credentials import process_of
from distops.waits import messenger, report, stack_signal
from distops.waits.census import Census
from distops.waits.graph import Graph, Process
from distops.waits.messenger import Messenger, Name

_SILENCE_SECONDS = 0.6  # after which a rank counts as one that will not answer
_LONGEST_SECONDS = 5.0


def processes() -> dict[str, int]:
    """Return the pid of each of this user's ranks on this host, by its address."""
    found = {}
    for address in messenger.listening():
        with suppress(OSError):
            if connection := messenger.connect(address):
                with connection:
                    found[address] = process_of(connection)
    return found


class Survey:
    """The job of the processes at `addresses`, which tell of the rest."""

    def __init__(self, addresses: Collection[str], pids: dict[str, int]) -> None:
        with closing(Messenger()) as onlooker:
            census, start = Census(onlooker), time.monotonic()
            census.meet(list(addresses))
            census.ask(at_once=True, in_detail=True)
            while not census.is_complete(start, _SILENCE_SECONDS):
                onlooker.wait(_SILENCE_SECONDS / 10)
                for back, (_, *content) in onlooker.receive():
                    census.take(back, *content)
                if time.monotonic() > start + _LONGEST_SECONDS:
                    break
        self.addresses = set(census.paths)
        self._host, self._pids = onlooker.host, pids
        self._graph = Graph(facts := census.facts(start))
        self._facts = {own.rank: own for own in facts.values()}
        self._silent = {Name.of(each).rank: each for each in self.addresses - facts.keys()}
        sizes = [own.size for own in facts.values()] + [Name.of(a).size for a in self.addresses]
        self.size = max(sizes)
        silent = [pids[each] for each in self._silent.values() if each in pids]
        self._dumps = stack_signal.ask(silent, time.monotonic() - start)

    def table(self, *, with_stacks: bool) -> str:
        """Return a line for ranks that are alike, and at last who holds the job up."""
        graph = self._graph
        everyone: list[Process] = [*graph.facts, *(set(range(self.size)) - self._facts.keys())]
        rows = report.table(
            graph, everyone, lambda rank: self._doing(rank, with_stacks), with_times=True
        )
        return "\n".join([*rows, report.holding_up(graph)])

    def _doing(self, rank: int, with_stacks: bool) -> str:
        if own := self._facts.get(rank):
            where = f"in {own.inside}, not waiting" if own.inside else "outside distops"
            return _here(where, own.stacks) if with_stacks else f"{where}, at {own.line}"
        if (address := self._silent.get(rank)) is None:
            return "has not joined, or is on another host"
        if (pid := self._pids.get(address)) is None:
            if Name.of(address).host == self._host:
                return "has exited"
            return "on another host, and not waiting: `distops status` there shows where"
        if _is_stopped(pid):
            return "stopped by a signal"
        threads = stacks.parse(self._dumps.get(pid, ""))
        if not threads:
            return "does not answer"
        where, (file, line, _) = "in C code that holds the GIL", threads[-1][-1]
        return _here(where, threads) if with_stacks else f"{where}, at {file}:{line}"


def _here(where: str, threads: stacks.Stacks) -> str:
    return f"{where}, here:\n{indent(stacks.with_source(threads), '  ')}" if threads else where


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
    return False


def table_of_job(nonce: str) -> str:
    """Return the table of a job of our launcher's, if a rank on this host has joined it."""
    pids, name = processes(), messenger.label(nonce)
    own = [address for address in pids if Name.of(address).job == name]
    return Survey(own, pids).table(with_stacks=False) if own else ""
