import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
JOB = LAUNCH / "poisson.py"

WITHOUT_HALOS = """
import sys
import distops, poisson

distops.init().sendrecv = lambda x, dst, src, out: out
sys.exit(poisson.main())
"""


def solve(ranks, grid, *flags, job=JOB):
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), job, "--grid", str(grid)]
    env = os.environ | {"PYTHONPATH": str(LAUNCH)}
    return subprocess.run([*command, *flags], env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("ranks", "grid"), [(1, 20), (3, 50), (4, 4)])
def test_it_agrees_with_scipy(ranks, grid):
    done = solve(ranks, grid)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Grid: {grid} by {grid}; ranks: {ranks} " in done.stdout
    assert float(re.search(r"relative: (\S+)", done.stdout)[1]) < 1e-8
    # Steepest descent would get there too, but in a number of steps that grows as the square.
    assert int(re.search(r"iterations: (\d+)", done.stdout)[1]) < 5 * grid


def test_exact_gives_the_same_bits_on_any_number_of_ranks():
    def outcome(ranks, *flags):
        done = solve(ranks, 40, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        return re.search(r"iterations: (\d+)\nSolution: sha256 (\w{64})", done.stdout).groups()

    assert len({outcome(ranks, "--exact") for ranks in (1, 2, 3, 4)}) == 1
    assert outcome(2) != outcome(3)


def test_the_check_fails_a_solve_without_halo_exchange(tmp_path):
    (tmp_path / "without_halos.py").write_text(WITHOUT_HALOS)
    done = solve(2, 20, job=tmp_path / "without_halos.py")
    assert done.returncode == 1
    assert "The solutions DIFFER." in done.stdout


@pytest.mark.parametrize("grid", [1, 100_000])
def test_a_grid_out_of_range_is_refused(grid):
    done = solve(2, grid)
    assert done.returncode == 2
    assert f"--grid is {grid}, but it must be from 2 (a row for each rank) to 1024" in done.stderr
