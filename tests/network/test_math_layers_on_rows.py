"""The softmax and normalization layers."""

import math

import numpy as np
import pytest
from scipy import special
from support.math_layers import FLOATS, assert_near, assert_same_bits, engine_for, run

from distops import ActivationType, Network, _core

pytestmark = pytest.mark.filterwarnings("error")

WIDTHS = [1, 2, 15, 31, 32, 33, 100, 768, 50257]


def values(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(1, 3, shape)).astype(dtype)


def softmax(axes):
    def add(net, x):
        layer = net.add_softmax(x)
        layer.axes = axes
        return layer

    return add


def normalization(axes, method="add_normalization", **attributes):
    def add(net, x, scale, bias):
        layer = getattr(net, method)(x, scale, bias, axes)
        for name, value in attributes.items():
            setattr(layer, name, value)
        return layer

    return add


def standardized(x, axes, epsilon=1e-5):
    wide = x.astype(float).astype(np.longdouble)
    spread = np.sqrt(wide.var(axes, keepdims=True) + epsilon)
    return ((wide - wide.mean(axes, keepdims=True)) / spread).astype(float)


def assert_is_softmax(got, x, axis):
    """exp magnifies the rounding of an element's distance from the greatest."""
    wide = x.astype(float)
    distance = wide.max(axis, keepdims=True) - wide
    bound = 4 + distance + (math.sqrt(x.shape[axis]) / 8 if x.dtype == "float64" else 0)
    assert_near(got, special.softmax(wide, axis), x.dtype, bound, x.shape)


def assert_is_scaled(got, standard, scale, bias, epsilons=4):
    dtype, scale, bias = scale.dtype, scale.astype(float), bias.astype(float)
    size = (1 + abs(standard)) * abs(scale) + abs(bias)
    assert_near(got, standard * scale + bias, dtype, epsilons, got.shape, size)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_along_each_axis(dtype, device):
    x = values((3, 4, 5, 1), dtype)
    for axis in range(4):
        for axes in (1 << axis, (axis - 4,)):
            assert_is_softmax(run(softmax(axes), x, device=device), x, axis)


@pytest.mark.parametrize(("ndim", "axis"), [(1, 0), (2, 0), (3, 0), (4, 1), (5, 2)])
def test_softmax_has_tensorrts_default_axis(ndim, axis):
    x = values((3,) * ndim)
    assert_is_softmax(run(Network.add_softmax, x), x, axis)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_of_many_widths(dtype):
    engine = engine_for(softmax((1,)), dtype, (-1, -1))
    for width in WIDTHS:
        x, scale, bias = values((3, width), dtype), values(width, dtype, 1), values(width, dtype, 2)
        assert_is_softmax(engine.run({"x": x})["y"], x, 1)
        got = run(normalization(0b10), x, scale, bias)
        assert_is_scaled(got, standardized(x, 1), scale, bias, 16 if dtype == "float64" else 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_masked_and_huge_values(dtype, device):
    inf, nan, huge = math.inf, math.nan, 6e4 if dtype == "float16" else 3e38
    cases = [
        ([-inf, 2, -inf, 2], [0, 0.5, 0, 0.5]),
        ([huge, -huge, 0, huge], [0.5, 0, 0, 0.5]),
        ([-huge] * 4, [0.25] * 4),
        ([-inf] * 4, [nan] * 4),
        ([0, inf, 1, 2], [nan] * 4),
        ([0, 1, nan, 2], [nan] * 4),
    ]
    x, wanted = (np.array(rows).astype(dtype) for rows in zip(*cases, strict=True))
    assert_same_bits(run(softmax((1,)), x, device=device), wanted, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("axes", "factors"),
    [
        ((3,), (1, 1, 1, 4)),
        ((3,), (4,)),
        ((3,), ()),
        ((3,), (4, 1)),  # as many as a row has, but along another axis
        ((3, 2), (4, 4)),
        ((1, 2, 3), (1, 6, 4, 4)),
        ((2, 3), (1, 6, 1, 1)),  # instance normalization
        ((1,), (6, 1, 1)),
        ((0, 2), (2, 6, 4, 4)),
    ],
)
def test_normalization_over_axes(axes, factors, dtype, device):
    x, scale, bias = values((2, 6, 4, 4), dtype), values(factors, dtype, 1), values(4, dtype, 2)
    got = run(normalization(axes, epsilon=0.25), x, scale, bias, device=device)
    assert_is_scaled(got, standardized(x, axes, 0.25), scale, bias)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("groups", "axes"), [(2, 0b1100), (3, 0b1110), (6, 0b1100)])
