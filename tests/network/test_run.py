"""What `engine.run` takes and returns."""

import numpy as np
import pytest

from distops import CollectiveOperation, Network


def sum_and_max(comm=None):
    net = Network()
    x = net.add_input("x", "float32", (-1, 2))
    net.mark_output(net.add_dist_collective(x, "all_reduce", "sum"), name="sum")
    net.mark_output(net.add_dist_collective(x, "all_reduce", "max"), name="max")
    return net.build(comm)


def block(rank):
    return np.arange(4, dtype="float32").reshape(2, 2) + 10 * rank


@pytest.mark.parametrize("name", ["sum", "max"])
def test_out_may_be_the_input(comm, name):
    x = block(comm.rank)
    results = sum_and_max(comm).run({"x": x}, out={name: x})
    assert results[name] is x
    np.testing.assert_array_equal(results["sum"], block(0) + block(1))
    np.testing.assert_array_equal(results["max"], block(1))


@pytest.mark.parametrize("operation", CollectiveOperation)
def test_layouts_do_not_change_results(comm, operation):
    net = Network()
    op = "sum" if "REDUCE" in operation.name else "none"
    x = net.add_input("x", "float32", (2, 2))
    net.mark_output(net.add_dist_collective(x, operation, op, 1), name="y")
    engine = net.build(comm)
    want = engine.run({"x": block(comm.rank)})["y"]
    out = np.full((2, 2 * len(want)), -1, "float32").T[::-2]
    engine.run({"x": block(comm.rank).astype(">f4", order="F")}, out={"y": out})
    np.testing.assert_array_equal(out, want)


def test_results_share_no_memory():
    net = Network()
    x = net.add_input("x", "float32", (2, 2))
    total = net.add_dist_collective(x, "all_reduce", "sum")
    for name, tensor in {"x": x, "a": total, "b": total}.items():
        net.mark_output(tensor, name=name)
    engine, given = net.build(), block(1)
    arrays = [given, *engine.run({"x": given}).values(), *engine.run({"x": given}).values()]
    for array in arrays:
        array += 1
    np.testing.assert_array_equal(arrays, [block(1) + 1] * 7)


def test_torch_in_gives_torch_out():
    import torch

    out = torch.zeros(2, 2)
    results = sum_and_max().run({"x": torch.from_numpy(block(1))}, out={"max": out})
    assert results["max"] is out
    assert torch.equal(results["sum"], out)
    assert out.tolist() == block(1).tolist()


def test_a_python_number_takes_the_inputs_dtype_if_it_fits():
    net = Network()
    net.mark_output(net.add_input("n", "int8", ()))
    net.mark_output(net.add_input("f", "float16", ()))
    engine = net.build()
    results = engine.run({"n": -3, "f": 0.5})
    assert [(y.dtype, y.item()) for y in results.values()] == [("int8", -3), ("float16", 0.5)]
    assert engine.run({"n": 0, "f": -np.inf})["f"] == -np.inf
    for bad in ({"n": 300, "f": 1}, {"n": 1.5, "f": 1}, {"n": 1, "f": 1j}, {"n": 1, "f": 7e4}):
        with pytest.raises(TypeError, match="but the network takes"):
            engine.run(bad)


SHARED = block(0)


@pytest.mark.parametrize(
    ("inputs", "out", "error", "message"),
    [
        (block(0), None, TypeError, r"Pass a dict .*\['x'\]"),
        ({}, None, ValueError, r"inputs\['x'\] is missing"),
        ({"x": block(0), "z": 1}, None, ValueError, "inputs has 'z'"),
        ({"x": np.ones((2, 2))}, None, TypeError, "float64, but the network takes float32"),
        ({"x": block(0)[0]}, None, ValueError, r"\(2,\), but the network takes \(-1, 2\)"),
        ({"x": block(0)[:, :1]}, None, ValueError, r"shape \(2, 1\)"),
        ({"x": block(0)}, block(0), TypeError, "out is of type ndarray"),
        ({"x": block(0)}, {"y": block(0)}, ValueError, r"outputs are \['sum', 'max'\]"),
        ({"x": block(0)}, {"sum": block(0)[:1]}, ValueError, r"out\['sum'\] has shape \(1, 2\)"),
        ({"x": block(0)}, {"sum": SHARED, "max": SHARED.T}, ValueError, "share memory"),
    ],
)
def test_bad_arguments(inputs, out, error, message):
    with pytest.raises(error, match=f"^engine.run on rank 0: .*{message}"):
        sum_and_max().run(inputs, out=out)


def test_an_engine_describes_itself(comm):
    net = Network()
    net.add_input("x", "float16", (-1, 3))
    bias = net.add_constant((4,), np.ones(4, "int8"))
    net.mark_output(net.add_dist_collective(bias, "gather", "none", 1), name="y")
    engine = net.build(comm)
    assert engine.inputs == {"x": (np.float16, (-1, 3))}
    assert (engine.outputs["y"].dtype, engine.outputs["y"].shape) == (np.int8, (8,))
    lines = (" ".join(line.split()) for line in str(engine).splitlines())
    title, given, constant, step, output, totals = lines
    assert totals == "Steps: 1. Exchanges: 1, of 4 B. Buffers: 0."
    assert title == f"Engine on rank {comm.rank} of 2"
    assert (given, constant) == ("input x float16 (-1, 3)", "constant constant_0:0 int8 (4,)")
    assert "int8 (8,) 4 B -> 8 B GATHER root=1 groups=[0, 1] of constant_0:0" in step
    assert "test_run.py:" in step
    assert output == "output y int8 (8,) dist_collective_1:0"


def test_layers_that_differ_only_in_the_sign_of_a_zero_keep_their_own_kernels():
    net = Network()
    x = net.add_input("x", "float32", (1,))
    for name, alpha in {"plus": 0.0, "minus": -0.0}.items():
        layer = net.add_activation(x, "leaky_relu")
        layer.alpha = alpha
        net.mark_output(layer, name)
    results = net.build().run({"x": np.array([-1], "float32")})
    assert [np.signbit(y[0]) for y in results.values()] == [True, False]


def test_a_tensor_too_large_for_memory_names_its_layer():
    net = Network()
    repeated = net.add_slice(net.add_input("x", "float32", (1,)), (0,), (1,), (0,))
    repeated.set_input(2, net.add_input("n", "int64", ()))
    net.mark_output(net.add_reduce(net.add_unary(repeated, "neg"), "sum", 1, False), "y")
    engine, x = net.build(), np.ones(1, "float32")
    with pytest.raises(MemoryError, match="layer 'unary_1'"):
        engine.run({"x": x, "n": 2**58})
    assert engine.run({"x": x, "n": 3})["y"] == -3
