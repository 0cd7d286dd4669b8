"""Every operator of floats that has a function body, in every opset and float, at the extremes."""

from collections import defaultdict
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import parse
from support.onnx_oracles import ORACLES, WIDE

from distops import Network
from distops.kernels.floats import FLOATS

SHORT, LONG = 16, 3000


def opsets_by_operator():
    """The first opset of each form of the operator, and of each of its bodies."""
    schemas = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and not schema.deprecated:
            schemas[schema.name].append(schema)
    found = {}
    for name, forms in schemas.items():
        bodies = {
            max(opset, form.since_version)
            for form in forms
            for opset in form.function_opset_versions
            + form.context_dependent_function_opset_versions
        }
        types = {name for each in forms[-1].type_constraints for name in each.allowed_type_strs}
        if bodies and "tensor(float)" in types:
            found[name] = sorted(bodies | {max(form.since_version, 7) for form in forms})
    return found


OPSETS = opsets_by_operator()

# Their bodies need what distops lacks.
REFUSED = {
    "Bernoulli": ("Bernoulli(x)", "RandomUniformLike"),
    "CausalConvWithState": ("CausalConvWithState(x, x)", "Conv"),
    "DynamicQuantizeLinear": ("DynamicQuantizeLinear(x)", "QuantizeLinear"),
    "LinearAttention": (
        'LinearAttention <q_num_heads = 1, kv_num_heads = 1, update_rule = "linear"> (x, x, x)',
        "Scan",
    ),
    "LogCumSumExp": ("LogCumSumExp(x)", "Scan"),
    "SequenceMap": ("SequenceEmpty()", "SequenceEmpty"),  # its input can only be a sequence
}


def working(dtype):
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


class Draw:
    """Numbers of one kind that a dtype holds exactly."""

    def __init__(self, dtype, kind):
        self.dtype, self.kind, self.rng = dtype, kind, np.random.default_rng(0)
        self.element_type = helper.np_dtype_to_tensor_dtype(dtype)
        # The terms at which the allowed error is the smallest normal number of the working floats.
        self.underflow = working(dtype).tiny / working(dtype).eps / 16

    def __call__(self, *shape, plain=False):
        limits = ml_dtypes.finfo(self.dtype)
        most, tiny, eps = (WIDE(float(x)) for x in (limits.max, limits.tiny, limits.eps))
        normal, above = self.rng.standard_normal(shape), self.rng.uniform(0.5, 1, shape)
        values = {
            "plain": 3 * normal,
            "largest": most / 2 * above * np.sign(normal),
            "sums overflow": most / 2 * above,
            "squares overflow": 4 * np.sqrt(most) * normal,
            "squares underflow": np.sqrt(tiny) / 64 * normal,
            "smallest": 64 * tiny * normal,
            "exp overflows": 800 + 3 * normal,
            "exp underflows": -800 + 3 * normal,
            "tails": 30 * normal,
            "far from 0": 1 / eps / 8 + 3 * normal,
            "equal": np.full(shape, most / 3),
            "long": 32 * above,
            "long and small": np.sqrt(tiny) / 16 * above,
        }["plain" if plain else self.kind]
        return values.astype(float).astype(self.dtype).astype(float).astype(WIDE)


KINDS = dict.fromkeys(["long", "long and small"], LONG) | dict.fromkeys(
    [
        *("plain", "tails", "far from 0", "equal", "largest", "smallest", "sums overflow"),
        *("squares overflow", "squares underflow", "exp overflows", "exp underflows"),
    ],
    SHORT,
)