def test_groups_have_a_scale_each_or_in_v2_one_a_channel(groups, axes, dtype, device):
    x = values((2, 6, 4, 5), dtype)
    standard = standardized(x.reshape(2, groups, -1), 2).reshape(x.shape)
    for method, count in (("add_normalization", groups), ("add_normalization_v2", 6)):
        scale, bias = values((1, count, 1, 1), dtype, 1), values((count, 1, 1), dtype, 2)
        got = run(normalization(axes, method, num_groups=groups), x, scale, bias, device=device)
        assert_is_scaled(got, standard, *(f.repeat(6 // count, -3) for f in (scale, bias)))


def test_normalization_of_distant_huge_constant_and_undefined_rows(device):
    x, scale, bias = values((6, 70)), values(70, seed=1), values(70, seed=2)
    x[0] += 1e6
    x[1] *= 1e37
    x[2] = 0.1
    x[3, 5], x[4, 69] = math.nan, math.inf
    with np.errstate(invalid="ignore"):
        standard = standardized(x, 1)
    assert np.isnan(standard).all(1).tolist() == [False, False, False, True, True, False]
    assert_is_scaled(run(normalization((1,)), x, scale, bias, device=device), standard, scale, bias)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors(shape, device):
    x, one = values(shape), values(())
    assert run(softmax((1,)), x, device=device).shape == shape
    assert run(normalization((1,)), x, one, one, device=device).shape == shape


@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rows_bits_depend_on_its_values_alone(dtype, instruction_set, use_engine):
    x, factors = values((100, 777), dtype), (values(777, dtype, 1), values(777, dtype, 2))
    upright = tuple(factor[:, None] for factor in factors)
    for layer, constants, standing in ((softmax, (), ()), (normalization, factors, upright)):
        engine = engine_for(layer((1,)), dtype, (-1, 777), *constants)
        use_engine("baseline", 1)
        wanted = np.concatenate([engine.run({"x": row[None]})["y"] for row in x])
        use_engine(instruction_set, 3)
        for layout in (x, np.asfortranarray(x), x[:, ::-1].copy()[:, ::-1]):
            assert_same_bits(engine.run({"x": layout})["y"], wanted, layer)
        assert_same_bits(run(layer((0,)), x.T, *standing).T, wanted, layer)


@pytest.mark.parametrize(
    ("axes", "dtype", "shape", "message"),
    [
        (0b11, "float32", (2, 3), "axes is 3, which names 2 axes, but softmax takes one"),
        (0b100, "float32", (2, 3), "names axis 2, but the input has 2 dimensions"),
        (1, "float32", (), r"shape \(\), but softmax needs an axis"),
        (1, "int32", (2,), "dtype int32, which softmax does not take"),
    ],
)
def test_bad_softmaxes_are_named(axes, dtype, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine_for(softmax(axes), dtype, shape)


@pytest.mark.parametrize(
    ("layer", "scale", "message"),
    [
        (normalization(0), values(4), "axes is 0, which names no axis"),
        (normalization(4), values(4, "float64"), "scale has dtype float64, but input has"),
        (normalization(4), values(5), r"scale has shape \(5,\), which does not broadcast"),
        (normalization(4), values((1, 1, 1, 4)), "does not broadcast"),
        (normalization(4, epsilon=-1), values(4), "layer.epsilon is -1"),
        (normalization(4, num_groups=0), values(4), "layer.num_groups is 0"),
        (normalization(4, num_groups=4), values(()), "num_groups is 4, but input has shape"),
        (normalization(4, num_groups=2), values((6, 1)), "use add_normalization_v2"),
    ],
)
def test_bad_normalizations_are_named(layer, scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine_for(layer, "float32", (2, 6, 4), scale, scale)


def test_a_dynamic_length_must_match_the_scale_when_it_is_known():
    engine = engine_for(normalization((1,)), "float32", (-1, -1), values(4), values(4))
    with pytest.raises(ValueError, match=r"scale has shape \(4,\).*broadcast to \(2, 5\)"):
        engine.run({"x": values((2, 5))})
    assert engine.run({"x": values((2, 4))})["y"].shape == (2, 4)


def test_a_scale_and_bias_may_be_strided_inputs():
    x, table = values((3, 40)), values((40, 2), seed=1)
    inputs = {"x": x, "scale": table[:, 0], "bias": table[::-1, 1]}
    net = Network()
    tensors = [net.add_input(name, "float32", array.shape) for name, array in inputs.items()]
    net.mark_output(net.add_normalization(*tensors, (1,)), name="y")
    got = net.build().run(inputs)["y"]
    assert_is_scaled(got, standardized(x, 1), inputs["scale"], inputs["bias"])


def test_normalization_keeps_denormals(device):
    def normalized(net, x, scale, bias):
        layer = net.add_normalization(x, scale, bias, (0,))
        layer.epsilon = 0
        return layer

    x = np.array([[1], [3]], "float32") * np.float32(2.0**-140)
    got = run(normalized, x, x, x[::-1], device=device)
    np.testing.assert_array_equal(got, np.array([[2], [4]]) * 2.0**-140)


@pytest.mark.double_only
def test_no_layer_waits_for_the_gpu(cupy):
    from cupy import rig

    def chain(net, x, scale):
        for kind in ActivationType:
            x = net.add_activation(x, kind)
        return net.add_softmax(net.add_normalization(net.add_unary(x, "erf"), scale, scale, (1,)))

    engine = engine_for(chain, "float16", (3, 4), values(4, "float16"), device="cuda")
    inputs = {"x": cupy.asarray(values((3, 4), "float16"))}
    engine.run(inputs)
    with rig.watch() as watch:
        engine.run(inputs)
    assert watch.syncs == []
