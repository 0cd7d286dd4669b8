"""Models of opsets 7 to 12, and operators from before they had a function body."""

import numpy as np
import onnx
import pytest
from support.onnx_models import assert_close, parse, random, reference

from distops import Network
from distops.network.onnx import upgrade
from distops.network.onnx.operators import CONVERTERS

INPUTS = {"x": random(2, 3, 4)}

# Nodes whose form or meaning has changed since, with the opsets in which they are so written.
NODES = [
    (7, 12, "y = Softmax(x)"),
    (7, 12, "y = Softmax <axis = 0> (x)"),
    (11, 12, "y = Softmax <axis = -1> (x)"),
    (7, 12, "y = LogSoftmax(x)"),
    (7, 10, "y = Clip <min = -0.5, max = 0.25> (x)"),
    (7, 10, "y = Clip <max = 0.25> (x)"),
    (11, 12, "top = ReduceMean <keepdims = 0> (x) y = Clip(x, , top)"),
    (7, 10, "y = Pad <pads = [0, 1, 0, 2, 0, 1], value = 1.5> (x)"),
    (7, 9, "y = Slice <starts = [1, -3], ends = [9, -1], axes = [0, 2]> (x)"),
    (7, 9, "y, i = TopK <k = 2, axis = 1> (x)"),
    (7, 12, "a, y = Split <axis = 2, split = [1, 3]> (x)"),
    (7, 12, "a = Unsqueeze <axes = [0, 2]> (x) y = Squeeze <axes = [2]> (a)"),
    (7, 12, "y = ReduceSum <axes = [0, 2], keepdims = 0> (x)"),
    (7, 12, "y = ArgMax <axis = 1> (x)"),
    (7, 11, "y = Dropout <ratio = 0.25> (x)"),
    (7, 12, "a = Flatten(x) y = Gemm <transB = 1, alpha = 0.5> (a, a, one)"),
    (7, 17, "y = ReduceL1 <axes = [1]> (x)"),
    (7, 17, "y = ReduceLogSumExp <axes = [1], keepdims = 0> (x)"),
    (7, 15, "y = PRelu(x, x)"),
    (7, 15, "y = LeakyRelu <alpha = 0.5> (x)"),
    (7, 17, "y = Elu(x)"),
]


def run(model, inputs):
    return Network.from_onnx(model).build().run(inputs)


@pytest.mark.parametrize(("first", "last", "body"), NODES)
def test_a_node_keeps_its_old_meaning(first, last, body):
    for opset in (first, last):
        text = "(float[N,3,4] x) => (%s[] y) { %s }"
        result = "int64" if "ArgMax" in body else "float"
        model = parse(text % (result, body), opset, one=np.float32([1]))
        assert_close(run(model, INPUTS), reference(model, INPUTS))


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_an_old_softmax_of_no_elements(name):
    model = parse(f"(float[A,B,C,D] x) => (y) {{ y = {name} <axis = 2> (x) }}", opset=11)
    for shape in (0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 4, 0):
        assert run(model, {"x": np.empty(shape, "float32")})["y"].shape == shape


def test_an_old_reshape_still_copies_a_length_for_a_0():
    model = parse("(float[2,3,4] x) => (y) { y = Reshape(x, to) }", 7, to=np.array([0, -1]))
    assert_close(run(model, INPUTS), {"y": INPUTS["x"].reshape(2, 12)})


def test_every_operator_that_is_read_has_a_way_from_opset_7():
    """The converter's own failure would read "cannot convert". Other refusals are not its."""
    converted = 0
    for name in sorted(CONVERTERS.keys() & {s.name for s in onnx.defs.get_all_schemas()}):
        opset = next((at for at in range(7, 13) if onnx.defs.has(name, at)), None)
        schema = opset and onnx.defs.get_schema(name, opset)
        if not schema or any(each.required for each in schema.attributes.values()):
            continue
        node = f"y = {name}({', '.join(['x'] * schema.min_input)})"
        try:
            Network.from_onnx(parse(f"(float[2,2] x) => (y) {{ {node} }}", opset))
            converted += 1
        except ValueError as error:
            assert "cannot convert" not in str(error) and "the opset" not in str(error)
    assert converted > 50


@pytest.mark.parametrize("kind", ["float16", "double"])
def test_numbers_that_were_attributes_take_the_inputs_type(kind):
    model = parse(
        f"""({kind}[2] x) => (y, mask) {{
        a = Clip <max = 0.5> (x)
        b, mask = Dropout(a)
        y = Pad <pads = [1, 0], value = 7.0> (b) }}""",
        opset=7,
    )
    y, mask = np.array([7, -3, 0.5], kind), np.ones(2, kind)
    assert_close(run(model, {"x": np.array([-3, 3], kind)}), {"y": y, "mask": mask}, 0, 0)


def test_old_nodes_in_functions_and_branches_and_after_a_collective():
    model = parse(
        """(float[2,3,4] x) => (y) {
        y = local.Shares <first = 1> (all)
        all = DistCollective <collective_operation = "all_gather"> (x) }""",
        opset=11,
        functions="""<domain: "local", opset_import: ["": 11]>
        Shares <first> (x) => (y) {
            always = Constant <value = bool {1}> ()
            y = If(always) <
                then_branch = a () => (z) { z = Softmax <axis: int = @first> (x) },
                else_branch = b () => (same) { same = Identity(x) } > }""",
    )
    powers = np.exp(INPUTS["x"])
    assert_close(run(model, INPUTS), {"y": powers / powers.sum((1, 2), keepdims=True)})


def test_layers_keep_the_old_nodes_name():
    model = parse("(float[N] x) => (y) { [drop] y = Squeeze <axes = [0]> (x) }", opset=11)
    with pytest.raises(ValueError, match=r"layer 'drop' .* at ONNX Squeeze node 'drop'\)"):
        run(model, {"x": random(2)})


def test_the_converter_sees_no_weights_and_each_form_once(monkeypatch):
    sizes, convert = [], onnx.version_converter.convert_version

    def spy(model, opset):
        sizes.append(model.ByteSize())
        return convert(model, opset)

    monkeypatch.setattr(onnx.version_converter, "convert_version", spy)
    upgrade._convert.cache_clear()
    body = " ".join(f"x{at + 1} = Add(x{at}, w)" for at in range(50))
    model = parse(f"(float[999] x0) => (x50) {{ {body} }}", opset=9)
    weights = onnx.numpy_helper.from_array(random(999))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=weights))
    assert_close(run(model, {"x0": random(999)}), {"x50": 51 * random(999)})
    assert len(sizes) == 1 and sizes[0] < 500
