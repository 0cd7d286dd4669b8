"""Reading files, and what is said of models that cannot be taken."""

import os
import re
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
    assert_loads(kind(external))


def test_external_data_that_is_not_there(external):
    data = external.with_name("w.data")
    assert "Pass the model's path" in refusal(onnx.load(external, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-4])
    assert f"external data of {external} is missing or truncated" in refusal(external)
    data.unlink()
    assert "w.data" in refusal(external)


def assert_loads(path):
    x = random(2, 3)
    y = Network.from_onnx(path).build().run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ WEIGHTS, atol=1e-5)


def move_and_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(os.path.relpath(target, file.parent))


@pytest.fixture
def cached(tmp_path):
    """A model as huggingface_hub stores it."""
    repository = tmp_path / "hub" / "models--acme--linear"
    path = repository / "snapshots" / "0a1b" / "onnx" / "model.onnx"
    path.parent.mkdir(parents=True)
    onnx.save(linear(), path, save_as_external_data=True, location="w.data", size_threshold=0)
    move_and_link(path, repository / "blobs" / "2c3d")
    move_and_link(path.with_name("w.data"), repository / "blobs" / "4e5f")
    return path


def test_a_model_in_hugging_faces_cache(cached, tmp_path, monkeypatch):
    assert_loads(cached)
    move_and_link(cached.with_name("w.data").resolve(), tmp_path / "hub" / "blobs" / "6a" / "6a7b")
    assert_loads(cached)
    (tmp_path / "shortcut").symlink_to(cached.parent)
    monkeypatch.chdir(tmp_path)
    assert_loads("shortcut/model.onnx")


def test_a_link_within_the_models_folder(external):
    move_and_link(external.with_name("w.data"), external.parent / "store" / "weights")
    assert_loads(external)


@pytest.mark.parametrize("target", ["other", "hub/token", "hub/models--acme--other/blobs/4e5f"])
def test_a_link_out_of_the_cached_model_is_refused(cached, tmp_path, target):
    move_and_link(cached.with_name("w.data").resolve(), tmp_path / target)
    assert "A link leads out of that folder" in refusal(cached)


def test_the_blobs_cannot_be_a_link_elsewhere(cached, tmp_path):
    move_and_link(cached.resolve().parent, tmp_path / "other")
    assert "A link leads out of that folder" in refusal(cached)


@pytest.mark.parametrize("location", ["../w.data", "a/../../w.data", "{}/w.data", "up/w.data"])
def test_external_data_outside_the_models_folder_is_refused(external, tmp_path, location):
    model, folder = onnx.load(external, load_external_data=False), tmp_path / "inner"
    (entry,) = (e for e in model.graph.initializer[0].external_data if e.key == "location")
    entry.value = location.format(tmp_path)
    (folder / "a").mkdir(parents=True)
    (folder / "up").symlink_to(tmp_path)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert re.search("(leaves|leads out of) that folder", refusal(folder / "model.onnx"))


def test_external_data_of_constants_in_branches_and_functions(tmp_path):
    model = parse(
        "(float[N,3] x) => (float[N,4] y) { y = local.Linear(x) }",
        opset=11,
        functions="""<domain: "local", opset_import: ["": 11]>
        Linear (x) => (y) {
            always = Constant <value = bool {1}> ()
            y = If(always) <
                then_branch = a () => (z) { w = Constant <value = float {0}> () z = MatMul(x, w) },
                else_branch = b () => (same) { same = Identity(x) } > }""",
    )
    constant = model.functions[0].node[1].attribute[0].g.node[0]
    constant.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(WEIGHTS))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert WEIGHTS.tobytes() not in path.read_bytes()
    assert_loads(path)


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
        "2 Det nodes ('first', 'second'): the operator is not supported",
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
        ("y = Add(x, x)", 6, "Add node 'y': the opset is 6, .* opset 7 or later"),
        ("y = Softmax <axis = 2> (x)", 11, "Softmax node 'y': .*axis"),
        ("y = Squeeze <axes = [1]> (x)", 11, ":\n  Squeeze node 'y': axes is"),
        ("y = Relu(x)", 999, "the opset is 999, but onnx knows only"),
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


LONG_NAME = "/model/layers/self_attention" * 20


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("acme.Fused(x)", "600 Fused nodes ("),
        ("Bernoulli(x)", "600 RandomUniformLike nodes ("),
        ("Neg(missing{0})", "597 Neg nodes."),
        ("acme.Fused{0}(x)", "other parts."),
        (f'Einsum <equation = "{LONG_NAME * 9}"> (x)', "600 Einsum nodes ("),
    ],
    ids=["one reason", "in a function", "many reasons", "many operators", "a long reason"],
)
def test_a_refusal_fits_a_screen(node, words):
    body = " ".join(f'["{LONG_NAME}{at}"] y{at} = {node.format(at)}' for at in range(600))
    message = refusal(parse(f"(float[2,2] x) => (y) {{ {body} y = Det(x) }}"))
    assert sum(-(-len(line) // 80) for line in message.splitlines()) <= 24
    assert words in message and "attention0'" in message
    assert "Det node" in message or "other parts" in message


def test_functions_nested_too_deep():
    def nested(depth):
        header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
        calls = [*(f"local.F{at}" for at in range(1, depth)), "Neg"]
        functions = (f"{header} F{at} (x) => (y) {{ y = {f}(x) }}" for at, f in enumerate(calls))
        return parse("(float[1] x) => (y) { y = local.F0(x) }", functions=" ".join(functions))

    assert Network.from_onnx(nested(99)).build().run({"x": np.float32([2])})["y"] == -2
    message = refusal(nested(1000))
    assert "nest over 100 deep" in message and len(message) < 300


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
