"""The words for who waits for whom. Ranks are numbered as in the whole job."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from string import ascii_uppercase

from distops.errors import CollectiveTimeout, name_ranks
from distops.waits.facts import (
    BOUNDED,
    COLLECTIVE,
    JOIN,
    RECEIVE,
    SEND,
    THREAD,
    TIMER,
    Facts,
    Message,
    Wait,
)
from distops.waits.graph import Graph, Process, likeness, members

_MOST_ROWS, _MOST_MESSAGES, _MOST_LISTED = 24, 5, 8
_LONG_TAG = 1 << 62  # kBigTag in csrc/comm/transfer.h: from here on a tag is only a hash
_EXCUSES = (THREAD, TIMER, BOUNDED)

Doing = Callable[[int], str]  # says what a rank is doing, if it is not waiting


def ranks_in_runs(ranks: Iterable[int]) -> str:
    """As `name_ranks`, with "ranks 0 to 99 and 101" for many."""
    if len(ranks := sorted(set(ranks))) <= _MOST_LISTED:
        return name_ranks(ranks)
    runs = ([r for _, r in run] for _, run in groupby(enumerate(ranks), lambda it: it[1] - it[0]))
    *others, last = (f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"ranks {', '.join(others)} and {last}" if others else f"ranks {last}"


def tag_text(tag: int) -> str:
    return str(tag) if tag < _LONG_TAG else "(a long one)"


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
    return f"{call}\0, waits for {whom}" + ", and has timed out" * (
        is_overdue and not wait.is_awaited
    )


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
    near = _near_misses(graph, stuck)
    if is_certain:
        ending = "The communicators that these calls use are broken."
    else:
        ending = f"{_excuse(graph, stuck)} No error comes before the timeout."
    return "\n".join(
        [*lines, *_order(graph, cycle), *near, f"{ending} {_way_out(graph, cycle, near)}"]
    )


def _order(graph: Graph, cycle: Sequence[str]) -> list[str]:
    ranks = [str(graph.rank(address)) for address in [*cycle, cycle[0]]]
    if len(ranks) > _MOST_ROWS:
        ranks[_MOST_LISTED:-_MOST_LISTED] = ["..."]
    return [f"  the cycle: {' -> '.join(ranks)}"] * (len(cycle) > 2)


def _excuse(graph: Graph, stuck: Iterable[str]) -> str:
    for excuse in (THREAD, TIMER):
        if ranks := [graph.rank(each) for each in stuck if graph.facts[each].excuse == excuse]:
            return f"On {ranks_in_runs(ranks)}, {excuse} could still make the missing call."
    return ""


def _way_out(graph: Graph, cycle: Sequence[str], near: list[str]) -> str:
    waits = [wait for address in cycle for wait in graph.facts[address].awaited]
    kinds = {wait.kind for wait in waits}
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


def _near_misses(graph: Graph, processes: Iterable[Process]) -> list[str]:
    """Describe the unreceived messages that differ in one thing from a receive that is awaited."""
    wanted: dict[int, list[tuple[Facts, Wait]]] = defaultdict(list)  # by receiver, and by sender
    for own in (graph.facts[each] for each in processes if isinstance(each, str)):
        for wait in (each for each in own.awaited if each.kind == RECEIVE):
            wanted[own.rank].append((own, wait))
            if len(wait.peers) == 1:
                wanted[own.members[wait.comm][wait.peers[0]]].append((own, wait))
    lines: dict[str, None] = {}
    for src, dst, message in _unreceived(graph) if wanted else ():
        for own, wait in wanted[dst] + wanted[src] if len(lines) < _MOST_MESSAGES else ():
            comm, receiver, tag = wait.comm, own.rank, wait.number
            senders = (own.members[comm][peer] for peer in wait.peers)
            wrong = [
                comm != message.comm,
                receiver != dst,
                src not in senders,
                tag not in (None, message.tag),
            ]
            if sum(wrong) == 1:
                where = " on another communicator" * wrong[0] + f" to rank {dst}" * (
                    wrong[1] or wrong[2]
                )
                where += f" at {message.site}" * bool(message.site)
                sent = f"rank {src} sent tag {tag_text(message.tag)}{where}"
                lines[f"  {sent}, which nobody has received"] = None
    return list(lines)


def _unreceived(graph: Graph) -> list[tuple[int, int, Message]]:
    """Return the sender, the receiver and the message. Only a sender knows the line."""
    found: dict[tuple[int, int, int, int], Message] = {}  # by communicator, its ranks and number
    for own in graph.facts.values():
        for message in own.unexpected:
            found[message.comm, message.peer, own.places[message.comm].rank, message.number] = (
                message
            )
    for own in graph.facts.values():
        for message in own.sent:
            src, there = own.places[message.comm].rank, graph.place(message.comm, message.peer)
            key = message.comm, src, message.peer, message.number
            if key in found or (there and message.number > there.arrived.get(src, 0)):
                found[key] = message
    ranks = {(c, p.rank): own.rank for own in graph.facts.values() for c, p in own.places.items()}
    return [
        (ranks[comm, src], ranks[comm, dst], message)
        for (comm, src, dst, _), message in sorted(found.items())
        if message.tag >= 0 and (comm, src) in ranks
    ]


def timeout(
    facts: Mapping[str, Facts],
    address: str,
    overdue: Sequence[Wait],
    seconds: float,
    late: Sequence[int] | None,
    last_call: Doing,
) -> CollectiveTimeout:
    """Return the error of `overdue`, which are waits of one communicator at `address`.

    `late` and the argument of `last_call` are ranks of that communicator.
    """
    own, wait = facts[address], overdue[0]
    waited = own.ages[own.waits.index(wait)]
    facts = {at: _while_waiting(each, waited) for at, each in facts.items()}
    ranks = own.members[wait.comm]
    graph = Graph(facts if late is None else _with_present(facts, own, wait, late))
    if late is not None:
        graph.assume_absent(wait, late)
    everyone = {graph.process(own, wait.comm, rank): rank for rank in range(len(ranks))}
    direct = graph.waits_for(address, overdue)
    reached = graph.reach(direct)
    causes = [each for each, waits in reached.items() if not waits and each != address]
    in_comm = graph.reach(direct, wait.comm)
    culprits = [each for each, waits in in_comm.items() if not waits and each != address]
    stuck = graph.stuck(_EXCUSES, _at_work(graph) - {address}) & {address, *map(str, reached)}

    def doing(rank: int) -> str:
        line = next((each.line for each in graph.facts.values() if each.rank == rank), None)
        before = last_call(ranks.index(rank)) if rank in ranks else ""
        if not line:
            return before or "is not waiting in distops, or does not answer"
        return f"{before}; now at {line}" if before else f"at {line}, outside distops"

    involved = {address, *reached}
    shown = involved | {
        p for p, rank in everyone.items() if wait.kind != JOIN or rank in wait.peers
    }
    rows = table(graph, shown, doing, {address, *causes})
    near = _near_misses(graph, involved)
    advice = "Check that every rank makes the call, or raise the timeout."
    if causes:
        head = f"{ranks_in_runs(map(graph.rank, causes))} did not arrive within {seconds:g} s."
        if wait.kind == JOIN and wait.call.startswith("group"):
            advice = "Every member must pass the same ranks in the same order."
    elif stuck:
        cycle = graph.cycle(stuck)
        head = f"{each_other(graph, cycle)}, and the timeout of {seconds:g} s has passed."
        rows += _order(graph, cycle)
        advice = f"{_excuse(graph, stuck)} {_way_out(graph, cycle, near)}".strip()
    else:
        head = f"the call did not finish within {seconds:g} s, though no rank is absent."
        advice = "Check the network, or raise the timeout."
    broken = "The communicator is broken. " * (wait.kind != JOIN)
    error = CollectiveTimeout(
        "\n".join([head, *rows, *near, broken + advice]),
        sorted({everyone[each] for each in (culprits if wait.kind != JOIN else None) or direct}),
    )
    error.held_up_by = sorted(set(map(graph.rank, causes)))
    return error


def _while_waiting(own: Facts, seconds: float) -> Facts:
    """A rank that a timeout has taken out of a wait within the last `seconds` was not absent."""
    is_recent = own.before_timeout and own.before_timeout[0] < seconds
    return Facts.decode(own.before_timeout[1]) if own.before_timeout and is_recent else own


def _with_present(
    facts: Mapping[str, Facts], own: Facts, wait: Wait, late: Sequence[int]
) -> dict[str, Facts]:
    """Add those that have come, by the transport's word, but are silent or have given up."""
    known = {
        each.places[wait.comm].rank: at for at, each in facts.items() if wait.comm in each.places
    }
    whole = dict(facts)
    for rank in set(members(own, wait)) - set(late):
        theirs = facts[known[rank]].waits if rank in known else []
        if not any((each.kind, each.comm) == (wait.kind, wait.comm) for each in theirs):
            whole[known.get(rank, f"rank {rank}")] = own._replace(
                rank=own.members[wait.comm][rank],
                places={wait.comm: own.places[wait.comm]._replace(rank=rank)},
                waits=[wait._replace(site="", is_awaited=True)],
                exits=[[0]],
                excuse="",
                ages=[0.0],
                lefts=[1.0],
                sent=[],
                unexpected=[],
            )
    return whole


def _at_work(graph: Graph) -> set[str]:
    return {address for address, own in graph.facts.items() if own.is_at_work}


def holding_up(graph: Graph) -> str:
    """Return a sentence on who keeps the waiting ranks waiting."""
    awaited = {peer for address in graph.facts for peer in graph.waits_for(address)}
    if stuck := graph.stuck((THREAD, TIMER), _at_work(graph)):
        return f"{each_other(graph, graph.cycle(stuck))}. {_excuse(graph, stuck)}".strip()
    if causes := [graph.rank(each) for each, waits in graph.reach(awaited).items() if not waits]:
        return f"{ranks_in_runs(causes)} {'hold' if causes[1:] else 'holds'} the job up."
    return "no rank holds the job up."
