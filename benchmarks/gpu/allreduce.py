"""What distops adds to an allreduce of bare cupy.cuda.nccl, in the same ranks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.gpu.race import Sum, on_ranks
from benchmarks.kernels.table import print_row
from distops.bench.sizes import format_size

TARGET_MICROSECONDS = 10
_LIBRARIES = ("distops", "NCCL")
_MOMENTS = ("enqueued", "finished")

Seconds = dict[tuple[str, str], float]  # by moment and library


def compare(ranks: int, sizes: Sequence[int], batch: int) -> None:
    cases = [(np.dtype(np.float32), size) for size in sizes]
    rows = on_ranks("float32 allreduce", ranks, partial(_measure, batch), cases)
    print_row("", *(f"{moment:^33}" for moment in _MOMENTS))
    print_row("", *(*_LIBRARIES, "added") * len(_MOMENTS))
    for size, seconds in zip(sizes, rows, strict=True):
        cells = [
            f"{figure * 1e6:.1f}"
            for moment in _MOMENTS
            for figure in (*(seconds[moment, name] for name in _LIBRARIES), _added(seconds, moment))
        ]
        print_row(format_size(size), *cells)
    print(f"All results were right. The target is under {TARGET_MICROSECONDS} microseconds added.")
    for moment in _MOMENTS:
        met = sum(_added(seconds, moment) * 1e6 < TARGET_MICROSECONDS for seconds in rows)
        print(f"{met} of {len(rows)} sizes meet it until the call is {moment}.")


def _added(seconds: Seconds, moment: str) -> float:
    return seconds[moment, "distops"] - seconds[moment, "NCCL"]


def _measure(batch: int, task: Sum) -> Seconds:
    calls = {"distops": task.by_distops(), "NCCL": task.by_nccl()}
    task.check(calls)
    timed = {("enqueued", name): call for name, call in calls.items()}
    timed |= {("finished", name): task.gpu.finishing(call) for name, call in calls.items()}
    return task.race(timed, batch)
