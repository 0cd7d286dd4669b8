"""The collectives that only move data."""

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, moves
from support.inputs import NUMPY_DTYPES, column, every_rank, layouts, swapped

pytestmark = pytest.mark.any_order

RECORD = np.dtype([("id", "i4"), ("at", "u2", (3,)), ("tag", [("name", "S3"), ("flag", "u1")])])


@pytest.mark.ranks(1, 2, 3, 4, 7)
def test_every_arithmetic_dtype(comm):
    for dtype in NUMPY_DTYPES:
        for shape in ((comm.size,), (2 * comm.size + 1, 3)):
            inputs = every_rank(comm.size, shape, dtype)
            for call in moves(comm):
                for how, layout in layouts(comm):
                    result = call(comm, layout(inputs[comm.rank]))
                    assert_result(result, call.expect(inputs), f"{call} {dtype} {shape} {how}")


@pytest.mark.host_only("CuPy lacks these dtypes")
@pytest.mark.ranks(1, 3)
def test_dtypes_without_arithmetic(comm):
    numbers = every_rank(comm.size, (7, 2), "int16")
    dtypes = ("U6", "S6", "datetime64[ms]", "timedelta64[D]")
    cases = [[x.astype(dtype) for x in numbers] for dtype in dtypes]
    cases += [every_rank(comm.size, (7, 2), dtype) for dtype in (RECORD, "V5")]
    for inputs in cases:
        for call in moves(comm):
            for layout in (np.copy, column, swapped if comm.rank % 2 else np.copy):
                result = call(comm, layout(inputs[comm.rank]))
                assert_result(result, call.expect(inputs), f"{call} {inputs[0].dtype}")
        assert_result(comm.broadcast(inputs[0] if comm.rank == 0 else None), inputs[0])


@pytest.mark.host_only("CuPy lacks these dtypes")
@pytest.mark.ranks(2)
def test_long_doubles_and_padded_records_keep_their_values(comm):
    for dtype in (np.longdouble, np.dtype([("a", "u1"), ("b", "f8")], align=True)):
        inputs = [(np.arange(4) + 10 * rank).astype(dtype) for rank in range(comm.size)]
        result = comm.allgather(inputs[comm.rank])
        assert result.dtype == dtype
        assert result.tolist() == inputs[0].tolist() + inputs[1].tolist()


@pytest.mark.ranks(3)
def test_every_root(comm):
    inputs = every_rank(comm.size, (6, 2))
    for options in ({}, {"root": 0}, {"root": 1}, {"root": np.int64(2)}):
        root = options.get("root", 0)
        for how, layout in layouts(comm):
            x, case = layout(inputs[comm.rank]), f"{options} {how}"
            gathered = np.concatenate(inputs) if comm.rank == root else None
            assert_result(comm.gather(x, **options), gathered, case)
            assert_result(comm.broadcast(x, **options), inputs[root], case)
            assert_result(comm.scatter(x, **options), oracle.cut(inputs[root], 3)[comm.rank], case)


@pytest.mark.ranks(1, 3)
def test_stack_makes_a_new_axis_of_ranks(comm):
    for shape in ((), (0,), (4,), (2, 5)):
        inputs = every_rank(comm.size, shape)
        for axis in range(-len(shape) - 1, len(shape) + 1):
            x, expected, case = inputs[comm.rank], np.stack(inputs, axis), f"{shape} axis {axis}"
            assert_result(comm.allgather(x, axis=axis, stack=True), expected, case)
            gathered = comm.gather(x, axis=axis, stack=True)
            assert_result(gathered, expected if comm.rank == 0 else None, case)


@pytest.mark.ranks(3)
def test_only_the_roots_x_counts(comm):
    ignored = (None, np.zeros(2, "int8"), np.zeros((7, 2), "float32"), 5, "anything", [object()])
    for shape in ((7, 2), (0, 3), (40_001,)):
        source = every_rank(1, shape)[0]
        for other in ignored:
            x = source if comm.rank == 1 else other
            assert_result(comm.broadcast(x, root=1), source, repr(other))
            assert_result(comm.scatter(x, root=1), oracle.cut(source, 3)[comm.rank], repr(other))
    assert not ignored[2].any()


@pytest.mark.only_on("shm", "mpi", "fabric")
@pytest.mark.ranks(2, timeout=180)
@pytest.mark.slow
def test_broadcast_of_more_than_2_to_the_31_elements(comm):
    # The period is prime, so a block that lands at a wrong power of two shows.
    block = np.tile(np.arange(1, 252, dtype=np.uint8), 2**14)
    x = np.zeros(2**31 + 8, np.uint8)
    parts = [x[start : start + block.size] for start in range(0, x.size, block.size)]
    if comm.rank == 0:
        for part in parts:
            part[:] = block[: part.size]
    comm.broadcast(x, out=x)
    assert all(np.array_equal(part, block[: part.size]) for part in parts)
