"""Ops that lay out elements in a new tensor."""

from collections.abc import Sequence
from math import ceil, isfinite
from typing import Any

import numpy as np

from distops.arrays import Array
from distops.kernels.shapes import DYNAMIC
from distops.network.onnx.ops.base import (
    Steered,
    check_counts,
    known_axes,
    known_integers,
)
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.ops.copy import copy_into
from distops.network.ops.integers import integers
from distops.network.spec import Spec


class Range(Op):
    """Its inputs are start, limit and delta."""

    kind = "range"

    def value_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        start, limit, delta = numbers = self._numbers(inputs)
        if None in numbers:
            return (Spec(inputs[0].dtype, (DYNAMIC,)),)
        if delta == 0 or not all(map(isfinite, numbers)):
            raise ValueError(f"a range from {start} to {limit} in steps of {delta} has no end.")
        is_whole = isinstance(delta, int)
        count = -((start - limit) // delta) if is_whole else ceil((limit - start) / delta)
        return (Spec(inputs[0].dtype, (max(count, 0),)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        (start, _, delta), (result,) = self._numbers(inputs), self.infer(*inputs)
        on_host = (start + delta * np.arange(result.shape[0])).astype(result.dtype)
        values = setting.arrays.asarray(on_host)
        return lambda *arrays: copy_into(values, arrays[-1])

    def _numbers(self, inputs: Sequence[Spec]) -> list[Any]:
        if any(spec.shape not in ((), (1,)) or spec.dtype != inputs[0].dtype for spec in inputs):
            raise ValueError(
                f"start, limit and delta are {', '.join(map(str, inputs))}, but they must be "
                "scalars of one dtype."
            )
        return [spec.numbers("range")[0] for spec in inputs]


class Tile(Steered):
    kind = "tile"

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0,)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (dtype, shape), repeats = inputs[0].port, integers(inputs[1], "repeats")
        check_counts(repeats, "repeats")
        if len(repeats) != len(shape):
            raise ValueError(f"repeats is {list(repeats)}, but shape {shape} needs one an axis.")
        pairs = zip(shape, repeats, strict=True)
        lengths = (DYNAMIC if times is None or n == DYNAMIC else n * times for n, times in pairs)
        return (Spec(dtype, tuple(lengths)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        shape, repeats = inputs[0].shape, known_integers(inputs[1], "repeats")
        blocks = tuple(n for pair in zip(repeats, shape, strict=True) for n in pair)
        key = (*(None, slice(None)) * len(shape), ...)
        return lambda x, _, out: copy_into(x[key], out.reshape(blocks))


class Pad(Op):
    """Its inputs are data, the value to pad with, pads and axes. Negative pads remove elements."""

    kind = "pad"

    def value_inputs(self, count: int) -> Sequence[int]:
        return (2, 3)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        lengths = []
        for length, (before, after) in zip(shape, self._margins(*inputs), strict=True):
            if before is None or after is None or length == DYNAMIC:
                lengths.append(DYNAMIC)
            elif before + length + after < 0:
                raise ValueError(f"pads {before} and {after} remove more than {length} elements.")
            else:
                lengths.append(before + length + after)
        return (Spec(dtype, tuple(lengths)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        kept, placed = [], []
        for length, (before, after) in zip(inputs[0].shape, self._margins(*inputs), strict=True):
            count = max(length + min(before, 0) + min(after, 0), 0)
            kept.append(slice(max(-before, 0), max(-before, 0) + count))
            placed.append(slice(max(before, 0), max(before, 0) + count))
        source, target = tuple(kept), tuple(placed)

        def pad(x: Array, value: Array, _pads: Array, _axes: Array, out: Array) -> None:
            out[...] = value
            out[target] = x[source]

        return pad

    def _margins(self, x: Spec, _value: Spec, pads: Spec, axes: Spec) -> list[tuple[Any, Any]]:
        if (chosen := known_axes(axes, len(x.shape))) is None:
            return [(None, None)] * len(x.shape)
        amounts, count = integers(pads, "pads"), len(chosen)
        if len(amounts) != 2 * count:
            raise ValueError(f"pads is {list(amounts)}, but {count} axes need two numbers each.")
        given = {axis: (amounts[at], amounts[count + at]) for at, axis in enumerate(chosen)}
        return [given.get(axis, (0, 0)) for axis in range(len(x.shape))]
