"""reduce_extreme on a tensor that is cut across the ranks.

Each rank finds its own best, and one exchange brings them all to every rank. The kernel then
chooses among them, so its rules for ties and NaN hold across ranks too.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from distops import dtypes
from distops.arguments import as_axis
from distops.arrays import Array, as_kind, module_for
from distops.comm.call import Call, Deliver
from distops.comm.operands import Layout, Operand
from distops.comm.results import copy
from distops.enums import ReduceExtremeOperation, ReduceOperation, as_member
from distops.kernels.extreme import reduce_extreme as local_extreme

_LONGEST_RUN = 2**31 - 1  # the kernel's indices are int32
_INDEX = np.dtype(np.int32)


class _Run(NamedTuple):
    """A stretch of one rank's elements, with its best values and their indices."""

    length: int
    values: Array
    indices: Array


def reduce_extreme(call: Call, x: Any, dim: Any, op: Any) -> Deliver:
    op = as_member(ReduceExtremeOperation, op, "op")
    with_values = ReduceExtremeOperation[op.name.removeprefix("ARG")]
    operand = Operand.of(x)
    dtype, shape, kind = operand.layout
    dim = as_axis(dim, len(shape), "dim")
    dtypes.check_reducible(dtype, ReduceOperation[with_values.name])
    call.sign({"x": operand.describe(dim), "dim": dim, "op": op.name}, {"x": operand.describe()})
    call.place([kind], x, None)
    kept = shape[:dim] + shape[dim + 1 :]
    own = _best_of_runs(operand.array, dim, with_values)
    share = _share_on_gpus if operand.layout.on_gpu else _share
    lengths, candidates, places = share(call, own, operand.layout._replace(shape=(prod(kept),)))

    def deliver() -> Any:
        if not lengths:
            raise ValueError(
                f"x has shape {shape}, and dim {dim} is empty on every rank, so there is no "
                "extreme. Give some rank an element along it."
            )
        xp = module_for(kind)
        best, winners = local_extreme(candidates, 0, with_values)
        starts = xp.asarray(np.array((0, *lengths[:-1]), np.int64).cumsum())
        indices = starts[winners] + places[winners, xp.arange(len(winners))]
        # As the kernel does, give a NumPy scalar when no dimension is left.
        results = tuple(
            as_kind(each.reshape(kept), "scalar" if kind == "numpy" else kind)
            for each in (best, indices)
        )
        return results if op is with_values else results[1]

    return deliver


def _best_of_runs(x: Array, dim: int, op: ReduceExtremeOperation) -> list[_Run]:
    """Empty, `x` has no runs."""
    runs = []
    for start in range(0, x.shape[dim], _LONGEST_RUN):
        run = x[(slice(None),) * dim + (slice(start, start + _LONGEST_RUN),)]
        runs.append(_Run(run.shape[dim], *local_extreme(run, dim, op, keepdims=True)))
    return runs


def _share(call: Call, own: list[_Run], row: Layout) -> tuple[list[int], Array, Array]:
    """Return the lengths of all ranks' runs, and their values and indices with a row for each."""
    notes = call.agree([(run.length, run.values.tobytes(), run.indices.tobytes()) for run in own])
    runs = [run for note in notes for run in note]
    shape = len(runs), *row.shape
    values = np.frombuffer(b"".join(run[1] for run in runs), row.dtype).reshape(shape)
    indices = np.frombuffer(b"".join(run[2] for run in runs), _INDEX).reshape(shape)
    return [run[0] for run in runs], values, indices


def _share_on_gpus(call: Call, own: list[_Run], row: Layout) -> tuple[list[int], Array, Array]:
    """As `_share`, without reading the device."""
    notes = call.agree([run.length for run in own])
    lengths = [length for note in notes for length in note]

    def gather(rows: list[Array], dtype: dtypes.DType) -> Array:
        layout = Layout(dtype, (len(lengths), *row.shape), row.kind)
        src, dst = layout.along(0, len(rows)).empty(), layout.empty()
        for at, each in enumerate(rows):
            copy(src[at], each.reshape(row.shape))
        counts = layout.nbytes(0, [len(note) for note in notes])
        call.exchange(call.carrier(src).allgather, src, dst, counts, None)
        return dst

    values = gather([run.values for run in own], row.dtype)
    return lengths, values, gather([run.indices for run in own], _INDEX)
