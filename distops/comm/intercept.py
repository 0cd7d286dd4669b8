"""Running code around a communicator's collectives, at no cost to other communicators."""

from collections.abc import Callable
from functools import partial
from typing import Any

COLLECTIVES = (
    "allreduce", "reduce", "reduce_scatter", "scan", "allgather", "gather", "broadcast", "scatter",
    "alltoall", "reduce_extreme", "barrier", "broadcast_object", "allgather_object",
)  # fmt: skip


def intercept(comm: object, around: Callable[..., Any]) -> None:
    """Turn each `comm.name(*args, **kwargs)` into `around(name, method, *args, **kwargs)`."""
    for name in COLLECTIVES:
        setattr(comm, name, partial(around, name, getattr(comm, name)))
