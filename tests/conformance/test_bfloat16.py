import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, moves, reductions
from support.inputs import awkward, every_rank, layouts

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
            for how, layout in layouts(comm):
                result = call(comm, layout(inputs[comm.rank]))
                assert_result(result, call.expect(inputs), f"{call} {how}", any_nan=True)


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


class Foreign:
    """Like a JAX array, whose bfloat16 NumPy cannot take through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        raise RuntimeError("Unsupported dtype in DLTensor.")

    def __array__(self, dtype=None, copy=None):
        return self._array


@pytest.mark.only_on("shm")
def test_another_librarys_bfloat16(comm):
    inputs = every_rank(comm.size, 9, ml_dtypes.bfloat16)
    x = Foreign(inputs[comm.rank])
    for call in reductions(comm):
        assert_result(call(comm, x), call.expect(inputs), call)
    assert_result(comm.allgather({"w": x})["w"], np.concatenate(inputs))
    assert_result(comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank), inputs[1 - comm.rank])
