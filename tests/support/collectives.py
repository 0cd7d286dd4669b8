"""Every collective on arrays with its expected result, for tests that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from support import oracle


class Collective(NamedTuple):
    name: str
    options: dict
    expect: Callable  # from every rank's input to this rank's result

    def __call__(self, comm, x, **more):
        return getattr(comm, self.name)(x, **self.options, **more)

    def __str__(self):
        return f"{self.name} {self.options}"


def reductions(comm, op="sum"):
    rank, size, root = comm.rank, comm.size, comm.size // 2
    calls = [
        Collective("allreduce", {"op": op}, lambda xs: oracle.fold(xs, op)),
        Collective(
            "reduce",
            {"op": op, "root": root},
            lambda xs: oracle.fold(xs, op) if rank == root else None,
        ),
        Collective(
            "reduce_scatter",
            {"op": op},
            lambda xs: oracle.fold([oracle.cut(x, size)[rank] for x in xs], op),
        ),
    ]
    if op != "avg":
        calls += [
            Collective("scan", {"op": op}, lambda xs: oracle.scan(xs, rank, op)),
            Collective(
                "scan", {"op": op, "exclusive": True}, lambda xs: oracle.scan(xs, rank, op, True)
            ),
        ]
    return calls


def moves(comm):
    rank, size, root = comm.rank, comm.size, comm.size - 1
    return [
        Collective("allgather", {}, np.concatenate),
        Collective(
            "gather", {"root": root}, lambda xs: np.concatenate(xs) if rank == root else None
        ),
        Collective("broadcast", {"root": root}, lambda xs: xs[root]),
        Collective("scatter", {"root": root}, lambda xs: oracle.cut(xs[root], size)[rank]),
        Collective(
            "alltoall", {}, lambda xs: np.concatenate([oracle.cut(x, size)[rank] for x in xs])
        ),
    ]


def collectives(comm):
    return reductions(comm) + moves(comm)


def assert_result(actual, expected, case="", *, any_nan=False):
    """Check a result that is None off the root."""
    __tracebackhide__ = True
    if expected is None:
        assert actual is None, f"{case}: got {actual!r} off the root"
    else:
        oracle.assert_same_bits(actual, expected, case, any_nan=any_nan)


def assert_usable(comm):
    total = comm.allreduce(np.array([comm.rank + 1]))
    assert total.tolist() == [comm.size * (comm.size + 1) // 2]
