"""Measure how soon a killed rank is named, what starting a job costs, and the harness's speed."""

import os
import signal
import subprocess
import sys
import threading
import time
from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import distops
from distops.bench import hardware
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size

TESTS = 200
KILL_DELAY = 0.1  # long enough for the survivor to be asleep in its call

JOB = """
import distops

assert distops.init().allreduce(1) == 2
"""
SUITE = f"""
import numpy as np
import pytest

@pytest.mark.ranks(2)
@pytest.mark.parametrize("n", range(1, {TESTS} + 1))
def test_allreduce(comm, n):
    total = comm.allreduce(np.arange(n) * (comm.rank + 1))
    assert (total == np.arange(n) * 3).all()
"""


def kill_peer(comm: distops.Communicator, nbytes: int, record: Path) -> None:
    """Have rank 0 kill rank 1, which holds `nbytes`, and record when, and when it was told."""
    ballast = np.ones(nbytes * comm.rank, np.uint8)
    victim = comm.broadcast(os.getpid(), root=1)
    if comm.rank == 1:
        signal.pause()
    del ballast
    killed: list[float] = []

    def kill() -> None:
        killed.append(time.monotonic())
        os.kill(victim, signal.SIGKILL)

    threading.Timer(KILL_DELAY, kill).start()
    try:
        comm.barrier()
    except distops.PeerLostError as error:
        if error.ranks == [1]:
            record.write_text(f"{killed[0]} {time.monotonic()}")


def time_to_name(nbytes: int, folder: Path) -> tuple[float, float]:
    """Return the seconds from the kill to the peer's error, and to the end of the job."""
    record = folder / "times"
    record.unlink(missing_ok=True)
    try:
        distops.spawn(kill_peer, 2, args=(nbytes, record), timeout=120)
    except distops.RankError as error:
        ended = time.monotonic()
        if error.rank != 1 or not record.exists():
            raise
        killed, named = map(float, record.read_text().split())
        return named - killed, ended - killed
    raise RuntimeError("the job succeeded, though a rank was killed")


def time_python(folder: Path, *arguments: str, expect: str = "") -> float:
    start = time.monotonic()
    # No timeout, since `run` would then poll for the exit and round the time up.
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    seconds = time.monotonic() - start
    if done.returncode or expect not in done.stdout:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return seconds


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def measure_deaths(folder: Path, runs: int, nbytes: int) -> None:
    for held in (0, nbytes):
        named, ended = zip(*(time_to_name(held, folder) for _ in range(runs)), strict=True)
        print(f"A killed rank{f' that holds {format_size(held)}' if held else ''}")
        print(f"  is named by its peer's error after  {spread([*named])}")
        print(f"  and its job has ended after         {spread([*ended])}")


def measure_start(folder: Path, runs: int) -> None:
    (folder / "job.py").write_text(JOB)
    commands = ("-c", "import numpy"), ("-m", "distops", "run", "-n", "2", "job.py")
    _warm_up, *turns = ([time_python(folder, *each) for each in commands] for _ in range(runs + 1))
    print(f'python -c "import numpy"              {spread([bare for bare, _ in turns])}')
    print(f"A 2-rank job of one allreduce         {spread([job for _, job in turns])}")
    print(f"  which is longer by                  {spread([job - bare for bare, job in turns])}")


def measure_suite(folder: Path, runs: int) -> None:
    (folder / "test_short.py").write_text(SUITE)
    times = [time_python(folder, "-m", "pytest", expect=f" {TESTS} passed") for _ in range(runs)]
    print(f"{TESTS} short 2-rank tests under pytest   {spread(times)}")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--runs", type=at_least(1), default=7, metavar="N", help="default: 7")
    parser.add_argument(
        "--size", type=parse_size, default="3G", help="what the large rank holds; default: 3G"
    )
    args = parser.parse_args()
    if args.size > hardware.memory_bytes():
        parser.error(
            f"--size is {format_size(args.size)}, but this host has "
            f"{format_size(hardware.memory_bytes())}. Lower it."
        )
    print(hardware.describe(2, len(hardware.usable_cores())))
    print(f"Medians of {args.runs} runs, with the least and the greatest.")
    with TemporaryDirectory() as name:
        measure_deaths(Path(name), args.runs, args.size)
        measure_start(Path(name), args.runs)
        measure_suite(Path(name), args.runs)


if __name__ == "__main__":
    main()
