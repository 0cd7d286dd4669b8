"""Reductions as passes of csrc/cuda/reduce.h, each of which shortens one dimension.

A thread folds a short chain of elements, the threads of a team meet in a tree, and the totals of
the teams are the next pass's input. So rounding errors grow as in pairwise summation.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from distops.arrays import Array, Shape, may_overlap
from distops.enums import ReduceOperation
from distops.kernels.cuda import catalog
from distops.kernels.cuda.catalog import Kernel
from distops.kernels.cuda.layout import THREADS, Dim, Launch, launch_over, merged
from distops.kernels.cuda.pointwise import aligned, copy, empty, is_aligned, name_of

_CHAIN = 16  # as in NumPy's pairwise sum
_WARP = 32
_PACKS_IN_A_LINE = 8


def fold(pieces: Array, dst: Array, op: ReduceOperation) -> None:
    """Fold the rows of `pieces` in order. Both are contiguous, and `dst` may be one of the rows."""
    if dst.size:
        kernel = catalog.reducer(name_of(pieces), op.name)
        _plan_fold(kernel, len(pieces), dst.size, dst.itemsize).run(pieces, None, dst)


def reduce(x: Array, op: ReduceOperation, axes: Shape, scale: float, out: Array) -> None:
    """`x` is not empty. `out` has its other dimensions, and perhaps some of length 1."""
    kernel = catalog.quantized_reducer(op.name) if scale else catalog.reducer(name_of(x), op.name)
    target = out if is_aligned(out) and not may_overlap(x, out) else empty(out.shape, out.dtype)
    _run(kernel, aligned(x), axes, scale, None, target)
    if target is not out:
        copy(target, out)


def search(x: Array, axis: int, largest: bool, values: Array | None, indices: Array) -> None:
    """`x` is not empty, and the results are contiguous."""
    _run(catalog.searcher(name_of(x), largest), aligned(x), (axis,), 0.0, values, indices)


def _run(kernel: Kernel, x: Array, axes: Shape, scale: float, values: Any, out: Array) -> None:
    out_steps = tuple(step for n, step in zip(out.shape, out.strides, strict=True) if n > 1)
    early, last = _plan(kernel, x.shape, x.strides, axes, out_steps, scale)
    for launch, size in early:
        totals = empty((size,), np.uint8)
        launch.run(x, None, totals)
        x = totals  # the pool gives freed memory only to later work on the same stream
    last.run(x, values, out)


@lru_cache(maxsize=1024)
def _plan_fold(kernel: Kernel, ranks: int, length: int, itemsize: int) -> Launch:
    header = [ranks, 0, ranks, length * itemsize, ranks, 0, True, False, False]
    return launch_over(
        kernel, header, [Dim(length, (itemsize, itemsize, 0))], kernel.lanes, THREADS
    )


@lru_cache(maxsize=1024)
def _plan(
    kernel: Kernel, shape: Shape, strides: Shape, axes: Shape, out_steps: Shape, scale: float
) -> tuple[list[tuple[Launch, int]], Launch]:
    """Return the passes that write totals, with the bytes that each writes, and the last pass."""
    others = [d for d, n in enumerate(shape) if n > 1 and d not in axes]
    # Steps in the input and in the result. Those that are reduced have none in the result.
    dims = [Dim(shape[d], (strides[d], step)) for d, step in zip(others, out_steps, strict=True)]
    dims += [Dim(shape[d], (strides[d], 0)) for d in axes]
    common = [math.prod(shape[d] for d in axes), int(np.float64(scale).view(np.int64))]
    early: list[tuple[Launch, int]] = []
    while True:
        dims = merged(dims, space=0)
        reduced = max((dim for dim in dims if not dim.steps[1]), default=Dim(1, (0, 0)))
        packs_are_kept = bool(dims) and dims[0] != reduced
        if reduced in dims:
            dims.remove(reduced)
        width = kernel.lanes if packs_are_kept else 1
        team, chunk = _team(reduced.length, dims[0].length if packs_are_kept else 0, kernel.lanes)
        positions = [0] * len(dims)
        if reduced.length > chunk:
            at = len(dims) if packs_are_kept else 0
            dims.insert(at, Dim(-(-reduced.length // chunk), (chunk * reduced.steps[0], 0)))
            positions.insert(at, chunk)
        is_last = all(dim.steps[1] for dim in dims)
        *packed, size = _packed(dims, kernel.total_bytes)
        written = [dim.steps[1] for dim in dims] if is_last else packed
        header = [*common, reduced.length, reduced.steps[0], chunk, team.bit_length() - 1]
        header += [packs_are_kept, bool(early), not is_last]
        walk = [
            Dim(dim.length, (dim.steps[0], step, position))
            for dim, step, position in zip(dims, written, positions, strict=True)
        ]
        launch = launch_over(kernel, header, walk, width, THREADS // team)
        if is_last:
            return early, launch
        early.append((launch, size))
        dims = [
            Dim(dim.length, (step, dim.steps[1])) for dim, step in zip(dims, packed, strict=True)
        ]


def _team(length: int, kept: int, lanes: int) -> tuple[int, int]:
    """Return how many threads share a chunk, and its length. Packs lie along `kept`, if not 0."""
    if kept:  # leave up to a warp of neighbours to read along the kept dimension
        most = THREADS // min(_WARP, _power_of_two(kept / lanes))
        team = min(most, _power_of_two(length / _CHAIN))
        return team, team * _CHAIN
    packs = length / lanes
    team = min(THREADS, _power_of_two(max(packs / _CHAIN, min(packs, _PACKS_IN_A_LINE))))
    return team, team * _CHAIN * lanes


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()


def _packed(dims: Sequence[Dim], itemsize: int) -> list[int]:
    """Return the steps of a contiguous array, followed by its size."""
    return [itemsize * math.prod(dim.length for dim in dims[:d]) for d in range(len(dims) + 1)]
