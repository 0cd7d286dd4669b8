"""Lists, tuples and dicts of arrays and numbers."""

from collections import OrderedDict, namedtuple
from datetime import date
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


@pytest.mark.ranks(1, 3)
def test_gathers_join_each_leaf(comm):
    def batch(rank, rows):
        ids = column(values((rows, 2), "int16", rank))
        return {"ids": ids, "more": (values((rows * 9001, 3), seed=rank), [values((2, 1), "u1")])}

    for options, join, rows in (
        ({}, np.concatenate, [2, 0, 5, 1]),
        ({"axis": -1}, partial(np.concatenate, axis=-1), [2] * 4),
        ({"axis": 1, "stack": True}, partial(np.stack, axis=1), [2] * 4),
    ):
        batches = [batch(rank, rows[rank]) for rank in range(comm.size)]
        expected, x = leafwise(lambda *xs, join=join: join(xs), *batches), batches[comm.rank]
        assert_same_tree(comm.allgather(x, **options), expected)
        assert_same_tree(comm.gather(x, **options), expected if comm.rank == 0 else None)
        out = leafwise(lambda leaf: column(np.zeros_like(leaf)), expected)
        assert comm.allgather(x, out=out, **options) is out
        assert_same_tree(out, expected)


@pytest.mark.host_only("numbers are never on a GPU")
@pytest.mark.ranks(2)
def test_gathers_match_keys_and_make_arrays_of_numbers(comm):
    items = [("loss", [1, 0.5][comm.rank]), ("n", comm.rank), ("x", np.full(comm.rank + 1, 7))]
    expected = {"loss": np.array([1, 0.5]), "n": np.array([0, 1]), "x": np.full(3, 7)}
    x = dict(items[:: 1 - 2 * comm.rank])
    assert_same_tree(comm.allgather(x), {key: expected[key] for key in x})
    for odd in ({"a": np.ones((1, 3))}, {"b": np.ones((1, 2))}, {"a": np.ones((1, 2), "f4")}):
        with pytest.raises(MismatchError, match=r"x\['a'\]"):
            comm.allgather(odd if comm.rank else {"a": np.ones((4, 2))})
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_a_leaf_may_be_none_if_it_is_on_all_ranks(comm):
    def grads(array):
        return {"frozen": None, "w": [None, array, (None,)]}

    inputs = [values(5, seed=rank) for rank in range(2)]
    x = grads(inputs[comm.rank].copy())
    assert_same_tree(comm.allreduce(x), grads(oracle.fold(inputs)))
    assert_same_tree(comm.scan(x), grads(oracle.scan(inputs, comm.rank)))
    assert_same_tree(comm.allgather(x), grads(np.concatenate(inputs)))
    assert_same_tree(comm.broadcast(None if comm.rank else x), grads(inputs[0]))
    assert comm.allreduce([None]) == comm.allgather([None]) == [None]
    for call in (comm.allreduce, comm.allgather):
        for pair in (([None, inputs[0]], [inputs[0], None]), ([None], [np.ones(0)]), ([None], [])):
            with pytest.raises(MismatchError):
                call(pair[comm.rank])
    with pytest.raises(TypeError, match=r"out\['frozen'\]"):
        comm.allreduce(x, out=x | {"frozen": np.zeros(1)})
    assert comm.allreduce(x, out=x) is x
    assert_same_tree(x, grads(oracle.fold(inputs)))


@pytest.mark.ranks(2)
def test_broadcast_carries_strings(comm):
    def state(rank):
        words = {"name": f"adam é\0\ud800{rank}", "empty": "", "long": "ab" * 70_001 * rank}
        return words | {"w": values(5, seed=rank), "groups": [{"lr": 0.5 + rank, "fused": None}]}

    assert_same_tree(comm.broadcast(state(1) if comm.rank else None, root=1), state(1))
    x = state(comm.rank)
    assert comm.broadcast(x, root=1, out=x) is x
    assert_same_tree(x, state(1))
    for call in (comm.allreduce, comm.allgather):
        with pytest.raises(TypeError, match=r"x\['name'\] is of type str"):
            call({"name": "adam"})


class SameDict(dict):
    def __init__(self, *args, **items):
        super().__init__(*args, **items)
        self.__dict__ = self


class MirroringDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class SlottedDict(dict):
    __slots__ = ("inner", "loss", "w")

    def __init__(self, **items):
        super().__init__(**items)
        for name, value in items.items():
            setattr(self, name, value)


class ForwardingDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@pytest.mark.only_on("shm")
@pytest.mark.parametrize("kind", [SameDict, MirroringDict, SlottedDict, ForwardingDict])
def test_attributes_that_mirror_keys_hold_the_results(comm, kind):
    def metrics(value):
        return kind(loss=value, inner=kind(w=np.array([value])))

    x = metrics(10.0 * comm.rank)
    for op, total in (("avg", 5.0), (np.subtract, -10.0)):
        result = comm.allreduce(x, op)
        assert (type(result), result.loss, result.inner.w.tolist()) == (kind, total, [total])
        assert (x.loss, x["loss"], x.inner.w.tolist()) == (10 * comm.rank,) * 2 + ([x.loss],)
    assert comm.allgather(x).loss.tolist() == [0, 10]
    comm.allreduce(x, "avg", out=x)
    assert (x["loss"], x.loss, x.inner.w.tolist()) == (5, 5, [5])


