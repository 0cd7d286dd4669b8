"""Watching a communicator's calls, at no cost to one that nobody watches."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

COLLECTIVES = (
    "allreduce", "reduce", "reduce_scatter", "scan", "allgather", "gather", "broadcast", "scatter",
    "alltoall", "reduce_exact", "reduce_extreme", "barrier", "broadcast_object",
    "allgather_object", "gather_object", "scatter_object", "split", "empty",
)  # fmt: skip
TRANSFERS = ("send", "recv", "sendrecv", "send_object", "recv_object", "probe")

End = Callable[[BaseException | None], None]
# It is given a call's name and first argument as the call begins, and may return what to call with
# its error at the end. Collectives come one at a time and in order; transfers, as they are made.
Observer = Callable[[str, Any], End | None]


@cache
def is_transfer(call: str) -> bool:
    """Of MPI's names too, whose Ibarrier is made of messages."""
    return call == "Ibarrier" or any(each in call.lower() for each in TRANSFERS)


def begin(observers: Sequence[Observer], call: str, first: Any) -> End:
    __tracebackhide__ = True
    ends = [end for observer in observers if (end := observer(call, first))]

    def end_all(error: BaseException | None) -> None:
        for end in reversed(ends):
            end(error)

    return end_all
