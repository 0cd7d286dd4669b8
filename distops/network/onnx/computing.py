"""The converters of the operators that compute, and of DistCollective."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from distops.arguments import as_axis
from distops.enums import CollectiveOperation, ReduceExtremeOperation, ReduceOperation, as_member
from distops.kernels.floats import working_dtype
from distops.network.handles import Tensor
from distops.network.onnx.context import Context, Converter, only
from distops.network.onnx.model import dtype_of
from distops.network.onnx.normalizing import layer_normalization
from distops.network.onnx.ops.arithmetic import ArgExtreme, CumSum, Mod, NearZero, ReduceAlong
from distops.network.onnx.ops.einsum import Einsum
from distops.network.onnx.ops.views import Expand
from distops.network.onnx.stable import log_sum_of_shifted, over

# Each maps ONNX's names to ours.
_UNARY = {"Reciprocal": "RECIP"} | {
    name: name.upper()
    for name in (
        "Exp", "Log", "Sqrt", "Abs", "Neg", "Erf", "Not", "Floor", "Ceil", "Round", "Sign", "IsNaN",
        "Sin", "Cos", "Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh",
    )
}  # fmt: skip
_ELEMENTWISE = {"Add": "SUM", "Mul": "PROD"} | {
    name: name.upper()
    for name in ("Sum", "Sub", "Div", "Max", "Min", "And", "Or", "Xor", "Greater", "Less")
}
_REDUCTIONS = {
    "ReduceSum": ReduceOperation.SUM,
    "ReduceProd": ReduceOperation.PROD,
    "ReduceMax": ReduceOperation.MAX,
    "ReduceMin": ReduceOperation.MIN,
    "ReduceMean": ReduceOperation.AVG,
}
_GELUS = {"none": "GELU_ERF", "tanh": "GELU_TANH"}


def unary(op: str, on: Context, x: Tensor) -> Tensor:
    return on.unary(x, op)


def activation(kind: str, on: Context, x: Tensor) -> Tensor:
    return only(on.net.add_activation(x, kind))


def relu(on: Context, x: Tensor) -> Tensor:
    if x.dtype.kind == "i":
        return on.binary(x, on.constant(0, x.dtype), "MAX")
    return activation("RELU", on, x)


def gelu(on: Context, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in _GELUS:
        raise ValueError(f"approximate is {approximate!r}, but it must be one of {list(_GELUS)}.")
    return activation(_GELUS[approximate], on, x)


def is_inf(on: Context, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN, which so stands for a side that is not wanted.
    sides = (-np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan)
    low, high = (on.binary(x, on.constant(side, x.dtype), "EQUAL") for side in sides)
    return on.binary(low, high, "OR")


def elementwise(op: str, on: Context, *operands: Tensor) -> Tensor:
    return reduce(partial(on.binary, op=op), operands)


def equal(on: Context, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "b":
        return on.unary(on.binary(a, b, "XOR"), "NOT")
    return on.binary(a, b, "EQUAL")


def or_equal(op: str, on: Context, a: Tensor, b: Tensor) -> Tensor:
    # Negating the opposite comparison would be true of NaN.
    return on.binary(on.binary(a, b, op), on.binary(a, b, "EQUAL"), "OR")


def power(on: Context, base: Tensor, exponent: Tensor) -> Tensor:
    """The exponent may have any dtype, and the result has that of the base."""
    common, values = base.dtype, on.known(exponent)
    with np.errstate(all="ignore"):
        fits = values is not None and np.array(values).astype(common).tolist() == list(values)
    if exponent.dtype != common and not fits:
        are_whole = common.kind in "iu" and exponent.dtype.kind in "iu"
        common = np.dtype(np.int64 if are_whole else np.float64)
    return on.cast(on.binary(on.cast(base, common), on.cast(exponent, common), "POW"), base.dtype)


def mod(on: Context, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return on.add(Mod(bool(fmod)), a, b)


def clip(on: Context, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else on.binary(x, low, "MAX")
    return x if high is None else on.binary(x, high, "MIN")


def cast(on: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return on.cast(x, dtype_of(to))


def cast_like(
    on: Context, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return on.cast(x, like.dtype)


def matmul(on: Context, a: Tensor, b: Tensor) -> Tensor:
    op_a, op_b = ("VECTOR" if len(x.shape) == 1 else "NONE" for x in (a, b))
    return only(on.net.add_matrix_multiply(a, op_a, b, op_b))


def einsum(on: Context, *operands: Tensor, equation: str) -> Tensor:
    return on.add(Einsum(equation.replace(" ", "")), *operands)


def gemm(
    on: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        if x.dtype.kind in "iu" and not (factor.is_integer() and factor >= np.iinfo(x.dtype).min):
            raise ValueError(f"the factor {factor} does not fit {x.dtype}. Cast to a float first.")
        return x if factor == 1 else on.binary(x, on.constant(factor, x.dtype), "PROD")

    dtype = a.dtype
    if alpha != 1 or beta not in (0, 1):  # then a term may be out of range where the result is not
        a, b = (on.cast(x, working_dtype(x.dtype)) for x in (a, b))
        c = c and on.cast(c, working_dtype(c.dtype))
    op_a = "VECTOR" if len(a.shape) == 1 else "TRANSPOSE" if transA else "NONE"
    op_b = "TRANSPOSE" if transB else "NONE"
    y = scaled(only(on.net.add_matrix_multiply(a, op_a, b, op_b)), alpha)
    return on.cast(y if c is None or beta == 0 else on.binary(y, scaled(c, beta), "SUM"), dtype)


def reduction(
    op: ReduceOperation,
    on: Context,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    """The axes are an attribute in older opsets, and the input `given` in newer ones."""
    if given is not None and 0 not in given.shape:
        if (known := on.known(given)) is None:
            return on.add(ReduceAlong(op, bool(keepdims)), x, given)
        axes = known
    if not axes and noop_with_empty_axes:
        return x
    return only(on.net.add_reduce(x, op, axes or range(len(x.shape)), bool(keepdims)))


def arg_extreme(
    op: ReduceExtremeOperation,
    on: Context,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    return on.add(
        ArgExtreme(op, as_axis(axis, len(x.shape)), bool(keepdims), bool(select_last_index)), x
    )


def cumsum(on: Context, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return on.add(CumSum(bool(exclusive), bool(reverse)), x, axis)


def top_k(
    on: Context, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Tensor]:
    """Any order will do without `sorted`, so the results are always sorted."""
    op, axes = "MAX" if largest else "MIN", 1 << as_axis(axis, len(x.shape))
    layer = on.net.add_topk(x, op, 0, axes, np.int64)
    layer.set_input(1, k)
    return layer.get_output(0), layer.get_output(1)


def softmax(on: Context, x: Tensor, *, axis: int = -1) -> Tensor:
    layer = on.net.add_softmax(x)
    layer.axes = 1 << as_axis(axis, len(x.shape))
    return only(layer)


def log_softmax(on: Context, x: Tensor, *, axis: int = -1) -> Tensor:
    along, wide = over(on, (axis,)), on.cast(x, working_dtype(x.dtype))
    shifted = on.binary(wide, along(wide, "MAX"), "SUB")
    return on.cast(on.binary(shifted, log_sum_of_shifted(on, shifted, along), "SUB"), x.dtype)


def dropout(
    on: Context,
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> Sequence[Tensor]:
    if training_mode is not None and on.known(training_mode) != (False,):
        raise ValueError("training_mode is not a constant false. Export the model for inference.")
    if on.output_count == 1:
        return [x]
    return x, on.add(Expand(), on.constant(True, bool), on.lengths(x))


def dist_collective(
    on: Context,
    x: Tensor,
    *,
    collective_operation: str,
    reduce_op: str = "none",
    root: int = 0,
    groups: Sequence[int] = (),
    group_size: int = 0,
    nb_rank: int | None = None,
) -> Tensor:
    operation = as_member(CollectiveOperation, collective_operation, "collective_operation")
    if operation is CollectiveOperation.ALL_GATHER:
        reduce_op = "none"  # where early Polygraphy writes "sum"
    if groups and group_size not in (0, len(groups)):
        raise ValueError(f"group_size is {group_size}, but groups is {groups}. Make them agree.")
    if nb_rank and group_size not in (0, nb_rank):
        raise ValueError(f"group_size is {group_size}, but nb_rank is {nb_rank}. Make them agree.")
    layer = on.net.add_dist_collective(x, operation, reduce_op, root, groups)
    layer.num_ranks = nb_rank or group_size or None
    return only(layer)


CONVERTERS: dict[str, Converter] = {
    **{name: partial(unary, op) for name, op in _UNARY.items()},
    **{name: partial(elementwise, op) for name, op in _ELEMENTWISE.items()},
    **{name: partial(reduction, op) for name, op in _REDUCTIONS.items()},
    "ArgMax": partial(arg_extreme, ReduceExtremeOperation.ARGMAX),
    "ArgMin": partial(arg_extreme, ReduceExtremeOperation.ARGMIN),
    "Cast": cast,
    "CastLike": cast_like,
    "Clip": clip,
    "CumSum": cumsum,
    "DistCollective": dist_collective,
    "Dropout": dropout,
    "Einsum": einsum,
    "Equal": equal,
    "Expm1": lambda on, x: on.add(NearZero("expm1"), x),
    "Gelu": gelu,
    "Gemm": gemm,
    "GreaterOrEqual": partial(or_equal, "GREATER"),
    "IsInf": is_inf,
    "LayerNormalization": layer_normalization,
    "LessOrEqual": partial(or_equal, "LESS"),
    "Log1p": lambda on, x: on.add(NearZero("log1p"), x),
    "LogSoftmax": log_softmax,
    "MatMul": matmul,
    "Mod": mod,
    "Pow": power,
    "Relu": relu,
    "Sigmoid": partial(activation, "SIGMOID"),
    "Softmax": softmax,
    "Softplus": partial(activation, "SOFTPLUS"),
    "Tanh": partial(activation, "TANH"),
    "TopK": top_k,
}
