"""What each operator with a function body should give, from the formulas in ONNX's manual.

An oracle takes `draw(*shape)`, which gives numbers of the kind under test as long doubles, a length
`n` and the opset. It yields cases. Long doubles hold the square of any float64.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import erfc

WIDE = np.longdouble
ORACLES = {}


class Case(NamedTuple):
    inputs: list
    attributes: dict
    result: Any
    # The size of the terms that meet in a result, or how much it magnifies their rounding. The
    # error may be a few roundings of this, in float32 or float64.
    terms: Any = 0


def oracle(*names):
    def register(function):
        ORACLES.update({name: lambda *given, name=name: function(name, *given) for name in names})

    return register


def attribute(number):
    """ONNX keeps an attribute as float32."""
    return WIDE(np.float32(number))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate):
    if approximate == "tanh":
        return x * sigmoid(np.sqrt(8 / WIDE(np.pi)) * (x + 0.044715 * x**3))
    return x * erfc(-x.astype(float) / np.sqrt(2)) / 2


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    others = np.delete(np.sort(np.exp(shifted), axis), -1, axis)
    return shifted - np.log1p(others.sum(axis, keepdims=True))


def centred(x, axes):
    first = x - x.max(axes, keepdims=True)  # exact where the elements are close
    return first - first.mean(axes, keepdims=True)


A, B = attribute(0.3), attribute(1.7)
# The attributes, the function, and the terms.
POINTWISE = {
    "Celu": ({"alpha": A}, lambda x: np.where(x < 0, A * np.expm1(x / A), x), None),
    "Elu": ({"alpha": A}, lambda x: np.where(x < 0, A * np.expm1(x), x), None),
    "Selu": ({"alpha": B, "gamma": A}, lambda x: A * np.where(x < 0, B * np.expm1(x), x), None),
    "HardSigmoid": ({"alpha": A, "beta": A}, lambda x: np.clip(A * x + A, 0, 1), lambda x, y: A),
    "HardSwish": ({}, lambda x: x * np.clip(x + 3, 0, 6) / 6, None),
    "LeakyRelu": ({"alpha": A}, lambda x: np.where(x < 0, A * x, x), None),
    "Mish": ({}, lambda x: x * np.tanh(np.logaddexp(x, 0)), None),
    "Relu": ({}, lambda x: np.maximum(x, 0), None),
    "Shrink": ({"lambd": B, "bias": A}, lambda x: (x - np.sign(x) * A) * (abs(x) > B), None),
    "Softplus": ({}, lambda x: np.logaddexp(x, 0), None),
    "Softsign": ({}, lambda x: x / (1 + abs(x)), None),
    "Swish": ({"alpha": A}, lambda x: x * sigmoid(A * x), lambda x, y: y * np.minimum(x, 0)),
    "ThresholdedRelu": ({"alpha": A}, lambda x: x * (x > A), None),
}


@oracle(*POINTWISE)
def _(name, draw, n, opset):
    (attributes, function, terms), x = POINTWISE[name], draw(3, n)
    yield Case([x], attributes, y := function(x), terms(x, y) if terms else 0)


@oracle("Gelu", "GeGLU")
def _(name, draw, n, opset):
    x, gates = draw(3, n), [draw(3, n, plain=True)] * (name == "GeGLU")
    for approximate in ("none", "tanh"):
        y = gelu(x, approximate) * (gates[0] if gates else 1)
        power = np.minimum(x, 0) ** (3 if approximate == "tanh" else 2)
        yield Case(
            [x, *gates], {"approximate": approximate}, y, abs(y * power) + 16 * draw.underflow
        )


@oracle("SwiGLU")
def _(name, draw, n, opset):
    a, b = draw(3, n), draw(3, n, plain=True)
    yield Case([a, b], {"alpha": A}, y := a * sigmoid(A * a) * b, y * np.minimum(a, 0))


@oracle("PRelu")
def _(name, draw, n, opset):
    x, slope = draw(3, n), draw(n, plain=True)
    yield Case([x, slope], {}, np.where(x < 0, x * slope, x))


@oracle("Clip")
def _(name, draw, n, opset):
    x, bounds = draw(3, n), np.sort(draw(2))
    if opset < 11:
        yield Case([x], {"min": -B, "max": A}, np.clip(x, -B, A))
    else:
        yield Case([x, *bounds], {}, np.clip(x, *bounds))


@oracle("GreaterOrEqual", "LessOrEqual", "CastLike")
def _(name, draw, n, opset):
    a, b = draw(3, n), draw(n)
    yield Case([a, b], {}, {"G": a >= b, "L": a <= b, "C": a}[name[0]])


@oracle("Range")
def _(name, draw, n, opset):
    yield Case([WIDE(0), WIDE(4096), WIDE(0.75)], {}, np.arange(0, 4096, 0.75, WIDE))


REDUCTIONS = {
    "ReduceL1": lambda x: abs(x).sum(-1),
    "ReduceL2": lambda x: np.sqrt((x * x).sum(-1)),
    "ReduceSumSquare": lambda x: (x * x).sum(-1),
    "ReduceLogSum": lambda x: np.log(x.sum(-1)),
    "ReduceLogSumExp": lambda x: x.max(-1) - log_softmax(x, -1).max(-1),
}


@oracle(*REDUCTIONS)
def _(name, draw, n, opset):
    x = abs(draw(3, n)) if name == "ReduceLogSum" else draw(3, n)
    y = REDUCTIONS[name](x)
    axes, attributes = ([np.array([-1])], {}) if opset >= 18 else ([], {"axes": [1]})
    yield Case([x, *axes], {**attributes, "keepdims": 0}, y)
    yield Case([x[:1]], {}, y[:1, None])


@oracle("Softmax", "LogSoftmax")
def _(name, draw, n, opset):
    x = draw(2, n, 2)
    rows = x.reshape(2, -1) if opset < 13 else x  # the old ones take all axes from theirs on
    y = log_softmax(rows, 1).reshape(x.shape)
    # The gap to the largest element is rounded, and then is an exponent.
    gaps = np.minimum(abs(y).max(), 800)
    y = np.exp(y) if name == "Softmax" else y
    yield Case([x], {"axis": 1}, y, abs(y * gaps) + draw.underflow)


@oracle("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _(name, draw, n, opset):
    x, target = draw(n, 3), np.arange(n) % 4  # 3 is ignored
    weight, is_kept = abs(draw(3, plain=True)), target < 3
    if name == "SoftmaxCrossEntropyLoss":
        x = x / 4 if abs(x).max() > 1000 else x  # or a log-probability itself is out of range
    logarithms = log_softmax(x, 1) if name == "SoftmaxCrossEntropyLoss" else x
    weights = weight[target % 3] * is_kept
    losses = -logarithms[np.arange(n), target % 3] * weights
    gaps = np.minimum(abs(logarithms).max(), 800) if logarithms is not x else 1
    for reduction, fold in [("none", abs), ("sum", np.sum), ("mean", np.sum)]:
        share = weights.sum() if reduction == "mean" else 1
        y = losses if reduction == "none" else losses.sum() / share
        attributes = {"reduction": reduction, "ignore_index": 3}
        yield Case([x, target, weight], attributes, y, fold(abs(losses)) / share * gaps)


@oracle("LayerNormalization", "RMSNormalization")
def _(name, draw, n, opset):
    x, scale, bias = draw(3, n), draw(n, plain=True), draw(n, plain=True)
    values = centred(x, -1) if name == "LayerNormalization" else x
    inverse = 1 / np.sqrt((values**2).mean(-1, keepdims=True) + attribute(1e-5))
    y = values * inverse * scale
    if name == "RMSNormalization":
        yield Case([x, scale], {}, y)
    else:
        terms = abs(scale) * (abs(values) * inverse).max(-1, keepdims=True) + abs(bias)
        yield Case([x, scale, bias], {"epsilon": 1e-5}, y + bias, terms)


@oracle("GroupNormalization")
def _(name, draw, n, opset):
    x, scale, bias = draw(2, 4, n), draw(4, plain=True), draw(4, plain=True)
    groups = centred(x.reshape(2, 2, -1), -1)
    groups /= np.sqrt((groups**2).mean(-1, keepdims=True) + attribute(1e-5))
    y = groups.reshape(x.shape) * scale[:, None] + bias[:, None]
    terms = abs(scale[:, None]) * abs(groups).max() + abs(bias[:, None])
    yield Case([x, scale, bias], {"num_groups": 2}, y, terms)


@oracle("MeanVarianceNormalization")
def _(name, draw, n, opset):
    x, axes, epsilon = draw(2, 2, 1, n), (0, 2, 3), attribute(1e-9) if opset >= 29 else 1e-9
    y = centred(x, axes)
    y /= np.sqrt((y**2).mean(axes, keepdims=True)) + epsilon
    yield Case([x], {}, y, abs(y).max())


@oracle("Attention")
def _(name, draw, n, opset):
    """Scores are float32 at least, and the manual says so: past 1e15, `q` shrinks to suit `k`."""
    q, k, v = draw(1, 2, 2, 3), draw(1, 1, n, 3), draw(1, 1, n, 2)
    if abs(k).max() > 1e15:
        q = draw(1, 2, 2, 3, plain=True) / 2**10
    mask, products = draw(2, n, plain=True), q @ k.mT / np.sqrt(WIDE(3))
    errors = 1 + (abs(q) @ abs(k.mT)).max()
    for inputs, attributes, scores in [
        ([], {}, products),
        ([mask], {"softcap": WIDE(30)}, 30 * np.tanh(products / 30) + mask),
        ([mask > 0], {"softmax_precision": 1}, np.where(mask > 0, products, -np.inf)),
    ]:
        y = np.exp(log_softmax(scores, -1)) @ v
        yield Case([q, k, v, *inputs], attributes, y, abs(v).max() * min(errors, 1e4))


@oracle("RotaryEmbedding")
def _(name, draw, n, opset):
    x, cos, sin = draw(1, 2, n, 2), draw(1, n, 1, plain=True) / 16, draw(1, n, 1, plain=True) / 16
    a, b = x[..., :1], x[..., 1:]
    y = np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
    yield Case([x, cos, sin], {}, y, (abs(a) + abs(b)) * (abs(cos) + abs(sin)))


@oracle("Gemm")
def _(name, draw, n, opset):
    a, b, c = draw(2, n), draw(n, 2, plain=True) / 64, draw(2, 2)
    alpha = attribute(1e-3)
    terms = alpha * abs(a) @ abs(b) + abs(B * c)
    yield Case([a, b, c], {"alpha": alpha, "beta": A}, alpha * a @ b + A * c, terms)


@oracle("GroupedMatMul")
def _(name, draw, n, opset):
    x, weights, bias = draw(2, n), draw(3, n, 2, plain=True) / 64, draw(3, 2)
    groups = np.array([[2, 0], [1, 2]])
    y = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    terms = np.einsum("mk,mskn->msn", abs(x), abs(weights[groups])) + abs(bias[groups])
    yield Case([x, weights, groups, bias], {}, y, terms)


@oracle("AffineGrid")
def _(name, draw, n, opset):
    theta = draw(2, 2, 3)
    xs, ys = np.meshgrid(*((2 * np.arange(k, dtype=WIDE) + 1) / k - 1 for k in (n, 2)))
    grid = np.einsum("hwk,nik->nhwi", np.stack([xs, ys, np.ones_like(xs)], -1), theta)
    yield Case([theta, np.array([2, 1, 2, n])], {}, grid, abs(theta).sum(-1)[:, None, None])


@oracle("HannWindow", "HammingWindow", "BlackmanWindow")
def _(name, draw, n, opset):
    hamming = (attribute(0.54), attribute(0.46)) if opset >= 29 else (WIDE(25) / 46, WIDE(21) / 46)
    blackman = WIDE(42) / 100, 0.5, WIDE(8) / 100
    a, b, c = {"Han": (0.5, 0.5, 0), "Ham": (*hamming, 0), "Bla": blackman}[name[:3]]
    for periodic in (0, 1):
        angles = 8 * np.arctan(WIDE(1)) * np.arange(n) / (n - 1 + periodic)
        y = a - b * np.cos(angles) + c * np.cos(2 * angles)
        attributes = {"periodic": periodic, "output_datatype": draw.element_type}
        yield Case([np.array(n)], attributes, y, 1e-4)  # what the cosines here lose


@oracle("DepthToSpace", "SpaceToDepth")
def _(name, draw, n, opset):
    deep = draw(1, 4, 1, n)
    wide = deep.reshape(2, 2, n).transpose(0, 2, 1).reshape(1, 1, 2, 2 * n)
    x, y = (deep, wide) if name == "DepthToSpace" else (wide, deep)
    yield Case([x], {"blocksize": 2}, y)


@oracle("CenterCropPad")
def _(name, draw, n, opset):
    x = draw(2, n)
    yield Case([x, np.array([4, n - 2])], {}, np.pad(x[:, 1:-1], [(1, 1), (0, 0)]))
