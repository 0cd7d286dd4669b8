"""Lists, tuples and dicts of arrays and numbers."""

from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, assert_usable
from support.inputs import column, swapped, values

from distops import MismatchError

Pair = namedtuple("Pair", "first second")


def model(rank):
    return {
        "layers": [
            (values((3, 4), seed=rank), column(values(5, "float16", rank))),
            (swapped(values((2, 2), "float64", rank)), values((0, 3), seed=rank)),
        ],
        "odd bytes": values(3, "int8", rank),
        "large": values(300_001, seed=rank),
        "0-d": values((), "int64", rank),
        7: {"loss": rank + 0.25, "scale": np.float32(rank + 2), "nothing": [], "none": {}},
    }


def leafwise(function, *trees):
    first = trees[0]
    if isinstance(first, dict):
        return {key: leafwise(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(leafwise(function, *items) for items in zip(*trees, strict=True))
    return function(*trees)


def folded(trees, op="sum"):
    def fold(*leaves):
        result = oracle.fold([np.asarray(leaf) for leaf in leaves], op)
        return result if isinstance(leaves[0], np.ndarray) else type(leaves[0])(result)

    return leafwise(fold, *trees)


def assert_same_tree(actual, expected, path="x"):
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same_tree(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_tree(*pair, f"{path}[{index}]")
    elif isinstance(expected, np.ndarray):
        assert_result(actual, expected, path)
    else:
        assert actual == expected, path


@pytest.mark.ranks(1, 2, 3)
def test_reductions_return_the_same_structure(comm):
    models, root = [model(rank) for rank in range(comm.size)], comm.size - 1
    x = model(comm.rank)
    for op in oracle.OPERATIONS:
        expected = folded(models, op)
        assert_same_tree(comm.allreduce(x, op), expected)
        assert_same_tree(comm.reduce(x, op, root=root), expected if comm.rank == root else None)
    assert_same_tree(x, models[comm.rank])


@pytest.mark.ranks(1, 3)
def test_broadcast_brings_the_roots_structure(comm):
    root = comm.size - 1
    source = model(root) | {"names": np.array(["a", "bcd"]), "step": 3, "done": False}
    expected = source | folded([model(root)], "max")
    for other in (None, model(comm.rank), [1, 2], np.zeros(3)):
        result = comm.broadcast(source if comm.rank == root else other, root=root)
        assert_same_tree(result, expected)


@pytest.mark.ranks(2)
def test_dicts_are_matched_by_key_not_by_order(comm):
    items = [("a", np.array([1, 2])), ("b", np.array([10, 20])), (3, np.array([0.5]))]
    result = comm.allreduce(dict(items[::-1] if comm.rank else items))
    assert {key: x.tolist() for key, x in result.items()} == {"a": [2, 4], "b": [20, 40], 3: [1]}


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_empty_structures_and_subclasses_come_back_as_they_went(comm):
    for x in ([], (), {}, [[], {"a": ()}]):
        assert_same_tree(comm.allreduce(x), x)
        assert_same_tree(comm.broadcast(None if comm.rank else x), x)
    assert_same_tree(comm.allreduce(Pair(1, OrderedDict(b=2, a=3))), Pair(2, OrderedDict(b=4, a=6)))


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_python_numbers_in_a_structure_follow_the_rules_for_numbers(comm):
    x = {"mixed": [1, 0.5][comm.rank], "count": 2**60 + comm.rank}
    assert_same_tree(comm.allreduce(x), {"mixed": 1.5, "count": 2**61 + 1})
    assert_same_tree(comm.allreduce([comm.rank, np.int32(comm.rank)], "avg"), [0.5, np.int32(0)])


@pytest.mark.long_on_gpus
@pytest.mark.ranks(2)
def test_thousands_of_leaves(comm):
    trees = [{f"w{i}": np.arange(i % 5) + i * rank for i in range(3000)} for rank in (1, 2)]
    assert_same_tree(comm.allreduce(trees[comm.rank]), folded(trees))
    assert_same_tree(comm.broadcast(None if comm.rank else trees[0]), trees[0])


@pytest.mark.ranks(1, 3)
def test_out_mirrors_the_structure(comm):
    def tree(rank):
        return {
            "w": [values((4, 3), seed=rank), column(values(5, "int16", rank))],
            "loss": rank + 0.5,
        }

    total = folded([tree(rank) for rank in range(comm.size)])
    for name, expected in (("allreduce", total), ("reduce", total), ("broadcast", tree(0))):
        x = tree(comm.rank)
        for out in (tree(9), {"loss": None, "w": [None, np.zeros(5, "int16")]}, x):
            given = list(out["w"])
            result = getattr(comm, name)(x, out=out)
            if name == "reduce" and comm.rank:
                assert result is None
                assert_same_tree(x, tree(comm.rank))
                continue
            assert_same_tree({key: result[key] for key in expected}, expected, name)
            for leaf, target in zip(result["w"], given, strict=True):
                assert target is None or leaf is target


@pytest.mark.ranks(2)
def test_out_leaves_may_be_other_leaves_of_the_input(comm):
    for length in (3, 200_000):
        trees = [[values(length, seed=(rank, leaf)) for leaf in range(2)] for rank in range(2)]
        for name, expected in (("allreduce", folded(trees)), ("broadcast", trees[0])):
            x = [leaf.copy() for leaf in trees[comm.rank]]
            getattr(comm, name)(x, out=x[::-1])
            assert_same_tree(x[::-1], expected, name)


@pytest.mark.ranks(2)
def test_one_array_twice_is_reduced_once_in_place(comm):
    for length in (3, 200_000):
        tied = np.arange(length) + comm.rank
        comm.allreduce([tied, tied], out=[tied, tied])
        assert_result(tied, 2 * np.arange(length) + 1)


def nested(depth, leaf):
    for level in range(depth):
        leaf = [[leaf], {"k": leaf}, (leaf,)][level % 3]
    return leaf


@pytest.mark.host_only("no array moves")
def test_structures_work_up_to_the_limit_of_depth(comm):
    total = comm.size * (comm.size + 1) // 2
    assert comm.allreduce(nested(100, comm.rank + 1)) == nested(100, total)
    assert comm.broadcast(None if comm.rank else nested(100, 7)) == nested(100, 7)
    twice = [comm.rank + 1]
    assert comm.allreduce([twice, [twice]]) == [[total], [[total]]]


@pytest.mark.host_only("no array moves")
def test_deeper_ones_and_those_that_hold_themselves_are_refused(comm):
    loop, table = [np.ones(2)], {"w": 1.0}
    loop += [loop, loop]
    table["again"] = (table,)
    for bad, words in [
        (nested(101, 1.0), "is nested more than 100 deep"),
        (nested(100_000, 1.0), "is nested more than 100 deep"),
        (loop, "that list holds itself"),
        (table, "that dict holds itself"),
    ]:
        x, out = (None, None) if comm.rank else (bad, bad)
        for name, call in [
            ("x", partial(comm.allreduce, x or [1.0])),
            ("x", partial(comm.allreduce, x or [1.0], out=out)),
            ("x", partial(comm.reduce, x or [1.0], root=1)),
            ("x", partial(comm.broadcast, x)),
            ("out", partial(comm.allreduce, [1.0], out=out)),
            ("out", partial(comm.alltoall, [1.0] * comm.size, out=out)),
        ]:
            with pytest.raises(
                MismatchError if comm.rank else ValueError, match=f": {name}.*{words}"
            ):
                call()
    with pytest.raises(MismatchError if comm.rank else ValueError, match="too deep to be pickled"):
        comm.broadcast_object(nested(100_000, 1.0))
    assert_usable(comm)
