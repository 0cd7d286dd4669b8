"""Strided, overlapping and other-axis data that is longer than a chunk, in items of odd sizes.

A chunk then ends in the middle of a row, and of an item.
"""

import itertools
import random

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result
from support.inputs import values

pytestmark = [pytest.mark.any_order, pytest.mark.host_only("a GPU has no such items")]

NBYTES = 700_000


def items(shape, dtype, seed):
    dtype = np.dtype(dtype)
    if dtype.kind != "V":
        return values(shape, dtype, seed)
    return values(int(np.prod(shape)) * dtype.itemsize, "uint8", seed).view(dtype).reshape(shape)


def scattered(x, rng):
    """Return a copy with its axes in any order, reversed or with gaps, and the array it lies in."""
    order = rng.sample(range(x.ndim), x.ndim)
    steps = [rng.choice([1, 1, -1, 2]) for _ in order]
    shape = [
        x.shape[axis] * abs(step) + rng.randrange(2)
        for axis, step in zip(order, steps, strict=True)
    ]
    room = np.zeros(shape, x.dtype)
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view = view[tuple(map(slice, x.shape))]
    view[...] = x
    return view, room


def draw_shape(rng, dtype):
    shape = [rng.choice([1, 2, 3, 7, 33]) for _ in range(rng.randrange(3))]
    shape.append(NBYTES // np.dtype(dtype).itemsize // int(np.prod(shape)) + 1)
    return tuple(rng.sample(shape, len(shape)))


def check(call, x, expected, rng, **options):
    """Each rank has layouts of its own, and nothing between the elements of `out` may change."""
    out, room = scattered(np.zeros_like(expected), rng)
    x, _ = scattered(x, rng)
    case = f"{call.__name__} {x.dtype} {x.shape} {x.strides} {out.strides} {options}"
    call(x, out=out, **options)
    assert_result(out, expected, case)
    out[...] = np.zeros((), out.dtype)
    assert not room.view("uint8").any(), case


@pytest.mark.ranks(2, 3)
def test_moves_along_any_axis(comm):
    shared, own, rank, size = random.Random(0), random.Random(comm.rank), comm.rank, comm.size
    for dtype in ("V3", "V7", "V13", "V4099", "int16"):
        shape = draw_shape(shared, dtype)
        inputs = [items(shape, dtype, each) for each in range(size)]
        x, axis, left = inputs[rank], shared.randrange(len(shape)), (rank - 1) % size
        check(comm.allgather, x, np.concatenate(inputs, axis), own, axis=axis)
        check(comm.allgather, x, np.stack(inputs, -1), own, axis=-1, stack=True)
        check(comm.broadcast, x, inputs[1], own, root=1)
        check(comm.scatter, x, oracle.cut(inputs[0], size, axis)[rank], own, axis=axis)
        check(comm.alltoall, x, np.concatenate([oracle.cut(y, size)[rank] for y in inputs]), own)
        check(comm.sendrecv, x, inputs[left], own, dst=(rank + 1) % size, src=left)


@pytest.mark.ranks(2, 3)
def test_reductions_along_any_axis(comm):
    shared, own, rank, size = random.Random(1), random.Random(comm.rank), comm.rank, comm.size
    for dtype in ("int8", "int16", "uint32", "int64"):
        shape = draw_shape(shared, dtype)
        inputs = [items(shape, dtype, each) for each in range(size)]
        x, axis, total = inputs[rank], shared.randrange(len(shape)), oracle.fold(inputs)
        check(comm.allreduce, x, total, own)
        check(comm.scan, x, oracle.scan(inputs, rank, exclusive=True), own, exclusive=True)
        check(comm.reduce_scatter, x, oracle.cut(total, size, axis)[rank], own, axis=axis)


@pytest.mark.ranks(2, 3)
def test_out_may_overlap_a_strided_input_in_any_way(comm):
    rank, size, side = comm.rank, comm.size, 420
    rooms = [values((side + 1, 2 * side), "int32", each) for each in range(size)]
    inputs = [room[:side, ::2] for room in rooms]
    pieces = np.concatenate([oracle.cut(x, size)[rank] for x in inputs])
    ring = {"dst": (rank + 1) % size, "src": (rank - 1) % size}
    for call, options, expected in (
        (comm.allreduce, {}, oracle.fold(inputs)),
        (comm.scan, {}, oracle.scan(inputs, rank)),
        (comm.broadcast, {}, inputs[0]),
        (comm.alltoall, {}, pieces),
        (comm.sendrecv, ring, inputs[rank - 1]),
    ):
        for turn in range(5):
            room = rooms[rank].copy()
            x = room[:side, ::2]
            out = [x, x.T, x[::-1, ::-1], room[1:, ::2], room[:side, :side]][(turn + rank) % 5]
            call(x, out=out, **options)
            assert_result(out, expected, f"{call.__name__} turn {turn}")


@pytest.mark.ranks(2)
def test_blocks_of_columns_of_one_grid_whether_or_not_they_meet(comm):
    """Those that do not meet are filled in place. A block may run over the end of a row."""
    rank, peer, rows, width = comm.rank, 1 - comm.rank, 110_000, 5
    grids = [values(rows * width + 9, "int32", each) for each in range(2)]

    def columns(grid, first, step):
        return grid[first : first + rows * width].reshape(rows, width)[:, :3:step]

    for step, first, second in itertools.product((1, 3), (0, 4), range(9)):
        inputs = [columns(grid, first, step) for grid in grids]
        for call, options, result in (
            (comm.sendrecv, {"dst": peer, "src": peer}, inputs[peer]),
            (comm.allreduce, {}, inputs[0] + inputs[1]),
        ):
            grid, expected = grids[rank].copy(), grids[rank].copy()
            columns(expected, second, step)[...] = result
            call(columns(grid, first, step), out=columns(grid, second, step), **options)
            assert_result(grid, expected, f"{call.__name__} {step} {first} {second}")
