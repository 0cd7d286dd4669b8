"""Time torch.distributed.all_reduce and training steps on 2 ranks, over distops and over Gloo.

Start it with: make bench-torch
"""

import os
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import distops
from benchmarks.harness.peers import KEEP_FREED_MEMORY
from benchmarks.harness.table import add_sizes
from distops.bench import hardware

SIZES = ("8", "1K", "4M", "64M")
RANKS = 2


def be_rank(comm: distops.Communicator, folder: Path, sizes: list[int], cores: set[int]) -> None:
    # Only the ranks need PyTorch, which is slow to import.
    from benchmarks.torch_backend import race

    race.run(comm, folder, sizes, cores)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.torch_backend", description=__doc__)
    add_sizes(parser, SIZES)
    sizes = parser.parse_args().sizes
    if len(cores := hardware.usable_cores()) < RANKS:
        parser.error("this process may use 1 core, but 2 ranks need one each.")
    os.environ.update(KEEP_FREED_MEMORY, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    print(f"float32 all_reduce, and training steps; PyTorch {version('torch')}")
    print(hardware.describe(RANKS, len(cores)))
    print("Microseconds for distops, Gloo and three tunings of Gloo; then speed-ups; then")
    print("microseconds for a backend that does nothing.\n", flush=True)
    with TemporaryDirectory() as folder, open(os.memfd_create("starting line")) as line:
        Path(folder, "line").symlink_to(f"/proc/{os.getpid()}/fd/{line.fileno()}")
        distops.spawn(be_rank, RANKS, args=(Path(folder), sizes, cores))
    print("\nAll sums were right, and all backends trained the same weights.")


if __name__ == "__main__":
    main()
