"""The topk layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from distops.arguments import as_int
from distops.arrays import Array
from distops.dtypes import DType, as_dtype, check_reducible
from distops.enums import ReduceOperation, TopKOperation, as_member
from distops.kernels.extreme import reduce_extreme
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.axes import Axes, as_axis_tuple, as_mask_or_tuple, show_axes
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.ops.integers import integers
from distops.network.spec import Spec

_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")


def as_index_type(value: Any, argument: str) -> DType:
    if (dtype := as_dtype(value, argument)) not in (_INT32, _INT64):
        raise TypeError(f"{argument} is {dtype}. Use int32 or int64.")
    return dtype


@dataclass(frozen=True)
class TopK(Op):
    op: TopKOperation
    k: int
    axes: Axes
    indices_type: DType = _INT32

    kind = "topk"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "op": partial(as_member, TopKOperation),
        "k": as_int,
        "axes": as_mask_or_tuple,
        "indices_type": as_index_type,
    }
    optional_inputs: ClassVar[Mapping[int, str]] = {1: "k"}

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        check_reducible(dtype, ReduceOperation[self.op.name], "input")
        axis, k = self._axis(len(shape)), self._k(inputs)
        if k is not None and (k < 0 or DYNAMIC < shape[axis] < k):
            raise ValueError(
                f"k is {k}, but it must be from 0 to the length of axis {axis} of shape {shape}."
            )
        if shape[axis] > np.iinfo(self.indices_type).max:
            raise ValueError(
                f"axis {axis} of shape {shape} is too long for int32. Use indices_type int64."
            )
        shape = (*shape[:axis], DYNAMIC if k is None else k, *shape[axis + 1 :])
        return Spec(dtype, shape), Spec(self.indices_type, shape)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        xp, (dtype, shape) = setting.arrays, inputs[0].port
        axis, k, op = self._axis(len(shape)), self._k(inputs), self.op.name
        if not k or 0 in shape:
            return lambda *_: None
        is_short = shape[axis] < 2**31

        def search(x: Array, *rest: Array) -> None:
            rest[-2][...], rest[-1][...] = reduce_extreme(x, axis, op, keepdims=True)

        if k == 1 and is_short:
            return search
        keys = _keying(xp, dtype, self.op is TopKOperation.MAX)
        lowest: Callable[[Array, int], Array] = (
            partial(_by_gpu_sort, xp) if xp is not np
            else _by_partition if dtype.itemsize <= 4 and is_short
            else _by_sort
        )  # fmt: skip

        def rank(x: Array, *rest: Array) -> None:
            found = lowest(keys(x.swapaxes(axis, -1)), k).swapaxes(axis, -1)
            rest[-2][...], rest[-1][...] = xp.take_along_axis(x, found, axis), found

        return rank

    def _axis(self, ndim: int) -> int:
        axes = as_axis_tuple(self.axes, ndim)
        if len(axes) != 1:
            raise ValueError(f"axes names the axes {axes}, but topk takes one. Pass 1 << axis.")
        return axes[0]

    def _k(self, inputs: Sequence[Spec]) -> int | None:
        if not self.connected:
            return self.k
        if len(numbers := integers(inputs[1], "k")) != 1:
            raise ValueError(f"k has shape {inputs[1].shape}. Pass a single integer.")
        return numbers[0]

    def __str__(self) -> str:
        return f"topk {self.op.name} k={'?' if self.connected else self.k} {show_axes(self.axes)}"


def _keying(xp: Any, dtype: DType, largest: bool) -> Callable[[Array], Array]:
    """Return a function that gives integers which are lowest for the elements that come first."""
    if dtype.kind in "biu":
        return (lambda x: ~x) if largest else (lambda x: x)
    signed = np.dtype(f"i{dtype.itemsize}")
    limits, infinity = np.iinfo(signed), int(np.array(np.inf, dtype).view(signed))
    all_but_sign, for_nan = limits.max, signed.type(limits.min)

    def keys(x: Array) -> Any:
        bits = x.view(signed)
        size = bits & all_but_sign
        flip = (~bits if largest else bits) >> (limits.bits - 1)  # -1 to negate, or else 0
        return xp.where(size > infinity, for_nan, (size ^ flip) - flip)

    return keys


def _by_partition(keys: Array, k: int) -> Any:
    """With its index in its low half, no key ties, so only the first k need sorting."""
    unique = keys.astype("int64", order="C")
    unique <<= 31
    unique |= np.arange(keys.shape[-1])
    unique.partition(k - 1)
    return np.sort(unique[..., :k]) & (2**31 - 1)


def _by_sort(keys: Array, k: int) -> Array:
    return np.argsort(keys, kind="stable")[..., :k]


def _by_gpu_sort(cupy: Any, keys: Array, k: int) -> Any:
    return cupy.argsort(keys)[..., :k]  # which is always stable
