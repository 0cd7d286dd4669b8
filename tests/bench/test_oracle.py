"""The oracle against results worked out on paper, so that it can vouch for the library."""

import numpy as np
import pytest

from distops import ReduceOperation
from distops.bench import oracle
from distops.bench.collectives import COLLECTIVES
from distops.dtypes import as_dtype

INPUTS = np.array([[1, 2, 3], [10, 20, 30], [100, 200, 300]], np.float32)
TOTAL = [111, 222, 333]
JOINED = [1, 2, 3, 10, 20, 30, 100, 200, 300]


def expected(name, inputs, rank, op=ReduceOperation.SUM):
    result = oracle.expected_output(COLLECTIVES[name], inputs.__getitem__, rank, len(inputs), op, 1)
    return None if result is None else result.tolist()


@pytest.mark.parametrize(
    ("name", "by_rank"),
    [
        ("allreduce", [TOTAL] * 3),
        ("reduce", [None, TOTAL, None]),
        ("reduce_scatter", [[111], [222], [333]]),
        ("allgather", [JOINED] * 3),
        ("gather", [None, JOINED, None]),
        ("broadcast", [[10, 20, 30]] * 3),
        ("scatter", [[10], [20], [30]]),
        ("alltoall", [[1, 10, 100], [2, 20, 200], [3, 30, 300]]),
    ],
)
def test_each_rank_gets_its_part(name, by_rank):
    assert [expected(name, INPUTS, rank) for rank in range(3)] == by_rank


@pytest.mark.parametrize(
    ("op", "dtype", "values", "result"),
    [
        ("SUM", "int8", [100, 100, 1], -55),
        ("PROD", "uint8", [17, 17, 1], 33),
        ("AVG", "int8", [-127, -127, 1], -84),
        ("MAX", "int32", [-3, 7, 5], 7),
        ("MIN", "float64", [3, -7, 5], -7),
        ("SUM", "bfloat16", [256, 1, 1], 258),  # rounding at each step would give 256
        ("PROD", "float16", [127, 127, -127], -np.inf),
    ],
)
def test_arithmetic(op, dtype, values, result):
    inputs = np.array(values, as_dtype(dtype))[:, None]
    assert expected("allreduce", inputs, 0, ReduceOperation[op]) == [result]


def test_inputs_vary_with_rank_seed_and_position():
    dtype = np.dtype(np.float32)
    x = oracle.make_input(0, 1000, dtype)
    for other in (oracle.make_input(1, 1000, dtype), oracle.make_input(0, 1000, dtype, 1), x[::-1]):
        assert oracle.count_wrong(other, x) > 950
    assert oracle.count_wrong(oracle.make_input(0, 1000, dtype), x) == 0
