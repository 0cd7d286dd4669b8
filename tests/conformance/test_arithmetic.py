"""Cases worked by hand, which other libraries get wrong. They hold the oracle to account too."""

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result
from support.oracle import assert_same_bits

NAN = float("nan")
TINY = 2.0**-149

# dtype, operation, the values in rank order, the result
CASES = [
    ("float32", "sum", [2**24, 1, 1, -(2**24)], 0),
    ("float16", "sum", [2048, 1, 1], 2050),
    ("float16", "sum", [60000, 60000, -60000], 60000),
    ("float16", "avg", [60000, 60000], 60000),
    ("float16", "prod", [1024, 1024, 2.0**-10], 1024),
    ("float32", "avg", [5, 0, 0], np.float32(5) / np.float32(3)),
    ("float32", "sum", [TINY, TINY], 2 * TINY),
    ("float16", "sum", [2.0**-24, 2.0**-24], 2.0**-23),
    ("float32", "sum", [-0.0, -0.0], -0.0),
    ("float32", "max", [-0.0, 0.0], 0.0),
    ("float32", "max", [0.0, -0.0], 0.0),
    ("float64", "min", [-0.0, 0.0], -0.0),
    ("float64", "min", [0.0, -0.0], -0.0),
    ("int8", "sum", [120, 20], -116),
    ("uint8", "sum", [250, 10], 4),
    ("int16", "sum", [30000, 30000], -5536),
    ("int8", "prod", [16, 9], -112),
    ("uint16", "prod", [65535, 65535], 1),
    ("uint64", "min", [5, 2**63 + 1], 5),
    ("uint64", "max", [5, 2**63 + 1], 2**63 + 1),
    ("int32", "avg", [4, 8], 6),
    ("int32", "avg", [-7, 2], -2),
    ("int32", "avg", [2**31 - 1] * 2, 2**31 - 1),
    ("int64", "avg", [-(2**63)] * 3, -(2**63)),
    ("int64", "avg", [2**63 - 1, 2**63 - 2, 2**63 - 1], 2**63 - 2),
    ("uint64", "avg", [2**64 - 1] * 4, 2**64 - 1),
    ("bool", "sum", [True, True], True),
    ("bool", "sum", [False, True], True),
    ("bool", "prod", [False, True], False),
    ("complex64", "prod", [1 + 2j, 3 + 4j], -5 + 10j),
    ("complex128", "avg", [1 + 2j, 3 + 4j], 2 + 3j),
    *(
        (dtype, op, values, NAN)
        for dtype in ("float16", "float32", "float64")
        for op in ("min", "max")
        for values in ([NAN, 4, 7], [4, NAN, 7], [4, 7, NAN])
    ),
]


def assert_reduces_to(comm, x, op, expected, case):
    assert_result(comm.allreduce(x, op), expected, case, any_nan=True)
    assert_result(comm.reduce(x, op), expected if comm.rank == 0 else None, case, any_nan=True)
    piece = oracle.cut(expected, comm.size)[comm.rank]
    assert_result(comm.reduce_scatter(x, op), piece, case, any_nan=True)


def test_the_oracle_gives_the_worked_results():
    for dtype, op, values, result in CASES:
        folded = oracle.fold([np.array([value], dtype) for value in values], op)
        assert_same_bits(folded, np.array([result], dtype), f"{dtype} {op} {values}", any_nan=True)


@pytest.mark.only_these_sizes
@pytest.mark.ranks(2, 3, 4)
def test_worked_results(comm):
    for dtype, op, values, result in CASES:
        if len(values) == comm.size:
            for length in (1, 33, 1000):
                x, expected = (np.full(length, v, dtype) for v in (values[comm.rank], result))
                assert_reduces_to(comm, x, op, expected, f"{dtype} {op} {values} x{length}")


@pytest.mark.long_on_gpus
@pytest.mark.ranks(4)
def test_the_fold_is_from_the_left_at_every_index_of_a_long_array(comm):
    x = np.full(10**6, [2**24, 1, 1, -(2**24)][comm.rank], np.float32)
    for run in range(2):
        assert_reduces_to(comm, x, "sum", np.zeros_like(x), f"run {run}")


@pytest.mark.ranks(2)
def test_bool_results_hold_only_0_and_1(comm):
    x = np.array([[True, False], [True, True]][comm.rank])
    assert comm.allreduce(x).view(np.uint8).tolist() == [1, 1]
