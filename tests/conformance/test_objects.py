import pickle
import threading
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from support.collectives import assert_usable
from support.inputs import values

from distops import MismatchError
from distops.comm.objects import dumps

pytestmark = [pytest.mark.any_order, pytest.mark.host_only("pickles are never on a GPU")]


def objects(rank):
    noise = np.random.default_rng(rank).bytes(1_500_000 * (rank % 3))
    return [None, f"é{rank}", {"rank": rank, "set": {rank, None}}, range(rank), noise]


@pytest.mark.ranks(1, 2, 3, 4)
def test_objects_of_any_type_and_size(comm):
    for everyone in zip(*map(objects, range(comm.size)), strict=True):
        assert comm.allgather_object(everyone[comm.rank]) == list(everyone)
        assert comm.broadcast_object(everyone[comm.rank]) == everyone[0]
        for root in range(comm.size):
            assert comm.broadcast_object(everyone[comm.rank], root=root) == everyone[root]


@pytest.mark.ranks(2)
def test_only_the_roots_object_is_pickled(comm):
    assert comm.broadcast_object(threading.Lock() if comm.rank else "text") == "text"


@pytest.mark.ranks(2)
def test_an_object_that_cannot_be_pickled_is_a_bad_argument(comm):
    obj = threading.Lock() if comm.rank == 0 else 1
    for call in (comm.allgather_object, comm.broadcast_object):
        with pytest.raises(TypeError if comm.rank == 0 else MismatchError, match="pickle"):
            call(obj)
        assert_usable(comm)


@pytest.mark.ranks(2)
def test_a_bad_root(comm):
    with pytest.raises(ValueError if comm.rank else MismatchError, match="root is 2"):
        comm.broadcast_object(1, root=2 * comm.rank)
    assert_usable(comm)


@pytest.mark.ranks(1, 3)
def test_gather_and_scatter_at_every_root(comm):
    for everyone in zip(*map(objects, range(comm.size)), strict=True):
        for root in range(comm.size):
            is_root = comm.rank == root
            gathered = comm.gather_object(everyone[comm.rank], root=root)
            assert gathered == (list(everyone) if is_root else None)
            given = iter(everyone) if is_root else None
            assert comm.scatter_object(given, root=root) == everyone[comm.rank]


def by_every_call(comm, make):
    """Yield rank 1's object as rank 0 gets it from each of the six calls."""
    obj, mine = make(), comm.rank == 0
    results = [
        comm.broadcast_object(None if mine else obj, root=1),
        comm.allgather_object(None if mine else obj)[1],
        (comm.gather_object(None if mine else obj) or [None, obj])[1],
        comm.scatter_object(None if mine else [obj, obj], root=1),
        comm.recv_object(1) if mine else comm.send_object(obj, 0),
    ]
    yield from results if mine else ()


@pytest.mark.ranks(2)
def test_large_arrays_inside_objects_arrive_as_arrays_of_their_own(comm):
    def make():
        tied = values(70_001, "float64", 1)
        odd = [values(65_537, "uint8"), values((300, 301)).T, values(140_001, "int16")[::2]]
        return [tied, tied, *odd, values(3), values(20_000, "complex128"), values(70_000, ">i4")]

    for got in by_every_call(comm, make):
        assert got[0] is got[1]
        for array, expected in zip(got, make(), strict=True):
            assert np.array_equal(array, expected)
            assert array.flags.writeable and array.flags.aligned
        for array in got[1:]:
            array[...] = 1
            assert not any(np.shares_memory(array, each) for each in got if each is not array)


@pytest.mark.ranks(2)
def test_a_ranks_own_large_array_comes_back_as_a_copy(comm):
    x = values(70_001, seed=comm.rank)
    assert not np.shares_memory(comm.allgather_object(x)[comm.rank], x)
    future = comm.submit(comm.recv_object, comm.rank)
    comm.send_object({"x": x}, comm.rank)
    assert np.array_equal(future.result()["x"], x)
    assert not np.shares_memory(future.result()["x"], x)


