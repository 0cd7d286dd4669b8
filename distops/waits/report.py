"""The words for who waits for whom. Ranks are numbered as in the whole job."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import groupby
from string import ascii_uppercase

from distops.errors import name_ranks
from distops.waits.facts import (
    COLLECTIVE,
    JOIN,
    RECEIVE,
    SEND,
    THREAD,
    TIMER,
    Facts,
    Wait,
)
from distops.waits.graph import Graph, Process, likeness
from distops.waits.near_misses import near_misses

_MOST_ROWS, _MOST_LISTED = 24, 8

Doing = Callable[[int], str]  # says what a rank is doing, if it is not waiting


def ranks_in_runs(ranks: Iterable[int]) -> str:
    """As `name_ranks`, with "ranks 0 to 99 and 101" for many."""
    if len(ranks := sorted(set(ranks))) <= _MOST_LISTED:
        return name_ranks(ranks)
    runs = ([r for _, r in run] for _, run in groupby(enumerate(ranks), lambda it: it[1] - it[0]))
    *others, last = (f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"ranks {', '.join(others)} and {last}" if others else f"ranks {last}"


def table(
    graph: Graph,
    processes: Iterable[Process],
    doing: Doing,
    first: Collection[Process] = (),
    *,
    with_times: bool = False,
) -> list[str]:
    """Return a row for each thing that some ranks do. Where there are too many, `first` stay."""
    shown = {process: _shown(graph, process) for process in sorted(processes, key=graph.rank)}
    comms = list(dict.fromkeys(w.comm for each in shown.values() for w, _, _ in each))
    rows: dict[str, list[Process]] = defaultdict(list)
    ages: dict[str, list[float]] = defaultdict(list)
    texts: dict[Hashable, str] = {}  # the ranks in one call share the work
    for process, waits in shown.items():
        if isinstance(process, int) or graph.facts[process].line or not graph.is_waiting(process):
            rows[doing(graph.rank(process))].append(process)
        for wait, age, is_overdue in waits:
            alike = likeness(wait), process if wait.kind == SEND or len(wait.peers) == 2 else None
            if (key := (alike, wait._replace(peers=()), is_overdue)) not in texts:
                texts[key] = _describe(graph, graph.facts[str(process)], wait, comms, is_overdue)
            row = texts[key]
            rows[row].append(process)
            ages[row].append(age)
    kept = list(rows)
    if len(kept) > _MOST_ROWS and not with_times:
        chosen = sorted(kept, key=lambda row: not any(each in first for each in rows[row]))
        kept = [row for row in kept if row in chosen[:_MOST_ROWS]]
    lines = [
        f"  {ranks_in_runs(map(graph.rank, rows[row]))}: "
        + row.replace("\0", f" for {_span(ages[row])} s" if with_times and ages[row] else "")
        for row in kept
    ]
    return lines + [f"  and {len(rows) - len(kept)} more lines"] * (len(kept) < len(rows))


def _shown(graph: Graph, process: Process) -> list[tuple[Wait, float, bool]]:
    """A submitted receive that nobody waits for is no part of the trouble, unless it is overdue."""
    if isinstance(process, int):
        return []
    own = graph.facts[process]
    return [
        (wait, age, left <= 0)
        for wait, age, left in zip(own.waits, own.ages, own.lefts, strict=True)
        if wait.is_awaited or wait.kind == COLLECTIVE or left <= 0
    ]


def _describe(graph: Graph, own: Facts, wait: Wait, comms: list[int], is_overdue: bool) -> str:
    """Return the call and whom it waits for, with a NUL between them where its time may go."""
    ranks = own.members[wait.comm]
    call = wait.call if wait.is_awaited else f"submitted {wait.call}"
    is_whole = list(ranks) == list(range(own.size))
    if len(comms) > 1 and wait.kind != JOIN:
        at = comms.index(wait.comm)
        call += f" on communicator {ascii_uppercase[at] if at < len(ascii_uppercase) else at}"
        call += "" if is_whole else f" ({_in_order(ranks)})"
    elif not is_whole:
        call += f" in the group of {_in_order(ranks)}"
    call += f" at {wait.site}" * bool(wait.site)
    call += f", awaited at {wait.awaited_at}" * bool(wait.awaited_at)
    if wait.kind == RECEIVE and len(wait.peers) > 2:
        whom = f"any other of {ranks_in_runs(ranks[peer] for peer in wait.peers)}"
    else:
        awaited = [ranks[peer] for peer in graph.blamed(own, wait)]
        whom = ranks_in_runs(awaited) if awaited else "data"
    fate = ", and has timed out" if is_overdue and not wait.is_awaited else ""
    return f"{call}\0, waits for {whom}{fate}"


def _in_order(ranks: Sequence[int]) -> str:
    return name_ranks(ranks) if len(ranks) <= _MOST_LISTED else ranks_in_runs(ranks)


def _span(ages: list[float]) -> str:
    least, most = min(ages), max(ages)
    return f"{most:.1f}" if most - least < 1 else f"{least:.1f} to {most:.1f}"


def each_other(graph: Graph, cycle: Sequence[str]) -> str:
    ranks = [graph.rank(address) for address in cycle]
    if len(ranks) == 1:
        return f"rank {ranks[0]} waits for itself"
    return f"{ranks_in_runs(ranks)} wait for each other"


def deadlock(graph: Graph, stuck: Sequence[str], *, is_certain: bool) -> str:
    cycle = graph.cycle(set(stuck))
    doings = {own.rank: f"the main thread is at {own.line}" for own in graph.facts.values()}
    lines = [f"{each_other(graph, cycle)}.", *table(graph, stuck, doings.__getitem__, set(cycle))]
    near = near_misses(graph, stuck)
    if is_certain:
        ending = "The communicators that these calls use are broken."
    else:
        ending = f"{excuse(graph, stuck)} No error comes before the timeout."
    return "\n".join(
        [*lines, *cycle_line(graph, cycle), *near, f"{ending} {way_out(graph, cycle, near)}"]
    )


def cycle_line(graph: Graph, cycle: Sequence[str]) -> list[str]:
    ranks = [str(graph.rank(address)) for address in [*cycle, cycle[0]]]
    if len(ranks) > _MOST_ROWS:
        ranks[_MOST_LISTED:-_MOST_LISTED] = ["..."]
    return [f"  the cycle: {' -> '.join(ranks)}"] * (len(cycle) > 2)


def excuse(graph: Graph, stuck: Iterable[str]) -> str:
    for other in (THREAD, TIMER):
        if ranks := [graph.rank(each) for each in stuck if graph.facts[each].excuse == other]:
            return f"On {ranks_in_runs(ranks)}, {other} could still make the missing call."
    return ""


def way_out(graph: Graph, cycle: Sequence[str], near: list[str]) -> str:
    waits = [wait for address in cycle for wait in graph.facts[address].awaited]
    kinds = {wait.kind for wait in waits}
    if any(wait.is_receipt for wait in waits):
        return "A synchronous send waits for its receive: use Sendrecv, or Issend."
    if near:
        return "Give a send and its receive the same tag, ranks and communicator."
    if kinds == {SEND}:
        return "A long send waits for its receive: use sendrecv, or submit the send."
    if kinds == {RECEIVE}:
        cancel = ", or cancel() a submitted receive that none will serve"
        return f"Let one of them send first{cancel * any(wait.awaited_at for wait in waits)}."
    if kinds == {JOIN} or any(wait.call.startswith("group") for wait in waits):
        return "Every member must pass the same ranks in the same order, at the same point."
    if kinds == {COLLECTIVE}:
        return "Use the communicators in the same order on all ranks, or submit the calls."
    return "Make the calls in the same order on all ranks, or submit the first."


def holding_up(graph: Graph) -> str:
    """Return a sentence on who keeps the waiting ranks waiting."""
    awaited = {peer for address in graph.facts for peer in graph.waits_for(address)}
    if stuck := graph.stuck((THREAD, TIMER), graph.at_work()):
        return f"{each_other(graph, graph.cycle(stuck))}. {excuse(graph, stuck)}".strip()
    if causes := [graph.rank(each) for each, waits in graph.reach(awaited).items() if not waits]:
        return f"{ranks_in_runs(causes)} {'hold' if causes[1:] else 'holds'} the job up."
    return "no rank holds the job up."
