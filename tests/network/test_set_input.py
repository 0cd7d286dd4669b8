"""`layer.set_input`: replacing an input, and connecting an optional one."""

import numpy as np
import pytest
from support.layers import configured, constant, distinct, on_both_devices, run

from distops import Network


def test_an_input_is_replaced_by_a_tensor_that_was_added_later():
    net = Network()
    x = net.add_input("x", "int32", (3,))
    first = net.add_elementwise(x, x, "sub")
    last = net.add_shuffle(first)
    net.mark_output(last)
    before = net.build()
    assert last.get_output(0).shape == (3,)
    later = net.add_elementwise(x, constant(net, [[10], [100]], "int32"), "prod")
    first.set_input(0, later)
    assert (first.get_input(0), first.get_input(1)) == (later.get_output(0), x)
    assert last.get_output(0).shape == (2, 3)
    assert run(net.build(), x=distinct(3))[0].tolist() == [[9, 18, 27], [99, 198, 297]]
    assert run(before, x=distinct(3))[0].tolist() == [0, 0, 0]


def test_a_cycle_is_refused_and_leaves_the_network_as_it_was():
    net = Network()
    x = net.add_input("x", "int32", (3,))
    a, b = net.add_shuffle(x), net.add_shuffle(x)
    for index, tensor in ((0, a), (1, net.add_shape(a)), (0, net.add_concatenation([x, a]))):
        with pytest.raises(ValueError, match=r"set_input: .* computed from layer 'shuffle_0'"):
            a.set_input(index, tensor)
    a.set_input(0, b)
    with pytest.raises(ValueError, match="no cycles"):
        b.set_input(0, a)
    a.set_input(0, x)
    b.set_input(0, a)  # no longer a cycle
    assert a.num_inputs == 1
    net.mark_output(b)
    assert run(net.build(), x=distinct(3))[0].tolist() == [1, 2, 3]


def test_optional_inputs_may_come_in_any_order_with_gaps_and_twice():
    net = Network()
    x = net.add_input("x", "int32", (2, 3))
    layer = configured(net.add_slice(x, (0,), (1,), (-1,)), mode="fill")
    given = {5: constant(net, [1]), 2: constant(net, [9]), 4: constant(net, -1, "int32")}
    for index, tensor in given.items():
        layer.set_input(index, tensor)
    layer.set_input(2, constant(net, [3], "int32"))
    assert (layer.num_inputs, layer.get_input(4), layer.get_input(5)) == (6, given[4], given[5])
    with pytest.raises(ValueError, match=r"index is 1, but .* \[0, 2, 4, 5\]"):
        layer.get_input(1)
    layer.start, layer.shape = (1,), (7,)  # the tensor overrides the second
    net.mark_output(layer)
    assert run(net.build(), x=distinct(2, 3))[0].tolist() == [[2, 1, -1], [5, 4, -1]]


@on_both_devices
def test_axes_and_a_fill_value_that_change_from_run_to_run(device):
    net = Network()
    layer = net.add_slice(net.add_input("x", "int32", (2, 2)), (1,), (2,), (1,))
    layer.mode = "fill"
    layer.set_input(4, net.add_input("fill", "int32", ()))
    layer.set_input(5, net.add_input("axes", "int64", (1,)))
    net.mark_output(layer)
    engine, x = net.build(device=device), distinct(2, 2)
    assert run(engine, x=x, axes=[0], fill=np.int32(8))[0].tolist() == [[3, 4], [8, 8]]
    assert run(engine, x=x, axes=[0], fill=np.int32(9))[0].tolist() == [[3, 4], [9, 9]]
    assert run(engine, x=x, axes=[-1], fill=np.int32(9))[0].tolist() == [[2, 9], [4, 9]]


@pytest.mark.ranks(2)
def test_a_collective_waits_for_an_input_that_was_added_after_it(comm):
    net = Network()
    x = net.add_input("x", "int32", (2,))
    total = net.add_dist_collective(x, "all_reduce", "sum")
    total.set_input(0, net.add_dist_collective(x, "all_gather", "none"))
    net.mark_output(total)
    assert run(net.build(comm), x=distinct(2, 2)[comm.rank])[0].tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("index", "make", "error", "message"),
    [
        (2, lambda net: constant(net, [1]), ValueError, r"index is 2, but .* are \[0, 1\]"),
        (-1, lambda net: constant(net, [1]), ValueError, "index is -1"),
        (1, lambda net: (2, 3), TypeError, "tensor is of type tuple"),
        (1, lambda net: constant(Network(), [1]), ValueError, "another network"),
    ],
)
def test_bad_arguments(index, make, error, message):
    net = Network()
    layer = net.add_shuffle(net.add_input("x", "int32", (6,)))
    with pytest.raises(error, match=f"set_input: .*{message}"):
        layer.set_input(index, make(net))


@pytest.mark.parametrize(
    ("kind", "index", "dtype", "shape", "error", "message"),
    [
        ("shuffle", 1, "float32", (2,), TypeError, "reshape_dims has dtype float32"),
        ("shuffle", 1, "int64", (-1,), ValueError, "its length must be known at build"),
        ("shuffle", 1, "int64", (2, 1), ValueError, "must be a vector"),
        ("topk", 1, "int32", (2,), ValueError, "Pass a single integer"),
        ("slice", 4, "int32", (), ValueError, "mode is STRICT_BOUNDS"),
        ("pad", 4, "int64", (), TypeError, "fill value has dtype int64"),
        ("pad", 4, "int32", (2,), ValueError, "Pass a single element"),
    ],
)
def test_a_tensor_that_does_not_suit_raises_at_build(kind, index, dtype, shape, error, message):
    net = Network()
    x = net.add_input("x", "int32", (6,))
    layer = {
        "shuffle": net.add_shuffle(x),
        "topk": net.add_topk(x, "max", 1, 1),
        "slice": net.add_slice(x, [0], [1], [1]),
        "pad": configured(net.add_slice(x, [0], [1], [1]), mode="fill"),
    }[kind]
    layer.set_input(index, net.add_input("given", dtype, shape))
    net.mark_output(layer.get_output(0))
    with pytest.raises(error, match=rf"'{layer.name}' .*test_set_input\.py:\d+\): .*{message}"):
        net.build()
