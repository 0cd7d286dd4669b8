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
        function = compiler.function(self.kernel, out.device.id)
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
    kernel: Kernel, header: Sequence[int], dims: Sequence[Dim], width: int, per_block: int
) -> Launch:
    """Plan an item for every `width` elements of the first dimension."""
    dims = dims or [Dim(1, (0, 0, 0))]
    per_row = -(-dims[0].length // width)
    words = np.zeros(len(header) + 2 + 4 * _MAX_DIMS, np.int64)
    used = [*header, per_row, len(dims), *(n for dim in dims for n in (dim.length, *dim.steps))]
    words[: len(used)] = used
    items = per_row * math.prod(dim.length for dim in dims[1:])
    return Launch(kernel, -(-items // per_block), words.view([("words", np.int64, words.shape)]))
