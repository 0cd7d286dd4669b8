"""Putting a network together, and what is refused before any rank is met."""

import inspect

import numpy as np
import pytest

from distops import CollectiveOperation, DataType, ElementWiseOperation, Network

REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
MOVING = ["all_gather", "broadcast", "all_to_all", "gather", "scatter"]


@pytest.fixture
def net():
    return Network()


@pytest.fixture
def x(net):
    return net.add_input("x", "float32", (6, -1))


@pytest.mark.parametrize("operation", REDUCING)
def test_reducing_collectives_refuse_none(net, x, operation):
    with pytest.raises(ValueError, match=f"^add_dist_collective: .*{operation.upper()} is NONE"):
        net.add_dist_collective(x, operation, "none", 0)


@pytest.mark.parametrize("operation", MOVING)
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "avg"])
def test_moving_collectives_take_only_none(net, x, operation, op):
    with pytest.raises(ValueError, match=r"does not reduce. Pass ReduceOperation.NONE"):
        net.add_dist_collective(x, operation, op, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("allreduse", "sum"), ValueError, "'allreduse'.*all_reduce"),
        (("all_reduce", ElementWiseOperation.SUM), TypeError, "not a member of ReduceOperation"),
        (("broadcast", "none"), ValueError, "root is -1, but BROADCAST needs a root"),
        (("gather", "none", 0.0), TypeError, "root is 0.0"),
        (("reduce", "sum", 0, [2, 1]), ValueError, r"root is 0, which is not in groups \[2, 1\]"),
        (("all_reduce", "sum", -1, [0, 0]), ValueError, "each once"),
        (("all_reduce", "sum", -1, [0, -1]), ValueError, r"groups is \[0, -1\]"),
        (("all_reduce", "sum", -1, [[0, 1], [2]]), TypeError, r"groups\[0\] is \[0, 1\]"),
        (("all_reduce", "sum", -1, {0, 1}), TypeError, "list or tuple"),
        (("all_to_all", "none", -1, range(4)), ValueError, "divide evenly among 4 ranks"),
        (("all_reduce", "sum", -1, [0, 1], 3), ValueError, "groupSize is 3"),
        (("all_reduce", "sum", -1, None, 2), ValueError, "groupSize is 2"),
    ],
)
def test_bad_collective_raises_where_added_and_leaves_no_layer(net, x, arguments, error, message):
    with pytest.raises(error, match=f"^addDistCollective: .*{message}"):
        net.addDistCollective(x, *arguments)
    net.mark_output(net.add_constant((), 1.0))
    assert "step 2" not in str(net.build())


@pytest.mark.parametrize(
    ("dtype", "shape", "operation", "op", "error", "message"),
    [
        (bool, (2,), "all_reduce", "avg", TypeError, "is bool, which has no AVG"),
        ("complex64", (2,), "reduce", "max", TypeError, "no order"),
        (DataType.FP8, (2,), "all_reduce", "sum", TypeError, "dtype float8.* does not take"),
        ("int32", (), "scatter", "none", ValueError, "cuts axis 0"),
    ],
)
def test_input_must_suit_the_collective(net, dtype, shape, operation, op, error, message):
    with pytest.raises(error, match=message):
        net.add_dist_collective(net.add_input("x", dtype, shape), operation, op, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: net.add_input("x", "int8", ()), ValueError, "two inputs are named 'x'"),
        (lambda net: net.add_input(3, "int8", ()), TypeError, "add_input: name is 3"),
        (lambda net: net.add_input("y", "flaot", ()), TypeError, "'flaot', which is no dtype"),
        (lambda net: net.add_input("y", object, ()), TypeError, "Python objects"),
        (lambda net: net.add_input("y", "int8", (-2,)), ValueError, r"shape is \(-2,\)"),
        (lambda net: net.add_input("y", "int8", (None,)), TypeError, r"shape\[0\] is None"),
        (lambda net: net.add_constant((2, 2), np.ones(3)), ValueError, "4 elements.*has 3"),
        (lambda net: net.add_constant((-1,), np.ones(3)), ValueError, "no dynamic lengths"),
        (lambda net: net.mark_output(np.ones(3)), TypeError, "add_constant makes one"),
        (lambda net: net.mark_output(Network().add_constant((), 1)), ValueError, "another network"),
        (lambda net: net.add_constant((), 1).get_output(1), ValueError, "get_output: index is 1"),
        (lambda net: net.build(), ValueError, "build on rank 0: .*mark_output"),
        (lambda net: net.build(2), TypeError, "comm is of type int"),
        (lambda net: net.build(device="tpu"), ValueError, "device is 'tpu'"),
    ],
)
def test_bad_arguments(net, x, call, error, message):
    with pytest.raises(error, match=message):
        call(net)


