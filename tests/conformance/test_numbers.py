"""A number gives a number."""

import math

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result
from support.inputs import NUMPY_DTYPES, every_rank

pytestmark = pytest.mark.host_only("numbers are never on a GPU")


def assert_number(actual, expected):
    assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.ranks(1, 3)
def test_python_numbers(comm):
    for numbers in ([3, -8, 2**40 + 1, 5], [0.1, 0.2, -0.7, 0.9]):
        numbers, x = numbers[: comm.size], numbers[comm.rank]
        for op, fold in (("sum", sum), ("prod", math.prod), ("max", max), ("min", min)):
            assert_number(comm.allreduce(x, op), fold(numbers))
            assert_number(comm.scan(x, op), fold(numbers[: comm.rank + 1]))
            assert_number(comm.reduce(x, op), fold(numbers) if comm.rank == 0 else None)


@pytest.mark.ranks(2)
def test_bools_and_complex_numbers(comm):
    assert_number(comm.allreduce(True), 2)
    assert_number(comm.allreduce(comm.rank == 1, "avg"), 0.5)
    assert comm.allreduce(comm.rank == 1, "max") is True
    assert comm.allreduce(comm.rank == 1, "min") is False
    assert_number(comm.allreduce([1 + 2j, 3 + 4j][comm.rank], "prod"), -5 + 10j)


@pytest.mark.ranks(2)
def test_python_ints_do_not_wrap(comm):
    assert_number(comm.allreduce([2**62, 1][comm.rank]), 2**62 + 1)
    assert_number(comm.allreduce([2**63 - 1, 1][comm.rank]), 2**63)
    assert_number(comm.scan(5, "max", exclusive=True), [-(2**63), 5][comm.rank])


@pytest.mark.ranks(1, 2, 3)
def test_the_average_of_python_ints_is_a_float(comm):
    mean = (comm.size - 1) / 2
    assert_number(comm.allreduce(comm.rank, "avg"), mean)
    assert_number(comm.reduce(comm.rank, "avg"), mean if comm.rank == 0 else None)


@pytest.mark.ranks(3)
def test_python_ints_and_floats_mix_into_a_float(comm):
    for numbers in ([0.5, 2, 4], [4, 2, 0.5]):
        x = numbers[comm.rank]
        assert_number(comm.allreduce(x), 6.5)
        assert_number(comm.allreduce(x, "max"), 4.0)
        assert_number(comm.reduce(x, root=1), 6.5 if comm.rank == 1 else None)
        assert_number(comm.scan(x), float(sum(numbers[: comm.rank + 1])))
        assert_result(comm.allgather(x), np.array(numbers))


@pytest.mark.ranks(3)
def test_numpy_scalars_keep_their_type(comm):
    for dtype in NUMPY_DTYPES:
        inputs = every_rank(comm.size, (), dtype)
        for op in oracle.operations(dtype):
            assert_number(comm.allreduce(inputs[comm.rank][()], op), oracle.fold(inputs, op)[()])


@pytest.mark.ranks(1, 3)
def test_gathered_numbers_have_shape_size(comm):
    for kind in (int, float, bool, complex, np.float16, np.uint8):
        x, expected = kind(comm.rank), np.array([kind(rank) for rank in range(comm.size)])
        assert_result(comm.allgather(x), expected, kind)
        assert_result(comm.allgather(x, stack=True), expected, kind)
        assert_result(comm.gather(x), expected if comm.rank == 0 else None, kind)


@pytest.mark.ranks(1, 3)
def test_broadcast_gives_the_roots_kind_of_number(comm):
    root = comm.size - 1
    for number in (7, 2.5, True, 1j, np.float32(1.5), np.int8(-3), np.datetime64("2020-02-29")):
        for other in (None, 0, np.zeros((), np.asarray(number).dtype)):
            assert_number(comm.broadcast(number if comm.rank == root else other, root=root), number)
    assert_result(
        comm.broadcast(np.array(2.5) if comm.rank == root else 0.0, root=root), np.array(2.5)
    )
