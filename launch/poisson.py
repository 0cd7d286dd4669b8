"""Solve Poisson's equation on the unit square by conjugate gradients, and check it with SciPy.

Each rank holds a band of the grid's rows. An iteration exchanges one row with each neighbour and
sums two numbers over all ranks.

Start it with: distops run -n 2 launch/poisson.py
Add --exact for the same bits on any number of ranks.
"""

import argparse
import hashlib
import sys

import numpy as np
from numpy.typing import NDArray

import distops

Grid = NDArray[np.float64]

TOLERANCE = 1e-10  # of the residual's norm, relative to that of the right-hand side
AGREEMENT = 1e-8  # with SciPy, relative to the solution's largest value
LARGEST_GRID = 1024  # the check factorises the whole matrix on one rank


def right_hand_side(rows: NDArray[np.int_], n: int) -> Grid:
    """Return these rows of h²f, where f is a source and a sink that have no symmetry."""
    h = 1 / (n + 1)
    y, x = (rows[:, None] + 1) * h, (np.arange(n) + 1) * h
    source = np.exp(-50 * ((x - 0.3) ** 2 + (y - 0.2) ** 2))
    sink = np.exp(-20 * ((x - 0.6) ** 2 + (y - 0.7) ** 2))
    band: Grid = h * h * (2 * source - sink)
    return band


def apply_stencil(comm: distops.Communicator, band: Grid) -> Grid:
    """Return this rank's rows of -h²∇²u, given its rows of u, which is zero on the boundary."""
    above = comm.rank - 1 if comm.rank > 0 else None
    below = comm.rank + 1 if comm.rank < comm.size - 1 else None
    u = np.pad(band, 1)
    # With a peer of None nothing moves, which leaves the boundary's zeros in the halo.
    comm.sendrecv(u[1], above, below, out=u[-1])
    comm.sendrecv(u[-2], below, above, out=u[0])
    return 4 * band - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]


def dot(comm: distops.Communicator, a: Grid, b: Grid, exact: bool) -> float:
    """Every rank gets the same bits, so all of them leave the loop in the same iteration."""
    return float(comm.reduce_exact(a * b) if exact else comm.allreduce(np.vdot(a, b)))


def conjugate_gradients(comm: distops.Communicator, rhs: Grid, exact: bool) -> tuple[Grid, int]:
    """Return this rank's rows of the solution, and the number of iterations."""
    solution, residual, direction = np.zeros_like(rhs), rhs.copy(), rhs.copy()
    square = dot(comm, residual, residual, exact)
    goal, iterations = TOLERANCE**2 * square, 0
    while square > goal:
        image = apply_stencil(comm, direction)
        step = square / dot(comm, direction, image, exact)
        solution += step * direction
        residual -= step * image
        previous, square = square, dot(comm, residual, residual, exact)
        direction = residual + square / previous * direction
        iterations += 1
    return solution, iterations


def solve_with_scipy(n: int) -> Grid:
    from scipy import sparse  # type: ignore[import-untyped]  # slow, and only rank 0 needs it

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    rhs = right_hand_side(np.arange(n), n)
    solution: Grid = sparse.linalg.spsolve(sparse.kronsum(line, line, "csc"), rhs.ravel())
    return solution.reshape(n, n)


def check(solution: Grid) -> bool:
    expected = solve_with_scipy(len(solution))
    difference = float(np.abs(solution - expected).max() / np.abs(expected).max())
    agrees = difference <= AGREEMENT
    print(f"Largest difference from SciPy's direct solve, relative: {difference:.1e}")
    print("The solutions agree." if agrees else "The solutions DIFFER.")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=128, help="unknowns along each side (128)")
    parser.add_argument("--exact", action="store_true", help="sum the dot products exactly")
    args = parser.parse_args()
    n = args.grid
    with distops.init() as comm:
        if not comm.size <= n <= LARGEST_GRID:
            parser.error(
                f"--grid is {n}, but it must be from {comm.size} (a row for each rank) "
                f"to {LARGEST_GRID}."
            )
        rows = np.array_split(np.arange(n), comm.size)[comm.rank]
        band, iterations = conjugate_gradients(comm, right_hand_side(rows, n), args.exact)
        solution = comm.gather(band)
        if solution is None:
            return 0
        print(f"Grid: {n} by {n}; ranks: {comm.size} ({comm.transport}); iterations: {iterations}")
        print(f"Solution: sha256 {hashlib.sha256(solution.tobytes()).hexdigest()}")
    return 0 if check(solution) else 1


if __name__ == "__main__":
    sys.exit(main())
