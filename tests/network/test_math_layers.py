"""The unary and activation layers."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special
from support.math_layers import FLOATS, assert_near, assert_same_bits, engine_for, run

from distops import ActivationType, Network, UnaryOperation, _core

pytestmark = pytest.mark.filterwarnings("error")

EDGES = [0.0, 1e-30, 1e-5, 0.5, 1.0, 1.5, 2.5, 20.0, 80.0, 1e3, 6e4, 1e20, 3e38, math.inf]


def samples(dtype, count=300):
    wide = np.random.default_rng(0).normal(0, [1, 5], (count // 2, 2)).ravel()
    with np.errstate(over="ignore"):
        return np.concatenate([EDGES, np.negative(EDGES), [math.nan], wide]).astype(dtype)


def from_math(name, outside=lambda x: math.nan):
    """`outside` gives the value where `math` raises."""

    def function(x):
        try:
            return getattr(math, name)(x)
        except (ValueError, OverflowError):
            return outside(x)

    return function


def whole(function):
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def signed_infinity(x):
    return math.copysign(math.inf, x)


UNARY = {
    **{name: from_math(name) for name in ("sqrt", "erf", "sin", "cos", "tan")},
    **{name: from_math(name) for name in ("asin", "acos", "atan", "asinh", "acosh")},
    "exp": from_math("exp", lambda x: math.inf),
    "cosh": from_math("cosh", lambda x: math.inf),
    "sinh": from_math("sinh", signed_infinity),
    "log": from_math("log", lambda x: math.nan if x else -math.inf),
    "atanh": from_math("atanh", lambda x: signed_infinity(x) if abs(x) == 1 else math.nan),
    "recip": lambda x: 1 / x if x else signed_infinity(x),
    "abs": abs,
    "neg": lambda x: -x,
    "ceil": whole(math.ceil),
    "floor": whole(math.floor),
    "round": whole(round),
    "sign": lambda x: x if math.isnan(x) else float((x > 0) - (x < 0)),
}
ALPHA, BETA = 0.75, 1.5
ACTIVATIONS = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "sigmoid": special.expit,
    "tanh": np.vectorize(math.tanh),
    "leaky_relu": lambda x: np.where(x >= 0, x, ALPHA * x),
    "elu": lambda x: np.where(x >= 0, x, ALPHA * special.expm1(x)),
    "selu": lambda x: BETA * np.where(x >= 0, x, ALPHA * special.expm1(x)),
    "softsign": lambda x: np.sign(x) / (1 + 1 / abs(x)),
    "softplus": lambda x: -ALPHA * special.log_expit(-BETA * x),
    "clip": lambda x: np.clip(x, ALPHA, BETA),
    "hard_sigmoid": lambda x: np.clip(ALPHA * x + BETA, 0, 1),
    "scaled_tanh": lambda x: ALPHA * np.vectorize(math.tanh)(BETA * x),
    "thresholded_relu": lambda x: np.where((x > ALPHA) | np.isnan(x), x, 0),
    "gelu_erf": lambda x: np.nan_to_num(x, nan=np.nan, posinf=np.inf) * special.ndtr(x),
    "gelu_tanh": lambda x: (
        np.nan_to_num(x, nan=np.nan, posinf=np.inf)
        * special.expit(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    ),
}


def unary(op):
    return lambda net, x: net.add_unary(x, op)


def activation(kind, alpha=ALPHA, beta=BETA):
    def add(net, x):
        layer = net.add_activation(x, kind)
        layer.alpha, layer.beta = alpha, beta
        return layer

    return add


LAYERS = {op: unary(op) for op in UNARY} | {kind: activation(kind) for kind in ACTIVATIONS}


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_is_within_4_epsilons_of_math(dtype, device):
    assert {op.name.lower() for op in UnaryOperation} == {*UNARY, "not", "isinf", "isnan"}
    x = samples(dtype)
    for op, oracle in UNARY.items():
        wanted = np.array([oracle(value) for value in x.astype(float).tolist()])
        got = run(unary(op), x, device=device)
        assert_near(got, wanted, x.dtype, 4, op)
        zeros = wanted == 0
        assert (np.signbit(got[zeros]) == np.signbit(wanted[zeros])).all(), op
    for op in ("isinf", "isnan"):
        wanted = [getattr(math, op)(value) for value in x.astype(float)]
        np.testing.assert_array_equal(run(unary(op), x, device=device), wanted, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_are_within_4_epsilons_of_scipy(dtype, device):
    assert {kind.name.lower() for kind in ActivationType} == set(ACTIVATIONS)
    x = samples(dtype)
    wide = x.astype(float)
    for kind, oracle in ACTIVATIONS.items():
        with np.errstate(all="ignore"):
            wanted = oracle(wide)
        # Where the result vanishes, it magnifies the rounding of an argument by this much.
        left = np.clip(-np.nan_to_num(wide), 0, 40)
        magnified = {
            "gelu_erf": left**2,
            "gelu_tanh": left**2,
            "softplus": left,
            "hard_sigmoid": 1 / np.fmax(wanted, 1e-3),
        }.get(kind, 0)
        got = run(activation(kind), x, device=device)
        assert_near(got, wanted, x.dtype, 4 * (1 + magnified), kind)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_denormals_are_neither_read_nor_given_as_zero(dtype, device):
    step = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    x = np.array([48 * step, -80 * step, -88]).astype(dtype)  # exp(-88) is a denormal
    wide = x.astype(float)
    for name, oracle in (UNARY | ACTIVATIONS).items():
        with np.errstate(all="ignore"):
            exact = np.array([*map(oracle, wide.tolist())]) if name in UNARY else oracle(wide)
            wanted = exact.astype(dtype).astype(float)
        got = run(LAYERS[name], x, device=device).astype(float)
        near = 8 * float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(got, wanted, rtol=near, atol=4 * step, err_msg=name)
    assert_same_bits(run(activation("thresholded_relu", 0), x[:1], device=device), x[:1], "at 0")


def test_the_error_function_and_the_gelus_across_float32():
    x = np.arange(0, 1 << 32, 20011, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x[np.isfinite(x)], np.linspace(-14, 6, 100_000, dtype=np.float32)])
    wide = x.astype(float)
    assert_near(run(unary("erf"), x), special.erf(wide), x.dtype, 2, "erf")
    for kind in ("gelu_erf", "gelu_tanh"):
        bound = 4 * (1 + np.clip(-wide, 0, 40) ** 2)
        assert_near(run(activation(kind), x), ACTIVATIONS[kind](wide), x.dtype, bound, kind)


@pytest.mark.parametrize("kind", ["tanh", "leaky_relu", "elu", "softsign", "gelu_erf", "gelu_tanh"])
def test_activations_keep_the_sign_of_zero(kind, device):
    x = np.array([0.0, -0.0], "float32")
    assert_same_bits(run(activation(kind), x, device=device), x, kind)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("leaky_relu", [-0.02, 0.5, 2]),
        ("elu", [-0.864665, 0.5, 2]),
        ("selu", [-1.520167, 0.525350, 2.101402]),
        ("softplus", [0.126928, 0.974077, 2.126928]),
        ("clip", [-2, 0.5, 2]),
        ("hard_sigmoid", [0.1, 0.6, 0.9]),
        ("scaled_tanh", [-0.964028, 0.462117, 0.964028]),
        ("thresholded_relu", [0, 0, 2]),
    ],
)
def test_alpha_and_beta_have_their_usual_values_until_set(kind, wanted):
    got = run(lambda net, x: net.add_activation(x, kind), np.array([-2, 0.5, 2]))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_parameters_may_be_zero_or_beyond_float32():
    x = np.array([-3, 7], "float32")
    assert run(activation("clip", 0, 1e300), x).tolist() == [0, 7]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_compute_in_float32_and_round_once(dtype):
    x = samples(dtype)
    for name, layer in LAYERS.items():
        with np.errstate(over="ignore"):
            wanted = run(layer, x.astype("float32")).astype(dtype)
        assert_same_bits(run(layer, x), wanted, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bits_depend_on_neither_position_nor_strides(dtype):
    x = samples(dtype)
    cuts = [0, 1, 2, 5, 14, 15, 16, 29, 30, 31, 32, 33, 34, 35, 42, 59, 92, 157, len(x)]
    for name, layer in LAYERS.items():
        engine = engine_for(layer, x.dtype, (-1,))
        wanted = engine.run({"x": x})["y"]
        tiles = [engine.run({"x": x[a:b]})["y"] for a, b in itertools.pairwise(cuts)]
        assert_same_bits(np.concatenate(tiles), wanted, name)
        for step in (-1, 3, -2):
            assert_same_bits(engine.run({"x": x[::step]})["y"], wanted[::step], name)
        repeated = np.broadcast_to(x[40], 19)
        assert_same_bits(engine.run({"x": repeated})["y"], np.full(19, wanted[40]), name)


@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
def test_bits_depend_on_neither_instruction_set_nor_threads(instruction_set, use_engine):
    x = samples("float32", 70_000)
    for name in ("erf", "gelu_erf", "gelu_tanh"):
        use_engine("baseline", 1)
        wanted = np.concatenate([run(LAYERS[name], half) for half in np.array_split(x, 2)])
        use_engine(instruction_set, 3)
        assert_same_bits(run(LAYERS[name], x), wanted, name)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_scalars_and_empty_tensors(dtype, device):
    for name, layer in LAYERS.items():
        (wanted,) = run(layer, np.array([-0.3], dtype), device=device)
        assert_same_bits(run(layer, np.array(-0.3, dtype), device=device), np.array(wanted), name)
        assert run(layer, np.zeros((2, 0), dtype), device=device).shape == (2, 0)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers_wrap_and_keep_every_digit(dtype, device):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, -5, 0, high], dtype)
    for layer, wanted in (
        (unary("abs"), [low, 5, 0, high]),
        (unary("neg"), [low, 5, 0, -high]),
        (unary("sign"), [-1, -1, 0, 1]),
        (activation("relu"), [0, 0, 0, high]),
    ):
        got = run(layer, x, device=device)
        np.testing.assert_array_equal(got, np.array(wanted, dtype), strict=True)


def test_not(device):
    assert run(unary("not"), np.array([True, False]), device=device).tolist() == [False, True]


@pytest.mark.parametrize(
    ("layer", "dtype", "message"),
    [
        (unary("exp"), "int32", "add_unary.*dtype int32, which EXP does not take. Cast"),
        (unary("abs"), "bool", "add_unary.*dtype bool, which ABS"),
        (unary("sqrt"), "complex64", "add_unary.*dtype complex64, which SQRT"),
        (unary("not"), "float32", "add_unary.*NOT takes only bool"),
        (activation("tanh"), "int64", "add_activation.*dtype int64, which TANH"),
        (activation("elu", "1"), "float32", "layer.alpha is '1', but it must be a real number"),
        (activation("clip", 0, math.nan), "float32", "layer.beta is NaN"),
        (activation("swish"), "float32", "add_activation.*unknown ActivationType"),
    ],
)
def test_bad_arguments_are_named(layer, dtype, message):
    net = Network()
    with pytest.raises((TypeError, ValueError), match=message):
        layer(net, net.add_input("x", dtype, (3,)))