@pytest.mark.only_on("shm")
def test_named_tuples_whose_fields_differ_are_not_mixed_up(comm):
    swapped_pair = namedtuple("Pair", "second first")
    x = Pair(np.ones(1), np.zeros(1))
    for call in (comm.allreduce, comm.allgather):
        with pytest.raises(MismatchError, match=r"(?s)first, second.*second, first"):
            call([swapped_pair(*x) if comm.rank else x])
    with pytest.raises(ValueError, match="fields"):
        comm.allreduce(x, out=swapped_pair(np.zeros(1), np.zeros(1)))
    result = comm.broadcast(swapped_pair(*x) if comm.rank else x)
    assert (result.first, result.second) == (1, 0)


@pytest.mark.only_on("shm")
def test_broadcast_keeps_values_under_keys_that_print_differently_on_each_rank(comm):
    x = {frozenset({f"a{number}", f"b{number}"}): number for number in range(20)}
    try:
        assert comm.broadcast(None if comm.rank else x) == x
    except (TypeError, MismatchError) as error:
        assert "cannot be sent" in str(error)


@pytest.mark.only_on("shm")
def test_broadcast_takes_a_named_tuple_whose_name_is_no_identifier(comm):
    generic = type("Pair[int]", (Pair,), {})
    assert comm.broadcast(None if comm.rank else generic(1, 2)).second == 2
    assert_usable(comm)


@pytest.mark.only_on("shm")
def test_times_as_keys_are_not_taken_for_numbers(comm):
    for keys in (
        (np.datetime64(5, "ns"), 5),
        (np.timedelta64(5, "ns"), 5),
        (np.datetime64(5, "ns"), np.timedelta64(5, "ns")),
        (np.datetime64(5, "ns"), np.datetime64(5, "ps")),
        (date(2024, 2, 29), date(2024, 3, 1)),
    ):
        with pytest.raises(MismatchError):
            comm.allreduce({keys[comm.rank]: 1.0})
        assert repr(comm.allreduce({keys[0]: 1.0})) == repr({keys[0]: 2.0})
        with pytest.raises(MismatchError if comm.rank else TypeError, match="cannot be sent"):
            comm.broadcast({keys[0]: 1.0})


@pytest.mark.ranks(2)
def test_leaves_of_out_that_share_memory_are_refused(comm):
    x = [values(4, seed=(comm.rank, leaf)) for leaf in range(2)]
    room = np.full(16, 7, "float32")
    for call, length in (
        (comm.allreduce, 4),
        (comm.scan, 4),
        (comm.alltoall, 4),
        (comm.broadcast, 4),
        (comm.allgather, 8),
    ):
        first = room[:length]
        for second in (first, first[::-1], room[length - 1 :][:length], room[::2][:length]):
            out = [first, second] if comm.rank else None
            with pytest.raises(ValueError if comm.rank else MismatchError, match="share memory"):
                call(x, out=out)
            assert (room == 7).all()
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_leaves_of_out_may_be_interleaved_or_tied_as_the_inputs_are(comm):
    inputs = [values((70_001, 3), seed=rank) for rank in range(2)]
    x, room = inputs[comm.rank].copy(), np.zeros_like(inputs[0])
    comm.allreduce(list(x.T), out=list(room.T))
    assert_result(room, oracle.fold(inputs))
    comm.allreduce(list(x.T), out=list(x.T)[::-1])
    assert_result(x, oracle.fold(inputs)[:, ::-1])
    for call, expected in (
        (comm.broadcast, inputs[0]),
        (comm.scan, oracle.scan(inputs, comm.rank)),
        (lambda x, out: comm.allreduce(x, np.subtract, out=out), inputs[0] - inputs[1]),
    ):
        tied = inputs[comm.rank].copy()
        model = {"embedding": tied, "head": tied[:]}
        call(model, out=model)
        assert_result(tied, expected)


@pytest.mark.only_on("shm")
def test_one_container_may_stand_twice_in_out_only_for_the_same_inputs(comm):
    subtract = partial(comm.allreduce, op=np.subtract)
    for call, total in ((comm.allreduce, 2001), (comm.broadcast, 1000), (subtract, -1)):
        out = [{"n": None}] * 2 if comm.rank else None
        with pytest.raises(ValueError if comm.rank else MismatchError, match="share memory"):
            call([{"n": 1}, {"n": 2}], out=out)
        tied = [{"n": 1000 + comm.rank}] * 2
        assert call(tied, out=tied) == [{"n": total}] * 2


@pytest.mark.only_on("shm")
def test_buffers_as_leaves_of_out_are_filled_and_not_replaced(comm):
    x = {"view": np.array([1.0, 2.0]) + comm.rank, "bytes": np.array([1, 5], "uint8")}
    for call, totals in ((comm.allreduce, ([3, 5], [2, 10])), (comm.broadcast, ([1, 2], [1, 5]))):
        behind, raw = np.zeros(2), bytearray(2)
        out = {"view": memoryview(behind), "bytes": raw}
        assert call(x, out=out) is out
        assert (behind.tolist(), list(raw)) == totals
        assert (type(out["view"]), out["bytes"] is raw) == (memoryview, True)
    with pytest.raises(ValueError, match=r"out\['bytes'\] is read-only"):
        comm.allreduce(x, out={"view": np.zeros(2), "bytes": memoryview(bytes(2))})
