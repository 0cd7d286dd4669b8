"""Pieces of different lengths, along any axis."""

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result
from support.inputs import every_rank, layouts, values


def shape_with(length, axis):
    shape = [2, 3, 4]
    shape[axis] = length
    return shape


@pytest.mark.ranks(3)
def test_gathers_join_uneven_inputs_without_padding(comm):
    for lengths in ((2, 0, 3), (0, 0, 0), (0, 0, 1), (4, 4, 5), (1, 30_000, 0)):
        for axis in (0, 1, 2, -1, -3):
            inputs = [values(shape_with(n, axis), seed=rank) for rank, n in enumerate(lengths)]
            expected = np.concatenate(inputs, axis)
            for how, layout in layouts(comm):
                x, case = layout(inputs[comm.rank]), f"{lengths} axis {axis} {how}"
                assert_result(comm.allgather(x, axis=axis), expected, case)
                gathered = comm.gather(x, root=1, axis=axis)
                assert_result(gathered, expected if comm.rank == 1 else None, case)


@pytest.mark.ranks(3)
def test_rows_of_no_bytes_are_still_counted(comm):
    x = np.zeros((comm.rank + 1, 0))
    assert comm.allgather(x).shape == (6, 0)
    assert comm.alltoall(x).shape == ((3, 2, 1)[comm.rank], 0)


@pytest.mark.gpus_on("aba")
@pytest.mark.ranks(3)
def test_7_rows_over_3_ranks_are_3_2_and_2(comm):
    x = np.arange(14).reshape(7, 2)
    mine = (x[:3], x[3:5], x[5:])[comm.rank]
    assert_result(comm.scatter(x if comm.rank == 0 else None), mine)
    assert_result(comm.reduce_scatter(x * (comm.rank + 1)), 6 * mine)


@pytest.mark.ranks(1, 3, 4)
def test_scatters_cut_any_axis_by_default_or_by_counts(comm):
    size, rank = comm.size, comm.rank
    cuts = [(length, None) for length in (0, 1, size - 1, size, 3 * size + 1)]
    for counts in (list(range(size)), (5,) + (0,) * (size - 1), np.arange(size, 0, -1) ** 5):
        cuts.append((int(sum(counts)), counts))
    for length, counts in cuts:
        for axis in (0, 1, -1):
            inputs = every_rank(size, shape_with(length, axis))
            reduced = oracle.cut(oracle.fold(inputs, "avg"), size, axis, counts)[rank]
            moved = oracle.cut(inputs[-1], size, axis, counts)[rank]
            for how, layout in layouts(comm):
                x, case = layout(inputs[rank]), f"{length} axis {axis} counts {counts} {how}"
                options = {"axis": axis, "counts": counts}
                assert_result(comm.reduce_scatter(x, "avg", **options), reduced, case)
                source = x if rank == size - 1 else None
                assert_result(comm.scatter(source, root=size - 1, **options), moved, case)


@pytest.mark.ranks(3)
def test_default_counts_meet_the_same_counts_written_out(comm):
    inputs = every_rank(3, (7, 2))
    result = comm.reduce_scatter(inputs[comm.rank], counts=[3, 2, 2] if comm.rank else None)
    assert_result(result, oracle.cut(oracle.fold(inputs), 3)[comm.rank])


@pytest.mark.ranks(3)
def test_a_negative_axis_meets_the_same_axis_from_the_front(comm):
    inputs = every_rank(3, (6, 2))
    x, axis = inputs[comm.rank], -2 if comm.rank else 0
    assert_result(comm.allgather(x, axis=axis), np.concatenate(inputs))
    assert_result(comm.reduce_scatter(x, axis=axis), oracle.cut(oracle.fold(inputs), 3)[comm.rank])


@pytest.mark.ranks(1, 2, 3, 7)
def test_alltoall_with_any_counts(comm):
    size, rank = comm.size, comm.rank
    for seed, choices in enumerate(([0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 25_000])):
        counts = np.random.default_rng(seed).choice(choices, (size, size))
        pieces = [
            [values((n, 2), "int32", (src, dst)) for dst, n in enumerate(row)]
            for src, row in enumerate(counts)
        ]
        expected = [row[rank] for row in pieces]
        for how, layout in layouts(comm):
            joined = comm.alltoall(layout(np.concatenate(pieces[rank])), counts=counts[rank])
            assert_result(joined, np.concatenate(expected), f"seed {seed} {how}")
            received = comm.alltoall([layout(piece) for piece in pieces[rank]])
            assert type(received) is list
            for got, wanted in zip(received, expected, strict=True):
                assert_result(got, wanted, f"list, seed {seed} {how}")


@pytest.mark.ranks(3)
def test_alltoall_of_different_lengths_and_counts_on_one_rank(comm):
    for lengths in ((6, 6, 6), (3, 6, 9), (1, 0, 8)):
        inputs = [values((n, 2), seed=rank) for rank, n in enumerate(lengths)]
        for counts in ([None] * 3, [None, None, [0, lengths[2] - 1, 1]]):
            pieces = [
                oracle.cut(x, 3, 0, own)[comm.rank] for x, own in zip(inputs, counts, strict=True)
            ]
            result = comm.alltoall(inputs[comm.rank], counts=counts[comm.rank])
            assert_result(result, np.concatenate(pieces), f"{lengths} {counts}")


@pytest.mark.ranks(1, 2, 3)
def test_alltoall_of_blocks_of_any_shapes(comm):
    shapes = [(), (0, 4), (3,), (2, 5), (301, 233), (1, 2, 3), (5, 2)]

    def block(turn, src, dst):
        return values(shapes[(turn + 3 * src + dst) % len(shapes)], "int16", (src, dst))

    for turn in range(len(shapes)):
        expected = [block(turn, src, comm.rank) for src in range(comm.size)]
        for how, layout in layouts(comm):
            x = [layout(block(turn, comm.rank, dst)) for dst in range(comm.size)]
            out = [layout(np.zeros_like(each)) for each in expected]
            assert comm.alltoall(x, out=out) is out
            for got, filled, wanted in zip(comm.alltoall(x), out, expected, strict=True):
                assert_result(got, wanted, f"turn {turn} {how}")
                assert_result(filled, wanted, f"turn {turn} {how} with out")


@pytest.mark.ranks(3)
def test_one_alltoall_transposes_slabs_that_do_not_divide_evenly(comm):
    whole = values((701, 305))
    slab, columns = oracle.cut(whole, comm.size)[comm.rank], oracle.cut(whole, comm.size, 1)
    out = np.zeros_like(columns[comm.rank])
    comm.alltoall(oracle.cut(slab, comm.size, 1), out=oracle.cut(out, comm.size))
    assert_result(out, columns[comm.rank])