def test_output_names_must_differ(net, x):
    other = net.add_constant((), 1).get_output(0)
    net.mark_output(x, name="y")
    with pytest.raises(ValueError, match="mark_output: two outputs are named 'y'"):
        net.mark_output(other, name="y")
    net.mark_output(other)
    other.name = "y"
    with pytest.raises(ValueError, match="build on rank 0: two outputs are named 'y'"):
        net.build()
    other.name = "z"
    assert list(net.build().outputs) == ["y", "z"]


def test_shapes_follow_attributes_as_they_are_set(net, x):
    gather = net.add_dist_collective(x, CollectiveOperation.kALL_GATHER, "none")
    last = net.add_dist_collective(gather, "all_reduce", "max")
    assert last.get_input(0) == gather.get_output(0) != x
    assert (gather.num_ranks, last.get_output(0).shape) == (None, (-1, -1))
    gather.num_ranks = 3
    assert (gather.num_ranks, last.get_output(0).shape) == (3, (18, -1))
    x.shape = (2, 5)
    assert (last.get_output(0).dtype, last.get_output(0).shape) == (np.float32, (6, 5))
    with pytest.raises(ValueError, match="follows from its layer"):
        last.get_output(0).shape = (1,)


def test_a_mistyped_attribute_is_refused(net, x):
    layer = net.add_dist_collective(x, "all_reduce", "sum")
    with pytest.raises(AttributeError, match=r"no attribute 'num_rank'.*num_ranks"):
        layer.num_rank = 2
    with pytest.raises(TypeError, match=r"layer.num_ranks is '2'"):
        layer.num_ranks = "2"


def test_a_later_attribute_raises_at_build_with_the_layers_line(net):
    layer, line = net.add_constant((4,), np.arange(4)), inspect.currentframe().f_lineno
    layer.name, layer.shape = "bias", (5,)
    total = net.add_dist_collective(layer, "all_reduce", "sum")
    net.mark_output(total, name="y")
    cited = rf"layer 'bias' .*test_builder.py:{line}\): shape \(5,\)"
    with pytest.raises(ValueError, match=cited):
        net.build()
    with pytest.raises(ValueError, match=cited):
        _ = total.get_output(0).shape
    layer.weights = np.arange(5)
    assert net.build().run({})["y"].tolist() == [0, 1, 2, 3, 4]


def test_an_engine_is_unaffected_by_later_changes(net):
    weights = np.arange(6, dtype=">i4").reshape(3, 2).T
    layer = net.add_constant((6,), weights)
    net.mark_output(layer, name="w")
    engine = net.build()
    weights[:] = 0
    layer.weights = np.ones(6)
    engine.run({})["w"][:] = 0
    assert engine.outputs == {"w": (np.dtype("int32"), (6,))}
    assert engine.run({})["w"].tolist() == [0, 2, 4, 1, 3, 5]


def test_a_network_may_be_deeper_than_the_call_stack(net):
    tensor = net.add_input("x", "int32", (2,))
    for _ in range(3000):
        tensor = net.add_dist_collective(tensor, "all_reduce", "sum")
    net.mark_output(tensor, name="y")
    assert net.build().run({"x": np.array([3, 4], "int32")})["y"].tolist() == [3, 4]
