"""How an input lies in memory, and what holds it, changes no result."""

import array
import ctypes

import numpy as np
import pytest
from support.collectives import assert_result, collectives
from support.inputs import LAYOUTS, every_rank, layouts


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 2, 3)
def test_every_layout_gives_a_fresh_native_result_and_keeps_the_input(comm):
    for dtype, shape in (("int32", (6,)), ("float64", (5, 3)), ("complex64", (6, 2, 700))):
        inputs = every_rank(comm.size, shape, dtype)
        for call in collectives(comm):
            expected = call.expect(inputs)
            for turn in range(len(LAYOUTS)):
                for layout in (LAYOUTS[turn], LAYOUTS[(turn + comm.rank) % len(LAYOUTS)]):
                    x, case = layout(inputs[comm.rank]), f"{call} {dtype} {layout.__name__}"
                    result = call(comm, x)
                    assert_result(result, expected, case)
                    assert np.array_equal(x, inputs[comm.rank]), case
                    if result is not None:
                        assert result.flags.writeable, case
                        assert not np.shares_memory(result, x), case


@pytest.mark.ranks(2, 3)
def test_zero_stride_views(comm):
    for shape in ((1, 3), (5, 1), ()):
        views = [np.broadcast_to(x, (5, 3)) for x in every_rank(comm.size, shape)]
        for call in collectives(comm):
            assert_result(call(comm, views[comm.rank]), call.expect(views), f"{call} {shape}")


@pytest.mark.ranks(1, 2, 3)
def test_empty_arrays_keep_their_shape(comm):
    for shape in ((0,), (3, 0), (0, 3), (2, 0, 2)):
        inputs = every_rank(comm.size, shape)
        for call in collectives(comm):
            for how, layout in layouts(comm):
                result = call(comm, layout(inputs[comm.rank]))
                assert_result(result, call.expect(inputs), f"{call} {shape} {how}")


@pytest.mark.ranks(2)
def test_many_dimensions(comm):
    inputs = every_rank(comm.size, (4, *[1] * 27, 3, 2))
    for call in collectives(comm):
        for how, layout in layouts(comm):
            result = call(comm, layout(inputs[comm.rank]))
            assert_result(result, call.expect(inputs), f"{call} {how}")


@pytest.mark.ranks(2)
def test_c_order_meets_fortran_order(comm):
    x = np.array([[1, 2], [3, 4]], order="CF"[comm.rank])
    assert comm.allreduce(x).tolist() == [[2, 4], [6, 8]]


@pytest.mark.host_only("a GPU has one byte order")
@pytest.mark.ranks(2)
def test_big_endian_meets_little_endian(comm):
    x = np.array([1, 256], (">i4", "<i4")[comm.rank])
    assert_result(comm.allreduce(x), np.array([2, 512], np.int32))


@pytest.mark.ranks(2)
def test_numpys_two_names_for_int64_are_one_dtype(comm):
    inputs = every_rank(comm.size, 4, "int64")
    x = inputs[comm.rank].astype((np.long, np.longlong)[comm.rank])
    for call in collectives(comm):
        assert_result(call(comm, x), call.expect(inputs), call)


@pytest.mark.host_only("these holders are host memory")
@pytest.mark.ranks(2)
def test_buffers_and_dlpack_give_numpy(comm):
    holders = [
        ("uint8", bytes),
        ("uint8", bytearray),
        ("float64", memoryview),
        ("int16", lambda x: memoryview(x.repeat(2))[::2]),
        ("int32", lambda x: array.array("i", x)),
        ("float32", lambda x: (ctypes.c_float * len(x))(*x)),
        ("complex64", OnlyDLPack),
    ]
    for dtype, hold in holders:
        inputs = every_rank(comm.size, 6, dtype)
        x = inputs[comm.rank]
        for call in collectives(comm):
            for held in (hold(x), hold(x) if comm.rank else x):
                assert_result(call(comm, held), call.expect(inputs), f"{call} {type(held)}")


@pytest.mark.ranks(2)
def test_results_outlive_later_calls_and_the_communicator(comm):
    kept = []
    for seed, length in enumerate((2, 1000, 100_000)):
        inputs = every_rank(comm.size, length, seed=seed)
        kept += [(call(comm, inputs[comm.rank]), call.expect(inputs)) for call in collectives(comm)]
    comm.close()
    for result, expected in kept:
        assert_result(result, expected)
