"""Ops that look at their input in another way, and copy nothing."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import prod

from distops.arrays import Shape
from distops.kernels.reduce import reduced_shape
from distops.kernels.shapes import DYNAMIC, broadcast
from distops.network.onnx.ops.base import Steered, check_counts, known_axes
from distops.network.ops.base import Kernel, Setting
from distops.network.ops.integers import integers
from distops.network.spec import Spec


class View(Steered):
    """Unless `prepare` says otherwise, the elements keep their order."""

    @property
    def is_view(self) -> bool:
        return True

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0,)

    @abstractmethod
    def result_shape(self, shape: Shape, *settings: Spec) -> Shape: ...

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, *settings = inputs
        return (Spec(x.dtype, self.result_shape(x.shape, *settings)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        shape = self.infer(*inputs)[0].shape
        return lambda x, *_: x.reshape(shape)


class Squeeze(View):
    kind = "squeeze"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        if (axes := known_axes(settings[0], len(shape))) is None:
            return (DYNAMIC,) * (len(shape) - prod(settings[0].shape))
        if any(shape[axis] not in (1, DYNAMIC) for axis in axes):
            raise ValueError(f"axes is {list(axes)}, but not all have length 1 in shape {shape}.")
        return reduced_shape(shape, axes, keepdims=False)


class Unsqueeze(View):
    kind = "unsqueeze"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        ndim = len(shape) + len(integers(settings[0], "axes"))
        if (axes := known_axes(settings[0], ndim)) is None:
            return (DYNAMIC,) * ndim
        lengths = iter(shape)
        return tuple(1 if axis in axes else next(lengths) for axis in range(ndim))


@dataclass(frozen=True)
class Flatten(View):
    axis: int

    kind = "flatten"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        if abs(self.axis) > len(shape):
            raise ValueError(f"axis is {self.axis}, but the input has shape {shape}.")
        halves = shape[: self.axis], shape[self.axis :]
        return tuple(DYNAMIC if DYNAMIC in half else prod(half) for half in halves)


class Expand(View):
    kind = "expand"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        lengths = integers(settings[0], "shape")
        check_counts(lengths, "shape")
        wanted = tuple(DYNAMIC if length is None else length for length in lengths)
        if (result := broadcast(shape, wanted)) is None:
            raise ValueError(f"the input has shape {shape}, which does not broadcast to {wanted}.")
        return result

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        shape, broadcast_to = self.infer(*inputs)[0].shape, setting.arrays.broadcast_to
        if shape == inputs[0].shape:
            return lambda x, _: x
        return lambda x, _: broadcast_to(x, shape)


class Slice(View):
    """Its inputs are data, starts, ends, axes and steps."""

    kind = "slice"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        return tuple(
            DYNAMIC if cut is None else len(range(length)[cut])
            for length, cut in zip(shape, self._cuts(shape, *settings), strict=True)
        )

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        key = (*self._cuts(inputs[0].shape, *inputs[1:]), ...)
        return lambda x, *_: x[key]

    def _cuts(self, shape: Shape, *settings: Spec) -> list[slice | None]:
        """Return the slice of each axis, or None where its length is not known yet."""
        starts, ends, axes, steps = map(integers, settings, ("starts", "ends", "axes", "steps"))
        if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
            raise ValueError(
                f"starts is {starts}, ends {ends}, axes {axes} and steps {steps}. They must be "
                "equally long, and no step may be 0."
            )
        if (chosen := known_axes(settings[2], len(shape))) is None:
            return [None] * len(shape)
        cuts = [None if length == DYNAMIC else slice(None) for length in shape]
        for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
            if start is None or end is None or step is None:
                cuts[axis] = None
            elif shape[axis] != DYNAMIC:
                # Going backwards from before the first element, ONNX takes it and Python does not.
                cuts[axis] = slice(max(start, -shape[axis]), end, step)
        return cuts


@dataclass(frozen=True)
class SplitPart(View):
    """One of `count` parts. Without an input of lengths, only the last may be shorter."""

    axis: int
    index: int
    count: int

    kind = "split"

    def result_shape(self, shape: Shape, *settings: Spec) -> Shape:
        lengths, _ = _parts(self.axis, self.count, shape[self.axis], *settings)
        return (*shape[: self.axis], lengths[self.index], *shape[self.axis + 1 :])

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        _, bounds = _parts(self.axis, self.count, inputs[0].shape[self.axis], *inputs[1:])
        key = (*[slice(None)] * self.axis, slice(*bounds[self.index : self.index + 2]))
        return lambda x, *_: x[key]


@lru_cache(maxsize=16)  # each part asks, which would take time in the square of their number
def _parts(axis: int, count: int, total: int, split: Spec | None = None) -> tuple[Shape, Shape]:
    """Return the lengths of a split's parts, and their bounds."""
    if split is None and total == DYNAMIC:
        lengths = [DYNAMIC] * count
    elif split is None:
        each = -(-total // count)
        lengths = [len(range(total)[at * each : (at + 1) * each]) for at in range(count)]
    else:
        given = integers(split, "split")
        check_counts(given, "split")
        lengths = [DYNAMIC if length is None else length for length in given]
        is_known = DYNAMIC not in (total, *lengths)
        if len(lengths) != count or (is_known and sum(lengths) != total):
            raise ValueError(
                f"split is {list(given)}, but it must hold {count} lengths that add up to that "
                f"of axis {axis}, which is {total}."
            )
    return tuple(lengths), (0, *accumulate(lengths))