@pytest.mark.ranks(2)
def test_functions_and_classes_that_no_peer_could_import(comm):
    def make():
        @dataclass
        class Settings:
            rate: float
            weights: np.ndarray

        offset = 10 * comm.rank
        return Settings(0.5 + comm.rank, values(70_001)), lambda x: x + offset

    for settings, function in by_every_call(comm, make):
        assert (type(settings).__name__, settings.rate, function(1)) == ("Settings", 1.5, 11)
        assert np.array_equal(settings.weights, values(70_001))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.ranks(2)
def test_an_object_that_cannot_be_loaded_leaves_the_ranks_in_step(comm):
    if comm.rank:
        comm.broadcast_object(Unloadable(), root=1)
        comm.send_object(Unloadable(), 0)
        comm.send_object("next", 0)
    else:
        with pytest.raises(ValueError, match="no number"):
            comm.broadcast_object(None, root=1)
        with pytest.raises(ValueError, match="no number"):
            comm.recv_object(1)
        assert comm.recv_object(1) == "next"
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_recv_never_unpickles_and_recv_object_takes_no_array(comm):
    if comm.rank:
        with pytest.raises(TypeError, match=r"^send_object on rank 1: .*pickle"):
            comm.send_object(threading.Lock(), 0)
        comm.send_object(Unloadable(), 0, tag=1)
        comm.send(np.frombuffer(pickle.dumps("text"), "uint8"), 0, tag=2)
        return
    for out in (None, np.zeros(3)):
        with pytest.raises(TypeError, match=r"sent an object.*kept.*recv_object"):
            comm.recv(1, tag=1, out=out)
    with pytest.raises(TypeError, match=r"sent an array.*kept"):
        comm.recv_object(1, tag=2)
    assert comm.recv(1, tag=2).tobytes() == pickle.dumps("text")
    assert comm.probe() == (1, 1, None, None)
    assert comm.recv_object(None) is comm.send_object(1, None) is None


@pytest.mark.ranks(2)
def test_bad_lists_and_different_roots(comm):
    for objs, error, words in (
        ([1], ValueError, "objs has 1 items"),
        (None, TypeError, "objs is None"),
        ([1, threading.Lock()], TypeError, "pickle"),
    ):
        with pytest.raises(MismatchError if comm.rank else error, match=words):
            comm.scatter_object(objs)
    for call in (comm.scatter_object, comm.gather_object, comm.broadcast_object):
        with pytest.raises(MismatchError, match=r"(?s)root=0.*root=1"):
            call([1, 2], root=comm.rank)
    with pytest.raises(MismatchError):
        comm.gather_object(1) if comm.rank else comm.allgather_object(1)
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_arrays_of_any_shape_inside_objects_keep_it(comm):
    def arrays(rank):
        frozen = np.arange(5.0) + rank
        frozen.flags.writeable = False
        return [np.array(rank + 0.5), np.zeros((0, 3), "int8"), frozen, np.eye(2, 3).T * rank]

    for rank, received in enumerate(comm.allgather_object(arrays(comm.rank))):
        for got, expected in zip(received, arrays(rank), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert got.flags.writeable == expected.flags.writeable


@pytest.mark.only_on("shm")
def test_large_arrays_of_any_dtype_stay_out_of_the_pickle(comm):
    numbers = np.arange(200 * 301).reshape(200, 301)
    for dtype in (ml_dtypes.bfloat16, "M8[s]", ">m8[ns]", "i2,f4"):
        for x in (numbers.astype(dtype), numbers.astype(dtype).T):
            assert any(np.shares_memory(np.asarray(part), x) for part in dumps(x))
            got = comm.allgather_object([x, x[:1, :2].copy(), x[::2]])[comm.rank - 1]
            for array, expected in zip(got, (x, x[:1, :2], x[::2]), strict=True):
                assert np.array_equal(array, expected) and array.flags.writeable
            assert (got[0].dtype, got[0].strides) == (x.dtype, x.strides)
