"""The gather layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar

import numpy as np

from distops.arguments import as_axis, as_int
from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.enums import GatherMode, as_member
from distops.kernels.shapes import DYNAMIC, broadcast
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.ops.integers import check_integers
from distops.network.spec import Spec


@dataclass(frozen=True)
class Gather(Op):
    axis: int = 0
    mode: GatherMode = GatherMode.DEFAULT
    num_elementwise_dims: int = 0

    kind = "gather"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "axis": as_int,
        "mode": partial(as_member, GatherMode),
        "num_elementwise_dims": as_int,
    }

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0,)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        check_integers(inputs[1], "indices")
        data, indices = inputs[0].shape, inputs[1].shape
        batch = self._batch(data, indices)
        axes = self._indexed_axes(data, indices)
        if self.mode is GatherMode.ELEMENT:
            _check_elements(data, indices, axes.start)
            return (Spec(inputs[0].dtype, indices),)
        picks = indices[len(batch) : -1 if self.mode is GatherMode.ND else None]
        shape = (*batch, *data[len(batch) : axes.start], *picks, *data[axes.stop :])
        return (Spec(inputs[0].dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        xp, data, indices = setting.arrays, inputs[0].shape, inputs[1].shape
        axes, (result,) = self._indexed_axes(data, indices), self.infer(*inputs)
        if 0 in data or 0 in result.shape:
            zeros = xp.zeros((), result.dtype)
            return lambda x, indices, out: xp.copyto(out, zeros)
        count = self.num_elementwise_dims
        # On a GPU, reading the index would wait for the stream.
        if xp is np and self.mode is GatherMode.DEFAULT and not count and prod(indices) == 1:
            return _picking_one(axes.start, data[axes.start], len(indices), result.dtype)
        if self.mode is GatherMode.ELEMENT:
            grid = _grid(xp, indices, len(indices))
            before, after, laid_out = grid[: axes.start], grid[axes.stop :], indices
        elif self.mode is GatherMode.ND:
            before, after, laid_out = _grid(xp, data[:count], len(indices) - 1), (), indices[:-1]
        elif count:
            laid_out = (*indices[:count], *[1] * (axes.start - count), *indices[count:])
            before, after = _grid(xp, data[: axes.start], len(laid_out)), ()
        else:
            before, after, laid_out = (slice(None),) * axes.start, (), indices
        trailing = 0 if self.mode is GatherMode.ELEMENT else len(data) - axes.stop
        checks = [_checking(xp, data[axis]) for axis in axes]
        mask_shape, zero = (*laid_out, *[1] * trailing), xp.zeros((), result.dtype)
        # Never 0-d, for which NumPy would give scalars.
        by_axis = (*(laid_out or (1,)), len(axes))

        def gather(x: Array, indices: Array, out: Array) -> None:
            coordinates, key, masks = indices.reshape(by_axis), [], []
            for at, check in enumerate(checks):
                safe, outside = check(coordinates[..., at])
                key.append(safe.reshape(laid_out))
                masks.append(outside.reshape(mask_shape))
            out[...] = x[(*before, *key, *after)]  # take() would first copy all of a strided x
            for outside in masks:
                xp.copyto(out, zero, where=outside)

        return gather

    def _batch(self, data: Shape, indices: Shape) -> Shape:
        """Return the leading lengths that the input and the indices share."""
        count = self.num_elementwise_dims
        if not count:
            return ()
        most = {
            GatherMode.DEFAULT: min(as_axis(self.axis, len(data)), len(indices)),
            GatherMode.ELEMENT: 0,
            GatherMode.ND: min(len(data), len(indices)) - 1,
        }[self.mode]
        if not 0 < count <= most:
            raise ValueError(
                f"num_elementwise_dims is {count}, but this mode and axis allow 0 to "
                f"{max(most, 0)} for an input of shape {data} and indices of shape {indices}."
            )
        batch = broadcast(data[:count], indices[:count])
        if batch is None:
            raise ValueError(
                f"the input has shape {data} and indices has shape {indices}, but their first "
                f"{count} lengths must be equal or hold a 1, as num_elementwise_dims is {count}."
            )
        return batch

    def _indexed_axes(self, data: Shape, indices: Shape) -> range:
        if self.mode is not GatherMode.ND:
            axis = as_axis(self.axis, len(data))
            return range(axis, axis + 1)
        first = self.num_elementwise_dims
        if not indices or not 0 < indices[-1] <= len(data) - first:
            raise ValueError(
                f"indices has shape {indices}, but in mode ND its last length counts coordinates "
                f"in the input, of shape {data}. It must be fixed, from 1 to {len(data) - first}."
            )
        return range(first, first + indices[-1])

    def __str__(self) -> str:
        mode = f" {self.mode.name}" * bool(self.mode)
        return f"gather{mode}" + f" axis={self.axis}" * (self.mode is not GatherMode.ND)


def _check_elements(data: Shape, indices: Shape, axis: int) -> None:
    if len(data) != len(indices) or any(
        at != axis and DYNAMIC < data[at] < length for at, length in enumerate(indices)
    ):
        raise ValueError(
            f"indices has shape {indices}, but the input has shape {data}. In mode ELEMENT they "
            f"need equally many dimensions, and indices may be longer only along axis {axis}."
        )


def _picking_one(axis: int, length: int, index_ndim: int, dtype: DType) -> Kernel:
    """Decoding looks up one token at a time, and a view costs far less than an index array."""
    before, after, zero = (slice(None),) * axis, (*[None] * index_ndim, ...), np.zeros((), dtype)

    def pick(x: Array, indices: Array, out: Array) -> None:
        index = indices.item()
        out[...] = x[(*before, index, *after)] if 0 <= index < length else zero

    return pick


def _grid(xp: Any, lengths: Shape, ndim: int) -> tuple[Any, ...]:
    """Return the coordinates along the leading axes of `ndim`, shaped to broadcast."""
    return tuple(
        xp.arange(length).reshape(length, *[1] * (ndim - 1 - axis))
        for axis, length in enumerate(lengths)
    )


def _checking(xp: Any, length: int) -> Callable[[Array], tuple[Array, Array]]:
    """Return a function that gives indices that are safe to read, and which of them were not."""
    last = np.uint64(length - 1)

    def check(indices: Array) -> tuple[Array, Array]:
        unsigned = indices.astype("int64", copy=False).view("uint64")  # negative ones are too large
        return xp.minimum(unsigned, last).view("int64"), unsigned > last

    return check
