"""Every form of `out=`."""

import array

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, collectives
from support.inputs import WRITABLE_LAYOUTS, column, every_rank, layouts, values


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 2, 3)
def test_out_in_every_layout_is_filled_and_returned(comm):
    for shape in ((0, 2), (6, 4), (7, 3), (6000, 3)):
        inputs = every_rank(comm.size, shape)
        for call in collectives(comm):
            expected = call.expect(inputs)
            for turn in range(len(WRITABLE_LAYOUTS)):
                for shift in (0, comm.rank):
                    layout = WRITABLE_LAYOUTS[(turn + shift) % len(WRITABLE_LAYOUTS)]
                    x, case = inputs[comm.rank].copy(), f"{call} {shape} {layout.__name__}"
                    out = None if expected is None else layout(np.full_like(expected, 7))
                    assert call(comm, x, out=out) is out, case
                    assert_result(None if out is None else out.astype("f4"), expected, case)
                    assert_result(x, inputs[comm.rank], case)


@pytest.mark.ranks(3)
def test_some_ranks_may_pass_out_and_others_not(comm):
    inputs = every_rank(comm.size, (6, 2))
    for call in collectives(comm):
        expected = call.expect(inputs)
        for chosen in range(comm.size):
            out = np.zeros_like(expected) if comm.rank == chosen and expected is not None else None
            assert_result(call(comm, inputs[comm.rank], out=out), expected, call)


@pytest.mark.ranks(1, 2, 3)
def test_out_may_be_or_overlap_the_input_and_nothing_beside_it_is_written(comm):
    for length in (6, 6001, 150_000):
        inputs = every_rank(comm.size, length)
        background = values((2 * comm.size + 3) * length, seed=1)
        start = (comm.size + 1) * length
        for call in collectives(comm):
            expected = call.expect(inputs)
            # The last two are where in-place gathers and scatters keep a rank's own piece.
            for shift in (0, 1, -1, -comm.rank * length, comm.rank * length // comm.size):
                memory, case = background.copy(), f"{call} {length} shift {shift}"
                x = memory[start : start + length]
                x[:] = inputs[comm.rank]
                wanted, out = memory.copy(), None
                if expected is not None:
                    place = slice(start + shift, start + shift + expected.size)
                    out = x if shift == 0 and expected.size == length else memory[place]
                    wanted[place] = expected
                assert call(comm, x, out=out) is out, case
                assert_result(memory, wanted, case)


@pytest.mark.ranks(2)
def test_out_may_be_a_strided_input_or_its_transpose_or_reverse(comm):
    inputs = every_rank(comm.size, (200, 200))
    for call in collectives(comm):
        if call.name in ("allreduce", "scan", "broadcast", "alltoall"):
            for layout in (np.copy, column):
                for view in (np.asarray, np.transpose, np.flip):
                    x = layout(inputs[comm.rank])
                    out = view(x)
                    assert call(comm, x, out=out) is out
                    assert_result(out, call.expect(inputs), f"{call} {view.__name__}")


@pytest.mark.ranks(3)
def test_out_with_axis_stack_and_counts(comm):
    inputs = every_rank(comm.size, (3, 7))
    x, counts = inputs[comm.rank], [4, 0, 3]
    cut = {"axis": 1, "counts": counts}
    sent = np.concatenate(inputs)[::3] if comm.rank == 0 else np.zeros((0, 7), "f4")
    for name, source, options, expected in [
        ("allgather", x, {"axis": 1}, np.concatenate(inputs, 1)),
        ("allgather", x, {"axis": 1, "stack": True}, np.stack(inputs, 1)),
        ("allgather", x[: comm.rank], {}, np.concatenate([inputs[1][:1], inputs[2][:2]])),
        ("reduce_scatter", x, cut, oracle.cut(oracle.fold(inputs), 3, 1, counts)[comm.rank]),
        ("scatter", x, cut, oracle.cut(inputs[0], 3, 1, counts)[comm.rank]),
        ("alltoall", x[:1], {"counts": [1, 0, 0]}, sent),
    ]:
        for how, layout in layouts(comm):
            out = layout(np.zeros_like(expected))
            assert getattr(comm, name)(source, out=out, **options) is out
            assert_result(out, expected, f"{name} {options} {how}")


@pytest.mark.ranks(3)
def test_receivers_may_pass_only_out(comm):
    source = values((6, 2))
    for name, expected in (("broadcast", source), ("scatter", oracle.cut(source, 3)[comm.rank])):
        for how, layout in layouts(comm):
            out = layout(np.zeros_like(expected))
            assert getattr(comm, name)(source if comm.rank == 1 else None, root=1, out=out) is out
            assert_result(out, expected, f"{name} {how}")


@pytest.mark.ranks(2)
def test_off_the_root_out_is_ignored_and_x_is_unchanged(comm):
    for name, expected in (("reduce", [6, 8]), ("gather", [1, 2, 5, 6])):
        x = np.array([[1, 2], [5, 6]][comm.rank])
        for ignored in (x, np.zeros(len(expected), int), np.zeros(9, "int8"), "anything"):
            if comm.rank == 0:
                assert getattr(comm, name)(x).tolist() == expected
            else:
                before = np.copy(ignored)
                assert getattr(comm, name)(x, out=ignored) is None
                assert np.array_equal(ignored, before)
                assert x.tolist() == [5, 6]


@pytest.mark.host_only("buffers and numbers are host memory")
@pytest.mark.ranks(2)
def test_out_may_be_a_buffer_or_0d(comm):
    buffer = array.array("i", [0, 0])
    assert comm.allreduce(np.array([1, comm.rank], np.int32), out=buffer) is buffer
    assert buffer.tolist() == [2, 1]
    for x in (np.array(comm.rank + 0.5), comm.rank + 0.5):
        out = np.zeros(())
        assert comm.allreduce(x, out=out) is out
        assert out == 2


@pytest.mark.ranks(2)
def test_a_list_out_for_alltoall(comm):
    out = [np.zeros(comm.rank + 1, int), column(np.zeros(comm.rank + 1, int))]
    result = comm.alltoall([np.arange(dst + 1) + 10 * comm.rank for dst in range(2)], out=out)
    assert [id(piece) for piece in result] == [id(piece) for piece in out]
    assert [piece.tolist() for piece in out] == [[[0], [10]], [[0, 1], [10, 11]]][comm.rank]
