"""Time collectives on `comm.empty` arrays, beside plain arrays and one local `numpy.add`."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import distops
from distops.arrays import Array
from distops.bench import hardware, oracle
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size
from distops.bench.timing import Action, time_batch, typical_seconds

DTYPE = np.dtype(np.float32)
BATCHES = 7
BATCH_BYTES = 64 << 20
OTHERS = ("reduce", "reduce_scatter", "allgather", "broadcast", "alltoall")

Case = tuple[Array, Callable[[], Any]]  # the input to rewrite, and the call
Times = dict[str, float]


def allreduces(comm: distops.Communicator, count: int) -> dict[str, Case]:
    x, out = comm.empty(count, DTYPE), comm.empty(count, DTYPE)
    a, b, c = (np.ones(count, DTYPE) for _ in range(3))
    return {
        "numpy.add": (a, lambda: np.add(a, b, out=c)),
        "in place": (x, lambda: comm.allreduce(x, out=x)),
        "out=empty": (x, lambda: comm.allreduce(x, out=out)),
        "out=plain": (x, lambda: comm.allreduce(x, out=c)),
        "no out": (x, lambda: comm.allreduce(x)),
        "plain in place": (a, lambda: comm.allreduce(a, out=a)),
        "plain, out=": (a, lambda: comm.allreduce(a, out=c)),
    }


def other(name: str, comm: distops.Communicator, count: int) -> dict[str, Case]:
    method = getattr(comm, name)

    def case(x: Array) -> Case:
        return x, partial(method, x, out=x if name == "broadcast" else method(x))

    return {"plain": case(np.ones(count, DTYPE)), "empty": case(comm.empty(count, DTYPE))}


def measure(comm: distops.Communicator, name: str, nbytes: int) -> Times:
    """The cases take turns, so that a drifting machine treats them alike."""
    count = nbytes // DTYPE.itemsize
    cases = allreduces(comm, count) if name == "allreduce" else other(name, comm, count)
    values = oracle.make_input(comm.rank, count, DTYPE)
    expected = getattr(comm, name)(values)
    rewrites: dict[str, Action] = {}
    for label, (x, call) in cases.items():
        rewrites[label] = partial(np.copyto, x, values)
        rewrites[label]()
        if not np.array_equal(call(), expected) and label != "numpy.add":
            raise RuntimeError(f"{name}, {label}, gave a wrong result")

    calls = min(max(BATCH_BYTES // nbytes, 2), 200)
    batches: dict[str, list[list[float]]] = {label: [] for label in cases}
    for _ in range(BATCHES):
        for label, (_, call) in cases.items():
            seconds = time_batch(call, rewrites[label], comm.barrier, calls)
            batches[label].append(comm.allgather_object(seconds))
    return {label: typical_seconds(each) for label, each in batches.items()}


def sweep(comm: distops.Communicator, name: str, sizes: list[int]) -> list[Times]:
    return [measure(comm, name, nbytes) for nbytes in sizes]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.collectives.empty", description=__doc__)
    add = parser.add_argument
    add("collective", nargs="?", choices=("allreduce", *OTHERS), default="allreduce")
    add("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    sizes = [1 << 20, 4 << 20, 16 << 20, 64 << 20]
    add("--sizes", type=parse_size, nargs="+", default=sizes, help="default: 1M 4M 16M 64M")
    args = parser.parse_args()

    print(hardware.describe(args.ranks, len(hardware.usable_cores())))
    rows = distops.spawn(sweep, args.ranks, args=(args.collective, args.sizes))[0]
    print(f"{args.collective} of {DTYPE}: microseconds, and the ratio to the first column")
    print(f"{'input':>8}", *(f"{label:>15}" for label in rows[0]))
    for nbytes, times in zip(args.sizes, rows, strict=True):
        first = next(iter(times.values()))
        cells = (f"{seconds * 1e6:9.1f} {seconds / first:5.2f}" for seconds in times.values())
        print(f"{format_size(nbytes):>8}", *cells)


if __name__ == "__main__":
    main()
