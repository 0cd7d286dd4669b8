"""Reading files, and what is said of models that cannot be taken."""

import sys

import numpy as np
import onnx
import pytest
from support.onnx_models import parse, random

from distops import Network

WEIGHTS = random(3, 4)


def linear():
    return parse("(float[N,3] x) => (float[N,4] y) { y = MatMul(x, w) }", w=WEIGHTS)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="w.data", size_threshold=0)
    return path


def refusal(source):
    with pytest.raises(ValueError, match=r"^from_onnx: ") as caught:
        Network.from_onnx(source)
    return str(caught.value)


@pytest.mark.parametrize("kind", [str, lambda path: path, onnx.load])
def test_external_data_is_read_from_the_models_folder(external, kind):
    x = random(2, 3)
    y = Network.from_onnx(kind(external)).build().run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ WEIGHTS, atol=1e-5)


def test_external_data_that_is_not_there(external):
    data = external.with_name("w.data")
    assert "Pass the model's path" in refusal(onnx.load(external, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-4])
    assert f"external data of {external} is missing or truncated" in refusal(external)
    data.unlink()
    assert "w.data" in refusal(external)


def test_external_data_that_is_a_link(external):
    data = external.with_name("w.data")
    data.symlink_to(data.rename(data.with_name("blob")))  # as in Hugging Face's cache
    assert "or is a link. Copy the whole data file" in refusal(external)


def test_weights_that_are_short_or_sparse():
    model = linear()
    (weights,) = model.graph.initializer
    weights.raw_data = weights.raw_data[:-4]
    assert "initializer 'w': its data does not fit its shape (3, 4)" in refusal(model)
    model.graph.sparse_initializer.add(values=model.graph.initializer.pop())
    assert refusal(model).endswith("initializer 'w': it is sparse. Store it as a dense tensor.")


def test_a_file_cut_anywhere(tmp_path):
    model, path = linear(), tmp_path / "cut.onnx"
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert "truncated or not an ONNX model" in refusal(path)


def test_no_file_and_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        Network.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="from_onnx: path_or_model is of type bytes"):
        Network.from_onnx(linear().SerializeToString())


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"distops\[onnx\]"):
        Network.from_onnx("model.onnx")


def test_one_error_names_every_node_at_fault_and_no_other():
    message = refusal(
        parse("""(float[2,2] x, string[1] text) => (float[2,2] y) {
        [first] a = Det(x)
        [innocent] b = Relu(a)
        [second] c = Det(b)
        [plugin] d = acme.Fused(c)
        [turned] e = Transpose <perm = [0, 2]> (x)
        [odd] f = Relu <slope = 2> (x)
        [orphan] g = Neg(nowhere)
        [loop] h = Neg(h)
        y = Sum(d, e, f, g, h) }""")
    )
    for words in [
        "input 'text': element type STRING",
        "Det node 'first', Det node 'second': the operator is not supported",
        "Fused node 'plugin': the operator acme.Fused is unknown",
        "Transpose node 'turned': first_transpose is (0, 2)",
        "Relu node 'odd': Unrecognized attribute: slope",
        "Neg node 'orphan': it needs 'nowhere'",
        "Neg node 'loop': it needs 'h'",
    ]:
        assert words in message
    assert "innocent" not in message and "Sum" not in message


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("y = Softmax(x)", 11, "Softmax node 'y': the opset is 11, .* opset 13 or later"),
        ("y = Relu(x)", 999, "the opset is 999, but onnx knows only"),
        ("y = LeakyRelu(x)", 14, "read only from 16. Export with opset 16 or later"),
        (
            'y = DistCollective <collective_operation = "gather", nb_rank = 1, group_size = 2> (x)',
            18,
            "group_size is 2, but nb_rank is 1",
        ),
        ("y = Gelu(x)", 13, "opset 13 has no such operator"),
        ("y = Squeeze(x)", 18, "it has no axes"),
        ("y = Add(x)", 18, "Add node 'y': .*input size 1"),
        ("y = Relu(x) y = Neg(x)", 18, "Neg node 'y': it makes 'y', which the graph has"),
        ('y = Einsum <equation = "ijk->i"> (x)', 18, "'ijk->i' does not fit the shapes"),
        ('y = Einsum <equation = "ij->k"> (x)', 18, "'ij->k' does not fit the shapes"),
        ("z = Relu(x)", 18, "output 'y': it needs 'y'"),
        ("y = Bernoulli(x)", 18, "RandomUniformLike node .* in Bernoulli node 'y'"),
        ("y = DistCollective(x)", 18, "DistCollective node 'y': .*collective_operation"),
        ('y = DistCollective <collective_operation = "mix"> (x)', 18, "one of: all_reduce"),
    ],
)
def test_a_node_is_refused(body, opset, words):
    with pytest.raises(ValueError, match=words):
        Network.from_onnx(parse(f"(float[N,2] x) => (float[N,2] y) {{ {body} }}", opset))


def test_an_error_at_build_names_the_node():
    network = Network.from_onnx(
        parse("""(float[2] x) => (float[4] y) {
        [join] y = DistCollective <collective_operation = "all_gather", nb_rank = 2> (x) }""")
    )
    with pytest.raises(ValueError, match=r"ONNX DistCollective node 'join'.*num_ranks is 2"):
        network.build()


def test_an_error_in_a_run_names_the_node():
    model = parse("(float[N] x, int64[2] shape) => (float[A,B] y) { [fold] y = Reshape(x, shape) }")
    engine = Network.from_onnx(model).build()
    with pytest.raises(ValueError, match=r"ONNX Reshape node 'fold'.*does not fit shape \(5,\)"):
        engine.run({"x": random(5), "shape": np.array([2, -1])})


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_error(index):
    model = parse("(int64[N] ids) => (float[N,4] y) { [embed] y = Gather(w, ids) }", w=WEIGHTS)
    engine = Network.from_onnx(model).build()
    with pytest.raises(ValueError, match=f"index {index} is outside an axis of length 3") as caught:
        engine.run({"ids": np.array([0, index])})
    assert "ONNX Gather node 'embed'" in caught.exconly()
    np.testing.assert_array_equal(engine.run({"ids": np.array([2, -3])})["y"], WEIGHTS[[2, 0]])
