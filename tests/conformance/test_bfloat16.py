import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, moves, reductions
from support.inputs import awkward, every_rank, routes

import distops


@pytest.mark.ranks(3)
def test_bfloat16_accumulates_in_float32_and_rounds_once(comm):
    for length in (1, 1000):
        x = np.full(length, [256, 1, 1][comm.rank], ml_dtypes.bfloat16)
        assert_result(comm.allreduce(x), np.full(length, 258, ml_dtypes.bfloat16))


@pytest.mark.ranks(1, 2, 3)
def test_every_operation(comm):
    inputs = awkward(comm.size, 501, ml_dtypes.bfloat16)
    for op in oracle.OPERATIONS:
        for call in reductions(comm, op):
            for route, layout in routes(comm):
                result = call(comm, layout(inputs[comm.rank]))
                assert_result(result, call.expect(inputs), f"{call} {route}", any_nan=True)


@pytest.mark.host_only("CuPy lacks 8-bit floats")
@pytest.mark.ranks(2)
def test_moves_keep_the_small_floats(comm):
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        inputs = every_rank(comm.size, (6, 3), dtype)
        for call in moves(comm):
            assert_result(call(comm, inputs[comm.rank]), call.expect(inputs), f"{call} {dtype}")
        assert_result(comm.broadcast(inputs[0] if comm.rank == 0 else None), inputs[0])


@pytest.mark.ranks(2)
def test_bfloat16_against_another_2_byte_dtype_is_a_mismatch(comm):
    for other in ("float16", "uint16"):
        with pytest.raises(distops.MismatchError, match="bfloat16"):
            comm.allreduce(np.zeros(4, [ml_dtypes.bfloat16, other][comm.rank]))
