"""The verdicts of `benchmarks.hosts`, and a short run of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.hosts import targets


def test_a_target_holds_only_for_its_sizes_and_names_those_that_miss():
    peers = {"mpi4py": 20.0, "tuned": 10.0, "Gloo": 36.0}
    ours = {8: (12.5, 14), 64: (11, 99), 128: (9, 10), 4096: (11, 9), 1 << 20: (30, 9)}
    figures = {size: {"fabric": a, "MPI": b, **peers} for size, (a, b) in ours.items()}
    assert list(targets.verdicts(targets.TIME, figures)) == [
        "fabric / mpi4py at most 1.3, 8 B: met (at worst 0.625)",
        "MPI / mpi4py at most 1.3, 8 B: met (at worst 0.700)",
        "fabric / tuned at most 1.3, 8 B: met (at worst 1.250)",
        "MPI / tuned at most 1.3, 8 B: MISSED at 8 B (at worst 1.400)",
        "fabric / mpi4py at most 1, 128 B to 1 MiB: MISSED at 1 MiB (at worst 1.500)",
        "MPI / mpi4py at most 1, 128 B to 1 MiB: met (at worst 0.500)",
        "fabric / tuned at most 1, 128 B to 1 MiB: MISSED at 4 KiB, 1 MiB (at worst 3.000)",
        "MPI / tuned at most 1, 128 B to 1 MiB: met (at worst 1.000)",
        "fabric / Gloo at most 0.333, 8 B to 4 KiB: MISSED at 8 B (at worst 0.347)",
        "fabric / Gloo at most 1, 1 MiB: met (at worst 0.833)",
    ]
    assert list(targets.verdicts(targets.TRAFFIC, {})) == []


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.mpi
def test_a_short_run_judges_every_target(make_hosts):
    make_hosts(2)  # or skip
    command = [sys.executable, "-m", "benchmarks.hosts", "--sizes", "8", "64K"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = re.findall(": (met|MISSED)", done.stdout)
    assert len(verdicts) == len(targets.TIME + targets.TRAFFIC)
