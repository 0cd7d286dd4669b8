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


@pytest.mark.ranks(3)
def test_sums_and_products_of_python_ints_are_exact_wherever_they_stand(comm):
    top = 2**63 - 1
    for numbers in ([top, top, top], [-top - 1, -1, 5], [top, 9, -top], [10**10, -(10**10), 0]):
        x = numbers[comm.rank]
        for op, fold in (("sum", sum), ("prod", math.prod)):
            assert_number(comm.allreduce(x, op), fold(numbers))
            assert_number(comm.reduce(x, op, root=1), fold(numbers) if comm.rank == 1 else None)
            assert_number(comm.scan(x, op), fold(numbers[: comm.rank + 1]))
            assert_number(comm.scan(x, op, exclusive=True), fold(numbers[: comm.rank]))
            tree = comm.allreduce({"flops": [x], "array": np.array([x])}, op)
            assert_number(tree["flops"][0], fold(numbers))
            assert tree["array"].tolist() == [(fold(numbers) + 2**63) % 2**64 - 2**63]
    assert_number(comm.allreduce(top, "avg"), float(top))


@pytest.mark.ranks(2)
def test_an_exact_sum_that_must_fit_an_int64_overflows_on_every_rank(comm):
    out = np.full((), 7)
    for call in (comm.allreduce, comm.reduce, comm.scan):
        with pytest.raises(OverflowError, match=str(2**63)):
            call(2**62, out=out if comm.rank == 0 else None)
        with pytest.raises(OverflowError, match=str(2**63)):
            call(np.int64(2**62) if comm.rank else 2**62)
    assert out == 7
    assert_number(comm.allreduce(np.int64(2**62)), np.int64(-(2**63)))


@pytest.mark.ranks(3)
def test_python_bools_are_counted_and_numpys_are_not(comm):
    flag = comm.rank != 1
    assert_number(comm.scan(flag), [1, 1, 2][comm.rank])
    assert_number(comm.allreduce([True, 5, 0.5][comm.rank]), 6.5)
    tree = comm.allreduce({"hits": flag, "numpy": np.bool_(flag), "array": np.array([flag])})
    assert repr(tree) == repr({"hits": 2, "numpy": np.True_, "array": np.array([True])})
    assert_number(comm.allreduce([flag], "avg")[0], 2 / 3)
