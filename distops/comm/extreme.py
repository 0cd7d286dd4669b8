"""reduce_extreme on a tensor that is cut across the ranks.

Each rank finds its own best, and one exchange brings them all to every rank. The kernel then
chooses among them, so its rules for ties and NaN hold across ranks too.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from distops import cuda, dtypes
from distops._core import InnerCalls
from distops.arguments import as_axis
from distops.arrays import GPU_KINDS, Array, as_kind, as_operand, describe, module_for
from distops.enums import ReduceExtremeOperation, ReduceOperation, as_member
from distops.kernels.extreme import reduce_extreme as local_extreme

_LONGEST_RUN = 2**31 - 1  # the kernel's indices are int32
_INDEX = np.dtype(np.int32)


_Shared = tuple[list[int], Array, Array]


class _Run(NamedTuple):
    """A stretch of one rank's elements, with its best values and their indices."""

    length: int
    values: Array
    indices: Array


def reduce_extreme(call: InnerCalls, x: Any, dim: Any, op: Any) -> Any:
    op = as_member(ReduceExtremeOperation, op, "op")
    with_values = ReduceExtremeOperation[op.name.removeprefix("ARG")]
    array, kind = as_operand(x)
    dtype, shape = dtypes.native(array.dtype), array.shape
    dim = as_axis(dim, len(shape), "dim")
    dtypes.check_reducible(dtype, ReduceOperation[with_values.name])
    kept = shape[:dim] + shape[dim + 1 :]
    call.sign({"pieces": describe(array, dim), "dim": dim, "op": op.name})
    with cuda.beside(array, kind):
        own = _best_of_runs(array, dim, with_values)
        if kind in GPU_KINDS:
            lengths, candidates, places = _share_on_gpus(call, own, dtype, prod(kept))
        else:
            lengths, candidates, places = _share(call, own, dtype, prod(kept))
        call.finish()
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


def _best_of_runs(x: Array, dim: int, op: ReduceExtremeOperation) -> list[_Run]:
    """Empty, `x` has no runs."""
    runs = []
    for start in range(0, x.shape[dim], _LONGEST_RUN):
        run = x[(slice(None),) * dim + (slice(start, start + _LONGEST_RUN),)]
        runs.append(_Run(run.shape[dim], *local_extreme(run, dim, op, keepdims=True)))
    return runs


def _share(call: InnerCalls, own: list[_Run], dtype: dtypes.DType, width: int) -> _Shared:
    """Return the lengths of all ranks' runs, and their values and indices with a row for each."""
    notes = call.agree([(run.length, run.values.tobytes(), run.indices.tobytes()) for run in own])
    runs = [run for note in notes for run in note]
    shape = len(runs), width
    values = np.frombuffer(b"".join(run[1] for run in runs), dtype).reshape(shape)
    indices = np.frombuffer(b"".join(run[2] for run in runs), _INDEX).reshape(shape)
    return [run[0] for run in runs], values, indices


def _share_on_gpus(call: InnerCalls, own: list[_Run], dtype: dtypes.DType, width: int) -> _Shared:
    """As `_share`, without reading the device."""
    cupy = cuda.load()
    values, indices = (cupy.empty((len(own), width), each) for each in (dtype, _INDEX))
    for at, run in enumerate(own):
        cupy.copyto(values[at], run.values.reshape(width))
        cupy.copyto(indices[at], run.indices.reshape(width))
    lengths = np.array([run.length for run in own], np.int64)
    lengths, values, indices = call.allgather([lengths, values, indices])
    return lengths.tolist(), values, indices
