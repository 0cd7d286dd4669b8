"""Launching a kernel over dimensions. The structures are those of csrc/cuda/layout.h."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distops.arrays import Array
from distops.kernels.cuda import compiler
from distops.kernels.cuda.catalog import Kernel

THREADS = 256
_MAX_DIMS = 40


class Dim(NamedTuple):
    length: int
    steps: tuple[int, ...]


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    plan: Array  # one record, which CuPy passes by value

    def run(self, first: Any, second: Any, out: Any) -> None:
        function = compiler.function(self.kernel, out.data.device_id)
        function((self.blocks,), (THREADS,), (first, second, out, self.plan))


def merged(dims: Iterable[Dim], space: int) -> list[Dim]:
    """Return as few dimensions as cover the same places, the shortest step in `space` first."""
    fewer: list[Dim] = []
    for dim in sorted(dims, key=lambda dim: abs(dim.steps[space]) or math.inf):
        if fewer and dim.steps == tuple(step * fewer[-1].length for step in fewer[-1].steps):
            fewer[-1] = Dim(fewer[-1].length * dim.length, fewer[-1].steps)
        elif dim.length > 1:
            fewer.append(dim)
    return fewer


def launch_over(
    kernel: Kernel, header: Sequence[int], dims: Sequence[Dim], spread: bool, per_block: int
) -> Launch:
    """Plan an item for every `kernel.results` elements of the first dimension.

    Its lanes are neighbours, as in a pack. If they are `spread`, they are far apart and the threads
    are neighbours instead, which suits loads of single elements.
    """
    (length, steps), *outer = dims or [Dim(1, (0, 0, 0))]
    items = -(-length // kernel.results)
    if spread:
        fewer, fuller = divmod(length, items)
        lanes = [*(step * items for step in steps), fuller, fewer + 1, fewer]
    else:
        fuller, fewer = divmod(length, kernel.results)
        lanes = [*steps, fuller, kernel.results, fewer]
        steps = tuple(step * kernel.results for step in steps)
    dims = [Dim(items, steps), *outer]
    words = np.zeros(len(header) + len(lanes) + 1 + 6 * _MAX_DIMS, np.int64)
    used = [*header, *lanes, len(dims), *(n for dim in dims for n in _words_of(dim))]
    words[: len(used)] = used
    blocks = -(-math.prod(dim.length for dim in dims) // per_block)
    return Launch(kernel, blocks, words.view([("words", np.int64, words.shape)]))


def _words_of(dim: Dim) -> tuple[int, ...]:
    """The reciprocal divides any number below 2**63 exactly. Its top bit is set, so it wraps."""
    shift = (dim.length - 1).bit_length()
    return dim.length, *dim.steps, 2 ** (63 + shift) // dim.length + 1 - 2**64, shift


def holds_packs(dims: Sequence[Dim], space: int, itemsize: int, lanes: int) -> bool:
    """Whether the first dimension is contiguous in `space`, and its rows are whole packs apart."""
    first, *others = (dim.steps[space] for dim in dims)
    return first == itemsize and not math.gcd(*others) % (itemsize * lanes)
