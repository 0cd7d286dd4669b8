"""The reduce, elementwise and matrix_multiply layers."""

import itertools

import numpy as np
import pytest

from distops import (
    CollectiveOperation,
    ElementWiseOperation,
    MatrixOperation,
    MismatchError,
    Network,
    ReduceOperation,
)


def numbers(*shape, seed=0):
    """Return small whole floats, on which any order of arithmetic gives the same result."""
    return np.random.default_rng(seed).integers(1, 4, shape).astype("float64")


def assert_gives(net, layer, inputs, wanted):
    net.mark_output(layer, name="y")
    engine = net.build()
    np.testing.assert_array_equal(engine.run(inputs)["y"], wanted, strict=True)
    out = np.zeros((*np.shape(wanted), 2), wanted.dtype)[..., 1]
    assert engine.run(inputs, out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, wanted)


def two_inputs(a_shape, b_shape, a_dtype="float64", b_dtype="float64"):
    net = Network()
    return net, net.add_input("a", a_dtype, a_shape), net.add_input("b", b_dtype, b_shape)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("keep_dims", [False, True])
def test_reduce_over_every_set_of_axes(op, keep_dims):
    x = numbers(2, 3, 4)
    masks = {0: (), 1: (0,), 2: (1,), 3: (0, 1), 4: (-1,), 5: (2, 0), 6: (1, 2), 7: (0, 1, 2)}
    for mask, axes in masks.items():
        for given in (mask, axes):
            net = Network()
            layer = net.add_reduce(net.add_input("x", "float64", x.shape), op, given, keep_dims)
            wanted = getattr(np, op)(x, axes, keepdims=keep_dims)
            assert layer.get_output(0).shape == wanted.shape
            assert_gives(net, layer, {"x": x}, wanted)


def test_reducing_a_dynamic_length_that_turns_out_empty():
    net = Network()
    layer = net.add_reduce(net.add_input("x", "int8", (-1, -1)), "min", 0b01, True)
    assert layer.get_output(0).shape == (1, -1)
    assert_gives(net, layer, {"x": np.zeros((0, 2), "int8")}, np.full((1, 2), 127, "int8"))


UFUNCS = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "sub": np.subtract,
    "div": np.divide, "pow": np.power, "floor_div": np.floor_divide, "and": np.logical_and,
    "or": np.logical_or, "xor": np.logical_xor, "equal": np.equal, "greater": np.greater,
    "less": np.less,
}  # fmt: skip


@pytest.mark.parametrize("op", ElementWiseOperation)
def test_elementwise_broadcasts(op):
    a, b = numbers(4, 1, 5), numbers(3, 1, seed=1)
    if op.name in ("AND", "OR", "XOR"):
        a, b = a > 2, b > 2
    net, x, y = two_inputs((-1, 1, 5), (3, -1), a.dtype, b.dtype)
    layer, wanted = net.add_elementwise(x, y, op), UFUNCS[op.name.lower()](a, b)
    assert (layer.get_output(0).dtype, layer.get_output(0).shape) == (wanted.dtype, (-1, 3, 5))
    assert_gives(net, layer, {"a": a, "b": b}, wanted)


@pytest.mark.parametrize(("op0", "op1"), list(itertools.product(MatrixOperation, repeat=2)))
def test_matrix_multiply_with_all_nine_pairs(op0, op1):
    left, right = ("mk", "km", "k")[op0], ("kn", "nk", "k")[op1]
    kept = (left + right).replace("k", "")
    real, declared = {"m": 2, "k": 3, "n": 4}, {"m": -1, "k": 3, "n": 4}
    a, b = numbers(5, 1, *map(real.get, left)), numbers(6, *map(real.get, right), seed=1)
    net, x, y = two_inputs(
        (-1, 1, *map(declared.get, left)), (6, *map((declared | {"k": -1}).get, right))
    )
    layer = net.add_matrix_multiply(x, op0, y, op1)
    assert layer.get_output(0).shape == (-1, 6, *map(declared.get, kept))
    assert_gives(net, layer, {"a": a, "b": b}, np.einsum(f"...{left},...{right}->...{kept}", a, b))


def test_attributes_can_be_read_and_set():
    net, x, y = two_inputs((3, 3), (3, 3))
    product = net.add_matrix_multiply(x, "none", y, "none")
    mixed = net.add_elementwise(product, y, "sum")
    total = net.add_reduce(mixed, "sum", 1, False)
    assert (product.op0, mixed.op, total.axes, total.keep_dims) == (0, 0, 1, False)
    product.op0, product.op1, mixed.op = "transpose", MatrixOperation.VECTOR, "sub"
    total.op, total.axes, total.keep_dims = "max", [-1], True
    assert product.op0 is MatrixOperation.TRANSPOSE
    assert mixed.op is ElementWiseOperation.SUB
    assert (total.op, total.axes) == (ReduceOperation.MAX, (-1,))
    a, b = numbers(3, 3), numbers(3, 3, seed=1)
    assert_gives(net, total, {"a": a, "b": b}, (b @ a - b).max(-1, keepdims=True))
    plan = str(net.build())
    assert "matrix_multiply TRANSPOSE VECTOR of a, b" in plan
    assert "elementwise SUB" in plan
    assert "reduce MAX axes=(-1,) keep_dims" in plan


