"""The converters of the operators that make or rearrange elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distops.arguments import as_axis
from distops.arrays import Array
from distops.kernels.shapes import DYNAMIC
from distops.network.handles import Tensor
from distops.network.onnx.context import Context, Converter, only
from distops.network.onnx.ops.filling import Pad, Range, Tile
from distops.network.onnx.ops.indexing import FromFront, ScatterND
from distops.network.onnx.ops.views import Expand, Flatten, Slice, SplitPart, Squeeze, Unsqueeze

_CONSTANT_DTYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def constant(on: Context, **attributes: Any) -> Tensor:
    if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_DTYPES.keys():
        raise ValueError(f"it has {list(attributes)}, but needs one of {list(_CONSTANT_DTYPES)}.")
    name, value = attributes.popitem()
    return on.constant(value, _CONSTANT_DTYPES[name])


def constant_of_shape(on: Context, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return on.add(Expand(), on.constant(fill, fill.dtype), shape)


def arange(
    on: Context, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    """Floats are worked out in float64, which is as wide as any `stash_type`."""
    return on.add(Range(), start, limit, delta)


def shape(on: Context, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return on.lengths(x, start, end)


def size(on: Context, x: Tensor) -> Tensor:
    return only(on.net.add_reduce(on.lengths(x), "PROD", (0,), False))


def reshape(on: Context, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    layer = on.net.add_shuffle(x)
    layer.zero_is_placeholder = not allowzero
    layer.set_input(1, shape)
    return only(layer)


def transpose(on: Context, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    layer = on.net.add_shuffle(x)
    layer.first_transpose = range(len(x.shape))[::-1] if perm is None else perm
    return only(layer)


def squeeze(on: Context, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        if DYNAMIC in x.shape:
            raise ValueError(
                f"it has no axes, so with an input of shape {x.shape} its number of dimensions "
                "could change from run to run. Give it axes."
            )
        axes = on.constant([axis for axis, length in enumerate(x.shape) if length == 1])
    return on.add(Squeeze(), x, axes)


def flatten(on: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    return on.add(Flatten(axis), x)


def concat(on: Context, *parts: Tensor, axis: int) -> Tensor:
    axis = as_axis(axis, len(parts[0].shape))
    layer = on.net.add_concatenation(parts)
    layer.axis = axis
    return only(layer)


def cut(
    on: Context,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    count = len(starts._spec().numbers("starts"))
    axes, steps = axes or on.constant(range(count)), steps or on.constant([1] * count)
    return on.add(Slice(), x, starts, ends, axes, steps)


def split(
    on: Context,
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Sequence[Tensor]:
    axis, count = as_axis(axis, len(x.shape)), on.output_count
    if num_outputs not in (None, count):
        raise ValueError(f"num_outputs is {num_outputs}, but the node has {count} outputs.")
    inputs = [x] if lengths is None else [x, lengths]
    return [on.add(SplitPart(axis, index, count), *inputs) for index in range(count)]


def pad(
    on: Context,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    if mode != "constant":
        raise ValueError(f"mode is {mode!r}, but only 'constant' is supported.")
    value = on.constant(0, x.dtype) if value is None else on.reshape(value, ())
    return on.add(Pad(), x, value, pads, axes or on.constant(range(len(x.shape))))


def trilu(on: Context, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def positions(axis: int) -> Tensor:
        return on.add(Range(), on.constant(0), _length(on, x, axis), on.constant(1))

    diagonals = on.binary(positions(-1), on.add(Flatten(1), positions(-2)), "SUB")
    is_dropped = on.binary(diagonals, k or on.constant(0), "LESS" if upper else "GREATER")
    return on.select(is_dropped, 0, x)


def gather(on: Context, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    indices = on.add(FromFront(), indices, _length(on, x, axis))
    return only(on.net.add_gather(x, indices, as_axis(axis, len(x.shape))))


def gather_elements(on: Context, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    indices = on.add(FromFront(), indices, _length(on, x, axis))
    layer = on.net.add_gather(x, indices, as_axis(axis, len(x.shape)))
    layer.mode = "ELEMENT"
    return only(layer)


def gather_nd(on: Context, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    layer = on.net.add_gather(x, _coordinates(on, x, indices, batch_dims), 0)
    layer.mode, layer.num_elementwise_dims = "ND", batch_dims
    return only(layer)


def scatter_nd(
    on: Context, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    if reduction != "none":
        raise ValueError(f"reduction is {reduction!r}, but only 'none' is supported.")
    return on.add(ScatterND(), x, _coordinates(on, x, indices, 0), updates)


def _length(on: Context, x: Tensor, axis: int) -> Tensor:
    """Return the length of an axis as a scalar."""
    axis = as_axis(axis, len(x.shape))
    if x.shape[axis] != DYNAMIC:
        return on.constant(x.shape[axis])
    return on.reshape(on.lengths(x, axis, axis + 1), ())


def _coordinates(on: Context, x: Tensor, indices: Tensor, first: int) -> Tensor:
    """Return indices whose last axis runs over those of `x` from `first`, none negative."""
    if not indices.shape or not 0 < indices.shape[-1] <= len(x.shape) - first:
        raise ValueError(
            f"indices has shape {indices.shape}, but for data of shape {x.shape} its last length "
            f"must be fixed, and from 1 to {len(x.shape) - first}."
        )
    return on.add(FromFront(), indices, on.lengths(x, first, first + indices.shape[-1]))


CONVERTERS: dict[str, Converter] = {
    "Concat": concat,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Expand": lambda on, x, shape: on.add(Expand(), x, shape),
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Identity": lambda on, x: x,
    "Pad": pad,
    "Range": arange,
    "Reshape": reshape,
    "ScatterND": scatter_nd,
    "Shape": shape,
    "Size": size,
    "Slice": cut,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": lambda on, x, repeats: on.add(Tile(), x, repeats),
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": lambda on, x, axes: on.add(Unsqueeze(), x, axes),
    "Where": Context.select,
}
