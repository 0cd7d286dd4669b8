"""Measure the memory that a large allreduce adds, and the CPU time of a rank that waits."""

import time
from argparse import ArgumentParser

import numpy as np

import distops
from benchmarks.footprint.memory import DTYPE, added_memory
from distops.bench import hardware
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size

WAIT_SECONDS = 1


def waiting_share(comm: distops.Communicator) -> float:
    """Return the share of a core that all this rank's threads use while rank 0 is late."""
    x = np.zeros(1, DTYPE)
    comm.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    if comm.rank == 0:
        time.sleep(WAIT_SECONDS)
    comm.allreduce(x, out=x)
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    parser.add_argument("--size", type=parse_size, default="1G", help="default: 1G")
    args = parser.parse_args()
    if args.size * args.ranks > hardware.memory_bytes():
        parser.error(
            f"--size is {format_size(args.size)} on each of {args.ranks} ranks, but this host has "
            f"{format_size(hardware.memory_bytes())}. Lower it."
        )

    print(hardware.describe(args.ranks, len(hardware.usable_cores())))
    added = max(distops.spawn(added_memory, args.ranks, args=(args.size,)))
    print(
        f"An in-place {DTYPE} allreduce of {format_size(args.size)} adds at most "
        f"{added / 2**20:.1f} MiB a rank, shared memory included."
    )
    share = max(distops.spawn(waiting_share, args.ranks)[1:])
    print(f"A rank that waits {WAIT_SECONDS} s for a peer uses at most {share:.2%} of a core.")


if __name__ == "__main__":
    main()