@pytest.mark.parametrize(
    ("call", "arguments", "error", "words"),
    [
        ("add_reduce", ("x", "none", 1, False), ValueError, "op is NONE"),
        ("add_reduce", ("x", "sum", 4, False), ValueError, "0b100, which names axis 2"),
        ("add_reduce", ("x", "sum", -1, False), ValueError, r"Pass \(-1,\)"),
        ("add_reduce", ("x", "sum", (0, -2), False), ValueError, "repeats"),
        ("add_reduce", ("x", "sum", (2,), False), ValueError, "2 dimensions"),
        ("add_reduce", ("x", "sum", None, False), TypeError, "axes is None"),
        ("add_reduce", ("x", "sum", 1, "yes"), TypeError, "keep_dims is 'yes'"),
        ("add_reduce", ("flags", "avg", 1, False), TypeError, "input is bool"),
        ("add_elementwise", ("x", "square", "sum"), ValueError, r"\(2, 3\).*\(2, 2\)"),
        ("add_elementwise", ("x", "flags", "sum"), TypeError, "float32.*bool"),
        ("add_elementwise", ("x", "x", "and"), TypeError, "AND"),
        ("add_elementwise", ("x", 2.0, "sum"), TypeError, "input2 .*add_constant"),
        ("add_elementwise", ("x", "x", ReduceOperation.SUM), TypeError, "ElementWiseOperation"),
        ("add_matrix_multiply", ("x", "none", "x", "none"), ValueError, "input0 .*rows of 3"),
        ("add_matrix_multiply", ("x", "none", "flags", "transpose"), TypeError, "input1 .*bool"),
        ("add_matrix_multiply", ("x", "none", "x", "flip"), ValueError, "op1 is 'flip'"),
    ],
)
def test_a_bad_argument_raises_where_the_layer_is_added(call, arguments, error, words):
    net = Network()
    tensors = {
        "x": net.add_input("x", "float32", (2, 3)),
        "square": net.add_input("square", "float32", (2, 2)),
        "flags": net.add_input("flags", "bool", (2, 3)),
    }
    with pytest.raises(error, match=f"^{call}: .*{words}"):
        getattr(net, call)(*(tensors.get(each, each) for each in arguments))


def test_an_attribute_that_does_not_fit_raises_at_build_with_the_layers_line():
    net, x, y = two_inputs((2, 3), (3, 4))
    layer = net.add_matrix_multiply(x, "none", y, "none")
    net.mark_output(layer)
    layer.op1 = "transpose"
    with pytest.raises(ValueError, match=r"added at .*test_arithmetic_layers.py:\d+.*columns of 4"):
        net.build()


@pytest.mark.ranks(1, 2, 3)
def test_a_sharded_product_for_batches_of_any_length(comm):
    weights = numbers(20, 6).astype("float32")
    shard = np.array_split(weights, comm.size)[comm.rank]
    net = Network()
    x = net.add_input("x", "float32", (-1, len(shard)))
    w = net.add_constant(shard.shape, shard).get_output(0)
    part = net.add_matrix_multiply(x, "none", w, "none").get_output(0)
    total = net.add_dist_collective(
        part, CollectiveOperation.ALL_REDUCE, ReduceOperation.SUM, -1, None
    )
    net.mark_output(total.get_output(0), name="y")
    engine = net.build(comm)
    assert engine.outputs["y"] == (np.float32, (-1, 6))
    for rows in (3, 0, 50):
        batch = numbers(rows, 20, seed=rows).astype("float32")
        y = engine.run({"x": np.array_split(batch, comm.size, 1)[comm.rank]})["y"]
        np.testing.assert_array_equal(y, batch @ weights, strict=True)


def test_dynamic_lengths_that_do_not_fit_on_one_rank_stop_both(comm):
    net, x, y = two_inputs((-1,), (-1,))
    total = net.add_dist_collective(net.add_elementwise(x, y, "sum"), "all_reduce", "sum")
    net.mark_output(total, name="y")
    engine, out = net.build(comm), np.zeros(2)
    with pytest.raises(ValueError if comm.rank else MismatchError, match=r"\(2,\).*\(3,\)"):
        engine.run({"a": np.ones(2), "b": np.ones(2 + comm.rank)}, out={"y": out})
    assert not out.any()
    assert engine.run({"a": np.array([1.0, 2]), "b": np.ones(1)})["y"].tolist() == [4, 6]