def run(name, opset, case, dtype, engines):
    """Integers are constants, as bodies branch on them. Floats are inputs."""
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(case.inputs)}
    fixed = {key: x for key, x in arrays.items() if x.dtype.kind == "i"}
    inputs = {
        key: x if x.dtype == bool else x.astype(float).astype(dtype)
        for key, x in arrays.items()
        if key not in fixed
    }
    attributes = {k: float(v) if isinstance(v, WIDE) else v for k, v in case.attributes.items()}
    graph = helper.make_graph(
        [helper.make_node(name, arrays, ["y"], **attributes)],
        name,
        [
            helper.make_tensor_value_info(
                key,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None if length >= SHORT else length for length in x.shape],  # to build only once
            )
            for key, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(x, key) for key, x in fixed.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    if (key := model.SerializeToString()) not in engines:
        engines[key] = Network.from_onnx(model).build()
    return engines[key].run(inputs)["y"]


def mistakes(y, case, dtype):
    """Allow one rounding to the dtype, and a few in the working floats before it."""
    wanted = np.asarray(case.result)
    assert (y.dtype, y.shape) == (bool if wanted.dtype == bool else dtype, wanted.shape)
    limits = ml_dtypes.finfo(dtype)
    got, wanted = y.astype(float).astype(WIDE), wanted.astype(WIDE)
    allowed = (
        float(limits.eps) / 2 * abs(wanted)
        + 16 * working(dtype).eps * (abs(wanted) + abs(case.terms))
        + float(limits.smallest_subnormal)
    )
    is_right = (abs(got - wanted) <= allowed) | (y == wanted.astype(float).astype(y.dtype))
    return [(float(a), float(b)) for a, b in zip(got[~is_right], wanted[~is_right], strict=True)]


@pytest.mark.parametrize("name", sorted(OPSETS.keys() - REFUSED.keys()))
@np.errstate(all="ignore")
def test_range_and_precision(name):
    assert name in ORACLES, "write its oracle, or say in REFUSED what it needs"
    wrong = {}
    for opset in OPSETS[name]:
        for dtype in map(np.dtype, FLOATS):
            engines = {}
            for kind, n in KINDS.items():
                for at, case in enumerate(ORACLES[name](Draw(dtype, kind), n, opset)):
                    if found := mistakes(run(name, opset, case, dtype, engines), case, dtype):
                        wrong.setdefault((dtype.name, kind, at), (opset, len(found), found[0]))
    assert not wrong, "\n".join(f"{key}: {value}" for key, value in wrong.items())


@pytest.mark.parametrize("name", sorted(OPSETS.keys() & REFUSED.keys()))
def test_the_others_are_refused(name):
    node, lacked = REFUSED[name]
    outputs = ", ".join(f"y{at}" for at in range(onnx.defs.get_schema(name).min_output))
    text = f"(float[2,2,2] x) => (y0) {{ {outputs} = {node} }}"
    for opset in OPSETS[name]:
        with pytest.raises(ValueError, match=rf"{lacked}\w* node.*the operator is not supported"):
            Network.from_onnx(parse(text, opset))


@pytest.mark.parametrize("name", ["ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"])
@np.errstate(all="ignore")
def test_reductions_of_special_values_along_axes_that_come_with_the_run(name):
    model = parse(f"(float[M,N] x, int64[1] axes) => (y) {{ y = {name} <keepdims = 0> (x, axes) }}")
    engine, inf = Network.from_onnx(model).build(), np.inf
    plainly = {
        "ReduceL2": np.linalg.norm,
        "ReduceLogSum": lambda x, axis: np.log(x.sum(axis)),
        "ReduceLogSumExp": np.logaddexp.reduce,
        "ReduceSumSquare": lambda x, axis: (x * x).sum(axis),
    }[name]
    special = np.float32([[0, 0], [inf, 1], [-inf, 1], [-inf, -inf], [inf, inf], [np.nan, 1]])
    for x in (special, special[:0]):
        for axis in (0, -1):
            y = engine.run({"x": x, "axes": np.array([axis])})["y"]
            np.testing.assert_allclose(y, plainly(x, axis=axis), 1e-6, strict=True)


def test_reductions_of_integers_are_exact():
    model = parse("(int32[2] x) => (a, b) { a = ReduceL2(x) b = ReduceSumSquare(x) }", 13)
    engine = Network.from_onnx(model).build()
    assert engine.run({"x": np.int32([5, -12])}) == {"a": 13, "b": 169}
    assert engine.run({"x": np.int32([300_000_003, 400_000_004])})["a"] == 500_000_005


@pytest.mark.parametrize("kind", ["int8", "uint8", "int64", "uint64"])
@pytest.mark.parametrize(("bias", "lambd"), [(1.0, 1.0), (0.5, 1.5), (-2.0, 2.5), (1.0, 300.0)])
def test_shrink_of_integers_keeps_fractions_signs_and_all_bits(kind, bias, lambd):
    limits = np.iinfo(kind)
    values = [*range(max(limits.min, -4), 5), limits.max - 3 if bias % 1 == 0 else 99]
    node = f"y = Shrink <bias = {bias}, lambd = {lambd}> (x)"
    engine = Network.from_onnx(parse(f"({kind}[N] x) => (y) {{ {node} }}", 9)).build()
    shift = Fraction(bias)
    wanted = [int(x + shift if x < -lambd else x - shift if x > lambd else 0) for x in values]
    y = engine.run({"x": np.array(values, kind)})["y"]
    assert (y.dtype, y.tolist()) == (kind, wanted)


def test_the_statistics_of_layer_normalization_keep_their_range():
    model = parse(
        "(float[2,2] x) => (y, mean, inverse) { y, mean, inverse = LayerNormalization(x, scale) }",
        scale=np.float32([1, 2]),
    )
    outputs = Network.from_onnx(model).build().run({"x": np.float32([[1e30, 3e30], [3e38, 3e38]])})
    np.testing.assert_allclose(outputs["mean"], [[2e30], [3e38]], 1e-6)
    np.testing.assert_allclose(outputs["inverse"], [[1e-30], [1e-5**-0.5]], 1e-6)
