"""Shapes that are computed from other shapes or from data, and change from run to run."""

import random
import sys

import numpy as np
import pytest
from support.layers import configured, constant, distinct, on_both_devices, run

from distops import MismatchError, Network


def reshape(net, x, dims):
    layer = net.add_shuffle(x)
    layer.set_input(1, dims)
    return layer.get_output(0)


def head(net, x, rows):
    layer = configured(net.add_slice(x, [0], [0], [1]), axes=[0])
    layer.set_input(2, rows)
    return layer.get_output(0)


def test_fixed_lengths_stay_known_through_shape_arithmetic():
    net = Network()
    x = net.add_input("x", "int32", (-1, 4, 6))
    shape = net.add_cast(net.add_shape(x), "int32")
    scaled = net.add_elementwise(shape, constant(net, [1, 1, 2], "int32"), "floor_div")
    is_three = net.add_elementwise(scaled, constant(net, 3, "int32"), "equal")
    chosen = net.add_select(is_three, constant(net, 2, "int32"), scaled)
    back = net.add_slice(chosen, [2], [2], [-2])
    four = configured(net.add_shuffle(net.add_gather(shape, constant(net, 1), 0)), reshape_dims=[1])
    y = reshape(net, x, net.add_concatenation([back, four, constant(net, [3], "int32")]))
    assert y.shape == (2, -1, 4, 3)
    net.mark_output(y)
    engine = net.build()
    for rows in (1, 5, 2):
        data = distinct(rows, 4, 6)
        np.testing.assert_array_equal(run(engine, x=data)[0], data.reshape(2, rows, 4, 3))


def test_a_placeholder_keeps_the_rest_known_though_it_is_dynamic():
    net = Network()
    x = net.add_input("x", "float32", (-1, -1, 768))
    heads = configured(net.add_shuffle(x), reshape_dims=(0, 0, -1, 64))
    assert heads.get_output(0).shape == (-1, -1, 12, 64)
    heads.reshape_dims = (-1, 64)
    assert heads.get_output(0).shape == (-1, 64)


@on_both_devices
def test_a_cache_that_grows_by_a_row_each_run(device):
    net = Network()
    past, new = net.add_input("past", "int32", (-1, 2)), net.add_input("new", "int32", (1, 2))
    present = net.add_concatenation([past, new])
    length = net.add_gather(net.add_shape(present), constant(net, [0]), 0)
    positions = head(net, constant(net, distinct(100, 1)), length)
    net.mark_output(present)
    net.mark_output(configured(net.add_concatenation([present, positions]), axis=1))
    net.mark_output(length)
    engine = net.build(device=device)
    rows, cache = distinct(40, 2), distinct(0, 2)
    for count in range(1, 41):
        cache, numbered, seen = run(engine, past=cache, new=rows[count - 1 : count])
        np.testing.assert_array_equal(cache, rows[:count])
        assert numbered.tolist() == [[*row, at + 1] for at, row in enumerate(rows[:count].tolist())]
        assert seen.tolist() == [count]


def test_shapes_that_depend_on_data_which_depends_on_such_shapes():
    """The positive elements, sorted, then as many of those as the first says, as a column."""
    net = Network()
    x = net.add_input("x", "int32", (-1,))
    positive = net.add_cast(net.add_elementwise(x, constant(net, 0, "int32"), "greater"), "int32")
    best = net.add_topk(x, "max", 0, 1)
    best.set_input(1, net.add_reduce(positive, "sum", 1, False))
    values = best.get_output(0)
    kept = head(net, values, net.add_gather(values, constant(net, [0]), 0))
    doubled = net.add_elementwise(kept, kept, "sum")
    dims = net.add_concatenation([net.add_shape(kept), constant(net, [1])])
    column = configured(net.add_shuffle(doubled), zero_is_placeholder=False)
    column.set_input(1, dims)
    for tensor in (best.get_output(1), column, dims):
        net.mark_output(tensor)
    engine, rng = net.build(), random.Random(0)
    assert [port.shape for port in engine.outputs.values()] == [(-1,), (-1, 1), (2,)]
    for _ in range(150):
        data = [rng.randint(-3, 4) for _ in range(rng.choice([0, 5, 5, 5, 90]))]
        order = sorted((i for i, v in enumerate(data) if v > 0), key=lambda i: -data[i])
        count = max([0, *data])
        if count > len(order):
            with pytest.raises(ValueError, match=f"reads axis 0 from 0 to {count - 1}"):
                run(engine, x=np.int32(data))
            continue
        results = [result.tolist() for result in run(engine, x=np.int32(data))]
        assert results == [order, [[2 * data[i]] for i in order[:count]], [count, 1]]


@on_both_devices
def test_a_constant_takes_the_shape_that_an_input_holds(device):
    net = Network()
    dims = net.add_input("dims", "int64", (2,))
    y = reshape(net, constant(net, distinct(12)), dims)
    net.mark_output(net.add_concatenation([y, y]))
    engine = net.build(device=device)
    for shape in ([3, 4], [3, 4], [-1, 2], [3, 4]):
        wanted = np.tile(distinct(12).reshape(shape), (2, 1))
        np.testing.assert_array_equal(run(engine, dims=shape)[0], wanted, strict=True)


