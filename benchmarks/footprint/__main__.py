"""Measure the memory of large calls, the CPU use of a wait, and progress in the background."""

import subprocess
import sys
from argparse import ArgumentParser
from itertools import product

import distops
from benchmarks.footprint import progress
from benchmarks.footprint.memory import DTYPE, added_by_object, added_memory
from benchmarks.footprint.progress import WAIT_SECONDS
from distops.bench import hardware
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size

PARTS = ("memory", "waiting", "background", "busy")
STRIDE = 2
OBJECT_SHARE = 4  # the object is this many times smaller than --size, to leave room for copies
LARGE = format_size(progress.LARGE_BYTES)


def show_memory(ranks: int, nbytes: int) -> None:
    for layout, stride in {"contiguous": 1, "strided": STRIDE}.items():
        added = max(distops.spawn(added_memory, ranks, args=(nbytes, stride)))
        print(
            f"An in-place, {layout} {DTYPE} allreduce of {format_size(nbytes)} adds at most "
            f"{added / 2**20:.1f} MiB a rank, shared memory included."
        )
    held = max(DTYPE.itemsize, nbytes // OBJECT_SHARE)
    root, *others = distops.spawn(added_by_object, ranks, args=(held,))
    print(
        f"broadcast_object of an object that holds {format_size(held)} adds {root / held:.2f} "
        f"times that on the root, and {max(others) / held:.2f} elsewhere, the result included."
    )


def show_waiting(ranks: int) -> None:
    for transport, flags in {"shm": [], "mpi": ["--mpi"]}.items():
        sys.stdout.flush()
        launcher = [sys.executable, "-m", "distops", "run", "-n", str(ranks), *flags]
        subprocess.run([*launcher, "-m", f"{__package__}.waiting", transport], check=True)


def show_background(ranks: int) -> None:
    for name, pastime in product(progress.CALLS, progress.PASTIMES):
        done, left = zip(
            *distops.spawn(progress.left_after, ranks, args=(name, pastime)), strict=True
        )
        print(
            f"A submitted {name} of {LARGE} {'finishes' if all(done) else 'DOES NOT finish'} while "
            f"its caller {pastime} for {WAIT_SECONDS} s. Reading it takes {max(left) * 1e3:.2f} ms."
        )


def show_busy(ranks: int) -> None:
    for name in progress.CALLS:
        alone, busy = distops.spawn(progress.beside_a_busy_thread, ranks, args=(name,))[0]
        print(
            f"A blocking {name} of {LARGE} takes {alone * 1e3:.1f} ms, and {busy * 1e3:.1f} ms "
            f"beside a busy Python thread: {busy / alone:.1f} times as long."
        )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    parser.add_argument("--size", type=parse_size, default="1G", help="for memory; default: 1G")
    args = parser.parse_args()
    if "memory" in args.parts and STRIDE * args.size * args.ranks > hardware.memory_bytes():
        parser.error(
            f"--size {format_size(args.size)} takes {format_size(STRIDE * args.size)}, strided, on "
            f"each of {args.ranks} ranks, but this host has "
            f"{format_size(hardware.memory_bytes())}. Lower it."
        )

    print(hardware.describe(args.ranks, len(hardware.usable_cores())))
    if "memory" in args.parts:
        show_memory(args.ranks, args.size)
    if "waiting" in args.parts:
        show_waiting(args.ranks)
    if "background" in args.parts:
        show_background(args.ranks)
    if "busy" in args.parts:
        show_busy(args.ranks)


if __name__ == "__main__":
    main()
