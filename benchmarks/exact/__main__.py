"""Time exact sums beside plain ones, on one thread and on two ranks, and measure their scratch."""

import math
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from timeit import Timer
from typing import Any

import numpy as np

import distops
import distops.kernels  # sets the number of threads, which must not undo main's choice
from benchmarks.footprint.memory import rise
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels.race import race
from distops import _core
from distops.arrays import Array
from distops.bench import hardware
from distops.bench.options import at_least
from distops.bench.timing import time_batch, typical_seconds

DTYPES = ("float32", "float64")
RANKS, ROWS = 2, 16
TARGET = 3.0
BATCHES, CALLS = 9, 10
CHECKED = 1000  # results at each end

Times = Iterator[tuple[str, float, float]]  # a case, with its exact and its plain seconds


def normal(shape: tuple[int, ...], dtype: str) -> Array:
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def cancelling(shape: tuple[int, ...], dtype: str) -> Array:
    """No estimate settles these sums: exponents of a wide range cancel, but for two small rows."""
    x = normal(shape, dtype)
    large = x[: len(x) // 2 - 1]
    large *= np.exp2(np.random.default_rng(1).integers(120, size=large.shape))
    x[len(large) : 2 * len(large)] = -large
    return x


def check(result: Any, x: Array, case: str) -> None:
    """Of sums along the first axis."""
    columns, results = x.reshape(len(x), -1).T, np.ravel(result)
    ends = sorted({*range(len(results))[:CHECKED], *range(len(results))[-CHECKED:]})
    expected = np.array([math.fsum(columns[at].tolist()) for at in ends], x.dtype)
    if not np.array_equal(results[ends], expected):
        raise BenchmarkError(f"distops got a wrong result for {case}.")


def on_one_thread(elements: int, dtype: str) -> Times:
    width = elements // ROWS
    cases = {
        "whole": normal((elements,), dtype),
        f"over {ROWS} rows": normal((ROWS, width), dtype),
        f"along {ROWS} rows": normal((ROWS, width), dtype).T,
        "whole, hard": cancelling((elements,), dtype),
        f"over {ROWS} rows, hard": cancelling((ROWS, width), dtype),
    }
    for case, x in cases.items():
        exact = partial(distops.reduce, x, "sum", 0, exact=True)
        check(exact(), x, case)
        seconds = race({"exact": [Timer(exact)], "plain": [Timer(partial(np.sum, x, 0))]})
        yield case, seconds["exact"], seconds["plain"]


def on_ranks(comm: distops.Communicator, elements: int, dtype: str) -> Times:
    width = elements // ROWS
    cases = {
        f"gradients of {ROWS} micro-batches": normal((ROWS, width), dtype),
        "gradients of 4 micro-batches": normal((4, width), dtype),
        "a sum of 1,000": normal((1000,), dtype),
    }
    for case, whole in cases.items():
        values = np.array_split(whole, comm.size)[comm.rank]
        x, out = values.copy(), np.empty(whole.shape[1:], dtype)
        exact = partial(comm.reduce_exact, x, 0, out=out)
        check(exact(), whole, case)
        rewrite = partial(np.copyto, x, values)
        yield case, *in_turns(comm, rewrite, exact, partial(sum_and_allreduce, comm, x, out))


def sum_and_allreduce(comm: distops.Communicator, x: Array, out: Array) -> None:
    comm.allreduce(np.add.reduce(x, 0, out=out), out=out)


def in_turns(
    comm: distops.Communicator, rewrite: Callable[[], Any], *calls: Callable[[], Any]
) -> tuple[float, float]:
    batches = [
        [comm.allgather_object(time_batch(call, rewrite, comm.barrier, CALLS)) for call in calls]
        for _ in range(BATCHES)
    ]
    exact, plain = map(typical_seconds, zip(*batches, strict=True))
    return exact, plain


def time_ranks(comm: distops.Communicator, elements: int, dtype: str) -> list[Any]:
    return list(on_ranks(comm, elements, dtype))


def scratch(comm: distops.Communicator, results: int, is_hard: bool) -> int:
    """Return what a rank's first large call adds to its resident memory, shared memory included."""
    whole = (cancelling if is_hard else normal)((8, CHECKED), "float64")
    x = np.tile(np.array_split(whole, comm.size)[comm.rank], results // CHECKED)
    out = np.ones(x.shape[1])
    comm.reduce_exact(whole[:, :1], 0)  # its imports are not scratch
    added, _ = rise(lambda: comm.reduce_exact(x, 0, out=out))
    check(out[-CHECKED:], whole, "the scratch")
    return added


def report(title: str, runs: list[list[tuple[str, float, float]]]) -> None:
    print(f"\n{title:<44}{'exact':>10}{'plain':>10}{'ratio':>8}")
    for rows in zip(*runs, strict=True):
        cases, exact, plain = zip(*rows, strict=True)
        ratio = median(ours / theirs for _, ours, theirs in rows)
        print(f"{cases[0]:<44}{median(exact) * 1e6:10.1f}{median(plain) * 1e6:10.1f}{ratio:8.2f}")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.exact", description=__doc__)
    add = parser.add_argument
    add(
        "--elements",
        type=at_least(ROWS * CHECKED),
        default=4 << 20,
        metavar="N",
        help="default: 4M",
    )
    add("--runs", type=at_least(1), default=3, metavar="N", help="default: 3")
    add("--instruction-set", choices=_core.instruction_sets(), help="of the runs on one thread")
    args = parser.parse_args()

    print(hardware.describe(RANKS, len(hardware.usable_cores())))
    print(f"Microseconds, as medians of {args.runs} runs. The target on normal data is {TARGET}.")
    _core.set_threads(1)
    _core.use_instruction_set(args.instruction_set or _core.instruction_set())
    for dtype in DTYPES:
        runs = [list(on_one_thread(args.elements, dtype)) for _ in range(args.runs)]
        report(f"{dtype}, beside numpy.sum", runs)
        runs = [
            distops.spawn(time_ranks, RANKS, args=(args.elements, dtype))[0]
            for _ in range(args.runs)
        ]
        report(f"{dtype}, beside a local sum and allreduce", runs)
    print("\nScratch of a rank, in MiB, with 4 rows of float64 on each")
    for results in (args.elements // 16, args.elements * 4):
        for is_hard in (False, True):
            added = max(distops.spawn(scratch, RANKS, args=(results, is_hard)))
            print(f"{results:>12,} results{', hard' * is_hard:<8}{added / 2**20:6.1f}")


if __name__ == "__main__":
    main()
