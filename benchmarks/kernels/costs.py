"""What a kernel costs beside its loop: the time of a small call, and scratch memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from timeit import Timer
from typing import Any

import numpy as np

import distops
from benchmarks.footprint.memory import memory_status
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels.cases import Array
from benchmarks.kernels.race import race

# Statements, since a function around each would cost a good part of the call.
SMALL_CALLS = {
    "reduce(a)": "add.reduce(a, None)",
    "reduce(a, 'max', 1)": "maximum.reduce(a, 1)",
    "elementwise(a, b, 'sum')": "add(a, b)",
    "reduce_extreme(a, 1, 'argmax')": "a.argmax(1)",
    "matrix_multiply(a, b)": "a @ b",
}


def small_calls() -> Iterator[tuple[str, float, float]]:
    """Yield each call on 4 by 4 float32 values, with its seconds and those of NumPy's."""
    a, b = np.random.default_rng(0).permutation(32).astype(np.float32).reshape(2, 4, 4)
    names = {"a": a, "b": b, "add": np.add, "maximum": np.maximum}
    for ours, theirs in SMALL_CALLS.items():
        kernel = ours.partition("(")[0]
        names[kernel] = getattr(distops, kernel)
        if not np.array_equal(eval(ours, names), eval(theirs, names)):
            raise BenchmarkError(f"{ours} differs from NumPy's {theirs}.")
        seconds = race({call: [Timer(call, globals=names)] for call in (ours, theirs)})
        yield ours, seconds[ours], seconds[theirs]


# A call, and NumPy's way to its result.
Pair = tuple[Callable[[], Any], Callable[[], Any]]
_LONG = 4 * 2**20  # so that a copy of any operand or result shows


def _strided(dtype: str, *shape: int) -> Array:
    """Return every other element of resident memory. No temporary is left for malloc to reuse."""
    whole = np.empty((*shape, 2), dtype)
    generator = np.random.default_rng(0)
    for piece in np.split(whole.reshape(-1), range(2**15, whole.size, 2**15)):
        piece[:] = generator.integers(-9, 10, piece.size, np.int8)
    return whole[..., 0]


def _sum(x: Array, axis: int | tuple[int, ...], scale: float | None = None) -> Pair:
    out = _strided(x.dtype.name, *np.delete(x.shape, axis))
    return partial(distops.reduce, x, "sum", axis, scale=scale, out=out), partial(x.sum, axis)


def _add(a: Array, b: Array) -> Pair:
    out = _strided(a.dtype.name, *np.broadcast_shapes(a.shape, b.shape))
    return partial(distops.elementwise, a, b, "sum", out=out), partial(np.add, a, b)


def _argmax(x: Array, dim: int) -> Pair:
    return partial(distops.reduce_extreme, x, dim, "argmax"), partial(x.argmax, dim)


LARGE_CALLS: dict[str, Callable[[], Pair]] = {
    "reduce, strided float16 columns": lambda: _sum(_strided("f2", 3, _LONG), 0),
    "reduce, transposed, two axes": lambda: _sum(_strided("f4", 64, 512, 256).T, (0, 2)),
    "reduce, broadcast": lambda: _sum(np.broadcast_to(_strided("f4", _LONG), (4, _LONG)), 0),
    "reduce, byte-swapped": lambda: _sum(_strided(">f4", 2048, 2048), 1),
    "reduce, int8 with a scale": lambda: _sum(_strided("i1", 3, _LONG), 0, scale=0.5),
    "elementwise, transposed float16": lambda: _add(
        _strided("f2", 2048, 4096), _strided("f2", 4096, 2048).T
    ),
    "elementwise, column and row": lambda: _add(_strided("f4", 2048, 1), _strided("f4", 2048)),
    "elementwise, byte-swapped": lambda: _add(_strided(">f4", _LONG), _strided(">f4", _LONG)),
    "reduce_extreme, strided columns": lambda: _argmax(_strided("f4", 3, _LONG), 0),
    "reduce_extreme, broadcast": lambda: _argmax(
        np.broadcast_to(_strided("f2", 4096), (2048, 4096)), 1
    ),
}


def scratch() -> Iterator[tuple[str, int]]:
    """Yield each large call with its scratch bytes. A fresh process has no buffers to reuse."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__])  # or the imports would take most of the time
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        yield from zip(LARGE_CALLS, pool.map(_scratch_bytes, LARGE_CALLS), strict=True)


def _scratch_bytes(name: str) -> int:
    call, expected = LARGE_CALLS[name]()
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    # Code that the call pages in is not scratch.
    before = memory_status("VmRSS") - memory_status("RssFile")
    result = call()
    added = memory_status("VmHWM") - memory_status("RssFile") - before
    if not np.array_equal(result, expected()):
        raise BenchmarkError(f"distops got a wrong result for {name}.")
    if name.startswith("reduce_extreme"):  # it takes no `out`
        added -= result.nbytes
    return max(added, 0)
