"""The slice layer, which also pads, tiles and broadcasts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from distops.arrays import Array, Shape
from distops.enums import SampleMode, as_member
from distops.kernels.reduce import as_axes
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.ops.integers import Integers, as_ints_or_none, integers
from distops.network.spec import Spec, as_ints


class Walk(NamedTuple):
    """The coordinates that are read along an axis of `length`."""

    start: int
    size: int
    stride: int
    length: int

    @property
    def last(self) -> int:
        return self.start + (self.size - 1) * self.stride

    @property
    def is_inside(self) -> bool:
        return not self.size or (0 <= self.start < self.length and 0 <= self.last < self.length)

    @property
    def key(self) -> slice:
        """For a walk that is inside. With a stride of 0 it selects one element."""
        if not self.size:
            return slice(0)
        if self.stride >= 0:
            return slice(self.start, self.last + 1, self.stride or 1)
        return slice(self.start, self.last - 1 if self.last else None, self.stride)

    def coordinates(self) -> Any:
        is_huge = max(abs(self.start), abs(self.last), abs(self.stride)) >= 2**62
        steps = np.arange(self.size, dtype=object if is_huge else np.int64)
        return self.start + self.stride * steps


@dataclass(frozen=True)
class Slice(Op):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    mode: SampleMode = SampleMode.STRICT_BOUNDS
    axes: tuple[int, ...] | None = None

    kind = "slice"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "start": as_ints,
        "shape": as_ints,
        "stride": as_ints,
        "mode": partial(as_member, SampleMode),
        "axes": as_ints_or_none,
    }
    optional_inputs: ClassVar[Mapping[int, str]] = {
        1: "start",
        2: "shape",
        3: "stride",
        4: "fill",
        5: "axes",
    }

    @property
    def is_view(self) -> bool:
        return True  # one that leaves its input's bounds returns a new array

    def value_inputs(self, count: int) -> Sequence[int]:
        return [at for name, at in self.optional(range(count)).items() if name != "fill"]

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0, self.optional(range(count))["fill"]) if 4 in self.connected else (0,)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        if (fill := self.optional(inputs).get("fill")) is not None:
            self._check_fill(inputs[0], fill)
        settings = self._by_axis(inputs)
        if settings is None:
            return (Spec(dtype, (DYNAMIC,) * len(shape)),)
        lengths = list(shape)
        for axis, (_, size, _) in settings.items():
            lengths[axis] = DYNAMIC if size is None else size
        if DYNAMIC not in (lengths[axis] for axis in settings) and 0 not in lengths:
            for axis, numbers in settings.items():
                if None not in numbers and shape[axis] != DYNAMIC:
                    self._check_bounds(_walk(numbers, shape[axis]), axis, shape)
        return (Spec(dtype, tuple(lengths)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        xp, (dtype, shape), settings = setting.arrays, inputs[0].port, self._by_axis(inputs) or {}
        walks = [_walk(settings.get(axis, (0, n, 1)), n) for axis, n in enumerate(shape)]
        result = tuple(walk.size for walk in walks)
        if 0 in result:
            nothing = xp.empty(result, dtype)
            return lambda *_: nothing
        if all(walk.is_inside for walk in walks):
            return _viewing(xp, walks)
        if self.mode is not SampleMode.FILL:
            return _sampling(xp, walks, self.mode)
        fill_at = self.optional(range(len(inputs))).get("fill")
        return _filling(xp, walks, xp.zeros((), dtype), fill_at)

    def _by_axis(self, inputs: Sequence[Spec]) -> dict[int, Integers] | None:
        """Return the start, size and stride of each sliced axis, or None if those are unknown."""
        given, ndim = self.optional(inputs), len(inputs[0].shape)
        start, size, stride, axes = (
            integers(given[name], name) if name in given else getattr(self, name)
            for name in ("start", "shape", "stride", "axes")
        )
        count = ndim if axes is None else len(axes)
        for name, numbers in (("start", start), ("shape", size), ("stride", stride)):
            if len(numbers) != count:
                other = f"the input is {inputs[0]}" if axes is None else f"axes is {axes}"
                raise ValueError(
                    f"{name} is {numbers}, but {other}. Give a number for each of the {count} "
                    "axes, or name those to slice in layer.axes."
                )
        if any(length is not None and length < 0 for length in size):
            raise ValueError(
                f"shape is {size}, but lengths must be 0 or more. Leave a dynamic axis out of "
                "layer.axes, or compute the shape and connect it with set_input(2, ...)."
            )
        if axes is not None and None in axes:
            return None
        named = range(ndim) if axes is None else cast(tuple[int, ...], axes)
        as_axes(tuple(named), ndim, "axes")
        rows = zip(start, size, stride, strict=True)
        return {axis % ndim: row for axis, row in zip(named, rows, strict=True)}

    def _check_bounds(self, walk: Walk, axis: int, shape: Shape) -> None:
        if walk.is_inside or self.mode is SampleMode.FILL:
            return
        if self.mode is SampleMode.STRICT_BOUNDS or not walk.length:
            modes = "WRAP, CLAMP, FILL or REFLECT" if walk.length else "FILL"
            raise ValueError(
                f"the slice reads axis {axis} from {walk.start} to {walk.last}, but the input has "
                f"shape {shape}. Stay inside it, or set layer.mode to {modes}."
            )

    def _check_fill(self, x: Spec, fill: Spec) -> None:
        if self.mode is not SampleMode.FILL:
            raise ValueError(f"input 4 is a fill value, but mode is {self.mode.name}. Use FILL.")
        if fill.dtype != x.dtype:
            raise TypeError(
                f"the fill value has dtype {fill.dtype}, but the input has dtype {x.dtype}. "
                "Convert it with add_cast."
            )
        if prod(map(abs, fill.shape)) != 1:
            raise ValueError(f"the fill value has shape {fill.shape}. Pass a single element.")

    def __str__(self) -> str:
        tensors = {self.optional_inputs[index] for index in self.connected}
        names = ["start", "shape", "stride", *["axes"] * bool(self.axes or "axes" in tensors)]
        parts = [f"{name}={'?' if name in tensors else getattr(self, name)}" for name in names]
        return " ".join(["slice", *[self.mode.name] * bool(self.mode), *parts])


def _walk(numbers: Integers, length: int) -> Walk:
    start, size, stride = cast(tuple[int, ...], numbers)
    return Walk(start, size, stride if size > 1 else 1, length)


def _viewing(xp: Any, walks: Sequence[Walk]) -> Kernel:
    key, shape = (*(walk.key for walk in walks), ...), tuple(walk.size for walk in walks)
    if all(walk.stride for walk in walks):
        return lambda x, *_: x[key]
    return lambda x, *_: xp.broadcast_to(x[key], shape)


def _sampling(xp: Any, walks: Sequence[Walk], mode: SampleMode) -> Kernel:
    view = _viewing(xp, [w if w.is_inside else Walk(0, w.length, 1, w.length) for w in walks])
    keys = [
        (*[slice(None)] * axis, xp.asarray(_folded(walk, mode).astype("int64")))
        for axis, walk in enumerate(walks)
        if not walk.is_inside
    ]

    def sample(x: Any, *_: Array) -> Any:
        x = view(x)
        for key in keys:
            x = x[key]
        return x

    return sample


def _folded(walk: Walk, mode: SampleMode) -> Any:
    """Return the coordinates that `mode` reads in place of the walk's."""
    at, last = walk.coordinates(), walk.length - 1
    if mode is SampleMode.WRAP:
        return at % walk.length
    if mode is SampleMode.CLAMP:
        return at.clip(0, last)
    return last - abs(at % max(2 * last, 1) - last)


def _filling(xp: Any, walks: Sequence[Walk], zero: Array, fill_at: int | None) -> Kernel:
    shape = tuple(walk.size for walk in walks)
    places, inner = zip(*map(_part_inside, walks), strict=True)
    view = _viewing(xp, inner)

    def pad(*inputs: Array) -> Array:
        out: Array = xp.empty(shape, zero.dtype)
        out[...] = zero if fill_at is None else inputs[fill_at].reshape(())
        out[places] = view(inputs[0])
        return out

    return pad


def _part_inside(walk: Walk) -> tuple[slice, Walk]:
    """Return where in the result the input's own elements go, and the walk that reads them."""
    at = walk.coordinates()
    inside = np.flatnonzero((at >= 0) & (at < walk.length)).tolist()
    if not inside:
        return slice(0), Walk(0, 0, 1, walk.length)
    part = _walk((int(at[inside[0]]), len(inside), walk.stride), walk.length)
    return slice(inside[0], inside[-1] + 1), part
