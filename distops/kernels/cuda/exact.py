"""Exact sums as passes of csrc/cuda/exact.h. csrc/comm/exact.cpp adds up the ranks' digits."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distops.arrays import Array, Shape, may_overlap
from distops.enums import ReduceOperation
from distops.kernels.cuda import catalog
from distops.kernels.cuda.layout import THREADS, Dim, Launch, launch_over, merged
from distops.kernels.cuda.pointwise import copy, empty, name_of

_CHAIN = 64  # the fewest elements, or earlier lanes, that are worth a thread
_SCRATCH_BYTES = 32 << 20


class _Sums(NamedTuple):
    """A stretch of an array's results, in C order. A complex one counts as two."""

    kernel: catalog.Kernel
    reduced: tuple[Dim, ...]
    kept: tuple[Dim, ...]
    first: int
    results: int

    @property
    def volume(self) -> int:
        return math.prod(dim.length for dim in self.reduced)

    @property
    def words(self) -> int:
        return self.results * self.kernel.total_bytes // 8


def reduce_exact(x: Array, op: ReduceOperation, axes: Shape, out: Array) -> None:
    """`x` is not empty. `out` has its other dimensions, and perhaps some of length 1."""
    target = empty(out.shape, out.dtype) if may_overlap(x, out) else out
    sums = _sums(x, axes, 0, out.size, target)
    _run(sums, x, target, _divisor(op, sums.volume))
    if target is not out:
        copy(target, out)


def digit_bytes(x: Array) -> int:
    return catalog.exact_sum(name_of(x)).total_bytes * _parts(x)


def digits_of(stretches: Sequence[tuple[Array, int, int, int]]) -> Array:
    """Each is an input, a bitmask of its axes, and the first and the count of some results."""
    words = sum(count * digit_bytes(x) for x, _, _, count in stretches) // 8
    rest = digits = empty((words,), np.int64)
    for x, mask, first, count in stretches:
        sums = _sums(x, [d for d in range(x.ndim) if mask >> d & 1], first, count, None)
        _run(sums, x, rest, 0)
        rest = rest[sums.words :]
    return digits


def round_digits(
    digits: Array, stretches: Sequence[tuple[Array, int, int, int]], op: ReduceOperation
) -> None:
    """Each is an output, the elements behind each result, and the same first and count."""
    for out, volume, first, count in stretches:
        sums = _sums(out, (), first, count, out)
        _launch(sums, _divisor(op, volume), 1, 1).run(digits, None, out)
        digits = digits[sums.words :]


def _divisor(op: ReduceOperation, volume: int) -> int:
    return max(volume, 1) if op is ReduceOperation.AVG else 1


def _parts(x: Array) -> int:
    return 2 if x.dtype.kind == "c" else 1


def _sums(x: Array, axes: Sequence[int], first: int, count: int, out: Array | None) -> _Sums:
    kernel, parts = catalog.exact_sum(name_of(x)), _parts(x)
    others = [d for d, n in enumerate(x.shape) if n > 1 and d not in axes]
    out_steps = [0] * len(others)
    if out is not None:
        out_steps = [step for n, step in zip(out.shape, out.strides, strict=True) if n > 1]
    kept = [
        Dim(x.shape[d], (x.strides[d], step, 0)) for d, step in zip(others, out_steps, strict=True)
    ]
    kept += [Dim(2, (x.itemsize // 2, x.itemsize // 2, 0))] * (parts - 1)
    reduced = [Dim(x.shape[d], (x.strides[d], 0, 0)) for d in axes]
    reduced = merged(reduced, space=0) if x.size else [Dim(0, (0, 0, 0))]
    return _Sums(kernel, tuple(reduced), tuple(kept[::-1]), first * parts, count * parts)


def _run(sums: _Sums, source: Array, out: Array, divisor: int) -> None:
    """Round into `out`, or with a `divisor` of 0 write digits there."""
    lanes_read, lanes = 0, min(sums.volume // _CHAIN, _SCRATCH_BYTES // (8 * sums.words))
    while lanes > 1:
        digits = empty((lanes * sums.words,), np.int64)
        _launch(sums, 0, lanes_read, lanes).run(source, None, digits)
        source, lanes_read, lanes = digits, lanes, lanes // _CHAIN
    _launch(sums, divisor, lanes_read, 1).run(source, None, out)


@lru_cache(maxsize=1024)
def _launch(sums: _Sums, divisor: int, lanes_read: int, lanes: int) -> Launch:
    reduced_step, kept_step = (
        min((abs(dim.steps[0]) for dim in dims), default=math.inf)
        for dims in (sums.reduced, sums.kept)
    )
    interleaved = lanes_read > 0 or kept_step < reduced_step
    header = [sums.first, sums.results, sums.volume, divisor, lanes_read, lanes, interleaved]
    dims = [dim for dim in sums.reduced + sums.kept if dim.length]
    launch = launch_over(sums.kernel, header, dims, False, THREADS)
    return launch._replace(blocks=-(-sums.results * lanes // THREADS))