def test_a_shape_that_does_not_fit_cites_the_line_and_spoils_nothing():
    net = Network()
    x, dims = net.add_input("x", "int32", (-1,)), net.add_input("dims", "int64", (2,))
    layer, line = net.add_shuffle(net.add_elementwise(x, x, "sum")), sys._getframe().f_lineno
    layer.set_input(1, dims)
    net.mark_output(layer, "y")
    engine, out = net.build(), np.zeros((2, 3), "int32")
    message = rf"engine\.run on rank 0: .*test_shapes\.py:{line}\): reshape_dims is \(2, 3\)"
    for _ in range(2):
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                engine.run({"x": distinct(5), "dims": np.array([2, 3])}, out={"y": out})
        assert not out.any()
        assert run(engine, x=distinct(6), dims=[2, 3])[0].tolist() == [[2, 4, 6], [8, 10, 12]]


@pytest.mark.ranks(2)
def test_a_shape_that_the_ranks_agree_on_feeds_the_next_collective(comm):
    net = Network()
    x, wish = net.add_input("x", "int32", (-1,)), net.add_input("wish", "int64", (1,))
    part = head(net, x, net.add_dist_collective(wish, "all_reduce", "max"))
    joined = net.add_dist_collective(part, "all_gather", "none")
    net.mark_output(joined)
    net.mark_output(net.add_shape(joined))
    engine, rows = net.build(comm), distinct(2, 4)
    for wishes in ((1, 3), (2, 0), (0, 0), (4, 4)):
        values, shape = run(engine, x=rows[comm.rank], wish=[wishes[comm.rank]])
        assert values.tolist() == rows[:, : max(wishes)].ravel().tolist()
        assert shape.tolist() == [2 * max(wishes)]
        # Too short on rank 1 alone, which finds out between the two collectives.
        with pytest.raises((MismatchError, ValueError)[comm.rank], match="reads axis 0"):
            run(engine, x=rows[0, : 4 - comm.rank], wish=[4])


def random_layer(net, rng, a, b):
    """Return a layer on two square tensors of one size, and NumPy's way to its square result."""
    shape, count = net.add_shape(a), net.add_gather(net.add_shape(b), constant(net, [0]), 0)
    kind = rng.randrange(8)
    if kind == 0:
        return configured(net.add_shuffle(a), first_transpose=(1, 0)), lambda a, b: a.T
    if kind == 1:
        flat = configured(net.add_shuffle(a), reshape_dims=(-1,))
        return reshape(net, flat, shape), lambda a, b: a
    if kind == 2:
        rolled = configured(net.add_slice(a, (1, 0), (), (1, 1)), mode="wrap")
        rolled.set_input(2, shape)
        return rolled, lambda a, b: np.roll(a, -1, 0)
    if kind == 3:
        odd = configured(net.add_slice(net.add_concatenation([a, b]), [1], [], [2]), axes=[0])
        odd.set_input(2, count)
        return odd, lambda a, b: np.vstack([a, b])[1::2]
    if kind == 4:
        best = net.add_topk(a, "min", 1, 2)
        best.set_input(1, count)
        return best.get_output(0), lambda a, b: np.sort(a)
    if kind == 5:
        less = net.add_elementwise(a, b, "less")
        return net.add_select(less, b, a), np.maximum
    if kind == 6:
        return net.add_cast(net.add_cast(a, "int8"), "int32"), lambda a, b: (a + 128) % 256 - 128
    return net.add_elementwise(a, b, "sum"), np.add


@pytest.mark.parametrize("seed", range(8))
def test_views_outlive_the_reuse_of_buffers_as_sizes_change(seed):
    rng, net = random.Random(seed), Network()
    x = net.add_input("x", "int32", (-1, -1))
    cut = net.add_slice(x, (0, 0), (), (1, 1))
    cut.set_input(2, net.add_input("size", "int64", (2,)))  # so that sizes come from data
    tensors, recipes = [x, cut if seed % 2 else x], []
    for _ in range(25):
        a, b = (rng.randrange(max(0, len(tensors) - 6), len(tensors)) for _ in range(2))
        layer, oracle = random_layer(net, rng, tensors[a], tensors[b])
        tensors.append(layer)
        recipes.append((oracle, a, b))
    marked = [*rng.sample(range(2, len(tensors) - 1), 3), len(tensors) - 1]
    for at in marked:
        net.mark_output(tensors[at])
    engine = net.build()
    for turn, size in enumerate((3, 3, 12, 1, 40, 12, 3)):
        arrays = [np.random.default_rng(turn).integers(-500, 500, (size, size), "int32")] * 2
        for oracle, a, b in recipes:
            arrays.append(oracle(arrays[a], arrays[b]))
        for at, result in zip(marked, run(engine, x=arrays[0], size=[size] * 2), strict=True):
            np.testing.assert_array_equal(result, arrays[at], strict=True)
