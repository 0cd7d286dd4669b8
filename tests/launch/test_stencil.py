import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

JOB = Path(__file__).parents[2] / "launch" / "stencil.py"


def run(ranks, grid, steps, *options):
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), *options, JOB]
    command += ["--grid", str(grid), "--steps", str(steps)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def serial(n, steps):
    u = np.array([[(y + 1) * (x + 2) ** 2 % 101 for x in range(n)] for y in range(n)], float)
    for _ in range(steps):
        tall = np.pad(u, [(1, 1), (0, 0)])
        u = u + 0.2 * (tall[:-2] + tall[2:] + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


@pytest.mark.parametrize(
    ("down", "across", "grid", "options"),
    [(3, 1, 4, []), (2, 2, 13, []), pytest.param(2, 2, 13, ["--mpi"], marks=pytest.mark.mpi)],
)
def test_distops_and_mpi_print_the_serial_result(down, across, grid, options):
    done, plate = run(down * across, grid, 9, *options), serial(grid, 9)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        f"Grid: {grid} by {grid}; ranks: {down} by {across}; steps: 9",
        f"Heat left: {plate.sum():.6f}; in the hottest cell: {plate.max():.6f}",
        f"Plate: sha256 {hashlib.sha256(plate.tobytes()).hexdigest()}",
    ]


def test_a_grid_out_of_range_is_refused():
    done = run(2, 1, 9)
    assert done.returncode == 2
    assert "--grid is 1, but it must be from 2 (a cell for each rank) to 8192" in done.stderr
