"""Telling a deadlock from a census, with no false alarm.

The answers are of different moments, so ranks that only seem to be stuck are common. A verdict
needs one moment at which all their facts held, and a later look by each that found nothing to do.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from distops.waits import report
from distops.waits.census import Heard
from distops.waits.facts import THREAD, TIMER
from distops.waits.graph import Graph

_SHORT_TIMEOUT_SECONDS = 3.05  # a deadline as near as this to a deadlock's start is left to end it
_WARN_SECONDS = 10.0
_GATHERING_SECONDS = 0.4  # after the latest suspect has answered, for any that is slow to
_PATIENCE_SECONDS = 1.2  # after which those that are confirmed wait no longer for other suspects


class Verdict(NamedTuple):
    """What one process is told."""

    version: int  # of its facts
    report: str
    # Those that each hopeless one of its `awaited` needs. A warning has none.
    ranks: dict[int, list[int]]


class Detector:
    def __init__(self) -> None:
        self.has_suspects = self.is_eager = False

    def judge(self, heard: Mapping[str, Heard], now: float) -> Iterator[tuple[str, Verdict]]:
        graph = Graph({address: each.facts for address, each in heard.items()})
        possible = _stuck(graph, (THREAD, TIMER))
        certain = _stuck(graph, ()) if possible else set()
        self.has_suspects, self.is_eager = bool(possible), bool(certain)
        if not (suspects := certain or possible):
            return

        since = _still_since(graph, heard, suspects)

        def confirmed(moment: float) -> set[str]:
            return {a for a in suspects if since[a] <= moment <= heard[a].polled_after}

        latest = max(since.values())
        sure = confirmed(latest)
        if sure != suspects or now < latest + _GATHERING_SECONDS:
            sure = confirmed(now - _PATIENCE_SECONDS)
        excuses = () if certain else (THREAD, TIMER)
        for stuck in graph.deadlocks(_stuck(graph, excuses, heard.keys() - sure)):
            yield from (_sentence if certain else _warn)(graph, stuck)


def _still_since(graph: Graph, heard: Mapping[str, Heard], suspects: set[str]) -> dict[str, float]:
    """Return when each last changed, leaving out its traffic with ranks that are not suspects."""
    sharing = Counter(comm for address in suspects for comm in graph.facts[address].places)
    since = {address: heard[address].since for address in suspects}
    for address in suspects:
        for (comm, peer), at in heard[address].changed.items():
            if sharing[comm] > 1 if peer is None else graph.address(comm, peer) in suspects:
                since[address] = max(since[address], at)
    return since


def _stuck(graph: Graph, excuses: Collection[str], spared: Collection[str] = ()) -> set[str]:
    stuck = graph.stuck(excuses, spared)
    age = _age(graph, stuck)
    ending = {a for a in stuck if min(graph.facts[a].lefts) + age <= _SHORT_TIMEOUT_SECONDS}
    return graph.stuck(excuses, {*spared, *ending}) if ending else stuck


def _age(graph: Graph, stuck: Collection[str]) -> float:
    """Return the seconds since the last of them began to wait."""
    return min(
        (
            age
            for own in map(graph.facts.__getitem__, stuck)
            for wait, age in zip(own.waits, own.ages, strict=True)
            if wait.is_awaited
        ),
        default=0.0,
    )


def _sentence(graph: Graph, stuck: list[str]) -> Iterator[tuple[str, Verdict]]:
    text, all_stuck = report.deadlock(graph, stuck, is_certain=True), set(stuck)
    for address in stuck:
        own = graph.facts[address]
        hopeless = graph.hopeless(address, all_stuck)
        ranks = {at: list(graph.needed(own, own.awaited[at])) for at in hopeless}
        yield address, Verdict(own.version, text, ranks)


def _warn(graph: Graph, stuck: list[str]) -> Iterator[tuple[str, Verdict]]:
    cycle = graph.cycle(set(stuck))
    if _age(graph, cycle) >= _WARN_SECONDS:
        text = report.deadlock(graph, stuck, is_certain=False)
        yield cycle[0], Verdict(graph.facts[cycle[0]].version, text, {})
