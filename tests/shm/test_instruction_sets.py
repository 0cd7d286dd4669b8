"""Every instruction set that this processor runs folds to the oracle's bits."""

import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.inputs import NUMPY_DTYPES, awkward, every_rank
from support.oracle import assert_same_bits

from distops import _core


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request):
    chosen = _core.instruction_set()
    _core.use_instruction_set(request.param)
    assert _core.instruction_set() == request.param
    yield
    _core.use_instruction_set(chosen)


@pytest.mark.ranks(1, 2, 3, 4, 7, timeout=120)
def test_every_dtype_operation_and_vector_tail(comm, instruction_set):
    for dtype in (*NUMPY_DTYPES, ml_dtypes.bfloat16):
        inputs = awkward(comm.size, 4200, dtype)
        for op in oracle.operations(dtype):
            expected = oracle.fold(inputs, op)
            for start, length in enumerate((1, 3, 7, 16, 31, 64, 65, 255, 1025, 4099)):
                part = slice(start, start + length)
                result = comm.allreduce(inputs[comm.rank][part], op)
                assert_same_bits(result, expected[part], f"{op} {dtype} x{length}", any_nan=True)


@pytest.mark.ranks(2, 3, timeout=120)
def test_every_16_bit_float_widens_and_rounds(comm, instruction_set):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
        inputs = [np.roll(patterns, 389 * rank) for rank in range(comm.size)]
        for op in oracle.OPERATIONS:
            result = comm.allreduce(inputs[comm.rank], op)
            assert_same_bits(result, oracle.fold(inputs, op), f"{op} {dtype}", any_nan=True)


@pytest.mark.ranks(2, 3)
def test_copies_between_any_two_places_in_a_page(comm, instruction_set):
    """The string instruction is avoided at some distances between a source and its target."""
    length, page = 20_011, 4096
    inputs = every_rank(comm.size, length, "uint8")
    room = np.zeros((comm.size + 2) * (length + page), "uint8")
    room = room[-room.ctypes.data % page :]
    for start in range(0, page, 40):
        x, out = room[start:][:length], room[7 * page + start + start % 97 :][: comm.size * length]
        x[...], out[...] = inputs[comm.rank], 0
        assert_same_bits(comm.allgather(x, out=out), np.concatenate(inputs), start)
