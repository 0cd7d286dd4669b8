"""Running code around a communicator's collectives, at no cost to other communicators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from distops.comm.communicator import Communicator

COLLECTIVES = (
    "allreduce", "reduce", "reduce_scatter", "scan", "allgather", "gather", "broadcast", "scatter",
    "alltoall", "reduce_extreme", "barrier", "broadcast_object", "allgather_object", "split",
    "empty",
)  # fmt: skip


class Intercepted(NamedTuple):
    comm: "Communicator"
    around: Callable[..., Any]
    name: str
    method: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.comm._await_turn()  # so that `around` sees the calls one at a time, and in order
        return self.around(self.name, self.method, *args, **kwargs)


def intercept(comm: "Communicator", around: Callable[..., Any]) -> None:
    """Turn each `comm.name(*args, **kwargs)` into `around(name, method, *args, **kwargs)`."""
    for name in COLLECTIVES:
        setattr(comm, name, Intercepted(comm, around, name, getattr(comm, name)))


def unwrap(method: object) -> object:
    while isinstance(method, Intercepted):
        method = method.method
    return method
