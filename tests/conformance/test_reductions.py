"""Reductions equal the rank-order fold, bit for bit."""

import pytest
from support import oracle
from support.collectives import assert_result, reductions
from support.inputs import NUMPY_DTYPES, awkward, every_rank, layouts
from support.oracle import assert_same_bits

from distops import ReduceOperation


@pytest.mark.ranks(1, 2, 3, 4, 7)
def test_every_dtype_and_operation(comm):
    for dtype in NUMPY_DTYPES:
        inputs = awkward(comm.size, 12 * comm.size + 67, dtype)
        for op in oracle.operations(dtype):
            for call in reductions(comm, op):
                expected = call.expect(inputs)
                for how, layout in layouts(comm):
                    result = call(comm, layout(inputs[comm.rank]))
                    assert_result(result, expected, f"{call} {dtype} {how}", any_nan=True)


@pytest.mark.ranks(2, 3)
def test_all_ranks_get_the_same_bits_inside_a_nan(comm):
    for dtype in ("float16", "float32", "float64"):
        for length in (5, 301, 70_001):
            x = awkward(comm.size, length, dtype)[comm.rank]
            for op in oracle.OPERATIONS:
                for how, layout in layouts(comm):
                    result = comm.allreduce(layout(x), op)
                    assert_same_bits(result, comm.broadcast(result), f"{op} {dtype} {how}")


@pytest.mark.ranks(3)
def test_every_spelling_of_an_operation(comm):
    inputs = every_rank(comm.size, 9)
    for op in oracle.OPERATIONS:
        member = ReduceOperation[op.upper()]
        spellings = [op, op.upper(), op.title(), member, int(member)] + ["mean"] * (op == "avg")
        for turn in range(len(spellings)):
            spelling = spellings[(turn + comm.rank) % len(spellings)]
            expected = oracle.fold(inputs, op)
            assert_same_bits(comm.allreduce(inputs[comm.rank], spelling), expected, spelling)
            assert_same_bits(comm.allreduce(x=inputs[comm.rank], op=spelling), expected, spelling)


@pytest.mark.ranks(3)
def test_the_defaults_are_sum_and_root_0(comm):
    inputs = every_rank(comm.size, 9)
    x, total = inputs[comm.rank], oracle.fold(inputs)
    assert_result(comm.allreduce(x), total)
    assert_result(comm.reduce(x), total if comm.rank == 0 else None)
    assert_result(comm.reduce_scatter(x), oracle.cut(total, 3)[comm.rank])
    assert_result(comm.scan(x), oracle.fold(inputs[: comm.rank + 1]))


@pytest.mark.ranks(4)
def test_reduce_folds_in_rank_order_at_every_root(comm):
    inputs = every_rank(comm.size, (50, 3))
    for root in range(comm.size):
        for how, layout in layouts(comm):
            result = comm.reduce(layout(inputs[comm.rank]), root=root)
            assert_result(result, oracle.fold(inputs) if comm.rank == root else None, how)


@pytest.mark.ranks(1, 2, 3)
def test_0d_arrays_stay_0d_arrays(comm):
    inputs = every_rank(comm.size, ())
    for call in reductions(comm):
        if call.name != "reduce_scatter":
            for how, layout in layouts(comm):
                result = call(comm, layout(inputs[comm.rank]))
                assert_result(result, call.expect(inputs), f"{call} {how}")
