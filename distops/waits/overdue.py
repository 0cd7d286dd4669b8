"""Whom a timeout blames, and its error."""

from collections.abc import Mapping, Sequence

from distops.errors import CollectiveTimeout
from distops.waits import report
from distops.waits.facts import BOUNDED, JOIN, THREAD, TIMER, Facts, Wait
from distops.waits.graph import Graph, members
from distops.waits.near_misses import near_misses


def error_of(
    facts: Mapping[str, Facts],
    address: str,
    overdue: Sequence[Wait],
    seconds: float,
    late: Sequence[int] | None,
    last_call: report.Doing,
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
    stuck = graph.stuck((THREAD, TIMER, BOUNDED), graph.at_work() - {address}) & {
        address,
        *map(str, reached),
    }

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
    rows = report.table(graph, shown, doing, {address, *causes})
    near = near_misses(graph, involved)
    advice = "Check that every rank makes the call, or raise the timeout."
    if causes:
        absent = report.ranks_in_runs(map(graph.rank, causes))
        head = f"{absent} did not arrive within {seconds:g} s."
        if wait.kind == JOIN and wait.call.startswith("group"):
            advice = "Every member must pass the same ranks in the same order."
    elif stuck:
        cycle = graph.cycle(stuck)
        head = f"{report.each_other(graph, cycle)}, and the timeout of {seconds:g} s has passed."
        rows += report.cycle_line(graph, cycle)
        advice = f"{report.excuse(graph, stuck)} {report.way_out(graph, cycle, near)}".strip()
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
    age, plain = own.before_timeout or (seconds, ())
    return Facts.decode(plain) if age < seconds else own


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
