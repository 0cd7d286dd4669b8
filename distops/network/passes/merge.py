"""Carrying several small collectives in one exchange.

Every choice follows from what all members published at build, so they all make the same. Merged
collectives are neighbours on every member, so the order between groups stays as it was checked.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distops.enums import ReduceOperation
from distops.network.deadlock import Exchange
from distops.network.graph import Node
from distops.network.ops.base import Group
from distops.network.ops.collective import DistCollective
from distops.network.ops.merged import SMALL_BYTES, Merged
from distops.network.plan import Plan
from distops.network.spec import Spec

_MOST_MERGED = 64
# One collective on each member, in the group's order, with its place among that rank's exchanges.
_Meeting = Sequence[tuple[int, Exchange]]


def merge_collectives(plan: Plan, by_rank: Sequence[Sequence[Exchange]]) -> Plan:
    """Return a plan with independent small collectives of one kind and dtype merged."""
    # By the place of a run's last collective: the places that make each exchange of that run.
    batches = {}
    is_static = {}
    for members, meetings in _meetings(by_rank, plan.rank).items():
        me = members.index(plan.rank)
        for run in _runs(meetings):
            kinds = defaultdict(list)
            for meeting in run:
                place, own = meeting[me]
                kinds[own.op, own.spec.dtype].append(place)
                is_static[place] = all(Spec(*each.spec).is_static for _, each in meeting)
            parts = [part for places in kinds.values() for part in _worth(places, is_static)]
            if len(parts) < len(run):
                batches[run[-1][me][0]] = parts
    delayed = {place for parts in batches.values() for part in parts for place in part}

    steps: list[Node] = []
    collectives: list[Node] = []
    waiting: list[Node] = []  # the local steps that read a delayed result
    missing: set[int] = set()
    for step in plan.steps:
        place = len(collectives)
        if step.op.members:
            collectives.append(step)
        if step.op.members and place in batches:
            for part in batches[place]:
                layers = [collectives[at] for at in part]
                steps.append(_merged(layers, all(is_static[at] for at in part)))
            steps += waiting
            waiting, missing = [], set()
        elif step.op.members and place in delayed:
            missing.update(step.outputs)
        elif missing.isdisjoint(step.inputs):
            steps.append(step)
        else:
            waiting.append(step)
            missing.update(step.outputs)
    return replace(plan, steps=tuple(steps))


def _meetings(by_rank: Sequence[Sequence[Exchange]], rank: int) -> dict[Group, list[_Meeting]]:
    """Return the collectives of each group that `rank` shares with others."""
    groups = {each.op.members for each in by_rank[rank] if len(each.op.members) > 1}
    placed = defaultdict(list)
    for member in set().union(*groups):
        for place, exchange in enumerate(by_rank[member]):
            placed[exchange.op.members, member].append((place, exchange))
    return {
        members: list(zip(*(placed[members, member] for member in members), strict=True))
        for members in groups
    }


def _runs(meetings: Sequence[_Meeting]) -> Iterator[list[_Meeting]]:
    """Yield the runs of neighbours that may merge, in which none needs another's result."""
    run: list[_Meeting] = []
    for meeting in meetings:
        if not all(_may_merge(exchange) for _, exchange in meeting):
            continue
        if run and (len(run) == _MOST_MERGED or not _continues(run, meeting)):
            yield run
            run = []
        run.append(meeting)
    yield run


def _continues(run: Sequence[_Meeting], meeting: _Meeting) -> bool:
    return all(
        place == first + len(run) and exchange.needs < first
        for (first, _), (place, exchange) in zip(run[0], meeting, strict=True)
    )


def _may_merge(exchange: Exchange) -> bool:
    op, dtype = exchange.op, exchange.spec.dtype
    if not isinstance(op, DistCollective) or Spec(*exchange.spec).likely_nbytes > SMALL_BYTES:
        return False
    # Packing changes an element's position, on which these roundings can depend.
    if op.reduce_op in (ReduceOperation.SUM, ReduceOperation.AVG):
        return exchange.sums_in_rank_order or dtype.kind in "biu"
    return not (op.reduce_op is ReduceOperation.PROD and dtype.kind == "c")


def _worth(places: list[int], is_static: dict[int, bool]) -> list[list[int]]:
    """Comparing dynamic lengths takes an exchange of its own, so two such gain nothing."""
    if len(places) == 2 and not all(is_static[place] for place in places):
        return [[place] for place in places]
    return [places]


def _merged(layers: Sequence[Node], is_static: bool) -> Node:
    first = layers[0]
    if len(layers) == 1:
        return first
    return replace(
        first,
        op=Merged(first.op, is_static, tuple(layers)),
        inputs=tuple(layer.inputs[0] for layer in layers),
        outputs=tuple(layer.outputs[0] for layer in layers),
    )
