"""reduce_extreme on a tensor that is cut across the ranks.

Each rank finds its own best, and one exchange brings them all to every rank. The kernel then
chooses among them, so its rules for ties and NaN hold across ranks too.
"""

from typing import Any

import numpy as np

from distops import dtypes
from distops.arrays import Array, as_axis, as_kind
from distops.comm.call import Call, Deliver
from distops.comm.operands import Operand
from distops.enums import ReduceExtremeOperation, ReduceOperation, as_member
from distops.kernels.extreme import reduce_extreme as local_extreme

_LONGEST_RUN = 2**31 - 1  # the kernel's indices are int32


def reduce_extreme(call: Call, x: Any, dim: Any, op: Any) -> Deliver:
    op = as_member(ReduceExtremeOperation, op, "op")
    with_values = ReduceExtremeOperation[op.name.removeprefix("ARG")]
    operand = Operand.of(x)
    dtype, shape, kind = operand.layout
    dim = as_axis(dim, len(shape), "dim")
    dtypes.check_reducible(dtype, ReduceOperation[with_values.name])
    call.sign({"x": operand.describe(dim), "dim": dim, "op": op.name}, {"x": operand.describe()})
    runs_by_rank = call.agree(_best_of_runs(operand.array, dim, with_values))

    def deliver() -> Any:
        runs = [run for runs in runs_by_rank for run in runs]
        if not runs:
            raise ValueError(
                f"x has shape {shape}, and dim {dim} is empty on every rank, so there is no "
                "extreme. Give some rank an element along it."
            )
        values, indices = _best_of_all(runs, dtype, with_values)
        kept = shape[:dim] + shape[dim + 1 :]
        # As the kernel does, give a NumPy scalar when no dimension is left.
        results = tuple(
            as_kind(each.reshape(kept), "torch" if kind == "torch" else "scalar")
            for each in (values, indices)
        )
        return results if op is with_values else results[1]

    return deliver


def _best_of_runs(x: Array, dim: int, op: ReduceExtremeOperation) -> list[tuple[int, bytes, bytes]]:
    """Return the length, best values and their indices of each run of `x`. Empty, it has none."""
    runs = []
    for start in range(0, x.shape[dim], _LONGEST_RUN):
        run = x[(slice(None),) * dim + (slice(start, start + _LONGEST_RUN),)]
        values, indices = local_extreme(run, dim, op, keepdims=True)
        runs.append((run.shape[dim], values.tobytes(), indices.tobytes()))
    return runs


def _best_of_all(
    runs: list[tuple[int, bytes, bytes]], dtype: dtypes.DType, op: ReduceExtremeOperation
) -> tuple[Array, Array]:
    lengths, values, indices = zip(*runs, strict=True)
    candidates = np.frombuffer(b"".join(values), dtype).reshape(len(runs), -1)
    best, winners = local_extreme(candidates, 0, op)
    places = np.frombuffer(b"".join(indices), np.int32).reshape(candidates.shape)
    starts = np.array((0, *lengths[:-1]), np.int64).cumsum()
    return best, starts[winners] + places[winners, np.arange(len(winners))]
