"""An allreduce of 16-bit floats, which rounds once, beside the other ways to sum them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.gpu.race import Sum, on_ranks
from benchmarks.kernels.cases import DTYPES
from benchmarks.kernels.table import print_row
from distops.bench.sizes import format_size

_WAYS = ("distops", "widened", "NCCL")


def compare(ranks: int, sizes: Sequence[int], batch: int) -> None:
    cases = [(np.dtype(DTYPES[name]), size) for name in ("float16", "bfloat16") for size in sizes]
    rows = on_ranks("16-bit allreduce until finished", ranks, partial(_measure, batch), cases)
    print_row("", *_WAYS, "speed-up")
    for (dtype, size), seconds in zip(cases, rows, strict=True):
        cells = (f"{seconds[way] * 1e6:.1f}" for way in _WAYS)
        speedup = seconds["widened"] / seconds["distops"]
        print_row(f"{dtype} {format_size(size)}", *cells, f"{speedup:.2f}")
    print(
        "All results were right. The speed-up is over widening to float32, which rounds once too."
    )
    print("NCCL's own 16-bit sum may round at every rank.")


def _measure(batch: int, task: Sum) -> dict[str, float]:
    copy, wide = task.gpu.xp.copyto, task.gpu.xp.empty(task.x.shape, np.float32)

    def widened() -> None:
        copy(wide, task.x, "unsafe")
        task.comm.allreduce(wide, "sum", out=wide)
        copy(task.out, wide, "unsafe")

    calls = dict(zip(_WAYS, (task.by_distops(), widened, task.by_nccl()), strict=True))
    task.check(calls)
    return task.race({way: task.gpu.finishing(call) for way, call in calls.items()}, batch)
