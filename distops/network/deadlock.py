"""The check that all ranks' plans can run to the end together."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distops.errors import MismatchError
from distops.network.ops.base import Op
from distops.network.plan import Plan
from distops.network.spec import Port, can_be_equal


@dataclass(frozen=True)
class Exchange:
    """A collective step, as its peers need to know it."""

    op: Op
    spec: Port
    on_gpu: bool
    site: str
    needs: int  # the place of the rank's latest exchange that its input depends on, or -1
    sums_in_rank_order: bool

    def __str__(self) -> str:
        return f"{self.op} of {self.spec}{' on a GPU' * self.on_gpu}, added at {self.site}"


def exchanges(plan: Plan, on_gpu: bool, sums_in_rank_order: bool) -> list[Exchange]:
    found: list[Exchange] = []
    latest: dict[int, int] = {}  # `needs`, by tensor
    for step in plan.steps:
        needs = max((latest.get(tensor, -1) for tensor in step.inputs), default=-1)
        if step.op.members:
            port = plan.specs[step.inputs[0]].port
            found.append(Exchange(step.op, port, on_gpu, step.site, needs, sums_in_rank_order))
            needs = len(found) - 1
        latest.update(dict.fromkeys(step.outputs, needs))
    return found


def check_exchanges(by_rank: Sequence[Sequence[Exchange]]) -> None:
    """Play the ranks' collectives through, and raise MismatchError where they cannot go on.

    A collective happens once it is next on all its members. Ranks may therefore hold different
    layers, as long as every group's meet.
    """
    pending = [deque(steps) for steps in by_rank]
    moved = deque(range(len(pending)))  # only a rank that has moved can complete a group
    while moved:
        queue = pending[moved.popleft()]
        if not queue:
            continue
        members = queue[0].op.members
        met = [pending[rank][0] for rank in members if pending[rank]]
        if [exchange.op.members for exchange in met] != [members] * len(members):
            continue
        if not _agree(met):
            raise MismatchError(
                f"build: the ranks' collectives differ.\n{_next_steps(pending, sorted(members))}\n"
                "Give every rank of a group the same operation, root, dtype, shape and device."
            )
        for rank in members:
            pending[rank].popleft()
        moved.extend(rank for rank in members if rank not in moved)
    if any(pending):
        raise MismatchError(
            "build: the network would deadlock, with the ranks waiting here.\n"
            f"{_next_steps(pending, range(len(pending)))}\n"
            "Add each collective on every rank of its group, in the same order and with the same "
            "groups."
        )


def _agree(met: Sequence[Exchange]) -> bool:
    kinds = {(each.op, each.spec.dtype, each.on_gpu) for each in met}
    return len(kinds) == 1 and can_be_equal(*(each.spec.shape for each in met))


def _next_steps(pending: Sequence[deque[Exchange]], ranks: Iterable[int]) -> str:
    return "\n".join(
        f"  rank {rank}: {pending[rank][0] if pending[rank] else 'no more collectives'}"
        for rank in ranks
    )
