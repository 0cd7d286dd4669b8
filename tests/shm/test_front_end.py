"""The front end: methods, their arguments, nested inputs and the memory of results."""

import copy
import inspect
import pickle
import weakref

import cloudpickle
import numpy as np
import pytest
from support.collectives import assert_result
from support.inputs import values

import distops
from distops import Communicator

LATE = 2 << 10  # the most bytes of a result whose array is made during the call
LARGE = 64 << 10  # the bytes from which results have an allocator of their own


def test_methods_keep_their_names_docstrings_and_signatures():
    assert Communicator.scan.__name__ == "scan"
    assert Communicator.scan.__doc__.startswith("Return the fold")
    parameters = "(x, op='sum', *, exclusive=False, out=None)"
    assert str(inspect.signature(Communicator.scan)) == parameters


def test_methods_are_pickled_and_copied_as_functions_are():
    method = Communicator.barrier
    assert pickle.loads(pickle.dumps(method)) is method
    assert pickle.loads(cloudpickle.dumps(method)) is method
    assert copy.deepcopy(method) is method


@pytest.mark.ranks(2)
def test_arguments_may_be_given_as_to_any_method(comm):
    x, out = np.array([1, 5]) + comm.rank, np.zeros(2, int)
    assert comm.allreduce(x).tolist() == [3, 11]
    assert comm.allreduce(out=out, op="max", x=x) is out
    assert out.tolist() == [2, 6]
    assert Communicator.allreduce(comm, x, "min").tolist() == [1, 5]
    assert comm.allgather(x, stack=True).tolist() == [[1, 5], [2, 6]]
    assert list(inspect.signature(comm.broadcast).parameters) == ["x", "root", "out"]


@pytest.mark.ranks(2)
def test_python_rejects_wrong_calls_and_reads_computed_keywords(comm):
    x = np.array([1, 5]) + comm.rank
    for args, keywords, message in (
        ((), {}, "missing 1 required"),
        ((x, "sum", x), {}, "positional arguments but 4"),
        ((x, "sum"), {"op": "max"}, "multiple values for argument 'op'"),
        ((x,), {"root": 0}, "unexpected keyword argument 'root'"),
    ):
        with pytest.raises(TypeError, match=message):
            comm.allreduce(*args, **keywords)
    assert comm.allreduce(x, **{"OP".lower() if comm.rank else "op": "max"}).tolist() == [2, 6]


def arrays(rank):
    dtypes = ["int8", "float32", "float16", "complex128", "float32", "int8", "float64"]
    shapes = [3, (2, 5), 7, (), 40_001, (0, 2), 1]
    return [values(*each, (rank, i)) for i, each in enumerate(zip(shapes, dtypes, strict=True))]


def tree(leaves, rank):
    a, b, c, d, e, f, g = leaves
    items = [
        ("layer.1.weight", a),
        ("layer.2.weight", [b, (c, {})]),
        (-1, d),
        ("é€", {0: e, "0": f}),
    ]
    items.append(("", (g,)))
    return dict(items[rank:] + items[:rank])


def leaves_of(x):
    b, (c, _) = x["layer.2.weight"]
    return [x["layer.1.weight"], b, c, x[-1], x["é€"][0], x["é€"]["0"], x[""][0]]


@pytest.mark.ranks(1, 2, 3)
def test_a_tree_gives_what_its_leaves_would_in_any_order_of_keys(comm):
    expected = [comm.allreduce(leaf) for leaf in arrays(comm.rank)]
    x = tree(arrays(comm.rank), comm.rank)
    for out in (None, tree(arrays(9), 4), x):
        result = comm.allreduce(x, out=out)
        assert list(result) == list(x if out is None else out)
        assert out is None or result is out
        assert (type(result["layer.2.weight"]), type(result[""])) == (list, tuple)
        for leaf, total in zip(leaves_of(result), expected, strict=True):
            assert_result(leaf, total)


@pytest.mark.ranks(2)
def test_numbers_in_a_tree_stay_numbers(comm):
    rank = comm.rank
    x = {"loss": 0.25 + rank, "seen": (2**60 + rank, [rank])}
    assert repr(comm.allreduce(x)) == repr({"loss": 1.5, "seen": (2**61 + 1, [1])})
    assert x == {"loss": 0.25 + rank, "seen": (2**60 + rank, [rank])}


@pytest.mark.ranks(2)
def test_trees_of_equal_bytes_that_differ_are_a_mismatch(comm):
    def ones(shape=2, dtype="float32"):
        return np.ones(shape, dtype)

    for pair in (
        ({"weight.1": ones()}, {"weight.2": ones()}),
        ({"a": ones()}, {"b": ones()}),
        ({1: ones()}, {"1": ones()}),
        ({0: ones()}, [ones()]),
        ([ones()], (ones(),)),
        ([ones()], [[ones()]]),
        ([ones()], ones()),
        ([ones(), []], [ones(), {}]),
        ([ones()], [ones(dtype="int32")]),
        ([ones((1, 2))], [ones((2, 1))]),
        ({"a": ones(1), "b": ones(3)}, {"a": ones(3), "b": ones(1)}),
    ):
        x = pair[comm.rank]
        before = repr(x)
        with pytest.raises(distops.MismatchError):
            comm.allreduce(x, out=x)
        assert repr(x) == before


@pytest.mark.ranks(1)
def test_a_tree_is_not_kept_alive(comm):
    x = {"a": [np.ones(3)], "b": (np.ones(2),)}
    result = comm.allreduce(x)
    comm.allreduce(x, out=result)
    watched = [weakref.ref(each) for each in (*x["a"], *x["b"], *result["a"], result["b"][0].base)]
    del x, result
    assert [each() for each in watched] == [None] * 4


@pytest.mark.ranks(1)
def test_large_results_are_ordinary_aligned_arrays_that_share_nothing(comm):
    inputs = [values(LARGE + i % 3, "uint8", i) for i in range(12)]
    for _ in range(2):  # the second round reuses the memory of the first
        results = [comm.allreduce(x) for x in inputs]
        for result, x in zip(results, inputs, strict=True):
            assert_result(result, x)
            assert result.flags.owndata
            assert result.ctypes.data % 64 == 0
        del results
    result = comm.broadcast(inputs[0])
    for length in (3 * LARGE, 10):
        result.resize(length, refcheck=False)
        assert_result(result[:LARGE], inputs[0][:length])
        assert not result[LARGE:].any()
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.ranks(1)
def test_only_a_freed_results_memory_is_reused(comm):
    x = np.zeros(LARGE, "uint8")
    view = comm.allreduce(x)[:]
    address = view.ctypes.data
    other = comm.allreduce(x)
    assert other.ctypes.data != address
    del view
    assert comm.allreduce(x).ctypes.data == address


@pytest.mark.ranks(1, 2, 3)
def test_small_results_are_whole_on_both_sides_of_their_threshold(comm):
    for length in (0, 1, LATE - 1, LATE, LATE + 1):
        inputs = [values(length, "uint8", rank) for rank in range(comm.size)]
        assert_result(comm.allreduce(inputs[comm.rank]), np.sum(inputs, 0, "uint8"))
