"""Reductions as passes of csrc/cuda/reduce.h, each of which shortens one dimension.

A thread folds a short chain of elements, the threads of a team meet in a tree, and the totals of
the teams are the next pass's input. So rounding errors grow as in pairwise summation.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distops.arrays import Array, Shape, may_overlap
from distops.enums import BitwiseOperation, ReduceOperation, Reduction
from distops.kernels.cuda import catalog
from distops.kernels.cuda.catalog import Kernel, Reducer
from distops.kernels.cuda.layout import THREADS, Dim, Launch, holds_packs, launch_over, merged
from distops.kernels.cuda.pointwise import aligned, copy, empty, is_aligned, name_of

_CHAIN = 16  # as in NumPy's pairwise sum
_LATER_CHAIN = 8  # a later pass has little to read, so it waits less with more threads
_SHORT = 8  # packs of a row, or elements of a column
_WARP = 32
_LINE_BYTES = 128
_SECTOR_BYTES = 32


class _Walk(NamedTuple):
    kernel: Kernel
    team: int  # threads that share a chunk
    chunk: int
    interleaved: bool  # neighbouring threads take different results
    spread: bool = False


class _Passes(NamedTuple):
    early: list[tuple[Launch, int]]  # each with the bytes of the totals that it writes
    last: Launch

    def run(self, x: Array, values: Array | None, out: Array) -> None:
        for launch, size in self.early:
            totals = empty((size,), np.uint8)
            launch.run(x, None, totals)
            x = totals  # the pool gives freed memory only to later work on the same stream
        self.last.run(x, values, out)


def fold(pieces: Array, dst: Array, op: Reduction) -> None:
    """Fold the rows of `pieces` in order. Both are contiguous, and `dst` may be one of the rows."""
    if dst.size:
        kernel = catalog.folder(name_of(pieces), op.name)
        itemsize = 1 if isinstance(op, BitwiseOperation) else dst.itemsize
        _plan_fold(kernel, len(pieces), dst.nbytes // itemsize, itemsize).run(pieces, None, dst)


def reduce(x: Array, op: ReduceOperation, axes: Shape, scale: float, out: Array) -> None:
    """`x` is not empty. `out` has its other dimensions, and perhaps some of length 1."""
    reducer = catalog.quantized_reducer(op.name) if scale else catalog.reducer(name_of(x), op.name)
    x = aligned(x)
    passes = _passes(reducer, x, axes, scale, out) if is_aligned(out) else None
    # Only the first pass reads `x`, and only the last writes `out`.
    if passes and (passes.early or not may_overlap(x, out)):
        passes.run(x, None, out)
    else:
        apart = empty(out.shape, out.dtype)
        reduce(x, op, axes, scale, apart)
        copy(apart, out)


def search(x: Array, axis: int, largest: bool, values: Array | None, indices: Array) -> None:
    """`x` is not empty, and the results are contiguous."""
    x, searcher = aligned(x), catalog.searcher(name_of(x), largest)
    _passes(searcher, x, (axis,), 0.0, indices).run(x, values, indices)


def _passes(reducer: Reducer, x: Array, axes: Shape, scale: float, out: Array) -> _Passes:
    layouts = (x.shape, x.strides, x.itemsize), (out.shape, out.strides, out.itemsize)
    return _plan(reducer, *layouts, axes, scale)


@lru_cache(maxsize=1024)
def _plan_fold(kernel: Kernel, ranks: int, length: int, itemsize: int) -> Launch:
    header = [ranks, 0, ranks, length * itemsize, ranks, 0, True, False, False]
    spread = bool(length % kernel.lanes)
    return launch_over(kernel, header, [Dim(length, (itemsize, 1, 0))], spread, THREADS)


_Layout = tuple[Shape, Shape, int]  # an array's shape, strides and itemsize


@lru_cache(maxsize=1024)
def _plan(reducer: Reducer, x: _Layout, out: _Layout, axes: Shape, scale: float) -> _Passes:
    shape, strides, itemsize = x
    others = [d for d, n in enumerate(shape) if n > 1 and d not in axes]
    out_steps = [step // out[2] for n, step in zip(*out[:2], strict=True) if n > 1]
    # Steps in the input's bytes and the result's elements. Those that are reduced have none there.
    dims = [Dim(shape[d], (strides[d], step)) for d, step in zip(others, out_steps, strict=True)]
    dims += [Dim(shape[d], (strides[d], 0)) for d in axes]
    common = [math.prod(shape[d] for d in axes), int(np.float64(scale).view(np.int64))]
    early: list[tuple[Launch, int]] = []
    while True:
        dims = merged(dims, space=0) or [Dim(1, (0, 0))]
        reduced = max((dim for dim in dims if not dim.steps[1]), default=Dim(1, (0, 0)))
        if early:
            width = _SECTOR_BYTES // itemsize
            walk = _by_elements(reducer.elements, dims, reduced, width, _LATER_CHAIN)
        else:
            walk = _first_walk(reducer, dims, reduced, itemsize)
        if reduced in dims:
            dims.remove(reduced)
        positions = [0] * len(dims)
        if reduced.length > walk.chunk:
            at, chunks = len(dims) if walk.interleaved else 0, -(-reduced.length // walk.chunk)
            dims.insert(at, Dim(chunks, (walk.chunk * reduced.steps[0], 0)))
            positions.insert(at, walk.chunk)
        is_last = all(dim.steps[1] for dim in dims)
        *packed, size = _packed(dims)
        written = [dim.steps[1] for dim in dims] if is_last else packed
        header = [*common, reduced.length, reduced.steps[0], walk.chunk, walk.team.bit_length() - 1]
        header += [walk.interleaved, bool(early), not is_last]
        visited = [
            Dim(dim.length, (dim.steps[0], step, position))
            for dim, step, position in zip(dims, written, positions, strict=True)
        ]
        launch = launch_over(walk.kernel, header, visited, walk.spread, THREADS // walk.team)
        if is_last:
            return _Passes(early, launch)
        itemsize = walk.kernel.total_bytes
        early.append((launch, size * itemsize))
        dims = [
            Dim(dim.length, (step * itemsize, dim.steps[1]))
            for dim, step in zip(dims, packed, strict=True)
        ]


def _first_walk(reducer: Reducer, dims: Sequence[Dim], reduced: Dim, itemsize: int) -> _Walk:
    """Choose by lengths and strides alone, so that an array's address changes no bit."""
    _, columns, rows, short_rows = reducer

    def fits(kernel: Kernel) -> bool:
        return dims[0].length >= kernel.lanes and holds_packs(dims, 0, itemsize, kernel.lanes)

    length = reduced.length
    if dims[0] == reduced:
        if short_rows and fits(short_rows):
            packs, rest = divmod(length, short_rows.lanes)
            if packs <= _SHORT and not rest:
                return _Walk(short_rows, _power_of_two(packs), length, False, spread=True)
        if fits(rows):
            team = _team_along(length / rows.lanes, _CHAIN, _SHORT // 2)
            return _Walk(rows, team, team * _CHAIN * rows.lanes, interleaved=False)
    elif fits(columns):
        width = min(dims[0].length, _LINE_BYTES // itemsize) / columns.lanes
        team = _team_across(length, width, _CHAIN)
        return _Walk(columns, team, team * _CHAIN, interleaved=True)
    if length <= _SHORT:  # too few loads for a thread, unless it takes several results
        return _Walk(columns, 1, length, interleaved=True, spread=True)
    return _by_elements(reducer.elements, dims, reduced, _LINE_BYTES // itemsize, _CHAIN)


def _by_elements(
    kernel: Kernel, dims: Sequence[Dim], reduced: Dim, width: int, chain: int
) -> _Walk:
    """Up to `width` neighbouring threads read neighbouring elements."""
    interleaved, width = dims[0] != reduced, min(width, _WARP)
    if interleaved:
        team = _team_across(reduced.length, min(dims[0].length, width), chain)
    else:
        team = _team_along(reduced.length, chain, min(width, _SHORT))
    return _Walk(kernel, team, team * _CHAIN, interleaved)


def _team_along(loads: float, chain: int, width: int) -> int:
    return min(THREADS, _power_of_two(max(loads / chain, min(loads, width))))


def _team_across(length: int, width: float, chain: int) -> int:
    return min(THREADS // _power_of_two(width), _power_of_two(length / chain))


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()


def _packed(dims: Sequence[Dim]) -> list[int]:
    """Return the steps of a contiguous array, in elements, followed by its size."""
    return [math.prod(dim.length for dim in dims[:d]) for d in range(len(dims) + 1)]
