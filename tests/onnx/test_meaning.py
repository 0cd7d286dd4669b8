"""Graphs that the node cases lack, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import assert_close, parse, random, reference

from distops import Network


def compare(model, *feeds):
    engine = Network.from_onnx(model).build()
    for inputs in feeds:
        assert_close(engine.run(inputs), reference(model, inputs))
    return engine


def test_slice_bounds_come_with_each_run():
    model = parse("""(float[N] x, int64[1] start, int64[1] end, int64[1] step) => (float[M] y) {
        y = Slice(x, start, end, , step) }""")
    bounds = [-(2**63), -7, -5, -2, 0, 3, 5, 9]
    compare(
        model,
        *(
            {"x": random(5), "start": np.array([a]), "end": np.array([b]), "step": np.array([c])}
            for a, b, c in itertools.product(bounds, bounds, [-2, -1, 1, 3])
        ),
    )


def test_axes_and_k_change_between_runs_of_one_shape():
    model = parse("""(float[3,4,5] x, int64[1] axes, int64[1] k) => (float[A,B,C] y, int64[A,B] i) {
        total = ReduceSum <keepdims = 0> (x, axes)
        top, i = TopK(total, k)
        y = Unsqueeze(top, axes) }""")
    pairs = [(0, 2), (-1, 2), (1, 5), (0, 1)]
    compare(
        model,
        *({"x": random(3, 4, 5), "axes": np.array([a]), "k": np.array([k])} for a, k in pairs),
    )


def test_fixed_lengths_survive_a_computed_shape():
    model = parse(
        """(float[B,S,8] x) => (float[B,S,2,4] y) {
        shape = Shape(x)
        leading = Gather(shape, picks)
        wanted = Concat <axis = 0> (leading, heads)
        y = Reshape(x, wanted) }""",
        picks=[0, -2],
        heads=[2, 4],
    )
    engine = compare(model, {"x": random(2, 3, 8)}, {"x": random(1, 7, 8)})
    assert engine.inputs["x"].shape == (-1, -1, 8)
    assert engine.outputs["y"].shape == (-1, -1, 2, 4)


def test_nodes_may_come_in_any_order():
    model = parse("(float[4] x) => (float[4] y) { a = Exp(x) b = Neg(a) c = Sin(a) y = Sub(b, c) }")
    inputs = {"x": random(4)}
    expected = reference(model, inputs)
    for nodes in itertools.permutations(list(model.graph.node)):
        shuffled = onnx.ModelProto.FromString(model.SerializeToString())
        del shuffled.graph.node[:]
        shuffled.graph.node.extend(nodes)
        assert_close(Network.from_onnx(shuffled).build().run(inputs), expected)


def test_comparisons_with_nan_are_false():
    model = parse("""(float[3] a, float[3] b) => (bool[3] ge, bool[3] le, bool[3] same) {
        ge = GreaterOrEqual(a, b) le = LessOrEqual(a, b) same = Equal(ge, le) }""")
    compare(model, {"a": np.float32([np.nan, 1, 2]), "b": np.float32([0, 1, 1])})


def test_an_exponent_is_not_rounded_to_the_dtype_of_the_base():
    model = parse("(int32[2] x) => (int32[2] y) { y = Pow(x, half) }", half=np.float32(0.5))
    compare(model, {"x": np.int32([17, 82])})


def test_inputs_and_weights_may_be_outputs_and_weights_listed_as_inputs_are_constant():
    text = "(float[2] x, float[2] w) => (float[2] y, float[2] x, float[2] w) { y = Identity(x) }"
    engine = compare(parse(text, w=random(2, seed=1)), {"x": random(2)})
    assert list(engine.inputs) == ["x"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, second, end, , back)",
        "y = Squeeze(x, none)",
        "y = Clip(x, low)",
        "y = ReduceMax(nan)",
        "y = ArgMin(nan)",
        "empty = Slice(x, second, second) y = ReduceMean(empty)",
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_where_onnxruntime_differs_onnxs_own_evaluator_agrees(body):
    constants = {"second": [1], "end": [2**63 - 1], "back": [-1], "none": np.int64([])}
    constants |= {"low": np.float32(0), "nan": np.float32([1, np.nan, 2])}
    model = parse(f"(float[3,1] x) => (y) {{ {body} }}", **constants)
    inputs = {"x": np.float32([[1], [np.inf], [-2]])}
    (wanted,) = ReferenceEvaluator(model).run(None, inputs)
    assert_close(Network.from_onnx(model).build().run(inputs), {"y": wanted})


def test_a_models_own_functions_take_attributes_and_optional_inputs():
    model = parse(
        """(float[2,3] x) => (float[2,3] y) {
        a = local.Squash <along = 0> (x, low)
        y = local.Squash(a) }""",
        functions="""<domain: "local", opset_import: ["": 18]>
        Squash <along: int = 1> (x, low) => (y) {
            a = Clip(x, low)
            y = Softmax <axis: int = @along> (a) }""",
        low=np.float32(0),
    )
    compare(model, {"x": random(2, 3)})


def test_a_functions_attributes_reach_its_branches():
    model = parse(
        "(float[2] x) => (float[2] y) { y = local.Scale <by = 3.0> (x) }",
        functions="""<domain: "local", opset_import: ["": 18]>
        Scale <by> (x) => (y) {
            always = Constant <value = bool {1}> ()
            y = If(always) <
                then_branch = a () => (float[2] scaled) {
                    factor = Constant <value_float: float = @by> ()
                    scaled = Mul(x, factor) },
                else_branch = b () => (float[2] same) { same = Identity(x) } > }""",
    )
    compare(model, {"x": random(2)})


def test_an_operator_whose_definition_is_older_than_opset_13():
    compare(parse("(float[9] x) => (float[9] y) { y = Celu <alpha = 0.5> (x) }"), {"x": random(9)})


def test_if_takes_the_branch_that_the_fixed_lengths_choose():
    text = """(float[N,%s] x) => (float[] y) {
        last = Shape <start = 1> (x)
        is_single = Equal(last, one)
        negated = Neg(x)
        y = If(is_single) <
            then_branch = a () => (float[] squeezed) { squeezed = Squeeze(negated, one) },
            else_branch = b () => (float[] same) { same = Identity(x) } > }"""
    dynamic = parse(text % "M", one=[1])
    for length in (1, 3):
        engine = Network.from_onnx(parse(text % length, one=[1])).build()
        inputs = {"x": random(2, length)}
        assert_close(engine.run(inputs), reference(dynamic, inputs))
    with pytest.raises(ValueError, match="If node 'y': its condition may change"):
        Network.from_onnx(dynamic)


def test_grouped_causal_attention_as_one_node():
    model = parse(
        """(float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v) => (float[B,4,S,8] y) {
        y = Attention <is_causal = 1> (q, k, v) }""",
        opset=23,
    )
    compare(
        model,
        *(
            {"q": random(b, 4, s, 8), "k": random(b, 2, s, 8), "v": random(b, 2, s, 8, seed=1)}
            for b, s in [(2, 5), (1, 3)]
        ),
    )


@pytest.mark.filterwarnings("ignore")  # the tracer's, about itself
def test_a_transformer_exported_from_pytorch(tmp_path):
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = torch.nn.Embedding(20, 8), torch.nn.Embedding(16, 8)
            self.norm, self.qkv = torch.nn.LayerNorm(8), torch.nn.Linear(8, 24)

        def forward(self, ids):
            batch, length = ids.shape
            x = self.tokens(ids) + self.places(torch.arange(length))
            parts = self.qkv(self.norm(x)).split(8, -1)
            q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in parts)
            heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + torch.nn.functional.gelu(heads.transpose(1, 2).flatten(2))
            return (x[:, -1] @ self.tokens.weight.T).log_softmax(-1)

    torch.manual_seed(0)
    decoder, path = Decoder().eval(), tmp_path / "decoder.onnx"
    torch.onnx.export(
        decoder,
        (torch.randint(20, (2, 5)),),
        path,
        input_names=["ids"],
        output_names=["y"],
        dynamic_axes={"ids": {0: "batch", 1: "length"}},
        dynamo=False,
    )
    engine = Network.from_onnx(path).build()
    for shape in [(2, 5), (3, 16), (1, 1)]:
        ids = torch.randint(20, shape)
        assert_close(engine.run({"ids": ids.numpy()}), {"y": decoder(ids).detach().numpy()})
