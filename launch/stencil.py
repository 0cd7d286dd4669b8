"""Let heat spread over a plate that is cut into tiles, in plain mpi4py.

Each rank holds a tile of a Cartesian grid. A step sends the tile's edges to its four neighbours,
and updates the inner cells while they travel. The plate's left and right edges are joined, and
its top and bottom are held at zero.

Start it with: distops run -n 4 launch/stencil.py
On a real MPI:  distops run -n 4 --mpi launch/stencil.py
"""

import argparse
import hashlib

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Grid = NDArray[np.float64]

RATE = 0.2  # above 1/4 the scheme is unstable
LARGEST_GRID = 8192  # rank 0 gathers the whole plate


def first_heat(rows: NDArray[np.int_], columns: NDArray[np.int_]) -> Grid:
    """Return these cells of a pattern without symmetry, which any machine computes exactly."""
    return ((rows[:, None] + 1) * (columns + 2) ** 2 % 101).astype(np.float64)


def start_halos(cart: MPI.Cartcomm, u: Grid, column: MPI.Datatype) -> list[MPI.Request]:
    """Begin to fill the rim of `u`. Beyond the plate is PROC_NULL, which leaves its zeros."""
    (above, below), (left, right) = cart.Shift(0, 1), cart.Shift(1, 1)

    def cells(x: int) -> tuple[Grid, int, MPI.Datatype]:
        return u.ravel()[u.shape[1] + x :], 1, column

    width = u.shape[1] - 2
    # The tag is the direction, since one rank may be both the left and the right neighbour.
    return [
        cart.Irecv(u[-1, 1:-1], below, tag=0),
        cart.Irecv(u[0, 1:-1], above, tag=1),
        cart.Irecv(cells(width + 1), right, tag=2),
        cart.Irecv(cells(0), left, tag=3),
        cart.Isend(u[1, 1:-1], above, tag=0),
        cart.Isend(u[-2, 1:-1], below, tag=1),
        cart.Isend(cells(1), left, tag=2),
        cart.Isend(cells(width), right, tag=3),
    ]


def update(u: Grid, new: Grid) -> None:
    """Write all of `new` but its rim."""
    centre = u[1:-1, 1:-1]
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    new[1:-1, 1:-1] = centre + RATE * (around - 4 * centre)


def spread(cart: MPI.Cartcomm, tile: Grid, steps: int) -> Grid:
    u, new = np.pad(tile, 1), np.pad(tile, 1)
    column = MPI.DOUBLE.Create_vector(len(tile), 1, u.shape[1]).Commit()
    for _ in range(steps):
        halos = start_halos(cart, u, column)
        update(u[1:-1, 1:-1], new[1:-1, 1:-1])
        MPI.Request.Waitall(halos)
        for edge in np.s_[:3], np.s_[-3:], np.s_[:, :3], np.s_[:, -3:]:
            update(u[edge], new[edge])
        u, new = new, u
    column.Free()
    return u[1:-1, 1:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=256, help="cells along each side (256)")
    parser.add_argument("--steps", type=int, default=500, help="steps in time (500)")
    args = parser.parse_args()
    n, steps = args.grid, args.steps
    down, across = MPI.Compute_dims(MPI.COMM_WORLD.size, 2)
    if not down <= n <= LARGEST_GRID:
        parser.error(
            f"--grid is {n}, but it must be from {down} (a cell for each rank) to {LARGEST_GRID}."
        )
    if steps < 0:
        parser.error(f"--steps is {steps}, but it must be 0 or more.")

    cart = MPI.COMM_WORLD.Create_cart([down, across], periods=[False, True])
    y, x = cart.Get_coords(cart.rank)
    rows, columns = np.array_split(np.arange(n), down)[y], np.array_split(np.arange(n), across)[x]
    tiles = cart.gather(spread(cart, first_heat(rows, columns), steps))
    if tiles is not None:
        plate = np.block([tiles[row * across : (row + 1) * across] for row in range(down)])
        print(f"Grid: {n} by {n}; ranks: {down} by {across}; steps: {steps}")
        print(f"Heat left: {plate.sum():.6f}; in the hottest cell: {plate.max():.6f}")
        print(f"Plate: sha256 {hashlib.sha256(plate.tobytes()).hexdigest()}")
    cart.Free()


if __name__ == "__main__":
    main()
